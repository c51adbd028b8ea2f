// Warpgroup products whose right operand lies in shared memory row by row, as attention's values do.
#pragma once
#include "ptx/wgmma.cuh"

// clang-format off
#define DEFINE_MMA_TRANSPOSED(N, I0, I1, I2, I3, I4, I5) \
  FN void mma_transposed(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #I5 ", 0;" \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" MMA_D##N "}, " \
                 "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", p, 1, 1, 1; }" \
                 : MMA_R##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)accumulate)); \
  }

DEFINE_MMA_TRANSPOSED(32, 16, 17, 18, 19, 20, 21)
DEFINE_MMA_TRANSPOSED(64, 32, 33, 34, 35, 36, 37)
DEFINE_MMA_TRANSPOSED(96, 48, 49, 50, 51, 52, 53)
DEFINE_MMA_TRANSPOSED(128, 64, 65, 66, 67, 68, 69)
// clang-format on
