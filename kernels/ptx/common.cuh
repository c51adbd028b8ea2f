// Instructions and declarations for every GPU generation. Only the files of this folder hold inline PTX.
#pragma once

// Maxwell and Pascal cannot take the address of a parameter in place.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

// The entry point, for blocks of THREADS of which BLOCKS must fit a multiprocessor.
#define KERNEL(THREADS, BLOCKS)                                                                              \
  extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) kernel(const IN_PLACE Params p)
#define CLUSTER_KERNEL(THREADS, BLOCKS, CLUSTER)                                                             \
  extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, BLOCKS)              \
      kernel(const __grid_constant__ Params p)

// All shared memory is dynamic.
FN char *shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

FN void sync_block() { __syncthreads(); }
FN void sync_warp() { __syncwarp(); }

// The whole warp takes part.
FN u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
FN u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
FN u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }

FN void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FN void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A size that the host wrote before the run. Not volatile, so that repeated reads are one.
FN int load_posted(const int *at) {
  int size;
  asm("ld.global.nc.s32 %0, [%1];" : "=r"(size) : "l"(at));
  return size;
}
FN i64 load_posted(const i64 *at) {
  i64 size;
  asm("ld.global.nc.s64 %0, [%1];" : "=l"(size) : "l"(at));
  return size;
}

FN float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

FN f16 to_f16(float value) {
  f16 narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
  return narrow;
}

FN u32 pack_f16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_f16(low).bits | (u32)to_f16(high).bits << 16;
#endif
}

// Two floats as bytes (nearest, clamped, 0 for NaN), under the low half of `above`. From sm_86 on, the three
// instructions assemble into one.
template <bool SIGNED> FN u32 pack_integer_bytes(float low, float high, u32 above) {
  const int first = __float2int_rn(low), second = __float2int_rn(high);
#if __CUDA_ARCH__ < 720
  const auto byte = [](int x) { return (u32)min(max(x, SIGNED ? -128 : 0), SIGNED ? 127 : 255) & 0xff; };
  above = above << 16 | byte(second) << 8 | byte(first);
#else
  if constexpr (SIGNED)
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(second), "r"(first));
  else
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(second), "r"(first));
#endif
  return above;
}

#if __CUDA_ARCH__ >= 890
#define CONVERTS_E4M3
// Nearest, clamped.
FN u16 pack_e4m3(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Gives two FP16.
FN u32 unpack_e4m3(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}
#endif

// A NaN wins.
FN float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

FN float min_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}

// One instruction each, good to about 22 bits; subnormal numbers count as zero.
FN float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FN float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
