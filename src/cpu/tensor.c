#include "cpu/tensor.h"

#include "cpu/parallel.h"
#include "cpu/walk.h"

#include <stdlib.h>

Order order_row_major(void) {
  Order order;
  for (int k = 0; k < MAX_RANK; k++) order.axes[k] = k;
  return order;
}

Order order_channels_last(int rank) {
  Order order = order_row_major();
  for (int k = 1; k < rank - 1; k++) order.axes[k] = k + 1;
  order.axes[rank - 1] = 1;
  return order;
}

Order tensor_order(const Tensor *tensor) {
  int places[MAX_RANK], sorted[MAX_RANK], count = 0;
  for (int k = 0; k < tensor->rank; k++) {
    if (tensor->dims[k] == 1 || tensor->strides[k] == 0) continue;
    int at = count;
    for (; at > 0 && llabs(tensor->strides[sorted[at - 1]]) < llabs(tensor->strides[k]); at--)
      sorted[at] = sorted[at - 1];
    sorted[at] = k;
    places[count++] = k;
  }
  Order order = order_row_major();
  for (int i = 0; i < count; i++) order.axes[places[i]] = sorted[i];
  return order;
}

int64_t tensor_elements(const Tensor *tensor) {
  uint64_t elements = 1;
  for (int k = 0; k < tensor->rank; k++) elements *= (uint64_t)tensor->dims[k];
  return (int64_t)elements;
}

bool tensor_is_packed(const Tensor *tensor, Order order) {
  uint64_t stride = 1;
  for (int k = tensor->rank - 1; k >= 0; k--) {
    int axis = order.axes[k];
    if (tensor->dims[axis] != 1 && tensor->strides[axis] != (int64_t)stride) return false;
    stride *= (uint64_t)tensor->dims[axis];
  }
  return true;
}

Tensor tensor_at(const void *data, kiln_type type, const Tensor *like, Order order) {
  Tensor tensor = *like;
  tensor.data = (char *)data;
  tensor.buffer = NULL;
  tensor.type = type;
  uint64_t stride = 1;
  for (int k = like->rank - 1; k >= 0; k--) {
    tensor.strides[order.axes[k]] = (int64_t)stride;
    stride *= (uint64_t)like->dims[order.axes[k]];
  }
  return tensor;
}

Tensor tensor_borrow(Pool *pool, kiln_type type, const Tensor *like, Order order) {
  Buffer *buffer = pool_borrow(pool, (size_t)tensor_elements(like) * kiln_type_size(type));
  Tensor tensor = tensor_at(buffer->memory, type, like, order);
  tensor.buffer = buffer;
  return tensor;
}

Tensor tensor_packed(Pool *pool, const Tensor *tensor, kiln_type type, Order order) {
  if (tensor->type == type && tensor_is_packed(tensor, order)) {
    Tensor same = tensor_at(tensor->data, type, tensor, order);
    same.buffer = tensor->buffer;
    return same;
  }
  Tensor copy = tensor_borrow(pool, type, tensor, order);
  tensor_copy(&copy, tensor);
  return copy;
}

Tensor tensor_dense(Pool *pool, const Tensor *tensor, kiln_type type) {
  return tensor_packed(pool, tensor, type, order_row_major());
}

static void copy_tiles(const void *job, int64_t begin, int64_t end) {
  const Walk *walk = job;
  for (int64_t index = begin; index < end; index++) {
    Tile tile;
    walk_tile(walk, index, &tile);
    tile_copy(&tile, tile.places[0], tile.places[1]);
  }
}

void tensor_copy(const Tensor *to, const Tensor *from) {
  Walk walk;
  walk_plan(&walk, (const Tensor *[]){to, from}, 2, tensor_order(to));
  parallel_for(walk.tiles, TILE_ELEMENTS, copy_tiles, &walk);
}

void tensor_fill(const Tensor *to, const void *element, kiln_type type) {
  int64_t converted;
  type_convert(&converted, to->type, element, type, 1);
  tensor_copy(to, &(Tensor){.data = (char *)&converted, .type = to->type, .rank = to->rank});
}

void tensor_slice(Tensor *tensor, int axis, int64_t start, int64_t count, int64_t step) {
  tensor->data += start * tensor->strides[axis] * (int64_t)kiln_type_size(tensor->type);
  tensor->dims[axis] = count;
  tensor->strides[axis] *= count > 1 ? step : 1;
}

kiln_type wide_type(kiln_type type) {
  if (type_is_float(type)) return type_computed_in(type);
  return type_is_signed(type) ? KILN_INT64 : KILN_UINT64;
}
