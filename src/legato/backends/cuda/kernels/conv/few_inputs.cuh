// Convolution from one or a few channels by FMA: a GEMM with a short K, whose time is that of storing its result.
//
// A block puts the im2col matrix of its positions, and the filters of its output channels, in shared memory.
// A thread then computes 8 positions by 8 channels. Of these two axes the major one is contiguous in the
// result, and there a thread's vectors are interleaved with those of its neighbours, so that stores coalesce.
//
// Every problem is given two spatial axes, whose positions are numbered as one. A dgrad has no stride.
//
// Requires: one group, with a multiple of 8 output channels.
#pragma once
#include "prelude.cuh"

namespace lg::conv_few_inputs {

// One axis of a block's tile, which THREADS share in vectors of WIDTH.
template <int THREADS, int WIDTH>
struct Side {
  static constexpr int SIZE = 8 * THREADS;
  // Where element `e` of a thread lies along the axis.
  static LG_FN int place(int thread, int e) { return (e / WIDTH * THREADS + thread) * WIDTH + e % WIDTH; }
  // What has this place in shared memory, which holds the first four elements of each thread and then the rest.
  static LG_FN int owner(u32 slot) { return place(slot / 4 % THREADS, slot / (4 * THREADS) * 4 + slot % 4); }
  static LG_FN void read(f32 (&out)[8], const f32* line, int thread) {
    const Pack<f32, 4> halves[] = {lg_load<f32, 4>(line + 4 * thread), lg_load<f32, 4>(line + 4 * (THREADS + thread))};
    memcpy(out, halves, sizeof out);
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Out0 Out;
  constexpr bool ACROSS = Out::ACROSS;
  constexpr int WIDTH = Out::WIDTH, K = Io::TAPS0 * Io::TAPS1 * Io::CHANNELS, THREADS = Io::DOWN * Io::ABREAST;
  typedef Side<Io::DOWN, ACROSS ? WIDTH : 8> Positions;
  typedef Side<Io::ABREAST, ACROSS ? 8 : WIDTH> Channels;
  constexpr int SHARERS = (Io::OUT_CHANNELS + Channels::SIZE - 1) / Channels::SIZE;
  f32* const patches = (f32*)smem;
  f32* const filters = patches + K * Positions::SIZE;
  const idx positions = io.count0() * io.count1();
  const uidx tiles = (uidx)(positions + Positions::SIZE - 1) / Positions::SIZE;
  const idx image = tile / SHARERS / tiles, top = tile / SHARERS % tiles * Positions::SIZE, left = tile % SHARERS * Channels::SIZE;

  lg_grid_dep_wait();
  // Indices are clamped, so that no branch separates the loads.
  constexpr int WEIGHTS = K * Channels::SIZE, EACH = (WEIGHTS + THREADS - 1) / THREADS;
  f32 weights[EACH][1];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const u32 at = lg_min(i * THREADS + threadIdx.x, WEIGHTS - 1u), k = at / Channels::SIZE, tap = k / Io::CHANNELS;
    const idx channel = lg_min(left + Channels::owner(at % Channels::SIZE), (idx)Io::OUT_CHANNELS - 1);
    io.w(channel, tap / Io::TAPS1, tap % Io::TAPS1, k % Io::CHANNELS, weights[i]);
  }
#pragma unroll 2
  for (u32 slot = threadIdx.x; slot < Positions::SIZE; slot += THREADS) {
    const uidx position = lg_min(top + Positions::owner(slot), positions - 1);
    const idx y = position / (uidx)io.count1() * Io::STRIDE0, x = position % (uidx)io.count1() * Io::STRIDE1;
    constexpr int SIGN = Io::TRANSPOSED ? -1 : 1;
    f32 inputs[K] = {};
    if (io.size0() && io.size1()) {
#pragma unroll
      for (int k = 0; k < K; ++k) {
        const idx row = y + SIGN * (k / Io::CHANNELS / Io::TAPS1 * Io::DILATION0 - Io::BEFORE0);
        const idx column = x + SIGN * (k / Io::CHANNELS % Io::TAPS1 * Io::DILATION1 - Io::BEFORE1);
        const bool has_row = (uidx)row < (uidx)io.size0(), has_column = (uidx)column < (uidx)io.size1();
        f32 value[1];
        io.x(image, has_row ? row : 0, has_column ? column : 0, k % Io::CHANNELS, value);
        inputs[k] = has_row && has_column ? value[0] : 0;
      }
    }
#pragma unroll
    for (int k = 0; k < K; ++k) patches[k * Positions::SIZE + slot] = inputs[k];
  }
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    if (i * THREADS + threadIdx.x < WEIGHTS) filters[i * THREADS + threadIdx.x] = weights[i][0];
  __syncthreads();

  const int down = ACROSS ? threadIdx.x % Io::DOWN : threadIdx.x / Io::ABREAST;
  const int abreast = ACROSS ? threadIdx.x / Io::DOWN : threadIdx.x % Io::ABREAST;
  // By the minor axis and then the major.
  f32 acc[8][8] = {};
#pragma unroll 4
  for (int k = 0; k < K; ++k) {
    f32 x[8], w[8];
    Positions::read(x, patches + k * Positions::SIZE, down), Channels::read(w, filters + k * Channels::SIZE, abreast);
#pragma unroll
    for (int i = 0; i < 64; ++i) acc[i / 8][i % 8] = fmaf(x[ACROSS ? i % 8 : i / 8], w[ACROSS ? i / 8 : i % 8], acc[i / 8][i % 8]);
  }

  const idx minor = ACROSS ? left + 8 * abreast : top + 8 * down, minors = ACROSS ? Io::OUT_CHANNELS : positions;
  if (minor >= minors) return;
#pragma unroll
  for (int e = 0; e < 8; e += WIDTH) {
    const uidx major = ACROSS ? top + Positions::place(down, e) : left + Channels::place(abreast, e);
    if (major >= (uidx)(ACROSS ? positions : Io::OUT_CHANNELS)) break;
    constexpr int BATCH = sizeof(Out) <= 4 ? 8 : sizeof(Out) <= 16 ? 4 : 2;
#pragma unroll
    for (int base = 0; base < 8; base += BATCH) {
      Out held[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const idx line = ACROSS ? minor + base + i : lg_min(minor + base + i, minors - 1);
        io.fetch_early(held[i], image, line, major / WIDTH), io.fetch(held[i], image, line, major / WIDTH);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (ACROSS || minor + base + i < minors) io.store(held[i], image, minor + base + i, major / WIDTH, (const f32(&)[WIDTH])acc[base + i][e]);
    }
  }
}

}  // namespace lg::conv_few_inputs
