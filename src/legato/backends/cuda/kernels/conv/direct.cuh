// Direct convolution by FMA, for groups with few output channels: depthwise, or down to one channel.
//
// A block stages a window of the input in shared memory as float32, so that a prologue runs once for an
// element, in whichever order is contiguous in memory. A thread takes one input channel, its lane, and a
// run of RUN positions in a row. Lanes are neighbouring threads, and the pitch of a channel is odd, so no
// stride or dilation makes them meet in a bank. The unrolled taps share their loads of the window.
//
// Every problem is given two spatial axes. A block has LANES * RUNS * ROWS threads.
#pragma once
#include "prelude.cuh"

namespace lg::direct {

// A box of an array [image, row, column, channel] in shared memory, and how a block moves it. Its lines
// run along the columns if ACROSS, and else along the channels. ALONG threads share one, in WIDTHs.
template <int CHANNELS, int ROWS, int COLUMNS_, int WIDTH_, bool ACROSS, int ALONG, int THREADS>
struct Box {
  static constexpr int COLUMNS = COLUMNS_, WIDTH = WIDTH_, PITCH = ROWS * COLUMNS | 1, SIZE = CHANNELS * PITCH;
  static constexpr int LINES = ROWS * (ACROSS ? CHANNELS : COLUMNS), VECS = (ACROSS ? COLUMNS : CHANNELS) / WIDTH;
  static constexpr int DOWN = THREADS / ALONG, PER_LINE = (VECS + ALONG - 1) / ALONG;
  static constexpr int ITEMS = (LINES + DOWN - 1) / DOWN * PER_LINE;
  // From one element of a vector to the next, in shared memory and in channels.
  static constexpr int STEP = ACROSS ? 1 : PITCH, CHANNEL_STEP = !ACROSS;

  // Where the box starts in the array, and where the array ends.
  idx image, top, left, first, height, width, end;

  struct Item {
    int channel, position;
    bool in_box, in_array;
    // The arguments of a functor. They are clamped, so that no branch separates the loads.
    idx a, b, c;
  };

  LG_FN Item item(int number) const {
    const int down = number / PER_LINE * DOWN, along = number % PER_LINE * ALONG;
    const u32 line = down + threadIdx.x / ALONG, vec = along + threadIdx.x % ALONG;
    const int channel = ACROSS ? line % CHANNELS : vec * WIDTH;
    const int row = ROWS == 1 ? 0 : line / (ACROSS ? CHANNELS : COLUMNS);
    const int column = ACROSS ? vec * WIDTH : ROWS == 1 ? line : line % COLUMNS;
    const bool in_box = (down + DOWN <= LINES || line < LINES) && (along + ALONG <= VECS || vec < VECS);
    const bool has_row = (uidx)(top + row) < (uidx)height, has_column = (uidx)(left + column) < (uidx)width;
    const bool has_channel = first + channel < end;
    const uidx h = has_row ? top + row : 0, w = has_column ? left + column : 0, c = has_channel ? first + channel : first;
    const bool in_array = has_row && has_column && has_channel;
    if (ACROSS) return {channel, row * COLUMNS + column, in_box, in_array, (idx)c, (idx)h, (idx)(w / WIDTH)};
    return {channel, row * COLUMNS + column, in_box, in_array, (idx)h, (idx)w, (idx)(c / WIDTH)};
  }

  // Fills the box, with zeros beyond the array.
  template <class Load>
  LG_FN void stage(f32* to, Load load) const {
    constexpr int BATCHES = (ITEMS * WIDTH + 39) / 40, BATCH = (ITEMS + BATCHES - 1) / BATCHES;
    if (height == 0 || width == 0) {
      for (int i = threadIdx.x; i < SIZE; i += THREADS) to[i] = 0;
      return;
    }
#pragma unroll
    for (int base = 0; base < ITEMS; base += BATCH) {
      f32 values[BATCH][WIDTH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (const Item at = item(base + i); base + i < ITEMS) load(image, at.a, at.b, at.c, values[i]);
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (const Item at = item(base + i); base + i < ITEMS && at.in_box) {
#pragma unroll
          for (int e = 0; e < WIDTH; ++e) to[at.channel * PITCH + at.position + e * STEP] = at.in_array ? values[i][e] : 0;
        }
    }
  }

  // Stores value(channel, position) for each element of the box that is in the array.
  template <class Io, class Value>
  LG_FN void store(const Io& io, Value value) const {
    constexpr int BATCH = WIDTH > 2 ? 2 : 8;
#pragma unroll
    for (int base = 0; base < ITEMS; base += BATCH) {
      typename Io::Out0 held[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (const Item at = item(base + i); base + i < ITEMS)
          io.fetch_early(held[i], image, at.a, at.b, at.c), io.fetch(held[i], image, at.a, at.b, at.c);
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (const Item at = item(base + i); base + i < ITEMS && at.in_box && at.in_array) {
          f32 values[WIDTH];
#pragma unroll
          for (int e = 0; e < WIDTH; ++e) values[e] = value(at.channel + e * CHANNEL_STEP, at.position + e * ACROSS);
          io.store(held[i], image, at.a, at.b, at.c, values);
        }
    }
  }
};

// A block's lanes hold TOGETHER whole groups, or one of the CHUNKS of a wider group.
template <class Io>
struct Lanes {
  static constexpr int PER_GROUP = Io::CHANNELS < Io::LANES ? Io::CHANNELS : Io::LANES, TOGETHER = Io::LANES / PER_GROUP;
  static constexpr int CHUNKS = (Io::CHANNELS + Io::LANES - 1) / Io::LANES, BLOCKS = (Io::GROUPS + TOGETHER - 1) / TOGETHER;
  static constexpr int THREADS = Io::LANES * Io::RUNS * Io::ROWS, COLUMNS = Io::RUNS * Io::RUN;

  static LG_FN int lane() { return threadIdx.x % Io::LANES; }
  static LG_FN int run() { return threadIdx.x / Io::LANES % Io::RUNS; }
  static LG_FN int row() { return Io::ROWS == 1 ? 0 : threadIdx.x / (Io::LANES * Io::RUNS); }
};

// COUNT taps of a row, for each output channel of the group. x[LEAD] is the input that the
// first tap would meet at the start of the run, if there were no padding.
template <class Io, int COUNT>
LG_FN void multiply(f32 (&acc)[Io::OUT_CHANNELS][Io::RUN], const f32* x, const f32* w) {
  // Taps that are whole strides apart meet the same inputs, so in this order few are in registers.
  constexpr int APART = Io::TRANSPOSED || COUNT < Io::STRIDE1 ? 1 : Io::STRIDE1, EACH = (COUNT + APART - 1) / APART;
#pragma unroll
  for (int i = 0; i < APART * EACH; ++i)
#pragma unroll
    for (int m = 0; m < Io::OUT_CHANNELS; ++m) {
      const int tap = i / EACH + i % EACH * APART;
      if (tap >= COUNT) continue;
      const f32 weight = w[m * Io::TAPS0 * Io::TAPS1 + tap];
#pragma unroll
      for (int r = 0; r < Io::RUN; ++r) {
        const int moved = tap * Io::DILATION1 - Io::BEFORE1;
        if (!Io::TRANSPOSED) acc[m][r] = fmaf(x[Io::LEAD + r * Io::STRIDE1 + moved], weight, acc[m][r]);
        else if ((r - moved) % Io::STRIDE1 == 0) acc[m][r] = fmaf(x[Io::LEAD + (r - moved) / Io::STRIDE1], weight, acc[m][r]);
      }
    }
}

}  // namespace lg::direct

namespace lg::conv_direct {
using namespace direct;

// Fprop, or dgrad if TRANSPOSED, in which a run is whole strides, so that each result's taps are known.
// The results pass through shared memory, where the lanes of a group are added up in order.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef Lanes<Io> My;
  typedef typename Io::Window Window;
  typedef typename Io::Results Results;
  constexpr int M = Io::OUT_CHANNELS, TAPS = Io::TAPS0 * Io::TAPS1, FILTER_PITCH = M * TAPS | 1;
  constexpr int S0 = Io::STRIDE0, S1 = Io::STRIDE1, UNROLLED = Io::UNROLLED;
  f32* const window = (f32*)smem;
  f32* const filters = window + Window::SIZE;

  const uidx abreast = (io.count1() + My::COLUMNS - 1) / My::COLUMNS, down = (io.count0() + Io::ROWS - 1) / Io::ROWS;
  const uidx rest = tile / My::BLOCKS;
  const idx group = tile % My::BLOCKS * My::TOGETHER, groups_end = lg_min(group + My::TOGETHER, (idx)Io::GROUPS);
  const idx left = rest % abreast * My::COLUMNS, top = rest / abreast % down * Io::ROWS, image = rest / abreast / down;
  const idx window_left = (Io::TRANSPOSED ? (idx)((uidx)left / S1) : left * S1) - Io::LEAD;
  const idx window_top = Io::TRANSPOSED ? lg_floordiv(top + Io::BEFORE0 - (Io::TAPS0 - 1) * Io::DILATION0 + S0 - 1, (idx)S0)
                                        : top * S0 - Io::BEFORE0;

  f32 acc[M][Io::RUN] = {};
  lg_grid_dep_wait();
#pragma unroll 1
  for (int chunk = 0; chunk < My::CHUNKS; ++chunk) {
    const idx first = group * Io::CHANNELS + chunk * Io::LANES, end = groups_end * Io::CHANNELS;
    constexpr int WEIGHTS = Io::LANES * M * TAPS, EACH = (WEIGHTS + My::THREADS - 1) / My::THREADS, EARLY = EACH < 8 ? EACH : 8;
    const auto weight = [&](int i) {
      const u32 at = i * My::THREADS + threadIdx.x, tap = at % TAPS;
      const uidx channel = first + at / (M * TAPS), live = channel < end ? channel : first;
      f32 value[1];
      io.w(live / Io::CHANNELS * M + at / TAPS % M, tap / Io::TAPS1, tap % Io::TAPS1, live % Io::CHANNELS, value);
      return channel < end ? value[0] : 0;
    };
    const auto keep = [&](int i, f32 value) {
      const u32 at = i * My::THREADS + threadIdx.x;
      if (at < WEIGHTS) filters[at + at / (M * TAPS) * (FILTER_PITCH - M * TAPS)] = value;
    };
    // These are under way while the window is staged.
    f32 early[EARLY];
#pragma unroll
    for (int i = 0; i < EARLY; ++i) early[i] = weight(i);
    if (chunk) __syncthreads();
    Window{image, window_top, window_left, first, io.size0(), io.size1(), end}.stage(
        window, [&](idx n, idx a, idx b, idx c, f32 (&out)[Window::WIDTH]) { io.x(n, a, b, c, out); });
#pragma unroll
    for (int i = 0; i < EARLY; ++i) keep(i, early[i]);
#pragma unroll 4
    for (int i = EARLY; i < EACH; ++i) keep(i, weight(i));
    __syncthreads();

    const f32* const mine = window + My::lane() * Window::PITCH + My::run() * (Io::TRANSPOSED ? Io::RUN / S1 : Io::RUN * S1);
#pragma unroll(TAPS <= 9 ? Io::TAPS0 : 1)
    for (int tap0 = 0; tap0 < Io::TAPS0; ++tap0) {
      int row = My::row() * S0 + tap0 * Io::DILATION0;
      if (Io::TRANSPOSED) {
        const u32 spread = top + My::row() + Io::BEFORE0 - tap0 * Io::DILATION0 - window_top * S0;
        if (S0 > 1 && (int)spread % S0) continue;
        row = spread / S0;
      }
      const f32* x = mine + row * Window::COLUMNS;
      const f32* w = filters + My::lane() * FILTER_PITCH + tap0 * Io::TAPS1;
#pragma unroll 1
      for (int pass = 0; pass < Io::TAPS1 / UNROLLED; ++pass) {
        multiply<Io, UNROLLED>(acc, x, w);
        x += Io::TRANSPOSED ? -UNROLLED * Io::DILATION1 / S1 : UNROLLED * Io::DILATION1, w += UNROLLED;
      }
      if constexpr (Io::TAPS1 % UNROLLED) multiply<Io, Io::TAPS1 % UNROLLED>(acc, x, w);
    }
  }

  __syncthreads();
#pragma unroll
  for (int m = 0; m < M; ++m)
#pragma unroll
    for (int r = 0; r < Io::RUN; ++r)
      window[(m * Io::LANES + My::lane()) * Results::PITCH + My::row() * My::COLUMNS + My::run() * Io::RUN + r] = acc[m][r];
  __syncthreads();
  Results{image, top, left, group * M, io.count0(), io.count1(), groups_end * M}.store(io, [&](u32 channel, int position) {
    const f32* const parts = window + (channel % M * Io::LANES + channel / M * My::PER_GROUP) * Results::PITCH + position;
    f32 total = parts[0];
#pragma unroll 8
    for (int i = 1; i < My::PER_GROUP; ++i) total += parts[i * Results::PITCH];
    return total;
  });
}

}  // namespace lg::conv_direct

namespace lg::conv_direct_wgrad {
using namespace direct;

// A block sums one split-K piece, for its lanes and SPAN0 by SPAN1 of the taps. Each thread keeps its
// own sums over all the tiles of the piece, and those of a lane are then added up in order.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef Lanes<Io> My;
  typedef typename Io::Window Window;
  typedef typename Io::Results Cotangents;
  constexpr int M = Io::OUT_CHANNELS, RUN = Io::RUN, SPAN0 = Io::SPAN0, SPAN1 = Io::UNROLLED, SUMS = M * SPAN0 * SPAN1;
  constexpr int SPLITS0 = Io::TAPS0 / SPAN0, SPLITS1 = (Io::TAPS1 + SPAN1 - 1) / SPAN1;
  // A tile starts at a multiple of this, which keeps its vectors aligned.
  constexpr int ALIGNMENT = 8;
  f32* const window = (f32*)smem;
  f32* const cotangents = window + Window::SIZE;

  uidx rest = tile;
  const int tap1 = rest % SPLITS1 * SPAN1, tap0 = (rest /= SPLITS1) % SPLITS0 * SPAN0, chunk = (rest /= SPLITS0) % My::CHUNKS;
  const idx group = (rest /= My::CHUNKS) % My::BLOCKS * My::TOGETHER, piece = rest / My::BLOCKS;
  const idx groups_end = lg_min(group + My::TOGETHER, (idx)Io::GROUPS);
  const idx first = group * Io::CHANNELS + chunk * Io::LANES, end = groups_end * Io::CHANNELS;
  const idx begin = piece * io.chunk(), finish = lg_min(begin + io.chunk(), io.rows()), height = io.count0(), width = io.count1();

  f32 acc[M][SPAN0][SPAN1] = {};
  lg_grid_dep_wait();
  for (idx line = (uidx)begin / (uidx)width; begin < finish && line * width < finish;) {
    const idx image = (uidx)line / (uidx)height, top = line - image * height;
    const idx from = Io::ROWS == 1 ? lg_max(begin - line * width, (idx)0) / ALIGNMENT * ALIGNMENT : 0;
    const idx to = lg_min(finish - line * width, width);
#pragma unroll 1
    for (idx left = from; left < to; left += My::COLUMNS) {
      const idx window_top = top * Io::STRIDE0 - Io::BEFORE0 + tap0 * Io::DILATION0;
      const idx window_left = left * Io::STRIDE1 - Io::LEAD + tap1 * Io::DILATION1;
      __syncthreads();
      Window{image, window_top, window_left, first, io.size0(), io.size1(), end}.stage(
          window, [&](idx n, idx a, idx b, idx c, f32 (&out)[Window::WIDTH]) { io.x(n, a, b, c, out); });
      Cotangents{image, top, left, group * M, height, width, groups_end * M}.stage(
          cotangents, [&](idx n, idx a, idx b, idx c, f32 (&out)[Cotangents::WIDTH]) { io.cotangent(n, a, b, c, out); });
      __syncthreads();

      // Positions outside the piece are skipped, since a zero would make NaN of an infinite input.
      const idx column = left + My::run() * RUN, flat = (line + My::row()) * width + column;
      const idx low = begin - flat, high = lg_min(finish - flat, width - column);
      if (top + My::row() >= height || high <= 0 || low >= RUN) continue;
      const int my_group = lg_min(My::lane() / My::PER_GROUP, My::TOGETHER - 1);
      const f32* const dy = cotangents + my_group * M * Cotangents::PITCH + My::row() * My::COLUMNS + My::run() * RUN;
      const f32* const x = window + My::lane() * Window::PITCH + My::row() * Io::STRIDE0 * Window::COLUMNS +
                           My::run() * RUN * Io::STRIDE1 + Io::LEAD - Io::BEFORE1;
      const auto add = [&](int r) {
#pragma unroll
        for (int m = 0; m < M; ++m)
#pragma unroll
          for (int i = 0; i < SPAN0; ++i)
#pragma unroll
            for (int j = 0; j < SPAN1; ++j) {
              const f32 input = x[i * Io::DILATION0 * Window::COLUMNS + r * Io::STRIDE1 + j * Io::DILATION1];
              acc[m][i][j] = fmaf(input, dy[m * Cotangents::PITCH + r], acc[m][i][j]);
            }
      };
      if (low <= 0 && high >= RUN) {
#pragma unroll
        for (int r = 0; r < RUN; ++r) add(r);
      } else {
#pragma unroll 1
        for (int r = lg_max(low, (idx)0); r < lg_min(high, (idx)RUN); ++r) add(r);
      }
    }
    line += lg_min((idx)Io::ROWS, height - top);
  }

  constexpr int PITCH = SUMS | 1;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SUMS; ++i) window[threadIdx.x * PITCH + i] = acc[i / (SPAN0 * SPAN1)][i / SPAN1 % SPAN0][i % SPAN1];
  __syncthreads();
  for (u32 at = threadIdx.x; at < Io::LANES * SUMS; at += My::THREADS) {
    const int lane = at / SUMS, i = at % SUMS;
    f32 total = 0;
#pragma unroll 8
    for (int thread = 0; thread < My::THREADS; thread += Io::LANES) total += window[(thread + lane) * PITCH + i];
    const uidx channel = first + lane;
    if (channel < end && tap1 + i % SPAN1 < Io::TAPS1)
      io.store(piece, channel / Io::CHANNELS * M + i / (SPAN0 * SPAN1), tap0 + i / SPAN1 % SPAN0, tap1 + i % SPAN1,
               channel % Io::CHANNELS, total);
  }
}

}  // namespace lg::conv_direct_wgrad
