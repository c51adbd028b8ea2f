#include "builder/buckets.h"

#include "base/integer.h"

/* Each costs a round of tuning. */
enum { MOST_BUCKETS = 12 };

Bucket bucket_of_whole(Arena *arena, const DimPool *dims) {
  const int count = dim_symbol_count(dims);
  Bucket bucket = {NEW(arena, Range, count), NEW(arena, int64_t, count)};
  for (int id = 0; id < count; id++) {
    const Symbol *symbol = dim_symbol_at(dims, id);
    bucket.ranges[id] = (Range){symbol->min, symbol->max};
    bucket.optima[id] = symbol->opt;
  }
  return bucket;
}

/* Pieces end on the powers of `ratio`. */
static int64_t piece_end(const Symbol *symbol, int64_t start, int64_t ratio) {
  int64_t end = 1;
  while (end < start && end <= symbol->max / ratio) end *= ratio;
  return end < start || symbol->from_data ? symbol->max : min_of(end, symbol->max);
}

static double bucket_count(const DimPool *dims, int64_t ratio) {
  double count = 1;
  for (int id = 0; id < dim_symbol_count(dims); id++) {
    const Symbol *symbol = dim_symbol_at(dims, id);
    int pieces = 1;
    for (int64_t end = piece_end(symbol, symbol->min, ratio); end < symbol->max; pieces++)
      end = piece_end(symbol, end + 1, ratio);
    count *= pieces;
  }
  return count;
}

/* A piece is tuned at its end, unless it holds the optimum: what just fills the card there serves all below.
 */
static void cut_from(Arena *arena, const DimPool *dims, int id, int64_t ratio, Bucket *bucket, Buckets *all) {
  const int count = dim_symbol_count(dims);
  if (id == count) {
    PUSH(arena, *all,
         (Bucket){arena_copy(arena, bucket->ranges, (size_t)count * sizeof(Range)),
                  arena_copy(arena, bucket->optima, (size_t)count * sizeof(int64_t))});
    return;
  }
  const Symbol *symbol = dim_symbol_at(dims, id);
  for (int64_t start = symbol->min;;) {
    const int64_t end = piece_end(symbol, start, ratio);
    bucket->ranges[id] = (Range){start, end};
    bucket->optima[id] = start <= symbol->opt && symbol->opt <= end ? symbol->opt : end;
    cut_from(arena, dims, id + 1, ratio, bucket, all);
    if (end == symbol->max) return;
    start = end + 1;
  }
}

Buckets buckets_cut(Arena *arena, const DimPool *dims) {
  Buckets all = {0};
  Bucket bucket = bucket_of_whole(arena, dims);
  int64_t ratio = 2;
  while (ratio <= INT32_MAX && bucket_count(dims, ratio) > MOST_BUCKETS) ratio *= 2;
  if (ratio <= INT32_MAX)
    cut_from(arena, dims, 0, ratio, &bucket, &all);
  else
    PUSH(arena, all, bucket);
  return all;
}

void bucket_enter(const Bucket *bucket, DimPool *dims) {
  for (int id = 0; id < dim_symbol_count(dims); id++) {
    const Symbol *symbol = dim_symbol_at(dims, id);
    if (symbol->from_data) {
      const int64_t most = max_of(dim_range(symbol->bound).max, 0);
      dim_set_range(dims, id, 0, min_of(max_of(dim_optimum(symbol->bound), 0), most), most);
    } else {
      dim_set_range(dims, id, bucket->ranges[id].min, bucket->optima[id], bucket->ranges[id].max);
    }
  }
}

bool bucket_is_possible(const DimPool *dims) {
  for (int i = 0; i < dim_check_count(dims); i++) {
    const Dim condition = dim_check_at(dims, i)->condition;
    const Range range = dim_range(condition);
    if (range.min == 0 && range.max == 0 && !dim_depends_on_data(condition)) return false;
  }
  return true;
}

bool bucket_optimum_is_valid(const DimPool *dims) {
  for (int i = 0; i < dim_check_count(dims); i++)
    if (!dim_optimum(dim_check_at(dims, i)->condition)) return false;
  return true;
}
