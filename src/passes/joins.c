/* A pointwise convolution of two joined parts is the sum of one over each. Where a part is a slice of another
 * tensor, joining would copy it; the sum reads it where it lies. */
#include "cpu/cpu.h"
#include "ir/ops.h"
#include "passes/passes.h"

static bool is_pointwise(const Node *node) {
  if (node->op != OP_CONV || node->window.groups != 1 || node->window.transposed ||
      !node_input(node, 1)->data)
    return false;
  for (int axis = 0; axis < node->window.rank; axis++)
    if (!dim_is(node->window.size[axis], 1)) return false;
  return true;
}

static bool is_slice(const Value *value) { return value->producer && value->producer->op == OP_VIEW; }

static Value *convolve_part(const Node *conv, Value *part, Dim first_channel) {
  const Value *columns = op_slice(node_input(conv, 1), 1, first_channel, part->shape.dims[1], 1);
  Value *filter = op_constant(part->graph, columns->type, &columns->shape, cpu_evaluate_constant(columns));
  return op_conv(part, filter, &conv->window, node_output(conv)->shape.dims + 2);
}

static Value *split_convolution(Node *node, void *unused) {
  (void)unused;
  const Node *join = is_pointwise(node) ? node_input(node, 0)->producer : NULL;
  if (!join || join->op != OP_CONCAT || join->axis != 1 || join->inputs.count != 2 ||
      value_only_user(node_output(join)) != node)
    return NULL;
  Value *a = node_input(join, 0), *b = node_input(join, 1);
  /* Tensor cores take channels 16 at a time. */
  if (is_slice(a) == is_slice(b) || !dim_is_constant(a->shape.dims[1]) ||
      !dim_is_constant(b->shape.dims[1]) || !dim_divisible(a->shape.dims[1], 16) ||
      !dim_divisible(b->shape.dims[1], 16))
    return NULL;
  /* The slice comes last, so that the other part's convolution stays next to the layer that makes it. */
  if (is_slice(b)) {
    Value *first = convolve_part(node, a, dim_of(0));
    return op_binary(SCALAR_ADD, first, convolve_part(node, b, a->shape.dims[1]));
  }
  Value *first = convolve_part(node, b, a->shape.dims[1]);
  return op_binary(SCALAR_ADD, first, convolve_part(node, a, dim_of(0)));
}

void pass_split_joins(Graph *graph) { graph_rewrite(graph, split_convolution, NULL); }
