// Results that leave through shared memory, each warp by itself: a strip is its 16 rows by SPAN bytes.
#pragma once
#include "hopper/tiles.cuh"
#include "product/feed.cuh"
#include "product/sums.cuh"

template <class Product, int SPAN> constexpr int STRIP_COLUMNS = SPAN / sizeof(typename Product::Result);

template <class Product> FN void prefetch_output_maps(const Params &p) {
  if constexpr (Product::STORES_STRIPS) prefetch_map(Product::result_map(p));
  if constexpr (Product::HAS_RESIDUAL) prefetch_map(Product::residual_map(p));
}

// Finishes strip `index` of the sums. `words` gets it in the form of a next product's left operand.
// The residual, if any, lies in the strip's memory.
template <class Product, int SPAN, int N>
FN void finish_strip(const Params &p, u32 (&words)[SPAN / 32][4], const float (&sums)[N], int index,
                     u32 strip, int row, int column, int lane) {
#pragma unroll
  for (int j = 0; j < SPAN / 32; j++) {
    u32 residual[4] = {0, 0, 0, 0};
    if (Product::HAS_RESIDUAL) load_matrices(residual, piece_row<SPAN>(strip, j, lane));
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const int word = 2 * j + e / 2;
      words[j][e] = finish_word<Product>(p, sums, index * (SPAN / 16) + word, e % 2, residual[e],
                                         row + lane / 4 + e % 2 * 8,
                                         column + column_at<typename Product::Result>(word, lane));
    }
  }
}

#ifndef HAS_COPIES
constexpr bool HAS_COPIES = false;
#endif

// Stores a strip, as one group of the elected lane's tensor stores; the group is empty where no tensor map
// can describe the result, and lanes store 16 bytes each.
template <class Product, int SPAN>
FN void send_strip(const Params &p, u32 strip, const u32 (&words)[SPAN / 32][4], int row, int column,
                   int lane) {
  constexpr bool BY_LANES = Product::IS_STORED && !Product::STORES_STRIPS;
#pragma unroll
  for (int j = 0; (Product::IS_STORED || HAS_COPIES) && j < SPAN / 32; j++)
    store_matrices(piece_row<SPAN>(strip, j, lane), words[j]);
  if constexpr (BY_LANES || HAS_COPIES) {
    sync_warp();
#pragma unroll
    for (int j = 0; j < SPAN / 32; j++) {
      const int vector = 32 * j + lane, at_row = row + vector / (SPAN / 16),
                at_column = column + vector % (SPAN / 16) * STRIP_COLUMNS<Product, 16>;
      const uint4 bytes = shared_vector(swizzled<SPAN>(strip + 16 * vector));
      if (at_row >= Product::rows(p) || at_column >= Product::COLUMNS) continue;
      if constexpr (BY_LANES) *(uint4 *)Product::result(p, at_row, at_column) = bytes;
      copy_columns<Product>(p, bytes, at_row, at_column);
    }
  }
  async_fence();
  sync_warp();
  if (elect_one()) {
    if constexpr (Product::STORES_STRIPS) store_tile(Product::result_map(p), strip, column, row);
    store_commit();
  }
}

// A warp's strips for a tile: N columns of 16 rows, and again every 64 rows, COUNT times. A residual is
// fetched into them, and so needs ROOM for all; otherwise fewer can take turns.
template <class Product, int COUNT, int N, int SPAN, int ROOM> struct Outlet {
  static constexpr int WIDTH = STRIP_COLUMNS<Product, SPAN>, STRIPS = N / WIDTH;
  static constexpr int STRIP_BYTES = 16 * SPAN, BYTES = ROOM * STRIP_BYTES;
  u32 memory, barrier, parity = 0, slot = 0;

  __device__ Outlet(u32 memory_, u32 barrier_) : memory(memory_), barrier(barrier_) {}

  __device__ void fetch_residual(const Params &p, int row, int column) const {
    if constexpr (Product::HAS_RESIDUAL) {
      if (elect_one()) {
        store_wait_read<0>();
        barrier_expect(barrier, BYTES);
#pragma unroll
        for (int i = 0; i < ROOM; i++)
          load_tile(memory + i * STRIP_BYTES, Product::residual_map(p), barrier, column + i % STRIPS * WIDTH,
                    row + i / STRIPS * 64);
      }
      sync_warp();
    }
  }

  __device__ void store(const Params &p, const float (&sums)[COUNT][N / 2], int row, int column, int lane) {
    if (Product::HAS_RESIDUAL) barrier_wait(barrier, parity), parity ^= 1;
#pragma unroll
    for (int i = 0; i < COUNT * STRIPS; i++) {
      const u32 strip = memory + (COUNT * STRIPS % ROOM ? slot++ : i) % ROOM * STRIP_BYTES;
      const int at_row = row + i / STRIPS * 64, at_column = column + i % STRIPS * WIDTH;
      u32 words[SPAN / 32][4];
      finish_strip<Product, SPAN>(p, words, sums[i / STRIPS], i % STRIPS, strip, at_row, at_column, lane);
      if (!Product::HAS_RESIDUAL) {
        if (elect_one()) store_wait_read<ROOM - 1>();
        sync_warp();
      }
      send_strip<Product, SPAN>(p, strip, words, at_row, at_column, lane);
    }
  }

  // Shared memory must outlive the stores that read it; the end of the grid makes them visible.
  __device__ void close() const {
    if (elect_one()) store_wait_read<0>();
  }
};
