/* Graphs and their values, and the walk that rewrites them. */
#include "ir/graph.h"

#include "base/integer.h"
#include "ir/prefetch.h"

#include <string.h>

/* Far above any device's memory, and low enough that sizes in bytes cannot overflow. */
#define MAX_ELEMENTS 0x1p40

#define SCALAR_ROW(NAME, name, arity) {#name, arity},
static const struct {
  const char *name;
  int arity;
} scalar_ops[] = {SCALAR_OPS(SCALAR_ROW)};

const char *scalar_op_name(ScalarOp op) { return scalar_ops[op].name; }
int scalar_op_arity(ScalarOp op) { return scalar_ops[op].arity; }

const char *op_name(Op op) {
  static const char *const names[OP_COUNT] = {
      [OP_MAP] = "map",         [OP_IOTA] = "iota",         [OP_SIZES] = "sizes",
      [OP_VIEW] = "view",       [OP_RESHAPE] = "reshape",   [OP_CONCAT] = "concat",
      [OP_PAD] = "pad",         [OP_EXTEND] = "extend",     [OP_GATHER] = "gather",
      [OP_SCATTER] = "scatter", [OP_REDUCE] = "reduce",     [OP_SCAN] = "scan",
      [OP_WINDOW] = "window",   [OP_CONV] = "conv",         [OP_MATMUL] = "matmul",
      [OP_SORT] = "sort",       [OP_SUPPRESS] = "suppress", [OP_READ_SIZE] = "read_size",
      [OP_IF] = "if",           [OP_LOOP] = "loop"};
  return names[op];
}

Graph *graph_create(Arena *arena, DimPool *dims) {
  Graph *graph = NEW(arena, Graph, 1);
  *graph = (Graph){.arena = arena, .dims = dims, .origin = "", .shapes = {.arena = arena}};
  return graph;
}

Graph *graph_create_body(Graph *parent) {
  Graph *body = graph_create(parent->arena, parent->dims);
  body->parent = parent;
  body->origin = parent->origin;
  body->skipped = parent->skipped;
  return body;
}

int graph_value_count(const Graph *graph) {
  while (graph->parent) graph = graph->parent;
  return graph->value_count;
}

const Shape *graph_share(Graph *graph, int rank, const Dim *dims) {
  const size_t bytes = (size_t)rank * sizeof *dims;
  Shape **shared = (Shape **)table_slot(&graph->shapes, dims, bytes);
  if (!*shared) {
    *shared = NEW(graph->shapes.arena, Shape, 1);
    (*shared)->rank = rank;
    memcpy((*shared)->dims, dims, bytes);
  }
  return *shared;
}

Value *graph_add_value(Graph *graph, kiln_type type, const Shape *shape) {
  double least = 1;
  for (int axis = 0; axis < shape->rank; axis++) {
    Range range = dim_range(shape->dims[axis]);
    if (range.max < 0)
      fail(KILN_INVALID_DATA, "the shape %s has a negative size", shape_text(graph->arena, shape));
    least *= (double)max_of(range.min, 1);
  }
  if (least > MAX_ELEMENTS)
    fail(KILN_UNSUPPORTED, "the shape %s is past the limit of 2^40 elements",
         shape_text(graph->arena, shape));

  Graph *outermost = graph;
  while (outermost->parent) outermost = outermost->parent;
  Value *value = NEW(graph->arena, Value, 1);
  *value = (Value){.graph = graph,
                   .id = outermost->value_count++,
                   .type = type,
                   .shape = graph_share(graph, shape->rank, shape->dims)};
  return value;
}

Value *graph_add_input(Graph *graph, const char *name, kiln_type type, const Shape *shape) {
  Value *value = graph_add_value(graph, type, shape);
  value->name = name;
  PUSH(graph->arena, graph->inputs, (Port){name, value});
  return value;
}

void graph_add_output(Graph *graph, const char *name, Value *value) {
  PUSH(graph->arena, graph->outputs, (Port){name, value});
}

int node_body_count(const Node *node) { return node->op == OP_IF ? 2 : node->op == OP_LOOP; }

const Symbol *node_branch_symbol(const Node *node, int output, int axis) {
  Dim size = node->outputs.items[output]->shape->dims[axis];
  for (int body = 0; body < 2; body++)
    if (!dim_same(size, node->control->bodies[body]->outputs.items[output].value->shape->dims[axis]))
      return dim_as_symbol(size);
  return NULL;
}

bool node_is_transpose(const Node *node) {
  if (!node || node->op != OP_VIEW) return false;
  const Shape *from = node_input(node, 0)->shape, *to = node_output(node)->shape;
  unsigned reached = 0;
  for (int axis = 0; axis < from->rank; axis++) {
    const ViewAxis *view = &node->view[axis];
    const bool whole = view->axis != NO_AXIS && dim_same(from->dims[axis], to->dims[view->axis]);
    if (!whole || view->step != 1 || !dim_is(view->start, 0)) return false;
    reached |= 1u << view->axis;
  }
  return from->rank == to->rank && reached + 1 == 1u << to->rank;
}

void value_resize(Value *value, int axis, Dim size) {
  Shape shape = *value->shape;
  shape.dims[axis] = size;
  value->shape = graph_share(value->graph, shape.rank, shape.dims);
}

Node *value_only_user(const Value *value) {
  if (value->is_output || !value->users.count) return NULL;
  Node *first = value->users.items[0];
  return first == value->users.items[value->users.count - 1] ? first : NULL;
}

bool value_is_scalar(const Value *value, double *number) {
  if (!value->data) return false;
  for (int axis = 0; axis < value->shape->rank; axis++)
    if (!dim_is(value->shape->dims[axis], 1)) return false;
  if (number) *number = element_as_double(value->data, value->type, 0);
  return true;
}

static Value *latest(Value *value) {
  while (value->replacement) value = value->replacement;
  return value;
}

static void rewrite_nodes(Graph *graph, Rewriter visit, void *state) {
  Arena *scratch = arena_create(graph->arena);
  Nodes nodes = graph->nodes;
  COPY_ITEMS(scratch, nodes);
  graph->nodes.count = 0;
  EACH(each, nodes) {
    nodes_prefetch(&nodes, (int)(each - nodes.items), 1);
    Node *node = *each;
    EACH(input, node->inputs)
      if ((*input)->replacement) *input = latest(*input);
    for (int body = 0; body < node_body_count(node); body++)
      rewrite_nodes(node->control->bodies[body], visit, state);
    graph->origin = node->origin;
    Value *stand_in = visit(node, state);
    PUSH(graph->arena, graph->nodes, node);
    if (!stand_in || stand_in == node_output(node)) continue;
    node_output(node)->replacement = stand_in;
    if (node_output(node)->name) stand_in->name = node_output(node)->name;
  }
  EACH(port, graph->outputs) port->value = latest(port->value);
  arena_destroy(scratch);
}

void graph_rewrite(Graph *graph, Rewriter visit, void *state) {
  rewrite_nodes(graph, visit, state);
  graph_prune(graph);
}
