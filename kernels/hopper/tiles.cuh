// The vocabulary of Hopper's product kernels: swizzled tiles in shared memory, and rings of them.
#pragma once
#include "ptx/hopper.cuh"
#include "ptx/wgmma.cuh"

FN u32 shared_at(int offset) { return shared_address(shared_memory()) + offset; }

FN uint4 shared_vector(u32 address) { return *(const uint4 *)(shared_memory() + (address - shared_at(0))); }

// A tile's rows hold WIDTH halves (16, 32 or 64) and are swizzled over their own length.
template <int WIDTH> FN u32 swizzled(u32 address) { return address ^ (address >> 7 & (WIDTH / 8 - 1)) << 4; }

// A product's operand. Adding n to it moves it on by 16 n bytes.
template <int WIDTH> FN u64 operand(u32 address, u32 bytes_between_eight_rows = 16 * WIDTH) {
  const u64 swizzle = WIDTH == 64 ? 1 : WIDTH == 32 ? 2 : 3;
  return (address & 0x3FFFF) >> 4 | 1ull << 16 | (u64)(bytes_between_eight_rows >> 4) << 32 | swizzle << 62;
}

// The same without a swizzle: rows of 8 halves lie side by side. Adding n << 16 puts the next 8 halves of
// each row 16 n bytes further on.
FN u64 plain_operand(u32 address) { return (address & 0x3FFFF) >> 4 | 8ull << 32; }

FN float low_half(u32 pair) { return widen(f16{(u16)pair}); }
FN float high_half(u32 pair) { return widen(f16{(u16)(pair >> 16)}); }

FN uint4 max_eights(uint4 a, uint4 b) {
  return make_uint4(max_pairs(a.x, b.x), max_pairs(a.y, b.y), max_pairs(a.z, b.z), max_pairs(a.w, b.w));
}

template <class T, int N> FN void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) pin(values[i]);
}

// One thread's place in a ring of LENGTH that a producer fills and consumers empty, each slot with two
// barriers. With BLOCKS above 1, each block of a cluster fills part of every block's slot.
template <int LENGTH, int BLOCKS = 1> struct Ring {
  u32 barriers, slot = 0, parity = 0;
  static constexpr int BARRIER_BYTES = 16 * LENGTH;

  __device__ Ring(u32 at) : barriers(at) {}
  __device__ u32 full(u32 which) const { return barriers + 16 * which; }
  __device__ u32 empty(u32 which) const { return barriers + 16 * which + 8; }

  // By one thread.
  __device__ void init(int consumer_warps) const {
#pragma unroll
    for (int i = 0; i < LENGTH; i++)
      barrier_init(full(i), 1), barrier_init(empty(i), consumer_warps * BLOCKS);
  }
  __device__ void advance() {
    if (++slot == LENGTH) slot = 0, parity ^= 1;
  }
  __device__ void wait_empty() const { barrier_wait(empty(slot), parity ^ 1); }
  __device__ void wait_full() const { barrier_wait(full(slot), parity); }
  // Once for each consumer warp, for the slot before the present one.
  __device__ void release_last(int lane) const {
    const u32 barrier = empty(slot ? slot - 1 : LENGTH - 1);
    if (BLOCKS == 1 && lane == 0) barrier_arrive(barrier);
    if (BLOCKS > 1 && lane < BLOCKS) cluster_barrier_arrive(cluster_address(barrier, lane));
  }
};

// Weights lie in memory as tiles do in shared memory. Sharers each fetch a part, for all.
template <int BLOCKS> FN void load_weights(u32 to, const char *from, u32 barrier, u32 bytes, int rank) {
  const u32 part = bytes / BLOCKS;
  if (BLOCKS == 1)
    load_bytes(to, from, barrier, bytes);
  else
    multicast_bytes(to + rank * part, from + rank * part, barrier, part, (1 << BLOCKS) - 1);
}

// Sums start at the bias. A thread holds, of every 8 columns, two in each of two rows that are 8 apart.
template <int N> FN void start_sums(float (&sums)[N], const float *bias, int lane) {
#pragma unroll
  for (int j = 0; j < N / 4; j++) {
    const float2 pair = ((const float2 *)bias)[4 * j + lane % 4];
    sums[4 * j] = sums[4 * j + 2] = pair.x;
    sums[4 * j + 1] = sums[4 * j + 3] = pair.y;
  }
}

// A warpgroup's main loop over the next `steps` slots; `rows` and `weights` are its operands in slot 0. If
// the ring REFILLS, all slots but the last are released. `meanwhile` runs beside each step's products.
template <int DEPTH, int SLOT_BYTES, bool REFILLS, int COUNT, int N, class Stages, class Action>
FN void multiply_steps(float (&sums)[COUNT][N], Stages &ring, u32 rows, u32 weights, int steps,
                       Action meanwhile) {
  const u64 left = operand<DEPTH>(rows), right = operand<DEPTH>(weights);
  pin(sums);
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    const u32 stage = ring.slot * (SLOT_BYTES / 16);
    ring.wait_full();
    mma_fence();
#pragma unroll
    for (int k = 0; k < DEPTH / 16; k++)
#pragma unroll
      for (int part = 0; part < COUNT; part++)
        mma(sums[part], left + stage + part * 8 * DEPTH + 2 * k, right + stage + 2 * k);
    mma_commit();
    meanwhile(step);
    if (REFILLS) {
      mma_wait<1>();
      if (step) ring.release_last(threadIdx.x % 32);
    }
    ring.advance();
  }
  mma_wait<0>();
  pin(sums);
}
