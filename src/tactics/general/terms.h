/* Reductions, windows, convolutions and matrix products alike: each element of the result combines terms, one
 * for each index into a shape called the depth. */
#pragma once

#include "tactics/general/general.h"

/* A reduction's has its operand's rank. A window's is its taps; a convolution's adds a group's channels. */
Shape terms_depth(const Node *node);
Combiner terms_combiner(const Node *node);

/* The term for the result's element at `index`. Adds a guard that it exists; a product's is 0 if not. */
const char *terms_element(Formula *formula, const Node *node, const Dim *index, const Dim *depth);
/* One of a product's two factors; 0 where it does not exist or a guard fails. */
const char *terms_factor(Formula *formula, const Node *node, int side, const Dim *index, const Dim *depth);

/* How many neighbouring results of a transposed convolution each use their own share of the taps; else 1. */
int64_t terms_phases(const Node *node, int spatial_axis);

/* Has the formula read a convolution's constant filter from a copy with the output channels innermost. */
void terms_pack_filter(Kernel *kernel, const Node *node);
