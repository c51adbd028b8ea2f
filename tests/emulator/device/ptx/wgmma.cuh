// The host version of kernels/ptx/wgmma.cuh.
#pragma once

FN void mma_fence() { emulator_mma_fence(); }
FN void mma_commit() { emulator_mma_commit(); }
template <int PENDING> FN void mma_wait() { emulator_mma_wait(PENDING); }

FN void pin(float &) {}
FN void pin(u32 &) {}

template <int SUMS> FN void mma(float (&d)[SUMS], u64 a, u64 b, bool accumulate = true) {
  static_assert(SUMS % 8 == 0 && SUMS <= 128, "N is a multiple of 16, up to 256");
  emulator_mma(d, 2 * SUMS, nullptr, a, b, accumulate, false);
}
template <int SUMS> FN void mma(float (&d)[SUMS], const u32 (&a)[4], u64 b, bool accumulate = true) {
  static_assert(SUMS % 8 == 0 && SUMS <= 128, "N is a multiple of 16, up to 256");
  emulator_mma(d, 2 * SUMS, a, 0, b, accumulate, false);
}
