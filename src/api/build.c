/* A build: choose the device, make or find the bytes of the engine's file, and load them. */
#include "api/load.h"

#include "api/device.h"
#include "api/notes.h"
#include "api/options.h"
#include "api/portable.h"
#include "base/bulk.h"
#include "base/log.h"
#include "builder/calibrate.h"
#include "builder/guard/probes.h"
#include "builder/progress.h"
#include "builder/samples.h"
#include "cuda/compiler.h"
#include "cuda/target.h"
#include "plan/plan_file.h"
#include "runtime/engine.h"
#include "tactics/ampere/families.h"
#include "tactics/library/families.h"

#include <pthread.h>

/* A hash of the library's source, made when that is compiled. */
extern const char library_identity[];

typedef struct Build {
  ApiCall *call;
  Arena *arena;
  OnnxModel model;
  const kiln_build_options *options;
  kiln_build_options stored; /* without the values of mere examples */
  Graph *graph;              /* once imported */
  const Ranges *ranges;
  bool card_is_absent;
} Build;

static Graph *imported(Build *build) {
  if (!build->graph) build->graph = onnx_import(build->arena, &build->model, build->options);
  return build->graph;
}

static Codec *start_file(Build *build) {
  Codec *codec = codec_writer(build->arena);
  codec_summary(codec, &build->stored.precision, &build->stored.metadata);
  return codec;
}

static Codec *write_source(Build *build) {
  Codec *codec = start_file(build);
  codec_source(codec, &build->model, &build->stored);
  codec_ranges(codec, build->arena, &build->ranges);
  return codec;
}

/* Reading a large model through takes a good part of a cached build, so it goes on while the driver starts.
 */
typedef struct Digest {
  const Codec *source;
  Hash hash;
  pthread_t thread;
  bool running;
} Digest;

static void *digest_run(void *argument) {
  Digest *digest = argument;
  digest->hash = hash_string(codec_hash(digest->source), library_identity);
  return NULL;
}

static void digest_wait(void *argument) {
  Digest *digest = argument;
  if (digest->running) pthread_join(digest->thread, NULL);
  digest->running = false;
}

static Digest *digest_start(Build *build) {
  Digest *digest = NEW(build->arena, Digest, 1);
  if (build->options->no_cache) return digest;
  digest->source = write_source(build);
  arena_defer(build->arena, digest_wait, digest);
  digest->running = !pthread_create(&digest->thread, NULL, digest_run, digest);
  if (!digest->running) digest_run(digest);
  return digest;
}

static void find_ranges(Build *build, Digest *digest, const Gpu *gpu, Cache *cache) {
  digest_wait(digest);
  if (build->ranges || !options_quantise(build->options)) return;
  build->ranges = calibrate(build->arena, &build->model, digest->hash, gpu, cache, build->options);
}

/* An engine that is made again from its source has no samples then, so the source holds what they decided. */
static void store_widths(Build *build, const Widths *widths) {
  kiln_pin *pins = NEW(build->arena, kiln_pin, widths->exceptions.count + 1);
  int count = 0;
  if (widths->base != build->stored.precision) pins[count++] = (kiln_pin){"*", widths->base};
  EACH(width, widths->exceptions) pins[count++] = (kiln_pin){(*width)->layer, (*width)->precision};
  build->stored.pins = pins;
  build->stored.pin_count = count;
}

static Bytes cpu_file(Build *build) {
  if (options_quantise(build->options))
    find_ranges(build, digest_start(build), NULL, cache_open(build->arena, build->options));
  if (build->ranges)
    log_message(KILN_LOG_INFO, "the CPU rounds to 8 bits as a GPU would");
  else if (build->stored.precision != KILN_FP32)
    log_message(KILN_LOG_INFO, "the CPU computes in the model's own types, whatever the precision asked for");
  if (!build->ranges) build->stored.precision = KILN_FP32;
  /* A pin that matches nothing is a mistake even where pins have no effect. */
  if (!build->ranges && build->options->pin_count)
    widths_create(build->arena, imported(build), build->options);
  Widths *widths = build->ranges ? widths_create(build->arena, imported(build), build->options) : NULL;
  Verdict verdict;
  if (widths) {
    const Project project = {.model = &build->model, .options = build->options, .ranges = build->ranges};
    guard_simulate(imported(build), &project, widths, &verdict);
    store_widths(build, widths);
    draft_prepare(imported(build), &project);
    draft_narrow(imported(build), &project, widths);
    verdict.census = draft_census(imported(build));
  }
  Codec *codec = write_source(build);
  codec_notes(codec, notes_create(build->arena, build->options, widths, &verdict));
  return codec_finish(codec, api_product(build->call));
}

static Hash engine_key(Build *build, Hash source, const Gpu *gpu) {
  const Hash compiler = compiler_identity(gpu);
  Arena *scratch = arena_create(build->arena);
  Codec *codec = codec_writer(scratch);
  codec_ranges(codec, scratch, &build->ranges);
  codec_search(codec, &build->stored);
  Hash key = hash_bytes(codec_hash(codec), &compiler, sizeof compiler);
  arena_destroy(scratch);
  key = hash_string(hash_bytes(key, &source, sizeof source), gpu->info.name);
  key = library_releases(key, build->arena, gpu, build->options);
  const int batches = guard_is_on(build->options) ? MOST_PROBE_ROWS : 0;
  const Hash samples = samples_hash(build->options, batches);
  key = hash_bytes(key, &samples, sizeof samples);
  const int64_t numbers[] = {gpu->info.multiprocessors, build->card_is_absent, build->options->portable};
  return hash_bytes(key, numbers, sizeof numbers);
}

static Bytes gpu_file(Build *build, int ordinal) {
  Digest *digest = digest_start(build);
  const Gpu *gpu = target_open(build->arena, build->options->target, ordinal);
  build->card_is_absent = !gpu->context;
  if (gpu->context) api_enter(build->call, gpu);
  Cache *cache = cache_open(build->arena, build->options);
  find_ranges(build, digest, gpu->context ? gpu : NULL, cache);
  const kiln_precision precision = build->options->precision;
  if (precision_is_8_bit(precision) &&
      !mma_takes(&gpu->info, precision == KILN_FP8 ? KILN_FLOAT8_E4M3 : KILN_INT8))
    log_message(KILN_LOG_WARNING, "%s has no tensor cores for %s; fp16 will be faster", gpu->info.name,
                kiln_precision_name(precision));
  const Hash key = cache ? engine_key(build, digest->hash, gpu) : (Hash){0};
  Bytes file = cache_get(cache, api_product(build->call), key);
  if (file.data) {
    log_message(KILN_LOG_INFO, "found the engine in the cache");
    return file;
  }
  Graph *graph = imported(build);
  report_progress(build->options, "import", 1, 1);
  const Project project = {&build->model, build->options, gpu, cache, build->ranges};
  Widths *widths = widths_create(build->arena, graph, build->options);
  Verdict verdict;
  Plan *plan = guard_plan(graph, &project, widths, &verdict);
  plan->ptx = gpu->ptx;
  plan->generation = compiler_generation(gpu);

  if (build->options->portable && verdict.checked == CHECKED_ON_SAMPLES) {
    store_widths(build, widths);
    /* Random data would be held against ranges that real data gave. */
    build->stored.no_guard = options_quantise(build->options) || verdict.noisy;
  }
  Codec *codec = build->options->portable ? write_source(build) : start_file(build);
  if (build->options->portable) codec_search(codec, &build->stored);
  codec_notes(codec, notes_create(build->arena, build->options, widths, &verdict));
  plan_write(codec, plan);
  file = codec_finish(codec, api_product(build->call));
  cache_put(cache, key, file);
  cache_trim(cache);
  return file;
}

/* The promise of docs/limits.md. */
static size_t memory_allowed(const OnnxModel *model) {
  return (model->from_disk ? 3 : 2) * onnx_bytes(model) + 300000000;
}

kiln_engine *build_engine(ApiCall *call, Arena *arena, OnnxModel model, const kiln_build_options *options,
                          const Ranges *ranges) {
  const int ordinal = device_parse(!options->device && options->target ? "cuda" : options->device);
  if (ordinal == CPU_DEVICE && options->target)
    fail(KILN_INVALID_ARGUMENT, "a target is a kind of GPU, and the device asked for is the CPU");
  bulk_limit(api_scratch(call), memory_allowed(&model));
  arena_set_overflow(arena, bulk_overflow);
  onnx_share_messages(arena, &model);
  Build build = {
      .call = call, .arena = arena, .model = model, .options = options, .stored = *options, .ranges = ranges};
  if (options->calibration_cache && !options_quantise(options))
    log_message(KILN_LOG_WARNING,
                "%s is neither read nor written: a calibration cache serves only int8 and fp8",
                options->calibration_cache);
  report_progress(options, "import", 0, 1);
  if (options->example_count) options_forget_example_values(build.arena, &build.stored, imported(&build));
  Bytes file = {0};
  Attempt attempt;
  TRY(attempt) file = ordinal == CPU_DEVICE ? cpu_file(&build) : gpu_file(&build, ordinal);
  /* The model and the tuner's GPU memory go before the engine comes. After a failure, this ends the threads
   * that still read `build` and the options. */
  arena_destroy(arena);
  rethrow(&attempt);
  report_progress(options, "load", 0, 1);
  kiln_engine *engine = engine_load(call, file, build.card_is_absent ? NO_DEVICE : options->device);
  notes_log(api_scratch(call), engine->notes);
  report_progress(options, "load", 1, 1);
  return engine;
}

static void build_file(ApiCall *call, const char *path, const kiln_build_options *options,
                       kiln_engine **engine) {
  Arena *arena = arena_create(api_scratch(call));
  const OnnxModel model = onnx_open(arena, path);
  Attempt attempt;
  TRY(attempt) {
    *engine = build_engine(call, arena, model, options, NULL);
  }
  rethrow_within(&attempt, "%s", path);
}

kiln_status kiln_build(const char *model_path, const kiln_build_options *options, kiln_engine **engine) {
  API_BODY({
    REQUIRE_ARGUMENT(engine);
    *engine = NULL;
    REQUIRE_ARGUMENT(model_path);
    const kiln_build_options checked = options_check(options);
    build_file(call, model_path, &checked, engine);
  });
}

kiln_status kiln_build_from_memory(const void *model, size_t bytes, const kiln_build_options *options,
                                   kiln_engine **engine) {
  API_BODY({
    REQUIRE_ARGUMENT(engine);
    *engine = NULL;
    REQUIRE_ARGUMENT(model);
    const kiln_build_options checked = options_check(options);
    *engine = build_engine(call, arena_create(api_scratch(call)), (OnnxModel){.proto = {model, bytes}},
                           &checked, NULL);
  });
}
