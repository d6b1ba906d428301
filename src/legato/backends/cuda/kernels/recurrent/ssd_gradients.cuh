// SSD's gradients in one chunk, from the state S before it and the cotangent Z of the state after it.
//
// With L[i, j] = exp(G[i] - G[j]) for j <= i, and W[i, j] = dy[i] . x[j] * L[i, j] * dt[j]:
//
//   u = (C B' * L)' dy + until * B Z'       dx = dt * u + D * dy
//   dC = W B + since * dy S                 dB = W' C + until * dt * x Z
//
// A block takes some of a group's heads, a part at a time, and sums dB and dC over them. Its first warpgroup works on
// the transposes of the triangles, and sums W, which is then multiplied only once. The second holds dB and dC.
//
// The gradient of a token's dt * A is the sum of all that passes through its decay: from S or an earlier token, to Z or
// to its own or a later output. Only the terms from token to token are added as differences, and those in float32.
#pragma once
#include "recurrent/ssd.cuh"

namespace lg::ssd_gradients {
using namespace ssd;

// What the warps find for each token of a step, and for the whole chunk.
struct Sums {
  f32 dt[SIDE], x_dot_u[SIDE];
  f32 to_tokens[SIDE], from_tokens[4][SIDE], to_state[SIDE], from_state[SIDE];
  f32 state_to_state[4], of_d[4];
};

template <class Io>
struct Gradients {
  typedef typename Io::Mma Mma;
  typedef Tile<Mma, SIDE> Square;
  static constexpr int WIDE = Io::WIDE, STAGES = Io::STAGES, THREADS = 2 * WARPGROUP, WIDE_BYTES = WIDE / SIDE * TILE_BYTES;
  static constexpr int RING = 2 * WIDE_BYTES + TILE_BYTES, TILES_BYTES = 2 * (TILE_BYTES + WIDE_BYTES), STAGE_BYTES = TILES_BYTES + FACTOR_BYTES;

  const Io& io;
  char* smem;
  const Chunk at;
  const int group, split, first_part, count;

  LG_FN Square b() const { return {smem, 0}; }
  LG_FN Square c() const { return {smem, WIDE_BYTES}; }
  LG_FN Square staging() const { return {smem, 2 * WIDE_BYTES}; }
  LG_FN Square x(int step) const { return {smem, RING + step % STAGES * STAGE_BYTES}; }
  LG_FN Square dy(int step) const { return x(step).from_column(SIDE); }
  LG_FN Square before(int step) const { return x(step).from_column(2 * SIDE); }
  LG_FN Square after(int step) const { return before(step).from_column(WIDE); }
  LG_FN Factors& factors(int step) const { return *(Factors*)(smem + x(step).start + TILES_BYTES); }
  LG_FN Sums& sums(int step) const { return ((Sums*)(smem + RING + STAGES * STAGE_BYTES))[step & 1]; }
  LG_FN Part<Io> part_at(int step) const { return Part<Io>(first_part + step); }

  LG_FN void fetch(int step) const {
    if (step < count) {
      const Part<Io> part = part_at(step);
      // No sweep has written the states of a slot without tokens.
      const int rows = at.tokens ? Io::HEAD_DIM - part.first() : 0;
      part.template fetch<THREADS>(x(step), io.x() + io.x(at.batch, at.first, part.head, part.first()), io.x_pitch(), at);
      part.template fetch<THREADS>(dy(step), io.dy() + io.dy(at.batch, at.first, part.head, part.first()), io.dy_pitch(), at);
      lg_cp_async_tile<Io::STATE_DIM, WIDE, THREADS>(before(step), io.before() + io.before(at.slot, part.head, part.first(), 0), io.before_pitch(), rows);
      lg_cp_async_tile<Io::STATE_DIM, WIDE, THREADS>(after(step), io.after() + io.after(at.slot, part.head, part.first(), 0), io.after_pitch(), rows);
      factors(step).fetch(io, at.slot, part.head);
    }
    lg_cp_async_commit();
  }

  LG_FN void begin() const {
    lg_cp_async_tile<Io::STATE_DIM, WIDE, THREADS>(b(), io.b() + io.b(at.batch, at.first, group, 0), io.b_pitch(), at.tokens);
    lg_cp_async_tile<Io::STATE_DIM, WIDE, THREADS>(c(), io.c() + io.c(at.batch, at.first, group, 0), io.c_pitch(), at.tokens);
    lg_cp_async_commit();
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) fetch(step);
    lg_cp_async_wait<Mma, STAGES - 1>();
  }

  LG_FN void await(int step) const {
    if (STAGES == 1) sync_roles(), fetch(step);
    lg_cp_async_wait<Mma, (STAGES > 1 ? STAGES - 2 : 0)>();
    if (STAGES > 1) fetch(step + STAGES - 1);
  }

  // The dot products of this thread's two rows of `acc` with those of `pairs`.
  static LG_FN void row_dots(f32 (&dots)[2], const f32 (&acc)[ACC], const u32 (&pairs)[PAIRS]) {
    dots[0] = dots[1] = 0;
#pragma unroll
    for (int p = 0; p < PAIRS; ++p) {
      const float2 pair = widen_pair<Mma>(pairs[p]);
      dots[p % 2] = fmaf(pair.y, acc[2 * p + 1], fmaf(pair.x, acc[2 * p], dots[p % 2]));
    }
  }

  static LG_FN void put_rows(f32 (&to)[SIDE], f32 upper, f32 lower) {
    upper = lg_reduce_warp<4>(upper, add), lower = lg_reduce_warp<4>(lower, add);
    if (threadIdx.x % 4 == 0) to[pair_row(0)] = upper, to[pair_row(1)] = lower;
  }

  static LG_FN void put_warp(f32 (&to)[4], f32 value) {
    value = lg_reduce_warp<32>(value, add);
    if (threadIdx.x % 32 == 0) to[my_warp()] = value;
  }

  LG_FN void store_dx(const f32 (&dx)[ACC], Part<Io> part) const {
    u32 pairs[PAIRS];
    lg_narrow<Mma>(dx, pairs);
    store_pairs<false>(staging(), pairs);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 16 * my_warp() + 4 * i + threadIdx.x % 32 / 8, vec = threadIdx.x % 8;
      f32 values[8];
      widen_vector<Mma>(*(const uint4*)(smem + staging().vec(row, vec)), values);
      if (row < at.tokens && part.has(8 * vec)) lg_put<typename Io::Out0>(io, values, at.batch, at.first + row, part.head, part.first() / 8 + vec);
    }
    __syncwarp();
  }

  // Rows are j, and columns i.
  LG_FN void triangles() const {
    f32 products[ACC], w_sum[ACC] = {};
    lg_start_mmas<Mma>([&] { lg_mma_ABt<WIDE>(products, b(), c(), false); }, products);
    lg_finish_mmas<Mma>(products);
#pragma unroll 1
    for (int step = 0; step < count; ++step) {
      f32 d[1], w[ACC], u[ACC], dots[2], to_tokens[2] = {}, from_tokens[PAIRS] = {}, of_d = 0;
      u32 inputs[PAIRS], pairs[PAIRS];
      io.load_d(part_at(step).head, d);
      await(step);
      lg_start_mmas<Mma>([&] { lg_mma_ABt<SIDE>(w, x(step), dy(step), false), lg_mma_ABt<WIDE>(u, b(), after(step), false); }, w, u);
      const Factors& own = factors(step);
      Sums& found = sums(step);
      const f32 dt[] = {own.at[DT][pair_row(0)], own.at[DT][pair_row(1)]}, until[] = {own.until(pair_row(0)), own.until(pair_row(1))};
      if (threadIdx.x < SIDE) found.dt[threadIdx.x] = own.at[DT][threadIdx.x];
      load_pairs<false>(inputs, x(step));
      lg_finish_mmas<Mma>(w, u);

#pragma unroll
      for (int i = 0; i < ACC; ++i) {
        const int p = i / 2, later = pair_column(p) + i % 2 - pair_row(p);
        const float2 logs = own.of_columns(LOG, p);
        const f32 decay = lg_approx_exp2((i % 2 ? logs.y : logs.x) - own.at[LOG][pair_row(p)]);
        const f32 weight = later >= 0 ? w[i] * dt[p % 2] * decay : 0, passed = later > 0 ? weight * products[i] : 0;
        if (later == 0) of_d += w[i];
        w_sum[i] += weight, to_tokens[p % 2] += passed, from_tokens[i / 4 * 2 + i % 2] += passed;
        w[i] = later >= 0 ? products[i] * decay : 0;
        u[i] *= until[p % 2];
      }
      row_dots(dots, u, inputs);
      lg_narrow<Mma>(w, pairs);
      lg_start_mmas<Mma>([&] { lg_mma_rs_AB(u, pairs, dy(step)); }, u, pairs);
      put_rows(found.to_state, dots[0] * dt[0], dots[1] * dt[1]);
      put_rows(found.to_tokens, to_tokens[0], to_tokens[1]);
      put_warp(found.of_d, of_d);
      reduce_scatter<PAIRS, 4>(from_tokens);
      ((float2*)found.from_tokens[my_warp()])[threadIdx.x % 32] = {from_tokens[0], from_tokens[1]};
      lg_finish_mmas<Mma>(u, pairs);

      row_dots(dots, u, inputs);
      put_rows(found.x_dot_u, dots[0], dots[1]);
      load_pairs<false>(inputs, dy(step));
#pragma unroll
      for (int p = 0; p < PAIRS; ++p) {
        const float2 pair = widen_pair<Mma>(inputs[p]);
        u[2 * p] = fmaf(d[0], pair.x, dt[p % 2] * u[2 * p]), u[2 * p + 1] = fmaf(d[0], pair.y, dt[p % 2] * u[2 * p + 1]);
      }
      store_dx(u, part_at(step));
    }
    u32 pairs[PAIRS];
    lg_narrow<Mma>(w_sum, pairs);
    store_pairs<false>(staging(), pairs);
    sync_roles();
  }

  // One warp turns a step's sums into the gradients of dt, A and D. A lane has two tokens.
  LG_FN void finish(int step, f32 a) const {
    if (my_warp() > 0) return;
    const Sums& found = sums(step);
    const Part<Io> part = part_at(step);
    const int first = threadIdx.x % 32 * 2;
    const auto of_warps = [](const f32(&x)[4]) { return (x[0] + x[1]) + (x[2] + x[3]); };
    f32 net[2], of_a = 0;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int t = first + e;
      net[e] = of_warps({found.from_tokens[0][t], found.from_tokens[1][t], found.from_tokens[2][t], found.from_tokens[3][t]}) - found.to_tokens[t] + found.from_state[t];
    }
    const f32 both = exclusive_sum<true>(net[0] + net[1]) + net[1] + exclusive_sum<false>(found.to_state[first] + found.to_state[first + 1]) + of_warps(found.state_to_state);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int t = first + e;
      const f32 of_log = found.dt[t] * in_base_2(a) < MIN_LOG ? 0 : both + (e ? found.to_state[first] : net[0]);
      of_a = fmaf(found.dt[t], of_log, of_a);
      if (t < at.tokens) lg_put<typename Io::Out1>(io, {fmaf(a, of_log, found.x_dot_u[t])}, at.batch, at.first + t, part.head, part.number);
    }
    of_a = lg_reduce_warp<32>(of_a, add);
    if (first == 0) lg_put<typename Io::Out4>(io, {of_a, of_warps(found.of_d)}, at.slot, part.head, part.number, 0);
  }

  static LG_FN void scale_rows(u32 (&pairs)[PAIRS], const f32 (&factors)[2]) {
    f32 scaled[ACC];
#pragma unroll
    for (int p = 0; p < PAIRS; ++p) {
      const float2 pair = widen_pair<Mma>(pairs[p]);
      scaled[2 * p] = pair.x * factors[p % 2], scaled[2 * p + 1] = pair.y * factors[p % 2];
    }
    lg_narrow<Mma>(scaled, pairs);
  }

  // This thread's share of S . Z.
  LG_FN f32 states_dot(int step) const {
    f32 dots[2] = {};
#pragma unroll 2
    for (int offset = threadIdx.x % WARPGROUP * 16; offset < WIDE_BYTES; offset += WARPGROUP * 16) {
      f32 s[8], z[8];
      widen_vector<Mma>(*(const uint4*)(smem + before(step).start + offset), s);
      widen_vector<Mma>(*(const uint4*)(smem + after(step).start + offset), z);
#pragma unroll
      for (int i = 0; i < 8; ++i) dots[i % 2] = fmaf(s[i], z[i], dots[i % 2]);
    }
    return dots[0] + dots[1];
  }

  LG_FN void states() const {
    f32 db[WIDE / 2] = {}, dc[WIDE / 2] = {}, a[1];
    u32 cotangents[PAIRS], inputs[PAIRS];
#pragma unroll 1
    for (int step = 0; step < count; ++step) {
      f32 read[ACC], dots[2];
      await(step);
      if (step > 0) finish(step - 1, a[0]);
      io.load_a(part_at(step).head, a);
      lg_start_mmas<Mma>([&] { lg_mma_ABt<WIDE>(read, c(), before(step), false); }, read);
      const Factors& own = factors(step);
      const int rows[] = {pair_row(0), pair_row(1)};
      const f32 since[] = {own.since(rows[0]), own.since(rows[1])};
      load_pairs<false>(cotangents, dy(step));
      lg_finish_mmas<Mma>(read);
      row_dots(dots, read, cotangents);
      load_pairs<false>(inputs, x(step));
      scale_rows(cotangents, since);
      scale_rows(inputs, {own.until(rows[0]) * own.at[DT][rows[0]], own.until(rows[1]) * own.at[DT][rows[1]]});
      lg_start_mmas<Mma>([&] { lg_mma_rs_AB(dc, cotangents, before(step)), lg_mma_rs_AB(db, inputs, after(step)); }, db, dc, cotangents, inputs);
      put_rows(sums(step).from_state, dots[0] * since[0], dots[1] * since[1]);
      put_warp(sums(step).state_to_state, states_dot(step) * own.since(SIDE - 1));
      lg_finish_mmas<Mma>(db, dc, cotangents, inputs);
    }
    sync_roles();
    finish(count - 1, a[0]);
    load_pairs<false>(inputs, staging()), load_pairs<true>(cotangents, staging());
    lg_start_mmas<Mma>([&] { lg_mma_rs_AB(dc, cotangents, b()), lg_mma_rs_AB(db, inputs, c()); }, db, dc, cotangents, inputs);
    lg_finish_mmas<Mma>(db, dc, cotangents, inputs);
#pragma unroll
    for (int p = 0; p < WIDE / 4; ++p)
      if (pair_row(p) < at.tokens && pair_column(p) < Io::STATE_DIM) {
        lg_put<typename Io::Out2>(io, {db[2 * p], db[2 * p + 1]}, at.batch, at.first + pair_row(p), group, split, pair_column(p) / 2);
        lg_put<typename Io::Out3>(io, {dc[2 * p], dc[2 * p + 1]}, at.batch, at.first + pair_row(p), group, split, pair_column(p) / 2);
      }
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int GROUPS = Io::HEADS / Io::HEADS_PER_GROUP, PARTS = Io::HEADS_PER_GROUP * Part<Io>::COUNT;
  const int splits = io.splits(), split = tile % splits, group = tile / splits % GROUPS;
  const int first = split * PARTS / splits, end = (split + 1) * PARTS / splits;
  lg_grid_dep_wait();
  const Gradients<Io> gradients{io, smem, chunk_in_slot(io, tile / splits / GROUPS), group, split, group * PARTS + first, end - first};
  gradients.begin();
  if (lg_warpgroup() == 0) gradients.triangles();
  else gradients.states();
}

}  // namespace lg::ssd_gradients
