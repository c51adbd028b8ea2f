/* Arithmetic on indices that formulas and families share. */
#pragma once

#include "ir/graph.h"

/* With the sizes that the bucket fixes as constants. */
Shape shape_settle(const Shape *shape);

/* Between an index and its position in row-major order. */
Dim index_flatten(const Shape *shape, const Dim *index);
void index_unflatten(const Shape *shape, Dim position, Dim *index);

/* Whether 0 <= at < size. */
Dim index_inside(Dim at, Dim size);
