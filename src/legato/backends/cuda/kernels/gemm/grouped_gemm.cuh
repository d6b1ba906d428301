// The grouped GEMM: a block multiplies one tile of grouped_offsets.cuh by N columns of its expert's matrix.
//
// It gathers its rows from where they lie, and scatters its results, so neither is ever stored in sorted order. With HALVES,
// the halves of a tile are the same columns of each half of W. If TRANSPOSED, the rows of W go along K, as in a dgrad.
#pragma once
#include "gemm/grouped_mainloop.cuh"

namespace lg::grouped_gemm {
using namespace grouped;

// Blocks go down so many tiles and then across, so that those in flight share both operands in L2.
constexpr u32 BAND = 8;

template <class Io>
LG_FN void run(const Io io, u32 block, char* smem) {
  typedef typename Io::Mma Mma;
  typedef typename Io::W W;
  // COLUMNS are those of the result, or of a half of it.
  constexpr int M = Io::M, N = Io::N, STEP = Mma::ATOM, K = Io::X::COLUMNS, COLUMNS = Io::COLUMNS;
  constexpr u32 BLOCK_N = N >> Io::HALVES, ACROSS = (COLUMNS + BLOCK_N - 1) / BLOCK_N;
  const u32 top = block / (BAND * ACROSS) * BAND, within = block - top * ACROSS, height = min((u32)io.tiles() - top, BAND);
  const idx left = within / height * BLOCK_N;

  lg_grid_dep_wait();
  i32 tile[4];
  io.load_tile(top + within % height, 0, tile);
  const int expert = tile[0], first = tile[1], rows = tile[2];
  if (!rows) return;
  i32 *const sources = (i32*)(smem + Io::SHARED_BYTES) - 2 * M, *const targets = sources + M;
  if (threadIdx.x < M) {
    i64 row[1];
    io.load_order(first + min((int)threadIdx.x, rows - 1), row);
    targets[threadIdx.x] = row[0], sources[threadIdx.x] = threadIdx.x < rows ? (i32)((u32)row[0] / (u32)io.repeats()) : -1;
  }
  __syncthreads();

  f32 acc[N / 2] = {};
  const idx steps = expert < Io::EXPERTS ? (K + STEP - 1) / STEP : 0;
  const int mine = 64 * lg_warpgroup();
  const auto a = [&](int stage) { return Tile<Mma, M>{smem, stage}.from_row(mine); };
  const auto x = loader<typename Io::X, M, STEP>(io, 0, [=](idx step, int row) { return Place{false, 0, sources[row], step * STEP}; });
  if constexpr (Io::TRANSPOSED) {
    const auto locate = [=](idx step, int row) { return Place{false, expert, step * STEP + row < K ? step * STEP + row : -1, left}; };
    const auto multiply = [&](int stage) { lg_mma_AB(acc, a(stage), Tile<Mma, STEP>{smem, stage + M * 128}); };
    mainloop<Io>(smem, steps, acc, multiply, x, loader<W, STEP, N>(io, M * 128, locate));
  } else {
    const auto half = [&](bool second) {
      const idx start = left + (second && !Io::HALVES ? N / 2 : 0);
      return loader<W, N / 2, STEP>(io, (M + second * N / 2) * 128, [=](idx step, int row) {
        return Place{second && Io::HALVES, expert, lg_min(start + row, COLUMNS - 1), step * STEP};
      });
    };
    const auto multiply = [&](int stage) { lg_mma_ABt<STEP>(acc, a(stage), Tile<Mma, N>{smem, stage + M * 128}, true); };
    mainloop<Io>(smem, steps, acc, multiply, x, half(false), half(true));
  }

  epilogue<Io>(smem, acc, rows, [&](int row, int at, const Values<Io>& values) {
    const idx column = left + at % BLOCK_N;
    if (column < COLUMNS) store_vector(io, targets[row], column + at / BLOCK_N * COLUMNS, values);
  });
}

}  // namespace lg::grouped_gemm
