// Cooley-Tukey and prime-factor butterflies: the DFT of a few values in registers. Every index and root
// of unity is known when compiling.
#pragma once
#include "prelude.cuh"

template <class C> LG_FN C lg_cadd(C a, C b) { return {a.re + b.re, a.im + b.im}; }
template <class C> LG_FN C lg_csub(C a, C b) { return {a.re - b.re, a.im - b.im}; }
template <class C> LG_FN C lg_conj(C a) { return {a.re, -a.im}; }
template <class C, class T> LG_FN C lg_scale(C a, T by) { return {a.re * by, a.im * by}; }
template <class C> LG_FN C lg_cmul(C a, C b) {
  return {fma(a.re, b.re, -a.im * b.im), fma(a.re, b.im, a.im * b.re)};
}
// The product with -i.
template <class C> LG_FN C lg_quarter_turn(C a) { return {a.im, -a.re}; }

// exp(-2 pi i k / R) for each k, in double precision.
template <int R>
struct Roots {
  f64 re[R], im[R];

  __device__ constexpr Roots() : re(), im() {
    for (int k = 0; k < R; ++k) {
      // The series is summed within an eighth of a turn of the nearest axis.
      const int quarters = (8 * k + R) / (2 * R);
      const f64 x = 1.57079632679489661923 * (4 * k - quarters * R) / R;
      f64 c = 1, s = 1;
      for (int n = 20; n; n -= 2) c = 1 - c * x * x / (n * (n - 1)), s = 1 - s * x * x / (n * (n + 1));
      s *= x;
      re[k] = quarters % 4 == 0 ? c : quarters % 4 == 1 ? -s : quarters % 4 == 2 ? -c : s;
      im[k] = quarters % 4 == 0 ? -s : quarters % 4 == 1 ? -c : quarters % 4 == 2 ? s : c;
    }
  }
};

// The factor that a DFT of R values is split by, or R if it is done directly. Where it can, this is
// the whole power of a prime, since factors with nothing in common need no twiddles.
__device__ constexpr int lg_first_factor(int R) {
  int prime = 2, power = 1;
  while (R % prime && prime < R) ++prime;
  while (R % (power * prime) == 0) power *= prime;
  return R == 1 ? 1 : power < R ? power : prime == 2 && R >= 4 ? 4 : prime;
}

template <int R, class C>
LG_FN void lg_butterfly(C (&v)[R]) {
  typedef decltype(v[0].re) T;
  constexpr int A = lg_first_factor(R), B = R / A;
  constexpr Roots<R> roots;
  if constexpr (R == 2) {
    const C sum = lg_cadd(v[0], v[1]);
    v[1] = lg_csub(v[0], v[1]);
    v[0] = sum;
  } else if constexpr (R == 4) {
    const C a = lg_cadd(v[0], v[2]), b = lg_csub(v[0], v[2]), c = lg_cadd(v[1], v[3]);
    const C d = lg_quarter_turn(lg_csub(v[1], v[3]));
    v[0] = lg_cadd(a, c), v[1] = lg_cadd(b, d), v[2] = lg_csub(a, c), v[3] = lg_csub(b, d);
  } else if constexpr (B > 1) {
    constexpr bool COPRIME = B % (A % 2 ? lg_first_factor(A) : 2) != 0;
    C rows[A][B];
#pragma unroll
    for (int b = 0; b < B; ++b) {
      C column[A];
#pragma unroll
      for (int a = 0; a < A; ++a) column[a] = v[COPRIME ? (a * B + b * A) % R : a * B + b];
      lg_butterfly(column);
#pragma unroll
      for (int a = 0; a < A; ++a) {
        const int k = COPRIME ? 0 : a * b;
        const C root = {(T)roots.re[k], (T)roots.im[k]};
        rows[a][b] = k == 0 ? column[a] : 4 * k == R ? lg_quarter_turn(column[a]) : lg_cmul(column[a], root);
      }
    }
#pragma unroll
    for (int a = 0; a < A; ++a) lg_butterfly(rows[a]);
#pragma unroll
    for (int k = 0; k < R; ++k) v[k] = rows[k % A][COPRIME ? k % B : k / A];
  } else if constexpr (R > 1) {
    // An odd prime. Bins k and R - k share their cosine terms, and their sine terms differ in sign.
    C sums[R / 2], differences[R / 2];
    const C first = v[0];
#pragma unroll
    for (int j = 1; j <= R / 2; ++j) {
      sums[j - 1] = lg_cadd(v[j], v[R - j]);
      differences[j - 1] = lg_quarter_turn(lg_csub(v[R - j], v[j]));
      v[0] = lg_cadd(v[0], sums[j - 1]);
    }
#pragma unroll
    for (int k = 1; k <= R / 2; ++k) {
      C even = first, odd = lg_scale(differences[0], (T)roots.im[k]);
#pragma unroll
      for (int j = 1; j <= R / 2; ++j) {
        const T c = roots.re[j * k % R], s = roots.im[j * k % R];
        even = {fma(c, sums[j - 1].re, even.re), fma(c, sums[j - 1].im, even.im)};
        if (j > 1) odd = {fma(s, differences[j - 1].re, odd.re), fma(s, differences[j - 1].im, odd.im)};
      }
      v[k] = lg_cadd(even, odd);
      v[R - k] = lg_csub(even, odd);
    }
  }
}
