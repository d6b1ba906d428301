// SSD's sweep, fused and warp-specialised: it carries the state, or its cotangent, along a piece of a sequence.
//
// A block takes a part of a head, and its three warpgroups meet at one barrier for each chunk. The consumer holds the state
// [channel, N] in accumulators, and so computes y transposed, which keeps the A operand of each MMA in registers. While it has
// chunk n, the scorer makes the scores of chunk n + 1, and the mover stores the results of chunk n - 1 and fills that stage again.
//
// In REVERSE, x is the cotangent of y, b is C, and a token's weight is `since`.
#pragma once
#include "common/mbarrier.cuh"
#include "recurrent/ssd.cuh"

namespace lg::ssd_sweep {
using namespace ssd;

template <class Io>
struct Sweep {
  typedef typename Io::Mma Mma;
  typedef Tile<Mma, SIDE> Square;
  typedef CopyLayout<SIDE, WARPGROUP> Copy;
  static constexpr int WIDE = Io::WIDE, STAGES = Io::STAGES, GIVES = Io::GIVES;
  static constexpr int TILES_BYTES = (1 + 2 * WIDE / SIDE) * TILE_BYTES, STAGE_BYTES = TILES_BYTES + FACTOR_BYTES;
  // The vectors of a chunk's result that a thread of the mover stores.
  static constexpr int VECTORS = Copy::COUNT * (GIVES == STATES ? WIDE / SIDE : 1);

  const Io& io;
  char* smem;
  const Part<Io> part;
  const Piece<Io> piece;

  LG_FN Square x(idx step) const { return {smem, (int)((uidx)step % STAGES) * STAGE_BYTES}; }
  LG_FN Square b(idx step) const { return x(step).from_column(SIDE); }
  LG_FN Square c(idx step) const { return b(step).from_column(WIDE); }
  LG_FN Factors& factors(idx step) const { return *(Factors*)(smem + x(step).start + TILES_BYTES); }
  LG_FN Square scores(idx step) const { return {smem, STAGES * STAGE_BYTES + (int)(step & 1) * TILE_BYTES}; }
  // y takes the place of x, and a state that of C, which is then not needed.
  LG_FN Square result(idx step) const { return GIVES == OUTPUTS ? x(step) : c(step); }

  LG_FN void fetch(idx step) const {
    if (step < piece.count) {
      const Chunk at = piece.chunk(step);
      const int group = part.head / Io::HEADS_PER_GROUP;
      part.template fetch<WARPGROUP>(x(step), io.x() + io.x(at.batch, at.first, part.head, part.first()), io.x_pitch(), at);
      lg_cp_async_tile<Io::STATE_DIM, WIDE, WARPGROUP>(b(step), io.b() + io.b(at.batch, at.first, group, 0), io.b_pitch(), at.tokens);
      if constexpr (GIVES == OUTPUTS)
        lg_cp_async_tile<Io::STATE_DIM, WIDE, WARPGROUP>(c(step), io.c() + io.c(at.batch, at.first, group, 0), io.c_pitch(), at.tokens);
      factors(step).fetch(io, at.slot, part.head);
    }
    lg_cp_async_commit();
  }

  // Calls `use(v, index)` for each vector of the step's result that this thread has to store.
  template <class Use>
  LG_FN void each_vector(idx step, Use use) const {
    if constexpr (GIVES != TOTALS) {
      const Chunk at = piece.chunk(step);
#pragma unroll
      for (int v = 0; v < VECTORS; ++v) {
        const int row = Copy::row(v % Copy::COUNT), vec = v / Copy::COUNT * 8 + Copy::vec();
        const bool is_live = GIVES == OUTPUTS ? row < at.tokens && part.has(8 * vec) : part.has(row) && 8 * vec < Io::STATE_DIM;
        const idx of_y[] = {at.batch, at.first + row, part.head, part.first() / 8 + vec}, of_state[] = {at.slot, part.head, part.first() + row, vec};
        if (is_live) use(v, GIVES == OUTPUTS ? of_y : of_state);
      }
    }
  }

  // A thread reads the vectors that its own next copies overwrite, so no barrier comes between.
  LG_FN void take_result(idx step, uint4 (&vectors)[VECTORS]) const {
#pragma unroll
    for (int v = 0; v < VECTORS; ++v)
      vectors[v] = *(const uint4*)(smem + result(step).from_row(v % Copy::COUNT * Copy::APART).vec(Copy::row(0), v / Copy::COUNT * 8 + Copy::vec()));
  }

  LG_FN void mask_scores(f32 (&products)[ACC], idx step) const {
    const Factors& own = factors(step);
#pragma unroll
    for (int p = 0; p < PAIRS; ++p) {
      const f32 log = own.at[LOG][pair_row(p)];
      const float2 logs = own.of_columns(LOG, p), dt = own.of_columns(DT, p);
      const f32 first = products[2 * p] * dt.x * lg_approx_exp2(log - logs.x), second = products[2 * p + 1] * dt.y * lg_approx_exp2(log - logs.y);
      products[2 * p] = pair_column(p) <= pair_row(p) ? first : 0;
      products[2 * p + 1] = pair_column(p) < pair_row(p) ? second : 0;
    }
    u32 pairs[PAIRS];
    lg_narrow<Mma>(products, pairs);
    store_pairs<false>(scores(step), pairs);
  }

  // Those who multiply make this fence, after the barrier. In the mover it would wait for the copies that are in flight.
  static LG_FN void proxy_fence() {
    if (Mma::ASYNC) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  LG_FN void move() const {
    const auto await_copies = [] { asm volatile("cp.async.wait_group %0;" ::"n"(STAGES > 2 ? STAGES - 3 : 0) : "memory"); };
    typename Io::Out0 held[VECTORS];
    uint4 vectors[VECTORS] = {};
    const auto store = [&](int v, const idx* at) {
      f32 values[8];
      widen_vector<Mma>(vectors[v], values);
      if constexpr (GIVES != TOTALS) io.store(held[v], at[0], at[1], at[2], at[3], values);
    };
    const auto prepare_store = [&](int v, const idx* at) {
      if constexpr (GIVES != TOTALS) io.fetch_early(held[v], at[0], at[1], at[2], at[3]), io.fetch(held[v], at[0], at[1], at[2], at[3]);
    };
#pragma unroll 1
    for (int step = 0; step < STAGES - 2; ++step) fetch(step);
    // The scorer waits for the first chunk here. With two stages, it waits for each in the step that fetches it.
    if (STAGES > 2) await_copies(), sync_roles();
#pragma unroll 1
    for (idx step = -1; step < piece.count; ++step) {
      take_result(step + STAGES - 1, vectors);
      fetch(step + STAGES - 1);
      if (STAGES == 2) await_copies(), lg_sync_first<2 * WARPGROUP>();
      if (step > 0) each_vector(step - 1, store);
      if (step >= 0) each_vector(step, prepare_store);
      await_copies(), sync_roles();
    }
    if (piece.count > 0) take_result(piece.count - 1, vectors), each_vector(piece.count - 1, store);
  }

  // It prepares one chunk more than there are, from stale data and for no one, which keeps its MMAs out of a branch.
  LG_FN void score() const {
    if (STAGES > 2) sync_roles();
#pragma unroll 1
    for (idx step = 0; step <= piece.count; ++step) {
      f32 products[ACC];
      if (STAGES == 2) lg_sync_first<2 * WARPGROUP>();
      if constexpr (GIVES == OUTPUTS) proxy_fence(), lg_start_mmas<Mma>([&] { lg_mma_ABt<WIDE>(products, c(step), b(step), false); }, products);
      Factors& own = factors(step);
      const int token = threadIdx.x % SIDE;
      const bool is_weight = threadIdx.x % WARPGROUP >= SIDE;
      own.at[is_weight ? WEIGHT : SINCE][token] = is_weight && !Io::REVERSE ? own.until(token) * own.at[DT][token] : own.since(token);
      if constexpr (GIVES == OUTPUTS) lg_finish_mmas<Mma>(products), mask_scores(products, step);
      sync_roles();
    }
  }

  LG_FN bool in_state(int p) const { return part.has(pair_row(p)) && pair_column(p) < Io::STATE_DIM; }

  LG_FN void load_first_state(f32 (&state)[WIDE / 2]) const {
#pragma unroll
    for (int p = 0; p < WIDE / 4; ++p) {
      f32 found[2] = {};
      if constexpr (GIVES != TOTALS)
        if (in_state(p)) io.load_state(piece.sequence, part.head, part.first() + pair_row(p), pair_column(p) / 2, found);
      state[2 * p] = found[0], state[2 * p + 1] = found[1];
    }
    if constexpr (Io::HAS_TOTALS)
      for (idx earlier = 0; earlier < piece.number; ++earlier) {
        f32 log[1], totals[WIDE / 4][2] = {};
        io.load_logs(piece.sequence, earlier, part.head, log);
#pragma unroll
        for (int p = 0; p < WIDE / 4; ++p)
          if (in_state(p)) io.load_totals(piece.sequence, earlier, part.head, part.first() + pair_row(p), pair_column(p) / 2, totals[p]);
#pragma unroll
        for (int i = 0; i < WIDE / 2; ++i) state[i] = fmaf(lg_approx_exp2(log[0]), state[i], totals[i / 2][i % 2]);
      }
  }

  // The zeros of the scores would carry an x that is not finite to earlier tokens. So it becomes 0, and y a NaN from there on.
  static LG_FN void contain_non_finite(u32 (&inputs)[PAIRS], f32 (&y)[ACC]) {
    u32 probe = 0;
#pragma unroll
    for (u32 pair : inputs) asm("fma.rn.%3x2 %0, %1, %2, %0;" : "+r"(probe) : "r"(pair), "r"(0), "C"(Mma::PTX));
    if (!__any_sync(0xffffffff, probe)) return;
    int first[2] = {SIDE, SIDE};
#pragma unroll
    for (int p = PAIRS - 1; p >= 0; --p) {
      const float2 pair = widen_pair<Mma>(inputs[p]);
      if (!isfinite(pair.y)) inputs[p] &= 0xffff, first[p % 2] = pair_column(p) + 1;
      if (!isfinite(pair.x)) inputs[p] &= 0xffff0000, first[p % 2] = pair_column(p);
    }
#pragma unroll
    for (int& token : first) token = lg_reduce_warp<4>(token, [](int a, int b) { return min(a, b); });
#pragma unroll
    for (int i = 0; i < ACC; ++i)
      if (pair_column(i / 2) + i % 2 >= first[i / 2 % 2]) y[i] = LG_NAN;
  }

  LG_FN void consume() const {
    f32 state[WIDE / 2], d[1], log = 0;
    load_first_state(state);
    if constexpr (GIVES == OUTPUTS) io.load_d(part.head, d);
    if (STAGES > 2) sync_roles();
    sync_roles();
#pragma unroll 1
    for (idx step = 0; step < piece.count; ++step) {
      const Factors& own = factors(step);
      u32 rounded[WIDE / 4], inputs[PAIRS], weighted[PAIRS];
      f32 y[ACC] = {}, scaled[ACC];
      proxy_fence();
      lg_narrow<Mma>(state, rounded);
      if constexpr (GIVES == OUTPUTS) lg_start_mmas<Mma>([&] { lg_mma_rs_ABt(y, rounded, c(step)); }, y, rounded);
      if constexpr (GIVES == STATES) store_pairs<false>(result(step), rounded);

      load_pairs<true>(inputs, x(step));
      const f32 kept = own.at[SINCE][SIDE - 1];
      log += own.at[LOG][SIDE - 1];
#pragma unroll
      for (f32& element : state) element *= kept;
#pragma unroll
      for (int p = 0; p < PAIRS; ++p) {
        const float2 pair = widen_pair<Mma>(inputs[p]), weights = own.of_columns(WEIGHT, p);
        scaled[2 * p] = pair.x * weights.x, scaled[2 * p + 1] = pair.y * weights.y;
      }
      lg_narrow<Mma>(scaled, weighted);
      if constexpr (GIVES == OUTPUTS) lg_finish_mmas<Mma>(y, rounded);
      lg_start_mmas<Mma>([&] { lg_mma_rs_AB(state, weighted, b(step)); }, state, weighted);

      if constexpr (GIVES == OUTPUTS) {
#pragma unroll
        for (int p = 0; p < PAIRS; ++p) {
          const float2 pair = widen_pair<Mma>(inputs[p]), since = own.of_columns(SINCE, p);
          y[2 * p] = fmaf(d[0], pair.x, y[2 * p] * since.x), y[2 * p + 1] = fmaf(d[0], pair.y, y[2 * p + 1] * since.y);
        }
        contain_non_finite(inputs, y);
        lg_start_mmas<Mma>([&] { lg_mma_rs_ABt(y, inputs, scores(step)); }, y, inputs);
        lg_finish_mmas<Mma>(y, inputs, state, weighted);
        lg_narrow<Mma>(y, inputs);
        store_pairs<true>(result(step), inputs);
      } else {
        lg_finish_mmas<Mma>(state, weighted);
      }
      sync_roles();
    }

    if (!piece.stores_state(io)) return;
#pragma unroll
    for (int p = 0; p < WIDE / 4; ++p)
      if (in_state(p))
        lg_put<typename Io::Out1>(io, {state[2 * p], state[2 * p + 1]}, piece.sequence, piece.stored_as(), part.head, part.first() + pair_row(p), pair_column(p) / 2);
    if constexpr (GIVES == TOTALS)
      if (threadIdx.x % WARPGROUP == 0 && part.number == 0) lg_put<typename Io::Out0>(io, {log}, piece.sequence, piece.number, part.head);
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int PARTS = Io::HEADS * Part<Io>::COUNT;
  lg_grid_dep_wait();
  const Sweep<Io> sweep{io, smem, Part<Io>(tile % PARTS), {io, tile / PARTS}};
  // With an equal share of the registers, the consumer's wgmmas would each wait for the one before.
  constexpr bool SHIFTS = Io::Mma::ASYNC && Io::GIVES == OUTPUTS;
  if (const int role = lg_warpgroup(); role < 2) {
    if constexpr (SHIFTS) lg_setmaxnreg_dec<144>();
    if (role == 0) sweep.move();
    else sweep.score();
  } else {
    if constexpr (SHIFTS) lg_setmaxnreg_inc<216>();
    sweep.consume();
  }
}

}  // namespace lg::ssd_sweep
