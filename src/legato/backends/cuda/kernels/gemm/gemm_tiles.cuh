// What the GEMM's mainloops share: the order of the tiles, the copies of their operands, and their bias.
//
// A tile is M by N, and a step takes an atom of K. An operand's step lies in shared memory as a `Tile` of its
// M or N rows, or if it is MN-major of 64 rows. With PAIRED, the halves of a tile are the same columns of
// the two halves of the result, and `io.columns()` counts one half.
#pragma once
#include "common/smem_tile.cuh"

namespace lg::gemm {

constexpr int BLOCK_K = 64;

// A tile stores from `row` and `column` on, and is computed from `top` and `left` on. One that would reach
// beyond the matrix is moved back by whole vectors, since TMA fills in zeros more slowly than it copies.
struct Place {
  idx batch, row, column, top, left;
};

LG_FN idx moved_back(idx start, int length, idx end) { return lg_min(start, lg_max((end + 7) / 8 * 8 - length, 0)); }

// The tiles of ROWS rows go down a band of them and then across, so that those in flight share operands in L2.
template <class Io, int ROWS>
struct TileOrder {
  static constexpr int COLUMNS = Io::N >> Io::PAIRED, BAND = 2048 / ROWS;
  const Io& io;

  LG_FN uidx down() const { return (uidx)(io.rows() + ROWS - 1) / ROWS; }
  LG_FN uidx across() const { return (uidx)(io.columns() + COLUMNS - 1) / COLUMNS; }
  LG_FN uidx count() const { return io.batch() * down() * across(); }
  // The part of a tile that is Io::M rows from `lower` on.
  LG_FN Place place(uidx tile, int lower = 0) const {
    const uidx batch = io.batch() > 1 ? tile / (down() * across()) : 0, rest = tile - batch * down() * across();
    const uidx first = rest / (BAND * across()) * BAND, within = rest - first * across();
    const uidx height = down() - first < BAND ? down() - first : BAND;
    const idx row = (first + within % height) * ROWS + lower, column = within / height * COLUMNS;
    return {(idx)batch, row, column, moved_back(row, Io::M, io.rows()), Io::SEVERAL_WEIGHTS ? column : moved_back(column, COLUMNS, io.columns())};
  }
};

// The column of the weights that is column `n` of a tile.
template <class Io>
LG_FN idx weight_column(const Io& io, const Place& at, int n) {
  return at.left + (Io::PAIRED && n >= Io::N / 2 ? n - Io::N / 2 + io.columns() : n);
}

// `target(offset)` says where a box goes, from its place in the operand's tile.
template <class Io, class Target>
LG_FN void copy_a(const Io& io, const Place& at, idx step, Target target) {
#pragma unroll
  for (int m = 0; m < Io::M; m += Io::BOX_M) io.copy_a(target(m * 128), at.batch, at.top + m, step * Io::Mma::ATOM);
}

// Of the boxes it copies every EVERY, from `first` on.
template <int EVERY = 1, class Io, class Target>
LG_FN void copy_b(const Io& io, const Place& at, idx step, Target target, u32 first = 0) {
#pragma unroll
  for (int n = 0; n < Io::N; n += Io::BOX_N)
    if (n / Io::BOX_N % EVERY == first) io.copy_b(target(n * 128), at.batch, weight_column(io, at, n), step * Io::Mma::ATOM);
}

// A tile's bias, which THREADS threads fetch before the mainloop and pass round after it.
template <class Io, int THREADS>
struct Bias {
  static constexpr int COUNT = (Io::N + THREADS - 1) / THREADS;
  typename Io::BiasDtype::Element held[COUNT][1] = {};

  LG_FN void fetch(const Io& io, const Place& at) {
    if constexpr (Io::HAS_BIAS) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const idx column = weight_column(io, at, i * THREADS + threadIdx.x % THREADS);
        io.load_bias(lg_min(column, (io.columns() << Io::PAIRED) - 1), held[i]);
      }
    }
  }

  LG_FN void share(f32* smem) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (const int n = i * THREADS + threadIdx.x % THREADS; Io::HAS_BIAS && n < Io::N) smem[n] = Io::BiasDtype::widen(held[i][0]);
  }
};

}  // namespace lg::gemm
