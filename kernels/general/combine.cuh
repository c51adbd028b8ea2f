// Ways to combine terms (Combiner in src/ir/graph.h), within a thread and across a block.
#pragma once

struct Sum {
  template <class T> FN void start(T &total) { total = 0; }
  template <class T> FN T of(T a, T b) { return op_add(a, b); }
};

struct Product {
  template <class T> FN void start(T &total) { total = 1; }
  template <class T> FN T of(T a, T b) { return op_mul(a, b); }
};

struct Max {
  template <class T> FN void start(T &total) { total = lowest<T>(); }
  template <class T> FN T of(T a, T b) { return op_max(a, b); }
};

struct Min {
  template <class T> FN void start(T &total) { total = highest<T>(); }
  template <class T> FN T of(T a, T b) { return op_min(a, b); }
};

struct Replace {
  template <class T> FN T of(T, T b) { return b; }
};

template <class T> struct Ranked {
  T value;
  i64 position;
};

// The first position of the extreme; a NaN is more extreme than any number.
template <bool LARGEST> struct ArgExtreme {
  template <class T> FN void start(Ranked<T> &total) {
    total = {LARGEST ? lowest<T>() : highest<T>(), highest<i64>()};
  }
  template <class T> FN bool beats(T a, T b) { return (LARGEST ? a > b : a < b) || (a != a && b == b); }
  template <class T> FN Ranked<T> of(Ranked<T> a, Ranked<T> b) {
    return beats(a.value, b.value) || (!beats(b.value, a.value) && a.position < b.position) ? a : b;
  }
};
typedef ArgExtreme<true> ArgMax;
typedef ArgExtreme<false> ArgMin;

// The largest term, and the sum of e to each term less that.
struct Powers {
  float total, largest;

  FN void start(Powers &all) { all = {0, lowest<float>()}; }
  FN Powers term(float x) { return {1, x}; }
  FN Powers of(Powers a, Powers b) {
    const float fading = a.largest == b.largest ? 1 : fast_exp(-fabsf(a.largest - b.largest));
    return {a.largest > b.largest ? fmaf(b.total, fading, a.total) : fmaf(a.total, fading, b.total),
            op_max(a.largest, b.largest)};
  }
  __device__ float plain() const { return largest; }
  __device__ float about(float centre) const { return total * op_exp(largest - centre); }
};

// The sum of squares about the mean, by Chan's update, which cancels no large numbers.
struct Moments {
  float total, mean, count;

  FN void start(Moments &all) { all = {}; }
  FN Moments term(float x) { return {0, x, 1}; }
  FN Moments of(Moments a, Moments b) {
    const float count = a.count + b.count, gap = b.mean - a.mean;
    const float step = a.count ? gap * (b.count * fast_reciprocal(count)) : gap;
    return {fmaf(gap * a.count, step, a.total + b.total), a.mean + step, count};
  }
  __device__ float plain() const { return mean * count; }
  __device__ float about(float centre) const { return fmaf(count * (mean - centre), mean - centre, total); }
};

template <class Combiner, class T, int COUNT> FN void start_all(T (&totals)[COUNT]) {
#pragma unroll
  for (int k = 0; k < COUNT; k++) Combiner::start(totals[k]);
}

template <class Combiner, class T> FN void take(T &total, bool exists, decltype(T{}) term) {
  total = exists ? Combiner::of(total, term) : total;
}

// The value of the thread whose lane differs by `mask`.
template <class T> FN T exchange(T value, int mask) {
  if constexpr (sizeof(T) < 4)
    return (T)shuffle_xor((u32)value, mask);
  else if constexpr (sizeof(T) == 4)
    return bit_cast<T>(shuffle_xor(bit_cast<u32>(value), mask));
  else {
    const u32 low = shuffle_xor((u32)bit_cast<u64>(value), mask);
    return bit_cast<T>((u64)shuffle_xor((u32)(bit_cast<u64>(value) >> 32), mask) << 32 | low);
  }
}

template <class T> FN Ranked<T> exchange(Ranked<T> ranked, int mask) {
  return {exchange(ranked.value, mask), exchange(ranked.position, mask)};
}

FN Powers exchange(Powers own, int mask) { return {exchange(own.total, mask), exchange(own.largest, mask)}; }
FN Moments exchange(Moments own, int mask) {
  return {exchange(own.total, mask), exchange(own.mean, mask), exchange(own.count, mask)};
}

// For a whole block whose totals lie in rows of WIDTH: one thread combines each column, for all.
template <class Combiner, int WIDTH, class T, int COUNT> FN void combine_rows(T (&totals)[COUNT], T *shared) {
  for (int i = threadIdx.x; i < WIDTH * COUNT; i += THREADS) {
    T *column = shared + i / WIDTH * THREADS + i % WIDTH, total = *column;
#pragma unroll 8
    for (int row = 1; row < THREADS / WIDTH; row++) total = Combiner::of(total, column[row * WIDTH]);
    *column = total;
  }
  sync_block();
#pragma unroll
  for (int k = 0; k < COUNT; k++) totals[k] = shared[k * THREADS + threadIdx.x % WIDTH];
}

// Gives each of SHARERS threads, SPACING apart, the totals of them all. The whole block takes part. Both
// numbers are powers of two, unless their product is the block.
template <class Combiner, int SHARERS, int SPACING, class T, int COUNT>
FN void combine_threads(T (&totals)[COUNT]) {
  constexpr bool SHUFFLES = 32 % SPACING == 0;
  constexpr int END = SHARERS * SPACING, STEP = SHUFFLES ? 32 : SPACING;
#pragma unroll
  for (int mask = SPACING; SHUFFLES && mask < END && mask < 32; mask *= 2)
#pragma unroll
    for (int k = 0; k < COUNT; k++) totals[k] = Combiner::of(totals[k], exchange(totals[k], mask));
  if constexpr (END > 32) {
    T *shared = (T *)shared_memory();
#pragma unroll
    for (int k = 0; k < COUNT; k++) shared[k * THREADS + threadIdx.x] = totals[k];
    sync_block();
    if constexpr (END == THREADS && (!SHUFFLES || COUNT * END / STEP > 64)) {
      combine_rows<Combiner, STEP>(totals, shared);
    } else {
      const T *first = shared + (threadIdx.x & ~(END - STEP));
#pragma unroll
      for (int k = 0; k < COUNT; k++) {
        totals[k] = first[k * THREADS];
#pragma unroll
        for (int other = STEP; other < END; other += STEP)
          totals[k] = Combiner::of(totals[k], first[k * THREADS + other]);
      }
    }
    sync_block();
  }
}

// Where `key` is, or would be, among keys in order.
template <class Key> FN int first_position(const Key *keys, int count, Key key) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (keys[middle] < key)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

#ifdef CLUSTER
#include "general/combine_cluster.cuh"
#endif
