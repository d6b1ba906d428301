// The COUNT greatest of each short row's softmax, their positions and their sum, as a router needs them.
//
// A warp holds a row in its registers, and takes out the greatest COUNT times. Lane n keeps the nth. Probabilities are not
// negative, so their bits are in their order, with NaN the greatest.
#pragma once
#include "common/dtypes.cuh"

namespace lg::softmax_top_k {

LG_FN u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(0xffffffff, value);
#else
  return lg_reduce_warp<32>(value, [](u32 a, u32 b) { return max(a, b); });
#endif
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char*) {
  typedef typename Io::Dtype Dtype;
  constexpr int LENGTH = Io::LENGTH, ITEMS = (LENGTH + 31) / 32;
  const int lane = threadIdx.x % 32;
  const idx row = (idx)tile * Io::WARPS + threadIdx.x / 32;
  const auto exists = [&](int i) { return 32 * i + lane < LENGTH; };
  const auto warp_sum = [](f32 x) { return lg_reduce_warp<32>(x, [](f32 a, f32 b) { return a + b; }); };
  lg_grid_dep_wait();
  if (row >= io.rows()) return;

  f32 x[ITEMS][1], row_max = -LG_INFINITY, row_sum = 0;
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) io.load(row, min(32 * i + lane, LENGTH - 1), x[i]), row_max = fmaxf(row_max, x[i][0]);
  row_max = lg_reduce_warp<32>(row_max, [](f32 a, f32 b) { return fmaxf(a, b); });
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) x[i][0] = expf(x[i][0] - row_max), row_sum += exists(i) ? x[i][0] : 0;
  const f32 scale = 1 / warp_sum(row_sum);

  // 0 is the key of what has been taken.
  u32 keys[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; ++i) {
    const f32 p = Dtype::widen(Dtype::narrow(x[i][0] * scale));
    keys[i] = exists(i) ? __float_as_uint(p == p ? p : LG_NAN) + 1 : 0;
  }
  f32 value = 0;
  int position = 0;
#pragma unroll 1
  for (int n = 0; n < Io::COUNT; ++n) {
    u32 best = 0, at = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (keys[i] > best) best = keys[i], at = 32 * i + lane;
    const u32 greatest = warp_max(best), earliest = ~warp_max(best == greatest ? ~at : 0);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) keys[i] = 32 * i + lane == earliest ? 0 : keys[i];
    if (lane == n) value = __uint_as_float(greatest - 1), position = earliest;
  }
  const f32 total = warp_sum(value);
  if (lane < Io::COUNT) io.store_value(row, lane, value), io.store_position(row, lane, position);
  if (lane == 0) io.store_total(row, total);
}

}  // namespace lg::softmax_top_k
