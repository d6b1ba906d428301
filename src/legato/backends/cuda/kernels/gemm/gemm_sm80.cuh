// The GEMM by mma.sync: a block takes one tile through a cp.async ring of STAGES, with its eight warps
// two down and four across.
//
// In FP8 each step has accumulators of its own, which are then added with the weights' scales.
//
// Requires: sm_80, and for FP8 sm_89.
#pragma once
#include "common/mma.cuh"
#include "gemm/gemm_epilogue.cuh"

namespace lg::gemm_sm80 {
using namespace gemm;

// Starts to copy ROWS rows of an atom, of which so many `rows` and `columns` exist. The rest become zeros.
template <int ROWS, class T>
LG_FN void copy_box(u32 to, const T* from, idx pitch, idx rows, idx columns) {
  typedef CopyLayout<ROWS, 256> My;
  constexpr int VEC = 16 / sizeof(T);
  const u32 bytes = lg_max(lg_min(columns - My::vec() * VEC, VEC), 0) * sizeof(T);
#pragma unroll
  for (int i = 0; i < My::COUNT; ++i) {
    const int row = My::row(i);
    const bool live = row < rows && bytes;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(to + row * 128 + (My::vec() ^ row % 8) * 16), "l"(from + row * pitch + My::vec() * VEC), "r"(live ? bytes : 0)
                 : "memory");
  }
}

// 16 of M or N from `mn` on, and 16 of K from `k` on, as mma.sync takes its A, or two of its B.
template <bool IS_A, bool MN_MAJOR, class Mma>
LG_FN void load_fragment(u32 (&out)[4], Tile<Mma, BLOCK_K> tile, int mn, int k) {
  lg_ldmatrix_tile<MN_MAJOR, IS_A != MN_MAJOR>(out, tile, MN_MAJOR ? k : mn, (MN_MAJOR ? mn : k) / 8);
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr bool FP8 = sizeof(typename Mma::Element) == 1;
  constexpr int M = Io::M, N = Io::N, STAGES = Io::STAGES, DOWN = M / 32, ACROSS = N / 64;
  const Place at = TileOrder<Io, M>{io}.place(tile);
  const int top = threadIdx.x / 128 * (M / 2), left = threadIdx.x / 32 % 4 * (N / 4);
  const auto start = [](idx step) { return (int)((uidx)step % STAGES) * (M + N) * 128; };
  const auto fetch = [&](idx step) {
    if (step < io.steps()) {
      const u32 to = lg_shared_address(smem, start(step));
      copy_a(io, at, step, [=](int offset) { return to + offset; });
      copy_b(io, at, step, [=](int offset) { return to + M * 128 + offset; });
    }
    lg_cp_async_commit();
  };

  lg_grid_dep_wait();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  Bias<Io, 256> bias;
  bias.fetch(io, at);
  f32 acc[DOWN][8 * ACROSS] = {};
#pragma unroll 1
  for (idx step = 0; step < io.steps(); ++step) {
    lg_cp_async_wait<Mma, STAGES - 2>();
    fetch(step + STAGES - 1);
    const Tile<Mma, BLOCK_K> a{smem, start(step)}, b = a.from_row(M);
    f32 part[DOWN][8 * ACROSS] = {}, scales[4 * ACROSS];
    if constexpr (FP8) {
#pragma unroll
      for (int n = 0; n < 4 * ACROSS; ++n) {
        const idx column = weight_column(io, at, left + n / 2 * 8 + lg_my_column() + n % 2);
        scales[n] = io.scales()[io.scales(step / Io::GROUP_STEPS, lg_min(column, (io.columns() << Io::PAIRED) - 1))];
      }
    }
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 16) {
      u32 weights[ACROSS][4], rows[4];
#pragma unroll
      for (int n = 0; n < ACROSS; ++n) load_fragment<false, Io::B_MN_MAJOR>(weights[n], b, left + 16 * n, k);
#pragma unroll
      for (int m = 0; m < DOWN; ++m) {
        load_fragment<true, Io::A_MN_MAJOR>(rows, a, top + 16 * m, k);
#pragma unroll
        for (int n = 0; n < 2 * ACROSS; ++n)
          lg_mma<Mma>(&(FP8 ? part : acc)[m][4 * n], rows, weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]);
      }
    }
#pragma unroll
    for (int m = 0; m < FP8 * DOWN; ++m)
#pragma unroll
      for (int i = 0; i < 8 * ACROSS; ++i) acc[m][i] = fmaf(part[m][i], scales[i / 4 * 2 + i % 2], acc[m][i]);
  }
  if constexpr (FP8) {
#pragma unroll
    for (int m = 0; m < 2 * DOWN; ++m) {
      f32 scale[1];
      io.load_row_scale(lg_min(at.top + top + 8 * m + threadIdx.x % 32 / 4, io.rows() - 1), scale);
#pragma unroll
      for (int n = 0; n < 4 * ACROSS; ++n) acc[m / 2][n / 2 * 4 + m % 2 * 2 + n % 2] *= scale[0];
    }
  }

  const Staging<Io> staging{(typename Staging<Io>::T*)smem};
  static_assert(staging.BYTES + 4 * N <= Io::SHARED_BYTES);
  f32* const biases = (f32*)(smem + Io::SHARED_BYTES) - N;
  bias.share(biases);
  lg_cp_async_wait<Mma, 0>();
#pragma unroll
  for (int m = 0; m < DOWN; ++m) staging.put(acc[m], top + 16 * m, left, biases);
  __syncthreads();
  staging.template store<M>(io, at, 0, threadIdx.x, 256);
}

}  // namespace lg::gemm_sm80
