/* Arithmetic on indices that formulas and families share. */
#include "tactics/indexing.h"

Shape shape_settle(const Shape *shape) {
  Shape settled = *shape;
  for (int k = 0; k < shape->rank; k++) settled.dims[k] = dim_settle(shape->dims[k]);
  return settled;
}

Dim index_flatten(const Shape *shape, const Dim *index) {
  Dim position = dim_of(0);
  for (int k = 0; k < shape->rank; k++)
    position = dim_add(dim_mul(position, dim_settle(shape->dims[k])), index[k]);
  return position;
}

void index_unflatten(const Shape *shape, Dim position, Dim *index) {
  const Shape settled = shape_settle(shape);
  int outermost = 0;
  while (outermost < shape->rank && dim_is(settled.dims[outermost], 1)) outermost++;
  for (int k = shape->rank - 1; k >= 0; k--) {
    index[k] = k == outermost ? position : dim_mod(position, settled.dims[k]);
    position = dim_div(position, settled.dims[k]);
  }
}

/* Axes are matched in the smallest groups of equal size, which leaves little to be simplified. */
void index_reshape(const Shape *from, const Dim *index, const Shape *to, Dim *reshaped) {
  const Shape a = shape_settle(from), b = shape_settle(to);
  Shape left = {0}, right = {0};
  for (int i = 0, j = 0; i < a.rank || j < b.rank;) {
    if (i < a.rank &&
        (j == b.rank || dim_optimum(shape_elements(&left)) <= dim_optimum(shape_elements(&right))))
      shape_append(&left, a.dims[i++]);
    else
      shape_append(&right, b.dims[j++]);
    const bool ended = i == a.rank && j == b.rank;
    if (!ended && !dim_same(shape_elements(&left), shape_elements(&right))) continue;
    index_unflatten(&right, index_flatten(&left, index + i - left.rank), reshaped + j - right.rank);
    left.rank = right.rank = 0;
  }
}

void index_broadcast(const Shape *shape, const Dim *index, Dim *own) {
  for (int k = 0; k < shape->rank; k++) own[k] = dim_is(shape->dims[k], 1) ? dim_of(0) : index[k];
}

Dim index_inside(Dim at, Dim size) {
  return dim_mul(dim_less(dim_of(-1), at), dim_less(at, dim_settle(size)));
}
