// The sums of CTC's posteriors over the states of each class, as a segmented scan over labels that are sorted by class.
//
// A warp takes one frame, ITEMS * 32 columns at a time. The sum of the blanks follows the scan's results. Up to
// STAGED labels are loaded in their own order, and permuted in shared memory. If that is 0 they are gathered.
#pragma once
#include "prelude.cuh"

namespace lg::class_sums {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Real Real;
  constexpr int ITEMS = Io::ITEMS;
  const int lane = threadIdx.x % 32;
  const idx line = (idx)tile * Io::WARPS + __shfl_sync(~0u, threadIdx.x / 32, 0), width = io.width();
  lg_grid_dep_wait();
  if (line >= io.lines()) return;
  const idx row = (uidx)line / (uidx)io.frames(), frame = line - row * io.frames();
  Real* const staged = reinterpret_cast<Real*>(smem) + threadIdx.x / 32 * Io::STAGED;

  Real blank_sum = 0;
#pragma unroll 1
  for (idx first = lane; first <= width; first += 32 * ITEMS) {
    Real blanks[ITEMS][1], labels[ITEMS][1];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      io.load_blanks(row, frame, lg_min(first + 32 * i, width), blanks[i]);
      if (Io::STAGED && width) io.load_labels(row, frame, lg_min(first + 32 * i, width - 1), labels[i]);
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (first + 32 * i <= width) blank_sum += blanks[i][0];
      if (Io::STAGED && first + 32 * i < width) staged[first + 32 * i] = labels[i][0];
    }
  }
  __syncwarp();
  blank_sum = lg_reduce_warp<32>(blank_sum, [](Real a, Real b) { return a + b; });
  if (lane == 0) io.store(row, frame, width, blank_sum);

  Real carried = 0;
  i32 last_class = -1;
#pragma unroll 1
  for (idx first = 0; first < width; first += 32 * ITEMS) {
    Real labels[ITEMS][1];
    i32 classes[ITEMS][1];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      i32 label[1];
      io.load_order(row, lg_min(first + 32 * i + lane, width - 1), label);
      io.load_classes(row, label[0], classes[i]);
      if constexpr (Io::STAGED) labels[i][0] = staged[label[0]];
      else io.load_labels(row, frame, label[0], labels[i]);
    }
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      const idx column = first + 32 * i + lane;
      const i32 own = classes[i][0], before = __shfl_up_sync(~0u, own, 1);
      // How many places before this one its class starts, or 32 if that is before this warp's.
      const int run = __clz(__ballot_sync(~0u, own != (lane ? before : last_class)) << (31 - lane));
      Real sum = labels[i][0];
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const Real earlier = __shfl_up_sync(~0u, sum, distance);
        if (distance <= min(run, lane)) sum += earlier;
      }
      if (run == 32) sum += carried;
      carried = __shfl_sync(~0u, sum, 31), last_class = __shfl_sync(~0u, own, 31);
      if (column < width) io.store(row, frame, column, sum);
    }
  }
}

}  // namespace lg::class_sums
