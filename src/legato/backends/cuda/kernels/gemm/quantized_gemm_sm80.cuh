// GEMM by quantised weights with mma.sync: a block takes one tile through a cp.async ring of STAGES.
//
// A warp has TILES times 16 columns of all the rows. With a narrow tile, WARPS_K warps take turns at the quarters of a
// stage, and their sums are added in shared memory, in a fixed order.
//
// Requires: sm_80.
#pragma once
#include "common/mma.cuh"
#include "gemm/quantized_tile.cuh"

namespace lg::quantized_gemm_sm80 {
using namespace gemm;

template <class Io>
LG_FN void multiply(const Io& io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  typedef quantized::WeightRows<Io> Weights;
  constexpr int M = Io::M, N = Io::N, STAGES = Io::STAGES, TILES = N > 32 ? 2 : 1, WARPS_N = N / 16 / TILES, WARPS_K = 8 / WARPS_N;
  constexpr int STAGE_K = Weights::STAGE_K, QUARTER_K = Weights::QUARTER_K, ALL_STAGES = (Io::K - 1) / STAGE_K + 1;
  constexpr int STAGE_BYTES = N * 128 + M * STAGE_K * 2, ROW_VECS = Io::K / Io::Format::PER_VEC;
  static_assert(WARPS_K <= 4 && STAGES * STAGE_BYTES <= Io::SHARED_BYTES && Staging<Io>::BYTES <= Io::SHARED_BYTES);
  const Place at = TileOrder<Io, M>{io}.place(tile);
  const int left = threadIdx.x / 32 % WARPS_N * 16 * TILES, turn = threadIdx.x / 32 / WARPS_N;
  const auto packed = [&](u32 stage) { return Tile<Mma, N>{smem, (int)(stage % STAGES * STAGE_BYTES)}; };
  const auto rows = [&](u32 stage) { return Tile<Mma, M>{smem, packed(stage).start + N * 128}; };

  typedef CopyLayout<N, 256> MyWeights;
  typedef CopyLayout<M, 256> MyRows;
  const uint4* sources[MyWeights::COUNT];
#pragma unroll
  for (int i = 0; i < MyWeights::COUNT; ++i)
    sources[i] = (const uint4*)io.qweight(lg_min(weight_column(io, at, MyWeights::row(i)), (io.columns() << Io::PAIRED) - 1));
  const auto fetch = [&](u32 stage) {
    if (stage < ALL_STAGES) {
      const u32 vec = 8 * stage + MyWeights::vec();
#pragma unroll
      for (int i = 0; i < MyWeights::COUNT; ++i) lg_cp_async(MyWeights::place(packed(stage), i), sources[i] + min(vec, ROW_VECS - 1u), true);
#pragma unroll
      for (int i = 0; i < MyRows::COUNT; ++i)
#pragma unroll
        for (int atom = 0; atom < STAGE_K / 64; ++atom) {
          const idx row = at.top + MyRows::row(i), k = stage * STAGE_K + atom * 64 + MyRows::vec() * 8;
          const bool live = row < io.rows() && k < Io::K;
          if (MyRows::has(i)) lg_cp_async(MyRows::place(rows(stage), i, atom), io.x() + (live ? io.x(row, k) : 0), live);
        }
    }
    lg_cp_async_commit();
  };

  lg_grid_dep_wait();
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage);
  Weights weights[TILES];
#pragma unroll
  for (int t = 0; t < TILES; ++t) weights[t].fetch_scales(io, weight_column(io, at, left + 16 * t), 0);
  f32 acc[TILES][M / 2] = {};
#pragma unroll 1
  for (u32 stage = 0; stage < ALL_STAGES; ++stage) {
    lg_cp_async_wait<Mma, STAGES - 2>();
    fetch(stage + STAGES - 1);
#pragma unroll
    for (int t = 0; t < TILES; ++t) weights[t].take_scales(), weights[t].fetch_scales(io, weight_column(io, at, left + 16 * t), stage + 1);
#pragma unroll
    for (int n = 0; n < 4 / WARPS_K; ++n) {
      const int quarter = n * WARPS_K + turn;
      u32 fragments[TILES][QUARTER_K / 4];
#pragma unroll
      for (int t = 0; t < TILES; ++t) weights[t].dequantize(fragments[t], packed(stage).from_row(left + 16 * t), quarter);
#pragma unroll
      for (int k = 0; k < QUARTER_K; k += 16)
#pragma unroll
        for (int m = 0; m < M; m += 16) {
          u32 x[4];
          lg_ldmatrix_tile<false, false>(x, rows(stage), m, (quarter * QUARTER_K + k) / 8);
#pragma unroll
          for (int i = 0; i < 2 * TILES; ++i) lg_mma<Mma>(&acc[i / 2][m / 2 + i % 2 * 4], &fragments[i / 2][k / 4], x[i % 2 * 2], x[i % 2 * 2 + 1]);
        }
    }
  }

  const Staging<Io> staging{(typename Staging<Io>::T*)smem};
  lg_cp_async_wait<Mma, 0>();
#pragma unroll 1
  for (int n = 0; n < WARPS_K; ++n) {
#pragma unroll
    for (int t = 0; t < TILES; ++t)
      if (turn == n) quantized::stage_transposed(staging, acc[t], left + 16 * t, n > 0);
    __syncthreads();
  }
  staging.template store<M>(io, at, 0, threadIdx.x, 256);
}

template <class Io>
struct Kernel {
  static LG_FN void run(const Io& io, u32 tile, char* smem) { multiply(io, tile, smem); }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  quantized::dispatch<Kernel>(io, TileOrder<Io, Io::M>{io}.place(tile).left, tile, smem, typename Io::Formats{});
}

}  // namespace lg::quantized_gemm_sm80
