/* Sequences inside a graph. They are lists of tensors at import, and cost nothing when it runs. */
#include "onnx/operators.h"

#include <inttypes.h>

enum { MAX_LENGTH = 4096 };

/* NULL unless the sequence is stacked. */
static Value *stack_operand(const Call *call) {
  Binding binding = operand_binding(call, 0);
  return binding.stacked ? body_capture(call->scope->body, binding.sequence->items[0]) : NULL;
}

Binding stacked_sequence(const Call *call, Value *stack) {
  Values *one = NEW(call->scope->names.arena, Values, 1);
  PUSH(call->scope->names.arena, *one, stack);
  return (Binding){.sequence = one, .stacked = true};
}

Value *sequence_stack(Scope *scope, Binding binding) {
  expect(binding.sequence, "a tensor stands where a sequence must");
  Values parts = {0};
  EACH(item, *binding.sequence) {
    Value *part = body_capture(scope->body, *item);
    PUSH(scope->names.arena, parts, binding.stacked ? part : insert_axis(part, 0));
  }
  return parts.count ? op_concat(parts.items, parts.count, 0) : NULL;
}

/* A copy, for the caller to change. */
static Values sequence_operand(const Call *call) {
  const Values *sequence = operand_binding(call, 0).sequence;
  expect(sequence, "its first input must be a sequence");
  if (stack_operand(call))
    fail(KILN_UNSUPPORTED, "a sequence whose length is open can change only by growing at its end");
  Values items = {0};
  EACH(item, *sequence) PUSH(call->scope->names.arena, items, body_capture(call->scope->body, *item));
  return items;
}

static void limit_length(int64_t length) {
  if (length > MAX_LENGTH) fail(KILN_UNSUPPORTED, "a sequence is past the limit of %d tensors", MAX_LENGTH);
}

static Value *give_sequence(const Call *call, Values items) {
  limit_length(items.count);
  bind_result(call, 0, (Binding){.sequence = arena_copy(call->scope->names.arena, &items, sizeof items)});
  return NULL;
}

/* At most `last`, which it is if it is left out. */
static int position_operand(const Call *call, int index, int length, int last) {
  int64_t position = has_operand(call, index) ? constant_integer(call, index) : last;
  expect(position >= -length && position <= last && last >= 0,
         "the position %" PRId64 " is outside a sequence of %d", position, length);
  return (int)(position < 0 ? position + length : position);
}

static Value *lower_construct(Call *call) { return give_sequence(call, operands_from(call, 0)); }
static Value *lower_length(Call *call) {
  const Value *stack = stack_operand(call);
  return op_size(call->graph, KILN_INT64, stack ? size_at(stack, 0) : dim_of(sequence_operand(call).count));
}

static Value *lower_at(Call *call) {
  Value *stack = stack_operand(call);
  if (stack) return take(stack, 0, from_end(scalar_operand(call, 1), size_at(stack, 0)));
  Values items = sequence_operand(call);
  return items.items[position_operand(call, 1, items.count, items.count - 1)];
}

static Value *lower_insert(Call *call) {
  Value *stack = stack_operand(call);
  if (stack && !has_operand(call, 2)) {
    bind_result(call, 0, stacked_sequence(call, join(stack, insert_axis(operand(call, 1), 0), 0)));
    return NULL;
  }
  Values items = sequence_operand(call);
  int position = position_operand(call, 2, items.count, items.count);
  PUSH(call->scope->names.arena, items, NULL);
  for (int i = items.count - 1; i > position; i--) items.items[i] = items.items[i - 1];
  items.items[position] = operand(call, 1);
  return give_sequence(call, items);
}

static Value *lower_erase(Call *call) {
  Values items = sequence_operand(call);
  for (int i = position_operand(call, 1, items.count, items.count - 1); i < items.count - 1; i++)
    items.items[i] = items.items[i + 1];
  items.count--;
  return give_sequence(call, items);
}

static Value *lower_split(Call *call) {
  Value *x = operand(call, 0), *split = optional_operand(call, 1);
  int axis = axis_attribute(call, 0, rank_of(x));
  Dim total = size_at(x, axis);
  if (split && rank_of(split))
    return give_sequence(call, split_by_sizes(x, axis, sizes_up_to(call, split, total)));
  Dim each = split ? size_operand(call, 1) : ONE;
  graph_require(call->graph, dim_less(ZERO, each), "the parts' size must be positive");
  Dim count = dim_ceil_div(total, each);
  int64_t length = dim_optimum(count);
  limit_length(length);
  graph_require(call->graph, dim_equal(count, dim_of(length)),
                "a sequence must be as long as it is at the optimum shape");
  Values parts = split_by_sizes(x, axis, even_parts(call->graph, total, each, (int)length));
  if (!split && !flag_attribute(call, "keepdims", true))
    EACH(part, parts) *part = drop_axes(*part, 1U << axis);
  return give_sequence(call, parts);
}

static Value *concat_stacked(const Call *call, Value *stack, bool new_axis) {
  int axis = axis_attribute(call, 0, rank_of(stack) - !new_axis);
  Value *y = move_axis(stack, 0, axis);
  if (new_axis) return y;
  Shape shape = {0};
  for (int k = 1; k < rank_of(stack); k++) shape_append(&shape, size_at(stack, k));
  shape.dims[axis] = dim_mul(shape.dims[axis], size_at(stack, 0));
  return op_reshape(y, &shape);
}

static Value *lower_concat(Call *call) {
  bool stacks = flag_attribute(call, "new_axis", false);
  if (stack_operand(call)) return concat_stacked(call, stack_operand(call), stacks);
  Values items = sequence_operand(call);
  expect(items.count > 0, "the sequence is empty");
  int rank = rank_of(items.items[0]), axis = axis_attribute(call, 0, rank + stacks);
  EACH(item, items) {
    expect_rank(*item, rank, rank, "each tensor");
    if (stacks) *item = insert_axis(*item, axis);
  }
  return op_concat(items.items, items.count, axis);
}

const Operator sequence_operators[] = {
    ROW("ConcatFromSequence", 1, lower_concat),
    ROW("SequenceAt", 2, lower_at),
    ROW("SequenceConstruct", ANY_NUMBER, lower_construct),
    ROW("SequenceEmpty", 0, lower_construct),
    ROW("SequenceErase", 2, lower_erase),
    ROW("SequenceInsert", 3, lower_insert),
    ROW("SequenceLength", 1, lower_length),
    ROW("SplitToSequence", 2, lower_split, .note = "The optimum shape decides the length."),
    {0},
};
