#include "tactics/product/pool.h"

#include "ir/layout.h"

bool pool_match(const Site *site, int index, const Product *product, Pool *pool) {
  if (index >= site->unit_count) return false;
  const Unit *unit = &site->units[index];
  const Node *node = unit->nodes.items[0];
  if (unit->nodes.count != 1 || node->op != OP_WINDOW || node->window->combiner != COMBINE_MAX ||
      node->window->rank != 2 || node_input(node, 0) != product->result)
    return false;
  *pool = (Pool){.result = node_output(node)};
  for (int direction = X; direction <= Y; direction++) {
    const int axis = 1 - direction;
    const Dim size = node->window->size[axis], pad = node->window->pad_before[axis];
    const int64_t stride = node->window->stride[axis], overlap = size.offset - stride;
    if (!dim_is_constant(size) || !dim_is_constant(pad) || node->window->dilation[axis] != 1 ||
        size.offset > 4 || overlap < 0 || overlap > 1 || pad.offset < 0 || pad.offset >= size.offset)
      return false;
    const Dim last = dim_sub(dim_times(dim_plus(image_size(pool->result, direction), -1), stride), pad);
    if (!dim_at_most(dim_plus(last, 1), product->size[direction])) return false;
    pool->size[direction] = (int)size.offset;
    pool->stride[direction] = (int)stride;
    pool->pad[direction] = (int)pad.offset;
  }
  return pool->result->type == product->result->type && product_fills_vectors(product) &&
         layout_has_aligned_rows(pool->result, 1);
}

bool pool_take_copies(const Site *site, int index, Pool *pool) {
  if (pool->copies.result) return false;
  pool->copies = site_vector_copies(site, index, pool->result);
  return pool->copies.result;
}

void pool_describe(Launch *launch, const Site *site, const Pool *pool) {
  const Setting settings[] = {{"POOL_X", pool->size[X]},          {"POOL_Y", pool->size[Y]},
                              {"POOL_STRIDE_X", pool->stride[X]}, {"POOL_STRIDE_Y", pool->stride[Y]},
                              {"POOL_PAD_X", pool->pad[X]},       {"POOL_PAD_Y", pool->pad[Y]}};
  const Dim *strides = pool->result->layout.strides;
  launch_settings(launch, settings, COUNT_OF(settings));
  launch_define_size(launch, "POOLED_HEIGHT", image_size(pool->result, Y));
  launch_define_size(launch, "POOLED_WIDTH", image_size(pool->result, X));
  Text *code = &launch->code;
  if (pool->copies.result) copies_describe_store(launch, site, &pool->copies);
  text_format(code,
              "template <class Bytes>\n"
              "FN void store_pooled(const Params &p, Bytes bytes, i64 image, i64 y, i64 x, int channel) {\n");
  if (!pool->copies.result || pool->copies.source_is_needed) {
    /* Counted in elements, the place would make the compiler store word by word. */
    text_format(
        code, "  ((Bytes *)%s)[(u64)(channel",
        launch_pointer(launch, recipe_value(launch->recipe, pool->result), pool->result->type, WRITE));
    text_format(code, " + image * %s", launch_size(launch, strides[0]));
    text_format(code, " + y * %s", launch_size(launch, strides[2]));
    text_format(code, " + x * %s) * %zu / sizeof(Bytes)] = bytes;\n", launch_size(launch, strides[3]),
                kiln_type_size(pool->result->type));
  }
  text_format(code, "%s}\n", pool->copies.result ? "  store_copies(p, bytes, image, y, x, channel);\n" : "");
}
