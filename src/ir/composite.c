/* Softmax, normalisation and attention as primitives. */
#include "ir/composite.h"

#include <math.h>

static Value *widened(Value *x) { return op_cast(x, type_computed_in(x->type)); }
static Value *with_number(ScalarOp op, Value *x, double number) {
  return op_binary(op, x, op_scalar(x->graph, x->type, number));
}

Value *composite_mean(Value *x, unsigned axes) {
  Value *total = op_reduce(widened(x), COMBINE_SUM, axes);
  return op_cast(op_binary(SCALAR_DIV, total, op_size(x->graph, total->type, size_product(x, axes))),
                 x->type);
}

Value *composite_row_mean_of(const Value *mean) {
  const Node *divide = mean ? mean->producer : NULL;
  const Node *sum = node_is_map(divide, SCALAR_DIV) ? node_input(divide, 0)->producer : NULL;
  double count;
  if (!sum || sum->op != OP_REDUCE || sum->reduce.combiner != COMBINE_SUM ||
      !value_is_scalar(node_input(divide, 1), &count))
    return NULL;
  Value *x = node_input(sum, 0);
  if (!x->shape->rank || sum->reduce.axes != 1U << (x->shape->rank - 1)) return NULL;
  const Dim size = x->shape->dims[x->shape->rank - 1];
  return dim_is_constant(size) && count == (double)size.offset ? x : NULL;
}

Value *composite_softmax(Value *x, unsigned axes, bool logarithm) {
  Value *wide = widened(x);
  Value *shifted = op_binary(SCALAR_SUB, wide, op_reduce(wide, COMBINE_MAX, axes));
  Value *powers = op_unary(SCALAR_EXP, shifted);
  Value *total = op_reduce(powers, COMBINE_SUM, axes);
  return op_cast(logarithm ? op_binary(SCALAR_SUB, shifted, op_unary(SCALAR_LOG, total))
                           : op_binary(SCALAR_DIV, powers, total),
                 x->type);
}

const Node *composite_maximum_in(const Value *powers) {
  const Node *shift =
      node_is_map(powers->producer, SCALAR_EXP) ? node_input(powers->producer, 0)->producer : NULL;
  const Node *largest = node_is_map(shift, SCALAR_SUB) ? node_input(shift, 1)->producer : NULL;
  return largest && largest->op == OP_REDUCE && largest->reduce.combiner == COMBINE_MAX &&
                 node_input(largest, 0) == node_input(shift, 0)
             ? largest
             : NULL;
}

Value *composite_normalise(Value *x, Normalisation *normalisation) {
  Value *y = widened(x);
  if (normalisation->centred) {
    normalisation->mean = composite_mean(y, normalisation->axes);
    y = op_binary(SCALAR_SUB, y, normalisation->mean);
  }
  Value *variance = composite_mean(op_binary(SCALAR_MUL, y, y), normalisation->axes);
  Value *deviation = op_unary(SCALAR_SQRT, with_number(SCALAR_ADD, variance, normalisation->epsilon));
  normalisation->inverse_deviation = op_binary(SCALAR_DIV, op_scalar(x->graph, y->type, 1), deviation);
  y = op_binary(SCALAR_MUL, y, normalisation->inverse_deviation);
  if (normalisation->scale) y = op_binary(SCALAR_MUL, y, normalisation->scale);
  if (normalisation->bias) y = op_binary(SCALAR_ADD, y, normalisation->bias);
  return op_cast(y, x->type);
}

static Value *scaled(Value *scores, double scale, Dim size) {
  if (scale != 0) return with_number(SCALAR_MUL, scores, scale);
  if (dim_is_constant(size)) return with_number(SCALAR_MUL, scores, 1 / sqrt((double)size.offset));
  return op_binary(SCALAR_DIV, scores, op_unary(SCALAR_SQRT, op_size(scores->graph, scores->type, size)));
}

/* Whether each query sees any key; NULL without a mask. */
static Value *sees_a_key(const Attention *attention) {
  Value *seen = attention->allowed, *bias = attention->bias;
  if (bias) {
    Value *open = op_unary(SCALAR_NOT, with_number(SCALAR_EQUAL, bias, -INFINITY));
    seen = seen ? op_binary(SCALAR_AND, seen, open) : open;
  }
  return seen ? op_reduce(op_raise_rank(seen, 4), COMBINE_MAX, 1U << 3) : NULL;
}

Value *composite_attention(Attention *attention) {
  Value *scores = op_matmul(attention->query, op_transpose(attention->key, (const int[]){0, 1, 3, 2}));
  scores->type = type_computed_in(scores->type); /* before scaling, they can be past FP16's range */
  attention->scores[STAGE_SCALED] = scores =
      scaled(scores, attention->scale, attention->query->shape->dims[3]);
  if (attention->softcap > 0)
    scores =
        with_number(SCALAR_MUL, op_unary(SCALAR_TANH, with_number(SCALAR_DIV, scores, attention->softcap)),
                    attention->softcap);
  attention->scores[STAGE_CAPPED] = scores;
  if (attention->bias) scores = op_binary(SCALAR_ADD, scores, attention->bias);
  if (attention->allowed)
    scores = op_select(attention->allowed, scores, op_scalar(scores->graph, scores->type, -INFINITY));
  attention->scores[STAGE_MASKED] = scores;
  attention->scores[STAGE_WEIGHTS] = scores = composite_softmax(scores, 1U << 3, false);
  Value *y = op_matmul(op_cast(scores, attention->value->type), attention->value),
        *seeing = sees_a_key(attention);
  if (seeing) y = op_select(seeing, y, op_scalar(y->graph, y->type, 0));
  return op_cast(y, attention->query->type);
}
