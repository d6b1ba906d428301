// The fused STFT and mel spectrogram, and its gradients, with no frame or spectrum in global memory.
//
// A block takes a tile of ROWS frames of 2 N samples, HOP apart. It copies their samples to shared
// memory once and transforms them there. In the other steps neighbouring threads have neighbouring
// frames, so they use the same filter weight. The gradients transform the frames again.
//
// Requires: ROWS is a power of two up to 128, and HOP is at most 2 N.
// Row m of the bands is the range of bins in which filter m is not zero,
// and row MELS + k the range of filters that are not zero at bin k. Shared memory from SPARE
// values on is free of the transform, and of a tile's cotangents.
#pragma once
#include "fft/stockham.cuh"

namespace lg::mel {

template <class Io>
struct Frames {
  typedef typename Io::C C;
  typedef decltype(C::re) T;
  static constexpr int SPAN = (Io::ROWS - 1) * Io::HOP + 2 * Io::N;
  static constexpr int WIDTH = Io::ROWS < 4 ? Io::ROWS : 4;
  const Io& io;
  char* const smem;
  const idx clip, number;

  LG_FN Frames(const Io& io, idx tile, char* smem) : io(io), smem(smem), clip((uidx)tile / io.tiles()), number((uidx)tile % io.tiles()) {}
  LG_FN idx frame(u32 row) const { return number * Io::ROWS + row; }

  LG_FN C tapered(C samples, u32 j) const {
    T window[2];
    io.load_window(j, window);
    return {samples.re * window[0], samples.im * window[1]};
  }

  // A thread's part of the tile's samples.
  struct Samples { T at[(SPAN + Io::THREADS - 1) / Io::THREADS][1]; };

  LG_FN Samples fetch() const {
    Samples own;
#pragma unroll
    for (int at = 0; at < SPAN; at += Io::THREADS)
      io.load_sample(clip, lg_min(frame(0) * Io::HOP + at + threadIdx.x, io.samples() - 1), own.at[at / Io::THREADS]);
    return own;
  }

  // Keeps the transform of each frame, for lg_untangle.
  LG_FN void transform(const Samples& own) const {
    T* const samples = (T*)smem;
#pragma unroll
    for (int at = 0; at < SPAN; at += Io::THREADS)
      if (at + Io::THREADS <= SPAN || at + threadIdx.x < SPAN) samples[at + threadIdx.x] = own.at[at / Io::THREADS][0];
    __syncthreads();
    lg_transform_and_keep<Io, true>(smem, [&](u32 row, u32 j, int offset) {
      const T* const pair = samples + row * Io::HOP + 2 * (j + offset);
      return tapered(Io::HOP % 2 ? C{pair[0], pair[1]} : *reinterpret_cast<const C*>(pair), j + offset);
    });
  }

  static LG_FN T energy(C bin) { return fma(bin.re, bin.re, bin.im * bin.im); }

  // Leaves the magnitudes, to the power, at the start of the buffer as [N + 1][ROWS].
  LG_FN const T* find_powers() const {
    const auto power = [&](C bin) {
      return Io::POWER == 2 ? energy(bin) : Io::POWER == 1 ? sqrt(energy(bin)) : pow(energy(bin), (T)Io::HALF_POWER);
    };
    constexpr int PAIRS = Io::N / 2 + 1;
    Mirrored<T> found[(Io::ROWS * PAIRS + Io::THREADS - 1) / Io::THREADS];
    T* const powers = (T*)smem;
    transform(fetch());
    lg_for_each<Io, PAIRS, true>([&](int round, u32 row, u32 k) {
      const Mirrored<C> bins = lg_untangle<Io>(smem, row, k);
      found[round] = {power(bins.low), power(bins.high)};
    });
    __syncthreads();
    lg_for_each<Io, PAIRS, true>([&](int round, u32 row, u32 k) {
      powers[k * Io::ROWS + row] = found[round].low;
      powers[(Io::N - k) * Io::ROWS + row] = found[round].high;
    });
    __syncthreads();
    return powers;
  }

  // Puts the cotangents of COUNT mels from `first` in shared memory, as [COUNT][ROWS].
  template <int COUNT>
  LG_FN void stage_cotangents(T* staged, int first) const {
#pragma unroll 8
    for (u32 start = 0; start < COUNT * Io::ROWS; start += Io::THREADS) {
      const u32 item = start + threadIdx.x;
      const idx at = frame(item % Io::ROWS);
      T value[1];
      io.load_cotangent(clip, lg_min(first + item / Io::ROWS, Io::MELS - 1), lg_min(at, io.frames() - 1), value);
      if (item < COUNT * Io::ROWS) staged[item] = at < io.frames() ? value[0] : 0;
    }
  }

  // A banded matmul. For each of COUNT bands from `first`, and each vector of WIDTH frames, calls
  // take(band, row, sums) with the sums over the band of weight(band, i) * values[i][frame].
  template <int COUNT, int AHEAD, class Weight, class Take>
  LG_FN void sum_bands(int first, const T* values, Weight weight, Take take) const {
    constexpr int VECS = Io::ROWS / WIDTH, ROUNDS = (COUNT * VECS + Io::THREADS - 1) / Io::THREADS;
    const u32 row = threadIdx.x % VECS * WIDTH;
#pragma unroll(ROUNDS > 6 ? 2 : ROUNDS)
    for (int round = 0; round < ROUNDS; ++round) {
      const u32 band = (round * Io::THREADS + threadIdx.x) / VECS;
      i32 ends[2];
      io.load_band(first + min(band, COUNT - 1u), 0, ends);
      Pack<T, WIDTH> sums = {};
#pragma unroll 1
      for (int i = ends[0]; i < ends[1]; i += AHEAD) {
        T weights[AHEAD];
#pragma unroll
        for (int k = 0; k < AHEAD; ++k)
          if (k == 0 || i + k < ends[1]) weights[k] = weight(min(band, COUNT - 1u), i + k);
#pragma unroll
        for (int k = 0; k < AHEAD; ++k) {
          if (k && i + k >= ends[1]) continue;
          const Pack<T, WIDTH> vec = lg_load<T, WIDTH>(values + (i + k) * Io::ROWS + row);
#pragma unroll
          for (int e = 0; e < WIDTH; ++e) sums.at[e] = fma(weights[k], vec.at[e], sums.at[e]);
        }
      }
      if (band < COUNT) take(band, row, sums);
    }
  }

  LG_FN T weight(int mel, int k) const {
    T value[1];
    io.load_filter(mel, k, value);
    return value[0];
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  const Frames<Io> frames(io, tile, smem);
  lg_grid_dep_wait();
  frames.template sum_bands<Io::MELS, 4>(
      0, frames.find_powers(), [&](u32 mel, int k) { return frames.weight(mel, k); },
      [&](u32 mel, u32 row, const Pack<typename Frames<Io>::T, Frames<Io>::WIDTH>& sums) {
#pragma unroll
        for (int e = 0; e < frames.WIDTH; ++e)
          if (frames.frame(row + e) < io.frames()) io.store(frames.clip, mel, frames.frame(row + e), sums.at[e]);
      });
}

}  // namespace lg::mel

namespace lg::mel_to_samples {
using mel::Frames;

// The gradient of each tile's own samples. Neighbouring tiles overlap, and are added afterwards.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::C C;
  typedef typename Frames<Io>::T T;
  const Frames<Io> frames(io, tile, smem);
  lg_grid_dep_wait();
  const auto samples = frames.fetch();
  T *const cotangents = (T*)smem, *const of_powers = cotangents + Io::SPARE;
  frames.template stage_cotangents<Io::MELS>(cotangents, 0);
  __syncthreads();
  frames.template sum_bands<Io::N + 1, 2>(
      Io::MELS, cotangents, [&](u32 k, int mel) { return frames.weight(mel, k); },
      [&](u32 k, u32 row, const Pack<T, Frames<Io>::WIDTH>& sums) { lg_store(of_powers + k * Io::ROWS + row, sums); });
  __syncthreads();
  frames.transform(samples);

  lg_each_pair<Io>([&](u32 row, u32 k) {
    const auto gradient = [&](u32 bin, C value) {
      const T energy = frames.energy(value), half = Io::HALF_POWER, arriving = of_powers[bin * Io::ROWS + row];
      const T slope = Io::POWER == 2 ? 1 : energy == 0 ? 0 : half * (Io::POWER == 1 ? rsqrt(energy) : pow(energy, half - 1));
      // The inverse counts every bin but the first and the last twice.
      return lg_scale(value, k ? arriving * slope : 2 * arriving * slope);
    };
    const Mirrored<C> bins = lg_untangle<Io>(smem, row, k);
    lg_tangle<Io>(smem, row, k, {gradient(k, bins.low), gradient(Io::N - k, bins.high)});
  });
  lg_invert_kept<Io, true>(smem, [&](u32 row, u32 j, C value) { lg_kept<Io>(smem, row, j) = frames.tapered(value, j + lg_unknown_zero()); });

  // With an even hop, each sample's neighbour is in the same frames.
  constexpr int STEP = 2 - Io::HOP % 2;
  const u32 live = lg_min(Io::ROWS, io.frames() - frames.frame(0));
#pragma unroll 2
  for (u32 at = threadIdx.x * STEP; at < frames.SPAN; at += Io::THREADS * STEP) {
    Pack<T, STEP> sums = {};
#pragma unroll 8
    for (u32 back = 0; back < (2 * Io::N + Io::HOP - 1) / Io::HOP; ++back) {
      const u32 row = at / Io::HOP - back, place = at % Io::HOP + back * Io::HOP;
      const auto part = lg_load<T, STEP>((T*)smem + row * 2 * Io::PITCH + place, row < live && place < 2 * Io::N);
#pragma unroll
      for (int e = 0; e < STEP; ++e) sums.at[e] += part.at[e];
    }
#pragma unroll
    for (int e = 0; e < STEP; ++e) io.store(frames.clip, frames.number, at + e, sums.at[e]);
  }
}

}  // namespace lg::mel_to_samples

namespace lg::mel_to_filters {
using mel::Frames;

// The gradient of the filters, summed over each group of consecutive tiles. A block takes one group
// and CHUNK mels, and a thread all of those for a few bins.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Frames<Io>::T T;
  constexpr int CHUNK = Io::CHUNK, CHUNKS = (Io::MELS + CHUNK - 1) / CHUNK, BINS = Io::N / Io::THREADS + 1;
  const idx group = tile / CHUNKS;
  const int first = tile % CHUNKS * CHUNK;
  T* const cotangents = (T*)smem + Io::SPARE;
  T sums[CHUNK][BINS] = {};
  lg_grid_dep_wait();
  for (idx number = group * io.each(); number < lg_min((group + 1) * io.each(), io.all_tiles()); ++number) {
    const Frames<Io> frames(io, number, smem);
    __syncthreads();
    frames.template stage_cotangents<CHUNK>(cotangents, first);
    const T* const powers = frames.find_powers();
    for (int row = 0; row < Io::ROWS && frames.frame(row) < io.frames(); ++row) {
#pragma unroll
      for (int b = 0; b < BINS; ++b) {
        const T power = powers[lg_min(b * Io::THREADS + threadIdx.x, Io::N) * Io::ROWS + row];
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

}  // namespace lg::mel_to_filters
