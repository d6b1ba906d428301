// One row of a result again, by a warp and by FMA, for where FlashAttention's is not finite.
//
// That may be right, but it may also come of a masked value, which a P of 0 does not stop, or of a float32 too
// large for planes. Each thread takes one of 32 rows of the other side, and then some channels of their sum.
#pragma once
#include "attention/mask.cuh"

namespace lg::attention {

template <Operand A, Operand B, class Io>
LG_FN f32 dot(const Io& io, Row a, Row b) {
  typedef typename Io::Dtype Dtype;
  constexpr int VEC = Dtype::VEC, PADDED = (CHANNELS<Io, A> + VEC - 1) / VEC * VEC;
  f32 sum = 0;
#pragma unroll 1
  for (int channel = 0; channel < PADDED; channel += VEC) {
    const auto x = load_channels<A, VEC, PADDED>(io, a, channel), y = load_channels<B, VEC, PADDED>(io, b, channel);
#pragma unroll
    for (int i = 0; i < VEC; ++i) sum = fmaf(Dtype::widen(x.at[i]), Dtype::widen(y.at[i]), sum);
  }
  return sum;
}

// A weighted sum of rows of X, from the channel `first` on. A thread has a vector of it.
template <Operand X, class Io>
struct RowSum {
  typedef typename Io::Dtype Dtype;
  static constexpr int VEC = Dtype::VEC;
  int first;
  f32 sum[VEC] = {};

  LG_FN void scale(f32 factor) {
#pragma unroll
    for (f32& x : sum) x *= factor;
  }
  // Adds the row of each thread that has one, times its weight.
  LG_FN void add(const Io& io, bool has_row, Row row, f32 weight) {
#pragma unroll 1
    for (u32 left = __ballot_sync(WARP, has_row); left; left &= left - 1) {
      const int next = __ffs(left) - 1;
      const Row at{__shfl_sync(WARP, row.batch, next), __shfl_sync(WARP, row.head, next), __shfl_sync(WARP, row.row, next)};
      const auto x = load_channels<X, VEC, 0>(io, at, first + threadIdx.x % 32 * VEC);
      const f32 factor = __shfl_sync(WARP, weight, next);
#pragma unroll
      for (int i = 0; i < VEC; ++i) sum[i] = fmaf(factor, Dtype::widen(x.at[i]), sum[i]);
    }
  }
  template <int COLUMNS>
  LG_FN void replace_non_finite(f32* row) const {
    static_assert(COLUMNS <= 32 * VEC);
#pragma unroll
    for (int i = 0, column = threadIdx.x % 32 * VEC; i < VEC; ++i, ++column)
      if (column < COLUMNS && !isfinite(row[column])) row[column] = sum[i];
  }
};

// Whether a warp's accumulators are all finite. Unless EVERY_ROW, only the first eight rows are looked at.
template <bool EVERY_ROW, int COUNT>
LG_FN bool all_finite(const f32 (&acc)[COUNT]) {
  f32 zero = 0;
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    if (EVERY_ROW || i % 4 < 2) zero = fmaf(acc[i], 0, zero);
  return __all_sync(WARP, zero == 0);
}

template <int COLUMNS>
LG_FN bool is_finite_row(const f32* row) {
  bool finite = true;
#pragma unroll 1
  for (int column = threadIdx.x % 32; column < COLUMNS; column += 32) finite &= isfinite(row[column]);
  return __all_sync(WARP, finite);
}

}  // namespace lg::attention
