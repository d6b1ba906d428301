// The selective scan's sweep, warp-specialised: it carries the state, or its cotangent, along a piece of a sequence.
//
// Each of the first WARPS warps holds EACH elements of its channels' states in registers, and takes STEP tokens at a time.
// Meanwhile MOVERS other warps store the outputs of the step before, and put the next step's operands in that buffer.
//
// In REVERSE, x is the cotangent of y, b is C, and a token's decay comes after its input.
#pragma once
#include "recurrent/selective.cuh"

namespace lg::selective_sweep {
using namespace selective;

template <class Io>
struct Sweep {
  static constexpr int WARPS = Io::WARPS, EACH = Io::EACH, STEP = Io::STEP, GIVES = Io::GIVES, VEC = Io::VEC;
  static constexpr int WIDE = WARPS * EACH, STEPS = Io::CHUNK / STEP;
  // The movers' threads, and each one's share of a step: rows of x, and vectors of B.
  static constexpr int THREADS = 32 * Io::MOVERS, ROWS = STEP / Io::MOVERS, VECS = STEP * WIDE / VEC, SHARE = (VECS + THREADS - 1) / THREADS;

  struct alignas(16) Buffer {
    float2 dt_and_input[STEP][32];
    f32 b[STEP][WIDE];
    // Only outputs need these. The last of the terms of y is D * x.
    f32 c[STEP][WIDE], terms[WARPS + 1][STEP][32];
  };

  const Io& io;
  char* smem;
  const Channel<Io> channel;
  const Piece<Io> piece;
  const int warp, lane = threadIdx.x % 32;  // Warps count from the first of their role.

  LG_FN Buffer& buffer(idx step) const { return *(Buffer*)(smem + (step & 1) * (Io::SHARED_BYTES / 2)); }
  LG_FN Chunk chunk(idx step) const { return piece.chunk((uidx)step / STEPS); }
  // The token of its chunk that a step has in this row.
  static LG_FN int token(idx step, int row) {
    const int place = (uidx)step % STEPS * STEP + row;
    return Io::REVERSE ? Io::CHUNK - 1 - place : place;
  }

  // Not widened, so that nothing waits for a load before the next step.
  struct Operands {
    typename Io::X x[ROWS][1];
    f32 dt[ROWS][1];
    typename Io::B b[SHARE][VEC];
    typename Io::C c[SHARE][VEC];
  };

  LG_FN int vector(int i) const { return i * THREADS + 32 * warp + lane; }

  LG_FN void fetch(idx step, Operands& next) const {
    const Chunk at = chunk(step);
    const auto clamped = [&](int row) { return at.first + min(token(step, row), at.tokens - 1); };
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      io.load_x(at.batch, clamped(warp * ROWS + i), channel.group, channel.number, next.x[i]);
      io.load_dt(at.batch, clamped(warp * ROWS + i), channel.group, channel.head(), next.dt[i]);
    }
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      const int row = min(vector(i) / (WIDE / VEC), STEP - 1), vec = min(vector(i) % (WIDE / VEC), Io::STATE_DIM / VEC - 1);
      io.load_b(at.batch, clamped(row), channel.group, vec, next.b[i]);
      if constexpr (GIVES == OUTPUTS) io.load_c(at.batch, clamped(row), channel.group, vec, next.c[i]);
    }
  }

  LG_FN void fill(idx step, const Operands& next, f32 d) const {
    const Chunk at = chunk(step);
    Buffer& to = buffer(step);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const int row = warp * ROWS + i;
      const f32 x = Io::widen_x(next.x[i][0]), dt = next.dt[i][0];
      to.dt_and_input[row][lane] = token(step, row) < at.tokens ? float2{dt, Io::REVERSE ? x : dt * x} : float2{};
      if constexpr (GIVES == OUTPUTS) to.terms[WARPS][row][lane] = d * x;
    }
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      if (VECS % THREADS && vector(i) >= VECS) break;
      const int row = vector(i) / (WIDE / VEC), first = vector(i) % (WIDE / VEC) * VEC;
      Pack<f32, VEC> b = {}, c = {};
      if (token(step, row) < at.tokens && first < Io::STATE_DIM) {
#pragma unroll
        for (int n = 0; n < VEC; ++n) b.at[n] = Io::widen_b(next.b[i][n]), c.at[n] = Io::widen_c(next.c[i][n]);
      }
      lg_store(&to.b[row][first], b);
      if constexpr (GIVES == OUTPUTS) lg_store(&to.c[row][first], c);
    }
  }

  // A thread reads the terms that it will itself replace.
  LG_FN void store_outputs(idx step) const {
    const Chunk at = chunk(step);
    typename Io::Out0 held[ROWS];
    f32 y[ROWS][1] = {};
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const idx t = at.first + min(token(step, warp * ROWS + i), at.tokens - 1);
      io.fetch_early(held[i], at.batch, t, channel.group, channel.number), io.fetch(held[i], at.batch, t, channel.group, channel.number);
#pragma unroll
      for (const auto& terms : buffer(step).terms) y[i][0] += terms[warp * ROWS + i][lane];
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      if (const int t = token(step, warp * ROWS + i); t < at.tokens && channel.is_live) io.store(held[i], at.batch, at.first + t, channel.group, channel.number, y[i]);
  }

  LG_FN void move() const {
    const idx steps = piece.count * STEPS;
    f32 d[1] = {};
    if constexpr (GIVES == OUTPUTS) io.load_d(channel.group, channel.head(), d);
    Operands next = {};
#pragma unroll 1
    for (idx step = -2; step <= steps; ++step) {
      if constexpr (GIVES == OUTPUTS)
        if (step > 0) store_outputs(step - 1);
      if (step >= -1 && step + 1 < steps) fill(step + 1, next, d[0]);
      if (step + 2 < steps) fetch(step + 2, next);
      if (step >= -1 && step < steps) sync_roles();
    }
  }

  LG_FN bool in_state(int n) const { return WIDE == Io::STATE_DIM || warp * EACH + n < Io::STATE_DIM; }

  LG_FN void load_first_state(f32 (&state)[EACH], const Decays<Io, EACH>& decays) const {
    const auto vectors = [](f32* at) -> f32(&)[VEC] { return *(f32(*)[VEC])at; };
#pragma unroll
    for (int n = 0; n < EACH; n += VEC)
      if (in_state(n)) io.load_state(piece.sequence, channel.group, channel.number, (warp * EACH + n) / VEC, vectors(state + n));
    if constexpr (Io::HAS_TOTALS) {
#pragma unroll(EACH <= 8 ? 8 : 1)
      for (idx earlier = 0; earlier < piece.number; ++earlier) {
        f32 elapsed[1], totals[EACH] = {};
        io.load_logs(piece.sequence, earlier, channel.group, channel.number, elapsed);
#pragma unroll
        for (int n = 0; n < EACH; n += VEC)
          if (in_state(n)) io.load_totals(piece.sequence, earlier, channel.group, channel.number, (warp * EACH + n) / VEC, vectors(totals + n));
#pragma unroll
        for (int n = 0; n < EACH; ++n) state[n] = fmaf(decays.over(elapsed[0], n), state[n], totals[n]);
      }
    }
  }

  // Gives the sum of the step's dt.
  LG_FN f32 advance(f32 (&state)[EACH], const Decays<Io, EACH>& decays, Buffer& own) const {
    // No load from shared memory moves above a store, so so many tokens' stores wait for each other.
    constexpr int TOGETHER = EACH <= 4 ? 16 : EACH <= 8 ? 8 : 2;
    f32 elapsed = 0;
#pragma unroll 1
    for (int top = 0; top < STEP; top += TOGETHER) {
      f32 y[TOGETHER] = {};
#pragma unroll
      for (int t = 0; t < TOGETHER; ++t) {
        const auto [dt, input] = own.dt_and_input[top + t][lane];
        elapsed += dt;
#pragma unroll
        for (int first = 0; first < EACH; first += 4) {
          const auto b = lg_load<f32, 4>(&own.b[top + t][warp * EACH + first]), c = lg_load<f32, 4>(&own.c[top + t][warp * EACH + first], GIVES == OUTPUTS);
#pragma unroll
          for (int n = 0; n < 4; ++n) {
            f32& h = state[first + n];
            const f32 decay = decays.over(dt, first + n);
            h = Io::REVERSE ? decay * fmaf(input, b.at[n], h) : fmaf(decay, h, input * b.at[n]);
            y[t] = fmaf(h, c.at[n], y[t]);
          }
        }
      }
      if constexpr (GIVES == OUTPUTS) {
#pragma unroll
        for (int t = 0; t < TOGETHER; ++t) own.terms[warp][top + t][lane] = y[t];
      }
    }
    return elapsed;
  }

  LG_FN void scan() const {
    const Decays<Io, EACH> decays(io, channel, warp * EACH);
    f32 state[EACH] = {}, elapsed = 0;
    if constexpr (GIVES != TOTALS) load_first_state(state, decays);
    sync_roles();
#pragma unroll 1
    for (idx step = 0; step < piece.count * STEPS; ++step) {
      if constexpr (GIVES == STATES)
        if (step % STEPS == 0 && channel.is_live) {
#pragma unroll
          for (int n = 0; n < EACH; ++n)
            if (in_state(n)) lg_put<typename Io::Out0>(io, {state[n]}, chunk(step).slot, channel.group, warp * EACH + n, channel.number);
        }
      elapsed += advance(state, decays, buffer(step));
      sync_roles();
    }

    if (!piece.stores_state(io) || !channel.is_live) return;
#pragma unroll
    for (int n = 0; n < EACH; n += VEC)
      if (in_state(n))
        lg_put<typename Io::Out1>(io, *(f32(*)[VEC])(state + n), piece.sequence, piece.stored_as(), channel.group, channel.number, (warp * EACH + n) / VEC);
    if constexpr (GIVES == TOTALS)
      if (warp == 0) lg_put<typename Io::Out0>(io, {elapsed}, piece.sequence, piece.number, channel.group, channel.number);
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int TILES = Channel<Io>::TILES;
  lg_grid_dep_wait();
  const int warp = threadIdx.x / 32;
  const Channel<Io> channel(tile / TILES % Io::GROUPS, tile % TILES);
  const Piece<Io> piece(io, tile / TILES / Io::GROUPS);
  if (warp < Io::WARPS) Sweep<Io>{io, smem, channel, piece, warp}.scan();
  else Sweep<Io>{io, smem, channel, piece, warp - Io::WARPS}.move();
}

}  // namespace lg::selective_sweep
