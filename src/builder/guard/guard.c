#include "builder/guard/guard.h"

#include "base/bulk.h"
#include "base/log.h"
#include "builder/guard/search.h"
#include "builder/planner.h"
#include "builder/progress.h"
#include "runtime/engine.h"

#include <math.h>

bool guard_is_on(const kiln_build_options *options) {
  bool reduced = options->precision != KILN_FP32;
  for (int i = 0; i < options->pin_count; i++) reduced |= options->pins[i].precision != KILN_FP32;
  return reduced && !options->no_guard;
}

static Plan *make_plan(Graph *graph, const Project *project, const Widths *widths, kiln_search search,
                       Census *census) {
  const Signature signature = draft_prepare(graph, project);
  draft_narrow(graph, project, widths);
  if (census) *census = draft_census(graph);
  kiln_build_options *options = arena_copy(graph->arena, project->options, sizeof *options);
  options->precision = widths->base;
  options->search = search;
  return plan_graph(graph, &signature, project->gpu, project->cache, options);
}

/* ---- Running and comparing ---- */

static Feed run_context(Arena *arena, kiln_context *context, const Feed *inputs) {
  const kiln_engine *engine = context->engine;
  for (int i = 0; i < inputs->count; i++)
    context_set_shape(context, i, inputs->items[i].rank, inputs->items[i].dims);
  context_check_shapes(context);
  for (int i = 0; i < engine->signature.tensors.count; i++) {
    const size_t bytes = context->bindings[i].needed;
    context_bind(context, i, i < inputs->count ? (void *)inputs->items[i].data : bulk_alloc(arena, bytes),
                 bytes);
  }
  context_check(context);
  /* For a single run, pinning host memory would cost more than it saves. */
  CUstream stream = gpu_stream(context->arena, engine->gpu);
  engine->backend->enqueue(context, stream);
  CU(cuStreamSynchronize(stream));
  context->has_run = true;
  Feed outputs = {0};
  for (int i = inputs->count; i < engine->signature.tensors.count; i++) {
    const kiln_tensor_info *info = &engine->tensors[i];
    kiln_tensor output = {.type = info->type, .rank = info->rank, .data = context->bindings[i].data};
    context_get_shape(context, i, output.dims);
    PUSH(arena, outputs, output);
  }
  return outputs;
}

static Feeds run_plan(Arena *arena, const Guard *guard, const Plan *plan) {
  const double start = seconds_now();
  Arena *memory = arena_create(arena);
  kiln_engine engine = {.arena = memory, .gpu = guard->project->gpu, .serves_a_build = true};
  gpu_engine_start(&engine, plan);
  kiln_context *context = context_create(memory, &engine);
  const int64_t rows = guard->reference->engine_rows;
  Feeds outputs = {0};
  EACH(probe, guard->reference->probes) {
    Arena *repeats = arena_create(memory);
    const Feed inputs = rows ? feed_repeat(repeats, probe, 0, rows) : *probe;
    PUSH(arena, outputs, run_context(arena, context, &inputs));
    arena_destroy(repeats);
  }
  arena_destroy(memory);
  log_message(KILN_LOG_DEBUG, "the engine's trial run took %.2f s", seconds_now() - start);
  ASSERT(outputs.items);
  return outputs;
}

/* Without a simulation, which most builds never need. */
static bool plainly_agrees(Guard *guard, const Agreement *agreements, int count) {
  Verdict *verdict = guard->verdict;
  verdict->cosine = 1;
  verdict->judged_inside = 0;
  for (int i = 0; i < count; i++)
    verdict->cosine =
        fmin(verdict->cosine, agreement_is_blind(&agreements[i]) ? 0 : agreement_cosine(&agreements[i]));
  return verdict->cosine >= verdict->tolerance;
}

/* For a model that the CPU would take long over, or much memory for. */
static bool agrees_with_gpu_reference(Guard *guard, Arena *arena, const Plan *plan) {
  const Widths wide = {.base = KILN_FP32};
  const Plan *exact =
      make_plan(draft_import(arena, guard->project), guard->project, &wide, KILN_SEARCH_HEURISTIC, NULL);
  Feeds expected = {0};
  Attempt attempt;
  TRY(attempt) expected = run_plan(arena, guard, exact);
  if (attempt.status == KILN_INVALID_ARGUMENT)
    return false; /* the data is refused, as the CPU will find too */
  rethrow(&attempt);
  const Feeds actual = run_plan(arena, guard, plan);
  return plainly_agrees(guard, compare_outputs(arena, &actual, &expected, false), actual.items[0].count);
}

/* Kernels round a little otherwise than the simulation does, so that has to do better, and more so each time.
 */
static double goal_for(const Guard *guard, int round) {
  const double MARGIN = 0.85;
  return 1 - (1 - guard->verdict->tolerance) * pow(MARGIN, round + 1);
}

/* Runs the plan. Returns whether the widths have changed, so that it must be made again. */
static bool review(Guard *guard, Arena *arena, const Plan *plan, int round) {
  enum { MOST_PLANS = 6 };
  Reference *reference = guard->reference;
  report_progress(guard->project->options, "checking", 0, 1);
  reference_wait(reference);
  if (!reference->trace && !reference->excuse && agrees_with_gpu_reference(guard, arena, plan)) return false;
  reference_complete(reference);
  if (reference->excuse) return false;
  if (!search_widen_ranges(guard, &reference->out_of_range)) {
    const Feeds actual = run_plan(arena, guard, plan);
    const Agreement *agreements =
        compare_outputs(arena, &actual, &reference->trace->outputs, reference->engine_rows);
    if (plainly_agrees(guard, agreements, actual.items[0].count)) return false;
    reference_confirm_rows(reference);
    agreements = compare_outputs(arena, &actual, &reference->trace->outputs, reference->engine_rows);
    search_allow_own_noise(guard);
    if (plainly_agrees(guard, agreements, actual.items[0].count)) return false;
    Simulation simulation = search_simulate(guard);
    if (search_judge(guard, &simulation, agreements, guard->verdict->tolerance)) return false;
    log_message(KILN_LOG_DEBUG, "the engine reaches a cosine of %.6f", guard->verdict->cosine);
    if (round >= MOST_PLANS - 2 || !search_widen(guard, &simulation, goal_for(guard, round)))
      return search_give_up(guard);
    arena_destroy(simulation.arena);
  }
  search_allow_own_noise(guard);
  search_until(guard, goal_for(guard, round));
  return true;
}

/* ---- The whole ---- */

static double default_tolerance(const Widths *widths) {
  return widths_include(widths, KILN_PRECISION_INT8) || widths_include(widths, KILN_FP8) ? 0.99 : 0.999;
}

static void conclude(Arena *arena, const Guard *guard) {
  Verdict *verdict = guard->verdict;
  const Reference *reference = guard->reference;
  report_progress(guard->project->options, "checking", 1, 1);
  if (reference->excuse) {
    verdict->excuse = arena_format(arena, "%s", reference->excuse);
    return;
  }
  verdict->checked = reference->from_samples ? CHECKED_ON_SAMPLES : CHECKED_ON_RANDOM_DATA;
  if (verdict->cosine >= verdict->tolerance) return;
  EACH(width, guard->widths->exceptions)
    if ((*width)->precision != KILN_FP32)
      fail(KILN_INVALID_ARGUMENT,
           "the outputs reach a cosine of only %.6f against FP32, not %g, with every layer wide but those "
           "that "
           "are pinned, such as \"%s\"; lift the pins, lower the tolerance, or switch the guard off",
           verdict->cosine, verdict->tolerance, (*width)->layer);
}

static bool begin(Guard *guard, Graph *graph, const Project *project, Widths *widths, Verdict *verdict) {
  const kiln_build_options *options = project->options;
  *verdict = (Verdict){.tolerance = options->tolerance > 0 ? options->tolerance : default_tolerance(widths),
                       .simulated = !project_has_card(project)};
  if (!guard_is_on(options) || !graph->outputs.count) return false;
  *guard =
      (Guard){.arena = arena_create(graph->arena), .project = project, .widths = widths, .verdict = verdict};
  guard->reference = reference_start(guard->arena, project, graph, widths);
  return true;
}

void guard_simulate(Graph *graph, const Project *project, Widths *widths, Verdict *verdict) {
  Guard guard;
  if (!begin(&guard, graph, project, widths, verdict)) return;
  reference_wait(guard.reference);
  if (!guard.reference->excuse) {
    search_widen_ranges(&guard, &guard.reference->out_of_range);
    search_allow_own_noise(&guard);
    search_until(&guard, verdict->tolerance);
  }
  conclude(graph->arena, &guard);
  arena_destroy(guard.arena);
}

Plan *guard_plan(Graph *graph, const Project *project, Widths *widths, Verdict *verdict) {
  const kiln_build_options *options = project->options;
  Guard guard;
  if (!project_has_card(project)) guard_simulate(graph, project, widths, verdict);
  const bool reviews = project_has_card(project) && begin(&guard, graph, project, widths, verdict);
  Plan *plan = make_plan(graph, project, widths, options->search, &verdict->census);
  if (!reviews) return plan;
  Arena *own = arena_create(guard.arena);
  for (int round = 0; review(&guard, own, plan, round); round++) {
    arena_destroy(own);
    own = arena_create(guard.arena);
    plan = make_plan(draft_import(own, project), project, widths, options->search, &verdict->census);
  }
  conclude(graph->arena, &guard);
  return plan;
}
