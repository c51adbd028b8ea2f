#include "builder/guard/reference.h"

#include "base/log.h"
#include "builder/guard/agreement.h"
#include "builder/progress.h"
#include "builder/samples.h"

#include <math.h>
#include <omp.h>
#include <stdio.h>

/* About a second on a server's cores. Past it, the GPU is the quicker reference. */
#define AFFORDABLE_WORK 3e11
/* Two threads that each walk a graph of more would break the build's limit on memory. */
enum { MOST_NODES_BESIDE_BUILD = 20000 };

static int64_t output_elements(const Graph *graph, DimValues *sizes) {
  int64_t fewest = INT64_MAX;
  EACH(port, graph->outputs) {
    int64_t count = 1;
    for (int axis = 0; axis < port->value->shape->rank; axis++)
      count *= dim_evaluate_max(sizes, port->value->shape->dims[axis]);
    if (count < fewest) fewest = count;
  }
  return fewest;
}

/* One probe, or more if an output has too few numbers for a cosine. */
static void draw_probes(Reference *reference, const Graph *graph, bool positive) {
  enum { ENOUGH_NUMBERS = 8 };
  Dice dice = {.positive = positive, .ranges = reference->project.ranges};
  reference->probes = (Feeds){0};
  int64_t numbers = 0;
  do {
    Feed probe = probe_at_random(reference->arena, graph, &dice, reference->engine_rows);
    PUSH(reference->arena, reference->probes, probe);
    if (reference->engine_rows) return;
    numbers += output_elements(graph, feed_sizes(reference->arena, graph, &probe));
  } while (numbers < ENOUGH_NUMBERS && reference->probes.count < MOST_PROBE_ROWS);
}

/* Whether the outputs of other rows, in another order, are what they were before. */
static bool rows_are_independent(Reference *reference, const Graph *graph) {
  enum { FIRST = 1, ROWS = 3 };
  Arena *arena = reference->arena;
  const Feed *probe = reference->probes.items, *before = reference->trace->outputs.items;
  if (feed_rows(before) != feed_rows(probe)) return false;
  Feed shifted = feed_repeat(arena, probe, FIRST, ROWS);
  const Feed *after = trace_run(arena, graph, &(Feeds){&shifted, 1, 1}, &reference->watcher)->outputs.items;
  const Feed expected = feed_repeat(arena, before, FIRST, ROWS);
  for (int i = 0; i < after->count; i++) {
    Agreement agreement = {0};
    agreement_add(&agreement, &after->items[i], &expected.items[i], false);
    if (!after->items[i].rank || agreement_cosine(&agreement) < 1 - 1e-7) return false;
  }
  return true;
}

static bool has_nan(const Trace *trace, const Graph *graph) {
  EACH(port, graph->outputs)
    if (trace_sketch(trace, port->value)->not_finite) return true;
  return false;
}

/* Drops the probes that cannot be afforded, but for the first. Returns the work that is left. */
static double fit_budget(Reference *reference, const Graph *graph) {
  double work = 0;
  for (int i = 0; i < reference->probes.count; i++) {
    const double more = probe_work(graph, feed_sizes(reference->arena, graph, &reference->probes.items[i]));
    if (i && work + more > AFFORDABLE_WORK)
      reference->probes.count = i;
    else
      work += more;
  }
  return work;
}

/* The compiler has all cores then, and threads that wait for their turn hold up every layer. */
static void take_few_threads(double work, int most) {
  const double WORK_FOR_A_THREAD = 4e9;
  omp_set_num_threads((int)fmin(ceil(work / WORK_FOR_A_THREAD + 0.01), most));
}

static bool quantises(const Graph *graph) {
  EACH(at, graph->nodes) {
    const Node *node = *at;
    if (node->op == OP_MAP && (node->scalar == SCALAR_SATURATE || node->scalar == SCALAR_ROUND)) return true;
    for (int body = 0; body < node_body_count(node); body++)
      if (quantises(node->control->bodies[body])) return true;
  }
  return false;
}

/* Whether the activations of a run on the CPU would break the build's limit on memory. */
static bool is_bulky(const Reference *reference, const Graph *graph) {
  const double HELD_AT_ONCE = 6, SPARE_BYTES = 64e6;
  DimValues *sizes = feed_sizes(reference->arena, graph, reference->probes.items);
  return HELD_AT_ONCE * sizeof(float) * probe_largest_tensor(graph, sizes) >
         SPARE_BYTES + (double)onnx_bytes(reference->project.model);
}

static Graph *prepared(Arena *arena, const Project *project) {
  Graph *graph = draft_import(arena, project);
  draft_prepare(graph, project);
  return graph;
}

static void make_trace(Reference *reference, bool beside_build) {
  Arena *arena = reference->arena, *scratch = arena_create(arena);
  const int threads = omp_get_max_threads();
  if (beside_build) take_few_threads(0, threads);
  Graph *graph = prepared(scratch, &reference->project);
  reference->quantises = quantises(graph);
  if (!reference->probes.count) draw_probes(reference, graph, false);
  const double work = fit_budget(reference, graph);
  if (beside_build) take_few_threads(work, threads);
  if (!beside_build || (work <= AFFORDABLE_WORK && !is_bulky(reference, graph))) {
    reference->trace = trace_run(arena, graph, &reference->probes, &reference->watcher);
    if (!reference->from_samples && has_nan(reference->trace, graph)) {
      draw_probes(reference, graph, true);
      reference->trace = trace_run(arena, graph, &reference->probes, &reference->watcher);
    }
    draft_narrow(graph, &reference->project, reference->widths);
    reference->out_of_range = blame_ranges(arena, graph, reference->trace, false);
  }
  arena_destroy(scratch);
}

static void try_to_trace(Reference *reference, bool beside_build) {
  const double start = seconds_now();
  Attempt attempt;
  TRY(attempt) make_trace(reference, beside_build);
  reference->status = attempt.status;
  if (attempt.status) snprintf(reference->message, sizeof reference->message, "%s", kiln_last_error());
  log_message(KILN_LOG_DEBUG, "the FP32 reference took %.2f s", seconds_now() - start);
}

static void *run_thread(void *argument) {
  Reference *reference = argument;
  try_to_trace(reference, project_has_card(&reference->project));
  return NULL;
}

static bool goes_on(void *user, const char *stage, int done, int total) {
  (void)stage, (void)done, (void)total;
  return !((const Reference *)user)->stop;
}

static void abandon(void *argument) {
  Reference *reference = argument;
  reference->stop = true;
  if (reference->running) pthread_join(reference->thread, NULL);
}

static void join(Reference *reference) {
  while (reference->running) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    reference->running = pthread_timedjoin_np(reference->thread, NULL, &deadline) != 0;
    if (reference->running) report_progress(reference->project.options, "checking", 0, 1);
  }
}

/* A bad sample is refused before anything is compiled. */
static void check_samples(const Reference *reference, const Graph *graph) {
  Arena *scratch = arena_create(reference->arena);
  EACH(probe, reference->probes) {
    Feed sized = {0};
    EACH(tensor, *probe) {
      PUSH(scratch, sized, *tensor);
      if (reference->engine_rows) sized.items[sized.count - 1].dims[0] = reference->engine_rows;
    }
    Attempt attempt;
    TRY(attempt) feed_sizes(scratch, graph, &sized);
    rethrow_within(&attempt, "the samples");
  }
  arena_destroy(scratch);
}

Reference *reference_start(Arena *arena, const Project *project, const Graph *graph, const Widths *widths) {
  Reference *reference = NEW(arena, Reference, 1);
  *reference = (Reference){.project = *project, .arena = arena_create(arena), .widths = widths};
  if (probe_least_rows(graph) > MOST_PROBE_ROWS)
    reference->project.options =
        options_from_one_row(reference->arena, project->model, graph, project->options);
  if (reference->project.options != project->options) reference->engine_rows = probe_least_rows(graph);
  reference->probes = probes_from_samples(reference->arena, graph, project->options, reference->engine_rows);
  reference->from_samples = reference->probes.count;
  check_samples(reference, graph);
  reference->watcher = (kiln_build_options){.progress = goes_on, .progress_user = reference};
  arena_defer(arena, abandon, reference);
  if (pthread_create(&reference->thread, NULL, run_thread, reference))
    fail(KILN_OUT_OF_MEMORY, "cannot start a thread for the accuracy guard");
  reference->running = true;
  if (graph->nodes.count > MOST_NODES_BESIDE_BUILD) join(reference);
  return reference;
}

void reference_wait(Reference *reference) {
  join(reference);
  if (reference->status == KILN_INVALID_ARGUMENT && !reference->from_samples)
    reference->excuse = reference->message;
  else if (reference->status)
    fail(reference->status, "running the model in FP32 for the accuracy guard: %s", reference->message);
}

void reference_complete(Reference *reference) {
  reference_wait(reference);
  if (reference->trace || reference->excuse) return;
  reference->watcher = *reference->project.options;
  try_to_trace(reference, false);
  reference_wait(reference);
}

void reference_confirm_rows(Reference *reference) {
  if (!reference->engine_rows || reference->rows_confirmed) return;
  reference->rows_confirmed = true;
  reference->watcher = *reference->project.options;
  Arena *arena = reference->arena, *scratch = arena_create(arena);
  const Graph *graph = prepared(scratch, &reference->project);
  if (!rows_are_independent(reference, graph)) {
    *reference->probes.items = feed_repeat(arena, reference->probes.items, 0, reference->engine_rows);
    reference->engine_rows = 0;
    reference->trace = trace_run(arena, graph, &reference->probes, &reference->watcher);
  }
  arena_destroy(scratch);
}
