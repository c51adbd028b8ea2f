/* What the files that implement ops.h share. */
#pragma once

#include "ir/ops.h"

Node *node_create(Graph *graph, Op op, Value *const *operands, int count);
Value *node_add_output(Graph *graph, Node *node, kiln_type type, const Shape *shape);
/* Verifies the node and puts it last in the graph. */
void node_append(Graph *graph, Node *node);
/* Gives a node with operands its one result, and appends it. */
Value *node_finish(Node *node, kiln_type type, const Shape *shape);

/* The type of a result that is computed from both. */
static inline kiln_type common_type(kiln_type a, kiln_type b) { return a == b ? a : type_computed_in(a); }

/* `x` as a broadcast operand for the first `rank` sizes of `shape`. */
Value *value_align(Value *x, const Shape *shape, int rank);
