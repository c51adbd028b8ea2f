/* A huge graph outgrows the processor's caches, and a value lies three pointers from the list of nodes. So a
 * walk asks for each link a few nodes before it follows it. */
#pragma once

#include "ir/graph.h"

static inline const Node *node_or_none(const Nodes *nodes, int index) {
  return index >= 0 && index < nodes->count ? nodes->items[index] : NULL;
}

/* For a walk at `index` that goes on by `step`, 1 or -1. GCC would drop a call that only prefetches. */
static inline __attribute__((always_inline)) void nodes_prefetch(const Nodes *nodes, int index, int step) {
  const Node *far = node_or_none(nodes, index + 24 * step), *middle = node_or_none(nodes, index + 16 * step),
             *near = node_or_none(nodes, index + 8 * step);
  if (far) __builtin_prefetch(far), __builtin_prefetch(&far->outputs.count);
  if (middle) __builtin_prefetch(middle->inputs.items), __builtin_prefetch(middle->outputs.items);
  if (!near) return;
  EACH(value, near->inputs) __builtin_prefetch(*value), __builtin_prefetch(&(*value)->replacement);
  EACH(value, near->outputs) __builtin_prefetch(*value), __builtin_prefetch(&(*value)->replacement);
}
