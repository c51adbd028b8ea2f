#include "builder/planner.h"

#include "base/log.h"
#include "builder/assembler.h"
#include "builder/buckets.h"
#include "builder/rehearsal.h"
#include "builder/tuner.h"
#include "passes/passes.h"
#include "passes/transformer.h"

static Region *choose_kernels(Search *search, const Graph *graph) {
  Region *whole = region_of_graph(search, graph);
  if (search->timed) tune(search, graph->dims);
  if (search->timed) rehearse(search, graph, whole);
  EACH(region, search->regions) region_choose(search, *region);
  return whole;
}

Plan *plan_graph(Graph *graph, const Signature *signature, const Gpu *gpu, Cache *cache,
                 const kiln_build_options *options) {
  Arena *arena = graph->arena;
  if (!options->reference) pass_respell_attention(graph);
  pass_assign_layouts(graph);

  Plan *plan = NEW(arena, Plan, 1);
  *plan = (Plan){.signature = *signature, .device_name = gpu->info.name, .sm = gpu->info.sm};
  Kernels *kernels = kernels_create(arena, gpu, cache, options);
  Pantry pantry = {arena, {.arena = arena}};
  const Bucket whole = bucket_of_whole(arena, graph->dims);
  const Buckets buckets = buckets_cut(arena, graph);
  Assembler assembler = assembler_for(arena, graph, plan);
  for (int i = 0; i < buckets.count; i++) {
    bucket_enter(&buckets.items[i], graph->dims);
    if (!bucket_is_possible(graph->dims)) continue;
    /* Kernels trust the checks, so they cannot be tried at sizes that break one. */
    const bool to_time = options->search != KILN_SEARCH_HEURISTIC && gpu->context;
    const bool timed = to_time && bucket_optimum_is_valid(graph->dims);
    if (to_time && !timed)
      log_message(KILN_LOG_INFO, "bucket %d is built by guesses: the model does not take its largest shapes",
                  i);
    Arena *own = arena_create(arena);
    Search search = {own,
                     kernels,
                     &pantry,
                     options,
                     .timed = timed,
                     .restless = buckets.items[i].most_load > 0,
                     .keys = {.arena = own}};
    assemble_schedule(&assembler, choose_kernels(&search, graph), &buckets.items[i]);
    arena_destroy(own);
  }
  kernels_compile(kernels);
  for (int i = 0; i < plan->kernels.count; i++)
    plan->kernels.items[i].cubin = assembler.kernels.items[i]->cubin;
  bucket_enter(&whole, graph->dims);
  plan_verify(plan);
  return plan;
}
