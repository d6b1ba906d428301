// CTC's forward and backward variables, as a wavefront over frames.
//
// Column u has label u and the blank before it. The backward variables are the forward ones of the reversed frames and
// labels, without their own frame's emission. One step after the last frame gathers all paths in the last blank.
#pragma once
#include "alignment/wavefront.cuh"

namespace lg::ctc_sweep {

// What Viterbi's algorithm shares. Columns beyond a row's last compute junk, which goes only to the right.
template <class Io>
struct Trellis : wavefront::Line<Io> {
  typedef typename Io::Real Real;
  using Line = wavefront::Line<Io>;
  using Line::Line, Line::io, Line::row, Line::frames, Line::labels, Line::is_backward;
  struct Arcs { Real blank[1], label[1]; };
  idx column, position;
  bool can_skip;
  // The next column reads the label's.
  wavefront::Weight<Real> blank, passed;

  LG_FN idx begin(idx) const { return 0; }
  LG_FN idx end(idx) const { return frames + 1; }

  LG_FN void start(idx at) {
    column = at, position = column >= labels ? 0 : is_backward ? labels - 1 - column : column;
    i32 own[1] = {}, before[1] = {};
    if (column && column < labels) {
      io.load_targets(row, position, own);
      io.load_targets(row, is_backward ? position + 1 : position - 1, before);
    }
    // Without the vote, the comparison moves into the steps, where its wait is also for the arcs that are loaded ahead.
    can_skip = __ballot_sync(~0u, own[0] != before[0]) >> threadIdx.x % 32 & 1;
    blank = blank.of(column == 0), passed = passed.of(0);
  }

  LG_FN Arcs fetch(idx step) const {
    const idx frame = Io::MARGIN + (is_backward ? frames - 1 : 0) + (is_backward ? -1 : 1) * step;
    Arcs arcs;
    io.load_arcs(row, frame, io.width(), arcs.blank), io.load_arcs(row, frame, position, arcs.label);
    return arcs;
  }
};

template <class Io>
struct Column : Trellis<Io> {
  using Base = Trellis<Io>;
  using Base::Base, Base::io, Base::number, Base::labels, Base::is_backward, Base::column;
  using Base::can_skip, Base::blank, Base::passed;
  typedef typename Io::Real Real;
  typedef wavefront::Sum<Real> Sum;
  struct Sums { Sum blank, label; f64 stored[2]; };

  LG_FN Sums advance_peaks(idx, const typename Base::Arcs& arcs, f64 left) {
    const Sum at_blank = Sum::of(blank.peak, left), at_label = Sum::of(passed.peak, can_skip ? at_blank.peak : blank.peak);
    blank.peak = at_blank.peak + arcs.blank[0], passed.peak = at_label.peak + arcs.label[0];
    return {at_blank, at_label, {is_backward ? at_blank.peak : blank.peak, is_backward ? at_label.peak : passed.peak}};
  }

  LG_FN void advance_ratios(idx step, const Sums& sums, Real left) {
    const Real at_blank = sums.blank.ratio(blank.ratio, left);
    passed.ratio = sums.label.ratio(passed.ratio, can_skip ? at_blank : blank.ratio), blank.ratio = at_blank;
    if constexpr (Io::DIRECTIONS == 2) {
      // Columns beyond the last share a spare one, as a branch would keep steps from overlapping.
      const idx to = lg_min(column, labels + 1);
      io.store_table(number, Io::CHUNK + step, 0, to, wavefront::quick_log(sums.stored[0], blank.ratio));
      io.store_table(number, Io::CHUNK + step, 1, to, wavefront::quick_log(sums.stored[1], passed.ratio));
    }
  }

  LG_FN void rescale() { blank.rescale(), passed.rescale(); }
  LG_FN void finish() const {
    if (column == labels && !is_backward) io.store_total(this->row, blank.log());
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  wavefront::sweep(io, Column<Io>(io, tile), tile, smem);
}

}  // namespace lg::ctc_sweep
