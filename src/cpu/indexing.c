/* Gather and scatter. */
#include "base/integer.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/scalar.h"
#include "cpu/walk.h"

#include <string.h>

/* The tensors of the walk: the result or the updates, the data as if every index were 0, then the indices. */
enum { WALKED, DATA, FIRST_INDEX };

typedef struct Addresser {
  Walk walk;
  Tensor origin;
  int index_count;
  int64_t sizes[MAX_RANK], strides[MAX_RANK]; /* of the data, along the indexed axes */
} Addresser;

static void plan_addresses(Addresser *addresser, const Addressing *addressing, const Tensor *walked,
                           const Tensor *data, const Tensor *const *indices, Order order) {
  const Tensor *tensors[MAX_WALKED] = {walked, &addresser->origin};
  Tensor *origin = &addresser->origin;
  *origin = (Tensor){.data = data->data, .type = data->type, .rank = walked->rank};
  memcpy(origin->dims, walked->dims, sizeof origin->dims);
  int count = 0;
  for (int k = 0; k < data->rank; k++) {
    int axis = addressing->axis[k];
    if (axis != NO_AXIS) {
      if (walked->dims[axis] > data->dims[k])
        fail(KILN_INVALID_ARGUMENT, "at these sizes it addresses %lld elements of an axis that has %lld",
             (long long)walked->dims[axis], (long long)data->dims[k]);
      origin->strides[axis] += data->strides[k];
      continue;
    }
    addresser->sizes[count] = data->dims[k];
    addresser->strides[count] = data->strides[k];
    tensors[FIRST_INDEX + count] = indices[count];
    count++;
  }
  addresser->index_count = count;
  walk_plan(&addresser->walk, tensors, FIRST_INDEX + count, order);
}

/* Elements from the data's place in the tile, with indices clamped. Clears `inside` if one had to be. */
static inline int64_t address(const Addresser *addresser, const Tile *tile, int row, int column,
                              bool *inside) {
  int64_t offset = row * tile->places[DATA].row_stride + column * tile->places[DATA].column_stride;
  for (int i = 0; i < addresser->index_count; i++) {
    const Place *place = &tile->places[FIRST_INDEX + i];
    int64_t at = row * place->row_stride + column * place->column_stride;
    int64_t index = place->type == KILN_INT32 ? ((int32_t *)place->data)[at] : ((int64_t *)place->data)[at];
    int64_t clamped = min_of(max_of(index, 0), addresser->sizes[i] - 1);
    *inside &= clamped == index;
    offset += clamped * addresser->strides[i];
  }
  return offset;
}

static inline void copy_element(char *to, const char *from, int64_t bytes) {
  if (bytes == 4)
    memcpy(to, from, 4);
  else
    memcpy(to, from, (size_t)bytes);
}

static bool moves_whole_rows(const Addresser *addresser, const Tile *tile) {
  for (int i = 0; i < addresser->index_count; i++)
    if (tile->places[FIRST_INDEX + i].column_stride) return false;
  return tile->places[DATA].column_stride == 1;
}

static void gather_tiles(const void *job, int64_t begin, int64_t end) {
  const Addresser *addresser = job;
  int64_t bytes = addresser->walk.element_bytes[DATA];
  bool inside = true;
  for (int64_t index = begin; index < end; index++) {
    Tile tile;
    walk_tile(&addresser->walk, index, &tile);
    int together = moves_whole_rows(addresser, &tile) ? tile.columns : 1;
    for (int row = 0; row < tile.rows; row++)
      for (int column = 0; column < tile.columns; column += together)
        copy_element(tile.places[WALKED].data + (row * tile.places[WALKED].row_stride + column) * bytes,
                     tile.places[DATA].data + address(addresser, &tile, row, column, &inside) * bytes,
                     together * bytes);
  }
}

Tensor run_gather(const Call *call) {
  const Tensor *data = call->inputs[0];
  if (!tensor_elements(data)) fail(KILN_INVALID_ARGUMENT, "it picks elements from an empty tensor");
  Order order = data->rank == call->shape.rank ? tensor_order(data) : order_row_major();
  Tensor result = tensor_borrow(call->pool, data->type, &call->shape, order);
  Addresser addresser;
  plan_addresses(&addresser, &call->node->addressing, &result, data, call->inputs + 1, order);
  parallel_for(addresser.walk.tiles, TILE_ELEMENTS, gather_tiles, &addresser);
  return result;
}

Tensor run_scatter(const Call *call) {
  const Addressing *addressing = &call->node->addressing;
  kiln_type type = type_computed_in(call->shape.type);
  ScalarLoop combine = NULL;
  if (addressing->combiner != COMBINE_REPLACE) {
    type = wide_type(type);
    combine = scalar_kernel(combiner_scalar_op(addressing->combiner), type, true).loop;
  }
  Tensor result = tensor_borrow(call->pool, type, &call->shape, order_row_major());
  tensor_copy(&result, call->inputs[0]);
  Tensor updates = tensor_dense(call->pool, call->inputs[1], type);
  Addresser addresser;
  plan_addresses(&addresser, addressing, &updates, &result, call->inputs + 2, order_row_major());
  walk_keep_order(&addresser.walk);
  int64_t bytes = (int64_t)kiln_type_size(type);
  for (int64_t index = 0; index < addresser.walk.tiles; index++) {
    Tile tile;
    walk_tile(&addresser.walk, index, &tile);
    int together = moves_whole_rows(&addresser, &tile) ? tile.columns : 1;
    for (int column = 0; column < tile.columns; column += together) {
      bool inside = true;
      char *target = tile.places[DATA].data + address(&addresser, &tile, 0, column, &inside) * bytes;
      const char *update = tile.places[WALKED].data + column * bytes;
      if (inside && combine)
        combine(target, target, update, NULL, together);
      else if (inside)
        copy_element(target, update, together * bytes);
    }
  }
  return narrowed(call, &result);
}
