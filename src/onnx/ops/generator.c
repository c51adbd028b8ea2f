/* Operators that make tensors from little or nothing. */
#include "onnx/operators.h"

static Value *lower_constant(Call *call) {
  Graph *graph = call->graph;
  Value *tensor = tensor_attribute(call, has_attribute(call, "value") ? "value" : "sparse_value");
  if (tensor) return tensor;
  if (has_attribute(call, "value_float"))
    return op_scalar(graph, KILN_FLOAT32, number_attribute(call, "value_float", 0));
  if (has_attribute(call, "value_int"))
    return op_size(graph, KILN_INT64, dim_of(integer_attribute(call, "value_int", 0)));
  if (has_attribute(call, "value_floats")) {
    Numbers list = numbers_attribute(call, "value_floats");
    return numbers_constant(graph, KILN_FLOAT32, SHAPE(dim_of(list.count)), list.items);
  }
  if (has_attribute(call, "value_string") || has_attribute(call, "value_strings"))
    fail(KILN_UNSUPPORTED, "the element type string is not supported");
  expect(has_attribute(call, "value_ints"), "it has no value");
  Sizes list = sizes_argument(call, "value_ints", 0);
  return op_sizes(graph, KILN_INT64, SHAPE(dim_of(list.count)), list.items);
}

static Value *lower_constant_of_shape(Call *call) {
  Shape shape = shape_operand(call, 0);
  Value *value = tensor_attribute(call, "value");
  return op_broadcast(value ? op_reshape(value, &(Shape){0}) : op_scalar(call->graph, KILN_FLOAT32, 0),
                      &shape);
}

static Dim range_length(const Call *call, Value *start, Value *limit, Value *step) {
  Value *span = subtract(limit, start), *count;
  if (type_is_float(span->type)) {
    count = op_unary(SCALAR_CEIL, divide(span, step));
  } else {
    Value *stride = absolute(step);
    count = divide(add(maximum(where(is_negative(step), op_unary(SCALAR_NEG, span), span), number(span, 0)),
                       plus(stride, -1)),
                   stride);
  }
  return sizes_of(call, maximum(cast(count, KILN_INT64), op_scalar(call->graph, KILN_INT64, 0))).items[0];
}

static Value *lower_range(Call *call) {
  Value *start = scalar_operand(call, 0), *limit = scalar_operand(call, 1), *step = scalar_operand(call, 2);
  double fixed;
  expect(!value_is_scalar(step, &fixed) || fixed != 0, "its step is 0");
  Value *y = cast(op_iota(call->graph, range_length(call, start, limit, step)), start->type);
  if (!value_is_scalar(step, &fixed) || fixed != 1) y = multiply(y, step);
  return value_is_scalar(start, &fixed) && fixed == 0 ? y : add(y, start);
}

static Value *lower_one_hot(Call *call) {
  Value *indices = cast(operand(call, 0), KILN_INT64),
        *values = op_reshape(operand(call, 2), SHAPE(dim_of(2)));
  Dim depth = size_operand(call, 1);
  require_sizes(call->graph, SHAPE(depth));
  int rank = rank_of(indices) + 1, axis = axis_attribute(call, -1, rank);
  if (call->opset >= 11) indices = from_end(indices, depth);
  indices = insert_axis(indices, axis);
  return where(equal(indices, positions(call->graph, depth, axis, rank)), pick(values, 0, ONE),
               pick(values, 0, ZERO));
}

const Operator generator_operators[] = {
    ROW("Constant", 0, lower_constant),
    ROW("ConstantOfShape", 1, lower_constant_of_shape),
    ROW("OneHot", 3, lower_one_hot),
    ROW("Range", 3, lower_range, .widens = true),
    {0},
};
