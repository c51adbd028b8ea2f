/* A YOLOX detector, from a frame to boxes in the frame's own pixels. It takes the official export: one FP32
 * output of [1, cells, 5 + classes], not yet decoded.
 *
 *   detect yolox_nano.onnx photo.jpg */
#include "kiln_image.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const float MIN_SCORE = 0.3F, MAX_OVERLAP = 0.45F;

typedef struct Box {
  float left, top, right, bottom, score;
  int class_index;
} Box;

static void check(kiln_status status) {
  if (status == KILN_OK) return;
  fprintf(stderr, "%s\n", kiln_last_error());
  exit(1);
}

/* A cell holds its box's centre and log size in units of the stride, its objectness, and class scores. */
static Box decode_cell(const float *cell, int class_count, int column, int row, float stride,
                       kiln_placement at) {
  int best = 0;
  for (int i = 1; i < class_count; i++)
    if (cell[5 + i] > cell[5 + best]) best = i;
  const float x = ((cell[0] + (float)column) * stride - at.offset_x) / at.scale_x;
  const float y = ((cell[1] + (float)row) * stride - at.offset_y) / at.scale_y;
  const float width = expf(cell[2]) * stride / at.scale_x, height = expf(cell[3]) * stride / at.scale_y;
  return (Box){x - width / 2, y - height / 2, x + width / 2, y + height / 2, cell[4] * cell[5 + best], best};
}

static int decode(const float *cells, const kiln_tensor_info *output, const kiln_image_tensor *input,
                  kiln_placement at, Box *boxes) {
  const float *end = cells + output->opt[1] * output->opt[2];
  int count = 0;
  for (int stride = 8; stride <= 32; stride *= 2)
    for (int row = 0; row < input->height / stride; row++)
      for (int column = 0; column < input->width / stride && cells < end; column++, cells += output->opt[2]) {
        boxes[count] = decode_cell(cells, (int)output->opt[2] - 5, column, row, (float)stride, at);
        count += boxes[count].score >= MIN_SCORE;
      }
  return count;
}

static int by_score(const void *a, const void *b) {
  const float first = ((const Box *)a)->score, second = ((const Box *)b)->score;
  return (first < second) - (first > second);
}

static float area(Box box) { return fmaxf(box.right - box.left, 0) * fmaxf(box.bottom - box.top, 0); }

static bool overlap(Box a, Box b) {
  const float shared = area((Box){.left = fmaxf(a.left, b.left),
                                  .top = fmaxf(a.top, b.top),
                                  .right = fminf(a.right, b.right),
                                  .bottom = fminf(a.bottom, b.bottom)});
  return a.class_index == b.class_index && shared > MAX_OVERLAP * (area(a) + area(b) - shared);
}

static void print_best(Box *boxes, int count) {
  qsort(boxes, (size_t)count, sizeof *boxes, by_score);
  for (int i = 0, kept = 0; i < count; i++) {
    const Box box = boxes[i];
    bool repeated = false;
    for (int j = 0; j < kept; j++) repeated |= overlap(boxes[j], box);
    if (repeated) continue;
    boxes[kept++] = box;
    printf("class %d score %.3f box %.1f %.1f %.1f %.1f\n", box.class_index, box.score, box.left, box.top,
           box.right, box.bottom);
  }
}

int main(int argc, char **argv) {
  if (argc != 3) return fputs("usage: detect YOLOX.onnx IMAGE\n", stderr), 2;
  kiln_engine *engine;
  kiln_context *context;
  kiln_imager *imager;
  kiln_tensor_info input, output;
  check(kiln_build(argv[1], NULL, &engine));
  check(kiln_context_create(engine, &context));
  check(kiln_imager_create(kiln_engine_device(engine), &imager));
  check(kiln_engine_tensor(engine, 0, &input));
  check(kiln_engine_tensor(engine, 1, &output));
  if (output.type != KILN_FLOAT32 || output.rank != 3 || output.opt[0] != 1 || output.opt[2] < 6)
    return fprintf(stderr, "%s is not a YOLOX model\n", argv[1]), 1;

  kiln_image_tensor tensor;
  size_t input_bytes, output_bytes;
  void *device_cells;
  check(kiln_image_tensor_describe(input.type, input.rank, input.opt, &tensor));
  check(kiln_context_max_bytes(context, input.name, &input_bytes));
  check(kiln_context_max_bytes(context, output.name, &output_bytes));
  check(kiln_device_alloc(engine, input_bytes, &tensor.data));
  check(kiln_device_alloc(engine, output_bytes, &device_cells));
  check(kiln_context_bind(context, input.name, tensor.data, input_bytes));
  check(kiln_context_bind(context, output.name, device_cells, output_bytes));
  float *cells = malloc(output_bytes);
  Box *boxes = calloc((size_t)output.opt[1], sizeof *boxes);
  if (!cells || !boxes) abort();

  /* A video decoder's frame would be {.format = KILN_NV12, .on_device = true}, and need no copy. */
  kiln_image frame;
  kiln_placement placement;
  kiln_preprocessing preprocessing = kiln_preprocessing_defaults();
  check(kiln_preprocessing_parse("preprocessing: preset=raw bgr=1 fit=letterbox filter=bilinear",
                                 &preprocessing));
  check(kiln_image_load(&(kiln_image_file){.name = argv[2]}, &frame));

  /* This much is done for each frame. */
  check(kiln_preprocess(imager, &frame, &preprocessing, &tensor, &placement, NULL));
  check(kiln_context_enqueue(context, NULL));
  check(kiln_device_copy(engine, cells, device_cells, output_bytes));
  print_best(boxes, decode(cells, &output, &tensor, placement, boxes));

  free(boxes);
  free(cells);
  kiln_free(frame.data);
  kiln_device_free(engine, device_cells);
  kiln_device_free(engine, tensor.data);
  kiln_imager_destroy(imager);
  kiln_context_destroy(context);
  kiln_engine_destroy(engine);
  return 0;
}
