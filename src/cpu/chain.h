/* Maps of one shape, compiled to instructions that each work on a tile. What passes between them stays in the
 * first-level cache. */
#pragma once

#include "cpu/walk.h"
#include "ir/graph.h"

enum { MAX_CHAIN_NODES = 24, MAX_CHAIN_INPUTS = MAX_WALKED - 1 };

typedef struct Chain Chain;

/* The nodes are in order, and the last gives the result. `inputs` receives what they read from outside. */
Chain *chain_compile(Arena *arena, Node *const *nodes, int count, bool exact, Values *inputs);

/* The result may lie exactly where an input does. */
void chain_run(const Chain *chain, const Tensor *result, const Tensor *const *inputs);
