// What the grouped GEMM and its wgrad share: a ring of STAGES whose rows are gathered, and the epilogue.
//
// A block's tile is M by N, with a warpgroup for each 64 rows. A step takes a swizzle atom of K. An operand is copied by
// cp.async if it can be. Otherwise it goes through registers, where it is dequantised or widened.
#pragma once
#include "common/tiles.cuh"
#include "gemm/grouped_operands.cuh"

namespace lg::grouped {

// Fills ROWS by COLUMNS of each stage, from `offset` on. `locate(step, row)` gives the start of a row, or a negative row for zeros.
template <class Io, class Source, int ROWS, int COLUMNS, class Locate>
struct Loader {
  typedef typename Io::Mma Mma;
  static constexpr int LENGTH = !Source::QUANTIZED ? Mma::VEC : Source::WIDTH, ACROSS = COLUMNS / LENGTH;
  static constexpr int APART = 128 * Io::WARPGROUPS / ACROSS, COUNT = (ROWS + APART - 1) / APART;
  const Io& io;
  const int offset;
  const Locate locate;
  Vector<typename Io::Dtype, Source, LENGTH> held[COUNT];

  static LG_FN int row(int i) { return threadIdx.x / ACROSS + i * APART; }
  static LG_FN int column() { return threadIdx.x % ACROSS * LENGTH; }
  static LG_FN bool has(int i) { return ROWS % APART == 0 || row(i) < ROWS; }
  LG_FN int target(char* smem, int stage, int i, int vec = 0) const {
    return Tile<Mma, ROWS>{smem, stage + offset}.vec(row(i), column() / Mma::VEC + vec);
  }

  // All the places come first, since finding one may take a load, which cannot move above a copy.
  template <class Take>
  LG_FN void for_each_vector(idx step, Take take) const {
    Place places[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) places[i] = locate(step, has(i) ? row(i) : 0), places[i].column += column();
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      if (has(i)) take(i, places[i], places[i].row >= 0 && places[i].column < Source::COLUMNS);
  }

  LG_FN void copy(char* smem, int stage, idx step) const {
    if constexpr (Source::COPIED)
      for_each_vector(step, [&](int i, Place at, bool live) {
        lg_cp_async(lg_shared_address(smem, target(smem, stage, i)), io.address(Source{}, at.half, at.outer, at.row, at.column), live);
      });
  }

  LG_FN void fetch(idx step) {
    if constexpr (!Source::COPIED) for_each_vector(step, [&](int i, Place at, bool live) { held[i].fetch(io, at, live); });
  }

  LG_FN void put(char* smem, int stage) const {
    if constexpr (!Source::COPIED) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const auto all = held[i].elements();
#pragma unroll
        for (int v = 0; v < LENGTH / Mma::VEC; ++v) {
          Pack<typename Mma::Element, Mma::VEC> vec;
#pragma unroll
          for (int e = 0; e < Mma::VEC; ++e) {
            if constexpr (Mma::VEC == Io::Dtype::VEC) vec.at[e] = all.at[v * Mma::VEC + e];
            else vec.at[e] = Io::Dtype::widen(all.at[v * Mma::VEC + e]);
          }
          if (has(i)) lg_store((typename Mma::Element*)(smem + target(smem, stage, i, v)), vec);
        }
      }
    }
  }
};

template <class Source, int ROWS, int COLUMNS, class Io, class Locate>
LG_FN auto loader(const Io& io, int offset, Locate locate) {
  return Loader<Io, Source, ROWS, COLUMNS, Locate>{io, offset, locate};
}

// `multiply(stage)` starts a step's MMAs. It ends with a barrier, after which the ring is free.
template <class Io, class Multiply, class... Loaders>
LG_FN void mainloop(char* smem, idx steps, f32 (&acc)[Io::N / 2], Multiply multiply, Loaders... loaders) {
  typedef typename Io::Mma Mma;
  constexpr int STAGES = Io::STAGES;
  const auto stage = [](idx step) { return (int)((uidx)step % STAGES) * (Io::M + Io::N) * 128; };
  const auto copy = [&](idx step) {
    if (step < steps) (loaders.copy(smem, stage(step), step), ...);
    if constexpr (Io::HAS_CP_ASYNC) lg_cp_async_commit();
  };
  const auto put_and_fetch = [&](idx step) {
    if (step < steps) (loaders.put(smem, stage(step)), ...);
    if (step + 1 < steps) (loaders.fetch(step + 1), ...);
  };

  if (steps) (loaders.fetch(0), ...);
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) copy(step);
  put_and_fetch(0);
  lg_fence_regs(acc);
#pragma unroll 1
  for (idx step = 0; step < steps; ++step) {
    if constexpr (Io::HAS_CP_ASYNC) lg_cp_async_wait<Mma, STAGES - 2>();
    else __syncthreads();
    if constexpr (!Mma::ASYNC) copy(step + STAGES - 1);
    lg_wgmma_fence<Mma>();
    multiply(stage(step));
    lg_wgmma_commit<Mma>();
    if constexpr (Mma::ASYNC) copy(step + STAGES - 1);
    put_and_fetch(step + 1);
    lg_wgmma_wait<Mma>();
    lg_fence_regs(acc);
  }
  __syncthreads();
}

template <class Io>
using Values = f32[Io::Out0::WIDTH << Io::PAIRED];

// The accumulators pass through shared memory, so that a thread stores neighbours. `store(row, column, values)` gets WIDTH of
// them, for the first `rows` rows, and if PAIRED as many more from the second half of the tile.
template <class Io, class Store>
LG_FN void epilogue(char* smem, const f32 (&acc)[Io::N / 2], int rows, Store store) {
  constexpr int N = Io::N, PITCH = N + 8, WIDTH = Io::Out0::WIDTH, VECS = (N >> Io::PAIRED) / WIDTH;
  static_assert(Io::M * PITCH * sizeof(f32) <= Io::SHARED_BYTES);
  f32* const staged = (f32*)smem;
  f32* const mine = staged + (threadIdx.x / 128 * 64 + lg_my_row()) * PITCH + lg_my_column();
#pragma unroll
  for (int i = 0; i < N / 2; i += 2) *(float2*)(mine + i / 2 % 2 * 8 * PITCH + i / 4 * 8) = make_float2(acc[i], acc[i + 1]);
  __syncthreads();
#pragma unroll 2
  for (int at = threadIdx.x; at < rows * VECS; at += 128 * Io::WARPGROUPS) {
    const int row = (u32)at / VECS, column = (u32)at % VECS * WIDTH;
    Values<Io> values;
#pragma unroll
    for (int half = 0; half <= Io::PAIRED; ++half) {
      const auto part = lg_load<f32, WIDTH>(staged + row * PITCH + half * N / 2 + column);
      memcpy(values + half * WIDTH, &part, sizeof part);
    }
    store(row, column, values);
  }
}

template <class Io>
LG_FN void store_vector(const Io& io, idx row, idx column, const Values<Io>& values) {
  typename Io::Out0 out;
  const idx vec = (uidx)column / Io::Out0::WIDTH;
  io.fetch_early(out, row, vec);
  io.fetch(out, row, vec);
  io.store(out, row, vec, values);
}

}  // namespace lg::grouped
