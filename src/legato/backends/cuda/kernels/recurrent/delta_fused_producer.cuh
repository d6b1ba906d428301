// The producers of delta_fused.cuh, which give the consumers each chunk's keys, factors, inverse and scores.
#pragma once
#include "recurrent/delta_fused_rings.cuh"

namespace lg::delta_fused {

// PRODUCERS warpgroups take the chunks in turns. With `stores_factors`, those also go to the last result.
template <class Io>
LG_FN void produce(const Io& io, const Rings<Io> rings, const Sweep sweep, int producer, bool stores_factors) {
  const int warp = lg_my_warp();
  const idx steps = sweep.steps();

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
    lg_factors({gates.x, gates.y}, {gates.z, gates.w}, found, rings.factors(step));
    if constexpr (Io::BOTH_WAYS) {
#pragma unroll
      for (int which = 0; which < FACTORS; ++which)
        if (stores_factors) lg_put<typename Io::Out5>(io, found[which], sweep.batch, sweep.head, sweep.first(step) / CHUNK, which, threadIdx.x % 32);
    }
  };

  if (warp == 0) fetch_gates(producer);
#pragma unroll 1
  for (int step = producer; step < lg_min(steps, Io::LEAD); step += Io::PRODUCERS) lg_fetch_keys(io, rings, sweep, step, warp);
  put_factors(producer);
  lg_sync_warpgroup();

  for (idx step = producer; step < steps; step += Io::PRODUCERS) {
    rings.consumed(step).wait((u32)step / Io::STAGES % 2 ^ 1);
    if (step + Io::LEAD < steps) lg_fetch_keys(io, rings, sweep, step + Io::LEAD, warp);
    rings.loaded(step).wait((u32)step / Rings<Io>::KEY_STAGES % 2);
    if constexpr (Io::L2NORM) lg_normalize(io, rings.queries(step));
    if (Io::L2NORM || !Io::TMA) lg_fence_proxy_async();
    if (Io::L2NORM) lg_sync_warpgroup();
    lg_inverse_and_scores(io, rings.inverse(step), rings.queries(step), rings.factors(step), rings.diagonals(producer), warp,
                          [&] { put_factors(step + Io::PRODUCERS); });
    lg_fence_proxy_async();
    lg_arrive_as_warp(rings.prepared(step));
  }
  // The other producer may still wait for this one's last copies.
  if (!Io::TMA) asm volatile("cp.async.wait_all;" ::: "memory");
}

// For PREPARED chunks there is only one, which copies them. It has time to move the consumer's values too.
template <class Io>
LG_FN void feed(const Io& io, const Rings<Io> rings, const Sweep sweep, int part) {
  constexpr int STAGES = Io::STAGES, LEAD = Io::LEAD, MATRIX_BYTES = 2 * TILE_BYTES, SWEEP_FACTOR_BYTES = SWEEP_FACTORS * CHUNK * 4;
  static_assert(Io::CONSUMERS == 1 && Io::VALUE_STAGES == STAGES + LEAD && Rings<Io>::FACTOR_STAGES == STAGES + LEAD);
  const Values<OUTPUTS, Io> values{io, rings, sweep, 0, part * CHUNK};
  const int warp = lg_my_warp();
  const idx steps = sweep.steps(), first_slot = Io::PACKED ? lg_first_slot(sweep.sequence, sweep.start) : 0;
#pragma unroll 1
  for (idx step = -LEAD; step < steps + STAGES; ++step) {
    if (step >= STAGES) rings.consumed(step).wait((u32)step / STAGES % 2 ^ 1);
    if (step >= 0 && step < steps) {
      rings.loaded(step).wait((u32)step / Rings<Io>::KEY_STAGES % 2);
      if (!Io::TMA) lg_fence_proxy_async();
      lg_arrive_as_warp(rings.prepared(step));
    }
    const idx next = step + LEAD;
    const Mbarrier loaded = rings.loaded(next);
    if (next < steps) {
      lg_fetch_keys(io, rings, sweep, next, warp);
      if (warp == 2 && lg_elect_one()) {
        const idx slot = first_slot + next;
        loaded.arrive_expect(MATRIX_BYTES + SWEEP_FACTOR_BYTES);
        lg_bulk_load(lg_shared_address(rings.smem, rings.inverse(next).start), io.matrices() + io.matrices(sweep.batch, sweep.head, slot, 0), MATRIX_BYTES, loaded);
        lg_bulk_load(lg_shared_address(rings.smem, rings.factors(next).start), io.factors() + io.factors(sweep.batch, sweep.head, slot, 0), SWEEP_FACTOR_BYTES, loaded);
      }
    }
    if (step >= STAGES) values.put(step - STAGES);
    if (next < steps) values.fetch(next), lg_arrive_after_copies(loaded);
  }
}

}  // namespace lg::delta_fused
