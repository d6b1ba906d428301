// The chunked gated delta rule, backward: the gradients of a chunk's queries, keys and gates.
//
// A block takes 64 value channels of one head.
#pragma once
#include "recurrent/delta_chunk.cuh"

namespace lg::delta_gradients {
using namespace delta;

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int WIDE = Io::WIDE, PARTS = (Io::VALUE_DIM + CHUNK - 1) / CHUNK;
  const int part = tile % PARTS, channel = part * CHUNK;
  const uidx item = tile / PARTS / Io::VALUE_HEADS;
  const Chunk at{(idx)(item / io.chunks()), (idx)(tile / PARTS % Io::VALUE_HEADS), (idx)(item % io.chunks())};
  const Tile<Mma, CHUNK> queries{smem, 0}, keys = queries.from_column(WIDE), states = keys.from_column(WIDE), later = states.from_column(WIDE);
  const Tile<Mma, CHUNK> cotangents = later.from_column(WIDE), u = cotangents.from_column(CHUNK), y = u.from_column(CHUNK);
  const Factors factors{smem, y.from_column(CHUNK).start};

  lg_grid_dep_wait();
  lg_fetch_queries_and_keys(io, queries, at);
  lg_cp_async_tile<Io::KEY_DIM, WIDE, THREADS>(states, io.states() + io.states(at.batch, at.head, at.number, channel, 0), io.states_pitch(), Io::VALUE_DIM - channel);
  lg_cp_async_tile<Io::KEY_DIM, WIDE, THREADS>(later, io.later() + io.later(at.batch, at.head, at.number, channel, 0), io.later_pitch(), Io::VALUE_DIM - channel);
  lg_fetch_values(io, cotangents, io.cotangent() + io.cotangent(at.batch, at.first(), at.head, channel), io.cotangent_pitch(), at, channel);
  lg_fetch_values(io, u, io.u() + io.u(at.batch, at.first(), at.head, channel), io.u_pitch(), at, channel);
  lg_fetch_values(io, y, io.y() + io.y(at.batch, at.first(), at.head, channel), io.y_pitch(), at, channel);
  factors.fetch(io, at);
  lg_cp_async_commit();
  lg_cp_async_wait<Mma, 0>();

  typedef f32 Acc[WIDE / 2];
  u32 pairs[CHUNK / 4];
  // acc = factor * row factor * (left @ right)
  const auto start = [&](Acc& acc, Tile<Mma, CHUNK> left, Tile<Mma, CHUNK> right, Factor which, f32 factor) {
#pragma unroll
    for (f32& sum : acc) sum = 0;
    lg_take<false>(pairs, left);
    lg_multiply<Mma>([&] { lg_mma_rs_AB(acc, pairs, right); }, acc, pairs);
#pragma unroll
    for (int i = 0; i < WIDE / 2; ++i) acc[i] *= factor * factors.of_row(which, i);
  };
  // acc += weights @ right, for the cotangent a @ transpose(b) of the scores or of the system.
  enum Of { SCORES, SYSTEM, SYSTEM_WITHOUT_BETA };
  const auto add = [&](Acc& acc, Tile<Mma, CHUNK> a, Tile<Mma, CHUNK> b, Tile<Mma, CHUNK> right, Of of, bool transposed) {
    f32 weights[CHUNK / 2] = {};
    lg_multiply<Mma>([&] { lg_mma_ABt<CHUNK>(weights, a, b, true); }, weights);
#pragma unroll
    for (int i = 0; i < CHUNK / 2; ++i) {
      f32 x = weights[i] * (of == SCORES ? io.scale() : -1);
      if (of == SYSTEM) x *= transposed ? factors.of_column(BETA, i) : factors.of_row(BETA, i);
      weights[i] = transposed ? factors.template decayed<true>(x, i, of != SCORES) : factors.decayed(x, i, of != SCORES);
    }
    lg_narrow<Mma>(weights, pairs);
    lg_multiply<Mma>([&] { lg_mma_rs_AB(acc, pairs, right); }, acc, pairs);
  };
  const auto dot = [&](const Acc& acc, Tile<Mma, CHUNK> rows, int half) {
    f32 sum = 0;
#pragma unroll
    for (int i = 2 * half; i < WIDE / 2; i += 4) {
      const u32 pair = rows.from_column(i / 4 * 8).template read<u32>(lg_row_of(i), i / 4 * 8 % Mma::ATOM + lg_my_column());
      sum = fmaf(acc[i + 1], lg_half_of<Mma>(pair, 1), fmaf(acc[i], lg_half_of<Mma>(pair, 0), sum));
    }
    return lg_reduce_warp<4>(sum, [](f32 a, f32 b) { return a + b; });
  };
  const auto wanted = [&](int i) { return at.first() + lg_row_of(i) < io.tokens() && lg_column_of(i) < Io::KEY_DIM; };

  Acc reading, written;
  f32 gates[2][3];
  start(reading, cotangents, states, SINCE, io.scale());
  add(reading, cotangents, u, keys, SCORES, false);
#pragma unroll
  for (int i = 0; i < WIDE / 2; i += 2) {
    const f32 found[2] = {reading[i], reading[i + 1]};
    if (wanted(i)) lg_put<typename Io::Out0>(io, found, at.batch, at.first() + lg_row_of(i), at.head, part, lg_column_of(i) / 2);
  }
  gates[0][0] = dot(reading, queries, 0), gates[1][0] = dot(reading, queries, 1);

  // Weights must round alike both ways round, or what cancels in the gradient of G would not. So the
  // gradient of beta has a GEMM of its own.
  start(reading, y, states, SINCE, -1);
#pragma unroll
  for (int i = 0; i < WIDE / 2; ++i) written[i] = reading[i], reading[i] *= factors.of_row(BETA, i);
  add(written, y, u, keys, SYSTEM_WITHOUT_BETA, false);
  gates[0][1] = dot(written, keys, 0), gates[1][1] = dot(written, keys, 1);
  add(reading, y, u, keys, SYSTEM, false);
  start(written, u, later, UNTIL, 1);
  gates[0][2] = dot(written, keys, 0), gates[1][2] = dot(written, keys, 1);
  add(written, u, cotangents, queries, SCORES, true);
  add(written, u, y, keys, SYSTEM, true);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    gates[half][0] += dot(reading, keys, half) - dot(written, keys, half);
    const idx token = at.first() + lg_row_of(2 * half);
#pragma unroll
    for (int n = 0; n < 3; ++n) {
      const f32 found[1] = {gates[half][n]};
      if (threadIdx.x % 4 == 0 && token < io.tokens()) lg_put<typename Io::Out2>(io, found, at.batch, token, at.head, part, n);
    }
  }
#pragma unroll
  for (int i = 0; i < WIDE / 2; i += 2) {
    const f32 found[2] = {reading[i] + written[i], reading[i + 1] + written[i + 1]};
    if (wanted(i)) lg_put<typename Io::Out1>(io, found, at.batch, at.first() + lg_row_of(i), at.head, part, lg_column_of(i) / 2);
  }
}

}  // namespace lg::delta_gradients
