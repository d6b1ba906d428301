// The columns of gemv.cuh on tensor cores, for up to 16 rows of fp16/bf16.
//
// Four neighbouring threads take one column of each tile of eight, and SPAN runs each in a step. The
// warps take turns along the depth, and their sums are added in shared memory. A sum does not depend
// on which channel stands where, so runs go into the instruction as they lie. A thread has STEPS
// steps of weights in flight, and fetches the first before the previous kernel has finished if they
// are stable. For weights that are packed, a span shares its scales.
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
  constexpr int SHARE = Out::SHARE, TILES = SHARE / 8, WARPS = Io::THREADS / 32;
  constexpr int MINE = (Io::M * SHARE + Io::THREADS - 1) / Io::THREADS, STRIDE = 4 * WARPS;
  typedef Pack<typename Io::Element, 8> Run;
  const int line = threadIdx.x % 32 / 4, warp = threadIdx.x / 32, near = 4 * warp + threadIdx.x % 4;
  Out outs[MINE];
  const idx n = first + threadIdx.x % SHARE, columns = io.columns(outs[0]);
  const auto row_of = [](int i) { return (i * Io::THREADS + (int)threadIdx.x) / SHARE; };
  const auto stores = [&](int i) { return n < columns && row_of(i) < io.rows(); };

  Run w[STEPS][TILES][SPAN];
  const auto run_at = [](int span, int i) { return (int)min((u32)span, SPANS - 1u) * SPAN + i; };
  const auto fetch = [&](int step, int span) {
#pragma unroll
    for (int t = 0; t < TILES; ++t)
#pragma unroll
      for (int i = 0; i < SPAN; ++i) io.load_w(outs[0], lg_min(first + 8 * t + line, columns - 1), run_at(span, i), w[step][t][i].at);
  };
  if (!Io::STABLE) lg_grid_dep_wait();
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

  const auto words = [](const Run& run, bool live) {
    uint4 all;
    memcpy(&all, &run, sizeof all);
    return live ? all : uint4{};
  };
  f32 sums[TILES][4] = {};
#pragma unroll 1
  for (int start = 0; start < SPANS; start += STEPS * STRIDE) {
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      const int span = start + s * STRIDE + near;
      const bool live = SPANS % (STEPS * STRIDE) == 0 || (SPANS <= STEPS * STRIDE && (s + 1) * STRIDE <= SPANS) || span < SPANS;
#pragma unroll
      for (int i = 0; i < SPAN; ++i) {
        const uint4 upper = words(rows.load(line, run_at(span, i)), live);
        const uint4 lower = Io::M > 8 ? words(rows.load(line + 8, run_at(span, i)), live) : uint4{};
        const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
#pragma unroll
        for (int t = 0; t < TILES; ++t) {
          const uint4 b = words(w[s][t][i], live);
          lg_mma<Dtype>(sums[t], a, b.x, b.y), lg_mma<Dtype>(sums[t], a + 4, b.z, b.w);
        }
      }
      if (start + STEPS * STRIDE < SPANS) fetch(s, span + STEPS * STRIDE);
    }
  }

  static_assert(WARPS * 16 * SHARE * sizeof(f32) <= Io::SCRATCH_BYTES);
  f32* const parts = (f32*)smem;
#pragma unroll
  for (int t = 0; t < TILES; ++t)
#pragma unroll
    for (int i = 0; i < (Io::M > 8 ? 4 : 2); ++i)
      parts[(warp * 16 + line + i / 2 * 8) * SHARE + 8 * t + threadIdx.x % 4 * 2 + i % 2] = sums[t][i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < MINE; ++i)
    if (stores(i)) {
      f32 sum[1] = {};
#pragma unroll
      for (int part = 0; part < WARPS; ++part) sum[0] += parts[part * 16 * SHARE + i * Io::THREADS + threadIdx.x];
      io.store(outs[i], row_of(i), n, sum);
    }
}

}  // namespace lg::gemv
