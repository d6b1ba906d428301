// FlashAttention, backward: persistent and warp-specialised. flash_bwd_steps.cuh has the arithmetic.
//
// One thread fills two rings by TMA: one with the rows that the block owns, and one with tiles of the other side, which
// the consumers share. Where those are queries, the producer's next warps put their summaries beside them.
//
// Requires: what persistent.cuh does, whole vectors, a PART for all channels, and keys that are all live and not packed.
#pragma once
#include "attention/flash_bwd_steps.cuh"
#include "attention/persistent.cuh"

namespace lg::attention_gradient_sm90 {

using namespace attention;

template <class Io>
struct Pipeline {
  typedef typename Io::Mma Mma;
  static constexpr bool OF_KEYS = Io::OF_KEYS;
  static constexpr int WARPGROUPS = Io::WARPGROUPS, ROWS = 64 * WARPGROUPS, TILE = Io::TILE, WIDE = Io::WIDE;
  static constexpr int SUMMARY_WARPS = OF_KEYS * TILE / 32;
  typedef Ring<0, Io::OWN_SLOTS, 4 * ROWS * WIDE> OwnRing;
  typedef Ring<OwnRing::END, Io::SLOTS, 4 * TILE * WIDE> OtherRing;
  // After the rings come each slot's summaries, the barriers, and the mask.
  static constexpr int BARRIERS = OtherRing::END + OF_KEYS * Io::SLOTS * sizeof(Summaries<Io>);
  static constexpr int MASK = BARRIERS + 8 * (OwnRing::BARRIERS + OtherRing::BARRIERS);

  const Io& io;
  char* smem;
  const Schedule<Io> schedule;
  OwnRing own{smem, {lg_shared_address(smem, BARRIERS)}};
  OtherRing others{smem, own.full[OwnRing::BARRIERS]};

  LG_FN void init() const { own.init(1, 4 * WARPGROUPS), others.init(1 + 32 * SUMMARY_WARPS, 4 * WARPGROUPS); }
  LG_FN Work<Io> work_at(uidx wave) const {
    const auto [item, rank] = schedule[wave];
    return {io, item / Work<Io>::heads(io), item, OF_KEYS ? rank : (idx)schedule.tiles - 1 - rank};
  }
  LG_FN Summaries<Io>& summaries(u32 slot) const { return ((Summaries<Io>*)(smem + OtherRing::END))[slot]; }

  // Starts to fill the next slot with the two arrays of a side.
  template <bool KEYS, int COUNT, class Ring>
  LG_FN void copy_side(Ring& ring, idx batch, Place at) const {
    const u32 slot = ring.reserve();
    ring.full[slot].arrive_expect(4 * COUNT * WIDE);
    ring.template copy<COUNT, WIDE>(slot, 0, [&](TmaTarget to, int channel) {
      const TmaTarget second{to.address + 2 * COUNT * WIDE, to.barrier};
      if (KEYS) io.copy_k(to, batch, at.head, at.start, channel), io.copy_v(second, batch, at.head, at.start, channel);
      else io.copy_q(to, batch, at.head, at.start, channel), io.copy_cotangent(second, batch, at.head, at.start, channel);
    });
  }

  // For one thread.
  LG_FN void produce() {
    for (uidx wave = 0; schedule.has(wave); ++wave) {
      const Work<Io> work = work_at(wave);
      copy_side<OF_KEYS, ROWS>(own, work.attn_mask.batch, {work.head, work.top});
      Place at = work.origin;
#pragma unroll 1
      for (idx step = 0; step < work.steps; ++step, at = work.after(at)) copy_side<!OF_KEYS, TILE>(others, work.attn_mask.batch, at);
    }
  }

  // For a thread that has this query of each tile.
  LG_FN void summarize(int query) {
    for (uidx wave = 0; schedule.has(wave); ++wave) {
      const Work<Io> work = work_at(wave);
      Place at = work.origin;
#pragma unroll 1
      for (idx step = 0; step < work.steps; ++step, at = work.after(at)) {
        const Summary summary = summary_of<1>(work.attn_mask, at.head, at.start + query);
        const u32 slot = others.reserve();
        summaries(slot).put(query, summary);
        others.full[slot].arrive();
      }
    }
  }

  LG_FN void consume(int warpgroup) {
    for (uidx wave = 0; schedule.has(wave); ++wave) {
      const Work<Io> work = work_at(wave);
      Backward<Io> backward(work, warpgroup, smem + MASK);
      backward.fetch_mask(work.origin, work.steps > 0);
      backward.summarize(true);
      const u32 mine = own.acquire();
      Place at = work.origin;
#pragma unroll 1
      for (idx step = 0; step < work.steps; ++step, at = work.after(at)) {
        const u32 slot = others.acquire();
        // A staged mask is fetched by the step before.
        if (Backward<Io>::UserMask::GROUPS || backward.meets(at))
          backward.step(own.template tile<Mma, ROWS>(mine).from_row(64 * warpgroup), others.template tile<Mma, TILE>(slot), summaries(slot), at,
                        step + 1 == work.steps, [] {}, [] {});
        __syncwarp();
        others.release(slot);
      }
      own.release(mine);
      backward.finish();
      store_accumulators<typename Io::Out0, Io::HEAD_DIM>(work.outputs(), backward.of_first.sum, work.item, backward.warp_top, work.rows);
      if constexpr (OF_KEYS)
        store_accumulators<typename Io::Out1, Io::VALUE_DIM>(work.outputs(), backward.of_second.sum, work.item, backward.warp_top, work.rows);
    }
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  Pipeline<Io> pipeline{io, smem, {io, tile, (uidx)(io.batch() * Work<Io>::heads(io)), (uidx)Work<Io>::tiles(io)}};
  specialize(
      io, [&] { pipeline.init(); }, [&](int warpgroup) { pipeline.consume(warpgroup); },
      [&](int warp) {
        if (warp == 0 && lg_elect_one()) pipeline.produce();
        if constexpr (Io::OF_KEYS)
          if (0 < warp && warp <= pipeline.SUMMARY_WARPS) pipeline.summarize(threadIdx.x % 128 - 32);
      });
}

}  // namespace lg::attention_gradient_sm90
