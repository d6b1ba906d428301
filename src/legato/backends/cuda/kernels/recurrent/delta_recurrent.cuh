// The fused recurrent gated delta rule: token by token, with the state in registers.
//
// A warp takes LANES * WIDTH columns of one head's state. LANES neighbouring threads share a row, and
// each thread holds EACH neighbouring rows, so sums over the rows need only shuffles. A token is
// fetched while the one before it is computed. A thread stores just the elements that it loaded.
//
// Requires: WIDTH divides the columns, VEC divides both EACH and the rows, and 32 / LANES * EACH rows
// cover them.
#pragma once
#include "prelude.cuh"

namespace lg::delta_steps {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int LANES = Io::LANES, WIDTH = Io::WIDTH, EACH = Io::EACH, VEC = Io::VEC, KEY_DIM = Io::KEY_DIM;
  constexpr int VECS = Io::VALUE_DIM / WIDTH, ABREAST = (VECS + LANES - 1) / LANES;
  constexpr bool WHOLE = 32 / LANES * EACH == KEY_DIM;
  const uidx warp = (uidx)tile * (Io::THREADS / 32) + threadIdx.x / 32;
  const idx sequence = warp / ABREAST / Io::VALUE_HEADS, head = warp / ABREAST % Io::VALUE_HEADS;
  const idx wanted = warp % ABREAST * LANES + threadIdx.x % LANES, column = lg_min(wanted, VECS - 1);
  const int top = threadIdx.x % 32 / LANES * EACH;
  const auto over_rows = [](f32 x) {
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2) x += lg_shuffle(x, distance);
    return x;
  };

  // A persistent kernel's block may have more threads.
  const bool is_live = threadIdx.x < Io::THREADS && sequence < io.sequences();
  f32 state[EACH][WIDTH] = {};
  if (!Io::INVARIANT) io.wait();
#pragma unroll
  for (int r = 0; r < EACH; ++r)
    if (is_live) io.load_state(sequence, head, lg_min(top + r, KEY_DIM - 1), column, state[r]);
  if (Io::INVARIANT) io.wait();
  if (!is_live) return;
  idx batch = sequence, first = 0, end = io.tokens();
  if constexpr (Io::PACKED) {
    i64 from[1], to[1];
    io.load_bounds(sequence, from), io.load_bounds(sequence + 1, to);
    batch = 0, first = from[0], end = to[0];
  }

  struct Token { f32 q[EACH / VEC][VEC], k[EACH / VEC][VEC], v[WIDTH], g[1], beta[1]; } next = {};
  const auto fetch = [&](idx t) {
#pragma unroll
    for (int i = 0; i < EACH / VEC; ++i) {
      const int vec = lg_min(top / VEC + i, KEY_DIM / VEC - 1);
      io.load_q(batch, t, head / Io::HEADS_PER_KEY, vec, next.q[i]);
      io.load_k(batch, t, head / Io::HEADS_PER_KEY, vec, next.k[i]);
    }
    io.load_v(batch, t, head, column, next.v);
    io.load_g(batch, t, head, next.g), io.load_beta(batch, t, head, next.beta);
  };
  if (first < end) fetch(first);
#pragma unroll 1
  for (idx t = first; t < end; ++t) {
    const Token token = next;
    if (!Io::SINGLE && t + 1 < end) fetch(t + 1);
    // Rows beyond the last repeat it, and are left out of every sum.
    const auto live = [&](int r) { return WHOLE || top + r < KEY_DIM; };
    const auto q = [&](int r) { return token.q[r / VEC][r % VEC]; };
    const auto k = [&](int r) { return token.k[r / VEC][r % VEC]; };
    f32 q_factor = io.scale(), k_factor = 1;
    if (Io::L2NORM) {
      f32 qq = 0, kk = 0;
#pragma unroll
      for (int r = 0; r < EACH; ++r)
        if (live(r)) qq = fmaf(q(r), q(r), qq), kk = fmaf(k(r), k(r), kk);
      q_factor *= rsqrtf(over_rows(qq) + io.eps()), k_factor = rsqrtf(over_rows(kk) + io.eps());
    }
    const f32 decay = expf(token.g[0]);
    f32 out[WIDTH];
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      f32 recalled = 0, read = 0;
#pragma unroll
      for (int r = 0; r < EACH; ++r) {
        state[r][c] *= decay;
        if (live(r)) recalled = fmaf(k(r), state[r][c], recalled);
      }
      const f32 change = token.beta[0] * k_factor * (token.v[c] - k_factor * over_rows(recalled));
#pragma unroll
      for (int r = 0; r < EACH; ++r) {
        state[r][c] = fmaf(k(r), change, state[r][c]);
        if (live(r)) read = fmaf(q(r), state[r][c], read);
      }
      out[c] = q_factor * over_rows(read);
    }
    if (top == 0 && wanted < VECS) lg_put<typename Io::Out0>(io, out, batch, t, head, column);
  }
#pragma unroll
  for (int r = 0; r < EACH; ++r)
    if (top + r < KEY_DIM && wanted < VECS) lg_put<typename Io::Out1>(io, state[r], sequence, head, top + r, column);
}

}  // namespace lg::delta_steps
