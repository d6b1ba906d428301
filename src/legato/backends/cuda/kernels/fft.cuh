// The first BINS bins of the forward DFT of rows of length N, each of which stays on the chip.
//
// A block takes ROWS rows. It makes one Stockham pass for each radix, between two buffers in shared
// memory; a thread takes one butterfly at a time. The first pass reads through the load functor, and
// the last writes through the store functor.
//
// Requires: the radices multiply to N, and root(k) is exp(-2 pi i k / N).

template <class C> LG_FN C lg_cadd(C a, C b) { return {a.re + b.re, a.im + b.im}; }
template <class C> LG_FN C lg_csub(C a, C b) { return {a.re - b.re, a.im - b.im}; }
template <class C> LG_FN C lg_cmul(C a, C b) {
  return {fma(a.re, b.re, -a.im * b.im), fma(a.re, b.im, a.im * b.re)};
}

LG_FN c64 lg_as_complex(f32 x) { return {x, 0}; }
LG_FN c128 lg_as_complex(f64 x) { return {x, 0}; }
template <class C> LG_FN C lg_as_complex(C x) { return x; }

// The DFT of R values, in place.
template <class Io, int R, class C>
LG_FN void lg_butterfly(C (&v)[R]) {
  if constexpr (R == 2) {
    const C sum = lg_cadd(v[0], v[1]);
    v[1] = lg_csub(v[0], v[1]);
    v[0] = sum;
  } else if constexpr (R == 4) {
    const C a = lg_cadd(v[0], v[2]), b = lg_csub(v[0], v[2]), c = lg_cadd(v[1], v[3]);
    const C d = {v[1].im - v[3].im, v[3].re - v[1].re};  // -i (v1 - v3)
    v[0] = lg_cadd(a, c), v[1] = lg_cadd(b, d), v[2] = lg_csub(a, c), v[3] = lg_csub(b, d);
  } else if constexpr (R > 1) {
    // An odd radix. Bins k and R - k share their cosine terms, and their sine terms differ in sign.
    C sums[R / 2], differences[R / 2];
    const C first = v[0];
#pragma unroll
    for (int j = 1; j <= R / 2; ++j) {
      sums[j - 1] = lg_cadd(v[j], v[R - j]);
      differences[j - 1] = lg_csub(v[j], v[R - j]);
      v[0] = lg_cadd(v[0], sums[j - 1]);
    }
#pragma unroll
    for (int k = 1; k <= R / 2; ++k) {
      C even = first, odd = {0, 0};
#pragma unroll
      for (int j = 1; j <= R / 2; ++j) {
        const C w = Io::root(j * k % R * (Io::N / R));
        even = {fma(w.re, sums[j - 1].re, even.re), fma(w.re, sums[j - 1].im, even.im)};
        odd = {fma(-w.im, differences[j - 1].im, odd.re), fma(w.im, differences[j - 1].re, odd.im)};
      }
      v[k] = lg_cadd(even, odd);
      v[R - k] = lg_csub(even, odd);
    }
  }
}

// Joins transforms of length DONE into ones R times as long, then goes on with the other radices.
template <class Io, int DONE, int R, int... REST, class C>
LG_FN void lg_fft_passes(const Io& io, C* from, C* to) {
  constexpr int N = Io::N, BUTTERFLIES = N / R;
  for (int item = threadIdx.x; item < Io::ROWS * BUTTERFLIES; item += Io::THREADS) {
    const int local = item / BUTTERFLIES, j = item % BUTTERFLIES, k = j % DONE;
    const idx row = (idx)blockIdx.x * Io::ROWS + local;
    if (row >= io.rows()) break;
    C v[R];
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if constexpr (DONE == 1) {
        typename Io::Input x[1];
        io.load(row, j + r * BUTTERFLIES, x);
        v[r] = lg_as_complex(x[0]);
      } else {
        v[r] = from[local * N + j + r * BUTTERFLIES];
        if (r) v[r] = lg_cmul(v[r], Io::root(r * k * (BUTTERFLIES / DONE)));
      }
    }
    lg_butterfly<Io>(v);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const int bin = (j - k) * R + k + r * DONE;
      if constexpr (sizeof...(REST) > 0) to[local * N + bin] = v[r];
      else if (bin < Io::BINS) io.store(row, bin, v[r]);
    }
  }
  if constexpr (sizeof...(REST) > 0) {
    __syncthreads();
    lg_fft_passes<Io, DONE * R, REST...>(io, to, from);
  }
}

template <int... RADICES> struct Radices {};

template <class Io, int... RADICES>
LG_FN void lg_fft_rows(const Io& io, Radices<RADICES...>) {
  __shared__ decltype(Io::root(0)) buffers[2][Io::ROWS * Io::N];
  lg_fft_passes<Io, 1, RADICES...>(io, buffers[0], buffers[1]);
}

template <class Io>
LG_FN void lg_fft(const Io io) {
  lg_wait();
  lg_fft_rows(io, typename Io::Passes());
}
