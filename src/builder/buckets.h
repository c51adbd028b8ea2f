/* Cuts the range of input shapes into buckets, each to be tuned by itself. */
#pragma once

#include "ir/dim.h"

typedef struct Bucket {
  Range *ranges; /* for each symbol */
  int64_t *optima;
} Bucket;
typedef ARRAY(Bucket) Buckets;

/* One bucket with the symbols' present ranges. */
Bucket bucket_of_whole(Arena *arena, const DimPool *dims);

Buckets buckets_cut(Arena *arena, const DimPool *dims);

/* Narrows the pool's symbols to the bucket. */
void bucket_enter(const Bucket *bucket, DimPool *dims);

/* Whether the model's checks can hold anywhere in the entered bucket, and whether they do at its optimum. */
bool bucket_is_possible(const DimPool *dims);
bool bucket_optimum_is_valid(const DimPool *dims);
