/* Goes through strided tensors together, in tiles small enough for the first-level cache. A tile has several
 * rows so that a short innermost axis (channels, often) still makes long loops. */
#pragma once

#include "cpu/tensor.h"

enum { TILE_ELEMENTS = 512, MAX_WALKED = 16 };

typedef struct Walk {
  int rank, count; /* the last two axes are rows and columns */
  int64_t dims[MAX_RANK + 2];
  int64_t strides[MAX_WALKED][MAX_RANK + 2];
  const Tensor *tensors[MAX_WALKED];
  int64_t element_bytes[MAX_WALKED];
  int64_t tile_rows, tile_columns, tiles_down, tiles_across, tiles;
} Walk;

/* Where one tensor has its part of a tile. */
typedef struct Place {
  char *data;
  kiln_type type;
  int64_t row_stride, column_stride;
} Place;

typedef struct Tile {
  int rows, columns;
  Place places[MAX_WALKED];
} Tile;

/* The first tensor gives the sizes; the others repeat along their axes of size 1. */
void walk_plan(Walk *walk, const Tensor *const *tensors, int count, Order order);
/* Makes the tiles single rows, so that their numbering follows the order exactly. */
void walk_keep_order(Walk *walk);
void walk_tile(const Walk *walk, int64_t index, Tile *tile);

static inline Place tile_packed_at(const Tile *tile, void *data, kiln_type type) {
  return (Place){data, type, tile->columns, 1};
}
static inline bool tile_is_packed(const Tile *tile, Place place) {
  return place.column_stride == 1 && (tile->rows == 1 || place.row_stride == tile->columns);
}
void tile_copy(const Tile *tile, Place to, Place from);
