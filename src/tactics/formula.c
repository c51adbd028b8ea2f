/* Expands the nodes of a unit into expressions for single elements. */
#include "ir/composite.h"
#include "tactics/formula_state.h"
#include "tactics/indexing.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

Formula *formula_create(Launch *launch, const Site *site, int unit_count) {
  Arena *arena = launch->recipe->arena;
  Formula *formula = NEW(arena, Formula, 1);
  *formula = (Formula){.arena = arena,
                       .launch = launch,
                       .dims = node_output(site->units->nodes.items[0])->graph->dims,
                       .exact = site->exact,
                       .guard = dim_of(1),
                       .scope = scope_create(arena)};
  formula->inside = formula->bindings = formula->places = formula->unsaturated = (Table){.arena = arena};
  for (int u = 0; u < unit_count; u++)
    EACH(node, site->units[u].nodes) *table_slot(&formula->inside, node, sizeof(Node *)) = *node;
  return formula;
}

void formula_bind(Formula *formula, const Value *value, const char *text) {
  *table_slot(&formula->bindings, &value, sizeof(Value *)) = arena_format(formula->arena, "%s", text);
  formula->binding_count++;
}

const char *formula_literal(Formula *formula, kiln_type type, const void *element) {
  const char *name = device_type(type_computed_in(type));
  if (!type_is_float(type)) {
    const uint64_t bits = element ? (uint64_t)element_as_integer(element, type, 0) : 0;
    return arena_format(formula->arena, "(%s)%" PRIu64 "ull", name, bits);
  }
  const double number = element ? element_as_double(element, type, 0) : 0;
  if (isfinite(number)) return arena_format(formula->arena, "(%s)%a", name, number);
  return arena_format(formula->arena, "(%s)bit_cast<float>(%#xu)", name,
                      isnan(number) ? 0x7fc00000u
                      : number > 0  ? 0x7f800000u
                                    : 0xff800000u);
}

static const char *broadcast_value(Formula *formula, const Value *value, const Dim *index) {
  Dim own[MAX_RANK];
  index_broadcast(value->shape, index, own);
  return formula_value(formula, value, own);
}

static const char *guarded_value(Formula *formula, Dim condition, const Value *value, const Dim *index) {
  const Dim before = formula_guard(formula, condition);
  const char *text = formula_value(formula, value, index);
  formula_unguard(formula, before);
  return text;
}

static const char *choose(Formula *formula, kiln_type type, Dim condition, const char *yes, const char *no) {
  condition = dim_settle(condition);
  if (dim_is_constant(condition)) return condition.offset ? yes : no;
  return formula_let(formula, type, "%s ? %s : %s", formula_condition(formula, condition), yes, no);
}

/* ---- Maps ---- */

static const char *cast(Formula *formula, const char *x, kiln_type from, kiln_type to) {
  if (to == KILN_BOOL) return formula_let(formula, to, "%s != 0", x);
  if (type_computed_in(to) == to) return formula_let(formula, to, "convert<%s>(%s)", device_type(to), x);
  const bool from_float = type_computed_in(from) == KILN_FLOAT32;
  return formula_let(formula, to, "widen(narrow<%s>(%s(%s)))", device_type(to),
                     from_float ? "" : "to_odd_float", x);
}

static const char *saturate(Formula *formula, const char *x, kiln_type to) {
  const char *byte = formula_let(formula, to, "op_saturate<%s>(%s)", device_type(to), x);
  *table_slot(&formula->unsaturated, byte, strlen(byte)) = (void *)x;
  return byte;
}

static bool is_widened_half(const Value *value) {
  return value->type == KILN_FLOAT32 && node_is_map(value->producer, SCALAR_CAST) &&
         node_input(value->producer, 0)->type == KILN_FLOAT16;
}

/* One reciprocal then serves all of a row, and the total is too near to 1 for it to leave the range. */
static bool ends_softmax(const Node *node) {
  const Node *total = node->scalar == SCALAR_DIV ? node_input(node, 1)->producer : NULL;
  if (!total || total->op != OP_REDUCE || total->reduce.combiner != COMBINE_SUM) return false;
  const Value *powers = node_input(total, 0);
  const Node *maximum = composite_maximum_in(powers);
  return powers->type == KILN_FLOAT32 && maximum && maximum->reduce.axes == total->reduce.axes;
}

static bool takes_fast_form(const Formula *formula, const Node *node) {
  const kiln_type type = node_output(node)->type;
  /* These two keep their relative precision, which is far beyond what FP16 shows. */
  if (type == KILN_FLOAT16 && (node->scalar == SCALAR_EXP || node->scalar == SCALAR_SIGMOID)) return true;
  const Node *maximum = composite_maximum_in(node_output(node));
  if (maximum && is_widened_half(node_input(maximum, 0))) return true;
  if (formula->exact || type_computed_in(type) != KILN_FLOAT32) return false;
  /* A quotient that stays FP32 may be a coordinate, about to be rounded down. */
  if (node->scalar == SCALAR_DIV) return type == KILN_FLOAT16;
  return node->scalar == SCALAR_EXP || node->scalar == SCALAR_SIGMOID || node->scalar == SCALAR_TANH ||
         node->scalar == SCALAR_ERF;
}

/* The scales of quantised tensors are arguments, so that layers which differ only in them share a kernel. */
static const char *map_operand(Formula *formula, const Node *node, int k, const Dim *index) {
  double scale;
  const Value *operand = node_input(node, k);
  if (node->scalar == SCALAR_MUL && operand->type == KILN_FLOAT32 && value_is_scalar(operand, &scale)) {
    const Node *source = node_input(node, !k)->producer;
    if (node_is_map(value_only_user(node_output(node)), SCALAR_SATURATE) ||
        (node_is_map(source, SCALAR_CAST) && type_is_byte(node_input(source, 0)->type)))
      return launch_float(formula->launch, (float)scale);
  }
  return broadcast_value(formula, operand, index);
}

static const char *expand_map(Formula *formula, const Node *node, const Dim *index) {
  const kiln_type from = node_input(node, 0)->type, to = node_output(node)->type;
  const bool may_be_fast = !formula->exact && type_computed_in(to) == KILN_FLOAT32;
  const Value *gated = may_be_fast ? formula_gelu_operand(formula, node) : NULL;
  if (gated) return formula_let(formula, to, "fast_gelu(%s)", broadcast_value(formula, gated, index));
  if (ends_softmax(node)) {
    const char *share = formula_let(formula, to, "1 / %s", map_operand(formula, node, 1, index));
    return formula_let(formula, to, "%s * %s", map_operand(formula, node, 0, index), share);
  }
  const bool takes_larger = type_computed_in(to) == KILN_FLOAT32 && formula_selects_larger(formula, node);
  Text operands = {.arena = formula->arena};
  for (int k = takes_larger; k < node->inputs.count; k++)
    text_format(&operands, "%s%s", operands.length ? ", " : "", map_operand(formula, node, k, index));
  const char *x = text_string(&operands);
  if (takes_larger) return formula_let(formula, to, "op_max(%s)", x);
  if (node->scalar == SCALAR_COPY) return x;
  if (node->scalar == SCALAR_CAST) return cast(formula, x, from, to);
  if (node->scalar == SCALAR_SATURATE) return saturate(formula, x, to);
  if (node->scalar == SCALAR_NOT && to == KILN_BOOL) return formula_let(formula, to, "!%s", x);
  if (node->scalar == SCALAR_BITCAST)
    return formula_let(formula, to, "widen(bit_cast<%s>(narrow<%s>(%s)))", device_type(to), device_type(from),
                       x);
  return formula_let(formula, to, "%s_%s(%s)", takes_fast_form(formula, node) ? "fast" : "op",
                     scalar_op_name(node->scalar), x);
}

/* ---- Nodes that move elements ---- */

static const char *expand_sizes(Formula *formula, const Node *node, const Dim *index) {
  const Value *result = node_output(node);
  const Dim position = index_flatten(result->shape, index);
  Dim element = node->sizes[0];
  for (int64_t k = shape_elements(result->shape).offset - 1; k > 0; k--)
    element = dim_select(dim_equal(position, dim_of(k)), node->sizes[k], element);
  return cast(formula, formula_integer(formula, element), KILN_INT64, result->type);
}

static const char *expand_view(Formula *formula, const Node *node, const Dim *index) {
  const Value *x = node_input(node, 0);
  Dim inner[MAX_RANK] = {0};
  for (int k = 0; k < x->shape->rank; k++) {
    const ViewAxis *view = &node->view[k];
    inner[k] = dim_settle(view->start);
    if (view->axis != NO_AXIS) inner[k] = dim_add(inner[k], dim_times(index[view->axis], view->step));
  }
  return formula_value(formula, x, inner);
}

static const char *expand_reshape(Formula *formula, const Node *node, const Dim *index) {
  Dim inner[MAX_RANK] = {0};
  index_reshape(node_output(node)->shape, index, node_input(node, 0)->shape, inner);
  return formula_value(formula, node_input(node, 0), inner);
}

static const char *expand_concat(Formula *formula, const Node *node, const Dim *index) {
  const Value *result = node_output(node);
  Dim inner[MAX_RANK] = {0};
  for (int k = 0; k < result->shape->rank; k++) inner[k] = index[k];
  const char *text = NULL;
  EACH(part, node->inputs) {
    const Dim size = dim_settle((*part)->shape->dims[node->axis]),
              inside = index_inside(inner[node->axis], size);
    if (!dim_is(inside, 0)) {
      const char *own = guarded_value(formula, inside, *part, inner);
      text = text ? choose(formula, result->type, inside, own, text) : own;
    }
    inner[node->axis] = dim_sub(inner[node->axis], size);
  }
  return text ? text : formula_literal(formula, result->type, NULL);
}

static const char *expand_pad(Formula *formula, const Node *node, const Dim *index) {
  const Value *x = node_input(node, 0), *result = node_output(node);
  const Dim first[MAX_RANK] = {0};
  Dim inner[MAX_RANK] = {0}, inside = dim_of(1);
  for (int k = 0; k < x->shape->rank; k++) {
    inner[k] = dim_sub(index[k], dim_settle(node->pad_before[k]));
    if (!dim_same(x->shape->dims[k], result->shape->dims[k]))
      inside = dim_mul(inside, index_inside(inner[k], x->shape->dims[k]));
  }
  const char *own = guarded_value(formula, inside, x, inner);
  return choose(formula, result->type, inside, own, formula_value(formula, node_input(node, 1), first));
}

static const char *expand_extend(Formula *formula, const Node *node, const Dim *index) {
  const Value *x = node_input(node, 0);
  Dim inner[MAX_RANK] = {0};
  for (int k = 0; k < x->shape->rank; k++) {
    const Dim size = dim_settle(x->shape->dims[k]);
    inner[k] = index[k];
    if (dim_same(x->shape->dims[k], node_output(node)->shape->dims[k])) continue;
    const Dim at = dim_sub(index[k], dim_settle(node->pad_before[k]));
    inner[k] = formula_index(formula, border_source(node->border, at, size), size);
  }
  return formula_value(formula, x, inner);
}

static const char *expand_gather(Formula *formula, const Node *node, const Dim *index) {
  const Value *data = node_input(node, 0);
  Dim inner[MAX_RANK] = {0}, has_elements = dim_of(1);
  for (int k = 0, operand = 1; k < data->shape->rank; k++) {
    const Dim size = data->shape->dims[k];
    if (node->addressing.axis[k] != NO_AXIS) {
      inner[k] = index[node->addressing.axis[k]];
      continue;
    }
    const char *wanted = broadcast_value(formula, node_input(node, operand++), index);
    const char *clamped = arena_format(formula->arena, "op_max<i64>(op_min<i64>(%s, %s), 0)", wanted,
                                       formula_integer(formula, dim_plus(size, -1)));
    inner[k] = formula_computed_index(formula, clamped, size);
    has_elements = dim_mul(has_elements, dim_less(dim_of(0), size));
  }
  return guarded_value(formula, has_elements, data, inner);
}

static const char *expand(Formula *formula, const Value *value, const Dim *index) {
  const Node *node = value->producer;
  if (!node || !table_find(&formula->inside, &node, sizeof(Node *)))
    return formula_load(formula, value, index);
  switch (node->op) {
  case OP_MAP: return expand_map(formula, node, index);
  case OP_IOTA: return formula_let(formula, value->type, "%s", formula_integer(formula, index[0]));
  case OP_SIZES: return expand_sizes(formula, node, index);
  case OP_VIEW: return expand_view(formula, node, index);
  case OP_RESHAPE: return expand_reshape(formula, node, index);
  case OP_CONCAT: return expand_concat(formula, node, index);
  case OP_PAD: return expand_pad(formula, node, index);
  case OP_EXTEND: return expand_extend(formula, node, index);
  case OP_GATHER: return expand_gather(formula, node, index);
  default: fail(KILN_INTERNAL_ERROR, "internal error: a formula reached an unbound %s", op_name(node->op));
  }
}

const char *formula_value(Formula *formula, const Value *value, const Dim *index) {
  const char *bound = table_find(&formula->bindings, &value, sizeof(Value *));
  if (bound) return bound;
  const Dim elements = dim_settle(shape_elements(value->shape));
  if (dim_is(formula->guard, 0) || dim_is(elements, 0)) return formula_literal(formula, value->type, NULL);
  if (value->data && dim_is(elements, 1)) return formula_literal(formula, value->type, value->data);
  Dim key[3 + MAX_RANK] = {dim_of((intptr_t)value), dim_of(formula->binding_count), formula->guard},
              *at = key + 3;
  for (int k = 0; k < value->shape->rank; k++) at[k] = dim_settle(index[k]);
  void **text = table_slot(&formula->scope.values, key, (size_t)(3 + value->shape->rank) * sizeof *key);
  if (!*text) *text = (void *)expand(formula, value, at);
  return *text;
}
