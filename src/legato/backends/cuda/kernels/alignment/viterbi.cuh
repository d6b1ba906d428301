// Viterbi's algorithm on CTC's trellis: a wavefront that keeps its choices, and a backtrace through them.
//
// For each frame and 32 columns there is a word for each Choice, with a bit for each column.
#pragma once
#include "alignment/ctc.cuh"

namespace lg::viterbi_sweep {

// Whether the best path to the blank came from the label before, that to the label from another state, and from that label.
enum Choice { BLANK_MOVED, LABEL_MOVED, LABEL_SKIPPED, CHOICES };

template <class Io>
struct Column : ctc_sweep::Trellis<Io> {
  using Base = ctc_sweep::Trellis<Io>;
  using Base::Base, Base::io, Base::row, Base::labels, Base::column, Base::blank, Base::passed;
  struct Sums {};
  bool ends_at_label;

  LG_FN Sums advance_peaks(idx step, const typename Base::Arcs& arcs, f64 left) {
    const bool moves = left > blank.peak, skips = moves && this->can_skip;
    const f64 entering = skips ? left : blank.peak;
    const bool enters = entering > passed.peak;
    ends_at_label = left >= blank.peak;
    blank.peak = (moves ? left : blank.peak) + arcs.blank[0];
    passed.peak = (enters ? entering : passed.peak) + arcs.label[0];
    const u32 words[4] = {__ballot_sync(~0u, moves), __ballot_sync(~0u, enters), __ballot_sync(~0u, enters && skips)};
    // All the threads of a warp store the same.
    io.store_table(row, Io::CHUNK + step, (uidx)column / 32, 0, words);
    return {};
  }

  // The last state, or -1 if no path reaches the end.
  LG_FN void finish() const {
    if (column == labels) io.store_total(row, blank.peak > -LG_INFINITY ? 2 * labels - ends_at_label : -1);
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  wavefront::sweep(io, Column<Io>(io, tile), tile, smem);
}

}  // namespace lg::viterbi_sweep

// A warp follows a row back, 32 frames at a time. A path loses at most one column in a frame, so each thread loads one
// frame's choices for the 32 columns that the path can reach, and no load lies between one frame and the next.
namespace lg::viterbi_backtrace {

template <class Io>
LG_FN void run(const Io io, u32 row, char*) {
  using namespace viterbi_sweep;
  const int lane = threadIdx.x;
  lg_grid_dep_wait();
  i32 frames[1], last[1];
  io.load_frames(row, frames), io.load_last(row, last);
  for (idx frame = frames[0] + lane; frame < io.frames(); frame += 32) io.store(row, frame, 0);

  u32 state = last[0];
  for (idx end = frames[0]; end > 0; end -= 32) {
    const idx frame = end - 1 - lane;
    const u32 column = state / 2;
    u32 high[4] = {}, low[4] = {}, window[CHOICES], own = 0;
    if (frame >= 0) io.load_table(row, Io::CHUNK + frame, column / 32, 0, high);
    if (frame >= 0 && column >= 32) io.load_table(row, Io::CHUNK + frame, column / 32 - 1, 0, low);
    // Bit n is the column n before the present one.
#pragma unroll
    for (int n = 0; n < CHOICES; ++n) window[n] = __brev(__funnelshift_l(low[n], high[n], 31 - column % 32));
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const auto chose = [&](Choice n) { return __shfl_sync(~0u, window[n], i) >> (column - state / 2) & 1; };
      const u32 from_blank = chose(BLANK_MOVED), from_label = chose(LABEL_MOVED) + chose(LABEL_SKIPPED);
      own = lane == i ? state : own;
      state -= state % 2 ? from_label : from_blank;
    }
    if (frame >= 0) io.store(row, frame, own);
  }
}

}  // namespace lg::viterbi_backtrace
