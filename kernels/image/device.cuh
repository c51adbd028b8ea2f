// What this folder's arithmetic needs of a GPU; src/image/arithmetic.h is the CPU's counterpart.
#pragma once

#include "base.cuh"

// The driver compiles these kernels when a program starts, and unrolled loops would triple the wait.
#define ROLLED _Pragma("unroll 1")

enum { ROW_LANES = 32 };
FN u32 from_lane(u32 value, int mask) { return shuffle_xor(value, mask); }
