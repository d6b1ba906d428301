// Fourier transforms and circular convolutions of rows that stay on the chip. A block takes ROWS rows.
//
// Io::load gives one complex value, one real one, or two real neighbours if PAIRED: an even number of
// real values is transformed as half as many complex ones.

template <class Io>
struct Rows {
  typedef typename Io::C C;
  const Io& io;

  LG_FN idx number(u32 row) const { return (idx)blockIdx.x * Io::ROWS + row; }
  LG_FN bool exists(u32 row) const { return number(row) < io.rows(); }
  // Past the last row a thread repeats it, so that no branch separates the loads.
  LG_FN idx source(u32 row) const { return lg_min(number(row), io.rows() - 1); }

  LG_FN C operator()(u32 row, u32 j, int offset = 0) const {
    typename Io::Input x[1 + Io::PAIRED];
    io.load(source(row), j + offset, x);
    if constexpr (sizeof x[0] == sizeof(C)) return x[0];
    else return {x[0], Io::PAIRED ? x[Io::PAIRED] : 0};
  }

  // Stores element `at` of the row's result, if it is among the COUNT from START.
  template <class T>
  LG_FN void store(u32 row, u32 at, T value) const {
    if ((Io::WHOLE || at - Io::START < Io::COUNT) && exists(row)) io.store(number(row), at - Io::START, value);
  }

  LG_FN void store_reals(u32 row, u32 j, C value) const {
    store(row, 2 * j, value.re);
    store(row, 2 * j + 1, value.im);
  }
};

template <class Io>
LG_FN void lg_fft(const Io io) {
  typedef typename Io::C C;
  const Rows<Io> rows{io};
  lg_grid_dep_wait();
  if constexpr (Io::PAIRED) {
    lg_transform_and_keep<Io, false>(rows);
    lg_each_pair<Io>([&](u32 row, u32 k) {
      const Mirrored<C> bins = lg_untangle<Io>(row, k);
      rows.store(row, k, bins.low);
      if (2 * k < Io::N) rows.store(row, Io::N - k, bins.high);
      if (Io::COUNT > Io::N + 1 && k) {
        rows.store(row, 2 * Io::N - k, lg_conj(bins.low));
        if (2 * k < Io::N) rows.store(row, Io::N + k, lg_conj(bins.high));
      }
    });
  } else {
    lg_transform<Io, false, false>(typename Io::Passes(), rows, [&](u32 row, u32 k, C bin) { rows.store(row, k, bin); });
  }
}

// 2 N real values from their N + 1 bins.
template <class Io>
LG_FN void lg_real_ifft(const Io io) {
  const Rows<Io> rows{io};
  lg_grid_dep_wait();
  lg_each_pair<Io>([&](u32 row, u32 k) { lg_tangle<Io>(row, k, {rows(row, k), rows(row, Io::N - k)}); });
  lg_invert_kept<Io, false>([&](u32 row, u32 j, typename Io::C value) { rows.store_reals(row, j, value); });
}

// The inverse transform of the product of a row's transform and a spectrum.
template <class Io>
LG_FN void lg_circular(const Io io) {
  typedef typename Io::C C;
  const Rows<Io> rows{io};
  const auto filtered = [&](u32 row, u32 k, C bin) {
    C gain[1];
    io.load_spectrum(rows.source(row), k, gain);
    return lg_cmul(bin, gain[0]);
  };
  lg_grid_dep_wait();
  if constexpr (Io::PAIRED) {
    lg_transform_and_keep<Io, false>(rows);
    lg_each_pair<Io>([&](u32 row, u32 k) {
      const Mirrored<C> bins = lg_untangle<Io>(row, k);
      lg_tangle<Io>(row, k, {filtered(row, k, bins.low), filtered(row, Io::N - k, bins.high)});
    });
    lg_invert_kept<Io, false>([&](u32 row, u32 j, C value) { rows.store_reals(row, j, value); });
  } else {
    const auto keep = [&](u32 row, u32 k, C bin) { lg_kept<Io>(row, k) = lg_conj(filtered(row, k, bin)); };
    lg_transform<Io, false, true>(typename Io::Passes(), rows, keep);
    lg_invert_kept<Io, false>([&](u32 row, u32 j, C value) { rows.store(row, j, value); });
  }
}
