/* Which passes over the terms a unit's reductions take, and what each accumulates. */
#include "tactics/general/reduce.h"

#include "ir/composite.h"

/* Whether `mean` divides `sum` by a count. An infinite term then makes a variance NaN in one pass as in two.
 */
static bool is_mean(const Value *mean, const Node *sum) {
  if (!node_is_map(mean->producer, SCALAR_DIV) || node_input(mean->producer, 0) != node_output(sum))
    return false;
  const Value *count = node_input(mean->producer, 1);
  double number;
  if (value_is_scalar(count, &number)) return number > 0;
  const Node *source = count->producer;
  while (node_is_map(source, SCALAR_CAST) || (source && source->op == OP_RESHAPE))
    source = node_input(source, 0)->producer;
  return source && source->op == OP_SIZES;
}

/* If `second` sums e^(x - centre) about x's maximum, or (x - centre)^2 about its mean, it can gather about
 * the maximum or mean so far. */
static const Value *centre_of(const Node *first, const Node *second) {
  if (first->op != OP_REDUCE || second->reduce.combiner != COMBINE_SUM ||
      second->reduce.axes != first->reduce.axes)
    return NULL;
  const Value *x = node_input(first, 0), *terms = node_input(second, 0);
  const Node *outer = terms->producer;
  const bool squares = node_is_map(outer, SCALAR_MUL) && node_input(outer, 0) == node_input(outer, 1);
  const Node *difference = squares || composite_maximum_in(terms) ? node_input(outer, 0)->producer : NULL;
  if (!node_is_map(difference, SCALAR_SUB) || node_input(difference, 0) != x || x->type != KILN_FLOAT32)
    return NULL;
  const Value *centre = node_input(difference, 1);
  const bool suits = squares ? first->reduce.combiner == COMBINE_SUM && is_mean(centre, first)
                             : centre == node_output(first);
  return suits && shape_same(centre->shape, node_output(first)->shape) ? centre : NULL;
}

static Pass joint_pass(const Node *first, const Node *second, const Value *centre) {
  const bool powers = first->reduce.combiner == COMBINE_MAX;
  const char *name = powers ? "Powers" : "Moments";
  return (Pass){first,
                second,
                centre,
                .accumulator = name,
                .combiner = name,
                .fields = {{".total", KILN_FLOAT32},
                           {powers ? ".largest" : ".mean", KILN_FLOAT32},
                           {".count", KILN_FLOAT32}},
                .field_count = powers ? 2 : 3};
}

static Pass lone_pass(Arena *arena, const Node *node) {
  const Combiner combiner = terms_combiner(node);
  const kiln_type type = node_sum_type(node);
  const bool ranks = combiner == COMBINE_ARGMAX || combiner == COMBINE_ARGMIN;
  return (Pass){node,
                .ranks = ranks,
                .accumulator = arena_format(arena, ranks ? "Ranked<%s>" : "%s", device_type(type)),
                .combiner = combiner_struct(combiner),
                .fields = {{ranks ? ".value" : "", type}, {".position", KILN_INT64}},
                .field_count = 1 + ranks};
}

Passes reduce_passes(const Site *site, const ReducePlan *plan) {
  const Nodes nodes = reductions_of(site);
  const Range depth = dim_range(space_items(&plan->depth));
  /* Terms that stay in registers are cheaper to go through twice. */
  const bool joins = depth.min > 0 &&
                     depth.max > (int64_t)plan->across * plan->unroll * (plan->clustered ? plan->splits : 1);
  Passes passes = {0};
  for (int k = 0; k < nodes.count; k++) {
    const Node *node = nodes.items[k], *next = joins && k + 1 < nodes.count ? nodes.items[k + 1] : NULL;
    const Value *centre = next ? centre_of(node, next) : NULL;
    Pass pass = centre ? joint_pass(node, next, centre) : lone_pass(site->arena, node);
    pass.name = arena_format(site->arena, "totals%d", passes.count);
    PUSH(site->arena, passes, pass);
    k += centre != NULL;
  }
  return passes;
}
