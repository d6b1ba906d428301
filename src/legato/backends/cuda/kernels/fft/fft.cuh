// FFT, inverse real FFT and FFT convolution of rows that stay on the SM. A block takes ROWS rows.
//
// Io::load gives one complex value, one real one, or two real neighbours if PAIRED: an even number of
// real values is transformed as half as many complex ones. With a STRIDE, the rows are those of
// `interleaved_dft_p`.
#pragma once
#include "fft/stockham.cuh"

namespace lg::fft {

template <class Io>
struct Rows {
  typedef typename Io::C C;
  const Io& io;
  const u32 tile;

  LG_FN idx number(u32 row) const { return (idx)tile * Io::ROWS + row; }
  LG_FN bool exists(u32 row) const { return number(row) < io.rows(); }
  // Past the last row a thread repeats it, so that no branch separates the loads.
  LG_FN idx source(u32 row) const { return lg_min(number(row), io.rows() - 1); }

  LG_FN C operator()(u32 row, u32 j, int offset = 0) const {
    typename Io::Input x[1 + Io::PAIRED];
    io.load(source(row), j + offset, x);
    if constexpr (sizeof x[0] == sizeof(C)) return x[0];
    else return {x[0], Io::PAIRED ? x[Io::PAIRED] : 0};
  }

  // Whether element `at` of a row's result is among the COUNT from START.
  static LG_FN bool wanted(u32 at) { return Io::WHOLE || at - Io::START < Io::COUNT; }

  template <class T>
  LG_FN void put(u32 row, u32 at, T value) const {
    if constexpr (Io::STRIDE == 0) {
      io.store(number(row), at - Io::START, value);
    } else {
      constexpr u32 LENGTH = Io::STRIDE * Io::COUNT;
      const u32 first = (uidx)number(row) % Io::INTERLEAVED, place = first + at * Io::STRIDE;
      const idx outer = (uidx)number(row) / Io::INTERLEAVED;
      if constexpr (Io::INTERLEAVED < Io::STRIDE) {
        // The first row, and a middle one, hold their own mirror images.
        const bool beyond = 2 * place > LENGTH;
        if (!beyond || 2 * first % Io::STRIDE) io.store(outer, beyond ? LENGTH - place : place, beyond ? lg_conj(value) : value);
      } else if (Io::TOTAL == LENGTH || place < Io::TOTAL) {
        io.store(outer, place, value);
      }
    }
  }

  template <class T>
  LG_FN void store(u32 row, u32 at, T value) const {
    if (wanted(at) && exists(row)) put(row, at, value);
  }

  // With a test of the row for each of the two, the compiler leaves a branch before every store.
  LG_FN void store_reals(u32 row, u32 j, C value) const {
    if (!exists(row)) return;
    if (wanted(2 * j)) put(row, 2 * j, value.re);
    if (wanted(2 * j + 1)) put(row, 2 * j + 1, value.im);
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::C C;
  const Rows<Io> rows{io, tile};
  lg_grid_dep_wait();
  if constexpr (Io::PAIRED) {
    lg_transform_and_keep<Io, false>(smem, rows);
    lg_each_pair<Io>([&](u32 row, u32 k) {
      const Mirrored<C> bins = lg_untangle<Io>(smem, row, k);
      rows.store(row, k, bins.low);
      if (2 * k < Io::N) rows.store(row, Io::N - k, bins.high);
      if (Io::COUNT > Io::N + 1 && k) {
        rows.store(row, 2 * Io::N - k, lg_conj(bins.low));
        if (2 * k < Io::N) rows.store(row, Io::N + k, lg_conj(bins.high));
      }
    });
  } else {
    lg_transform<Io, false, false>(smem, typename Io::Passes(), rows, [&](u32 row, u32 k, C bin) { rows.store(row, k, bin); });
  }
}

}  // namespace lg::fft

namespace lg::real_ifft {
using fft::Rows;

// 2 N real values from their N + 1 bins. Where a thread has a whole row, its stores are STAGED.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  const Rows<Io> rows{io, tile};
  lg_grid_dep_wait();
  lg_each_pair<Io>([&](u32 row, u32 k) { lg_tangle<Io>(smem, row, k, {rows(row, k), rows(row, Io::N - k)}); });
  if constexpr (Io::STAGED) {
    lg_invert_kept<Io, true>(smem, [&](u32 row, u32 j, typename Io::C value) { lg_kept<Io>(smem, row, j) = value; });
    lg_for_each<Io, Io::N, false>([&](int, u32 row, u32 j) { rows.store_reals(row, j, lg_kept<Io>(smem, row, j)); });
  } else {
    lg_invert_kept<Io, false>(smem, [&](u32 row, u32 j, typename Io::C value) { rows.store_reals(row, j, value); });
  }
}

}  // namespace lg::real_ifft

namespace lg::circular {
using fft::Rows;

// The inverse transform of the product of a row's transform and a spectrum.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::C C;
  const Rows<Io> rows{io, tile};
  const auto filtered = [&](u32 row, u32 k, C bin) {
    C gain[1];
    io.load_spectrum(rows.source(row), k, gain);
    return lg_cmul(bin, gain[0]);
  };
  lg_grid_dep_wait();
  if constexpr (Io::PAIRED) {
    lg_transform_and_keep<Io, false>(smem, rows);
    lg_each_pair<Io>([&](u32 row, u32 k) {
      const Mirrored<C> bins = lg_untangle<Io>(smem, row, k);
      lg_tangle<Io>(smem, row, k, {filtered(row, k, bins.low), filtered(row, Io::N - k, bins.high)});
    });
    lg_invert_kept<Io, false>(smem, [&](u32 row, u32 j, C value) { rows.store_reals(row, j, value); });
  } else {
    const auto keep = [&](u32 row, u32 k, C bin) { lg_kept<Io>(smem, row, k) = lg_conj(filtered(row, k, bin)); };
    lg_transform<Io, false, true>(smem, typename Io::Passes(), rows, keep);
    lg_invert_kept<Io, false>(smem, [&](u32 row, u32 j, C value) { rows.store(row, j, value); });
  }
}

}  // namespace lg::circular
