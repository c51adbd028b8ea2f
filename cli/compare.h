/* Whether a tensor is what it should be, and how far off it is. */
#pragma once

#include "tensor.h"

/* A float may be off by share * (the largest expected magnitude) + relative * |expected| + absolute.
 * Other types must be equal. NaN and infinity pass only where they are expected. */
typedef struct Tolerance {
  double share, relative, absolute;
} Tolerance;

typedef struct Difference {
  double share;      /* the worst error over the largest expected magnitude */
  const char *fault; /* in words, or NULL if the tensor passes */
} Difference;

/* The difference of the first expected tensor that fails, else the largest. Tensors are matched by name. */
Difference tensors_compare(Tensors actual, Tensors expected, Tolerance tolerance);
