// The host version of kernels/ptx/common.cuh.
#pragma once

// Flattened, because the compiler does not instrument the loads and stores that are part of a call.
#define KERNEL(THREADS, BLOCKS) CLUSTER_KERNEL(THREADS, BLOCKS, 1)
#define CLUSTER_KERNEL(THREADS, BLOCKS, CLUSTER)                                                             \
  __attribute__((flatten)) static void kernel(const Params p);                                               \
  static void enter_kernel(const void *bytes) { kernel(*(const Params *)bytes); }                            \
  extern "C" const EmulatedKernel emulated_kernel = {enter_kernel,  sizeof(Params), THREADS,                 \
                                                     BLOCKS,        CLUSTER,        __CUDA_ARCH__ / 10,      \
                                                     EMULATED_NAME, __ehdr_start,   _end};                   \
  static void kernel(const Params p)

FN char *shared_memory() { return emulator_shared_memory(); }

FN void sync_block() { __syncthreads(); }
FN void sync_warp() { __syncwarp(); }

FN u32 shuffle(u32 value, int lane) { return emulator_shuffle(value, lane); }
FN u32 shuffle_xor(u32 value, int mask) {
  return emulator_shuffle(value,
                          (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) ^ mask);
}
FN u32 ballot(bool vote) { return emulator_ballot(vote); }

// The emulator holds every kernel to what would be safe had this been its predecessor's first instruction.
FN void start_next_kernel() {}
FN void wait_for_inputs() { emulator_wait_for_inputs(); }

template <class T> FN T load_posted(const T *at) { return __ldg(at); }

FN float widen(f16 value) { return __builtin_bit_cast(_Float16, value.bits); }
FN f16 to_f16(float value) { return {__builtin_bit_cast(u16, (_Float16)value)}; }
FN u32 pack_f16(float low, float high) { return to_f16(low).bits | (u32)to_f16(high).bits << 16; }

template <bool SIGNED> FN u32 pack_integer_bytes(float low, float high, u32 above) {
  const auto byte = [](float x) {
    return x != x ? 0 : (int)__builtin_rintf(fminf(fmaxf(x, SIGNED ? -128 : 0), SIGNED ? 127 : 255)) & 0xff;
  };
  return above << 16 | byte(high) << 8 | byte(low);
}

#if __CUDA_ARCH__ >= 890
#define CONVERTS_E4M3
template <int MANTISSA, int BIAS> FN u8 to_float8(float value, u32 overflow);
FN u16 pack_e4m3(float low, float high) {
  return to_float8<3, 7>(high, 0x7e) << 8 | to_float8<3, 7>(low, 0x7e);
}
FN u32 unpack_e4m3(u16 pair) {
  const auto wide = [](u32 code) {
    return 256 *
           widen(f16{(u16)((code & 0x80) << 8 | ((code & 0x7f) == 0x7f ? 0x7e00 : (code & 0x7f) << 7))});
  };
  return pack_f16(wide(pair & 0xff), wide(pair >> 8));
}
#endif

FN float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
FN float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

FN float flush_subnormal(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }
FN float fast_exp2(float x) { return flush_subnormal(exp2f(x)); }
FN float fast_reciprocal(float x) { return flush_subnormal(1 / flush_subnormal(x)); }
