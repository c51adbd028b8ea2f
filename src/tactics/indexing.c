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

Dim index_inside(Dim at, Dim size) {
  return dim_mul(dim_less(dim_of(-1), at), dim_less(at, dim_settle(size)));
}
