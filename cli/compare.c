/* Compares tensors. */
#include "compare.h"

#include <math.h>
#include <string.h>

enum { BLOCK = 1024 };

/* Widens the block that starts at `start`, and returns its length. */
static size_t read_block(const kiln_tensor *tensor, size_t start, double values[BLOCK]) {
  size_t rest = tensor_count(tensor) - start, length = rest < BLOCK ? rest : BLOCK;
  const char *from = (const char *)tensor->data + start * kiln_type_size(tensor->type);
  check(kiln_convert(values, KILN_FLOAT64, from, tensor->type, length));
  return length;
}

static double largest_finite(const kiln_tensor *tensor) {
  double largest = 0, values[BLOCK];
  for (size_t start = 0; start < tensor_count(tensor); start += BLOCK)
    for (size_t i = read_block(tensor, start, values); i--;)
      if (isfinite(values[i])) largest = fmax(largest, fabs(values[i]));
  return largest;
}

static double error_between(double actual, double expected) {
  if (actual == expected || (isnan(actual) && isnan(expected))) return 0;
  return isfinite(actual) && isfinite(expected) ? fabs(actual - expected) : INFINITY;
}

/* Exact for 64-bit integers, which a double is not. */
static bool same_element(const kiln_tensor *a, const kiln_tensor *b, size_t index) {
  size_t size = kiln_type_size(a->type);
  return !memcmp((const char *)a->data + index * size, (const char *)b->data + index * size, size);
}

static const char *position_text(const kiln_tensor *tensor, size_t index) {
  Words parts = {NEW(const char *, tensor->rank), tensor->rank};
  for (int axis = tensor->rank; axis--; index /= (size_t)tensor->dims[axis])
    parts.items[axis] = format_text("%zu", index % (size_t)tensor->dims[axis]);
  return join(parts, ", ");
}

static Difference tensor_compare(const kiln_tensor *actual, const kiln_tensor *expected,
                                 Tolerance tolerance) {
  if (strcmp(tensor_text(actual), tensor_text(expected)) != 0)
    return (Difference){INFINITY, format_text("'%s' is %s, expected %s", expected->name, tensor_text(actual),
                                              tensor_text(expected))};

  bool exact = type_precision(expected->type) == 0;
  double largest = largest_finite(expected), largest_error = 0, ours[BLOCK], theirs[BLOCK];
  size_t count = tensor_count(expected), wrong = 0;
  struct {
    size_t index;
    double error, actual, expected;
  } worst = {.error = -1};
  for (size_t start = 0; start < count; start += BLOCK) {
    size_t length = read_block(actual, start, ours);
    read_block(expected, start, theirs);
    for (size_t i = 0; i < length; i++) {
      double error = error_between(ours[i], theirs[i]);
      double allowed = tolerance.share * largest + tolerance.relative * fabs(theirs[i]) + tolerance.absolute;
      largest_error = fmax(largest_error, error);
      if (exact ? same_element(actual, expected, start + i)
                : error == 0 || (isfinite(error) && error <= allowed))
        continue;
      wrong++;
      if (error > worst.error) worst = (__typeof__(worst)){start + i, error, ours[i], theirs[i]};
    }
  }
  Difference difference = {.share = largest_error == 0 ? 0 : largest_error / largest};
  if (!wrong) return difference;
  difference.fault =
      format_text("'%s' has %zu of %zu elements wrong; at [%s] it is %.9g, expected %.9g", expected->name,
                  wrong, count, position_text(expected, worst.index), worst.actual, worst.expected);
  if (!exact && isfinite(worst.error / largest))
    difference.fault = format_text("%s: an error of %.3g, or %.2g of its largest magnitude", difference.fault,
                                   worst.error, worst.error / largest);
  return difference;
}

Difference tensors_compare(Tensors actual, Tensors expected, Tolerance tolerance) {
  Difference largest = {0};
  for (int i = 0; i < expected.count; i++) {
    const kiln_tensor *ours = tensors_find(actual, expected.items[i].name);
    if (!ours)
      return (Difference){INFINITY, format_text("the output '%s' is missing", expected.items[i].name)};
    Difference difference = tensor_compare(ours, &expected.items[i], tolerance);
    if (difference.fault) return difference;
    largest.share = fmax(largest.share, difference.share);
  }
  return largest;
}
