// The chunked gated delta rule's state recurrence: it carries the state, or its cotangent, along a sequence.
//
// A block takes 64 value channels of one head. It holds their part of the state transposed, in
// accumulators, and so everything else is transposed too: what comes from the state is then always the A
// operand of an MMA, which can stay in registers. With two STAGES, the next chunk is fetched meanwhile.
#pragma once
#include "recurrent/delta_chunk.cuh"

namespace lg::delta_sweep {
using namespace delta;

enum Gives { OUTPUTS, STATES, COTANGENTS };

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int WIDE = Io::WIDE, STAGES = Io::STAGES, PARTS = (Io::VALUE_DIM + CHUNK - 1) / CHUNK;
  constexpr int STAGE_BYTES = (2 * WIDE / CHUNK + 3) * TILE_BYTES;
  constexpr bool BACKWARD = Io::GIVES == COTANGENTS;
  const int channel = tile % PARTS * CHUNK;
  const idx head = tile / PARTS % Io::VALUE_HEADS, sequence = tile / PARTS / Io::VALUE_HEADS;
  const auto in_state = [&](int i) { return lg_column_of(i) < Io::KEY_DIM && channel + lg_row_of(i) < Io::VALUE_DIM; };

  lg_grid_dep_wait();
  idx batch = sequence, first = 0, count = io.chunks();
  if constexpr (Io::PACKED) {
    i64 from[1], to[1];
    io.load_bounds(sequence, from), io.load_bounds(sequence + 1, to);
    batch = 0, first = from[0], count = to[0] - from[0];
  }
  const auto chunk_at = [&](idx step) { return Chunk{batch, head, first + (BACKWARD ? count - 1 - step : step)}; };
  // A stage has the queries, the keys, the values, the inverse and the scores.
  const auto staged = [=](idx step, int column) { return Tile<Mma, CHUNK>{smem, (int)(step & (STAGES - 1)) * STAGE_BYTES}.from_column(column); };
  const auto factors_of = [=](idx step) { return Factors{smem, STAGES * STAGE_BYTES + (int)(step & (STAGES - 1)) * FACTOR_BYTES}; };
  const auto fetch = [&](idx step) {
    const Chunk at = chunk_at(step);
    lg_fetch_queries_and_keys(io, staged(step, 0), at);
    lg_fetch_values(io, staged(step, 2 * WIDE), io.v() + io.v(at.batch, at.first(), at.head, channel), io.v_pitch(), at, channel);
    lg_cp_async_tile<CHUNK, CHUNK, THREADS>(staged(step, 2 * WIDE + CHUNK), io.inverse() + io.inverse(at.batch, at.head, at.number, 0, 0), io.inverse_pitch(), CHUNK);
    if (Io::GIVES != STATES) lg_cp_async_tile<CHUNK, CHUNK, THREADS>(staged(step, 2 * WIDE + 2 * CHUNK), io.scores() + io.scores(at.batch, at.head, at.number, 0, 0), io.scores_pitch(), CHUNK);
    factors_of(step).fetch(io, at);
    lg_cp_async_commit();
  };
  // Stores [channel, token] as [token, channel].
  const auto put_tokens = [&](const u32(&pairs)[CHUNK / 4], Chunk at) {
#pragma unroll
    for (int p = 0; p < CHUNK / 4; ++p) {
      u32 transposed;
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pairs[p]));
      const idx token = at.first() + p / 2 * 8 + threadIdx.x % 32 / 4;
      const int column = channel + threadIdx.x / 32 * 16 + p % 2 * 8 + lg_my_column();
      const f32 found[2] = {lg_half_of<Mma>(transposed, 0), lg_half_of<Mma>(transposed, 1)};
      if (token < io.tokens() && column < Io::VALUE_DIM) lg_put<typename Io::Out0>(io, found, batch, token, head, column / 2);
    }
  };

  if (count > 0) fetch(0);
  f32 state[WIDE / 2];
#pragma unroll
  for (int i = 0; i < WIDE / 2; ++i) {
    f32 found[1] = {};
    if (in_state(i)) io.load_state(sequence, head, lg_column_of(i), channel + lg_row_of(i), found);
    state[i] = found[0];
  }

  for (idx step = 0; step < count; ++step) {
    const Chunk at = chunk_at(step);
    const Tile<Mma, CHUNK> queries = staged(step, 0), keys = staged(step, WIDE), values = staged(step, 2 * WIDE);
    const Tile<Mma, CHUNK> inverse = values.from_column(CHUNK), scores = values.from_column(2 * CHUNK);
    const Factors factors = factors_of(step);
    u32 narrow_state[WIDE / 4], given[CHUNK / 4], pairs[CHUNK / 4], weighted[CHUNK / 4];
    f32 recalled[CHUNK / 2] = {}, read[CHUNK / 2] = {}, solved[CHUNK / 2] = {};
    int first_bad[2] = {CHUNK, CHUNK};
    lg_narrow<Mma>(state, narrow_state);
    if (STAGES == 1 && step > 0) __syncthreads(), fetch(step);
    lg_cp_async_wait<Mma, 0>();

    lg_fence_regs(narrow_state), lg_fence_regs(recalled);
    if (Io::GIVES == OUTPUTS) lg_fence_regs(read);
    lg_wgmma_fence<Mma>();
    lg_mma_rs_ABt(recalled, narrow_state, keys);
    if (Io::GIVES == OUTPUTS) lg_mma_rs_ABt(read, narrow_state, queries);
    lg_wgmma_commit<Mma>();
    if (STAGES > 1 && step + 1 < count) fetch(step + 1);
    lg_take<true>(given, values);
    const f32 kept = factors.of(SINCE, CHUNK - 1);
#pragma unroll
    for (int i = 0; i < WIDE / 2; i += 2) {
      if constexpr (Io::GIVES != OUTPUTS) {
        const f32 found[2] = {state[i], state[i + 1]};
        if (in_state(i)) lg_put<typename Io::Out1>(io, found, batch, head, at.number, channel + lg_row_of(i), lg_column_of(i) / 2);
      }
      state[i] *= kept, state[i + 1] *= kept;
    }
    lg_wgmma_wait<Mma>();
    lg_fence_regs(narrow_state), lg_fence_regs(recalled);
    if (Io::GIVES == OUTPUTS) lg_fence_regs(read);

    if constexpr (BACKWARD) {
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) {
        recalled[i] *= factors.of_column(UNTIL, i);
        read[i] = lg_half_of<Mma>(given[i / 2], i % 2) * (io.scale() * factors.of_column(SINCE, i));
      }
      lg_narrow<Mma>(read, weighted);
      lg_multiply<Mma>([&] { lg_mma_rs_AB(recalled, given, scores); }, recalled, given);
      lg_narrow<Mma>(recalled, pairs);
      lg_multiply<Mma>([&] {
        lg_mma_rs_AB(solved, pairs, inverse);
        lg_mma_rs_AB(state, weighted, queries);
      }, solved, pairs, state, weighted);
      lg_narrow<Mma>(solved, pairs);
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) solved[i] *= -factors.of_column(SINCE, i) * factors.of_column(BETA, i);
    } else {
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) {
        const f32 since = factors.of_column(SINCE, i);
        recalled[i] = factors.of_column(BETA, i) * fmaf(-since, recalled[i], lg_half_of<Mma>(given[i / 2], i % 2));
        read[i] *= io.scale() * since;
      }
      lg_narrow<Mma>(recalled, pairs);
      if (Io::GIVES == OUTPUTS) lg_take_out_non_finite<Mma>(pairs, first_bad);
      lg_multiply<Mma>([&] { lg_mma_rs_ABt(solved, pairs, inverse); }, solved, pairs);
      lg_narrow<Mma>(solved, pairs);
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) solved[i] *= factors.of_column(UNTIL, i);
    }
    lg_narrow<Mma>(solved, weighted);
    if constexpr (Io::GIVES == OUTPUTS) {
      lg_start_mmas<Mma>([&] { lg_mma_rs_AB(state, weighted, keys); }, state, weighted);
      lg_take_out_non_finite<Mma>(pairs, first_bad);
      lg_multiply<Mma>([&] { lg_mma_rs_ABt(read, pairs, scores); }, read, pairs);
      lg_fence_regs(state), lg_fence_regs(weighted);
      lg_put_back_non_finite(read, state, first_bad);
      lg_narrow<Mma>(read, pairs);
    } else {
      lg_multiply<Mma>([&] { lg_mma_rs_AB(state, weighted, keys); }, state, weighted);
    }
    put_tokens(pairs, at);
  }

  if constexpr (Io::GIVES != STATES) {
#pragma unroll
    for (int i = 0; i < WIDE / 2; ++i) {
      const f32 found[1] = {state[i]};
      if (in_state(i)) lg_put<typename Io::Last>(io, found, sequence, head, lg_column_of(i), channel + lg_row_of(i));
    }
  }
}

}  // namespace lg::delta_sweep
