// FlashAttention's online softmax, for the two rows of which a thread has accumulators.
//
// With small heads the softmax takes as long as the GEMMs, so it saves instructions in two ways. The max that P is
// relative to may lag behind the true one, so that results are seldom rescaled. And an exponent is one multiply-add, less
// the max's own exponent. What rounding that one leaves is the same for the whole row, and cancels. For a huge max it
// would not be small, so then the max is subtracted first.
#pragma once
#include "attention/mask.cuh"

namespace lg::attention {

// A max whose exponent is at least this is subtracted first. Float32's always is.
template <class Io>
constexpr f32 HUGE_EXPONENT = Io::PLANES > 1 ? 0 : 1024;

// Scores are left unscaled where that keeps their order, which saves a multiply for each.
template <class Io>
constexpr bool UNSCALED = Io::RISING && !Io::ADDS_MASK && Io::PLANES == 1;

// A branch that is seldom taken. It is written as a loop, or the assembler would predicate it and issue it all every time.
template <class Then>
LG_FN void rarely(bool condition, Then then) {
  u32 times = condition;
  asm("" : "+r"(times));
#pragma unroll 1
  for (; times > 0; --times) then();
}

template <class Io>
struct OnlineSoftmax {
  // P stays below 2 to this power, and so well within fp16.
  static constexpr f32 LAG = Io::PLANES > 1 ? 0 : 8;
  static constexpr bool HAS_MAX_OF_THREE = Io::Mma::ASYNC && LAG > 0;
  // From a score to its exponent of 2.
  const f32 to_exponent;
  f32 row_max[2] = {-LG_INFINITY, -LG_INFINITY}, row_sum[2] = {}, offset[2] = {};
  bool is_huge = Io::PLANES > 1;

  // Turns scores into P, and rescales `out` to match.
  template <int COUNT, int OUT>
  LG_FN void step(f32 (&scores)[COUNT], f32 (&out)[OUT]) {
    if (!HAS_MAX_OF_THREE || __any_sync(WARP, may_have_grown(scores, 0) | may_have_grown(scores, 1))) {
      // fmaxf passes over a NaN, but its P is NaN all the same.
      f32 maxima[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
      for (int i = 4; i < COUNT; ++i) maxima[i % 4] = fmaxf(maxima[i % 4], scores[i]);
      const f32 found[2] = {fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3])};
      const auto has_grown = [&](int half) { return (found[half] - row_max[half]) * to_exponent > LAG; };
      if (LAG == 0 || __any_sync(WARP, has_grown(0) || has_grown(1))) rescale(found, out);
    }
    rarely(is_huge, [&] {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) scores[i] -= base(i / 2 % 2);
    });
    f32 sums[4] = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      scores[i] = exp2(fmaf(scores[i], to_exponent, -offset[i / 2 % 2]));
      sums[i % 4] = i < 4 ? scores[i] : sums[i % 4] + scores[i];
    }
    row_sum[0] += sums[0] + sums[1], row_sum[1] += sums[2] + sums[3];
  }

  // After the last step, gives each thread of a row its whole sum of P.
  LG_FN void finish() {
#pragma unroll
    for (f32& sum : row_sum) sum = lg_reduce_warp<4>(sum, [](f32 a, f32 b) { return a + b; });
  }
  // That sum, had P been relative to exactly `row_max`.
  LG_FN f32 exact_sum(int half) const { return row_sum[half] * exp2(-rounding(half)); }

 private:
  static LG_FN f32 exp2(f32 x) { return lg_exp2<(Io::PLANES > 1)>(x); }
  LG_FN f32 base(int half) const { return row_max[half] == -LG_INFINITY ? 0 : row_max[half]; }
  // The exponent that the max itself gets.
  LG_FN f32 rounding(int half) const { return is_huge ? 0 : fmaf(base(half), to_exponent, -offset[half]); }

  // Hopper takes the max of three integers in one instruction, and a float exceeds a positive one only if its bits do.
  template <int COUNT>
  LG_FN bool may_have_grown(const f32 (&scores)[COUNT], int half) const {
    const int limit = __float_as_int(__fadd_rd(row_max[half], LAG / to_exponent));
    int maxima[2] = {};
#pragma unroll
    for (int i = 2 * half; i < COUNT; i += 4) maxima[i / 4 % 2] = max(max(maxima[i / 4 % 2], __float_as_int(scores[i])), __float_as_int(scores[i + 1]));
    return max(maxima[0], maxima[1]) > limit;
  }

  template <int OUT>
  LG_FN void rescale(const f32 (&found)[2], f32 (&out)[OUT]) {
    const f32 old_max[2] = {row_max[0], row_max[1]}, old_rounding[2] = {rounding(0), rounding(1)};
#pragma unroll
    for (int half = 0; half < 2; ++half)
      row_max[half] = lg_reduce_warp<4>(fmaxf(found[half], row_max[half]), [](f32 a, f32 b) { return fmaxf(a, b); });
    if constexpr (Io::PLANES == 1) is_huge = __any_sync(WARP, fmaxf(fabsf(base(0)), fabsf(base(1))) * to_exponent >= HUGE_EXPONENT<Io>);
    f32 decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      offset[half] = is_huge ? 0 : base(half) * to_exponent;
      decay[half] = exp2(fmaf(old_max[half] - base(half), to_exponent, rounding(half) - old_rounding[half]));
      row_sum[half] *= decay[half];
    }
#pragma unroll
    for (int i = 0; i < OUT; ++i) out[i] *= decay[i / 2 % 2];
  }
};

}  // namespace lg::attention
