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

ALWAYS_INLINE float power_of_two(int32_t exponent) {
  uint32_t bits = (uint32_t)(exponent + 127) << 23;
  float power;
  memcpy(&power, &bits, sizeof power);
  return power;
}

/* exp(x) is the result times 2 to the *exponent. */
ALWAYS_INLINE float reduced_exp(float x, int32_t *exponent) {
  /* (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2 */
  static const float tail[] = {1.392618181e-03f, 8.363177630e-03f, 4.166655463e-02f, 1.666657700e-01f,
                               5.000000000e-01f};
  const float rounder = 0x1.8p23f, ln2_high = 0x1.62e4p-1f, ln2_low = 0x1.7f7d1cp-20f;
  float shifted = x * (float)M_LOG2E + rounder, whole = shifted - rounder;
  uint32_t bits;
  memcpy(&bits, &shifted, sizeof bits);
  *exponent = (int32_t)(bits & 0x7fffff) - 0x400000;
  float r = x - whole * ln2_high - whole * ln2_low;
  return POLYNOMIAL(r, tail) * (r * r) + r + 1;
}

/* For x from -87 to 88, where the result is a normal number. */
ALWAYS_INLINE float moderate_exp(float x) {
  int32_t exponent;
  float fraction = reduced_exp(x, &exponent);
  return fraction * power_of_two(exponent);
}

ALWAYS_INLINE float approximate_exp(float x) {
  int32_t exponent;
  /* Masked scores are common, and underflowing to their 0 by multiplication is slow. */
  float fraction = reduced_exp(x < -104 ? 0 : x > 89 ? 89 : x, &exponent);
  /* Two factors reach the subnormal numbers and infinity. */
  float result = fraction * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
  return x < -104 ? 0 : result;
}

ALWAYS_INLINE float approximate_sigmoid(float x) {
  float result = 1 / (1 + moderate_exp(fabsf(x) > 87 ? -87 : -x));
  return x < -87 ? 0 : result;
}

ALWAYS_INLINE float approximate_tanh(float x) {
  /* (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.625 */
  static const float near_zero[] = {-6.096714162e-03f, 2.099717900e-02f, -5.385090958e-02f, 1.333276974e-01f,
                                    -3.333332894e-01f};
  float size = fabsf(x) > 10 ? 10 : fabsf(x), square = size * size;
  float small = POLYNOMIAL(square, near_zero) * square * size + size;
  float large = 1 - 2 / (moderate_exp(2 * size) + 1);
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
  float size = fabsf(x) > 4 ? 4 : fabsf(x);
  float small = POLYNOMIAL(size * size, near_zero) * size;
  float large = 1 - moderate_exp(POLYNOMIAL(size - 1, log_complement));
  return copysignf(size < 1 ? small : large, x);
}
