// The second kernel of split-KV attention: it merges a row's results over PARTS parts of the keys.
//
// LANES neighbouring threads take a vector of a row, and divide the parts. All their loads are in flight at once.
#pragma once
#include "attention/mask.cuh"

namespace lg::merge_attention {

template <class Io>
LG_FN void run(const Io io, u32 tile, char*) {
  constexpr int LANES = Io::LANES, EACH = (Io::PARTS + LANES - 1) / LANES, WIDTH = Io::Out0::WIDTH, VECS = Io::VALUE_DIM / WIDTH;
  const idx item = (idx)tile * (Io::THREADS / LANES) + threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const idx row = lg_min(item / VECS, io.rows() - 1), vec = item % VECS;
  const auto add = [](f32 a, f32 b) { return a + b; };
  lg_grid_dep_wait();

  f32 results[EACH][WIDTH], row_max[EACH][1], log_sum[EACH][1], top = -LG_INFINITY;
#pragma unroll
  for (int n = 0; n < EACH; ++n) {
    const idx part = lg_min(n * LANES + lane, Io::PARTS - 1);
    io.load_result(part, row, vec, results[n]);
    io.load_row_max(part, row, row_max[n]);
    io.load_log_sum(part, row, log_sum[n]);
  }
#pragma unroll
  for (int n = 0; n < EACH; ++n) top = fmaxf(top, row_max[n][0]);
  top = lg_reduce_warp<LANES>(top, [](f32 a, f32 b) { return fmaxf(a, b); });

  f32 total = 0, out[WIDTH] = {};
#pragma unroll
  for (int n = 0; n < EACH; ++n) {
    if (n * LANES + lane >= Io::PARTS) break;
    const f32 share = attention::exp_below(row_max[n][0], top) * expf(log_sum[n][0]);
    total += share;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) out[i] = fmaf(share, results[n][i], out[i]);
  }
  total = lg_reduce_warp<LANES>(total, add);
#pragma unroll
  for (f32& sum : out) sum = lg_reduce_warp<LANES>(sum, add) / (total == 0 ? 1 : total);
  if (lane == 0 && item / VECS < io.rows()) lg_put<typename Io::Out0>(io, out, row, vec);
}

}  // namespace lg::merge_attention
