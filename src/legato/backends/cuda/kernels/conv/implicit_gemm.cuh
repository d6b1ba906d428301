// Implicit-GEMM convolution in NHWC, and the gradient of its filters.
//
// The matrix of patches has a row for each position of the result, and a column for each tap and
// channel of a group. It is never stored: each run of a tile is copied from where it lies in the
// image, or is zeros if that is padding. Every problem is given three spatial axes.
//
// Requires: whole runs of channels in each group and, for the gradient, of filters.
#pragma once
#include "common/epilogue.cuh"
#include "common/tiles.cuh"

namespace lg::correlate {

// Coordinates in the image, or a displacement of them, and the offset in memory to match.
struct Spot {
  idx at[3], offset;
};

// A row of patches: the position in the result, and where the first tap falls.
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

// A column of patches.
template <class Io>
struct Column {
  int tap[3], channel;
  bool live;
  Spot move;

  LG_FN Column() = default;
  LG_FN Column(const Io& io, idx group, u32 column) {
    const u32 taps = column / Io::CHANNELS;
    channel = column % Io::CHANNELS, live = taps < Io::TAPS0 * Io::TAPS1 * Io::TAPS2;
    tap[0] = Io::TAPS0 > 1 ? taps / (Io::TAPS1 * Io::TAPS2) : 0, tap[1] = taps / Io::TAPS2 % Io::TAPS1, tap[2] = taps % Io::TAPS2;
    const idx a = tap[0] * Io::GAP0, b = tap[1] * Io::GAP1, c = tap[2] * Io::GAP2;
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
// STAGES must be under way, a batch each. With LAG, a product runs on into the next step.
template <class Mma, int STAGES, int LAG, int COUNT, class Fetch, class Multiply>
LG_FN void lg_pipeline(idx steps, f32 (&sums)[COUNT], Fetch fetch, Multiply multiply) {
  lg_fence_regs(sums);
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
  lg_fence_regs(sums);
}

// A block takes 64 rows for each of its WARPGROUPS, and N filters. The K_SPLITS blocks of a cluster
// share the columns. Filters that are stable are fetched before the previous kernel has finished.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int VEC = Mma::VEC, PANEL = Mma::PANEL;
  constexpr int ROWS = 64 * Io::WARPGROUPS, THREADS = 2 * ROWS, N = Io::N, STAGES = Io::STAGES, K_SPLITS = Io::K_SPLITS;
  constexpr int ABREAST = (Io::FILTERS + N - 1) / N;
  constexpr int ALL_STEPS = (Io::TAPS0 * Io::TAPS1 * Io::TAPS2 * Io::CHANNELS + PANEL - 1) / PANEL;
  typedef Share<ROWS, THREADS> Rows;
  typedef Share<N, THREADS> Filters;

  const uidx mn = tile / K_SPLITS, split = tile % K_SPLITS;
  const idx group = mn / ABREAST % Io::PARTS, top = mn / ABREAST / Io::PARTS * ROWS;
  const idx left = group * Io::FILTERS + mn % ABREAST * N, right = (group + 1) * Io::FILTERS;
  const int first = split * ALL_STEPS / K_SPLITS, steps = (split + 1) * ALL_STEPS / K_SPLITS - first;

  const auto patches = [=](int stage) { return Tile<Mma, ROWS>{smem, stage * (ROWS + N) * 128}; };
  const auto filters = [=](int stage) { return Tile<Mma, N>{smem, (stage * (ROWS + N) + ROWS) * 128}; };
  const auto column_at = [&](int step) { return Column<Io>(io, group, (first + step) * PANEL + Rows::run() * VEC); };
  // Rows and filters beyond the last repeat it, and are not stored.
  Spot mine[Rows::COUNT];
#pragma unroll
  for (int i = 0; i < Rows::COUNT; ++i) {
    idx image, position[3];
    mine[i] = lg_patch(io, lg_min(top + Rows::row(i), io.rows() - 1), image, position);
  }
  const auto fetch_patches = [&](const Column<Io>& column, int stage) {
#pragma unroll
    for (int i = 0; i < Rows::COUNT; ++i) column.copy(io, Rows::place(patches(stage), i), mine[i], true);
  };
  const auto fetch_filters = [&](const Column<Io>& column, int stage) {
#pragma unroll
    for (int i = 0; i < Filters::COUNT; ++i) {
      const idx filter = Io::FILTERS % N ? lg_min(left + Filters::row(i), right - 1) : left + Filters::row(i);
      const auto* from = io.w() + io.w(filter, column.tap[0], column.tap[1], column.tap[2], column.channel);
      if (Filters::has(i)) lg_cp_async(Filters::place(filters(stage), i), from, column.live);
    }
  };

  if (!Io::STABLE) lg_grid_dep_wait();
#pragma unroll
  for (int step = 0; step < STAGES; ++step)
    if (Io::STABLE && step < steps) fetch_filters(column_at(step), step);
  if (Io::STABLE) lg_grid_dep_wait();
#pragma unroll
  for (int step = 0; step < STAGES; ++step) {
    if (!Io::STABLE && step < steps) fetch_filters(column_at(step), step);
    if (step < steps) fetch_patches(column_at(step), step);
    lg_cp_async_commit();
  }
  typedef TileWriter<Mma, typename Io::Out0, ROWS, N, THREADS, K_SPLITS> Writer;
  Writer writer{smem, 0, top, io.rows(), left, right, (u32)split};
  // Small tiles are bound by latency, and have registers to spare.
  if (N <= 64) writer.fetch(io);

  f32 sums[N / 2] = {};
  const int row = 64 * lg_warpgroup();
  lg_pipeline<Mma, STAGES, Io::LAG>(
      steps, sums,
      [&](idx step, int stage) {
        const Column<Io> column = column_at(step);
        fetch_patches(column, stage), fetch_filters(column, stage);
      },
      [&](int stage) { lg_mma_ABt<PANEL>(sums, patches(stage).from_row(row), filters(stage), true); });
  if (N > 64) writer.fetch(io);
  writer.write(io, sums);
}

}  // namespace lg::correlate

namespace lg::correlate_filters {
using correlate::Column, correlate::Spot, correlate::lg_patch, correlate::lg_pipeline;

// A block takes 64 filters for each of its WARPGROUPS and N columns, and sums over the rows of
// one piece, DEPTH at a time.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int VEC = Mma::VEC, PANEL = Mma::PANEL;
  constexpr int ROWS = 64 * Io::WARPGROUPS, THREADS = 2 * ROWS, N = Io::N, STAGES = Io::STAGES, DEPTH = PANEL;
  constexpr int COLUMNS = Io::TAPS0 * Io::TAPS1 * Io::TAPS2 * Io::CHANNELS;
  constexpr int ABREAST = (COLUMNS + N - 1) / N, DOWN = (Io::FILTERS + ROWS - 1) / ROWS;
  typedef Share<DEPTH, THREADS> My;

  const uidx rest = tile / ABREAST;
  const idx left = tile % ABREAST * N, group = rest / DOWN % Io::PARTS, piece = rest / DOWN / Io::PARTS;
  const idx top = group * Io::FILTERS + rest % DOWN * ROWS, bottom = (group + 1) * Io::FILTERS;
  const idx first = piece * io.chunk(), end = lg_min(first + io.chunk(), io.rows());
  const idx steps = lg_max(end - first + DEPTH - 1, 0) / DEPTH;

  const auto cotangents = [=](int stage) { return Tile<Mma, DEPTH>{smem, stage * (ROWS + N) * 128}; };
  const auto patches = [&](int stage) { return cotangents(stage).from_column(ROWS); };
  Column<Io> columns[N / PANEL];
#pragma unroll
  for (int panel = 0; panel < N / PANEL; ++panel) columns[panel] = Column<Io>(io, group, left + panel * PANEL + My::run() * VEC);
  const auto fetch = [&](idx step, int stage) {
#pragma unroll
    for (int i = 0; i < My::COUNT; ++i) {
      const idx row = first + step * DEPTH + My::row(i);
      idx image, at[3];
      const Spot patch = lg_patch(io, row, image, at);
#pragma unroll
      for (int panel = 0; panel < ROWS / PANEL; ++panel) {
        const idx filter = top + panel * PANEL + My::run() * VEC;
        const auto* from = io.w() + io.w(image, at[0], at[1], at[2], filter);
        lg_cp_async(My::place(cotangents(stage), i, panel), from, row < end && filter < bottom);
      }
#pragma unroll
      for (int panel = 0; panel < N / PANEL; ++panel) columns[panel].copy(io, My::place(patches(stage), i, panel), patch, row < end);
    }
  };
  lg_grid_dep_wait();
#pragma unroll 1
  for (int step = 0; step < STAGES; ++step) {
    if (step < steps) fetch(step, step);
    lg_cp_async_commit();
  }

  f32 sums[N / 2] = {};
  const int row = 64 * lg_warpgroup();
  lg_pipeline<Mma, STAGES, Io::LAG>(steps, sums, fetch, [&](int stage) {
    lg_mma_AtB<DEPTH>(sums, cotangents(stage).from_column(row), patches(stage));
  });
  TileWriter<Mma, typename Io::Out0, ROWS, N, THREADS> writer{smem, piece, top, bottom, left, COLUMNS};
  writer.fetch(io);
  writer.write(io, sums);
}

}  // namespace lg::correlate_filters
