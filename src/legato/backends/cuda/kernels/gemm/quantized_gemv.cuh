// GEMV of up to 16 rows by quantised weights, by mma.sync, with split-K among the warps. It is dispatched as gemv.cuh's is.
//
// The weights are the A operand, so an instruction takes 16 columns, and 8 rows of x. Four neighbouring threads take two
// columns of each tile, and a vector of each in a step. A sum does not depend on which channel stands where, so a thread
// multiplies its own vector by the same channels of x. It has STEPS steps in flight, still packed, and fetches the first
// before the previous kernel has finished if they are invariant.
//
// Requires: sm_80.
#pragma once
#include "common/mma.cuh"
#include "gemm/gemv_input.cuh"
#include "gemm/quantized_fragments.cuh"

namespace lg::gemv {

template <class Out, class Io>
LG_FN void columns_quantized(const Io& io, idx first, char* smem) {
  typedef decltype(io.format(Out{})) Format;
  constexpr int PER_VEC = Format::PER_VEC, GROUPS = Format::GROUPS_PER_VEC, VECS = Io::VECS * 8 / PER_VEC;
  constexpr int BLOCK_N = Out::BLOCK_N, TILES = BLOCK_N / 16, OCTETS = (Io::M + 7) / 8, WARPS = Io::THREADS / 32;
  constexpr int STRIDE = 4 * WARPS, STEPS = Out::STEPS, MINE = (Io::M * BLOCK_N + Io::THREADS - 1) / Io::THREADS;
  const int line = threadIdx.x % 32 / 4, warp = threadIdx.x / 32, near = 4 * warp + threadIdx.x % 4;
  Out outs[MINE] = {};
  const idx n = first + threadIdx.x % BLOCK_N, columns = io.columns(outs[0]);
  const auto row_of = [](int i) { return (i * Io::THREADS + (int)threadIdx.x) / BLOCK_N; };
  const auto stores = [&](int i) { return n < columns && row_of(i) < io.rows(); };

  uint4 packed[STEPS][2 * TILES];
  typename Format::Stored scales[STEPS][2 * TILES][GROUPS];
  const auto fetch = [&](int step, u32 vec) {
    vec = min(vec, VECS - 1u);
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      const idx column = lg_min(first + 8 * i + line, columns - 1);
      packed[step][i] = ((const uint4*)io.qweight(outs[0], column))[vec];
#pragma unroll
      for (int g = 0; g < GROUPS; ++g)
        scales[step][i][g] = *(const typename Format::Stored*)io.scales(outs[0], column, (vec * PER_VEC + 16 * g) / Format::GROUP);
    }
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

  f32 acc[TILES][OCTETS][4] = {};
#pragma unroll 1
  for (int start = 0; start < VECS; start += STEPS * STRIDE) {
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      const int vec = start + s * STRIDE + near;
      if (VECS % (STEPS * STRIDE) && vec - threadIdx.x % 4 >= VECS) break;
      uint4 x[OCTETS][PER_VEC / 8];
#pragma unroll
      for (int i = 0; i < OCTETS * PER_VEC / 8; ++i) {
        const auto vector = rows.load(i / (PER_VEC / 8) * 8 + line, vec * (PER_VEC / 8) + i % (PER_VEC / 8));
        uint4& to = x[i / (PER_VEC / 8)][i % (PER_VEC / 8)];
        memcpy(&to, &vector, sizeof to);
        if (VECS % 4 && vec >= VECS) to = {};
      }
#pragma unroll
      for (int t = 0; t < TILES; ++t) {
        u32 w[2][PER_VEC / 2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          u32 groups[GROUPS];
#pragma unroll
          for (int g = 0; g < GROUPS; ++g) groups[g] = Format::rounded(scales[s][2 * t + half][g]);
          Format::vector(packed[s][2 * t + half], groups, w[half]);
        }
#pragma unroll
        for (int i = 0; i < PER_VEC / 2; i += 2) {
          const u32 a[4] = {w[0][i], w[1][i], w[0][i + 1], w[1][i + 1]};
#pragma unroll
          for (int o = 0; o < OCTETS; ++o) {
            const uint4& b = x[o][i / 4];
            lg_mma<typename Io::Dtype>(acc[t][o], a, i % 4 ? b.z : b.x, i % 4 ? b.w : b.y);
          }
        }
      }
      if (start + (STEPS + s) * STRIDE < VECS) fetch(s, vec + STEPS * STRIDE);
    }
  }

  static_assert(WARPS * Io::M * BLOCK_N * sizeof(f32) <= Io::SCRATCH_BYTES);
  f32* const parts = (f32*)smem;
#pragma unroll
  for (int t = 0; t < TILES; ++t)
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i)
      if (const int row = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; row < Io::M)
        parts[(warp * Io::M + row) * BLOCK_N + 16 * t + i / 2 % 2 * 8 + line] = acc[t][i / 4][i % 4];
  lg_sync_block();
#pragma unroll
  for (int i = 0; i < MINE; ++i)
    if (stores(i)) {
      f32 sum[1] = {};
#pragma unroll
      for (int part = 0; part < WARPS; ++part) sum[0] += parts[part * Io::M * BLOCK_N + i * Io::THREADS + threadIdx.x];
      io.store(outs[i], row_of(i), n, sum);
    }
}

}  // namespace lg::gemv
