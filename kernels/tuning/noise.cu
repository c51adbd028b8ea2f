// The tuner's test data: fills a buffer with seeded noise, or compares two buffers that began as that noise.
#include "base.cuh"

// Elements of 4 and 2 bytes are floats. All other types go byte by byte, and must match exactly.
struct Params {
  void *data;
  const void *expected; // null to fill
  u32 *verdict;         // two floats: the largest error, and the largest magnitude that the reference wrote
  i64 count;
  i64 width, pitch; // of rows; what lies between them is padding, and free to differ
  int element_bytes;
  u32 seed;
};

FN float noise(const Params &p, i64 at) {
  u32 bits = (u32)at + p.seed * 0x9E3779B9u;
  for (int round = 0; round < 2; round++) bits = (bits ^ bits >> 15) * 0x2C1B3C6Du;
  // Exact in FP16, so that an untouched element can be recognised.
  return p.element_bytes == 1 ? (float)(bits >> 31) : (float)((int)bits >> 20) / 2048;
}

FN float element(const Params &p, const void *data, i64 at) {
  if (p.element_bytes == 4) return ((const float *)data)[at];
  return p.element_bytes == 2 ? widen(((const f16 *)data)[at]) : ((const u8 *)data)[at];
}

KERNEL(256, 1) {
  const float infinity = __uint_as_float(0x7F800000);
  float error = 0, largest = 0;
  for (i64 at = blockIdx.x * 256 + threadIdx.x; at < p.count; at += gridDim.x * 256) {
    const float first = noise(p, at);
    if (p.expected) {
      if (p.width < p.pitch && at % p.pitch >= p.width) continue;
      const float got = element(p, p.data, at), expected = element(p, p.expected, at);
      const float difference = fabsf(got - expected);
      if (got != expected && (got == got || expected == expected))
        error = difference == difference ? fmaxf(error, difference) : infinity;
      if (expected != first && fabsf(expected) < infinity && p.element_bytes > 1)
        largest = fmaxf(largest, fabsf(expected));
    } else if (p.element_bytes == 4) {
      ((float *)p.data)[at] = first;
    } else if (p.element_bytes == 2) {
      ((f16 *)p.data)[at] = to_f16(first);
    } else {
      ((u8 *)p.data)[at] = (u8)first;
    }
  }
  // Floats that are not negative order as their bits do.
  if (error > 0) atomicMax(&p.verdict[0], __float_as_uint(error));
  if (largest > 0) atomicMax(&p.verdict[1], __float_as_uint(largest));
}
