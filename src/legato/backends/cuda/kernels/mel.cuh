// Mel energies of a waveform, and their gradients, with no frame or spectrum in global memory.
//
// A block takes a tile of ROWS frames of 2 N samples, HOP apart. It copies their samples to shared
// memory once and transforms them there. In the other steps neighbouring threads have neighbouring
// frames, so they use the same filter weight. The gradients transform the frames again.
//
// Requires: HOP is at most 2 N. Row m of the bands is the range of bins in which filter m is not zero,
// and row MELS + k the range of filters that are not zero at bin k.

template <class Io>
struct Tile {
  typedef typename Io::C C;
  typedef decltype(C::re) T;
  static constexpr int SPAN = (Io::ROWS - 1) * Io::HOP + 2 * Io::N;
  const Io& io;
  const idx clip, number;

  LG_FN Tile(const Io& io, idx tile) : io(io), clip((uidx)tile / io.tiles()), number((uidx)tile % io.tiles()) {}
  LG_FN idx frame(u32 row) const { return number * Io::ROWS + row; }

  LG_FN C tapered(C samples, u32 j) const {
    T window[2];
    io.load_window(j, window);
    return {samples.re * window[0], samples.im * window[1]};
  }

  // Keeps the transform of each frame, for lg_untangle.
  LG_FN void transform() const {
    T* const samples = lg_shared<T>();
    constexpr int ROUNDS = (SPAN + Io::THREADS - 1) / Io::THREADS;
    T staged[ROUNDS][1];
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      io.load_sample(clip, lg_min(frame(0) * Io::HOP + round * Io::THREADS + threadIdx.x, io.samples() - 1), staged[round]);
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int at = round * Io::THREADS + threadIdx.x;
      if (round < ROUNDS - 1 || at < SPAN) samples[at] = staged[round][0];
    }
    __syncthreads();
    lg_transform_and_keep<Io, true>([&](u32 row, u32 j, int offset) {
      const T* const pair = samples + row * Io::HOP + 2 * (j + offset);
      return tapered(Io::HOP % 2 ? C{pair[0], pair[1]} : *reinterpret_cast<const C*>(pair), j + offset);
    });
  }

  static LG_FN T energy(C bin) { return fma(bin.re, bin.re, bin.im * bin.im); }

  // Leaves the magnitude of each bin, to the power, in the real part of its place.
  LG_FN void find_powers() const {
    const auto power = [&](C bin) {
      return Io::POWER == 2 ? energy(bin) : Io::POWER == 1 ? sqrt(energy(bin)) : pow(energy(bin), (T)Io::HALF_POWER);
    };
    transform();
    lg_each_pair<Io>([&](u32 row, u32 k) {
      const Mirrored<C> bins = lg_untangle<Io>(row, k);
      lg_kept<Io>(row, k).re = power(bins.low);
      lg_kept<Io>(row, Io::N - k).re = power(bins.high);
    });
    __syncthreads();
  }

  // The cotangents of COUNT mels from `first`, as [COUNT][ROWS] after the transform's buffer.
  template <int COUNT>
  LG_FN const T* stage_cotangents(int first) const {
    T* const staged = reinterpret_cast<T*>(lg_shared<C>() + Io::BUFFER);
#pragma unroll 4
    for (u32 item = threadIdx.x; item < COUNT * Io::ROWS; item += Io::THREADS) {
      const idx at = frame(item % Io::ROWS);
      T value[1];
      io.load_cotangent(clip, lg_min(first + item / Io::ROWS, Io::MELS - 1), lg_min(at, io.frames() - 1), value);
      staged[item] = at < io.frames() ? value[0] : 0;
    }
    return staged;
  }

  LG_FN T weight(int mel, int k) const {
    T value[1];
    io.load_filter(mel, k, value);
    return value[0];
  }
};

template <class Io>
LG_FN void lg_mel(const Io io) {
  const Tile<Io> tile(io, blockIdx.x);
  lg_wait();
  tile.find_powers();
  for (u32 item = threadIdx.x; item < Io::MELS * Io::ROWS; item += Io::THREADS) {
    const u32 row = item % Io::ROWS, mel = item / Io::ROWS;
    i32 band[2];
    io.load_band(mel, 0, band);
    typename Tile<Io>::T sum = 0;
#pragma unroll 2
    for (int k = band[0]; k < band[1]; ++k) sum = fma(tile.weight(mel, k), lg_kept<Io>(row, k).re, sum);
    if (tile.frame(row) < io.frames()) io.store(tile.clip, mel, tile.frame(row), sum);
  }
}

// The gradient of each tile's own samples. Neighbouring tiles overlap, and are added afterwards.
template <class Io>
LG_FN void lg_mel_to_samples(const Io io) {
  typedef typename Io::C C;
  typedef typename Tile<Io>::T T;
  const Tile<Io> tile(io, blockIdx.x);
  lg_wait();
  const T* const cotangents = tile.template stage_cotangents<Io::MELS>(0);
  tile.transform();

  lg_each_pair<Io>([&](u32 row, u32 k) {
    // The inverse counts every bin but the first and last twice.
    const T share = k ? 1 : 2;
    const auto gradient = [&](u32 k, C bin) {
      i32 band[2];
      io.load_band(Io::MELS + k, 0, band);
      T sum = 0;
#pragma unroll 1
      for (int mel = band[0]; mel < band[1]; ++mel) sum = fma(tile.weight(mel, k), cotangents[mel * Io::ROWS + row], sum);
      const T energy = tile.energy(bin), half = Io::HALF_POWER;
      const T slope = Io::POWER == 2 ? 1 : energy == 0 ? 0 : half * (Io::POWER == 1 ? rsqrt(energy) : pow(energy, half - 1));
      return lg_scale(bin, sum * slope * share);
    };
    const Mirrored<C> bins = lg_untangle<Io>(row, k);
    lg_tangle<Io>(row, k, {gradient(k, bins.low), gradient(Io::N - k, bins.high)});
  });
  lg_invert_kept<Io, true>([&](u32 row, u32 j, C value) { lg_kept<Io>(row, j) = tile.tapered(value, j); });

#pragma unroll 2
  for (u32 at = threadIdx.x; at < tile.SPAN; at += Io::THREADS) {
    T sum = 0;
#pragma unroll 8
    for (u32 back = 0; back < (2 * Io::N + Io::HOP - 1) / Io::HOP; ++back) {
      const u32 row = at / Io::HOP - back, place = at % Io::HOP + back * Io::HOP;
      if (row < Io::ROWS && place < 2 * Io::N) sum += lg_shared<T>()[row * 2 * Io::PITCH + place];
    }
    io.store(tile.clip, tile.number, at, sum);
  }
}

// The gradient of the filters, summed over each group of consecutive tiles. A block takes one group
// and CHUNK mels, and a thread all of those for a few bins.
template <class Io>
LG_FN void lg_mel_to_filters(const Io io) {
  typedef typename Tile<Io>::T T;
  constexpr int CHUNK = Io::CHUNK, CHUNKS = (Io::MELS + CHUNK - 1) / CHUNK, BINS = Io::N / Io::THREADS + 1;
  const idx group = blockIdx.x / CHUNKS;
  const int first = blockIdx.x % CHUNKS * CHUNK;
  T sums[CHUNK][BINS] = {};
  lg_wait();
  for (idx number = group * io.each(); number < lg_min((group + 1) * io.each(), io.all_tiles()); ++number) {
    const Tile<Io> tile(io, number);
    __syncthreads();
    const T* const cotangents = tile.template stage_cotangents<CHUNK>(first);
    tile.find_powers();
    for (int row = 0; row < Io::ROWS && tile.frame(row) < io.frames(); ++row) {
#pragma unroll
      for (int b = 0; b < BINS; ++b) {
        const T power = lg_kept<Io>(row, lg_min(b * Io::THREADS + threadIdx.x, Io::N)).re;
#pragma unroll
        for (int m = 0; m < CHUNK; ++m) sums[m][b] = fma(cotangents[m * Io::ROWS + row], power, sums[m][b]);
      }
    }
  }
#pragma unroll
  for (int m = 0; m < CHUNK; ++m)
#pragma unroll
    for (int b = 0; b < BINS; ++b)
      if (const int k = b * Io::THREADS + threadIdx.x; first + m < Io::MELS && k <= Io::N) io.store(group, first + m, k, sums[m][b]);
}
