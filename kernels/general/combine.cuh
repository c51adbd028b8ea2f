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

// Gives each of SHARERS threads, SPACING apart, the totals of them all. The whole block takes part.
template <class Combiner, int SHARERS, int SPACING, class T, int COUNT>
FN void combine_threads(T (&totals)[COUNT]) {
  constexpr int END = SHARERS * SPACING, WARP_SPACING = SPACING > 32 ? SPACING : 32;
#pragma unroll
  for (int mask = SPACING; mask < END && mask < 32; mask *= 2)
#pragma unroll
    for (int k = 0; k < COUNT; k++) totals[k] = Combiner::of(totals[k], exchange(totals[k], mask));
  if constexpr (END > 32) {
    T *shared = (T *)shared_memory();
#pragma unroll
    for (int k = 0; k < COUNT; k++) shared[k * THREADS + threadIdx.x] = totals[k];
    sync_block();
    const T *first = shared + (threadIdx.x & ~(END - WARP_SPACING));
#pragma unroll
    for (int k = 0; k < COUNT; k++) {
      totals[k] = first[k * THREADS];
#pragma unroll
      for (int other = WARP_SPACING; other < END; other += WARP_SPACING)
        totals[k] = Combiner::of(totals[k], first[k * THREADS + other]);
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
