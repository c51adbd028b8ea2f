/* Drops the nodes that nothing needs, and links values to their users. */
#include "ir/graph.h"
#include "ir/prefetch.h"

typedef struct Needs {
  Arena *arena;
  DimPool *dims;
  bool *values, *symbols; /* by id */
  int *users;             /* by id: how many have been linked */
  DimProgram *program;    /* takes Dims apart, each once */
  int instructions_seen;
} Needs;

static void need_dim(Needs *needs, Dim dim) {
  if (dim_is_constant(dim) || !dim_depends_on_data(dim)) return;
  dim_program_add(needs->program, dim);
  for (;;) {
    int count;
    const DimInstruction *instructions = dim_program_instructions(needs->program, &count);
    if (needs->instructions_seen == count) return;
    DimInstruction instruction = instructions[needs->instructions_seen++];
    if (instruction.op != DIM_SYMBOL) continue;
    const Symbol *symbol = dim_symbol_at(needs->dims, (int)instruction.a);
    needs->symbols[symbol->id] = true;
    if (symbol->from_data) dim_program_add(needs->program, symbol->bound);
  }
}

static void need_dims(Needs *needs, const Dim *dims, int64_t count) {
  for (int64_t i = 0; i < count; i++) need_dim(needs, dims[i]);
}

static void need_value(Needs *needs, const Value *value) {
  if (needs->values[value->id]) return;
  needs->values[value->id] = true;
  need_dims(needs, value->shape->dims, value->shape->rank);
}

static void need_parameters(Needs *needs, const Node *node) {
  switch (node->op) {
  case OP_SIZES: need_dims(needs, node->sizes, shape_elements(node_output(node)->shape).offset); break;
  case OP_VIEW:
    for (int axis = 0; axis < node_input(node, 0)->shape->rank; axis++)
      need_dim(needs, node->view[axis].start);
    break;
  case OP_EXTEND:
  case OP_PAD: need_dims(needs, node->pad_before, node_output(node)->shape->rank); break;
  case OP_WINDOW:
  case OP_CONV:
    need_dims(needs, node->window->size, node->window->rank);
    need_dims(needs, node->window->pad_before, node->window->rank);
    break;
  case OP_READ_SIZE: need_dim(needs, node->symbol); break;
  case OP_LOOP: need_dim(needs, node->control->limit); break;
  default: break;
  }
}

static bool symbol_is_needed(const Needs *needs, const Symbol *symbol) {
  return symbol && needs->symbols[symbol->id];
}

static bool node_is_needed(const Needs *needs, const Node *node) {
  for (int output = 0; output < node->outputs.count; output++) {
    const Value *value = node->outputs.items[output];
    if (needs->values[value->id]) return true;
    for (int axis = 0; node->op == OP_IF && axis < value->shape->rank; axis++)
      if (symbol_is_needed(needs, node_branch_symbol(node, output, axis))) return true;
  }
  if (node->op == OP_READ_SIZE) return symbol_is_needed(needs, dim_as_symbol(node->symbol));
  return node->op == OP_LOOP && !dim_same(node->control->trips, node->control->limit) &&
         symbol_is_needed(needs, dim_as_symbol(node->control->trips));
}

/* Links are written only where they change: a huge graph may lie in a file, where each write costs a fault.
 */
static void link_user(Needs *needs, Value *value, Node *node) {
  const int index = needs->users[value->id]++;
  if (index == value->users.count)
    PUSH(value->graph->arena, value->users, node);
  else if (value->users.items[index] != node)
    value->users.items[index] = node;
}

static void end_links(const Needs *needs, Value *value) {
  if (value->users.count != needs->users[value->id]) value->users.count = needs->users[value->id];
  if (value->is_output) value->is_output = false;
}

static void prune(Needs *needs, Graph *graph) {
  Nodes before = graph->nodes;
  COPY_ITEMS(needs->arena, before);
  EACH(port, graph->outputs) need_value(needs, port->value);
  for (int i = graph->nodes.count - 1; i >= 0; i--) {
    nodes_prefetch(&before, i, -1);
    Node *node = graph->nodes.items[i];
    if (!node_is_needed(needs, node)) {
      graph->nodes.items[i] = NULL;
      continue;
    }
    EACH(value, node->inputs) need_value(needs, *value);
    EACH(value, node->outputs) need_value(needs, *value);
    need_parameters(needs, node);
    for (int body = 0; body < node_body_count(node); body++) prune(needs, node->control->bodies[body]);
  }

  int kept = 0;
  EACH(each, graph->nodes) {
    nodes_prefetch(&graph->nodes, (int)(each - graph->nodes.items), 1);
    Node *node = *each;
    if (!node) continue;
    if (node->position != kept) node->position = kept;
    graph->nodes.items[kept++] = node;
    EACH(value, node->inputs) link_user(needs, *value, node);
  }
  graph->nodes.count = kept;
  EACH(port, graph->inputs) end_links(needs, port->value);
  EACH(node, before) {
    nodes_prefetch(&before, (int)(node - before.items), 1);
    EACH(value, (*node)->inputs) end_links(needs, *value);
    EACH(value, (*node)->outputs) end_links(needs, *value);
  }
  EACH(port, graph->outputs) port->value->is_output = true;
}

void graph_prune(Graph *graph) {
  Arena *scratch = arena_create(graph->arena);
  Needs needs = {.arena = scratch,
                 .dims = graph->dims,
                 .users = NEW(scratch, int, graph_value_count(graph)),
                 .values = NEW(scratch, bool, graph_value_count(graph)),
                 .symbols = NEW(scratch, bool, dim_symbol_count(graph->dims)),
                 .program = dim_program_create(scratch)};
  for (int i = 0; i < dim_check_count(graph->dims); i++)
    need_dim(&needs, dim_check_at(graph->dims, i)->condition);
  prune(&needs, graph);
  arena_destroy(scratch);
}
