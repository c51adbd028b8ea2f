// A product of normalised rows. The weights are already scaled and centred (src/tactics/hopper/norm.c), so
// raw rows are multiplied; their statistics are gathered as they pass through shared memory, and applied to
// the sums.
#pragma once
#include "hopper/tiles.cuh"

// Stands in where nothing is normalised.
struct PlainRows {
  static constexpr bool ADDS_BIAS = false;
  FN void start(const Params &, int, int) {}
  FN void gather(u32, int) {}
  template <class Sums> FN void apply(const Params &, Sums &, int, int) {}
  FN void load_rows(const Params &, int, int, int) {}
  FN void store_rows(const Params &, int, int, int) {}
};

// One thread's part in a tile of N columns: two rows 8 apart, again every 64 rows, COUNT times. If the
// normalised rows are stored, the tiles of a row share that out in pieces of 32 channels. Loading EARLY hides
// latency at the cost of registers.
template <class Product, class Norm, int COUNT, int N, bool EARLY> struct Normaliser {
  static constexpr int TILES = (Product::COLUMNS + N - 1) / N,
                       PIECES = (Norm::CHANNELS + 32 * TILES - 1) / (32 * TILES);
  static constexpr bool ADDS_BIAS = true;
  float total[COUNT][2], squares[COUNT][2]; // later the mean, and the inverse of the deviation
  float bias[N / 2];
  uint4 raw[PIECES][COUNT][2];
  float4 affine[PIECES][4]; // a scale and a shift for each of 8 channels

  FN int channel(int piece, int column, int lane) { return (piece * TILES + column / N) * 32 + lane % 4 * 8; }
  FN int row_of(int first_row, int part, int r, int lane) { return first_row + 64 * part + 8 * r + lane / 4; }

  __device__ void start(const Params &p, int column, int lane) {
#pragma unroll
    for (int i = 0; i < 2 * COUNT; i++) total[i / 2][i % 2] = squares[i / 2][i % 2] = 0;
    if (EARLY) start_sums(bias, Product::bias(p) + column, lane);
  }

  // `rows` are the warp's 16 in a stage. Their swizzle does not matter to a sum.
  __device__ void gather(u32 rows, int lane) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++) {
      const int part = i / 4, r = i / 2 % 2, half = (i ^ lane / 4) % 2;
      const uint4 eight = shared_vector(rows + row_of(0, part, r, lane) * 128 + half * 64 + lane % 4 * 16);
      const u32 pairs[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
      for (int k = 0; k < 4; k++) {
        const float a = low_half(pairs[k]), b = high_half(pairs[k]);
        if (Norm::IS_CENTRED) total[part][r] += a + b;
        squares[part][r] = fmaf(a, a, fmaf(b, b, squares[part][r]));
      }
    }
  }

  FN float mean_of_row(float share) {
    share += __uint_as_float(shuffle_xor(__float_as_uint(share), 1));
    share += __uint_as_float(shuffle_xor(__float_as_uint(share), 2));
    return share * (1.0f / Norm::CHANNELS);
  }

  __device__ void apply(const Params &p, float (&sums)[COUNT][N / 2], int column, int lane) {
#pragma unroll
    for (int i = 0; i < 2 * COUNT; i++) {
      float &mean = total[i / 2][i % 2], &inverse = squares[i / 2][i % 2];
      if (Norm::IS_CENTRED) mean = mean_of_row(mean);
      const float variance = mean_of_row(inverse) - mean * mean;
      // A row that is constant but for its last bits gives sums that are all rounding error.
      inverse = variance < mean * mean * 0x1p-19f ? 0 : rsqrtf(variance + Norm::EPSILON);
    }
    if (!EARLY) start_sums(bias, Product::bias(p) + column, lane);
#pragma unroll
    for (int i = 0; i < N / 2; i++)
#pragma unroll
      for (int part = 0; part < COUNT; part++)
        sums[part][i] = sums[part][i] * squares[part][i / 2 % 2] + bias[i];
  }

  __device__ void load_rows(const Params &p, int first_row, int column, int lane) {
    if constexpr (Norm::IS_STORED)
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) {
        const int at = min(channel(piece, column, lane), Norm::CHANNELS - 8);
#pragma unroll
        for (int k = 0; k < 4; k++) affine[piece][k] = ((const float4 *)(Norm::affine(p) + 2 * at))[k];
#pragma unroll
        for (int i = 0; i < 2 * COUNT; i++) {
          const int row = min(row_of(first_row, i / 2, i % 2, lane), Product::rows(p) - 1);
          raw[piece][i / 2][i % 2] = *(const uint4 *)(Norm::raw(p, row) + at);
        }
      }
  }

  __device__ void store_rows(const Params &p, int first_row, int column, int lane) {
    if (!EARLY) load_rows(p, first_row, column, lane);
    if constexpr (Norm::IS_STORED)
#pragma unroll
      for (int i = 0; i < 2 * COUNT * PIECES; i++) {
        const int piece = i / 2 / COUNT, part = i / 2 % COUNT, r = i % 2;
        const int row = row_of(first_row, part, r, lane), at = channel(piece, column, lane);
        const uint4 eight = raw[piece][part][r];
        u32 pairs[] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
        for (int k = 0; k < 4; k++) {
          const float4 two = affine[piece][k];
          pairs[k] = pack_f16((low_half(pairs[k]) - total[part][r]) * squares[part][r] * two.x + two.y,
                              (high_half(pairs[k]) - total[part][r]) * squares[part][r] * two.z + two.w);
        }
        if (row < Product::rows(p) && at < Norm::CHANNELS)
          *(uint4 *)(Norm::result(p, row) + at) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
  }
};
