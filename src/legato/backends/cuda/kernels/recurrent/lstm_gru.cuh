// A persistent RNN: all the steps of an LSTM or a GRU, with the recurrent weights kept on the SM.
//
// A block takes one row of the batch. Four neighbouring threads take a hidden unit, and split K: each
// holds a quarter of the unit's weights for every gate, and then finishes one gate. The first
// IN_REGISTERS vectors of a thread's weights stay in registers, and the rest in shared memory. `h` is
// double-buffered there, so a step has one barrier. Inputs are fetched two steps ahead.
//
// Requires: THREADS is 4 * HIDDEN, rounded up to a multiple of 64. Io::round gives `h` as the
// weights' dtype holds it.
#pragma once
#include "prelude.cuh"

namespace lg::recurrence {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int HIDDEN = Io::HIDDEN, GATES = Io::GATES, THREADS = Io::THREADS;
  constexpr int VECTORS = THREADS / 64, IN_REGISTERS = Io::IN_REGISTERS;
  constexpr bool LSTM = GATES == 4;
  static_assert((THREADS / 8 + (GATES * VECTORS - IN_REGISTERS) * THREADS) * sizeof(float4) <= Io::SHARED_BYTES);
  const auto hidden = (float4(*)[THREADS / 16])smem;
  float4* const spilled = hidden[2];
  const idx row = tile, steps = io.steps();
  const int unit = lg_min((int)threadIdx.x / 4, HIDDEN - 1), quarter = threadIdx.x % 4;
  const int column = lg_min(quarter, GATES - 1) * HIDDEN + unit;
  const bool is_unit = threadIdx.x < 4 * HIDDEN;
  const auto of = [](f32 x, int gate) { return __shfl_sync(0xffffffff, x, gate, 4); };
  const auto sigmoid = [](f32 x) { return 1 / (1 + expf(-x)); };

  lg_grid_dep_wait();
  if (row >= io.rows() || steps == 0) return;
  float4 weights[IN_REGISTERS];
#pragma unroll
  for (int n = GATES * VECTORS - 1; n >= 0; --n) {
    f32 w[4][1] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = (n / GATES * 4 + quarter) * 4 + i;
      if (k < HIDDEN) io.load_weight(n % GATES * HIDDEN + unit, k, w[i]);
    }
    const float4 vector = {w[0][0], w[1][0], w[2][0], w[3][0]};
    if (n < IN_REGISTERS) weights[n] = vector;
    else spilled[(n - IN_REGISTERS) * THREADS + threadIdx.x] = vector;
  }
  f32 bias[1] = {}, h[1], c[1] = {};
  if constexpr (Io::BIASED) io.load_bias(column, bias);
  io.load_first(0, row, unit, h);
  h[0] = io.round(h[0]);
  if constexpr (LSTM) io.load_first(1, row, unit, c);

  struct Input { f32 x[1]; bool live[1]; };
  const auto time = [&](idx step) { return Io::REVERSE ? steps - 1 - step : step; };
  const auto fetch = [&](idx step) {
    Input input = {{}, {true}};
    const idx t = time(lg_min(step, steps - 1));
    io.load_inputs(t, row, column, input.x);
    if constexpr (Io::MASKED) io.load_live(t, row, input.live);
    return input;
  };
  Input next = fetch(0), later = fetch(1);
#pragma unroll 1
  for (idx step = 0; step < steps; ++step) {
    float4* const previous = hidden[step % 2];
    if (quarter == 0) reinterpret_cast<f32*>(previous)[threadIdx.x / 4] = is_unit ? h[0] : 0;
    const Input input = next;
    next = later, later = fetch(step + 2);
    __syncthreads();

    f32 acc[4] = {};
#pragma unroll
    for (int n = 0; n < GATES * VECTORS; ++n) {
      const float4 x = previous[n / GATES * 4 + quarter];
      const float4 w = n < IN_REGISTERS ? weights[n] : spilled[(n - IN_REGISTERS) * THREADS + threadIdx.x];
      f32& sum = acc[n % GATES];
      sum = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sum))));
    }
    // A reduce-scatter, which leaves each gate's sum with the thread that finishes it.
    const bool high = quarter & 2, odd = quarter & 1;
    const f32 a = (high ? acc[2] : acc[0]) + lg_shuffle(high ? acc[0] : acc[2], 2);
    const f32 b = (high ? acc[3] : acc[1]) + lg_shuffle(high ? acc[1] : acc[3], 2);
    const f32 own = (odd ? b : a) + lg_shuffle(odd ? a : b, 1) + bias[0];

    f32 gate = sigmoid(input.x[0] + own), moved;
    if constexpr (LSTM) {
      const f32 candidate = tanhf(input.x[0] + own);
      gate = quarter == 2 ? candidate : gate;
      const f32 cell = of(gate, 1) * c[0] + of(gate, 0) * of(gate, 2);
      moved = of(gate, 3) * tanhf(cell);
      if (input.live[0]) c[0] = cell;
    } else {
      const f32 candidate = of(tanhf(input.x[0] + of(gate, 0) * own), 2);
      moved = candidate + of(gate, 1) * (h[0] - candidate);
    }
    if (input.live[0]) h[0] = io.round(moved);
    if (is_unit && quarter <= LSTM) io.store(time(step), quarter, row, unit, quarter ? c[0] : h[0]);
  }
}

}  // namespace lg::recurrence
