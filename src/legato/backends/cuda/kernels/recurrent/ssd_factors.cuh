// The factors of SSD's chunks: each token's dt, and the cumulative sum of the log of its decay.
//
// A warp takes one head of one chunk, and a lane two tokens. Tokens beyond the sequence get a dt of 0.
#pragma once
#include "recurrent/ssd.cuh"

namespace lg::ssd_factors {
using namespace ssd;

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int ABREAST = (Io::HEADS + Io::WARPS - 1) / Io::WARPS;
  const int head = tile % ABREAST * Io::WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  lg_grid_dep_wait();
  if (head >= Io::HEADS) return;
  const Chunk at = chunk_in_slot(io, tile / ABREAST);
  f32 a[1], dt[2][1] = {}, logs[2];
  io.load_a(head, a);
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    if (2 * lane + e < at.tokens) io.load_dt(at.batch, at.first + 2 * lane + e, head, dt[e]);
    logs[e] = at_least(dt[e][0] * in_base_2(a[0]), MIN_LOG);
  }
  const f32 first = exclusive_sum<false>(logs[0] + logs[1]) + logs[0];
  lg_put<typename Io::Out0>(io, {first, first + logs[1]}, at.slot, head, LOG, lane);
  lg_put<typename Io::Out0>(io, {dt[0][0], dt[1][0]}, at.slot, head, DT, lane);
}

}  // namespace lg::ssd_factors
