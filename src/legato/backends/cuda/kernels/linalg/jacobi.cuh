// What the Jacobi methods share: the plane rotation, the scale at which they work, and the team of threads that has a matrix.
#pragma once
#include "prelude.cuh"

namespace lg::jacobi {

template <class T> struct Parts { typedef T Real; static constexpr bool COMPLEX = false; };
template <> struct Parts<c64> { typedef f32 Real; static constexpr bool COMPLEX = true; };
template <> struct Parts<c128> { typedef f64 Real; static constexpr bool COMPLEX = true; };
template <class T> using RealOf = typename Parts<T>::Real;

template <class T>
LG_FN T make(RealOf<T> re, RealOf<T> im = 0) {
  if constexpr (Parts<T>::COMPLEX) return {re, im};
  else return re;
}
template <class T>
LG_FN RealOf<T> real(T x) {
  if constexpr (Parts<T>::COMPLEX) return x.re;
  else return x;
}
template <class T>
LG_FN RealOf<T> imag(T x) {
  if constexpr (Parts<T>::COMPLEX) return x.im;
  else return 0;
}
template <class T> LG_FN T conj(T x) { return make<T>(real(x), -imag(x)); }
template <class T> LG_FN T negative(T x) { return make<T>(-real(x), -imag(x)); }
template <class T> LG_FN T plus(T x, T y) { return make<T>(real(x) + real(y), imag(x) + imag(y)); }
template <class T> LG_FN T scaled(T x, RealOf<T> factor) { return make<T>(real(x) * factor, imag(x) * factor); }
template <class T> LG_FN RealOf<T> larger_part(T x) { return Parts<T>::COMPLEX ? fmax(fabs(real(x)), fabs(imag(x))) : fabs(real(x)); }
template <class T>
LG_FN T multiply_add(T x, T y, T sum) {
  if constexpr (Parts<T>::COMPLEX) return {fma(x.re, y.re, fma(-x.im, y.im, sum.re)), fma(x.re, y.im, fma(x.im, y.re, sum.im))};
  else return fma(x, y, sum);
}
// `sum` and the real part of x conj(y).
template <class T>
LG_FN RealOf<T> inner_add(T x, T y, RealOf<T> sum) {
  if constexpr (Parts<T>::COMPLEX) sum = fma(x.im, y.im, sum);
  return fma(real(x), real(y), sum);
}

template <class Real> constexpr int MANTISSA = sizeof(Real) == 4 ? 23 : 52;
template <class Real> constexpr int BIAS = sizeof(Real) == 4 ? 127 : 1023;
template <class Real> constexpr Real EPSILON = Real(1) / (1ll << MANTISSA<Real>);

// Subnormal numbers have that of 0, and one that is not finite has BIAS + 1.
LG_FN int exponent(f32 x) { return (lg_bits_of_f32(x) >> 23 & 0xff) - 127; }
LG_FN int exponent(f64 x) { return (int)(lg_bits_of_f64(x) >> 52 & 0x7ff) - 1023; }
template <class T> LG_FN int peak_exponent(T x) { return max(exponent(real(x)), exponent(imag(x))); }

// Requires: the result is a normal number.
template <class Real>
LG_FN Real power_of_two(int power) {
  if constexpr (sizeof(Real) == 4) return lg_f32_of_bits((u32)(power + 127) << 23);
  else return lg_f64_of_bits((u64)(power + 1023) << 52);
}
// x * 2^power, for up to twice the range of the type.
template <class T>
LG_FN T shifted(T x, int power) {
  return scaled(scaled(x, power_of_two<RealOf<T>>(power / 2)), power_of_two<RealOf<T>>(power - power / 2));
}

// For normal numbers, to within an ulp or two.
LG_FN f64 inverse_root(f64 x) { return rsqrt(x); }
LG_FN f64 inverse(f64 x) { return 1 / x; }
LG_FN f32 inverse(f32 x) { return lg_approx_reciprocal(x); }
LG_FN f32 inverse_root(f32 x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// It keeps 1 - cos. A cosine near 1 would lose what a small rotation takes from it, and norms would drift upwards.
template <class T>
struct alignas(2 * sizeof(T) < 16 ? 2 * sizeof(T) : 16) Rotation {
  typedef RealOf<T> Real;
  T sine;
  Real versine;

  // The one by up to 45 degrees that diagonalises [first, conj(entry); entry, second], or none unless it `turns`.
  // `shift` is what `first` gains and `second` loses.
  static LG_FN Rotation of(Real first, Real second, T entry, bool turns, Real& shift) {
    const Real gap = (first - second) * Real(0.5), unit = power_of_two<Real>(-exponent(fmax(fabs(gap), larger_part(entry))));
    const Real along = fabs(gap) * unit;
    const T across = scaled(entry, unit);
    const Real square = inner_add(across, across, along * along), radius = square * inverse_root(square);
    const Real reach = along + radius, norm = inverse_root(2 * radius * reach);
    const T sine = scaled(across, gap < 0 ? -norm : norm);
    shift = turns ? inner_add(sine, entry, 0) * (2 * radius * norm) : 0;
    // A Newton step on versine (2 - versine) = |sine|^2 keeps the errors above from changing norms.
    const Real rough = fma(-reach, norm, Real(1)), excess = fma(rough, rough, inner_add(sine, sine, 0));
    const Real versine = fma(fma(Real(-2), rough, excess), inverse(2 * reach * norm), rough);
    return turns ? Rotation{sine, versine} : Rotation{};
  }

  // For elements of the two columns. Those of the two rows take `conjugate()`.
  LG_FN void apply(T& x, T& y) const {
    const T of_x = multiply_add(sine, y, scaled(x, -versine)), of_y = multiply_add(negative(conj(sine)), x, scaled(y, -versine));
    x = plus(x, of_x), y = plus(y, of_y);
  }
  LG_FN Rotation conjugate() const { return {conj(sine), versine}; }
};

// An aligned part of a warp, or a whole block. The teams of a warp keep in step, so all of them must call each function.
template <int SIZE>
struct Team {
  static constexpr bool IS_BLOCK = SIZE > 32;

  static LG_FN int member() { return threadIdx.x % SIZE; }
  static LG_FN void sync() { IS_BLOCK ? __syncthreads() : __syncwarp(); }
  static LG_FN bool any_in_step(bool x) { return IS_BLOCK ? __syncthreads_or(x) : __any_sync(0xffffffff, x); }
  static LG_FN bool any(bool x) {
    if constexpr (SIZE >= 32) return any_in_step(x);
    else return __ballot_sync(0xffffffff, x) >> (threadIdx.x % 32 - member()) & (1u << SIZE) - 1;
  }
  // `shared` is for this call alone.
  static LG_FN int greatest(int x, int& shared) {
    x = lg_reduce_warp<(IS_BLOCK ? 32 : SIZE)>(x, [](int a, int b) { return max(a, b); });
    if constexpr (!IS_BLOCK) return x;
    if (member() == 0) shared = x;
    sync();
    if (member() % 32 == 0) atomicMax(&shared, x);
    sync();
    return shared;
  }
};

// What another thread of the warp has.
template <class T>
LG_FN T from_lane(T value, int lane) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (u32& word : words) word = __shfl_sync(0xffffffff, word, lane);
  memcpy(&value, words, sizeof value);
  return value;
}

// The place of `values[own]` in the stable ascending order of the first `count`.
template <class Real>
LG_FN int rank_of(const Real* values, int count, int own) {
  int rank = 0;
  for (int other = 0; other < count; ++other) rank += values[other] < values[own] || (values[other] == values[own] && other < own);
  return rank;
}

// A result as it is stored. Idle rotations may change the sign of a zero, and their number depends on the other teams.
template <class T>
LG_FN T finished(T x, bool valid) { return valid ? plus(x, T{}) : make<T>(LG_NAN, LG_NAN); }

}  // namespace lg::jacobi
