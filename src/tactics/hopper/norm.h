/* A layer or RMS normalisation that the matrix product after it takes in. The weights are scaled and centred
 * ahead of time, so the kernel multiplies the raw rows and then divides each by its deviation. */
#pragma once

#include "tactics/hopper/product.h"

struct Norm {
  const Value *result, *scale, *shift; /* the last two may be NULL */
  double epsilon;
  bool centred;
  bool stored; /* something else reads the result, so the kernel writes it too */
  Dim result_pitch;
};

/* Whether the site starts with a normalisation, and a product of its result that can take it in. */
bool product_match_normalised(const Site *site, Product *product);

/* Whether tiles of this width can store the result among them, if they have to. */
bool norm_fits(const Product *product, int tile_columns, bool loads_early);

/* Changes one column's weights into those for raw rows, and returns what the shift adds to its bias. */
float norm_fold(const Norm *norm, float *weights, int64_t channels);

/* Writes the struct that kernels/hopper/norm.cuh reads. */
void norm_describe(Launch *launch, const Product *product);
