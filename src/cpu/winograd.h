/* Winograd's F(2 x 2, 3 x 3): a patch of 2 x 2 results takes 16 products for each pair of channels, where the
 * direct way takes 36. Its transforms only add and halve, so it is about as accurate. At each of the 16
 * points, the products are a matrix product with a row for each patch, which is the caller's to do. */
#pragma once

#include "cpu/window.h"

enum { WINOGRAD_POINTS = 16 };

typedef struct Winograd {
  Geometry geometry;
  int64_t inputs, outputs; /* channels */
  int64_t down, across, patches;
  int64_t chunk; /* patches that are transformed at a time, so as to stay in the cache */
  int64_t chunks_per_thread;
  int threads;
  int64_t spread_stride, product_stride; /* from point to point */

  /* The caller's to set. The tensors are FP32 and channels-last. */
  const float *x, *bias, *residual; /* the last two may be NULL */
  float *result, lowest, highest;
} Winograd;

/* Whether the convolution is of the kind, and large enough to gain. */
bool winograd_plan(Winograd *winograd, const Call *call);

/* From [outputs, inputs, 3, 3] to [points, inputs, outputs]. */
void winograd_spread_filter(float *spread, const float *filter, int64_t inputs, int64_t outputs);

/* A chunk's factors, as [points, patches, inputs]; and its results, from products [points, patches, outputs].
 */
void winograd_spread(const Winograd *winograd, int64_t chunk, float *spread);
void winograd_collect(const Winograd *winograd, int64_t chunk, const float *products);
