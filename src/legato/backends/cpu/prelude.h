// What generated C needs around scalar.h, whose text replaces the line that includes it.
#include <math.h>
#include <stdbool.h>

#define LG_FN static inline __attribute__((always_inline))
#define LG_UNROLL _Pragma("GCC unroll 16")
#define LG_NAN NAN
#define LG_INFINITY INFINITY
typedef long long idx;
typedef unsigned long long uidx;

#include "scalar.h"

#define lg_bits lg_bits_of_f32
#define lg_float lg_f32_of_bits

// Everything below is free of branches and library calls, so that loops over it are vectorised,
// and it gives the same bits in a vector lane as in a scalar tail.

LG_FN f32 lg_from_bf16(bf16 x) { return lg_float((u32)x << 16); }
LG_FN bf16 lg_to_bf16(f32 x) {
  const u32 bits = lg_bits(x);
  return (bf16)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

LG_FN f32 lg_from_f16(f16 x) {
  const u32 rest = x & 0x7fff;
  const u32 normal = (rest << 13) + (rest >= 0x7c00 ? 0x70000000 : 0x38000000);
  return lg_float((rest < 0x400 ? lg_bits((f32)(i32)rest * 0x1p-24f) : normal) | (u32)(x & 0x8000) << 16);
}
LG_FN f16 lg_to_f16(f32 x) {
  const u32 rest = lg_bits(x) & 0x7fffffff;
  // Floats next to 0.5 are 2^-24 apart, as fp16 subnormals are, so the addition does the rounding.
  const u32 subnormal = lg_bits(lg_float(rest) + 0.5f) - lg_bits(0.5f);
  const u32 normal = (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
  const u32 finite = rest < 0x38800000 ? subnormal : normal;
  const u32 huge = rest > 0x7f800000 ? 0x7e00 : 0x7c00;
  return (f16)((rest >= 0x47800000 ? huge : finite) | (lg_bits(x) >> 16 & 0x8000));
}

LG_FN f32 lg_from_f8_e4m3(f8_e4m3 x) { return lg_from_f16(lg_e4m3_as_f16(x)) * 0x1p8f; }
LG_FN f32 lg_from_f8_e5m2(f8_e5m2 x) { return lg_from_f16((f16)(x << 8)); }
#define lg_to_f8_e4m3 lg_soft_to_e4m3
#define lg_to_f8_e5m2 lg_soft_to_e5m2

LG_HALF_BY_F32(f16, add, +)
LG_HALF_BY_F32(f16, subtract, -)
LG_HALF_BY_F32(f16, multiply, *)
LG_HALF_BY_F32(bf16, add, +)
LG_HALF_BY_F32(bf16, subtract, -)
LG_HALF_BY_F32(bf16, multiply, *)

#ifdef FP_FAST_FMAF
#define lg_fma fmaf
#else
#define lg_fma(a, b, c) ((a) * (b) + (c))
#endif

// x = k ln 2 + r, and a polynomial fitted to (e^r - 1 - r) / r^2. Within 2 ulp.
LG_FN f32 lg_expf(f32 x) {
  const f32 clamped = x < -104.0f ? -104.0f : x > 89.0f ? 89.0f : x;
  const f32 shifted = lg_fma(clamped, 1.442695041f, 0x1.8p23f);
  const f32 k = shifted - 0x1.8p23f;
  const f32 r = lg_fma(k, -1.428606820e-06f, lg_fma(k, -6.931457520e-01f, clamped));
  f32 p = lg_fma(1.393365035e-03f, r, 8.363180122e-03f);
  p = lg_fma(p, r, 4.166646491e-02f);
  p = lg_fma(p, r, 1.666657698e-01f);
  p = lg_fma(p, r, 0.5f);
  p = lg_fma(p * r, r, r) + 1.0f;
  // 2^k in two factors, since it may be beyond the normal range itself.
  const i32 power = (i32)(lg_bits(shifted) - lg_bits(0x1.8p23f)), half = power >> 1;
  const f32 last = x <= -104.0f ? 0.0f : lg_float((u32)(power - half + 127) << 23);
  return p * lg_float((u32)(half + 127) << 23) * last;
}

// Polynomials fitted to erf(x) / x below 1, and to log(erfc(x)) from 1 to 4. Within 3 ulp.
LG_FN f32 lg_erff(f32 x) {
  const f32 size = fabsf(x), s = x * x, t = (size > 4.0f ? 4.0f : size) - 1.0f;
  f32 near = lg_fma(7.882497081e-05f, s, -8.018854984e-04f);
  near = lg_fma(near, s, 5.189311942e-03f);
  near = lg_fma(near, s, -2.685432880e-02f);
  near = lg_fma(near, s, 1.128359746e-01f);
  near = lg_fma(near, s, -3.761262690e-01f);
  near = lg_fma(near, s, 1.128379166e+00f);
  f32 far = lg_fma(-6.582858313e-08f, t, 2.502747463e-06f);
  far = lg_fma(far, t, -3.767698751e-05f);
  far = lg_fma(far, t, 3.339921076e-04f);
  far = lg_fma(far, t, -2.077427111e-03f);
  far = lg_fma(far, t, 1.010029864e-02f);
  far = lg_fma(far, t, -4.158773115e-02f);
  far = lg_fma(far, t, -8.431016696e-01f);
  far = lg_fma(far, t, -2.638967979e+00f);
  far = lg_fma(far, t, -1.849605503e+00f);
  return size < 1.0f ? near * x : copysignf(1.0f - lg_expf(far), x);
}

#define expf lg_expf
#define erff lg_erff

// Only a GPU has cheaper forms for results of 16 bits.
#define lg_approx_exp_f32 expf
#define lg_approx_tanh_f32 tanhf
#define lg_approx_sin_f32 sinf
LG_FN f32 lg_approx_sigmoid_f32(f32 x) { return 1.0f / (1.0f + expf(-x)); }
LG_FN f32 lg_approx_normal_cdf_f32(f32 x) { return 0.5f * (1.0f + erff(x * 0.70710678f)); }
