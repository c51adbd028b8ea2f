/* Arithmetic on indices that formulas and families share. */
#pragma once

#include "ir/graph.h"

/* With the sizes that the bucket fixes as constants. */
Shape shape_settle(const Shape *shape);

/* Between an index and its position in row-major order. */
Dim index_flatten(const Shape *shape, const Dim *index);
void index_unflatten(const Shape *shape, Dim position, Dim *index);
/* The index into `to` of the element at the same position. */
void index_reshape(const Shape *from, const Dim *index, const Shape *to, Dim *reshaped);
/* The index into an operand that is broadcast. */
void index_broadcast(const Shape *shape, const Dim *index, Dim *own);

/* Whether 0 <= at < size. */
Dim index_inside(Dim at, Dim size);
