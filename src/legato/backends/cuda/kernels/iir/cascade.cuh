// What one thread does with its chunk: SECTIONS filters of one ORDER in series, sample by sample.
#pragma once
#include "iir/expansions.cuh"

namespace lg::iir {

// A compensated dot product, at five operations a term. The sum starts from an offset far above its terms, so the
// difference of two partial sums is exact (Sterbenz's lemma), and one FMA finds what a step has lost.
struct OffsetSum {
  f64 offset, high, low;

  // For values up to the largest `magnitude`, and weights whose absolute sum is up to `gain`.
  LG_FN OffsetSum(f32 magnitude, f64 gain) : offset(__hiloint2double(__float_as_int(magnitude), 0) * (4 * gain)), high(offset), low(-0.0) {}

  // A double's upper half is in order as a float, whose maximum is one instruction.
  static LG_FN f32 magnitude(DoubleDouble x) { return fabsf(__int_as_float(__double2hiint(x.word[0]))); }

  LG_FN void add_product(f64 weight, DoubleDouble x) {
    const f64 before = high;
    high = fma(weight, x.word[0], before);
    low += fma(weight, x.word[1], fma(weight, x.word[0], before - high));
  }

  LG_FN DoubleDouble value() const {
    const f64 rough = high - offset, sum = rough + low;
    return {sum, low - (sum - rough)};
  }
};

template <int SECTIONS, int ORDER>
struct Cascade {
  static constexpr int STATES = SECTIONS * ORDER;
  // a[s][0] is 1.
  f64 b[SECTIONS][ORDER + 1], a[SECTIONS][ORDER + 1];

  // From a state of zeros, a section whose zeros are its poles is only a gain. Any rounding would excite those poles,
  // which may be unstable.
  LG_FN bool is_cancelled(int s) const {
    bool found = true;
#pragma unroll
    for (int k = 1; k <= ORDER; ++k) found &= fma(-b[s][0], a[s][k], b[s][k]) == 0;
    return found;
  }
  LG_FN void drop_poles(int s, const f64* state) {
    bool is_at_rest = true;
#pragma unroll
    for (int k = 0; k < ORDER; ++k) is_at_rest &= state[k] == 0;
#pragma unroll
    for (int k = 1; k <= ORDER; ++k)
      if (is_at_rest) a[s][k] = b[s][k] = 0;
  }

  // The transposed direct form II.
  template <int WORDS>
  LG_FN f64 step(Expansion<WORDS> (&state)[STATES], f64 sample) const {
    typedef Expansion<WORDS> Number;
    const auto plus = [](Number sum, f64 weight, Number x) { return sum.add_product({weight}, x), sum.normalized(); };
    Number x{sample};
#pragma unroll
    for (int s = 0; s < SECTIONS; ++s) {
      Number* const z = state + s * ORDER;
      const Number y = plus(z[0], b[s][0], x);
#pragma unroll
      for (int k = 1; k <= ORDER; ++k) z[k - 1] = plus(plus(k < ORDER ? z[k] : Number{}, b[s][k], x), -a[s][k], y);
      x = y;
    }
    return x.word[0];
  }

  // The direct form II in double-doubles, with no output. Its state is what the poles alone last gave, newest first,
  // so the last section's zeros cost nothing.
  LG_FN void record(DoubleDouble (&history)[STATES], f64 sample) const {
    DoubleDouble x{sample, -0.0};
#pragma unroll
    for (int s = 0; s < SECTIONS; ++s) {
      DoubleDouble* const w = history + s * ORDER;
      f32 largest = 0;
#pragma unroll
      for (int k = ORDER; k; --k) largest = fmaxf(largest, OffsetSum::magnitude(w[k - 1]));
      OffsetSum poles(fmaxf(largest, OffsetSum::magnitude(x)), gain(a[s]));
      poles.add_product(1, x);
#pragma unroll
      for (int k = ORDER; k; --k) poles.add_product(-a[s][k], w[k - 1]);
      const DoubleDouble newest = poles.value();

      OffsetSum zeros(fmaxf(largest, OffsetSum::magnitude(newest)), gain(b[s]));
#pragma unroll
      for (int k = ORDER; k; --k) zeros.add_product(b[s][k], w[k - 1]), w[k - 1] = k > 1 ? w[k - 2] : newest;
      zeros.add_product(b[s][0], newest);
      x = zeros.value();
    }
  }

  static LG_FN f64 gain(const f64 (&weights)[ORDER + 1]) {
    f64 sum = 0;
#pragma unroll
    for (const f64 weight : weights) sum += fabs(weight);
    return sum;
  }

  // The Bezout matrix of a section's polynomials, which takes its history to its state.
  LG_FN DoubleDouble bezoutian(int s, int row, int column) const {
    Expansion<3> sum{};
#pragma unroll 1
    for (int j = row, k = column + 1; j >= 0 && k <= ORDER; --j, ++k) sum.add_product({a[s][j]}, {b[s][k]}), sum.add_product({-b[s][j]}, {a[s][k]});
    return sum.normalized().resized<2>();
  }
};

}  // namespace lg::iir
