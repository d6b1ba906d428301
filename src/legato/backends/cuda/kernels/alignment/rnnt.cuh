// The transducer's forward and backward variables, as a wavefront over anti-diagonals.
//
// Column u has node (step - u, u). Paths run from (0, 0) to (frames, labels), or back. Node (t, u) of the arcs and of
// the table is in row t + u % SKEW, so that neighbouring threads are at neighbouring addresses.
#pragma once
#include "alignment/wavefront.cuh"

namespace lg::rnnt_sweep {

template <class Io>
struct Column : wavefront::Line<Io> {
  typedef typename Io::Real Real;
  using Line = wavefront::Line<Io>;
  using Line::Line, Line::io, Line::number, Line::row, Line::frames, Line::labels, Line::is_backward;
  struct Arcs { Real blank[1], label[1]; };
  struct Sums { wavefront::Sum<Real> node; f64 stored; };
  idx column;
  wavefront::Weight<Real> passed;

  LG_FN idx begin(idx first) const { return lg_max(first - 1, 0); }
  // All strips rescale at the same steps, so a row's bits do not depend on their width, which the batch decides.
  LG_FN idx end(idx last) const { return frames + lg_min(last + labels % Io::CHUNK, labels); }
  LG_FN void start(idx at) { column = at, passed = passed.of(at == 0); }
  LG_FN void rescale() { passed.rescale(); }

  // The arcs that arrive in this column. Outside the lattice they are those of its far edges, where a path stays.
  LG_FN Arcs fetch(idx step) const {
    const idx t = is_backward ? frames - 1 - (step - column) : step - column, u = is_backward ? labels - column : column;
    const auto load = [&](int kind, uidx t, uidx u, Real(&arc)[1]) {
      u = min(u, (uidx)labels);
      io.load_arcs(row, kind, min(t, (uidx)frames) + u % Io::SKEW, u, arc);
    };
    Arcs arcs;
    load(0, t, u, arcs.blank), load(1, t + !is_backward, u - !is_backward, arcs.label);
    return arcs;
  }

  LG_FN Sums advance_peaks(idx, const Arcs& arcs, f64 left) {
    const Sums sums = {wavefront::Sum<Real>::of(passed.peak + arcs.blank[0], left + arcs.label[0]), passed.peak};
    passed.peak = sums.node.peak;
    return sums;
  }

  LG_FN void advance_ratios(idx step, const Sums& sums, Real left) {
    if constexpr (Io::DIRECTIONS == 2) {
      // Nodes outside the lattice go to a spare row or column, as a branch would keep steps from overlapping.
      const uidx u = lg_min(column, labels + 1), t = min((uidx)(step - column), (uidx)frames + 1);
      io.store_table(number, t + u % Io::SKEW, u, wavefront::quick_log(sums.stored, passed.ratio));
    }
    passed.ratio = sums.node.ratio(passed.ratio, left);
  }

  LG_FN void finish() const {
    if (column == labels && !is_backward) io.store_total(row, passed.log());
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  wavefront::sweep(io, Column<Io>(io, tile), tile, smem);
}

}  // namespace lg::rnnt_sweep
