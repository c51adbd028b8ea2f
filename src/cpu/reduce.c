/* Reductions and scans. Both see their operand as [outer, along, inner], in a wide type. */
#include "base/integer.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/scalar.h"

#include <math.h>
#include <string.h>

enum { LANES = 16, COLUMNS = 256 };

typedef struct Folding {
  const void *x;
  void *result;
  int64_t outer, along, inner;
} Folding;

/* An item is up to COLUMNS neighbouring results. FP32 sums are kept in FP64, so that length costs no
 * accuracy. `combine` joins x and y; `along` is at least 1. */
#define DEFINE_FOLD(attributes, name, Element, Total, combine)                                               \
  static inline Total name##_two(Total x, Total y) { return combine; }                                       \
  static inline Total name##_row(const Element *row, int64_t count) {                                        \
    Total total = row[0], lanes[LANES];                                                                      \
    int64_t done = 1;                                                                                        \
    if (count >= LANES) {                                                                                    \
      for (int i = 0; i < LANES; i++) lanes[i] = row[i];                                                     \
      for (done = LANES; done + LANES <= count; done += LANES)                                               \
        _Pragma("omp simd") for (int i = 0; i < LANES; i++) lanes[i] = name##_two(lanes[i], row[done + i]);  \
      for (int half = LANES / 2; half; half /= 2)                                                            \
        for (int i = 0; i < half; i++) lanes[i] = name##_two(lanes[i], lanes[i + half]);                     \
      total = lanes[0];                                                                                      \
    }                                                                                                        \
    for (; done < count; done++) total = name##_two(total, row[done]);                                       \
    return total;                                                                                            \
  }                                                                                                          \
  attributes static void name(const void *job, int64_t begin, int64_t end) {                                 \
    const Folding f = *(const Folding *)job;                                                                 \
    for (int64_t item = begin, across = ceil_div(f.inner, COLUMNS); item < end; item++) {                    \
      if (f.inner == 1) {                                                                                    \
        ((Element *)f.result)[item] = (Element)name##_row((const Element *)f.x + item * f.along, f.along);   \
        continue;                                                                                            \
      }                                                                                                      \
      int64_t outer = item / across, first = item % across * COLUMNS;                                        \
      int64_t count = min_of(COLUMNS, f.inner - first);                                                      \
      const Element *in = (const Element *)f.x + outer * f.along * f.inner + first;                          \
      Total totals[COLUMNS];                                                                                 \
      for (int64_t i = 0; i < count; i++) totals[i] = in[i];                                                 \
      for (int64_t row = 1; row < f.along; row++)                                                            \
        for (int64_t i = 0; i < count; i++) totals[i] = name##_two(totals[i], in[row * f.inner + i]);        \
      for (int64_t i = 0; i < count; i++)                                                                    \
        ((Element *)f.result)[outer * f.inner + first + i] = (Element)totals[i];                             \
    }                                                                                                        \
  }

/* An item is one result. `beats` says whether x displaces the best so far, y. */
#define DEFINE_SEARCH(name, Element, beats)                                                                  \
  static void name(const void *job, int64_t begin, int64_t end) {                                            \
    const Folding f = *(const Folding *)job;                                                                 \
    for (int64_t item = begin; item < end; item++) {                                                         \
      const Element *in = (const Element *)f.x + item / f.inner * f.along * f.inner + item % f.inner;        \
      int64_t best = 0;                                                                                      \
      for (int64_t i = 1; i < f.along; i++) {                                                                \
        Element x = in[i * f.inner], y = in[best * f.inner];                                                 \
        if (beats) best = i;                                                                                 \
      }                                                                                                      \
      ((int64_t *)f.result)[item] = best;                                                                    \
    }                                                                                                        \
  }

#define DEFINE_COMBINERS(attributes, kind, Element, Total, is_nan)                                           \
  DEFINE_FOLD(attributes, kind##_sum, Element, Total, x + y)                                                 \
  DEFINE_FOLD(, kind##_product, Element, Total, (x) * (y))                                                   \
  DEFINE_FOLD(attributes, kind##_max, Element, Element, (x > y) | is_nan(x) ? x : y)                         \
  DEFINE_FOLD(, kind##_min, Element, Element, (x < y) | is_nan(x) ? x : y)                                   \
  DEFINE_SEARCH(kind##_argmax, Element, !is_nan(y) && !(x <= y))                                             \
  DEFINE_SEARCH(kind##_argmin, Element, !is_nan(y) && !(x >= y))                                             \
  static const Task kind##_tasks[] = {                                                                       \
      [COMBINE_SUM] = kind##_sum, [COMBINE_PRODUCT] = kind##_product, [COMBINE_MAX] = kind##_max,            \
      [COMBINE_MIN] = kind##_min, [COMBINE_ARGMAX] = kind##_argmax,   [COMBINE_ARGMIN] = kind##_argmin};

#define IS_NAN(x) ((x) != (x))
#define NEVER(x) false
DEFINE_COMBINERS(VECTORISED, float, float, double, IS_NAN)
DEFINE_COMBINERS(, double, double, double, IS_NAN)
DEFINE_COMBINERS(, signed, int64_t, uint64_t, NEVER)
DEFINE_COMBINERS(, unsigned, uint64_t, uint64_t, NEVER)

static Task folding_task(kiln_type type, Combiner combiner) {
  switch (type) {
  case KILN_FLOAT32: return float_tasks[combiner];
  case KILN_FLOAT64: return double_tasks[combiner];
  case KILN_INT64: return signed_tasks[combiner];
  default: return unsigned_tasks[combiner];
  }
}

void fill_identity(const Tensor *tensor, Combiner combiner, kiln_type type) {
  bool highest = combiner == COMBINE_MIN;
  if (combiner != COMBINE_MAX && !highest) {
    tensor_fill(tensor, &(int64_t){combiner == COMBINE_PRODUCT}, KILN_INT64);
  } else if (type_is_float(type)) {
    tensor_fill(tensor, &(float){highest ? INFINITY : -INFINITY}, KILN_FLOAT32);
  } else {
    uint64_t ones = type == KILN_BOOL ? 1 : UINT64_MAX >> (64 - 8 * kiln_type_size(type));
    uint64_t top = type_is_signed(type) ? ones >> 1 : ones, bottom = type_is_signed(type) ? ~top : 0;
    tensor_fill(tensor, highest ? &top : &bottom, wide_type(type));
  }
}

/* The operand's own order, but with the chosen axes moved together if others lie between them. */
static Order gather_axes(const Tensor *x, unsigned axes, Folding *folding) {
  Order own = tensor_order(x), order = own;
  int last = -1, place = 0;
  for (int k = 0; k < x->rank; k++)
    if (axes >> own.axes[k] & 1 && x->dims[own.axes[k]] != 1) last = k;
  int64_t *const extents[] = {&folding->outer, &folding->along, &folding->inner};
  for (int part = 0; part < COUNT_OF(extents); part++) {
    *extents[part] = 1;
    for (int k = 0; k < x->rank; k++) {
      if ((k > last ? 2 : (int)(axes >> own.axes[k] & 1)) != part) continue;
      order.axes[place++] = own.axes[k];
      *extents[part] *= x->dims[own.axes[k]];
    }
  }
  return order;
}

Tensor run_reduce(const Call *call) {
  Combiner combiner = call->node->reduce.combiner;
  bool searches = combiner == COMBINE_ARGMAX || combiner == COMBINE_ARGMIN;
  Folding folding;
  Order order = gather_axes(call->inputs[0], call->node->reduce.axes, &folding);
  Tensor x = tensor_packed(call->pool, call->inputs[0], wide_type(call->inputs[0]->type), order);
  Tensor result = tensor_borrow(call->pool, searches ? KILN_INT64 : x.type, &call->shape, order);
  folding.x = x.data;
  folding.result = result.data;
  int64_t items = folding.outer * (searches ? folding.inner : ceil_div(folding.inner, COLUMNS));
  if (folding.along)
    parallel_for(items, tensor_elements(&x) / items, folding_task(x.type, combiner), &folding);
  else
    fill_identity(&result, combiner, call->shape.type);
  return narrowed(call, &result);
}

typedef struct Scan {
  Folding folding;
  ScalarLoop combine;
  int64_t row_bytes;
} Scan;

static void scan_in_place(const void *job, int64_t begin, int64_t end) {
  const Scan *scan = job;
  for (int64_t outer = begin; outer < end; outer++)
    for (int64_t i = 1; i < scan->folding.along; i++) {
      char *row = (char *)scan->folding.result + (outer * scan->folding.along + i) * scan->row_bytes;
      scan->combine(row, row - scan->row_bytes, row, NULL, scan->folding.inner);
    }
}

Tensor run_scan(const Call *call) {
  kiln_type type = wide_type(call->shape.type);
  Scan scan = {.combine = scalar_kernel(combiner_scalar_op(call->node->scan.combiner), type, true).loop};
  Order order = gather_axes(call->inputs[0], 1U << call->node->scan.axis, &scan.folding);
  Tensor result = tensor_borrow(call->pool, type, &call->shape, order);
  tensor_copy(&result, call->inputs[0]);
  scan.folding.result = result.data;
  scan.row_bytes = scan.folding.inner * (int64_t)kiln_type_size(type);
  parallel_for(scan.folding.outer, scan.folding.along * scan.folding.inner, scan_in_place, &scan);
  return narrowed(call, &result);
}
