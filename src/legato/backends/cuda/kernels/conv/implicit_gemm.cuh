// Implicit-GEMM convolution in NHWC: fprop, dgrad, and wgrad, the gradient of the filters.
//
// The im2col matrix has a row for each position of the result, and a column for each tap and
// channel of a group. It is never stored: each vector of a tile is copied from where it lies in the
// image, or is zeros if that is padding. Every problem is given three spatial axes.
//
// With BF16X6, float32 tiles go to the tensor cores in pieces, and `Io::Mma` is for those that cannot.
//
// Requires: whole vectors of channels in each group and, for wgrad, of output channels. With BF16X6, eights.
#pragma once
#include "common/bf16x6.cuh"
#include "common/epilogue.cuh"
#include "common/tiles.cuh"
#include "conv/phases.cuh"

namespace lg::conv_fprop {

// Coordinates in the image, or a displacement of them, and the offset in memory to match.
struct Spot {
  idx at[3], offset;
};

// The im2col matrix of one phase.
template <class Io>
struct Im2col {
  typedef PhaseTaps<Io::TAPS0, Io::STRIDE0, Io::DILATION0, Io::BEFORE0, Io::TRANSPOSED> A;
  typedef PhaseTaps<Io::TAPS1, Io::STRIDE1, Io::DILATION1, Io::BEFORE1, Io::TRANSPOSED> B;
  typedef PhaseTaps<Io::TAPS2, Io::STRIDE2, Io::DILATION2, Io::BEFORE2, Io::TRANSPOSED> C;
  static constexpr int PHASES = A::PHASES * B::PHASES * C::PHASES;
  const Io& io;
  const idx group;
  const A a;
  const B b;
  const C c;

  LG_FN Im2col(const Io& io, idx group, uidx phase = 0)
      : io(io), group(group), a(phase / (B::PHASES * C::PHASES)), b(phase / C::PHASES), c(phase) {}

  LG_FN u32 columns() const { return a.count * b.count * c.count * Io::CHANNELS; }

  // A row's image, and its place among the results of the phase.
  LG_FN idx locate(uidx row, idx (&cell)[3]) const {
    cell[2] = row % C::cells(io.count2()), row /= C::cells(io.count2());
    cell[1] = row % B::cells(io.count1()), row /= B::cells(io.count1());
    cell[0] = row % A::cells(io.count0());
    return row / A::cells(io.count0());
  }

  // Where the first tap falls.
  LG_FN Spot patch(idx image, const idx (&cell)[3]) const {
    const idx i = cell[0] * A::SCALE + a.offset, j = cell[1] * B::SCALE + b.offset, k = cell[2] * C::SCALE + c.offset;
    return {{i, j, k}, io.x(image, i, j, k, 0)};
  }

  struct Column {
    int tap[3], channel;
    bool live;
    Spot move;
  };

  LG_FN Column column(u32 number) const {
    u32 taps = number / Io::CHANNELS;
    const int k = Io::TAPS0 * Io::TAPS1 > 1 ? taps % c.count : taps, channel = number % Io::CHANNELS;
    const int j = Io::TAPS1 > 1 ? taps / c.count % b.count : 0, i = Io::TAPS0 > 1 ? taps / (c.count * b.count) : 0;
    const idx offset = io.x(0, i * A::GAP, j * B::GAP, k * C::GAP, group * Io::CHANNELS + channel) - io.x(0, 0, 0, 0, 0);
    return {{a.first + i * A::PERIOD, b.first + j * B::PERIOD, c.first + k * C::PERIOD},
            channel,
            number < columns(),
            {{i * A::GAP, j * B::GAP, k * C::GAP}, offset}};
  }

  template <class Copy>
  LG_FN void fetch(Copy copy, int slot, u32 to, const Spot& patch, const Column& column, bool wanted) const {
    wanted &= column.live;
    if (Io::PADDED0) wanted &= (uidx)(patch.at[0] + column.move.at[0]) < (uidx)io.size0();
    if (Io::PADDED1) wanted &= (uidx)(patch.at[1] + column.move.at[1]) < (uidx)io.size1();
    if (Io::PADDED2) wanted &= (uidx)(patch.at[2] + column.move.at[2]) < (uidx)io.size2();
    copy(slot, to, io.x() + (patch.offset + column.move.offset), wanted);
  }

  // The functors that `Epilogue` calls for the rows of a phase, whose last cells may lie beyond the result.
  LG_FN bool position(idx row, idx& image, idx (&at)[3]) const {
    image = locate(row, at);
    const idx i = at[0] * A::PHASES + a.phase, j = at[1] * B::PHASES + b.phase, k = at[2] * C::PHASES + c.phase;
    at[0] = lg_min(i, io.count0() - 1), at[1] = lg_min(j, io.count1() - 1), at[2] = lg_min(k, io.count2() - 1);
    return i < io.count0() && j < io.count1() && k < io.count2();
  }
  LG_FN void fetch_early(typename Io::Out0& out, idx, idx row, idx vec) const {
    idx image, at[3];
    position(row, image, at), io.fetch_early(out, image, at[0], at[1], at[2], vec);
  }
  LG_FN void fetch(typename Io::Out0& out, idx, idx row, idx vec) const {
    idx image, at[3];
    position(row, image, at), io.fetch(out, image, at[0], at[1], at[2], vec);
  }
  LG_FN void store(const typename Io::Out0& out, idx, idx row, idx vec, const f32 (&values)[Io::Out0::WIDTH]) const {
    if (idx image, at[3]; position(row, image, at)) io.store(out, image, at[0], at[1], at[2], vec, values);
  }
};

// Copies to a stage of the ring, given addresses in the first.
template <int STAGE_BYTES>
struct CpAsync {
  int stage;
  LG_FN void operator()(int, u32 to, const void* from, bool live) const { lg_cp_async(to + stage * STAGE_BYTES, from, live); }
};

// Multiplies the tiles of each step, in a ring of STAGES, while later ones are fetched. The first
// STAGES must be under way, a cp.async group each. With LAG, an MMA runs on into the next step.
template <class Mma, int THREADS, int STAGES, int LAG, int STAGE_BYTES, int COUNT, class Fetch, class Multiply>
LG_FN void lg_pipeline(idx steps, f32 (&acc)[COUNT], Fetch fetch, Multiply multiply) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) acc[i] = 0;
  lg_fence_regs(acc);
  for (idx step = 0; step < steps; ++step) {
    if (step == 0) lg_cp_async_wait<Mma, STAGES - 1, THREADS>();
    else lg_cp_async_wait<Mma, STAGES - 2 - LAG, THREADS>();
    lg_wgmma_fence<Mma>();
    const int stage = (uidx)step % STAGES;
    multiply(acc, stage, stage, true);
    lg_wgmma_commit<Mma>();
    const idx next = step + STAGES - 1 - LAG;
    if (step > LAG) {
      if (next < steps) fetch(next, {(int)((uidx)next % STAGES)});
      lg_cp_async_commit();
    }
    lg_wgmma_wait<Mma, LAG>();
  }
  lg_wgmma_wait<Mma>();
  lg_fence_regs(acc);
}

template <class Io>
using ConvEpilogue = Epilogue<typename Io::Mma, typename Io::Out0, 64 * Io::WARPGROUPS, Io::N, 128 * Io::WARPGROUPS, Io::K_SPLITS,
                              Io::Out0::ACROSS && Io::N <= 128 * Io::WARPGROUPS>;

// Whether `Mma` is the type of the pieces of float32 operands.
template <class Io, class Mma>
constexpr bool IN_PIECES = Io::BF16X6 && Mma::ASYNC;

template <bool PIECES, int VECTORS, int STAGE_BYTES, bool SWAP>
struct CopyOf {
  typedef CpAsync<STAGE_BYTES> type;
};
template <int VECTORS, int STAGE_BYTES, bool SWAP>
struct CopyOf<true, VECTORS, STAGE_BYTES, SWAP> {
  typedef typename SplitVectors<VECTORS, STAGE_BYTES, SWAP>::Copy type;
};

// The sum of a tile over the columns from `begin` to `end`, and whether it is right. `started` is
// called once the first steps are under way.
template <class Mma, class Io, class Started>
LG_FN bool accumulate(f32 (&acc)[Io::N / 2], const Im2col<Io>& matrix, char* smem, idx top, idx left, u32 begin, u32 end, Started started) {
  constexpr int ROWS = 64 * Io::WARPGROUPS, THREADS = 2 * ROWS, N = Io::N, STAGES = Io::STAGES, STAGE_BYTES = (ROWS + N) * 128;
  typedef CopyLayout<ROWS, THREADS, IN_PIECES<Io, Mma> * THREADS> Rows;
  typedef CopyLayout<N, THREADS, IN_PIECES<Io, Mma> * THREADS> Filters;
  typedef typename Im2col<Io>::Column Column;
  typedef typename CopyOf<IN_PIECES<Io, Mma>, Rows::COUNT + Filters::COUNT, STAGE_BYTES, true>::type Copy;
  static_assert(N % Filters::APART == 0);
  const Io& io = matrix.io;
  const int steps = (end - begin) / Mma::ATOM, row = 64 * lg_warpgroup();

  const auto patches = [=](int stage) { return Tile<Mma, ROWS>{smem, stage * STAGE_BYTES}; };
  const auto filters = [=](int stage) { return Tile<Mma, N>{smem, stage * STAGE_BYTES + ROWS * 128}; };
  const auto column_at = [&](int step) { return matrix.column(begin + step * Mma::ATOM + Rows::vec() * Mma::VEC); };
  // Rows and output channels beyond the last are zeros. Repeating the last would crowd one slice of L2.
  Spot mine[Rows::COUNT];
#pragma unroll
  for (int i = 0; i < Rows::COUNT; ++i) {
    idx cell[3];
    const idx image = matrix.locate(top + Rows::row(i), cell);
    mine[i] = matrix.patch(image, cell);
  }
  const auto fetch_patches = [&](const Column& column, Copy copy) {
#pragma unroll
    for (int i = 0; i < Rows::COUNT; ++i) matrix.fetch(copy, i, Rows::place(patches(0), i), mine[i], column, top + Rows::row(i) < io.rows());
  };
  const auto fetch_filters = [&](const Column& column, Copy copy) {
#pragma unroll
    for (int i = 0; i < Filters::COUNT; ++i) {
      const idx out_channel = left + Filters::row(i);
      const auto* from = io.w() + io.w(out_channel, column.tap[0], column.tap[1], column.tap[2], column.channel);
      const bool live = Io::OUT_CHANNELS % N == 0 || out_channel < (matrix.group + 1) * Io::OUT_CHANNELS;
      copy(Rows::COUNT + i, Filters::place(filters(0), i), from, live && column.live);
    }
  };
  const auto fetch = [&](idx step, Copy copy) {
    const Column column = column_at(step);
    fetch_patches(column, copy), fetch_filters(column, copy);
  };
  const auto multiply = [&](f32 (&sums)[N / 2], int a, int b, bool add) {
    lg_mma_ABt<Mma::ATOM>(sums, patches(a).from_row(row), filters(b), add);
  };

  if constexpr (IN_PIECES<Io, Mma>) {
    lg_grid_dep_wait();
    return lg_bf16x6_pipeline<Rows::COUNT + Filters::COUNT, STAGE_BYTES, true, THREADS, ConvEpilogue<Io>>(smem, steps, acc, fetch, multiply);
  } else {
    if (!Io::INVARIANT) lg_grid_dep_wait();
#pragma unroll
    for (int step = 0; step < STAGES; ++step)
      if (Io::INVARIANT && step < steps) fetch_filters(column_at(step), {step});
    if (Io::INVARIANT) lg_grid_dep_wait();
#pragma unroll
    for (int step = 0; step < STAGES; ++step) {
      if (!Io::INVARIANT && step < steps) fetch_filters(column_at(step), {step});
      if (step < steps) fetch_patches(column_at(step), {step});
      lg_cp_async_commit();
    }
    started();
    lg_pipeline<Mma, THREADS, STAGES, Io::LAG, STAGE_BYTES>(steps, acc, fetch, multiply);
    return true;
  }
}

// A block takes 64 rows of one phase for each of its WARPGROUPS, and N output channels. Split-K: the K_SPLITS
// blocks of a cluster divide the columns. Invariant filters are fetched before the previous kernel has finished.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int ROWS = 64 * Io::WARPGROUPS, N = Io::N, K_SPLITS = Io::K_SPLITS, PHASES = Im2col<Io>::PHASES;
  constexpr int ABREAST = (Io::OUT_CHANNELS + N - 1) / N, STEP = Io::BF16X6 ? Wgmma<BF16>::ATOM : Mma::ATOM;

  const uidx mn = tile / K_SPLITS / PHASES, split = tile % K_SPLITS;
  const idx group = mn / ABREAST % Io::GROUPS, top = mn / ABREAST / Io::GROUPS * ROWS;
  const idx left = group * Io::OUT_CHANNELS + mn % ABREAST * N, right = (group + 1) * Io::OUT_CHANNELS;
  const Im2col<Io> matrix(io, group, tile / K_SPLITS);
  const u32 all_steps = (matrix.columns() + STEP - 1) / STEP;
  const u32 begin = split * all_steps / K_SPLITS * STEP, end = (split + 1) * all_steps / K_SPLITS * STEP;

  const auto& output = *[&] {
    if constexpr (PHASES > 1) return &matrix;
    else return &io;
  }();
  ConvEpilogue<Io> epilogue{smem, 0, top, io.rows(), left, right, (u32)split};
  // Small tiles are bound by latency, and have registers to spare.
  constexpr bool FETCH_FIRST = N <= 64 && !Io::BF16X6;
  const auto started = [&] {
    if (FETCH_FIRST) epilogue.fetch(output);
  };
  f32 acc[N / 2] = {};
  bool done = false;
  if constexpr (Io::BF16X6) done = accumulate<Wgmma<BF16>>(acc, matrix, smem, top, left, begin, end, started);
  if (!done) accumulate<Mma>(acc, matrix, smem, top, left, begin, end, started);
  if (!FETCH_FIRST) epilogue.fetch(output);
  epilogue.write(output, acc);
}

}  // namespace lg::conv_fprop

namespace lg::conv_wgrad {
using conv_fprop::ConvEpilogue, conv_fprop::CopyOf, conv_fprop::Im2col, conv_fprop::IN_PIECES, conv_fprop::Spot, conv_fprop::lg_pipeline;

// A tile's columns are those of the im2col matrix. But if the result lies with TAPS_LAST, they are all the taps of
// 8 channels, and then of the next 8, as far as those fit. The tile is then a contiguous part of each row.
template <class Io>
struct Columns {
  static constexpr int TAPS = Io::TAPS0 * Io::TAPS1 * Io::TAPS2, ALL = TAPS * Io::CHANNELS;
  static constexpr int USED = Io::TAPS_LAST ? Io::N - Io::N % (8 * TAPS) : Io::N;

  // The number in the im2col matrix of column `n` of the tile at `left`.
  static LG_FN u32 source(u32 left, u32 n) {
    if (!Io::TAPS_LAST) return left + n;
    const u32 vec = (left + n) / 8;
    return n < USED && left + n < ALL ? vec % TAPS * Io::CHANNELS + vec / TAPS * 8 + n % 8 : ALL;
  }

  // What `Epilogue::stage` does, with the taps of each channel side by side.
  static LG_FN void stage_taps_last(const ConvEpilogue<Io>& epilogue, const f32 (&acc)[Io::N / 2]) {
    const int row = threadIdx.x / 128 * 64 + lg_my_row();
    epilogue.wait_for_tiles();
    constexpr int WIDTH = gcd(TAPS, 4);
#pragma unroll
    for (int n = 0; n < USED / 8; n += WIDTH)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Pack<f32, WIDTH> taps;
#pragma unroll
        for (int e = 0; e < WIDTH; ++e) taps.at[e] = acc[4 * (n + e) + i];
        lg_store(epilogue.staged_row(row + i / 2 * 8) + (n / TAPS * 8 + lg_my_column() + i % 2) * TAPS + n % TAPS, taps);
      }
  }
};

// The sum of a tile over the rows from `first` to `end`, BLOCK_K at a time, and whether it is right.
template <class Mma, class Io>
LG_FN bool accumulate(f32 (&acc)[Io::N / 2], const Im2col<Io>& matrix, char* smem, idx top, idx left, idx first, idx end) {
  constexpr int VEC = Mma::VEC, ATOM = Mma::ATOM, BLOCK_K = ATOM;
  constexpr int ROWS = 64 * Io::WARPGROUPS, N = Io::N, STAGE_BYTES = (ROWS + N) * 128, ATOMS = (ROWS + N) / ATOM;
  typedef CopyLayout<BLOCK_K, 2 * ROWS, IN_PIECES<Io, Mma> * 2 * ROWS> My;
  typedef typename CopyOf<IN_PIECES<Io, Mma>, My::COUNT * ATOMS, STAGE_BYTES, false>::type Copy;
  const Io& io = matrix.io;
  const idx steps = lg_max(end - first + BLOCK_K - 1, 0) / BLOCK_K, bottom = (matrix.group + 1) * Io::OUT_CHANNELS;

  const auto cotangents = [=](int stage) { return Tile<Mma, BLOCK_K>{smem, stage * STAGE_BYTES}; };
  const auto patches = [&](int stage) { return cotangents(stage).from_column(ROWS); };
  typename Im2col<Io>::Column columns[N / ATOM];
#pragma unroll
  for (int atom = 0; atom < N / ATOM; ++atom) columns[atom] = matrix.column(Columns<Io>::source(left, atom * ATOM + My::vec() * VEC));
  const auto fetch = [&](idx step, Copy copy) {
#pragma unroll
    for (int i = 0; i < My::COUNT; ++i) {
      const idx row = first + step * BLOCK_K + My::row(i);
      idx at[3];
      const idx image = matrix.locate(row, at);
      const Spot patch = matrix.patch(image, at);
#pragma unroll
      for (int atom = 0; atom < ROWS / ATOM; ++atom) {
        const idx out_channel = top + atom * ATOM + My::vec() * VEC;
        const auto* from = io.w() + io.w(image, at[0], at[1], at[2], out_channel);
        copy(i * ATOMS + atom, My::place(cotangents(0), i, atom), from, row < end && out_channel < bottom);
      }
#pragma unroll
      for (int atom = 0; atom < N / ATOM; ++atom)
        matrix.fetch(copy, i * ATOMS + ROWS / ATOM + atom, My::place(patches(0), i, atom), patch, columns[atom], row < end);
    }
  };
  const int row = 64 * lg_warpgroup();
  const auto multiply = [&](f32 (&sums)[N / 2], int a, int b, bool add) {
    if constexpr (Mma::ASYNC) lg_mma_AtB<BLOCK_K>(sums, cotangents(a).from_column(row), patches(b), add);
    else lg_mma_AtB<BLOCK_K>(sums, cotangents(a).from_column(row), patches(b));
  };

  lg_grid_dep_wait();
  if constexpr (IN_PIECES<Io, Mma>) {
    return lg_bf16x6_pipeline<My::COUNT * ATOMS, STAGE_BYTES, false, 2 * ROWS, ConvEpilogue<Io>>(smem, steps, acc, fetch, multiply);
  } else {
#pragma unroll 1
    for (int step = 0; step < Io::STAGES; ++step) {
      if (step < steps) fetch(step, {step});
      lg_cp_async_commit();
    }
    lg_pipeline<Mma, 2 * ROWS, Io::STAGES, Io::LAG, STAGE_BYTES>(steps, acc, fetch, multiply);
    return true;
  }
}

// A block takes 64 output channels for each of its WARPGROUPS and N columns, and sums over the rows of
// one split-K piece. The K_SPLITS blocks of a cluster divide those rows.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int ROWS = 64 * Io::WARPGROUPS, N = Io::N, COLUMNS = Columns<Io>::ALL, USED = Columns<Io>::USED;
  constexpr int ABREAST = (COLUMNS + USED - 1) / USED, DOWN = (Io::OUT_CHANNELS + ROWS - 1) / ROWS;

  const u32 split = tile % Io::K_SPLITS, mn = tile / Io::K_SPLITS, rest = mn / ABREAST;
  const idx left = mn % ABREAST * USED, group = rest / DOWN % Io::GROUPS, piece = rest / DOWN / Io::GROUPS;
  const idx top = group * Io::OUT_CHANNELS + rest % DOWN * ROWS, bottom = (group + 1) * Io::OUT_CHANNELS;
  const idx share = (io.chunk() + 64 * Io::K_SPLITS - 1) / (64 * Io::K_SPLITS) * 64, first = piece * io.chunk() + split * share;
  const idx end = lg_min(lg_min(first + share, (piece + 1) * io.chunk()), io.rows());
  const Im2col<Io> matrix(io, group);

  f32 acc[N / 2] = {};
  bool done = false;
  if constexpr (Io::BF16X6) done = accumulate<Wgmma<BF16>>(acc, matrix, smem, top, left, first, end);
  if (!done) accumulate<Mma>(acc, matrix, smem, top, left, first, end);
  ConvEpilogue<Io> epilogue{smem, piece, top, bottom, left, lg_min(left + USED, (idx)COLUMNS), split};
  epilogue.fetch(io);
  if constexpr (Io::TAPS_LAST) Columns<Io>::stage_taps_last(epilogue, acc);
  else epilogue.stage(acc);
  epilogue.store(io);
}

}  // namespace lg::conv_wgrad
