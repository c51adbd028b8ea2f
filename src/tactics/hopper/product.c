/* Recognises products. */
#include "tactics/hopper/product.h"

#include "base/integer.h"
#include "ir/layout.h"

Dim image_size(const Value *value, int direction) {
  const int axis = value->shape.rank - 1 - direction;
  return axis >= 2 ? value->shape.dims[axis] : dim_of(1);
}

static bool match_window(const Node *conv, ProductInput *input) {
  const Window *window = &conv->window;
  if (window->transposed || window->rank > 2) return false;
  if (window->groups != 1) {
    input->group = input->channels;
    input->channels = GROUPED_COLUMNS;
    if (input->group < 2 || GROUPED_COLUMNS % input->group ||
        !dim_is(node_output(conv)->shape.dims[1], input->group * window->groups))
      return false;
  }
  for (int direction = 0; direction < window->rank; direction++) {
    const int axis = window->rank - 1 - direction;
    if (window->size[axis].offset > 256 || window->stride[axis] > 256 || window->dilation[axis] > 256)
      return false;
    input->taps[direction] = (int)window->size[axis].offset;
    input->stride[direction] = (int)window->stride[axis];
    input->dilation[direction] = (int)window->dilation[axis];
    input->pad[direction] = window->pad_before[axis];
    input->is_matrix &= input->taps[direction] == 1 && input->stride[direction] == 1 &&
                        dim_is(input->pad[direction], 0) &&
                        dim_same(image_size(input->x, direction), image_size(node_output(conv), direction));
  }
  return true;
}

static int column_axis(const Node *node) {
  return node->op == OP_CONV ? 1 : node_output(node)->shape.rank - 1;
}

static bool match_input(const Node *node, ProductInput *input) {
  if (!node || !node_is_product(node)) return false;
  const Value *x = node_input(node, 0), *weights = node_input(node, 1);
  if (x->type != KILN_FLOAT16 || !weights->data || x->data) return false;
  *input = (ProductInput){node,
                          x,
                          weights,
                          weights->shape.dims[node->op == OP_CONV ? 1 : x->shape.rank - 2].offset,
                          0,
                          {1, 1},
                          {1, 1},
                          {1, 1},
                          .is_matrix = true};
  if (node->op == OP_CONV && !match_window(node, input)) return false;
  for (int axis = 0; node->op == OP_MATMUL && axis < weights->shape.rank - 2; axis++)
    if (!dim_is(weights->shape.dims[axis], 1)) return false;
  input->is_matrix = input->is_matrix && layout_is_matrix(x, column_axis(node), &input->pitch);
  return input->channels > 0;
}

static bool is_column_constant(const Value *value, int axis) {
  for (int k = 0; k < value->shape.rank; k++)
    if (k != axis && !dim_is(value->shape.dims[k], 1)) return false;
  return value->data;
}

/* What `value` is added to, if that is all that happens to it and happens at the site. */
static const Value *added_to(const Site *site, const Value *value) {
  const Node *add = value_only_user(value);
  if (!node_is_map(add, SCALAR_ADD) || !site_holds(site, site->unit_count, add)) return NULL;
  return node_input(add, node_input(add, 0) == value);
}

static const Value *add_biases(const Site *site, Product *product, const Value *sum) {
  for (const Value *other;
       (other = added_to(site, sum)) && is_column_constant(other, product->column_axis);) {
    PUSH(site->arena, product->biases, other);
    sum = node_output(value_only_user(sum));
  }
  return sum;
}

/* The widest step that pads the channels by no more than an eighth. */
static void cut_depth(Product *product) {
  for (product->depth = 64;; product->depth /= 2) {
    int64_t least = 0;
    product->steps = 0;
    for (ProductInput *input = product->inputs; input < product->inputs + product->input_count; input++) {
      const int taps = input->taps[X] * input->taps[Y];
      input->steps = taps * (int)ceil_div(input->channels, product->depth);
      product->steps += input->steps;
      least += taps * round_up(input->channels, 16);
    }
    if (product->depth == 16 || (int64_t)product->steps * product->depth * 8 <= least * 9) return;
  }
}

static void find_residual(const Site *site, Product *product) {
  EACH(node, site->units[site->unit_count - 1].nodes)
    EACH(input, (*node)->inputs) {
      const Value *operand = *input;
      if ((*node)->op == OP_MAP && operand->type == KILN_FLOAT16 && !operand->data &&
          !site_holds(site, site->unit_count, operand->producer) &&
          shape_same(&operand->shape, &product->result->shape) &&
          layout_is_matrix(operand, product->column_axis, &product->residual_pitch)) {
        product->residual = operand;
        return;
      }
    }
}

bool product_match(const Site *whole, int first, int unit_count, Product *product) {
  if (whole->device->sm != 90 || first + unit_count > whole->unit_count) return false;
  Site site = *whole;
  site.units += first;
  site.unit_count = unit_count;
  *product = (Product){.unit_count = unit_count, .input_count = unit_count};
  ASSERT(unit_count == 1 || unit_count == 2);
  const Value *sums[2] = {0};
  for (int i = 0; i < unit_count; i++) {
    const Node *anchor = site.units[i].anchor;
    if (!match_input(anchor, &product->inputs[i]) || site.units[i].outputs.count != 1 ||
        (product->inputs[i].group && unit_count > 1))
      return false;
    product->column_axis = column_axis(anchor);
    sums[i] = add_biases(&site, product, node_output(anchor));
  }
  product->sum = sums[0];
  if (unit_count == 2) {
    if (added_to(&site, sums[0]) != sums[1] || added_to(&site, sums[1]) != sums[0] ||
        site.units[0].anchor->op != site.units[1].anchor->op || !shape_same(&sums[0]->shape, &sums[1]->shape))
      return false;
    product->sum = add_biases(&site, product, node_output(value_only_user(sums[0])));
  }
  const Value *result = product->result = site.units[unit_count - 1].outputs.items[0];
  Shape rows = result->shape;
  rows.dims[product->column_axis] = dim_of(1);
  product->rows = shape_elements(&rows);
  product->columns = dim_optimum(result->shape.dims[product->column_axis]);
  for (int direction = X; direction <= Y; direction++)
    product->size[direction] =
        product->inputs[0].node->op == OP_CONV ? image_size(result, direction) : dim_of(1);
  product->result_is_matrix = result->type == KILN_FLOAT16 &&
                              layout_is_matrix(result, product->column_axis, &product->result_pitch) &&
                              layout_has_room_after_rows(result, product->column_axis);
  product->stored = result;
  product->stores_eights = product->result_is_matrix && product->columns % 8 == 0;
  find_residual(&site, product);
  cut_depth(product);
  return type_computed_in(result->type) == KILN_FLOAT32 && product->columns > 0 &&
         product->columns < 1 << 24 && dim_range(product->rows).max < INT32_MAX - 1024;
}

bool product_take_shuffle(const Site *site, int first, Product *product) {
  if (first + product->unit_count == site->unit_count) return false;
  const Unit *unit = &site->units[first + product->unit_count];
  const Node *node = unit->nodes.items[0];
  if (unit->nodes.count != 1 || node->op != OP_RESHAPE || value_only_user(product->result) != node)
    return false;
  const Value *stored = node_output(node);
  const Shape *from = &product->result->shape, *to = &stored->shape;
  const int added = to->rank - from->rank, innermost = product->column_axis + added;
  if (added < 1) return false;
  for (int axis = 0; axis < from->rank; axis++)
    if (axis != product->column_axis &&
        !dim_same(from->dims[axis], to->dims[axis < product->column_axis ? axis : axis + added]))
      return false;
  product->unit_count++;
  product->stored = stored;
  product->result_is_matrix = false;
  product->stores_eights = stored->type == KILN_FLOAT16 && dim_divisible(to->dims[innermost], 8) &&
                           layout_has_aligned_rows(stored, innermost);
  return true;
}

static bool fits_corner(Dim corner) {
  return dim_at_most(dim_of(-112), corner) && dim_at_most(corner, dim_of(112));
}

/* An im2col map of a 4-D tensor has 8 bits for each corner and tap offset, and strides up to 8. */
bool product_is_fetchable(const Product *product) {
  for (const ProductInput *input = product->inputs; input < product->inputs + product->input_count; input++) {
    if (input->is_matrix) continue;
    if (input->node->op != OP_CONV || !layout_has_aligned_rows(input->x, 1)) return false;
    for (int direction = X; direction <= Y; direction++) {
      if (input->stride[direction] > 8 || product_reach(input, direction) > 112 ||
          !fits_corner(input->pad[direction]) || !fits_corner(product_last_window(product, input, direction)))
        return false;
    }
  }
  return true;
}

Dim product_last_window(const Product *product, const ProductInput *input, int direction) {
  const Dim start = dim_times(dim_plus(product->size[direction], -1), input->stride[direction]);
  return dim_sub(dim_sub(start, input->pad[direction]), dim_plus(image_size(input->x, direction), -1));
}
