// The selective scan's gradients in one chunk, from the state before it and the cotangent of the state after it.
//
// A block takes some of a group's channels, 32 at a time, and sums dB and dC over them. A warp takes four elements of
// the state at a time. It computes their values again for half a chunk, into registers, and goes back through those.
#pragma once
#include "recurrent/selective.cuh"

namespace lg::selective_gradients {
using namespace selective;

template <class Io>
struct Gradients {
  static constexpr int CHUNK = Io::CHUNK, HALF = CHUNK / 2, WARPS = Io::WARPS, ROWS = CHUNK / WARPS, EACH = 4;
  static constexpr int ROUNDS = (Io::STATE_DIM + WARPS * EACH - 1) / (WARPS * EACH);
  // dB and dC of so many tokens are a value for each lane.
  static constexpr int TOGETHER = 32 / (2 * EACH);
  static_assert(CHUNK == 32, "a lane loads one token's B and C");

  struct Shared {
    Pack<f32, EACH> b[WARPS][CHUNK], c[WARPS][CHUNK];
    float2 x_and_dt[CHUNK][32];
    // Each warp's terms of the cotangent of dt * x, and of dt through the decay.
    float2 terms[WARPS][CHUNK][32];
    f32 dy[CHUNK][32], of_b_and_c[ROUNDS][WARPS][CHUNK / TOGETHER][32];
  };
  static_assert(sizeof(Shared) == Io::SHARED_BYTES);

  const Io& io;
  Shared& shared;
  const Chunk at;
  const int group, split, lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  LG_FN void load_tokens(Channel<Io> channel) const {
    f32 x[ROWS][1] = {}, dt[ROWS][1] = {}, dy[ROWS][1] = {};
    if (at.tokens) {
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        const idx t = at.first + min(warp * ROWS + i, at.tokens - 1);
        io.load_x(at.batch, t, group, channel.number, x[i]), io.load_dy(at.batch, t, group, channel.number, dy[i]);
        io.load_dt(at.batch, t, group, channel.head(), dt[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const bool is_live = warp * ROWS + i < at.tokens && channel.is_live;
      shared.x_and_dt[warp * ROWS + i][lane] = is_live ? float2{x[i][0], dt[i][0]} : float2{};
      shared.dy[warp * ROWS + i][lane] = is_live ? dy[i][0] : 0;
    }
  }

  LG_FN void load_b_and_c(int first) const {
    constexpr int VEC = Io::VEC;
    Pack<f32, EACH> b = {}, c = {};
#pragma unroll
    for (int n = 0; n < EACH; n += VEC)
      if (lane < at.tokens && first + n < Io::STATE_DIM) {
        io.load_b(at.batch, at.first + lane, group, (first + n) / VEC, *(f32(*)[VEC])(b.at + n));
        io.load_c(at.batch, at.first + lane, group, (first + n) / VEC, *(f32(*)[VEC])(c.at + n));
      }
    __syncwarp();
    lg_store(shared.b[warp][lane].at, b), lg_store(shared.c[warp][lane].at, c);
    __syncwarp();
  }

  // Takes the state through half a chunk, and keeps it as each token's decay leaves it.
  LG_FN void forward(int top, const Decays<Io, EACH>& decays, f32 (&state)[EACH], f32 (&decayed)[HALF][EACH]) const {
#pragma unroll
    for (int t = 0; t < HALF; ++t) {
      const auto [x, dt] = shared.x_and_dt[top + t][lane];
      const auto b = lg_load<f32, EACH>(shared.b[warp][top + t].at);
#pragma unroll
      for (int n = 0; n < EACH; ++n) decayed[t][n] = decays.over(dt, n) * state[n], state[n] = fmaf(dt * x, b.at[n], decayed[t][n]);
    }
  }

  LG_FN void backward(int round, int top, const Decays<Io, EACH>& decays, const f32 (&decayed)[HALF][EACH], f32 (&cotangent)[EACH], f32 (&of_a)[EACH]) const {
#pragma unroll
    for (int first = HALF - TOGETHER; first >= 0; first -= TOGETHER) {
      f32 of_b_and_c[32];
      float2 terms[TOGETHER] = {};
#pragma unroll
      for (int i = TOGETHER - 1; i >= 0; --i) {
        const int t = top + first + i;
        const auto [x, dt] = shared.x_and_dt[t][lane];
        const auto b = lg_load<f32, EACH>(shared.b[warp][t].at), c = lg_load<f32, EACH>(shared.c[warp][t].at);
        const f32 dy = shared.dy[t][lane];
        if (ROUNDS > 1 && round > 0) terms[i] = shared.terms[warp][t][lane];
#pragma unroll
        for (int n = 0; n < EACH; ++n) {
          const f32 after = fmaf(dy, c.at[n], cotangent[n]), of_log = after * decayed[first + i][n];
          of_b_and_c[2 * EACH * i + n] = after * (dt * x);
          of_b_and_c[2 * EACH * i + EACH + n] = dy * fmaf(dt * x, b.at[n], decayed[first + i][n]);
          terms[i] = {fmaf(after, b.at[n], terms[i].x), fmaf(of_log, decays.rate(n), terms[i].y)};
          of_a[n] = fmaf(of_log, dt, of_a[n]);
          cotangent[n] = decays.over(dt, n) * after;
        }
      }
      reduce_scatter<32, 1>(of_b_and_c);
      shared.of_b_and_c[round][warp][(top + first) / TOGETHER][lane] += of_b_and_c[0];
#pragma unroll
      for (int i = 0; i < TOGETHER; ++i) shared.terms[warp][top + first + i][lane] = terms[i];
    }
  }

  // With SHARED_DECAY, a warp gives one sum for A, of all its elements.
  LG_FN void take_channels(Channel<Io> channel) const {
    f32 of_shared_a = 0;
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      const int first = (round * WARPS + warp) * EACH;
      const Decays<Io, EACH> decays(io, channel, first);
      f32 before[EACH], state[EACH], cotangent[EACH], of_a[EACH] = {}, decayed[HALF][EACH];
#pragma unroll
      for (int n = 0; n < EACH; ++n) {
        f32 found[2][1] = {};
        if (at.tokens && channel.is_live && first + n < Io::STATE_DIM)
          io.load_before(at.slot, group, first + n, channel.number, found[0]), io.load_after(at.slot, group, first + n, channel.number, found[1]);
        state[n] = before[n] = found[0][0], cotangent[n] = found[1][0];
      }
      if (ROUNDS > 1) load_b_and_c(first);
      if (round == 0) load_tokens(channel), __syncthreads();
      forward(0, decays, state, decayed);
#pragma unroll 1
      for (int top = HALF; top >= 0; top -= HALF) {
        forward(top, decays, state, decayed);
        backward(round, top, decays, decayed, cotangent, of_a);
#pragma unroll
        for (int n = 0; n < EACH; ++n) state[n] = before[n];
      }
#pragma unroll
      for (int n = 0; n < EACH; ++n) {
        if (Io::SHARED_DECAY) of_shared_a += of_a[n];
        else if (channel.is_live && first + n < Io::STATE_DIM) lg_put<typename Io::Out4>(io, {of_a[n]}, at.slot, group, first + n, channel.number);
      }
    }
    if (Io::SHARED_DECAY && channel.is_live) lg_put<typename Io::Out4>(io, {of_shared_a}, at.slot, group, warp, channel.number);
  }

  // A thread has the tokens that it loaded, so the next loads need no barrier.
  LG_FN void store_tokens(Channel<Io> channel, f32 d) const {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const int t = warp * ROWS + i;
      const auto [x, dt] = shared.x_and_dt[t][lane];
      f32 of_input = 0, through_decay = 0;
#pragma unroll
      for (const auto& terms : shared.terms) of_input += terms[t][lane].x, through_decay += terms[t][lane].y;
      if (t < at.tokens && channel.is_live) {
        lg_put<typename Io::Out0>(io, {fmaf(dt, of_input, d * shared.dy[t][lane])}, at.batch, at.first + t, group, channel.number);
        lg_put<typename Io::Out1>(io, {fmaf(x, of_input, LN_2 * through_decay)}, at.batch, at.first + t, group, channel.number);
      }
    }
  }

  LG_FN void run(int first_tile, int end) const {
    for (auto& round : shared.of_b_and_c)
      for (auto& values : round[warp]) values[lane] = 0;
    if (ROUNDS == 1) load_b_and_c(warp * EACH);
#pragma unroll 1
    for (int tile = first_tile; tile < end; ++tile) {
      const Channel<Io> channel(group, tile);
      f32 d[1];
      io.load_d(group, channel.head(), d);
      take_channels(channel);
      __syncthreads();
      store_tokens(channel, d[0]);
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < at.tokens * Io::STATE_DIM; i += 32 * WARPS) {
      const int t = i / Io::STATE_DIM, n = i % Io::STATE_DIM;
      const f32* const found = &shared.of_b_and_c[n / EACH / WARPS][n / EACH % WARPS][t / TOGETHER][t % TOGETHER * 2 * EACH + n % EACH];
      lg_put<typename Io::Out2>(io, {found[0]}, at.batch, at.first + t, group, split, n);
      lg_put<typename Io::Out3>(io, {found[EACH]}, at.batch, at.first + t, group, split, n);
    }
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr i64 TILES = Channel<Io>::TILES;
  const int splits = io.splits(), split = tile % splits;
  lg_grid_dep_wait();
  const Chunk at = chunk_in_slot(io, tile / splits / Io::GROUPS);
  Gradients<Io>{io, *(typename Gradients<Io>::Shared*)smem, at, (int)(tile / splits % Io::GROUPS), split}.run(split * TILES / splits, (split + 1) * TILES / splits);
}

}  // namespace lg::selective_gradients
