#include "builder/buckets.h"

#include "base/integer.h"

#include <math.h>

/* Each costs a round of tuning. Sequences get more, which share most of their kernels. */
enum { MOST_BUCKETS = 12 };

Bucket bucket_of_whole(Arena *arena, const DimPool *dims) {
  const int count = dim_symbol_count(dims);
  Bucket bucket = {.ranges = NEW(arena, Range, count), .optima = NEW(arena, int64_t, count)};
  for (int id = 0; id < count; id++) {
    const Symbol *symbol = dim_symbol_at(dims, id);
    bucket.ranges[id] = (Range){symbol->min, symbol->max};
    bucket.optima[id] = symbol->opt;
  }
  return bucket;
}

/* ---- Each size cut by itself ---- */

/* Pieces end on the powers of `ratio`. The finest cut also halves those from 17 to 128, where a layer takes a
 * few tiles on each multiprocessor, so that their fit counts most. */
enum { FINEST = 1 };
static int64_t piece_end(const Symbol *symbol, int64_t start, int64_t ratio) {
  const int64_t factor = max_of(ratio, 2);
  int64_t end = 1;
  while (end < start && end <= symbol->max / factor) end *= factor;
  if (end < start || symbol->from_data) return symbol->max;
  if (ratio == FINEST && end >= 32 && end <= 128 && start <= end / 4 * 3) end = end / 4 * 3;
  return min_of(end, symbol->max);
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
         (Bucket){.ranges = arena_copy(arena, bucket->ranges, (size_t)count * sizeof(Range)),
                  .optima = arena_copy(arena, bucket->optima, (size_t)count * sizeof(int64_t))});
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

static Buckets cut_each_size(Arena *arena, const DimPool *dims) {
  Buckets all = {0};
  Bucket bucket = bucket_of_whole(arena, dims);
  int64_t ratio = FINEST;
  while (ratio <= INT32_MAX && bucket_count(dims, ratio) > MOST_BUCKETS) ratio *= 2;
  if (ratio <= INT32_MAX)
    cut_from(arena, dims, 0, ratio, &bucket, &all);
  else
    PUSH(arena, all, bucket);
  return all;
}

/* ---- Sequences: what suits their products depends on batch times length, and on neither alone ---- */

typedef struct Sequences {
  const Symbol *batch, *length;
} Sequences;

/* Whether just two sizes are open, and some product with constant weights has a row for each pair of them. */
static bool find_sequences(const Graph *graph, Sequences *sequences) {
  const Symbol *open[2];
  int count = 0;
  for (int id = 0; id < dim_symbol_count(graph->dims); id++) {
    const Symbol *symbol = dim_symbol_at(graph->dims, id);
    if (symbol->from_data || symbol->min == symbol->max) continue;
    if (count == 2 || symbol->max > INT32_MAX) return false;
    open[count++] = symbol;
  }
  EACH(node, graph->nodes) {
    if (count < 2 || (*node)->op != OP_MATMUL || !node_input(*node, 1)->data) continue;
    Shape rows = *node_output(*node)->shape;
    rows.rank--;
    if (!dim_same(shape_elements(&rows), dim_mul(open[0]->dim, open[1]->dim))) continue;
    *sequences = (Sequences){open[0], open[1]};
    return true;
  }
  return false;
}

/* Steps are finest where a product takes a tile or two on each multiprocessor, so that their fit counts most.
 */
static int64_t next_rung(int64_t rows) {
  static const int64_t fine[] = {18, 21, 24, 28, 32}, coarse[] = {20, 24, 28, 32}; /* sixteenths */
  int64_t power = 8;
  while (power <= rows / 2) power *= 2;
  if (rows < power) return power;
  if (power < 64 || power >= 8192) return 2 * power;
  const int64_t *step = power >= 128 && power < 2048 ? fine : coarse;
  while (power * *step / 16 <= rows) step++;
  return power * *step / 16;
}

/* Tunes at a shape that comes as near to the bucket's rows as any, and of those has the most usual length. */
static void choose_optimum(Bucket *bucket, Sequences sequences) {
  const int64_t rows = bucket->most_load, usual = max_of(sequences.length->opt, 1);
  const Range batches = bucket->ranges[sequences.batch->id], lengths = bucket->ranges[sequences.length->id];
  double least = INFINITY;
  for (int64_t batch = max_of(batches.min, 1); batch <= batches.max; batch += 1 + batch / 1024) {
    const int64_t length = min_of(rows / batch, lengths.max);
    const double cost = (double)(rows - batch * length) + fabs(log((double)length / (double)usual)) / 32;
    if (length < lengths.min || cost >= least) continue;
    least = cost;
    bucket->optima[sequences.batch->id] = batch;
    bucket->optima[sequences.length->id] = length;
  }
}

static Buckets cut_by_rows(Arena *arena, const DimPool *dims, Sequences sequences) {
  const Symbol *batch = sequences.batch, *length = sequences.length;
  const int64_t usual = batch->opt * length->opt, most = batch->max * length->max;
  Buckets all = {0};
  for (int64_t rows = max_of(batch->min, 1) * max_of(length->min, 1) - 1; rows < most;) {
    rows = min_of(next_rung(rows), rows < usual ? usual : most);
    Bucket bucket = bucket_of_whole(arena, dims);
    bucket.load = dim_mul(batch->dim, length->dim);
    bucket.most_load = rows;
    bucket.ranges[batch->id].max = min_of(batch->max, rows / max_of(length->min, 1));
    bucket.ranges[length->id].max = min_of(length->max, rows / max_of(batch->min, 1));
    choose_optimum(&bucket, sequences);
    PUSH(arena, all, bucket);
  }
  return all;
}

Buckets buckets_cut(Arena *arena, const Graph *graph) {
  Sequences sequences;
  return find_sequences(graph, &sequences) ? cut_by_rows(arena, graph->dims, sequences)
                                           : cut_each_size(arena, graph->dims);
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
