// A persistent RNN: all the steps of a recurrent cell, with its weights resident on the SMs.
//
// A group of BLOCKS blocks takes ROWS rows of the batch, and a thread a few of their (row, unit) elements,
// whose carries stay in its registers. A sharded cell gives each block UNITS of the hidden units. A cell
// with reductions is REPLICATED: every block runs all the units, so that only matmuls cross blocks.
//
// The loop over the steps is generated, as Io::run_cells, from the parts here.
#pragma once
#include "recurrent/resident_matmul.cuh"

namespace lg::persistent_scan {

// One of a thread's elements. One that is beyond the batch or the width repeats the last, and stores nothing.
template <class Io>
struct Element {
  // Whole warps take a row that is reduced.
  static constexpr int SPAN = Io::REPLICATED ? (Io::WIDTH + 31) / 32 * 32 : Io::UNITS;
  u32 number, block_row, block_unit;
  idx row, unit;
  bool is_real, stores;

  LG_FN Element(const BlockGroup<Io>& group, idx first_row, idx rows, int n) : number(n * Io::THREADS + threadIdx.x) {
    const u32 own_row = number / SPAN, own_unit = number % SPAN, first_unit = Io::REPLICATED ? 0 : group.rank * Io::UNITS;
    const bool has_unit = Io::WIDTH == SPAN * (Io::REPLICATED ? 1 : Io::BLOCKS) || first_unit + own_unit < Io::WIDTH;
    is_real = ((n + 1) * Io::THREADS <= Io::ROWS * SPAN || own_row < Io::ROWS) && has_unit;
    block_row = min(own_row, Io::ROWS - 1), block_unit = min(own_unit, Io::WIDTH - 1);
    row = first_row + opaque(lg_min(block_row, rows - 1 - first_row)), unit = opaque(min(first_unit + block_unit, Io::WIDTH - 1));
    stores = opaque(is_real && first_row + block_row < rows && (!Io::REPLICATED || block_unit / Io::UNITS == group.rank));
  }
};

// Over the units of each row, in a fixed order. A barrier of the block comes between `put` and `get`.
template <class Io, class Shape>
struct RowReduction {
  typedef typename Shape::T T;
  static constexpr int WARPS = Element<Io>::SPAN / 32;

  Shared<T> own, of_row;
  bool is_real, writes;

  LG_FN RowReduction(char* smem, const Element<Io>& at)
      : own(smem + Shape::PARTIALS, at.number / 32), of_row(smem + Shape::PARTIALS, at.block_row * WARPS), is_real(at.is_real), writes(threadIdx.x % 32 == 0) {}

  LG_FN void put(T value) const {
    value = lg_reduce_warp<32>(is_real ? value : Shape::identity(), Shape::combine);
    if (writes) *own.at() = value;
  }

  LG_FN T get() const {
    // Whole vectors where the row's parts are aligned.
    constexpr int TOGETHER = WARPS % 4 == 0 ? 4 : 1;
    T parts[WARPS];
#pragma unroll
    for (int n = 0; n < WARPS; n += TOGETHER) {
      const auto pack = lg_load<T, TOGETHER>(of_row.at() + n);
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) parts[n + i] = pack.at[i];
    }
    return combine_pairwise(parts, Shape::combine);
  }
};

// The flag that stops loops is in the host's memory, and takes microseconds to read.
constexpr u32 STEPS_PER_LOOK = 4096;

// All the blocks of a group go by what the first of them read, and so stop at the same step.
template <class Io>
struct Stop {
  typedef typename Io::StopBuffer Buffer;
  u32 steps = 0;

  LG_FN bool is_asked(BlockGroup<Io>& group, const volatile i32* flag) {
    if (++steps % STEPS_PER_LOOK) return false;
    const u32 asked = __syncthreads_or(threadIdx.x == 0 && group.rank == 0 && *flag);
    if constexpr (Io::BLOCKS == 1) {
      return asked;
    } else {
      AllGather<Io, Buffer> gather;
      gather.round = steps / STEPS_PER_LOOK - 1;
      gather.init([&](u32) { return group.rank; });
      gather.send(group, [&](int) { return uint4{asked}; });
      return *reinterpret_cast<const u32*>(group.smem + Buffer::SHARED + gather.wait(group));
    }
  }
};

LG_FN void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  BlockGroup<Io> group(tile, smem, io.workspace);
  lg_grid_dep_wait();
  io.run_cells(group);
  group.leave();
}

}  // namespace lg::persistent_scan
