// A wavefront over a lattice in which each column depends, at each step, on itself and on the column to its left.
//
// A thread has a column in its registers, and gets its neighbour's by a shuffle. A warp runs CHUNK steps behind the warp
// to its left, whose last column it finds in shared memory, so there is one barrier for each chunk. The warps of a
// cluster make one such line. A wider lattice is swept in strips, which hand on their last column in global memory.
//
// A probability is ratio * exp(peak), with a float64 peak. A sum keeps the greater peak, so no logarithm lies between one
// step and the next. The peaks alone are Viterbi's algorithm, and do not wait for the ratios. A NaN stays in the ratio.
//
// A Column is a Line with:
//   idx begin(first), end(last)            the steps that these columns need. A few before them may run too.
//   void start(column), finish()
//   Arcs fetch(step)                       only loads, for steps up to CHUNK out of range too
//   Weight passed                          what the next column reads
//   Sums advance_peaks(step, arcs, left)
//   void advance_ratios(step, sums, left), rescale()
#pragma once
#include "prelude.cuh"

namespace lg::wavefront {

constexpr f64 LN2 = 0.6931471805599453;

template <class Real>
struct alignas(16) Weight {
  f64 peak;
  Real ratio;

  static LG_FN Weight of(bool is_one) { return {is_one ? 0 : -LG_INFINITY, 1}; }
  // The default would move the padding too, and wait for its load.
  LG_FN void operator=(const Weight& other) { peak = other.peak, ratio = other.ratio; }

  // Moves the ratio's exponent into the peak. The larger a ratio grows, the fewer digits its logarithm has.
  LG_FN void rescale() {
    const int exponent = (__float_as_int((f32)ratio) >> 23 & 0xff) - 127;
    ratio *= __int_as_float((127 - exponent) * (1 << 23));
    peak = fma((f64)exponent, LN2, peak);
  }
  LG_FN f64 log() const { return peak + ::log((f64)ratio); }
};

// In float32 its absolute error is about 2e-7, which suits a posterior, but not a loss near 0.
LG_FN f64 quick_log(f64 peak, f64 ratio) { return peak + log(ratio); }
LG_FN f64 quick_log(f64 peak, f32 ratio) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(ratio));
  return fma((f64)ratio, LN2, peak);
}

// The sum of two probabilities: its peak from theirs, and later its ratio.
template <class Real>
struct Sum {
  f64 peak;
  Real first, second;

  static LG_FN Sum of(f64 a, f64 b) {
    // Two infinities have no difference.
    Real share = (Real)(a - b);
    share = a == b ? 0 : share;
    if constexpr (sizeof(Real) == 4) share = lg_approx_exp2(fabsf(share) * (f32)(-1 / LN2));
    else share = exp(-fabs(share));
    return {a < b ? b : a, a < b ? share : 1, a < b ? 1 : share};
  }
  LG_FN Real ratio(Real a, Real b) const { return fma(b, second, a * first); }
};

// The row of the batch that a tile sweeps, and in which direction. Backwards, steps and columns count from the far corner.
template <class Io>
struct Line {
  const Io& io;
  idx number, row, frames, labels;
  bool is_backward;

  LG_FN Line(const Io& io, u32 tile) : io(io), number(tile / Io::CLUSTER), row(number / Io::DIRECTIONS) {
    is_backward = number % Io::DIRECTIONS;
    lg_grid_dep_wait();
    i32 counts[2][1];
    io.load_frames(row, counts[0]), io.load_labels(row, counts[1]);
    frames = counts[0][0], labels = counts[1][0];
  }
  LG_FN idx columns() const { return labels + 1; }
};

// Hands `own` to the column on the right, and gives that of the column on the left.
template <class T>
LG_FN T exchange(T own, T received, T& sent) {
  const T left = __shfl_up_sync(0xffffffff, own, 1);
  if (threadIdx.x % 32 == 31) sent = own;
  return threadIdx.x % 32 ? left : received;
}

// One warp's chunk.
template <class Io, class Column, class Value>
LG_FN void advance(Column& column, idx step, const typename Column::Arcs* arcs, const Value* inbox, Value* outbox) {
  constexpr int CHUNK = Io::CHUNK;
  // These loads could not pass the stores between them.
  Value received[CHUNK];
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) received[i] = inbox[i];
#pragma unroll
  for (int i = 0; i < CHUNK; ++i) {
    const auto sums = column.advance_peaks(step + i, arcs[i], exchange(column.passed.peak, received[i].peak, outbox[i].peak));
    if constexpr (Io::HAS_RATIOS)
      column.advance_ratios(step + i, sums, exchange(column.passed.ratio, received[i].ratio, outbox[i].ratio));
  }
  if constexpr (Io::HAS_RATIOS) column.rescale();
}

template <class Io, class Column>
LG_FN void sweep(const Io& io, Column column, u32 tile, char* smem) {
  typedef Weight<typename Io::Real> Value;
  constexpr int CHUNK = Io::CHUNK, WARPS = Io::WARPS, CLUSTER = Io::CLUSTER, STRIP = 32 * WARPS * CLUSTER;
  // The shuffle tells the compiler that warps do not diverge.
  const int lane = threadIdx.x % 32, warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
  const int rank = tile % CLUSTER, place = rank * WARPS + warp;
  // What each warp gets, by the parity of the round in which it does. The last is what leaves the block.
  auto& mail = *reinterpret_cast<Value(*)[2][WARPS + 1][CHUNK]>(smem);
  Value* const edge = reinterpret_cast<Value*>(io.edge(column.number)) + CHUNK;
  const auto barrier = [] {
    if constexpr (CLUSTER > 1) lg_sync_cluster();
    else lg_sync_block();
  };

  for (idx first = 0; first < column.columns(); first += STRIP) {
    const int warps = (lg_min(column.columns() - first, STRIP) + 31) / 32;
    const bool hands_on = warp == WARPS - 1 && lane < CHUNK && first + 32 * (place + 1) < column.columns();
    // The last chunk ends with the last step.
    const idx end = column.end(first + STRIP), chunks = (end - column.begin(first) + CHUNK - 1) / CHUNK;
    column.start(first + 32 * place + lane);
    typename Column::Arcs next[CHUNK] = {};
#pragma unroll 1
    for (idx round = -1; round < chunks + warps - 1; ++round) {
      const idx chunk = round - place, step = end - (chunks - chunk) * CHUNK;
      if (place < warps && chunk >= -1 && chunk < chunks) {
        auto &inbox = mail[round & 1], &outbox = mail[~round & 1];
        typename Column::Arcs arcs[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) arcs[i] = next[i], next[i] = column.fetch(step + CHUNK + i);
        const bool enters = place == 0 && lane < CHUNK;
        Value entering = Value::of(0);
        if (enters && first && step + CHUNK + lane < column.end(first)) entering = edge[step + CHUNK + lane];

        if (chunk >= 0) {
          advance<Io>(column, step, arcs, inbox[warp], outbox[warp + 1]);
          __syncwarp();
          if (hands_on) {
            if (rank == CLUSTER - 1) edge[step + lane] = outbox[WARPS][lane];
            else if constexpr (CLUSTER > 1) *lg_in_block(&outbox[0][lane], rank + 1) = outbox[WARPS][lane];
          }
        }
        if (enters) outbox[0][lane] = entering;
      }
      barrier();
    }
    column.finish();
  }
}

}  // namespace lg::wavefront
