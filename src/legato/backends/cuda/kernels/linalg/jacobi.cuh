// What the Jacobi methods share: the plane rotation, and the team of threads that has a matrix.
#pragma once
#include "linalg/scalars.cuh"

namespace lg::jacobi {
using namespace linalg;

// `sum` and the real part of x conj(y).
template <class T>
LG_FN RealOf<T> inner_add(T x, T y, RealOf<T> sum) {
  if constexpr (sizeof(T) > sizeof sum) sum = fma(x.im, y.im, sum);
  return fma(real(x), real(y), sum);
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
    const Real gap = (first - second) * Real(0.5), unit = power_of_two<T>(-exponent(fmax(fabs(gap), larger_part(entry))));
    const Real along = fabs(gap) * unit;
    const T across = entry * unit;
    const Real square = inner_add(across, across, along * along), root = inverse_root(square), guess = square * root;
    const Real radius = fma(fma(-guess, guess, square), root * Real(0.5), guess);
    const Real reach = along + radius, norm = inverse_root(2 * radius * reach);
    const T sine = across * (gap < 0 ? -norm : norm);
    shift = turns ? inner_add(across, entry, 0) * inverse(gap < 0 ? -reach : reach) : 0;
    // A Newton step on versine (2 - versine) = |sine|^2 keeps the errors above from changing norms.
    const Real rough = fma(-reach, norm, Real(1)), excess = fma(rough, rough, inner_add(sine, sine, 0));
    const Real versine = fma(fma(Real(-2), rough, excess), inverse(2 * reach * norm), rough);
    return turns ? Rotation{sine, versine} : Rotation{};
  }

  // For elements of the two columns. Those of the two rows take `conjugate()`.
  LG_FN void apply(T& x, T& y) const {
    const T of_x = multiply_add(sine, y, x * -versine), of_y = multiply_add(-conj(sine), x, y * -versine);
    x = x + of_x, y = y + of_y;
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

// The place of `values[own]` in the stable ascending order of the first `count`.
template <class Real>
LG_FN int rank_of(const Real* values, int count, int own) {
  int rank = 0;
  for (int other = 0; other < count; ++other) rank += values[other] < values[own] || (values[other] == values[own] && other < own);
  return rank;
}

// A result as it is stored. Idle rotations may change the sign of a zero, and their number depends on the other teams.
template <class T>
LG_FN T finished(T x, bool valid) { return valid ? x + T{} : not_a_number<T>(); }

}  // namespace lg::jacobi
