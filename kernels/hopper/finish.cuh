// Turns sums into results: the generated epilogue, and the two ways out to memory.
#pragma once
#include "hopper/tiles.cuh"

// Two neighbouring columns, as halves. An epilogue may load by position, so positions past the edge are
// clamped.
template <class Product>
FN u32 finish_pair(const Params &p, float a, float b, u32 residual, int row, int column) {
  row = min(row, Product::rows(p) - 1);
  return pack_f16(Product::finish(p, a, low_half(residual), row, min(column, Product::COLUMNS - 1)),
                  Product::finish(p, b, high_half(residual), row, min(column + 1, Product::COLUMNS - 1)));
}

// ---- Straight from registers: the least latency, and any type and layout ----

template <class Product> FN bool is_inside(const Params &p, int row, int column, int tile_columns) {
  return row < Product::rows(p) && (Product::COLUMNS % tile_columns == 0 || column < Product::COLUMNS);
}

template <class Product, int N> FN u32 load_residual(const Params &p, int row, int column) {
  if constexpr (Product::HAS_RESIDUAL)
    if (is_inside<Product>(p, row, column, N)) return *(const u32 *)Product::residual(p, row, column);
  return 0;
}

template <class Product, int N>
FN void store_pair(const Params &p, float a, float b, u32 residual, int row, int column) {
  if (!is_inside<Product>(p, row, column, N)) return;
  if constexpr (Product::STORES_PAIRS) {
    *(u32 *)Product::result(p, row, column) = finish_pair<Product>(p, a, b, residual, row, column);
  } else {
    Product::store(p, Product::finish(p, a, low_half(residual), row, column), row, column);
    if (Product::COLUMNS % 2 == 0 || column + 1 < Product::COLUMNS)
      Product::store(p, Product::finish(p, b, high_half(residual), row, column + 1), row, column + 1);
  }
}

// ---- Through shared memory, each warp by itself: a strip is its 16 rows by WIDTH columns ----

template <class Product> FN void prefetch_output_maps(const Params &p) {
  if constexpr (Product::STORES_STRIPS) prefetch_map(Product::result_map(p));
  if constexpr (Product::HAS_RESIDUAL) prefetch_map(Product::residual_map(p));
}

// Finishes strip `index` of the sums. `halves` gets it in the form of a next product's left operand.
// The residual, if any, lies in the strip's memory.
template <class Product, int WIDTH, int N>
FN void finish_strip(const Params &p, u32 (&halves)[WIDTH / 16][4], const float (&sums)[N], int index,
                     u32 strip, int row, int column, int lane) {
#pragma unroll
  for (int j = 0; j < WIDTH / 16; j++) {
    u32 residual[4] = {0, 0, 0, 0};
    if (Product::HAS_RESIDUAL)
      load_matrices(residual, swizzled<WIDTH>(strip + lane % 16 * (2 * WIDTH) + j * 32 + lane / 16 * 16));
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const int at = index * (WIDTH / 2) + 8 * j + 2 * e;
      halves[j][e] = finish_pair<Product>(p, sums[at], sums[at + 1], residual[e], row + lane / 4 + e % 2 * 8,
                                          column + 16 * j + e / 2 * 8 + lane % 4 * 2);
    }
  }
}

// Stores a strip, as one group of the elected lane's tensor stores; the group is empty where no tensor map
// can describe the result, and lanes store 8 columns each.
template <class Product, int WIDTH>
FN void send_strip(const Params &p, u32 strip, const u32 (&halves)[WIDTH / 16][4], int row, int column,
                   int lane) {
#pragma unroll
  for (int j = 0; Product::IS_STORED && j < WIDTH / 16; j++)
    store_matrices(swizzled<WIDTH>(strip + lane % 16 * (2 * WIDTH) + j * 32 + lane / 16 * 16), halves[j]);
  if constexpr (Product::IS_STORED && !Product::STORES_STRIPS) {
    sync_warp();
#pragma unroll
    for (int j = 0; j < WIDTH / 16; j++) {
      const int piece = 32 * j + lane, at_row = row + piece / (WIDTH / 8),
                at_column = column + piece % (WIDTH / 8) * 8;
      const uint4 eight = shared_vector(swizzled<WIDTH>(strip + 16 * piece));
      if (at_row < Product::rows(p) && at_column < Product::COLUMNS)
        *(uint4 *)Product::result(p, at_row, at_column) = eight;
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
template <class Product, int COUNT, int N, int WIDTH, int ROOM> struct Outlet {
  static constexpr int STRIP_BYTES = 32 * WIDTH, STRIPS = N / WIDTH, BYTES = ROOM * STRIP_BYTES;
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
      u32 halves[WIDTH / 16][4];
      finish_strip<Product, WIDTH>(p, halves, sums[i / STRIPS], i % STRIPS, strip, at_row, at_column, lane);
      if (!Product::HAS_RESIDUAL) {
        if (elect_one()) store_wait_read<ROOM - 1>();
        sync_warp();
      }
      send_strip<Product, WIDTH>(p, strip, halves, at_row, at_column, lane);
    }
  }

  // Shared memory must outlive the stores that read it; the end of the grid makes them visible.
  __device__ void close() const {
    if (elect_one()) store_wait_read<0>();
  }
};
