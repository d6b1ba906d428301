// The producers of delta_fused.cuh: each chunk's factors, triangular inverse and scores, in shared memory.
//
// PRODUCERS warpgroups take the chunks in turns. A step starts when the consumers have finished the one
// STAGES before it. That frees a place in every ring: for this step's inverse and scores, for the
// queries and keys LEAD steps on, and for the factors of the warpgroup's next step.
#pragma once
#include "common/tma.cuh"
#include "recurrent/delta_factors.cuh"

namespace lg::delta_fused {
using namespace delta;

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
  static constexpr int KEY_BYTES = 2 * Io::WIDE / CHUNK * TILE_BYTES, MATRICES = KEY_STAGES * KEY_BYTES;
  static constexpr int VALUES = MATRICES + STAGES * 2 * TILE_BYTES, DIAGONALS = VALUES + Io::CONSUMERS * Io::VALUE_STAGES * TILE_BYTES;
  static constexpr int GATES = DIAGONALS + Io::PRODUCERS * DIAGONAL_BYTES, FACTOR_RING = GATES + Io::PRODUCERS * 2 * CHUNK * 4;
  static constexpr int BARRIERS = FACTOR_RING + FACTOR_STAGES * ALL_FACTORS * CHUNK * 4;
  // Further apart, a producer could take an earlier phase of a barrier for the one that it waits for.
  static_assert(Io::PRODUCERS <= STAGES);
  static_assert(BARRIERS + 8 * (KEY_STAGES + 2 * STAGES) == Io::SHARED_BYTES);
  char* smem;

  LG_FN T queries(u32 step) const { return {smem, (int)(step % KEY_STAGES) * KEY_BYTES}; }
  LG_FN T keys(u32 step) const { return queries(step).from_column(Io::WIDE); }
  LG_FN T inverse(u32 step) const { return {smem, MATRICES + (int)(step % STAGES) * 2 * TILE_BYTES}; }
  LG_FN T scores(u32 step) const { return inverse(step).from_column(CHUNK); }
  LG_FN T values(int consumer, u32 step) const { return {smem, VALUES + (consumer * Io::VALUE_STAGES + (int)(step % Io::VALUE_STAGES)) * TILE_BYTES}; }
  LG_FN f32* diagonal(int producer, int warp) const { return (f32*)(smem + DIAGONALS + producer * DIAGONAL_BYTES) + warp * BLOCK * BLOCK; }
  LG_FN int gates(int producer) const { return GATES + producer * 2 * CHUNK * 4; }
  LG_FN Factors factors(u32 step) const { return {smem, FACTOR_RING + (int)(step % FACTOR_STAGES) * ALL_FACTORS * CHUNK * 4}; }

  LG_FN Mbarrier barrier(int number) const { return Mbarrier{lg_shared_address(smem, BARRIERS)}[number]; }
  LG_FN Mbarrier prepared(u32 step) const { return barrier(step % STAGES); }
  LG_FN Mbarrier consumed(u32 step) const { return barrier(STAGES + step % STAGES); }
  LG_FN Mbarrier loaded(u32 step) const { return barrier(2 * STAGES + step % KEY_STAGES); }

  LG_FN void init() const {
    for (u32 n = 0; n < STAGES; ++n) prepared(n).init(4), consumed(n).init(4 * Io::CONSUMERS);
    for (u32 n = 0; n < KEY_STAGES; ++n) loaded(n).init(Io::TMA ? 1 : 128);
    lg_mbarrier_init_fence();
  }
};

LG_FN void lg_arrive_as_warp(Mbarrier barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier.arrive();
}

// Scales each query and key to length 1, in place. A thread has one.
template <class Io, class Mma>
LG_FN void lg_normalize(const Io& io, Tile<Mma, CHUNK> queries) {
  const Tile<Mma, CHUNK> tile = queries.from_column(threadIdx.x / CHUNK % 2 * Io::WIDE);
  const auto place = [&](int vec) { return tile.smem + tile.vec(threadIdx.x % CHUNK, vec); };
  f32 values[8], sums[4] = {};
#pragma unroll
  for (int vec = 0; vec < Io::KEY_DIM / 8; ++vec) {
    lg_read_vector<Mma>(values, place(vec));
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[e % 4] = fmaf(values[e], values[e], sums[e % 4]);
  }
  const f32 factor = rsqrtf((sums[0] + sums[1]) + (sums[2] + sums[3]) + io.eps());
  // Kept from the first pass, the row would not fit the registers.
  asm volatile("" ::: "memory");
#pragma unroll
  for (int vec = 0; vec < Io::KEY_DIM / 8; ++vec) {
    Pack<u32, 4> pairs;
    lg_read_vector<Mma>(values, place(vec));
#pragma unroll
    for (f32& x : values) x *= factor;
    lg_narrow<Mma>(values, pairs.at);
    lg_store((u32*)place(vec), pairs);
  }
}

// With `stores_factors`, they also go to the last result.
template <class Io>
LG_FN void produce(const Io& io, const Rings<Io> rings, const Sweep sweep, int producer, bool stores_factors) {
  typedef typename Io::Mma Mma;
  const int warp = lg_my_warp();
  const idx steps = sweep.steps();
  // Going forward for a gradient, nothing reads the scores.
  const bool has_queries = !Io::BOTH_WAYS || sweep.backward;

  const auto fetch = [&](idx step) {
    if (step >= steps) return;
    const idx first = sweep.first(step), head = sweep.head / Io::HEADS_PER_KEY;
    const Tile<Mma, CHUNK> queries = rings.queries(step), keys = rings.keys(step);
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
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(loaded.address) : "memory");
    }
  };
  // The first warp has the least of a triangle, so it makes the factors. A thread reads just what it fetched.
  const int my_gates = rings.gates(producer) + threadIdx.x % 32 * 16;
  const auto fetch_gates = [&](idx step) {
    if (step >= steps) return;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const idx token = sweep.first(step) + threadIdx.x % 32 * 2 + n % 2;
      const f32* from = n < 2 ? io.g() + io.g(sweep.batch, token, sweep.head) : io.beta() + io.beta(sweep.batch, token, sweep.head);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                   ::"r"(lg_shared_address(rings.smem, my_gates + 4 * n)), "l"(from), "r"(token < sweep.end ? 4 : 0) : "memory");
    }
    lg_cp_async_commit();
  };
  const auto put_factors = [&](idx step) {
    if (warp != 0 || step >= steps) return;
    asm volatile("cp.async.wait_group 0;" ::: "memory");
    const float4 gates = *(const float4*)(rings.smem + my_gates);
    fetch_gates(step + Io::PRODUCERS);
    f32 found[ALL_FACTORS][2];
    lg_factors({gates.x, gates.y}, {gates.z, gates.w}, found);
#pragma unroll
    for (int which = 0; which < ALL_FACTORS; ++which) {
      ((float2*)(rings.smem + rings.factors(step).start))[which * CHUNK / 2 + threadIdx.x % 32] = make_float2(found[which][0], found[which][1]);
      if constexpr (Io::BOTH_WAYS)
        if (stores_factors && which < FACTORS) lg_put<typename Io::Out5>(io, found[which], sweep.batch, sweep.head, sweep.first(step) / CHUNK, which, threadIdx.x % 32);
    }
  };

  if (warp == 0) fetch_gates(producer);
#pragma unroll 1
  for (int step = producer; step < Io::LEAD; step += Io::PRODUCERS) fetch(step);
  put_factors(producer);
  lg_sync_warpgroup();

  for (idx step = producer; step < steps; step += Io::PRODUCERS) {
    const Tile<Mma, CHUNK> queries = rings.queries(step), keys = rings.keys(step);
    const Factors factors = rings.factors(step);
    rings.consumed(step).wait((u32)step / Io::STAGES % 2 ^ 1);
    fetch(step + Io::LEAD);
    rings.loaded(step).wait((u32)step / Rings<Io>::KEY_STAGES % 2);
    if constexpr (Io::L2NORM) lg_normalize(io, queries);
    if (Io::L2NORM || !Io::TMA) lg_fence_proxy_async();
    if (Io::L2NORM) lg_sync_warpgroup();

    f32 overlaps[CHUNK / 2] = {}, scores[CHUNK / 2] = {};
    lg_start_mmas<Mma>([&] {
      lg_mma_ABt<Io::KEY_DIM>(overlaps, keys, keys, false);
      lg_mma_ABt<Io::KEY_DIM>(scores, queries, keys, false);
    }, overlaps, scores);
    const f32 beta[2] = {factors.of_row(BETA, 0), factors.of_row(BETA, 2)};
    const Factors own_block{rings.smem, factors.start + warp * BLOCK * 4};
    f32 diagonal_decays[8];
#pragma unroll
    for (int e = 0; e < 8; ++e)
      diagonal_decays[e] = lg_approx_exp_f32((factors.of_row(HIGH, e) - own_block.of_column(HIGH, e)) + (factors.of_row(LOW, e) - own_block.of_column(LOW, e)));
    lg_finish_mmas<Mma>(overlaps, scores, diagonal_decays);

    // It works in the tiles that then get the results.
    const BlockInverse<Mma> inverse{rings.inverse(step), rings.scores(step), rings.diagonal(producer, warp), warp};
    u32 score_pairs[CHUNK / 4] = {}, inverse_pairs[CHUNK / 4];
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      f32 score[8], entry[8];
      if (block == warp) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          score[e] = lg_row_of(e) % BLOCK < lg_column_of(e) ? 0 : scores[8 * block + e] * io.scale() * diagonal_decays[e];
          entry[e] = overlaps[8 * block + e] * -beta[e / 2 % 2] * diagonal_decays[e];
        }
        lg_narrow<Mma>(score, *(u32(*)[4])&score_pairs[4 * block]);
        inverse.put_diagonal(entry);
      } else if (block < lg_min(warp, BLOCKS - 1)) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          const int i = 8 * block + e;
          const f32 of_row = factors.of_row(lg_across(block), i), of_column = factors.of_column(lg_across(block), i);
          score[e] = scores[i] * (io.scale() * of_row) * of_column;
          entry[e] = overlaps[i] * (-beta[e / 2 % 2] * of_row) * of_column;
        }
        lg_narrow<Mma>(score, *(u32(*)[4])&score_pairs[4 * block]);
        inverse.put(block, entry);
      }
    }
    inverse.invert_diagonal();
    lg_sync_warpgroup();
    inverse.solve(inverse_pairs);
    put_factors(step + Io::PRODUCERS);
    lg_sync_warpgroup();
    lg_give<false>(rings.inverse(step), inverse_pairs);
    lg_give<false>(rings.scores(step), score_pairs);
    lg_fence_proxy_async();
    lg_arrive_as_warp(rings.prepared(step));
  }
  // The other producer may still wait for this one's last copies.
  if (!Io::TMA) asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace lg::delta_fused
