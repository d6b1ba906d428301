// Implicit-GEMM convolution in NHWC: fprop, and wgrad, the gradient of its filters.
//
// The im2col matrix has a row for each position of the result, and a column for each tap and
// channel of a group. It is never stored: each vector of a tile is copied from where it lies in the
// image, or is zeros if that is padding. Every problem is given three spatial axes.
//
// Requires: whole vectors of channels in each group and, for wgrad, of output channels.
#pragma once
#include "common/epilogue.cuh"
#include "common/tiles.cuh"

namespace lg::conv_fprop {

// Coordinates in the image, or a displacement of them, and the offset in memory to match.
struct Spot {
  idx at[3], offset;
};

// A row of the im2col matrix: the position in the result, and where the first tap falls.
template <class Io>
LG_FN Spot lg_patch(const Io& io, idx row, idx& image, idx (&position)[3]) {
  uidx rest = row;
  position[2] = rest % (uidx)io.count2(), rest /= (uidx)io.count2();
  position[1] = rest % (uidx)io.count1(), rest /= (uidx)io.count1();
  position[0] = rest % (uidx)io.count0(), image = rest / (uidx)io.count0();
  const idx a = position[0] * Io::STRIDE0 - Io::BEFORE0, b = position[1] * Io::STRIDE1 - Io::BEFORE1;
  const idx c = position[2] * Io::STRIDE2 - Io::BEFORE2;
  return {{a, b, c}, io.x(image, a, b, c, 0)};
}

template <class Io>
struct Im2colColumn {
  int tap[3], channel;
  bool live;
  Spot move;

  LG_FN Im2colColumn() = default;
  LG_FN Im2colColumn(const Io& io, idx group, u32 column) {
    const u32 taps = column / Io::CHANNELS;
    channel = column % Io::CHANNELS, live = taps < Io::TAPS0 * Io::TAPS1 * Io::TAPS2;
    tap[0] = Io::TAPS0 > 1 ? taps / (Io::TAPS1 * Io::TAPS2) : 0, tap[1] = taps / Io::TAPS2 % Io::TAPS1, tap[2] = taps % Io::TAPS2;
    const idx a = tap[0] * Io::DILATION0, b = tap[1] * Io::DILATION1, c = tap[2] * Io::DILATION2;
    move = {{a, b, c}, io.x(0, a, b, c, group * Io::CHANNELS + channel) - io.x(0, 0, 0, 0, 0)};
  }

  LG_FN void copy(const Io& io, u32 to, const Spot& patch, bool wanted) const {
    wanted &= live;
    if (Io::PADDED0) wanted &= (uidx)(patch.at[0] + move.at[0]) < (uidx)io.size0();
    if (Io::PADDED1) wanted &= (uidx)(patch.at[1] + move.at[1]) < (uidx)io.size1();
    if (Io::PADDED2) wanted &= (uidx)(patch.at[2] + move.at[2]) < (uidx)io.size2();
    lg_cp_async(to, io.x() + (patch.offset + move.offset), wanted);
  }
};

// Multiplies the tiles of each step, in a ring of STAGES, while later ones are fetched. The first
// STAGES must be under way, a cp.async group each. With LAG, an MMA runs on into the next step.
template <class Mma, int STAGES, int LAG, int COUNT, class Fetch, class Multiply>
LG_FN void lg_pipeline(idx steps, f32 (&acc)[COUNT], Fetch fetch, Multiply multiply) {
  lg_fence_regs(acc);
  for (idx step = 0; step < steps; ++step) {
    if (step == 0) lg_cp_async_wait<Mma, STAGES - 1>();
    else lg_cp_async_wait<Mma, STAGES - 2 - LAG>();
    lg_wgmma_fence<Mma>();
    multiply((int)((uidx)step % STAGES));
    lg_wgmma_commit<Mma>();
    const idx next = step + STAGES - 1 - LAG;
    if (step > LAG) {
      if (next < steps) fetch(next, (int)((uidx)next % STAGES));
      lg_cp_async_commit();
    }
    lg_wgmma_wait<Mma, LAG>();
  }
  lg_wgmma_wait<Mma>();
  lg_fence_regs(acc);
}

// A block takes 64 rows for each of its WARPGROUPS, and N output channels. Split-K: the K_SPLITS blocks
// of a cluster divide the columns. Invariant filters are fetched before the previous kernel has finished.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int VEC = Mma::VEC, ATOM = Mma::ATOM;
  constexpr int ROWS = 64 * Io::WARPGROUPS, THREADS = 2 * ROWS, N = Io::N, STAGES = Io::STAGES, K_SPLITS = Io::K_SPLITS;
  constexpr int ABREAST = (Io::OUT_CHANNELS + N - 1) / N;
  constexpr int ALL_STEPS = (Io::TAPS0 * Io::TAPS1 * Io::TAPS2 * Io::CHANNELS + ATOM - 1) / ATOM;
  typedef CopyLayout<ROWS, THREADS> Rows;
  typedef CopyLayout<N, THREADS> Filters;

  const uidx mn = tile / K_SPLITS, split = tile % K_SPLITS;
  const idx group = mn / ABREAST % Io::GROUPS, top = mn / ABREAST / Io::GROUPS * ROWS;
  const idx left = group * Io::OUT_CHANNELS + mn % ABREAST * N, right = (group + 1) * Io::OUT_CHANNELS;
  const int first = split * ALL_STEPS / K_SPLITS, steps = (split + 1) * ALL_STEPS / K_SPLITS - first;

  const auto patches = [=](int stage) { return Tile<Mma, ROWS>{smem, stage * (ROWS + N) * 128}; };
  const auto filters = [=](int stage) { return Tile<Mma, N>{smem, (stage * (ROWS + N) + ROWS) * 128}; };
  const auto column_at = [&](int step) { return Im2colColumn<Io>(io, group, (first + step) * ATOM + Rows::vec() * VEC); };
  // Rows and output channels beyond the last repeat it, and are not stored.
  Spot mine[Rows::COUNT];
#pragma unroll
  for (int i = 0; i < Rows::COUNT; ++i) {
    idx image, position[3];
    mine[i] = lg_patch(io, lg_min(top + Rows::row(i), io.rows() - 1), image, position);
  }
  const auto fetch_patches = [&](const Im2colColumn<Io>& column, int stage) {
#pragma unroll
    for (int i = 0; i < Rows::COUNT; ++i) column.copy(io, Rows::place(patches(stage), i), mine[i], true);
  };
  const auto fetch_filters = [&](const Im2colColumn<Io>& column, int stage) {
#pragma unroll
    for (int i = 0; i < Filters::COUNT; ++i) {
      const idx out_channel = Io::OUT_CHANNELS % N ? lg_min(left + Filters::row(i), right - 1) : left + Filters::row(i);
      const auto* from = io.w() + io.w(out_channel, column.tap[0], column.tap[1], column.tap[2], column.channel);
      if (Filters::has(i)) lg_cp_async(Filters::place(filters(stage), i), from, column.live);
    }
  };

  if (!Io::INVARIANT) lg_grid_dep_wait();
#pragma unroll
  for (int step = 0; step < STAGES; ++step)
    if (Io::INVARIANT && step < steps) fetch_filters(column_at(step), step);
  if (Io::INVARIANT) lg_grid_dep_wait();
#pragma unroll
  for (int step = 0; step < STAGES; ++step) {
    if (!Io::INVARIANT && step < steps) fetch_filters(column_at(step), step);
    if (step < steps) fetch_patches(column_at(step), step);
    lg_cp_async_commit();
  }
  typedef Epilogue<Mma, typename Io::Out0, ROWS, N, THREADS, K_SPLITS> Store;
  Store epilogue{smem, 0, top, io.rows(), left, right, (u32)split};
  // Small tiles are bound by latency, and have registers to spare.
  if (N <= 64) epilogue.fetch(io);

  f32 acc[N / 2] = {};
  const int row = 64 * lg_warpgroup();
  lg_pipeline<Mma, STAGES, Io::LAG>(
      steps, acc,
      [&](idx step, int stage) {
        const Im2colColumn<Io> column = column_at(step);
        fetch_patches(column, stage), fetch_filters(column, stage);
      },
      [&](int stage) { lg_mma_ABt<ATOM>(acc, patches(stage).from_row(row), filters(stage), true); });
  if (N > 64) epilogue.fetch(io);
  epilogue.write(io, acc);
}

}  // namespace lg::conv_fprop

namespace lg::conv_wgrad {
using conv_fprop::Im2colColumn, conv_fprop::Spot, conv_fprop::lg_patch, conv_fprop::lg_pipeline;

// A block takes 64 output channels for each of its WARPGROUPS and N columns, and sums over the rows of
// one K split, BLOCK_K at a time.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int VEC = Mma::VEC, ATOM = Mma::ATOM;
  constexpr int ROWS = 64 * Io::WARPGROUPS, THREADS = 2 * ROWS, N = Io::N, STAGES = Io::STAGES, BLOCK_K = ATOM;
  constexpr int COLUMNS = Io::TAPS0 * Io::TAPS1 * Io::TAPS2 * Io::CHANNELS;
  constexpr int ABREAST = (COLUMNS + N - 1) / N, DOWN = (Io::OUT_CHANNELS + ROWS - 1) / ROWS;
  typedef CopyLayout<BLOCK_K, THREADS> My;

  const uidx rest = tile / ABREAST;
  const idx left = tile % ABREAST * N, group = rest / DOWN % Io::GROUPS, split = rest / DOWN / Io::GROUPS;
  const idx top = group * Io::OUT_CHANNELS + rest % DOWN * ROWS, bottom = (group + 1) * Io::OUT_CHANNELS;
  const idx first = split * io.chunk(), end = lg_min(first + io.chunk(), io.rows());
  const idx steps = lg_max(end - first + BLOCK_K - 1, 0) / BLOCK_K;

  const auto cotangents = [=](int stage) { return Tile<Mma, BLOCK_K>{smem, stage * (ROWS + N) * 128}; };
  const auto patches = [&](int stage) { return cotangents(stage).from_column(ROWS); };
  Im2colColumn<Io> columns[N / ATOM];
#pragma unroll
  for (int atom = 0; atom < N / ATOM; ++atom) columns[atom] = Im2colColumn<Io>(io, group, left + atom * ATOM + My::vec() * VEC);
  const auto fetch = [&](idx step, int stage) {
#pragma unroll
    for (int i = 0; i < My::COUNT; ++i) {
      const idx row = first + step * BLOCK_K + My::row(i);
      idx image, at[3];
      const Spot patch = lg_patch(io, row, image, at);
#pragma unroll
      for (int atom = 0; atom < ROWS / ATOM; ++atom) {
        const idx out_channel = top + atom * ATOM + My::vec() * VEC;
        const auto* from = io.w() + io.w(image, at[0], at[1], at[2], out_channel);
        lg_cp_async(My::place(cotangents(stage), i, atom), from, row < end && out_channel < bottom);
      }
#pragma unroll
      for (int atom = 0; atom < N / ATOM; ++atom) columns[atom].copy(io, My::place(patches(stage), i, atom), patch, row < end);
    }
  };
  lg_grid_dep_wait();
#pragma unroll 1
  for (int step = 0; step < STAGES; ++step) {
    if (step < steps) fetch(step, step);
    lg_cp_async_commit();
  }

  f32 acc[N / 2] = {};
  const int row = 64 * lg_warpgroup();
  lg_pipeline<Mma, STAGES, Io::LAG>(steps, acc, fetch, [&](int stage) {
    lg_mma_AtB<BLOCK_K>(acc, cotangents(stage).from_column(row), patches(stage));
  });
  Epilogue<Mma, typename Io::Out0, ROWS, N, THREADS> epilogue{smem, split, top, bottom, left, COLUMNS};
  epilogue.fetch(io);
  epilogue.write(io, acc);
}

}  // namespace lg::conv_wgrad
