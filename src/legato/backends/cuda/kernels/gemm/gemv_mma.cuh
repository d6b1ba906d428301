// Small-M GEMM by mma.sync, for up to 16 rows of fp16/bf16, with split-K among the warps.
//
// Four neighbouring threads take one column of each tile of eight, and SPAN vectors each in a step. The
// warps take turns along K, and their accumulators are added in shared memory. A sum does not depend
// on which channel stands where, so vectors go into the instruction as they lie. A thread has STEPS
// steps of weights in flight, and fetches the first before the previous kernel has finished if they
// are invariant. For quantized weights, a span shares its scales.
//
// Requires: sm_80, a WIDTH of 8, and SPAN divides VECS.
#pragma once
#include "common/mma.cuh"
#include "gemm/gemv_input.cuh"
#include "gemm/int4_dequant.cuh"

namespace lg::gemv {

template <class Out, class Io>
LG_FN void columns_mma(const Io& io, idx first, char* smem) {
  typedef typename Io::Dtype Dtype;
  constexpr int STEPS = Io::STEPS, SPAN = Io::SPAN, SPANS = Io::VECS / SPAN;
  constexpr int BLOCK_N = Out::BLOCK_N, TILES = BLOCK_N / 8, WARPS = Io::THREADS / 32;
  constexpr int MINE = (Io::M * BLOCK_N + Io::THREADS - 1) / Io::THREADS, STRIDE = 4 * WARPS;
  typedef Pack<typename Io::Element, 8> Vec;
  const int line = threadIdx.x % 32 / 4, warp = threadIdx.x / 32, near = 4 * warp + threadIdx.x % 4;
  Out outs[MINE] = {};
  const idx n = first + threadIdx.x % BLOCK_N, columns = io.columns(outs[0]);
  const auto row_of = [](int i) { return (i * Io::THREADS + (int)threadIdx.x) / BLOCK_N; };
  const auto stores = [&](int i) { return n < columns && row_of(i) < io.rows(); };

  Vec w[STEPS][TILES][SPAN];
  const auto vec_at = [](int span, int i) { return (int)min((u32)span, SPANS - 1u) * SPAN + i; };
  const auto fetch = [&](int step, int span) {
#pragma unroll
    for (int t = 0; t < TILES; ++t)
#pragma unroll
      for (int i = 0; i < SPAN; ++i) io.load_w(outs[0], lg_min(first + 8 * t + line, columns - 1), vec_at(span, i), w[step][t][i].at);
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
  for (int start = 0; start < SPANS; start += STEPS * STRIDE) {
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      const int span = start + s * STRIDE + near;
      const bool live = SPANS % (STEPS * STRIDE) == 0 || (SPANS <= STEPS * STRIDE && (s + 1) * STRIDE <= SPANS) || span < SPANS;
#pragma unroll
      for (int i = 0; i < SPAN; ++i) {
        const uint4 upper = registers(rows.load(line, vec_at(span, i)), live);
        const uint4 lower = Io::M > 8 ? registers(rows.load(line + 8, vec_at(span, i)), live) : uint4{};
        const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
#pragma unroll
        for (int t = 0; t < TILES; ++t) {
          const uint4 b = registers(w[s][t][i], live);
          lg_mma<Dtype>(acc[t], a, b.x, b.y), lg_mma<Dtype>(acc[t], a + 4, b.z, b.w);
        }
      }
      if (start + STEPS * STRIDE < SPANS) fetch(s, span + STEPS * STRIDE);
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
