// Arithmetic that reads the same for f32, f64, c64 and c128, and the scaling of ops/linalg/scaling.py.
#pragma once
#include "prelude.cuh"

namespace lg::linalg {

// EXPONENT_SHIFT is the place of the exponent in a number's leading 32 bits.
template <class T> struct Limits;
template <> struct Limits<f32> {
  typedef f32 Real;
  static constexpr int MAX_EXPONENT = 127, EXPONENT_SHIFT = 23;
  static constexpr f32 EPSILON = 0x1p-23f;
};
template <> struct Limits<f64> {
  typedef f64 Real;
  static constexpr int MAX_EXPONENT = 1023, EXPONENT_SHIFT = 20;
  static constexpr f64 EPSILON = 0x1p-52;
};
template <> struct Limits<c64> : Limits<f32> {};
template <> struct Limits<c128> : Limits<f64> {};
template <class T> using RealOf = typename Limits<T>::Real;

// Of a number that has been scaled to lie far from the ends of its range, which saves a division's branches.
LG_FN f32 reciprocal(f32 x) {
  const f32 near = lg_approx_reciprocal(x);
  return fma(near, fma(-x, near, 1.0f), near);
}
LG_FN f64 reciprocal(f64 x) { return 1 / x; }

// `multiply_add(a, b, c)` is a b + c, and `make<T>` drops the imaginary part for a real T.
#define LG_SCALARS(R, C)                                                                  \
  LG_FN R real(R x) { return x; }                                                         \
  LG_FN R real(C z) { return z.re; }                                                      \
  LG_FN R imag(R) { return 0; }                                                           \
  LG_FN R imag(C z) { return z.im; }                                                      \
  LG_FN R conj(R x) { return x; }                                                         \
  LG_FN C conj(C z) { return {z.re, -z.im}; }                                             \
  LG_FN C operator-(C z) { return {-z.re, -z.im}; }                                       \
  LG_FN C operator+(C a, C b) { return {a.re + b.re, a.im + b.im}; }                      \
  LG_FN C operator-(C a, C b) { return {a.re - b.re, a.im - b.im}; }                      \
  LG_FN C operator*(C a, R b) { return {a.re * b, a.im * b}; }                            \
  LG_FN C operator*(C a, C b) {                                                           \
    return {fma(a.re, b.re, -(a.im * b.im)), fma(a.re, b.im, a.im * b.re)};               \
  }                                                                                       \
  LG_FN R multiply_add(R a, R b, R c) { return fma(a, b, c); }                            \
  LG_FN C multiply_add(C a, C b, C c) {                                                   \
    return {fma(a.re, b.re, fma(-a.im, b.im, c.re)), fma(a.re, b.im, fma(a.im, b.re, c.im))}; \
  }                                                                                       \
  LG_FN R squared_magnitude(R x) { return x * x; }                                        \
  LG_FN R squared_magnitude(C z) { return fma(z.re, z.re, z.im * z.im); }                 \
  LG_FN R larger_part(R x) { return fabs(x); }                                            \
  LG_FN R larger_part(C z) { return fmax(fabs(z.re), fabs(z.im)); }                       \
  LG_FN C reciprocal(C z) { return conj(z) * reciprocal(squared_magnitude(z)); }
LG_SCALARS(f32, c64)
LG_SCALARS(f64, c128)
#undef LG_SCALARS

template <class T>
LG_FN T make(RealOf<T> re, RealOf<T> im = 0) {
  if constexpr (sizeof(T) == sizeof re) return re;
  else return {re, im};
}
template <class T> LG_FN T not_a_number() { return make<T>(LG_NAN, LG_NAN); }

// The leading 32 bits of the larger part. They order numbers by size, with NaN the greatest, and only 0 has 0.
LG_FN u32 magnitude_bits(f32 x) { return lg_bits_of_f32(x) & 0x7fffffff; }
LG_FN u32 magnitude_bits(f64 x) {
  const u64 bits = lg_bits_of_f64(x);
  return ((u32)(bits >> 32) & 0x7fffffff) | ((u32)bits != 0);
}
LG_FN u32 magnitude_bits(c64 z) { return max(magnitude_bits(z.re), magnitude_bits(z.im)); }
LG_FN u32 magnitude_bits(c128 z) { return max(magnitude_bits(z.re), magnitude_bits(z.im)); }

// That of 0. No scaling of rows and columns lifts it to that of another number.
constexpr int ZERO_EXPONENT = -(1 << 13);

// floor(log2) of a T with these magnitude bits. Subnormal numbers have -MAX_EXPONENT.
template <class T>
LG_FN int exponent_of_bits(u32 bits) {
  return bits ? (int)(bits >> Limits<T>::EXPONENT_SHIFT) - Limits<T>::MAX_EXPONENT : ZERO_EXPONENT;
}
template <class T> LG_FN int exponent(T x) { return exponent_of_bits<T>(magnitude_bits(x)); }
template <class T>
LG_FN bool is_finite(T x) { return magnitude_bits(x) < (2u * Limits<T>::MAX_EXPONENT + 1) << Limits<T>::EXPONENT_SHIFT; }

template <class T>
LG_FN int nearest_normal_power(int power) { return min(max(power, 1 - Limits<T>::MAX_EXPONENT), +Limits<T>::MAX_EXPONENT); }

// The normal number nearest to 2^power.
template <class T>
LG_FN RealOf<T> power_of_two(int power) {
  const u32 bits = (nearest_normal_power<T>(power) + Limits<T>::MAX_EXPONENT) << Limits<T>::EXPONENT_SHIFT;
  if constexpr (sizeof(RealOf<T>) == 4) return lg_f32_of_bits(bits);
  else return lg_f64_of_bits((u64)bits << 32);
}

// x 2^power, for any power. Three factors span the range of T.
template <class T>
LG_FN T times_power_of_two(T x, int power) {
  x = x * power_of_two<T>(power);
  if (const int rest = power - nearest_normal_power<T>(power))
    x = x * power_of_two<T>(rest) * power_of_two<T>(rest - nearest_normal_power<T>(rest));
  return x;
}

// That of thread `lane` of each aligned group of GROUP threads. The whole warp must call it.
template <int GROUP, class T>
LG_FN T broadcast(T value, int lane) {
  if constexpr (GROUP == 1) return value;
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (u32& word : words) word = __shfl_sync(0xffffffff, word, lane, GROUP);
  memcpy(&value, words, sizeof value);
  return value;
}

}  // namespace lg::linalg
