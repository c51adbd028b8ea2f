/* What every family may ask about a site. */
#include "tactics/family.h"

#include "base/integer.h"

static Dim node_flops(const Node *node) {
  if (!node_is_product(node)) return dim_of(0);
  const Shape *x = node_input(node, 0)->shape, *result = node_output(node)->shape;
  if (node->op == OP_MATMUL) return dim_times(dim_mul(shape_elements(result), x->dims[x->rank - 1]), 2);
  Shape filter = *node_input(node, 1)->shape;
  filter.dims[0] = dim_of(2);
  return dim_mul(shape_elements(node->window->transposed ? x : result), shape_elements(&filter));
}

static bool first_sight(Table *seen, const Value *value) {
  void **slot = table_slot(seen, &value->id, sizeof value->id);
  const bool first = !*slot;
  *slot = (void *)value;
  return first;
}

/* A broadcast is read once. */
static Dim stored_bytes(const Value *value, kiln_type type) {
  Dim bytes = dim_of((int64_t)kiln_type_size(type));
  for (int axis = 0; axis < value->shape->rank; axis++)
    if (!dim_is(value->layout.strides[axis], 0)) bytes = dim_mul(bytes, value->shape->dims[axis]);
  return bytes;
}

/* Weights can be stored as narrow as what they multiply, and a gather reads no more than it gives. */
static Dim operand_bytes(const Node *node, const Value *operand) {
  const bool weights = node_is_product(node) && operand == node_input(node, 1);
  const Dim bytes =
      stored_bytes(operand, weights && operand->data ? node_input(node, 0)->type : operand->type);
  return node->op == OP_GATHER ? dim_min(bytes, stored_bytes(node_output(node), operand->type)) : bytes;
}

bool site_holds(const Site *site, int count, const Node *node) {
  for (int i = 0; i < count; i++)
    EACH(member, site->units[i].nodes)
      if (*member == node) return true;
  return false;
}

bool site_keeps(const Site *site, int count, const Value *value) {
  EACH(user, value->users)
    if (!site_holds(site, count, *user)) return false;
  return !value->is_output;
}

Work site_work(const Site *site, int count) {
  Work work = {dim_of(0), dim_of(0)};
  Table seen = {.arena = arena_create(site->arena)};
  for (const Unit *unit = site->units; unit < site->units + count; unit++) {
    EACH(node, unit->nodes) {
      work.flops = dim_add(work.flops, node_flops(*node));
      EACH(input, (*node)->inputs)
        if (first_sight(&seen, *input)) work.bytes = dim_add(work.bytes, operand_bytes(*node, *input));
      EACH(output, (*node)->outputs) first_sight(&seen, *output);
    }
    EACH(output, unit->outputs)
      if (!site_keeps(site, count, *output))
        work.bytes = dim_add(work.bytes, stored_bytes(*output, (*output)->type));
  }
  arena_destroy(seen.arena);
  return work;
}
