// Small-M GEMM by mma.sync, for up to 16 rows of fp16/bf16, with split-K among the warps.
//
// Four neighbouring threads take one column of each tile of eight, and a vector each in a step. The
// warps take turns along K, and their accumulators are added in shared memory. A sum does not depend
// on which channel stands where, so vectors go into the instruction as they lie. A thread has STEPS
// steps of weights in flight, and fetches the first before the previous kernel has finished if they
// are invariant.
//
// Requires: sm_80, and a WIDTH of 8.
#pragma once
#include "common/mma.cuh"
#include "gemm/gemv_input.cuh"

namespace lg::gemv {

template <class Out, class Io>
LG_FN void columns_mma(const Io& io, idx first, char* smem) {
  typedef typename Io::Dtype Dtype;
  constexpr int STEPS = Io::STEPS, VECS = Io::VECS;
  constexpr int BLOCK_N = Out::BLOCK_N, TILES = BLOCK_N / 8, WARPS = Io::THREADS / 32;
  constexpr int MINE = (Io::M * BLOCK_N + Io::THREADS - 1) / Io::THREADS, STRIDE = 4 * WARPS;
  typedef Pack<typename Io::Element, 8> Vec;
  const int line = threadIdx.x % 32 / 4, warp = threadIdx.x / 32, near = 4 * warp + threadIdx.x % 4;
  Out outs[MINE] = {};
  const idx n = first + threadIdx.x % BLOCK_N, columns = io.columns(outs[0]);
  const auto row_of = [](int i) { return (i * Io::THREADS + (int)threadIdx.x) / BLOCK_N; };
  const auto stores = [&](int i) { return n < columns && row_of(i) < io.rows(); };

  Vec w[STEPS][TILES];
  const auto vec_at = [](int vec) { return (int)min((u32)vec, VECS - 1u); };
  const auto fetch = [&](int step, int vec) {
#pragma unroll
    for (int t = 0; t < TILES; ++t) io.load_w(outs[0], lg_min(first + 8 * t + line, columns - 1), vec_at(vec), w[step][t].at);
  };
  if (!Io::INVARIANT) lg_grid_dep_wait();
#pragma unroll
  for (int s = 0; s < STEPS; ++s) fetch(s, s * STRIDE + near);
#pragma unroll
  for (int i = 0; i < MINE; ++i)
    if (stores(i)) io.fetch_early(outs[i], row_of(i), n);
  const Rows<Io> rows(io, smem);
#pragma unroll
  for (int i = 0; i < MINE; ++i)
    if (stores(i)) io.fetch(outs[i], row_of(i), n);
  rows.prepare();

  const auto registers = [](const Vec& vec, bool live) {
    uint4 all;
    memcpy(&all, &vec, sizeof all);
    return live ? all : uint4{};
  };
  f32 acc[TILES][4] = {};
#pragma unroll 1
  for (int start = 0; start < VECS; start += STEPS * STRIDE) {
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      const int vec = start + s * STRIDE + near;
      const bool live = VECS % (STEPS * STRIDE) == 0 || (VECS <= STEPS * STRIDE && (s + 1) * STRIDE <= VECS) || vec < VECS;
      const uint4 upper = registers(rows.load(line, vec_at(vec)), live);
      const uint4 lower = Io::M > 8 ? registers(rows.load(line + 8, vec_at(vec)), live) : uint4{};
      const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
#pragma unroll
      for (int t = 0; t < TILES; ++t) {
        const uint4 b = registers(w[s][t], live);
        lg_mma<Dtype>(acc[t], a, b.x, b.y), lg_mma<Dtype>(acc[t], a + 4, b.z, b.w);
      }
      if (start + STEPS * STRIDE < VECS) fetch(s, vec + STEPS * STRIDE);
    }
  }

  static_assert(WARPS * 16 * BLOCK_N * sizeof(f32) <= Io::SCRATCH_BYTES);
  f32* const parts = (f32*)smem;
#pragma unroll
  for (int t = 0; t < TILES; ++t)
#pragma unroll
    for (int i = 0; i < (Io::M > 8 ? 4 : 2); ++i)
      parts[(warp * 16 + line + i / 2 * 8) * BLOCK_N + 8 * t + threadIdx.x % 4 * 2 + i % 2] = acc[t][i];
  lg_sync_block();
#pragma unroll
  for (int i = 0; i < MINE; ++i)
    if (stores(i)) {
      f32 sum[1] = {};
#pragma unroll
      for (int part = 0; part < WARPS; ++part) sum[0] += parts[part * 16 * BLOCK_N + i * Io::THREADS + threadIdx.x];
      io.store(outs[i], row_of(i), n, sum);
    }
}

}  // namespace lg::gemv
