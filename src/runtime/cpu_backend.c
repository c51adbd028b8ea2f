/* Engines on the CPU, where device memory is host memory and every call finishes before it returns. */
#include "runtime/report.h"

#include "base/log.h"
#include "cpu/cpu.h"

#include <math.h>

typedef struct CpuContext {
  CpuRunner *runner;
  void **pointers;
} CpuContext;

static void create(kiln_context *context) {
  CpuContext *state = NEW(context->arena, CpuContext, 1);
  state->runner = cpu_runner_create(context->arena, context->engine->state);
  state->pointers = NEW(context->arena, void *, context->engine->signature.tensors.count);
  context->state = state;
}

static void run(kiln_context *context) {
  const CpuContext *state = context->state;
  const kiln_engine *engine = context->engine;
  for (int i = 0; i < engine->signature.tensors.count; i++) {
    const Binding *binding = &context->bindings[i];
    state->pointers[i] = binding->needed ? binding->data : context; /* never NULL, never touched */
    if ((uintptr_t)state->pointers[i] % kiln_type_size(engine->tensors[i].type))
      fail(KILN_INVALID_ARGUMENT, "the memory bound to \"%s\" is not aligned to its elements",
           engine->tensors[i].name);
  }
  cpu_run(state->runner, context->sizes, (const void *const *)state->pointers,
          state->pointers + engine->signature.input_count);
}

static void enqueue(kiln_context *context, void *stream) {
  (void)stream;
  run(context);
}

static double time_runs(kiln_context *context, int repeats) {
  const double start = seconds_now();
  for (int i = 0; i < repeats; i++) run(context);
  return seconds_now() - start;
}

/* Each step's least time in a few runs, since other programs can only add to it. */
static void profile(kiln_context *context, Arena *scratch, json_t *report) {
  enum { RUNS = 4 };
  const CpuProgram *program = context->engine->state;
  const CpuContext *state = context->state;
  const int count = cpu_step_count(program);
  double *least = NEW(scratch, double, count), total = 0;
  for (int round = 0; round < RUNS; round++) {
    run(context);
    for (int i = 0; i < count; i++)
      least[i] = fmin(round ? least[i] : INFINITY, cpu_step_seconds(state->runner, i));
  }
  json_t *steps = report_add(report, "steps", json_array());
  for (int i = 0; i < count; i++) {
    const CpuStep step = cpu_step(program, i);
    json_t *entry = report_step(steps, step.nodes, step.tactic);
    report_add(entry, "ms", json_real(least[i] * 1e3));
    total += least[i];
  }
  report_add(report, "total_ms", json_real(total * 1e3));
}

static void describe(const kiln_engine *engine, Arena *scratch, json_t *report) {
  json_t *buckets = report_add(report, "buckets", json_array());
  json_t *bucket = report_bucket(scratch, buckets, engine->signature.dims, NULL);
  json_t *steps = report_add(bucket, "steps", json_array());
  for (int i = 0; i < cpu_step_count(engine->state); i++) {
    const CpuStep step = cpu_step(engine->state, i);
    report_string(report_step(steps, step.nodes, step.tactic), "kind", "cpu");
  }
}

void cpu_engine_start(kiln_engine *engine, const Graph *graph, bool plain) {
  static const Backend backend = {create, enqueue, run, time_runs, profile, describe};
  engine->backend = &backend;
  engine->device = "cpu";
  engine->device_name = "CPU";
  engine->state = cpu_program_create(engine->arena, graph, plain);
  const Signature signature = signature_of_graph(graph);
  engine_set_signature(engine, &signature);
}
