// The tuner's test data: fills a buffer with seeded noise, or compares two buffers that began as that noise.
#include "base.cuh"

// RAW stands for all other types, which go byte by byte and must match exactly.
enum Kind { RAW, FLOAT32, FLOAT16, BFLOAT16, FLOAT8, SIGNED_LEVELS, UNSIGNED_LEVELS };

struct Params {
  void *data;
  const void *expected; // null to fill
  u32 *verdict; // two floats, the largest error and the largest magnitude that the reference wrote; then
                // outliers
  i64 count;
  i64 width, pitch; // of rows; what lies between them is padding, and free to differ
  Kind kind;
  u32 seed;
  float outlier; // errors beyond this are counted
};

// Exact in its type, so that an untouched element can be recognised.
FN float noise(const Params &p, i64 at) {
  u32 bits = (u32)at + p.seed * 0x9E3779B9u;
  for (int round = 0; round < 2; round++) bits = (bits ^ bits >> 15) * 0x2C1B3C6Du;
  // Quantised activations are mostly small. Over the whole range, they would saturate every result.
  const int shift = (bits >> 16) % 64 ? 27 : 24;
  switch (p.kind) {
  case RAW: return (float)(bits >> 31);
  case BFLOAT16: return (float)((int)bits >> 23) / 256;
  case FLOAT8: return op_saturate<e4m3>((float)((int)bits >> shift));
  case SIGNED_LEVELS: return (float)((int)bits >> shift);
  case UNSIGNED_LEVELS: return (float)(bits >> shift);
  default: return (float)((int)bits >> 20) / 2048;
  }
}

FN float element(const Params &p, const void *data, i64 at) {
  switch (p.kind) {
  case FLOAT32: return ((const float *)data)[at];
  case FLOAT16: return widen(((const f16 *)data)[at]);
  case BFLOAT16: return widen(((const bf16 *)data)[at]);
  case FLOAT8: return widen(((const e4m3 *)data)[at]);
  case SIGNED_LEVELS: return ((const i8 *)data)[at];
  default: return ((const u8 *)data)[at];
  }
}

FN void set_element(const Params &p, i64 at, float value) {
  switch (p.kind) {
  case FLOAT32: return store_vector((float *)p.data + at, true, value);
  case FLOAT16: return store_vector((f16 *)p.data + at, true, value);
  case BFLOAT16: return store_vector((bf16 *)p.data + at, true, value);
  case FLOAT8: return store_vector((e4m3 *)p.data + at, true, value);
  default: return store_vector((u8 *)p.data + at, true, (int)value);
  }
}

// How far apart two bytes are if a sum near a tie was rounded the other way.
FN float one_level(Kind kind, float a, float b) {
  return kind == FLOAT8 ? fmaxf(fminf(fabsf(a), fabsf(b)) / 8, 0x1p-9f) : kind > FLOAT8;
}

KERNEL(256, 1) {
  const float infinity = __uint_as_float(0x7F800000);
  float error = 0, largest = 0;
  u32 outliers = 0;
  for (i64 at = blockIdx.x * 256 + threadIdx.x; at < p.count; at += gridDim.x * 256) {
    const float first = noise(p, at);
    if (!p.expected) {
      set_element(p, at, first);
      continue;
    }
    if (p.width < p.pitch && at % p.pitch >= p.width) continue;
    const float got = element(p, p.data, at), expected = element(p, p.expected, at);
    const float difference = fabsf(got - expected) - one_level(p.kind, got, expected);
    if (got != expected && (got == got || expected == expected))
      error = difference == difference ? fmaxf(error, difference) : infinity;
    outliers += difference > p.outlier;
    if (expected != first && fabsf(expected) < infinity && p.kind != RAW)
      largest = fmaxf(largest, fabsf(expected));
  }
  if (outliers) atomicAdd(&p.verdict[2], outliers);
  // Floats that are not negative order as their bits do.
  if (error > 0) atomicMax(&p.verdict[0], __float_as_uint(error));
  if (largest > 0) atomicMax(&p.verdict[1], __float_as_uint(largest));
}
