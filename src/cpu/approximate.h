/* FP32 functions without branches or calls, so that loops over them vectorise. Each is right to a few units
 * in the last place, and keeps NaN. The polynomials interpolate at the Chebyshev points of the stated range.
 */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* Coefficients go from the highest power down. */
#define POLYNOMIAL(x, coefficients) polynomial(x, coefficients, (int)(sizeof(coefficients) / sizeof(float)))
ALWAYS_INLINE float polynomial(float x, const float *coefficients, int count) {
  float sum = coefficients[0];
#pragma GCC unroll 16
  for (int i = 1; i < count; i++) sum = sum * x + coefficients[i];
  return sum;
}

/* These compile to single instructions, and keep a NaN in x. */
ALWAYS_INLINE float at_least(float x, float bound) { return bound > x ? bound : x; }
ALWAYS_INLINE float at_most(float x, float bound) { return bound < x ? bound : x; }

/* exp(x) * 2^shift. The power of two is put together from bits, so x / ln(2) + shift must round to a number
 * from -127, which gives 0, to 128, which gives infinity. */
ALWAYS_INLINE float shifted_exp(float x, float shift) {
  /* For |r| <= ln(2) / 2; what is interpolated is (exp(r) - 1 - r) / r^2. */
  static const float series[] = {
      1.392618181e-03f, 8.363177630e-03f, 4.166655463e-02f, 1.666657700e-01f, 0.5f, 1, 1};
  const float rounder = 0x1.8p23f + 127 + shift, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  float power = x * (float)M_LOG2E + rounder, whole = power - rounder;
  uint32_t bits;
  memcpy(&bits, &power, sizeof bits);
  bits <<= 23;
  memcpy(&power, &bits, sizeof power);
  return POLYNOMIAL(x - whole * ln2_high - whole * ln2_low, series) * power;
}

/* Results below 2e-38 are 0: masked scores are common, and subnormal numbers are slow. */
ALWAYS_INLINE float approximate_exp(float x) { return 2 * shifted_exp(at_most(at_least(x, -87.4f), 89), -1); }

ALWAYS_INLINE float approximate_sigmoid(float x) {
  return 1 / (1 + shifted_exp(at_most(at_least(-x, -30), 89), 0));
}

ALWAYS_INLINE float approximate_tanh(float x) {
  /* (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.625 */
  static const float near_zero[] = {-6.096714162e-03f, 2.099717900e-02f, -5.385090958e-02f, 1.333276974e-01f,
                                    -3.333332894e-01f};
  float size = at_most(fabsf(x), 10), square = size * size;
  float small = POLYNOMIAL(square, near_zero) * square * size + size;
  float large = 1 - 2 / (shifted_exp(2 * size, 0) + 1);
  return copysignf(size < 0.625f ? small : large, x);
}

ALWAYS_INLINE float approximate_erf(float x) {
  /* erf(x) / x in x^2, for |x| <= 1 */
  static const float near_zero[] = {7.875875079e-05f, -8.016864292e-04f, 5.189087424e-03f, -2.685421201e-02f,
                                    1.128359472e-01f, -3.761262667e-01f, 1.128379166e+00f};
  /* log(erfc(x)) in x - 1, for x from 1 to 4 */
  static const float log_complement[] = {1.637151451e-06f,  -3.296083180e-05f, 3.202395684e-04f,
                                         -2.054300961e-03f, 1.007780804e-02f,  -4.157574037e-02f,
                                         -8.431047416e-01f, -2.638967700e+00f, -1.849605507e+00f};
  float size = at_most(fabsf(x), 4);
  float small = POLYNOMIAL(size * size, near_zero) * size;
  float large = 1 - shifted_exp(POLYNOMIAL(size - 1, log_complement), 0);
  return copysignf(size < 1 ? small : large, x);
}
