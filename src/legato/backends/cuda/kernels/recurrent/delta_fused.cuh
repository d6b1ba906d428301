// The chunked gated delta rule in one warp-specialised kernel, so that no inverse or score goes to memory.
//
// A block takes one head of one sequence. Producers prepare its chunks (delta_fused_producer.cuh), and
// each of the CONSUMERS, a warpgroup, carries 64 value channels of the state through them. As in
// delta_chunk_state.cuh the state is transposed, in accumulators. Where the blocks would leave SMs
// idle, the chunks come PREPARED by delta_wy.cuh, which uses them all.
//
// BOTH_WAYS is for the gradient: some blocks go forward for U and the states, and as many backward
// for their cotangents. Each sequence then starts a chunk of the whole array. A chunk's state is
// stored as the registers hold it: 8 by 8 matrices, by warp and then by register.
//
// Requires: sm_90, and three warpgroups unless PREPARED.
#pragma once
#include "recurrent/delta_fused_producer.cuh"

namespace lg::delta_fused {

template <Gives GIVES, class Io>
LG_FN void consume(const Io& io, const Rings<Io> rings, const Sweep sweep, int consumer, int part) {
  typedef typename Io::Mma Mma;
  constexpr int WIDE = Io::WIDE, VALUE_STAGES = Io::VALUE_STAGES;
  const int channel = part * CHUNK;
  const Values<GIVES, Io> tokens{io, rings, sweep, consumer, channel};
  const idx steps = sweep.steps();
  const auto in_state = [&](int i) { return lg_column_of(i) < Io::KEY_DIM && channel + lg_row_of(i) < Io::VALUE_DIM; };

  const auto fetch = [&](idx step) {
    if (step < steps) tokens.fetch(step);
    lg_cp_async_commit();
  };

  if constexpr (!Io::PREPARED) {
#pragma unroll
    for (int step = 0; step < VALUE_STAGES - 1; ++step) fetch(step);
  }
  f32 state[WIDE / 2];
#pragma unroll
  for (int i = 0; i < WIDE / 2; ++i) {
    f32 found[1] = {};
    if (in_state(i)) {
      if constexpr (GIVES == COTANGENTS) io.load_of_final(sweep.sequence, sweep.head, lg_column_of(i), channel + lg_row_of(i), found);
      else io.load_state(sweep.sequence, sweep.head, lg_column_of(i), channel + lg_row_of(i), found);
    }
    state[i] = found[0];
  }

  for (idx step = 0; step < steps; ++step) {
    const Tile<Mma, CHUNK> queries = rings.queries(step), keys = rings.keys(step), values = rings.values(consumer, step);
    const Tile<Mma, CHUNK> inverse = rings.inverse(step), scores = rings.scores(step);
    const Factors factors = rings.factors(step);
    u32 narrow_state[WIDE / 4], given[CHUNK / 4], pairs[CHUNK / 4], weighted[CHUNK / 4];
    f32 recalled[CHUNK / 2] = {}, read[CHUNK / 2] = {};
    lg_narrow<Mma>(state, narrow_state);
    rings.prepared(step).wait((u32)step / Io::STAGES % 2);
    lg_start_mmas<Mma>([&] { lg_mma_rs_ABt(recalled, narrow_state, keys); }, recalled, narrow_state);
    if constexpr (GIVES == OUTPUTS && Io::CONSUMERS == 1) lg_start_mmas<Mma>([&] { lg_mma_rs_ABt(read, narrow_state, queries); }, read);

    if constexpr (!Io::PREPARED) {
      asm volatile("cp.async.wait_group %0;" ::"n"(VALUE_STAGES - 2) : "memory");
      lg_sync_warpgroup();
      if (step > 0) tokens.put(step - 1);
      fetch(step + VALUE_STAGES - 1);
    }
    if constexpr (GIVES == OUTPUTS && Io::CONSUMERS == 2) lg_start_mmas<Mma>([&] { lg_mma_rs_ABt(read, narrow_state, queries); }, read);
    lg_take<true>(given, values);
    if constexpr (GIVES != OUTPUTS) {
#pragma unroll
      for (int p = 0; p < WIDE / 4; ++p) {
        const f32 found[2] = {state[2 * p], state[2 * p + 1]};
        const idx chunk = sweep.first(step) / CHUNK, pair = threadIdx.x / 32 % 4 * (8 * WIDE) + 32 * p + threadIdx.x % 32;
        if (tokens.columns() <= 0) continue;
        if constexpr (GIVES == STATES) lg_put<typename Io::Out1>(io, found, sweep.batch, sweep.head, chunk, part, pair);
        else lg_put<typename Io::Out3>(io, found, sweep.batch, sweep.head, chunk, part, pair);
      }
    }
    const f32 kept = factors.of(SINCE, CHUNK - 1);
    const auto decay_state = [&] {
#pragma unroll
      for (f32& x : state) x *= kept;
    };
    if constexpr (GIVES != OUTPUTS) decay_state();

    if constexpr (GIVES == COTANGENTS) {
      lg_finish_mmas<Mma>(recalled, narrow_state);
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) recalled[i] *= factors.of_column(UNTIL, i);
      lg_start_mmas<Mma>([&] { lg_mma_rs_AB(recalled, given, scores); }, recalled, given);
      lg_finish_mmas<Mma>(recalled, given);
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) read[i] = lg_half_of<Mma>(given[i / 2], i % 2) * (io.scale() * factors.of_column(SINCE, i));
      lg_narrow<Mma>(read, given);
      lg_narrow<Mma>(recalled, pairs);
      f32 solved[CHUNK / 2] = {};
      lg_start_mmas<Mma>([&] { lg_mma_rs_AB(solved, pairs, inverse); }, solved, pairs);
      lg_start_mmas<Mma>([&] { lg_mma_rs_AB(state, given, queries); }, state, given);
      lg_finish_mmas<Mma, 1>(solved, pairs);
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) read[i] = solved[i] * (-factors.of_column(SINCE, i) * factors.of_column(BETA, i));
      lg_narrow<Mma>(read, weighted);
      lg_start_mmas<Mma>([&] { lg_mma_rs_AB(state, weighted, keys); }, weighted);
      lg_narrow<Mma>(solved, pairs);
      lg_give<true>(values, pairs);
      lg_finish_mmas<Mma>(state, given, weighted);
    } else {
      int first_bad[2] = {CHUNK, CHUNK};
      // Two consumers overlap each other, and have no registers for the narrow state beside the pairs.
      constexpr bool OVERLAPS = GIVES == OUTPUTS && Io::CONSUMERS == 1;
      lg_finish_mmas<Mma, OVERLAPS>(recalled);
      if constexpr (!OVERLAPS) lg_fence_regs(narrow_state);
      if constexpr (!OVERLAPS && GIVES == OUTPUTS) lg_fence_regs(read);
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i)
        recalled[i] = factors.of_column(BETA, i) * fmaf(-factors.of_column(SINCE, i), recalled[i], lg_half_of<Mma>(given[i / 2], i % 2));
      lg_narrow<Mma>(recalled, given);
      if constexpr (OVERLAPS) lg_finish_mmas<Mma>(read, narrow_state);
      f32 solved[CHUNK / 2] = {};
      lg_start_mmas<Mma>([&] { lg_mma_rs_ABt(solved, given, inverse); }, solved, given);
      // No decay is negative. Without a branch, the assembler moves this out from under the MMAs.
      if (GIVES == OUTPUTS && !(kept < 0)) {
#pragma unroll
        for (int i = 0; i < CHUNK / 2; ++i) read[i] *= io.scale() * factors.of_column(SINCE, i);
        decay_state();
        lg_fence_regs(state), lg_fence_regs(read);
      }
      lg_finish_mmas<Mma>(solved, given);
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) recalled[i] = solved[i] * factors.of_column(UNTIL, i);
      lg_narrow<Mma>(recalled, weighted);
      lg_start_mmas<Mma>([&] { lg_mma_rs_AB(state, weighted, keys); }, state, weighted);
      lg_narrow<Mma>(solved, pairs);
      if constexpr (GIVES == OUTPUTS) {
        // The zeros of the inverse have carried what is not finite to every token, so the warp solves again without it.
        if (__any_sync(0xffffffff, !lg_all_finite<Mma>(pairs))) {
          f32 again[CHUNK / 2] = {};
          lg_take_out_non_finite<Mma>(given, first_bad);
          lg_mma_rs_ABt(again, given, Tile<MmaSync<Mma>, CHUNK>{inverse.smem, inverse.start});
          lg_narrow<Mma>(again, pairs);
          lg_take_out_non_finite<Mma>(pairs, first_bad);
        }
        lg_start_mmas<Mma>([&] { lg_mma_rs_ABt(read, pairs, scores); }, read, pairs);
        lg_finish_mmas<Mma>(state, weighted, read, pairs);
        lg_put_back_non_finite(read, state, first_bad);
        lg_narrow<Mma>(read, pairs);
      }
      lg_give<true>(values, pairs);
      if constexpr (GIVES == STATES) lg_finish_mmas<Mma>(state, weighted);
    }
    lg_arrive_as_warp(rings.consumed(step));
  }

  if constexpr (!Io::PREPARED) {
    lg_sync_warpgroup();
    if (steps > 0) tokens.put(steps - 1);
  }
#pragma unroll
  for (int i = 0; i < WIDE / 2; ++i) {
    const f32 found[1] = {state[i]};
    if (!in_state(i)) continue;
    if constexpr (GIVES == OUTPUTS) lg_put<typename Io::Out1>(io, found, sweep.sequence, sweep.head, lg_column_of(i), channel + lg_row_of(i));
    if constexpr (GIVES == COTANGENTS) lg_put<typename Io::Out4>(io, found, sweep.sequence, sweep.head, lg_column_of(i), channel + lg_row_of(i));
  }
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int CONSUMERS = Io::CONSUMERS, WAYS = 1 + Io::BOTH_WAYS, SHARES = (Io::VALUE_DIM - 1) / (CONSUMERS * CHUNK) + 1;
  // Together they are what three warpgroups have at the launch.
  constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 200 : 232, PRODUCER_REGISTERS = CONSUMERS == 2 ? 104 : 136;
  const Rings<Io> rings{smem};
  const int share = tile % SHARES, warpgroup = lg_warpgroup();
  const u32 head = tile / SHARES % Io::VALUE_HEADS, way = tile / SHARES / Io::VALUE_HEADS;
  Sweep sweep{(idx)(way / WAYS), (idx)(way / WAYS), (idx)head, 0, io.tokens(), way % WAYS == 1};
  if (threadIdx.x == 0) {
    rings.init();
    if constexpr (Io::TMA) io.prefetch_maps();
  }
  __syncthreads();
  lg_grid_dep_wait();
  if constexpr (Io::PACKED) {
    i64 from[1], to[1];
    io.load_bounds(sweep.sequence, from), io.load_bounds(sweep.sequence + 1, to);
    sweep.batch = 0, sweep.start = __shfl_sync(0xffffffff, (idx)from[0], 0), sweep.end = __shfl_sync(0xffffffff, (idx)to[0], 0);
  }

  if constexpr (Io::PREPARED) {
    if (warpgroup == 0) consume<OUTPUTS>(io, rings, sweep, 0, share);
    else feed(io, rings, sweep, share);
  } else if (warpgroup >= CONSUMERS) {
    lg_setmaxnreg_dec<PRODUCER_REGISTERS>();
    produce(io, rings, sweep, warpgroup - CONSUMERS, share == 0 && !sweep.backward);
  } else {
    lg_setmaxnreg_inc<CONSUMER_REGISTERS>();
    const int part = share * CONSUMERS + warpgroup;
    if constexpr (!Io::BOTH_WAYS) consume<OUTPUTS>(io, rings, sweep, warpgroup, part);
    else if (sweep.backward) consume<COTANGENTS>(io, rings, sweep, warpgroup, part);
    else consume<STATES>(io, rings, sweep, warpgroup, part);
  }
}

}  // namespace lg::delta_fused
