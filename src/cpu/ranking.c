/* Sorting and non-maximum suppression. */
#include "cpu/kernels.h"
#include "cpu/parallel.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct Entry {
  uint64_t key;
  int64_t position;
} Entry;

typedef struct Sorting {
  Tensor x, result;
  Entry *entries;
  int64_t length, kept;
  bool descending;
} Sorting;

/* An unsigned number that sorts as the element does. */
static uint64_t sort_key(const Tensor *x, int64_t index) {
  const uint64_t sign = 1ULL << 63;
  if (!type_is_float(x->type)) return ((uint64_t *)x->data)[index] ^ (x->type == KILN_INT64 ? sign : 0);
  double number = x->type == KILN_FLOAT32 ? ((float *)x->data)[index] : ((double *)x->data)[index];
  if (isnan(number)) return UINT64_MAX;
  if (number == 0) return sign;
  uint64_t bits;
  memcpy(&bits, &number, sizeof bits);
  return bits & sign ? ~bits : bits | sign;
}

static int compare_entries(const void *left, const void *right) {
  const Entry *a = left, *b = right;
  if (a->key != b->key) return a->key < b->key ? -1 : 1;
  return (a->position > b->position) - (a->position < b->position);
}

/* Sorts only what may yet be kept: whenever the entries are full, the worse half is dropped, and the last
 * that stays is the one to beat from there on. */
static void sort_rows(const void *job, int64_t begin, int64_t end) {
  const Sorting *s = job;
  for (int64_t row = begin; row < end; row++) {
    Entry *entries = s->entries + row * 2 * s->kept;
    int64_t count = 0;
    bool full = false;
    for (int64_t i = 0; i < s->length; i++) {
      uint64_t key = sort_key(&s->x, row * s->length + i);
      if (s->descending) key = ~key;
      if (full && key >= entries[s->kept - 1].key) continue;
      entries[count++] = (Entry){key, i};
      if (count < 2 * s->kept) continue;
      qsort(entries, (size_t)count, sizeof *entries, compare_entries);
      count = s->kept;
      full = true;
    }
    qsort(entries, (size_t)count, sizeof *entries, compare_entries);
    for (int64_t i = 0; i < s->kept; i++)
      ((int64_t *)s->result.data)[row * s->kept + i] = entries[i].position;
  }
}

Tensor run_sort(const Call *call) {
  const Tensor *x = call->inputs[0];
  int axis = call->node->sort.axis;
  Order order = order_row_major();
  for (int k = axis; k < x->rank; k++) order.axes[k] = k + 1 < x->rank ? k + 1 : axis;
  Sorting sorting = {.x = tensor_packed(call->pool, x, wide_type(x->type), order),
                     .result = tensor_borrow(call->pool, KILN_INT64, &call->shape, order),
                     .length = x->dims[axis],
                     .kept = call->shape.dims[axis],
                     .descending = call->node->sort.descending};
  if (sorting.kept > sorting.length)
    fail(KILN_INVALID_ARGUMENT, "it asks for the first %lld of %lld elements", (long long)sorting.kept,
         (long long)sorting.length);
  int64_t results = tensor_elements(&sorting.result);
  sorting.entries = (Entry *)pool_borrow(call->pool, 2 * (size_t)results * sizeof(Entry))->memory;
  parallel_for(results / sorting.kept, 8 * sorting.length, sort_rows, &sorting);
  return sorting.result;
}

typedef struct Box {
  float low[2], high[2];
} Box;

typedef struct Suppression {
  const Box *boxes;
  const uint8_t *candidates;
  uint8_t *result;
  Box *kept;
  int64_t length, limit;
  float overlap;
} Suppression;

static float area(const Box *box) { return (box->high[0] - box->low[0]) * (box->high[1] - box->low[1]); }

static float intersection_over_union(const Box *a, const Box *b) {
  float common = 1;
  for (int k = 0; k < 2; k++) {
    float low = a->low[k] > b->low[k] ? a->low[k] : b->low[k];
    float high = a->high[k] < b->high[k] ? a->high[k] : b->high[k];
    if (high <= low) return 0;
    common *= high - low;
  }
  return common / (area(a) + area(b) - common);
}

static void suppress_sets(const void *job, int64_t begin, int64_t end) {
  const Suppression *s = job;
  for (int64_t set = begin; set < end; set++) {
    Box *kept = s->kept + set * s->length;
    int64_t count = 0;
    for (int64_t i = set * s->length; i < (set + 1) * s->length; i++) {
      bool stays = s->candidates[i] && count < s->limit;
      for (int64_t k = 0; stays && k < count; k++)
        stays = !(intersection_over_union(&kept[k], &s->boxes[i]) > s->overlap);
      s->result[i] = stays;
      if (stays) kept[count++] = s->boxes[i];
    }
  }
}

Tensor run_suppress(const Call *call) {
  Tensor result = tensor_borrow(call->pool, KILN_BOOL, &call->shape, order_row_major());
  Suppression suppression = {
      .boxes = (const Box *)tensor_dense(call->pool, call->inputs[0], KILN_FLOAT32).data,
      .candidates = (const uint8_t *)tensor_dense(call->pool, call->inputs[1], KILN_BOOL).data,
      .result = (uint8_t *)result.data,
      .kept = (Box *)pool_borrow(call->pool, (size_t)tensor_elements(&result) * sizeof(Box))->memory,
      .length = result.dims[1],
      .limit = element_as_integer(call->inputs[3]->data, call->inputs[3]->type, 0),
      .overlap = (float)element_as_double(call->inputs[2]->data, call->inputs[2]->type, 0)};
  parallel_for(result.dims[0], 8 * suppression.length, suppress_sets, &suppression);
  return result;
}
