// Direct convolution by FMA with channels last and few taps: depthwise, or dense to a few channels.
//
// A thread takes WIDTH neighbouring channels, its lane, and a run of RUN positions in a row. It loads the
// inputs that those meet straight into registers, and the cache serves what neighbouring runs share.
//
// Every problem is given two spatial axes. A block has LANES * RUNS threads.
#pragma once
#include "prelude.cuh"

namespace lg::direct_nhwc {

// The channels of a block.
template <class Io>
struct Lanes {
  static constexpr int ALL = Io::GROUPS * Io::CHANNELS / Io::WIDTH, BLOCKS = (ALL + Io::LANES - 1) / Io::LANES;
  static constexpr int CHANNELS = Io::LANES * Io::WIDTH, THREADS = Io::LANES * Io::RUNS;
  idx first;

  LG_FN Lanes(u32 tile) : first(tile % BLOCKS * Io::LANES) {}
  static LG_FN int lane() { return threadIdx.x % Io::LANES; }
  LG_FN bool live() const { return ALL % Io::LANES == 0 || first + lane() < ALL; }
  LG_FN idx vec() const { return live() ? first + lane() : first; }
};

// The runs are numbered along a row, and then through the rows of all images.
template <class Io>
struct Run {
  idx line, image, row, left;

  static LG_FN uidx per_line(const Io& io) { return (uidx)(io.count1() + Io::RUN - 1) / Io::RUN; }
  LG_FN Run(const Io& io, uidx number)
      : line(number / per_line(io)), image((uidx)line / (uidx)io.count0()), row((uidx)line % (uidx)io.count0()),
        left(number % per_line(io) * Io::RUN) {}

  // The SPAN inputs of a row from LEAD before the run on. They are clamped, so that no branch separates the loads.
  LG_FN void load(const Io& io, f32 (&x)[Io::SPAN][Io::WIDTH], idx input_row, idx vec) const {
    const idx start = (Io::TRANSPOSED ? (idx)((uidx)left / Io::STRIDE1) : left * Io::STRIDE1) - Io::LEAD;
    const bool has_row = (uidx)input_row < (uidx)io.size0();
#pragma unroll
    for (int i = 0; i < Io::SPAN; ++i) {
      const bool has_column = (uidx)(start + i) < (uidx)io.size1();
      io.x(image, has_row ? input_row : 0, has_column ? start + i : 0, vec, x[i]);
#pragma unroll
      for (f32& value : x[i]) value = has_row && has_column ? value : 0;
    }
  }

  // Which of those a tap meets at position `r` of the run, or -1.
  static LG_FN int input(int r, int tap) {
    const int moved = tap * Io::DILATION1 - Io::BEFORE1;
    if (!Io::TRANSPOSED) return Io::LEAD + r * Io::STRIDE1 + moved;
    return (r - moved) % Io::STRIDE1 ? -1 : Io::LEAD + (r - moved) / Io::STRIDE1;
  }
};

}  // namespace lg::direct_nhwc

namespace lg::conv_direct_nhwc {
using namespace direct_nhwc;

// Fprop, or dgrad if TRANSPOSED, in which a run is whole strides. The filters are in shared memory, by tap and
// then channel. A dense convolution has all its channels in one block, which adds up the lanes in order.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef Lanes<Io> My;
  constexpr bool DENSE = Io::CHANNELS > 1;
  constexpr int W = Io::WIDTH, RUN = Io::RUN, M = Io::OUT_CHANNELS, TAPS = Io::TAPS0 * Io::TAPS1;
  constexpr int PITCH = My::CHANNELS + 4, WEIGHTS = My::CHANNELS * M * TAPS, EACH = (WEIGHTS + My::THREADS - 1) / My::THREADS;
  f32* const filters = (f32*)smem;
  const My my(tile);
  const uidx runs = io.lines() * Run<Io>::per_line(io), first_run = (uidx)(tile / My::BLOCKS) * Io::RUNS;
  const uidx number = first_run + threadIdx.x / Io::LANES;
  const Run<Io> mine(io, lg_min(number, runs - 1));

  if (!Io::INVARIANT) lg_grid_dep_wait();
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    // In the order of memory. The threads beyond the last repeat it.
    const u32 at = lg_min(i * My::THREADS + threadIdx.x, WEIGHTS - 1u);
    const u32 channel = DENSE ? at % My::CHANNELS : at / TAPS, line = DENSE ? at / My::CHANNELS : at % TAPS, tap = line % TAPS;
    f32 value[1];
    io.w(DENSE ? line / TAPS : lg_min(my.first * W + (idx)channel, (idx)Io::GROUPS - 1), tap / Io::TAPS1, tap % Io::TAPS1,
         DENSE ? channel : 0, value);
    if (i * My::THREADS + threadIdx.x < WEIGHTS) filters[line * PITCH + channel] = value[0];
  }
  if (Io::INVARIANT) lg_grid_dep_wait();

  // What does not need the filters comes before their barrier.
  typename Io::Out0 held[RUN];
  const auto column = [&](int r) { return lg_min(mine.left + r, io.count1() - 1); };
  const auto fetch = [&] {
#pragma unroll
    for (int r = 0; r < RUN; ++r)
      io.fetch_early(held[r], mine.image, mine.row, column(r), my.vec()), io.fetch(held[r], mine.image, mine.row, column(r), my.vec());
  };
  constexpr bool FETCH_FIRST = Io::TRANSPOSED && sizeof held <= 128;
  if constexpr (!DENSE && FETCH_FIRST) fetch();
  __syncthreads();

  f32 acc[M][RUN][DENSE ? 1 : W] = {};
#pragma unroll
  for (int tap0 = 0; tap0 < Io::TAPS0; ++tap0) {
    const idx moved = tap0 * Io::DILATION0 - Io::BEFORE0;
    if (io.size0() == 0 || io.size1() == 0 || (Io::TRANSPOSED && (mine.row - moved) % Io::STRIDE0)) continue;
    f32 x[Io::SPAN][W];
    mine.load(io, x, Io::TRANSPOSED ? (mine.row - moved) / Io::STRIDE0 : mine.row * Io::STRIDE0 + moved, my.vec());
#pragma unroll
    for (int tap = 0; tap < Io::TAPS1; ++tap)
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const auto w = lg_load<f32, W>(filters + (m * TAPS + tap0 * Io::TAPS1 + tap) * PITCH + My::lane() * W);
#pragma unroll
        for (int r = 0; r < RUN; ++r)
          if (const int i = Run<Io>::input(r, tap); i >= 0) {
#pragma unroll
            for (int e = 0; e < W; ++e) acc[m][r][DENSE ? 0 : e] = fmaf(x[i][e], w.at[e], acc[m][r][DENSE ? 0 : e]);
          }
      }
  }

  if constexpr (DENSE) {
    constexpr int SUMS = RUN * M, PARTS = Io::LANES | 1;
    f32* const parts = filters + M * TAPS * PITCH;
#pragma unroll
    for (int i = 0; i < SUMS; ++i) parts[(threadIdx.x / Io::LANES * SUMS + i) * PARTS + My::lane()] = acc[i % M][i / M][0];
    __syncthreads();
    for (u32 at = threadIdx.x; at < Io::RUNS * SUMS && first_run + at / SUMS < runs; at += My::THREADS) {
      f32 total[1] = {parts[at * PARTS]};
#pragma unroll 8
      for (int lane = 1; lane < Io::LANES; ++lane) total[0] += parts[at * PARTS + lane];
      const Run<Io> whose(io, first_run + at / SUMS);
      if (const idx x = whose.left + at % SUMS / M; x < io.count1())
        lg_put<typename Io::Out0>(io, total, whose.image, whose.row, x, (idx)(at % M));
    }
  } else {
    if constexpr (!FETCH_FIRST) fetch();
#pragma unroll
    for (int r = 0; r < RUN; ++r)
      if (number < runs && my.live() && mine.left + r < io.count1()) io.store(held[r], mine.image, mine.row, mine.left + r, my.vec(), acc[0][r]);
  }
}

}  // namespace lg::conv_direct_nhwc

namespace lg::conv_direct_nhwc_wgrad {
using namespace direct_nhwc;

// A block sums one split-K piece of a depthwise convolution, for its lanes. Each thread keeps its own sums
// over its runs, and those of a lane are then added up in order.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef Lanes<Io> My;
  constexpr int W = Io::WIDTH, RUN = Io::RUN, TAPS = Io::TAPS0 * Io::TAPS1, SUMS = W * TAPS, PITCH = SUMS | 1;
  const My my(tile);
  const idx piece = tile / My::BLOCKS, begin = piece * io.chunk(), end = lg_min(begin + io.chunk(), io.rows());
  const uidx width = io.count1();
  const auto run_of = [&](uidx position) { return position / width * Run<Io>::per_line(io) + position % width / RUN; };

  f32 acc[W][TAPS] = {};
  lg_grid_dep_wait();
  if (begin < end && io.size0() && io.size1()) {
#pragma unroll 1
    for (uidx number = run_of(begin) + threadIdx.x / Io::LANES, last = run_of(end - 1); number <= last; number += Io::RUNS) {
      const Run<Io> mine(io, number);
      // Positions outside the piece are skipped, since a zero would make NaN of an infinite input.
      const idx flat = mine.line * width + mine.left, low = begin - flat, high = lg_min(end - flat, (idx)width - mine.left);
      f32 dy[RUN][W];
#pragma unroll
      for (int r = 0; r < RUN; ++r) io.cotangent(mine.image, mine.row, lg_min(mine.left + r, (idx)width - 1), my.vec(), dy[r]);
#pragma unroll
      for (int tap0 = 0; tap0 < Io::TAPS0; ++tap0) {
        f32 x[Io::SPAN][W];
        mine.load(io, x, mine.row * Io::STRIDE0 + tap0 * Io::DILATION0 - Io::BEFORE0, my.vec());
#pragma unroll
        for (int r = 0; r < RUN; ++r)
#pragma unroll
          for (int tap = 0; tap < Io::TAPS1; ++tap)
#pragma unroll
            for (int e = 0; e < W; ++e)
              asm("{ .reg .pred live; setp.ne.u32 live, %3, 0; @live fma.rn.f32 %0, %1, %2, %0; }"
                  : "+f"(acc[e][tap0 * Io::TAPS1 + tap])
                  : "f"(x[Run<Io>::input(r, tap)][e]), "f"(dy[r][e]), "r"((u32)(r >= low && r < high)));
      }
    }
  }

  f32* const parts = (f32*)smem;
#pragma unroll
  for (int i = 0; i < SUMS; ++i) parts[threadIdx.x * PITCH + i] = acc[i / TAPS][i % TAPS];
  __syncthreads();
  for (u32 at = threadIdx.x; at < Io::LANES * SUMS; at += My::THREADS) {
    f32 total = 0;
#pragma unroll 8
    for (int thread = 0; thread < My::THREADS; thread += Io::LANES) total += parts[(thread + at / SUMS) * PITCH + at % SUMS];
    const idx channel = my.first * W + at / TAPS;
    if (channel < Io::GROUPS) io.store(piece, channel, at % TAPS / Io::TAPS1, at % Io::TAPS1, 0, total);
  }
}

}  // namespace lg::conv_direct_nhwc_wgrad
