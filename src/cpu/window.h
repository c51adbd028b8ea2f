/* The geometry of a pooling or convolution in numbers, always on three spatial axes: the first may be 1 long.
 */
#pragma once

#include "cpu/kernels.h"

typedef struct Geometry {
  int64_t in[MAX_SPATIAL], out[MAX_SPATIAL], size[MAX_SPATIAL];
  int64_t stride[MAX_SPATIAL], dilation[MAX_SPATIAL], pad_before[MAX_SPATIAL];
  int64_t in_pixels, out_pixels, taps;
} Geometry;

Geometry call_geometry(const Call *call);

/* A row-major index as a position among `sizes`. */
static inline void spatial_position(int64_t index, const int64_t *sizes, int64_t *position) {
  for (int k = MAX_SPATIAL - 1; k >= 0; k--) {
    position[k] = index % sizes[k];
    index /= sizes[k];
  }
}
