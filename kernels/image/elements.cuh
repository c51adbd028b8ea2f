// Tensor elements, for the image kernels. This folder's headers also compile as C, for the CPU device
// (src/image/arithmetic.h). Neither side contracts products into sums, so both give the same pixels.
#pragma once

enum { ELEMENT_FLOAT32 = 1, ELEMENT_UINT8 = 2, ELEMENT_FLOAT16 = 10, ELEMENT_BFLOAT16 = 16 }; // as kiln_type

typedef union FloatBits {
  float value;
  u32 bits;
} FloatBits;

// NaN gives 0.
FN float clamp_level(float value) { return value > 0 ? (value < 255 ? value : 255) : 0; }
FN float to_level(float value) { return (float)(int)(clamp_level(value) + 0.5f); }

FN float load_element(const void *data, int type, i64 at) {
  if (type == ELEMENT_FLOAT32) return ((const float *)data)[at];
  if (type == ELEMENT_FLOAT16) return widen(((const f16 *)data)[at]);
  if (type == ELEMENT_UINT8) return ((const u8 *)data)[at];
  FloatBits wide;
  wide.bits = (u32)((const u16 *)data)[at] << 16;
  return wide.value;
}

FN void store_element(void *data, int type, i64 at, float value) {
  FloatBits wide;
  wide.value = value;
  if (type == ELEMENT_FLOAT32) ((float *)data)[at] = value;
  if (type == ELEMENT_FLOAT16) ((f16 *)data)[at] = to_f16(value);
  if (type == ELEMENT_UINT8) ((u8 *)data)[at] = (u8)to_level(value);
  if (type == ELEMENT_BFLOAT16) ((u16 *)data)[at] = (u16)((wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16);
}
