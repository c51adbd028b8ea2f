/* Timing on a GPU.
 *
 * Events between kernels would stop them from overlapping, and a kernel alone finds its weights in L2. So a
 * step's time is what it adds to the time of the steps before it, run as the network runs them. */
#include "runtime/gpu_backend.h"

#include "runtime/report.h"

#include <math.h>

static double seconds_since_start(const GpuContext *state) {
  float milliseconds;
  CU(cuEventRecord(state->end, state->stream));
  CU(cuEventSynchronize(state->end));
  CU(cuEventElapsedTime(&milliseconds, state->start, state->end));
  return milliseconds * 1e-3;
}

double gpu_context_time(kiln_context *context, int repeats) {
  const GpuContext *state = context->state;
  /* Loading kernels and updating the graph are no part of an inference. */
  if (context->changed || state->waits) gpu_context_enqueue(context, state->stream);
  CU(cuEventRecord(state->start, state->stream));
  for (int i = 0; i < repeats; i++) gpu_context_enqueue(context, state->stream);
  return seconds_since_start(state);
}

static double time_prefix(kiln_context *context, Arena *parent, int count, int repeats) {
  enum { ROUNDS = 5 };
  const kiln_engine *engine = context->engine;
  const GpuContext *state = context->state;
  Steps prefix = state->bucket->schedule->steps;
  prefix.count = count;
  Arena *arena = arena_create(parent);
  Launcher *launcher = launcher_create(arena, engine->gpu, engine->signature.dims, &prefix,
                                       ((const GpuEngine *)engine->state)->functions);
  launcher_run(launcher, context->sizes, state->bucket->buffers, true, state->stream);
  double least = INFINITY;
  for (int round = 0; round < ROUNDS; round++) {
    CU(cuEventRecord(state->start, state->stream));
    for (int i = 0; i < repeats; i++)
      launcher_run(launcher, context->sizes, state->bucket->buffers, false, state->stream);
    least = fmin(least, seconds_since_start(state) / repeats);
  }
  arena_destroy(arena);
  return least;
}

static void report_floors(kiln_context *context, const Step *step, json_t *entry) {
  const DeviceInfo *card = &context->engine->gpu->info;
  const int64_t flops = dim_evaluate(context->sizes, step->flops);
  const int64_t bytes = dim_evaluate(context->sizes, step->bytes);
  const double rate = step->tensor_cores ? card->fp16_flops : card->fp32_flops;
  report_add(entry, "flops", json_integer(flops));
  report_add(entry, "bytes", json_integer(bytes));
  report_add(entry, "compute_floor_ms", json_real(rate > 0 ? 1e3 * (double)flops / rate : 0));
  report_add(entry, "memory_floor_ms",
             json_real(card->bytes_per_second > 0 ? 1e3 * (double)bytes / card->bytes_per_second : 0));
}

void gpu_context_profile(kiln_context *context, Arena *scratch, json_t *report) {
  enum { MOST_REPEATS = 20 };
  const double round_seconds = 2e-3;
  const double whole = gpu_context_time(context, 1);
  const int repeats = (int)fmax(1, fmin(MOST_REPEATS, round_seconds / whole));
  const Steps *steps = &((const GpuContext *)context->state)->bucket->schedule->steps;

  double *ends = NEW(scratch, double, steps->count + 1);
  for (int count = 1; count <= steps->count; count++)
    ends[count] = time_prefix(context, scratch, count, repeats);
  /* Noise only adds time, so a prefix takes no longer than any longer one was seen to. */
  for (int count = steps->count - 1; count > 0; count--) ends[count] = fmin(ends[count], ends[count + 1]);

  json_t *list = report_add(report, "steps", json_array());
  for (int i = 0; i < steps->count; i++) {
    json_t *entry = report_step(list, steps->items[i].nodes, steps->items[i].tactic);
    report_add(entry, "ms", json_real(1e3 * (ends[i + 1] - ends[i])));
    report_floors(context, &steps->items[i], entry);
  }
  report_add(report, "total_ms", json_real(1e3 * ends[steps->count]));
}
