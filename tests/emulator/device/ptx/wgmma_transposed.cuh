// The host version of kernels/ptx/wgmma_transposed.cuh.
#pragma once
#include "ptx/wgmma.cuh"

template <int SUMS> FN void mma_transposed(float (&d)[SUMS], const u32 (&a)[4], u64 b, bool accumulate) {
  static_assert(SUMS % 16 == 0 && SUMS <= 64, "N is a multiple of 32, up to 128");
  emulator_mma(d, 2 * SUMS, a, 0, b, accumulate, true);
}
