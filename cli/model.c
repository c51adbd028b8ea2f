/* The build options, and opening a model or an engine with them. */
#include "shapes.h"

#include <string.h>
#include <sys/stat.h>

static void take_device(const Option *option, const char *text) {
  int end = 0;
  if (strcmp(text, "cpu") != 0 && strcmp(text, "cuda") != 0 &&
      (sscanf(text, "cuda:%*4[0-9]%n", &end) < 0 || !end || text[end]))
    bad_value(option, text, "cpu, cuda or cuda:N");
  take_text(option, text);
}

static void take_size(const Option *option, const char *text) {
  *(size_t *)option->target = parse_size(option, text, 1);
}

OptionGroup model_options(ModelOptions *options) {
  *options = (ModelOptions){.build = kiln_build_defaults()};
  kiln_build_options *build = &options->build;
  build->progress = show_progress;
  return OPTIONS(
      "Build options",
      {"device", "cpu|cuda[:N]", "default: the first GPU, or the CPU if there is none", take_device,
       &build->device},
      {"precision", "fp32|fp16", "default: fp32, the model's own types", take_choice, &build->precision},
      {"shapes", "NAME:8x3x224x224,...", "input shapes; within a range, those to run at", take_word,
       &options->shapes},
      {"min-shapes", "SHAPES", "the smallest shapes of a range", take_word, &options->min_shapes},
      {"opt-shapes", "SHAPES", "the shapes to tune for; default: --shapes, else the largest", take_word,
       &options->opt_shapes},
      {"max-shapes", "SHAPES", "the largest shapes of a range", take_word, &options->max_shapes},
      {"search", "heuristic|timed|exhaustive", "how many kernels to try; default: timed", take_choice,
       &build->search},
      {"workspace", "SIZE", "most scratch memory for one kernel, such as 1G", take_size, &build->workspace},
      {"mark-output", "TENSOR", "expose an inner tensor; may be repeated", take_word,
       &options->marked_outputs},
      {"const", "NAME=FILE", "freeze an input at this value; may be repeated", take_word,
       &options->constants},
      {"cache-dir", "DIR", "default: tensorkiln in the user's cache folder", take_text, &build->cache_dir},
      {"no-cache", NULL, "neither read nor write the cache", take_flag, &build->no_cache});
}

/* Passing over one of these would leave the user believing that it had an effect. */
static void refuse_build_options(const char *path) {
  static const char *const names[] = {"precision", "min-shapes", "opt-shapes",  "max-shapes",
                                      "search",    "workspace",  "mark-output", "const"};
  for (int i = 0; i < COUNT_OF(names); i++)
    if (option_given(names[i]))
      wrong_call("%s is a finished engine, and --%s needs the ONNX model", path, names[i]);
}

kiln_build_options model_build_options(const ModelOptions *options) {
  kiln_build_options build = options->build;
  shapes_to_ranges(options, &build);
  Tensors constants = tensors_read(options->constants);
  build.constants = constants.items;
  build.constant_count = constants.count;
  build.marked_outputs = options->marked_outputs.items;
  build.marked_output_count = options->marked_outputs.count;
  return build;
}

bool is_engine_file(const char *path) {
  struct stat status;
  if (stat(path, &status)) die("cannot open %s: %m", path);
  if (!S_ISREG(status.st_mode)) return false; /* a pipe can be read only once */
  FILE *file = fopen(path, "rb");
  if (!file) die("cannot open %s: %m", path);
  char head[64] = {0};
  size_t size = fread(head, 1, sizeof head, file);
  fclose(file);
  if (!memcmp(head, "ptrt", 4) || !memcmp(head, "ftrt", 4))
    die("%s is a TensorRT engine, which only TensorRT can load: rebuild from the ONNX model", path);
  return kiln_is_engine(head, size);
}

static void release_engine(void *engine) { kiln_engine_destroy(engine); }
static void release_context(void *context) { kiln_context_destroy(context); }

kiln_engine *model_build(const char *path, const kiln_build_options *options) {
  kiln_engine *engine;
  check(kiln_build(path, options, &engine));
  return defer(release_engine, engine);
}

kiln_engine *engine_load(const char *path, const char *device) {
  kiln_engine *engine;
  check(kiln_engine_load(path, device, &engine));
  return defer(release_engine, engine);
}

const char *device_text(const kiln_engine *engine) {
  return format_text("%s (%s)", kiln_engine_device(engine), safe(kiln_engine_device_name(engine)));
}

kiln_engine *model_open(const char *path, const ModelOptions *options) {
  double start = seconds_now();
  bool finished = is_engine_file(path);
  kiln_engine *engine;
  if (finished) {
    refuse_build_options(path);
    engine = engine_load(path, options->build.device);
  } else {
    kiln_build_options build = model_build_options(options);
    engine = model_build(path, &build);
  }
  say(KILN_LOG_INFO, "%s on %s in %.2f s", finished ? "loaded" : "built", device_text(engine),
      seconds_now() - start);
  return engine;
}

kiln_context *context_open(const kiln_engine *engine) {
  kiln_context *context;
  check(kiln_context_create(engine, &context));
  return defer(release_context, context);
}

Signature engine_signature(const kiln_engine *engine) {
  int count = kiln_engine_tensor_count(engine), input_count = 0;
  kiln_tensor_info *tensors = NEW(kiln_tensor_info, count);
  for (int i = 0; i < count; i++) {
    check(kiln_engine_tensor(engine, i, &tensors[i]));
    input_count += tensors[i].is_input;
  }
  return (Signature){tensors, tensors + input_count, input_count, count - input_count};
}

Words model_input_names(const char *path) {
  char *json;
  check(kiln_model_inputs(path, &json));
  return json_words(json_from_library(json));
}

json_t *engine_description(const kiln_engine *engine) {
  char *json;
  check(kiln_engine_describe(engine, &json));
  return json_from_library(json);
}
