/* A tensor while a graph runs: sizes are numbers, and elements lie wherever the strides say. */
#pragma once

#include "base/type.h"
#include "cpu/pool.h"
#include "ir/shape.h"

typedef struct Tensor {
  char *data;     /* element (0, 0...) */
  Buffer *buffer; /* NULL for constants and the caller's memory */
  kiln_type type; /* may be FP32 where the value's is a narrower float */
  int rank;
  int64_t dims[MAX_RANK], strides[MAX_RANK];
} Tensor;

/* Axes from the outermost in memory to the innermost. */
typedef struct Order {
  int axes[MAX_RANK];
} Order;

Order order_row_major(void);
Order order_channels_last(int rank);
/* Axes that are one long or repeat keep their row-major places. */
Order tensor_order(const Tensor *tensor);

int64_t tensor_elements(const Tensor *tensor);
bool tensor_is_packed(const Tensor *tensor, Order order);

/* With the sizes of `like`, and no gaps. */
Tensor tensor_at(const void *data, kiln_type type, const Tensor *like, Order order);
Tensor tensor_borrow(Pool *pool, kiln_type type, const Tensor *like, Order order);

/* The tensor itself if it is packed so, else a borrowed copy. */
Tensor tensor_packed(Pool *pool, const Tensor *tensor, kiln_type type, Order order);
Tensor tensor_dense(Pool *pool, const Tensor *tensor, kiln_type type);

/* Converts the type, and repeats `from` along its axes of size 1. */
void tensor_copy(const Tensor *to, const Tensor *from);
void tensor_fill(const Tensor *to, const void *element, kiln_type type);

/* Narrows an axis to `count` elements, `step` apart. */
void tensor_slice(Tensor *tensor, int axis, int64_t start, int64_t count, int64_t step);

/* What sums, products and comparisons of `type` are done in: FP32, FP64, INT64 or UINT64. */
kiln_type wide_type(kiln_type type);
