/* A convolution over a few channels that reads its input as cells (see kernels/product/stem.cu), with the
 * conversion before it. */
#pragma once

#include "tactics/product/product.h"

typedef struct Stem {
  Product product;
  int unit_count;
  int stack, along; /* pixels of the result that one product gives, and whether they follow along X or Y */
  int places;       /* that a pixel of the input takes in a cell */
  int planes, reach, steps;
} Stem;

/* `converts`: whether the first unit makes the convolution's input, element by element. */
bool stem_match(const Site *site, bool converts, Stem *stem);

static inline bool stem_is_wide(const Stem *stem) { return stem->product.operand == KILN_FLOAT32; }

/* How many pixels of the result lie side by side in one product. */
static inline int stem_abreast(const Stem *stem) { return stem->along == X ? stem->stack : 1; }
static inline int stem_cell_pixels(const Stem *stem) {
  return stem->product.inputs[0].stride[X] * stem_abreast(stem);
}

/* Sets the cells and steps, and says whether the weights then fit the registers. Along X, a filter's row is
 * whole steps. */
bool stem_stack(Stem *stem, int stack, int along);

/* Writes the product's struct and input(p, image, channel, y, x), and defines WEIGHTS, CELL_PLANES and the
 * INPUT_ sizes. The launch runs `unit_count` units of the site. */
void stem_describe(Launch *launch, const Site *site, int unit_count, const Stem *stem, const char *name);
