#include "builder/survey.h"

#include "base/integer.h"
#include "builder/kernels.h"
#include "builder/planner.h"
#include "builder/progress.h"
#include "builder/samples.h"
#include "cpu/parallel.h"
#include "ir/ops.h"
#include "runtime/engine.h"

/* A batch is as large as lets all the tensors fit this. */
enum { GPU_BYTES = 512 << 20, CPU_BYTES = 64 << 20, MOST_ROWS = 16 };
enum { CHANNEL_BLOCK = 4, CACHED_NUMBERS = 1 << 20 }; /* on the CPU */
enum { MOST_UNPACKED = 512 };
/* As in kernels/tuning/. Channels are summed in about so many slots. */
enum { HISTOGRAM_THREADS = 512, CHANNEL_THREADS = 128, SLOTS = 1 << 15 };

typedef struct Output {
  Arena *arena; /* of `data`, which grows with the shapes */
  void *data;
  size_t bytes;
  int64_t count;
  CUdeviceptr histogram, sums;
  int64_t slots;
} Output;

typedef struct Survey {
  Arena *arena;
  const Graph *graph;
  const Gpu *gpu;
  const Observed *observed;
  Tally *tallies;
  int64_t real_rows, run_rows; /* of a batch that is too small, and was filled with repeats; else both 1 */

  CpuRunner *runner;
  Tally **tally_of; /* by value id */
  Histogram
      *unpacked; /* of the first tallies, until the end: packing takes longer than counting a small tensor */
  int unpacked_count;

  kiln_context *context;
  Output *outputs;
  CUfunction count_magnitudes, sum_channels;
  CUstream stream;
} Survey;

static Dim rows_of(const Graph *graph) {
  EACH(port, graph->inputs)
    if (port->value->shape->rank && graph_has_rows(graph)) return port->value->shape->dims[0];
  return dim_of(1);
}

/* The rows of a batch. A GPU takes only that number, which spares the kernels for all others. */
static int64_t choose_rows(const Graph *graph, bool on_gpu) {
  if (!graph_has_rows(graph)) return 1;
  const Dim rows = rows_of(graph);
  double bytes = 1;
  EACH(port, graph->outputs) bytes += sizeof(float) * (double)dim_optimum(shape_elements(port->value->shape));
  const double fitting = (on_gpu ? GPU_BYTES : CPU_BYTES) / bytes * (double)dim_optimum(rows);
  const Range range = dim_range(rows);
  const int64_t chosen = min_of(max_of(min_of((int64_t)fitting, MOST_ROWS), max_of(range.min, 1)), range.max);
  EACH(port, graph->inputs) {
    const Symbol *symbol = port->value->shape->rank ? dim_as_symbol(port->value->shape->dims[0]) : NULL;
    if (symbol && on_gpu) dim_set_range(graph->dims, symbol->id, chosen, chosen, chosen);
  }
  return chosen;
}

/* Repeats are not counted where they can be told apart. */
static int64_t count_elements(const Survey *survey, Tally *tally, int64_t count) {
  const Shape *shape = survey->observed[tally - survey->tallies].value->shape;
  if (shape->rank > 1 && dim_same(shape->dims[0], rows_of(survey->graph)))
    count = count / survey->run_rows * survey->real_rows;
  if (tally->channels) tally->rows += count / tally->channels;
  return count;
}

/* ---- On the CPU, each tensor is counted as it comes ---- */

typedef struct Counting {
  Tally *tally;
  Histogram *histogram;
  const float *numbers;
  int64_t count;
} Counting;

static void count_magnitudes(const void *job, int64_t begin, int64_t end) {
  const Counting *c = job;
  if (end - begin == c->count) {
    histogram_add(c->histogram, c->numbers, (size_t)c->count);
    return;
  }
  Histogram own = {0};
  histogram_add(&own, c->numbers + begin, (size_t)(end - begin));
#pragma omp critical
  histogram_merge(c->histogram, &own);
}

/* A channel's numbers are added in one order, however many threads there are. */
static void sum_channels(const void *job, int64_t begin, int64_t end) {
  const Counting *c = job;
  const int64_t channels = c->tally->channels, first = begin * CHANNEL_BLOCK;
  channel_sums_add(c->tally->sums + first, min_of(end * CHANNEL_BLOCK, channels) - first, c->numbers + first,
                   c->count / channels, channels);
}

static void count_on_cpu(void *user, const Value *value) {
  const Survey *survey = user;
  Tally *tally = survey->tally_of[value->id];
  if (!tally) return;
  const int64_t index = tally - survey->tallies;
  const kiln_tensor tensor =
      cpu_observed_tensor(survey->runner, KILN_FLOAT32, survey->observed[index].channel_axis == 1);
  Histogram own, *histogram = index < survey->unpacked_count ? &survey->unpacked[index] : &own;
  const Counting counting = {tally, histogram, tensor.data,
                             count_elements(survey, tally, feed_tensor_elements(&tensor))};
  if (histogram == &own) histogram_unpack(&own, &tally->histogram);
  parallel_for(counting.count, 1, count_magnitudes, &counting);
  if (histogram == &own) histogram_pack(survey->graph->arena, &tally->histogram, &own);
  if (!tally->channels) return;
  /* Every thread reads all rows, so they come in pieces that stay in the cache. */
  const int64_t each = round_up(CACHED_NUMBERS, tally->channels);
  for (int64_t done = 0; done < counting.count; done += each) {
    const Counting piece = {tally, NULL, counting.numbers + done, min_of(each, counting.count - done)};
    parallel_for(ceil_div(tally->channels, CHANNEL_BLOCK), piece.count / tally->channels * CHANNEL_BLOCK,
                 sum_channels, &piece);
  }
}

static void start_on_cpu(Survey *survey, const kiln_build_options *options) {
  const Graph *graph = survey->graph;
  survey->tally_of = NEW(survey->arena, Tally *, graph_value_count(graph));
  for (int i = 0; i < graph->outputs.count; i++)
    survey->tally_of[graph->outputs.items[i].value->id] = &survey->tallies[i];
  survey->unpacked_count = (int)min_of(graph->outputs.count, MOST_UNPACKED);
  survey->unpacked = NEW(survey->arena, Histogram, survey->unpacked_count);
  survey->runner = cpu_observed_runner(survey->arena, graph, options->reference, count_on_cpu, survey);
}

/* ---- On a GPU, they are the outputs of an engine ---- */

/* In FP32 with the channels last, as convolutions' tensors lie anyway. */
static void lay_out(Graph *graph, const Observed *observed) {
  EACH(port, graph->outputs) {
    Value *value = op_cast(port->value, KILN_FLOAT32);
    int order[MAX_RANK] = {0};
    for (int axis = 1; axis < value->shape->rank; axis++)
      order[axis] = axis + 1 < value->shape->rank ? axis + 1 : 1;
    port->value = observed++->channel_axis == 1 ? op_transpose(value, order) : value;
  }
  graph_prune(graph);
}

static void start_on_gpu(Survey *survey, Graph *graph, Cache *cache, const kiln_build_options *options) {
  lay_out(graph, survey->observed);
  kiln_engine *engine = NEW(survey->arena, kiln_engine, 1);
  *engine = (kiln_engine){.arena = survey->arena, .gpu = survey->gpu, .serves_a_build = true};
  kiln_build_options plain = kiln_build_defaults();
  plain.search = KILN_SEARCH_HEURISTIC;
  plain.reference = options->reference;
  const Signature signature = signature_of_graph(graph);
  gpu_engine_start(engine, plan_graph(graph, &signature, survey->gpu, cache, &plain));

  Kernels *kernels = kernels_create(survey->arena, survey->gpu, cache, &plain);
  Kernel *both[] = {
      kernels_find(kernels, "#include \"tuning/histogram.cu\"\n", HISTOGRAM_BINS * sizeof(uint32_t)),
      kernels_find(kernels, "#include \"tuning/channels.cu\"\n", 0)};
  for (int i = 0; i < COUNT_OF(both); i++) kernels_want(kernels, both[i]);
  kernels_compile(kernels);
  survey->count_magnitudes = kernels_function(kernels, both[0]);
  survey->sum_channels = kernels_function(kernels, both[1]);
  survey->stream = gpu_stream(survey->arena, survey->gpu);
  survey->outputs = NEW(survey->arena, Output, graph->outputs.count);
  for (int i = 0; i < graph->outputs.count; i++) {
    Output *output = &survey->outputs[i];
    output->slots = survey->tallies[i].channels ? round_up(SLOTS, survey->tallies[i].channels) : 0;
    const size_t bytes = sizeof(Histogram) + (size_t)output->slots * sizeof(ChannelSums);
    output->histogram = gpu_alloc(survey->arena, survey->gpu, bytes);
    output->sums = output->histogram + sizeof(Histogram);
    CU(cuMemsetD8Async(output->histogram, 0, bytes, survey->stream));
  }
  survey->context = context_create(survey->arena, engine);
}

static void run_on_gpu(const Survey *survey, const Feed *batch) {
  kiln_context *context = survey->context;
  for (int i = 0; i < batch->count; i++) {
    const kiln_tensor *tensor = &batch->items[i];
    context_set_shape(context, i, tensor->rank, tensor->dims);
    context_bind(context, i, (void *)tensor->data,
                 (size_t)feed_tensor_elements(tensor) * kiln_type_size(tensor->type));
  }
  context_check_shapes(context);
  for (int i = 0; i < survey->graph->outputs.count; i++) {
    Output *output = &survey->outputs[i];
    const size_t needed = context->bindings[batch->count + i].needed;
    if (needed > output->bytes) {
      arena_destroy(output->arena);
      output->arena = arena_create(survey->arena);
      output->bytes = needed;
      output->data = gpu_pointer(gpu_alloc(output->arena, survey->gpu, needed));
    }
    context_bind(context, batch->count + i, output->data, output->bytes);
  }
  context_check(context);
  context->engine->backend->run(context);
  for (int i = 0; i < survey->graph->outputs.count; i++)
    survey->outputs[i].count =
        count_elements(survey, &survey->tallies[i],
                       (int64_t)(context_tensor_bytes(context, batch->count + i) / sizeof(float)));
}

static void launch(const Survey *survey, CUfunction kernel, CUlaunchConfig config, CUdeviceptr totals,
                   const Output *output) {
  struct {
    CUdeviceptr totals, numbers;
    int64_t count, slots;
  } params = {totals, gpu_address(output->data), output->count, output->slots};
  config.hStream = survey->stream;
  CU(cuLaunchKernelEx(&config, kernel, (void *[]){&params}, NULL));
}

static void count_on_gpu(const Survey *survey) {
  for (const Output *output = survey->outputs; output < survey->outputs + survey->graph->outputs.count;
       output++) {
    const int64_t blocks = min_of(ceil_div(output->count + 1, 4 * (int64_t)HISTOGRAM_BINS),
                                  2 * (int64_t)survey->gpu->info.multiprocessors);
    launch(survey, survey->count_magnitudes,
           (CUlaunchConfig){(unsigned)blocks, 1, 1, HISTOGRAM_THREADS, 1, 1,
                            .sharedMemBytes = HISTOGRAM_BINS * sizeof(uint32_t)},
           output->histogram, output);
    const int64_t slots = min_of(output->slots, output->count);
    if (slots)
      launch(survey, survey->sum_channels,
             (CUlaunchConfig){(unsigned)ceil_div(slots, CHANNEL_THREADS), 1, 1, CHANNEL_THREADS, 1,
                              .blockDimZ = 1},
             output->sums, output);
  }
  CU(cuStreamSynchronize(survey->stream));
}

static void fetch_tallies(const Survey *survey) {
  for (int i = 0; i < survey->graph->outputs.count; i++) {
    const Output *output = &survey->outputs[i];
    Tally *tally = &survey->tallies[i];
    Arena *scratch = arena_create(survey->arena);
    ChannelSums *sums = NEW(scratch, ChannelSums, output->slots);
    Histogram histogram;
    CU(cuMemcpyAsync(gpu_address(&histogram), output->histogram, sizeof(Histogram), survey->stream));
    if (output->slots)
      CU(cuMemcpyAsync(gpu_address(sums), output->sums, (size_t)output->slots * sizeof *sums,
                       survey->stream));
    CU(cuStreamSynchronize(survey->stream));
    histogram_pack(survey->graph->arena, &tally->histogram, &histogram);
    for (int64_t slot = 0; slot < output->slots; slot++)
      channel_sums_merge(&tally->sums[slot % tally->channels], &sums[slot]);
    arena_destroy(scratch);
  }
}

/* ---- The whole ---- */

static void run_batch(Survey *survey, Arena *scratch, const Feed *given) {
  const int64_t least = dim_range(rows_of(survey->graph)).min;
  const bool fills = graph_has_rows(survey->graph) && feed_rows(given) < least;
  const Feed batch = fills ? feed_repeat(scratch, given, 0, least) : *given;
  survey->real_rows = fills ? feed_rows(given) : 1;
  survey->run_rows = fills ? least : 1;
  if (!survey->gpu) {
    feed_run(scratch, survey->runner, survey->graph, &batch);
    return;
  }
  run_on_gpu(survey, &batch);
  count_on_gpu(survey);
}

static void run_samples(Survey *survey, int64_t rows, const kiln_build_options *options) {
  Samples *samples = samples_open(survey->arena, survey->graph, options);
  for (;;) {
    report_progress(options, "calibrate", 0, 1);
    Arena *scratch = arena_create(survey->arena);
    Feed batch;
    if (!samples_next(samples, scratch, 1, rows, &batch)) {
      report_progress(options, "calibrate", 1, 1);
      return;
    }
    Attempt attempt;
    TRY(attempt) run_batch(survey, scratch, &batch);
    rethrow_within(&attempt, "calibrating on the samples");
    arena_destroy(scratch);
  }
}

void survey_expose(Graph *graph, const ObservedList *observed) {
  graph->outputs = (Ports){0};
  EACH(tensor, *observed) graph_add_output(graph, tensor->name, tensor->value);
  graph_prune(graph);
}

void survey_samples(Graph *graph, const Observed *observed, Tally *tallies, const Gpu *gpu, Cache *cache,
                    const kiln_build_options *options) {
  for (int i = 0; i < graph->outputs.count; i++)
    tallies[i].sums = NEW(graph->arena, ChannelSums, tallies[i].channels);
  Arena *arena = arena_create(graph->arena);
  Survey survey = {arena, graph, gpu, observed, .tallies = tallies};
  const int64_t rows = choose_rows(graph, gpu);
  if (gpu)
    start_on_gpu(&survey, graph, cache, options);
  else
    start_on_cpu(&survey, options);
  run_samples(&survey, rows, options);
  if (gpu) fetch_tallies(&survey);
  for (int i = 0; i < survey.unpacked_count; i++)
    histogram_pack(graph->arena, &tallies[i].histogram, &survey.unpacked[i]);
  arena_destroy(arena);
}
