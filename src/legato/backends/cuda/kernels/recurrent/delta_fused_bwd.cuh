// The chunked gated delta rule's gradients for q, k, v, g and beta, from what delta_fused.cuh swept both ways.
//
// It is bound by memory, and persistent. An item is one chunk of SHARERS value heads that have the same
// key head. A step takes 64 value channels of one of them, while the next STAGES are fetched. A
// warpgroup has 64 key channels of the gradients, which it sums over the steps in its accumulators.
//
// Requires: sm_90.
#pragma once
#include "recurrent/delta_tiles.cuh"

namespace lg::delta_fused_gradients {
using namespace delta;

template <class Mma>
LG_FN f32 lg_dot(const char* a, const char* b, f32 sum) {
  f32 x[8], y[8];
  lg_read_vector<Mma>(x, a), lg_read_vector<Mma>(y, b);
#pragma unroll
  for (int e = 0; e < 8; ++e) sum = fmaf(x[e], y[e], sum);
  return sum;
}

template <int GROUP>
LG_FN f32 lg_sum_warp(f32 x) { return lg_reduce_warp<GROUP>(x, [](f32 a, f32 b) { return a + b; }); }

// Neighbours exchange pairs, so that a store fills whole sectors.
template <class Out, class Io>
LG_FN void lg_put_rows(const Io& io, const f32 (&acc)[CHUNK / 2], Chunk at, int column) {
  const int odd = threadIdx.x % 2;
#pragma unroll
  for (int n = 0; n < CHUNK / 8; ++n) {
    const int i = n / 2 * 8 + n % 2 * 2, first = column + n / 2 * 16 + 8 * odd + threadIdx.x % 4 / 2 * 4;
    f32 found[4];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const f32 other = lg_shuffle(odd ? acc[i + e] : acc[i + 4 + e], 1);
      found[e] = odd ? other : acc[i + e], found[2 + e] = odd ? acc[i + 4 + e] : other;
    }
    const idx token = at.first() + lg_row_of(i);
    if (token < io.tokens() && first < Io::KEY_DIM) lg_put<Out>(io, found, at.batch, token, at.head / Io::SHARERS, first / 4);
  }
}

// What a head's gates get from each warpgroup, and from all.
template <int WARPGROUPS>
struct GateSums {
  f32 of_sum[WARPGROUPS][CHUNK], of_beta[WARPGROUPS + 1][CHUNK], of_last[4 * WARPGROUPS];

  // By one warp. A token's g is in the running sums of all the tokens from it on.
  template <class Io>
  LG_FN void put(const Io& io, Chunk at) const {
    const int lane = threadIdx.x % 32;
    f32 own[2] = {}, last = 0;
#pragma unroll
    for (int n = 0; n < 2 * WARPGROUPS; ++n) own[n % 2] += of_sum[n / 2][2 * lane + n % 2];
#pragma unroll
    for (f32 x : of_last) last += x;
    f32 sum = own[0] + own[1];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const f32 after = __shfl_down_sync(0xffffffff, sum, distance);
      if (lane + distance < 32) sum += after;
    }
    const f32 after = __shfl_down_sync(0xffffffff, sum, 1);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const idx token = at.first() + 2 * lane + e;
      f32 g[1] = {(e ? (lane < 31 ? after : 0) + own[1] : sum) + last}, beta[1] = {};
#pragma unroll
      for (const auto& each : of_beta) beta[0] += each[2 * lane + e];
      if (token >= io.tokens()) continue;
      lg_put<typename Io::Out3>(io, g, at.batch, token, at.head);
      lg_put<typename Io::Out4>(io, beta, at.batch, token, at.head);
    }
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  typedef Tile<Mma, CHUNK> T;
  typedef f32 Acc[CHUNK / 2];
  constexpr int WIDE = Io::WIDE, WARPGROUPS = Io::WARPGROUPS, TEAM = 128 * WARPGROUPS, SHARERS = Io::SHARERS;
  constexpr u32 STAGES = Io::STAGES, PARTS = (Io::VALUE_DIM + CHUNK - 1) / CHUNK, STEPS = SHARERS * PARTS, GROUPS = Io::VALUE_HEADS / SHARERS;
  constexpr int STAGE_BYTES = (4 + 2 * WARPGROUPS) * TILE_BYTES, STATE_VECS = 8 * WIDE;
  typedef RowVectors<TEAM> My;
  const int warpgroup = lg_warpgroup(), column = CHUNK * warpgroup;

  const T queries{smem, STAGES * STAGE_BYTES}, keys = queries.from_column(WIDE);
  // The cotangents of the scores, and of the system without and with beta. Each is rounded once and used
  // both ways round, or what cancels in the gradient of g would not.
  const T of_scores = keys.from_column(WIDE), of_overlaps = of_scores.from_column(CHUNK), of_system = of_overlaps.from_column(CHUNK);
  const int rest = of_system.from_column(CHUNK).start;
  // A head's factors outlast its last stage, so they have one more.
  const auto factors_of = [=](u32 step) { return Factors{smem, rest + (int)(step % (STAGES + 1)) * FACTOR_BYTES}; };
  auto& sums = *(GateSums<WARPGROUPS>*)(smem + rest + (STAGES + 1) * FACTOR_BYTES);
  static_assert(STAGES * STAGE_BYTES + (2 * WARPGROUPS + 3) * TILE_BYTES + (STAGES + 1) * FACTOR_BYTES + sizeof(sums) == Io::SHARED_BYTES);
  struct Stage { T cotangents, u, y, v, states, later; };
  const auto stage_of = [=](u32 step) {
    const auto at = [=](int n) { return T{smem, (int)(step % STAGES) * STAGE_BYTES + n * TILE_BYTES}; };
    return Stage{at(0), at(1), at(2), at(3), at(4), at(4 + WARPGROUPS)};
  };

  const u32 steps = (io.items() - tile + io.blocks() - 1) / io.blocks() * STEPS;
  const auto chunk_of = [&](u32 step) {
    const uidx item = tile + (uidx)(step / STEPS) * io.blocks(), chunk = item / GROUPS;
    return Chunk{(idx)(chunk / io.chunks()), (idx)(item % GROUPS * SHARERS + step % STEPS / PARTS), (idx)(chunk % io.chunks())};
  };
  const auto fetch = [&](u32 step) {
    if (step < steps) {
      const My my{lg_fresh_thread()};
      const Chunk at = chunk_of(step);
      const Stage to = stage_of(step);
      const int part = step % PARTS, channel = part * CHUNK, columns = Io::VALUE_DIM % CHUNK ? Io::VALUE_DIM - channel : CHUNK;
      const idx first = at.first(), rows = io.tokens() - first;
      my.fetch(to.cotangents, io.cotangent() + io.cotangent(at.batch, first, at.head, channel), io.cotangent_pitch(), rows, columns);
      my.fetch(to.u, io.u() + io.u(at.batch, first, at.head, channel), io.u_pitch(), rows, columns);
      my.fetch(to.y, io.y() + io.y(at.batch, first, at.head, channel), io.y_pitch(), rows, columns);
      my.fetch(to.v, io.v() + io.v(at.batch, first, at.head, channel), io.v_pitch(), rows, columns);
#pragma unroll
      for (int i = 0; i < STATE_VECS / TEAM; ++i) {
        const u32 vec = i * TEAM + my.thread, warp = vec / (2 * WIDE), p = vec / 8 % (WIDE / 4), row = 16 * warp + p % 2 * 8 + vec % 8;
        lg_cp_async(lg_shared_address(smem, to.states.vec(row, p / 2)), io.states() + io.states(at.batch, at.head, at.number, part, 8 * vec), true);
        lg_cp_async(lg_shared_address(smem, to.later.vec(row, p / 2)), io.later() + io.later(at.batch, at.head, at.number, part, 8 * vec), true);
      }
      factors_of(step).fetch(io, at);
    }
    lg_cp_async_commit();
  };
  const auto fetch_keys = [&](Chunk at) {
    const My my{lg_fresh_thread()};
    const idx head = at.head / Io::HEADS_PER_KEY, first = at.first(), rows = io.tokens() - first;
#pragma unroll
    for (int from = 0; from < WIDE; from += CHUNK) {
      my.fetch(queries.from_column(from), io.q() + io.q(at.batch, first, head, from), io.q_pitch(), rows, Io::KEY_DIM - from);
      my.fetch(keys.from_column(from), io.k() + io.k(at.batch, first, head, from), io.k_pitch(), rows, Io::KEY_DIM - from);
    }
    lg_cp_async_commit();
  };

  lg_grid_dep_wait();
#pragma unroll
  for (u32 step = 0; step < STAGES; ++step) fetch(step);
  for (u32 step = 0; step < steps;) {
    Acc of_q, of_k;
    Chunk at;
#pragma unroll 1
    for (int sharer = 0; sharer < SHARERS; ++sharer) {
      at = chunk_of(step);
      // A key is `reading` the state and the keys before it, and is `written` for those after it. Of two
      // warpgroups, one has the `weights` for the scores and the other those for the system.
      Acc asking = {}, reading = {}, written = {}, weights[2 / WARPGROUPS] = {};
      f32 through_values[My::COUNT] = {}, kept = 0;
#pragma unroll 1
      for (int part = 0; part < PARTS; ++part, ++step) {
        const Stage in = stage_of(step);
        lg_cp_async_wait<Mma, STAGES - 1>();
        lg_start_mmas<Mma>([&] {
          lg_mma_AB(asking, in.cotangents, in.states.from_column(column));
          lg_mma_AB(reading, in.y, in.states.from_column(column));
          lg_mma_AB(written, in.u, in.later.from_column(column));
#pragma unroll
          for (int n = 0; n < 2 / WARPGROUPS; ++n) lg_mma_ABt<CHUNK>(weights[n], in.cotangents.from_column(2 * CHUNK * (warpgroup + n)), in.u, true);
        }, asking, reading, written, weights[0], weights[2 / WARPGROUPS - 1]);
        if (sharer == 0 && part == 0) fetch_keys(at);
        const My my{lg_fresh_thread()};
#pragma unroll
        for (int i = 0; i < My::COUNT; ++i) {
          const idx token = at.first() + my.row(i), vec = part * CHUNK / 8 + my.vec();
          f32 of_v[8];
          lg_read_vector<Mma>(of_v, smem + my.place(in.y, i));
          through_values[i] = lg_dot<Mma>(smem + my.place(in.y, i), smem + my.place(in.v, i), through_values[i]);
#pragma unroll
          for (f32& x : of_v) x *= factors_of(step).of(BETA, my.row(i));
          if (token < io.tokens() && 8 * vec < Io::VALUE_DIM) lg_put<typename Io::Out2>(io, of_v, at.batch, token, at.head, vec);
        }
#pragma unroll
        for (int i = 0; i < STATE_VECS / TEAM; ++i) {
          const int offset = 16 * (i * TEAM + my.thread);
          kept = lg_dot<Mma>(smem + in.states.start + offset, smem + in.later.start + offset, kept);
        }
        lg_finish_mmas<Mma>(asking, reading, written, weights[0], weights[2 / WARPGROUPS - 1]);
        __syncthreads();
        fetch(step + STAGES);
      }

      const Factors factors = factors_of(step - 1);
      u32 pairs[CHUNK / 4];
#pragma unroll
      for (int n = 0; n < 2 / WARPGROUPS; ++n) {
        const int is_system = warpgroup + n;
#pragma unroll
        for (int i = 0; i < CHUNK / 2; ++i) weights[n][i] = factors.decayed(weights[n][i] * (is_system ? -1 : io.scale()), i, is_system);
        lg_narrow<Mma>(weights[n], pairs);
        lg_give<false>(of_scores.from_column(CHUNK * is_system), pairs);
        if (!is_system) continue;
#pragma unroll
        for (int i = 0; i < CHUNK / 2; ++i) weights[n][i] *= factors.of_row(BETA, i);
        lg_narrow<Mma>(weights[n], pairs);
        lg_give<false>(of_system, pairs);
      }
      // For the queries and keys too, unless a later step has waited for them.
      lg_cp_async_wait<Mma, PARTS == 1 ? 1 : STAGES>();

      const T my_queries = queries.from_column(column), my_keys = keys.from_column(column);
      f32 of_sum[2] = {}, of_beta[2] = {}, of_last = kept * factors.of(SINCE, CHUNK - 1);
      lg_take<false>(pairs, my_keys);
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) {
        const f32 since = factors.of_row(SINCE, i), key = lg_half_of<Mma>(pairs[i / 2], i % 2);
        asking[i] *= io.scale() * since, reading[i] *= -since, written[i] *= factors.of_row(UNTIL, i);
        of_beta[i / 2 % 2] = fmaf(key, reading[i], of_beta[i / 2 % 2]), of_last = fmaf(key, written[i], of_last);
        reading[i] *= factors.of_row(BETA, i);
      }
      Acc& without_beta = weights[0];
      lg_multiply<Mma>([&] {
        lg_mma_AB(asking, of_scores, my_keys);
        lg_mma_AB(reading, of_system, my_keys);
        lg_mma_AB(without_beta, of_overlaps, my_keys, false);
        lg_mma_AtB<CHUNK>(written, of_scores, my_queries);
        lg_mma_AtB<CHUNK>(written, of_system, my_keys);
      }, asking, reading, written, without_beta);
      lg_take<false>(pairs, my_keys);
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) {
        const f32 key = lg_half_of<Mma>(pairs[i / 2], i % 2);
        of_beta[i / 2 % 2] = fmaf(key, without_beta[i], of_beta[i / 2 % 2]);
        of_sum[i / 2 % 2] = fmaf(key, reading[i] - written[i], of_sum[i / 2 % 2]);
        of_q[i] = sharer ? of_q[i] + asking[i] : asking[i];
        of_k[i] = sharer ? of_k[i] + (reading[i] + written[i]) : reading[i] + written[i];
      }
      lg_take<false>(pairs, my_queries);
#pragma unroll
      for (int i = 0; i < CHUNK / 2; ++i) of_sum[i / 2 % 2] = fmaf(lg_half_of<Mma>(pairs[i / 2], i % 2), asking[i], of_sum[i / 2 % 2]);

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const f32 found[2] = {lg_sum_warp<4>(of_sum[half]), lg_sum_warp<4>(of_beta[half])};
        if (threadIdx.x % 4 == 0) sums.of_sum[warpgroup][lg_row_of(2 * half)] = found[0], sums.of_beta[warpgroup][lg_row_of(2 * half)] = found[1];
      }
#pragma unroll
      for (int i = 0; i < My::COUNT; ++i) {
        const f32 found = lg_sum_warp<8>(through_values[i]);
        if (threadIdx.x % 8 == 0) sums.of_beta[WARPGROUPS][My{threadIdx.x}.row(i)] = found;
      }
      of_last = lg_sum_warp<32>(of_last);
      if (threadIdx.x % 32 == 0) sums.of_last[threadIdx.x / 32] = of_last;
      __syncthreads();
      if (threadIdx.x < 32) sums.put(io, at);
    }
    lg_put_rows<typename Io::Out0>(io, of_q, at, column);
    lg_put_rows<typename Io::Out1>(io, of_k, at, column);
  }
}

}  // namespace lg::delta_fused_gradients
