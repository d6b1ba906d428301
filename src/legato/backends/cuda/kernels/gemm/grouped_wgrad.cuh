// The grouped GEMM's wgrad: a block makes one tile of one expert's gradient, from all that expert's rows in their order.
#pragma once
#include "gemm/grouped_mainloop.cuh"

namespace lg::grouped_wgrad {
using namespace grouped;

template <class Io>
LG_FN void run(const Io io, u32 block, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int M = Io::M, N = Io::N, STEP = Mma::ATOM, ROWS = Io::Y::COLUMNS, COLUMNS = Io::X::COLUMNS;
  constexpr u32 DOWN = (ROWS + M - 1) / M, ACROSS = (COLUMNS + N - 1) / N;
  const idx expert = block / (DOWN * ACROSS), top = block / ACROSS % DOWN * M, left = block % ACROSS * N;

  lg_grid_dep_wait();
  i32 first[1], end[1];
  io.load_offset(expert, first), io.load_offset(expert + 1, end);
  const auto rows_from = [&](idx column, u32 repeats) {
    return [&, column, repeats](idx step, int row) {
      const idx at = first[0] + step * STEP + row;
      i64 source[1];
      io.load_order(lg_min(at, end[0] - 1), source);
      return Place{false, 0, at < end[0] ? (idx)((u32)source[0] / repeats) : -1, column};
    };
  };

  f32 acc[N / 2] = {};
  const int mine = 64 * lg_warpgroup();
  const auto multiply = [&](int stage) {
    lg_mma_AtB<STEP>(acc, Tile<Mma, STEP>{smem, stage}.from_column(mine), Tile<Mma, STEP>{smem, stage + M * 128});
  };
  const auto y = loader<typename Io::Y, STEP, M>(io, 0, rows_from(top, 1));
  const auto x = loader<typename Io::X, STEP, N>(io, M * 128, rows_from(left, io.repeats()));
  mainloop<Io>(smem, (end[0] - first[0] + STEP - 1) / STEP, acc, multiply, y, x);

  epilogue<Io>(smem, acc, lg_min(M, ROWS - top), [&](int row, int column, const Values<Io>& values) {
    if (left + column < COLUMNS) store_vector(io, expert * ROWS + top + row, left + column, values);
  });
}

}  // namespace lg::grouped_wgrad
