/* From an ONNX model to what a photo shows, step by step. For many photos, see kiln_classify.
 *
 *   classify resnet50.onnx photo.jpg labels.txt */
#include "kiln_image.h"

#include <stdio.h>
#include <stdlib.h>

enum { TOP = 5 };

static void check(kiln_status status) {
  if (status == KILN_OK) return;
  fprintf(stderr, "%s\n", kiln_last_error());
  exit(1);
}

static void *bind_memory(const kiln_engine *engine, kiln_context *context, const char *name) {
  size_t bytes;
  void *memory;
  check(kiln_context_max_bytes(context, name, &bytes));
  check(kiln_device_alloc(engine, bytes, &memory));
  check(kiln_context_bind(context, name, memory, bytes));
  return memory;
}

int main(int argc, char **argv) {
  if (argc != 4) return fputs("usage: classify MODEL.onnx IMAGE LABELS\n", stderr), 2;

  /* Build an engine: on the GPU if there is one, and from the cache after the first time. */
  kiln_build_options options = kiln_build_defaults();
  options.precision = KILN_FP16;
  kiln_engine *engine;
  kiln_context *context;
  kiln_tensor_info input, output;
  check(kiln_build(argv[1], &options, &engine));
  check(kiln_context_create(engine, &context));
  check(kiln_engine_tensor(engine, 0, &input));
  check(kiln_engine_tensor(engine, 1, &output));

  /* Give its smallest batch memory on the device. */
  kiln_image_tensor tensor;
  void *best;
  check(kiln_context_set_shape(context, input.name, input.rank, input.min));
  check(kiln_image_tensor_describe(input.type, input.rank, input.min, &tensor));
  tensor.count = 1;
  tensor.data = bind_memory(engine, context, input.name);
  void *scores = bind_memory(engine, context, output.name);
  const int class_count = (int)output.min[1];
  check(kiln_device_alloc(engine, TOP * sizeof(kiln_class), &best));

  /* Resize and normalise, infer and rank, all on one stream. Only five classes come back. */
  const kiln_preprocessing preprocessing = kiln_preprocessing_defaults();
  const kiln_ranking ranking = {.top = TOP, .threshold = 0.005F, .softmax = KILN_SOFTMAX_AUTO};
  kiln_imager *imager;
  kiln_image photo;
  kiln_class classes[TOP];
  check(kiln_imager_create(kiln_engine_device(engine), &imager));
  check(kiln_image_load(&(kiln_image_file){.name = argv[2]}, &photo));
  check(kiln_preprocess(imager, &photo, &preprocessing, &tensor, NULL, NULL));
  check(kiln_context_enqueue(context, NULL));
  check(kiln_top_classes(imager, scores, output.type, 1, class_count, &ranking, best, NULL));
  check(kiln_device_copy(engine, classes, best, sizeof classes));

  char **labels;
  check(kiln_labels_load(argv[3], class_count, &labels));
  for (int i = 0; i < TOP && classes[i].index >= 0; i++)
    printf("%6.2f%%  %s (%d)\n", 100.0 * classes[i].confidence, labels[classes[i].index], classes[i].index);

  kiln_free((void *)labels);
  kiln_free(photo.data);
  kiln_imager_destroy(imager);
  kiln_device_free(engine, best);
  kiln_device_free(engine, scores);
  kiln_device_free(engine, tensor.data);
  kiln_context_destroy(context);
  kiln_engine_destroy(engine);
  return 0;
}
