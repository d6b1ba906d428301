// The rings in shared memory between the producers and consumers of delta_fused.cuh, and the copies that fill them.
//
// A producer starts a step when the consumers have finished the one STAGES before it. That frees a place in
// every ring: for this step's inverse and scores, for the queries and keys LEAD steps on, and for the factors
// of that producer's next step.
#pragma once
#include "common/tma.cuh"
#include "recurrent/delta_wy.cuh"

namespace lg::delta_fused {
using namespace delta;

enum Gives { OUTPUTS, STATES, COTANGENTS };

// One head of one sequence, and the order in which its chunks are taken.
struct Sweep {
  idx sequence, batch, head, start, end;
  bool backward;

  LG_FN idx steps() const { return (end - start + CHUNK - 1) / CHUNK; }
  LG_FN idx first(idx step) const { return start + CHUNK * (backward ? steps() - 1 - step : step); }
};

template <class Io>
struct Rings {
  typedef Tile<typename Io::Mma, CHUNK> T;
  static constexpr u32 STAGES = Io::STAGES, KEY_STAGES = STAGES + Io::LEAD, FACTOR_STAGES = STAGES + Io::PRODUCERS;
  static constexpr u32 MATRIX_STAGES = Io::PREPARED ? KEY_STAGES : STAGES;
  static constexpr int KEY_BYTES = 2 * Io::WIDE / CHUNK * TILE_BYTES, MATRICES = KEY_STAGES * KEY_BYTES;
  static constexpr int VALUES = MATRICES + MATRIX_STAGES * 2 * TILE_BYTES, DIAGONALS = VALUES + Io::CONSUMERS * Io::VALUE_STAGES * TILE_BYTES;
  static constexpr int GATES = DIAGONALS + Io::PRODUCERS * DIAGONAL_BYTES, FACTOR_RING = GATES + Io::PRODUCERS * 2 * CHUNK * 4;
  static constexpr int BARRIERS = FACTOR_RING + FACTOR_STAGES * ALL_FACTORS * CHUNK * 4;
  // Further apart, a producer could take an earlier phase of a barrier for the one that it waits for.
  static_assert(Io::PRODUCERS <= STAGES);
  static_assert(BARRIERS + 8 * (KEY_STAGES + 2 * STAGES) == Io::SHARED_BYTES);
  char* smem;

  LG_FN T queries(u32 step) const { return {smem, (int)(step % KEY_STAGES) * KEY_BYTES}; }
  LG_FN T keys(u32 step) const { return queries(step).from_column(Io::WIDE); }
  LG_FN T inverse(u32 step) const { return {smem, MATRICES + (int)(step % MATRIX_STAGES) * 2 * TILE_BYTES}; }
  LG_FN T scores(u32 step) const { return inverse(step).from_column(CHUNK); }
  LG_FN T values(int consumer, u32 step) const { return {smem, VALUES + (consumer * Io::VALUE_STAGES + (int)(step % Io::VALUE_STAGES)) * TILE_BYTES}; }
  LG_FN f32* diagonals(int producer) const { return (f32*)(smem + DIAGONALS + producer * DIAGONAL_BYTES); }
  LG_FN int gates(int producer) const { return GATES + producer * 2 * CHUNK * 4; }
  LG_FN Factors factors(u32 step) const { return {smem, FACTOR_RING + (int)(step % FACTOR_STAGES) * ALL_FACTORS * CHUNK * 4}; }

  LG_FN Mbarrier barrier(int number) const { return Mbarrier{lg_shared_address(smem, BARRIERS)}[number]; }
  LG_FN Mbarrier prepared(u32 step) const { return barrier(step % STAGES); }
  LG_FN Mbarrier consumed(u32 step) const { return barrier(STAGES + step % STAGES); }
  LG_FN Mbarrier loaded(u32 step) const { return barrier(2 * STAGES + step % KEY_STAGES); }

  LG_FN void init() const {
    for (u32 n = 0; n < STAGES; ++n) prepared(n).init(4), consumed(n).init(4 * Io::CONSUMERS);
    for (u32 n = 0; n < KEY_STAGES; ++n) loaded(n).init((Io::TMA ? 1 : 128) + (Io::PREPARED ? 1 + 128 : 0));
    lg_mbarrier_init_fence();
  }
};

LG_FN void lg_arrive_as_warp(Mbarrier barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// Once this thread's copies by cp.async have landed.
LG_FN void lg_arrive_after_copies(Mbarrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address) : "memory");
}

// By a whole producer, of which `warp` is this one.
template <class Io>
LG_FN void lg_fetch_keys(const Io& io, const Rings<Io> rings, const Sweep sweep, idx step, int warp) {
  // Going forward for a gradient, nothing reads the scores.
  const bool has_queries = !Io::BOTH_WAYS || sweep.backward;
  const idx first = sweep.first(step), head = sweep.head / Io::HEADS_PER_KEY;
  const auto queries = rings.queries(step), keys = rings.keys(step);
  const Mbarrier loaded = rings.loaded(step);
  if constexpr (Io::TMA) {
    if (warp != 1 || !lg_elect_one()) return;
    loaded.arrive_expect(Rings<Io>::KEY_BYTES >> !has_queries);
#pragma unroll
    for (int column = 0; column < Io::WIDE; column += CHUNK) {
      io.copy_k({lg_shared_address(keys.smem, keys.from_column(column).start), loaded}, sweep.batch, first, head, column);
      if (has_queries) io.copy_q({lg_shared_address(keys.smem, queries.from_column(column).start), loaded}, sweep.batch, first, head, column);
    }
  } else {
#pragma unroll
    for (int column = 0; column < Io::WIDE; column += CHUNK) {
      const idx rows = sweep.end - first;
      RowVectors<128>{threadIdx.x}.fetch(keys.from_column(column), io.k() + io.k(sweep.batch, first, head, column), io.k_pitch(), rows, Io::KEY_DIM - column);
      if (has_queries)
        RowVectors<128>{threadIdx.x}.fetch(queries.from_column(column), io.q() + io.q(sweep.batch, first, head, column), io.q_pitch(), rows, Io::KEY_DIM - column);
    }
    lg_arrive_after_copies(loaded);
  }
}

// A consumer's ring of values, through which its results leave too. A thread stores the vectors that it next
// fetches into, so no barrier comes between.
template <Gives GIVES, class Io>
struct Values {
  const Io& io;
  Rings<Io> rings;
  Sweep sweep;
  int consumer, channel;

  // How many channels are left from the first, if that may be under 64.
  LG_FN int columns() const { return Io::VALUE_DIM % (CHUNK * Io::CONSUMERS) ? Io::VALUE_DIM - channel : CHUNK; }

  LG_FN void fetch(idx step) const {
    const RowVectors<128> my{threadIdx.x};
    const idx first = sweep.first(step), rows = sweep.end - first;
    const auto tile = rings.values(consumer, step);
    if constexpr (GIVES == COTANGENTS)
      my.fetch(tile, io.cotangent() + io.cotangent(sweep.batch, first, sweep.head, channel), io.cotangent_pitch(), rows, columns());
    else
      my.fetch(tile, io.v() + io.v(sweep.batch, first, sweep.head, channel), io.v_pitch(), rows, columns());
  }

  LG_FN void put(idx step) const {
    const RowVectors<128> my{threadIdx.x};
#pragma unroll
    for (int i = 0; i < my.COUNT; ++i) {
      const idx token = sweep.first(step) + my.row(i), vec = channel / 8 + my.vec();
      f32 found[8];
      lg_read_vector<typename Io::Mma>(found, rings.smem + my.place(rings.values(consumer, step), i));
      if (token >= sweep.end || 8 * my.vec() >= columns()) continue;
      if constexpr (GIVES == COTANGENTS) lg_put<typename Io::Out2>(io, found, sweep.batch, token, sweep.head, vec);
      else lg_put<typename Io::Out0>(io, found, sweep.batch, token, sweep.head, vec);
    }
  }
};

}  // namespace lg::delta_fused
