// FlashAttention-3, forward: persistent and warp-specialised. flash_fwd_steps.cuh has the arithmetic.
//
// One thread fills a ring with keys and values in turn, by TMA, and the consumers share them. Step j scores the keys of
// tile j and adds in the values of tile j - 1. The consumers take turns to start their GEMMs, so that one's softmax meets
// another's GEMMs. Each loads its next queries during its last GEMM.
//
// Requires: what persistent.cuh does, whole vectors, and keys that are all live and neither packed nor paged.
#pragma once
#include "attention/flash_fwd_steps.cuh"
#include "attention/persistent.cuh"

namespace lg::attention_sm90 {

using namespace attention;

// The consumers' turns, as named barriers 1 to WARPGROUPS.
template <class Io>
struct Turns {
  int warpgroup;

  LG_FN void take() const { lg_named_barrier<256>(1 + warpgroup); }
  LG_FN void pass() const { asm volatile("barrier.arrive %0, 256;" ::"r"(warpgroup + 1 == Io::WARPGROUPS ? 1 : warpgroup + 2) : "memory"); }
};

// A warp's 16 queries on their way to shared memory. They are read once, so whatever makes them may be fused in.
template <class Io>
struct NextQueries {
  static constexpr int WIDE = Forward<Io>::WIDE_K, ATOMS = WIDE / 64;
  u32 held[4 * ATOMS][4];

  static LG_FN int row(int item) { return item / ATOMS * 4 + threadIdx.x % 32 / 8; }
  static LG_FN int vec(int item) { return item % ATOMS * 8 + threadIdx.x % 8; }

  LG_FN void load(const QueryBlock<Io>& block) {
#pragma unroll
    for (int item = 0; item < 4 * ATOMS; ++item)
      load_words<Q, WIDE>(block.attn_mask.io, block.attn_mask.query_row(block.queries_of_warp()(row(item))), 8 * vec(item), held[item]);
  }
  LG_FN void store(Tile<typename Io::Mma, 64> tile, int warpgroup) const {
    const int barrier = 1 + Io::WARPGROUPS + warpgroup;
    lg_named_barrier<128>(barrier);
#pragma unroll
    for (int item = 0; item < 4 * ATOMS; ++item)
      *(uint4*)(tile.smem + tile.vec(threadIdx.x / 32 % 4 * 16 + row(item), vec(item))) = {held[item][0], held[item][1], held[item][2], held[item][3]};
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    lg_named_barrier<128>(barrier);
  }
};

template <class Io>
struct Pipeline {
  typedef typename Io::Mma Mma;
  typedef typename Forward<Io>::UserMask UserMask;
  static constexpr int WARPGROUPS = Io::WARPGROUPS, ROWS = 64 * WARPGROUPS, TILE = Io::TILE, PACK = Io::PACK, N = Forward<Io>::N;
  static constexpr int WIDE_K = Forward<Io>::WIDE_K, WIDE_V = Forward<Io>::WIDE_V;
  typedef Ring<2 * ROWS * WIDE_K, Io::SLOTS, 2 * TILE * (WIDE_K > WIDE_V ? WIDE_K : WIDE_V)> KvRing;
  // After the ring come a row for each warp to repair, the barriers, and the mask.
  static constexpr int BARRIERS = KvRing::END + 4 * WARPGROUPS * 4 * N, MASK = BARRIERS + 8 * KvRing::BARRIERS;

  const Io& io;
  char* smem;
  const Schedule<Io> schedule;
  KvRing ring{smem, {lg_shared_address(smem, BARRIERS)}};

  LG_FN QueryBlock<Io> block_at(uidx wave) const {
    const auto [item, rank] = schedule[wave];
    const idx groups = io.heads() / PACK;
    return {io, item / groups, item % groups * PACK, (idx)schedule.tiles - 1 - rank};
  }
  LG_FN Tile<Mma, TILE> tile(u32 slot) const { return ring.template tile<Mma, TILE>(slot); }
  // The tiles that a warpgroup's own rows meet.
  static LG_FN idx steps_of(const QueryBlock<Io>& block, int warpgroup) {
    const idx top = block.top + 64 * warpgroup;
    return top > block.bottom ? 0 : block.tiles(block.first, lg_min(top + 63, block.bottom));
  }

  // For one thread.
  LG_FN void produce() {
    for (uidx wave = 0; schedule.has(wave); ++wave) {
      const QueryBlock<Io> block = block_at(wave);
      const idx batch = block.attn_mask.batch;
#pragma unroll 1
      for (idx step = 0, key = block.first; step < block.count; ++step, key += TILE) {
        u32 slot = ring.reserve();
        ring.full[slot].arrive_expect(2 * TILE * WIDE_K);
        ring.template copy<TILE, WIDE_K>(slot, 0, [&](TmaTarget to, int channel) { io.copy_k(to, batch, block.key_head, key, channel); });
        slot = ring.reserve();
        ring.full[slot].arrive_expect(2 * TILE * WIDE_V);
        ring.template copy<TILE, WIDE_V>(slot, 0, [&](TmaTarget to, int channel) { io.copy_v(to, batch, block.key_head, key, channel); });
      }
    }
  }

  // All but the last GEMM of the values.
  LG_FN void attend(Forward<Io>& forward, Tile<Mma, 64> queries, Turns<Io> turns, idx steps) {
    u32 keys = ring.acquire();
    turns.take();
    forward.start_scores(queries, tile(keys));
    turns.pass();
    forward.draw(0);
    lg_wgmma_wait<Mma>();
    ring.release(keys);
    forward.weigh(0, steps);
#pragma unroll 1
    for (idx step = 1; step < steps; ++step) {
      const u32 values = ring.acquire();
      keys = ring.acquire();
      forward.before_pv();
      turns.take();
      forward.start_scores(queries, tile(keys));
      forward.start_pv(tile(values));
      turns.pass();
      forward.draw(step);
      lg_wgmma_wait<Mma>();
      ring.release(keys), ring.release(values);
      forward.after_pv();
      forward.weigh(step, steps);
    }
  }

  // Passes the warp's rows through shared memory, one at a time.
  LG_FN void repair(Forward<Io>& forward) const {
    f32* const row = (f32*)(smem + KvRing::END) + threadIdx.x / 32 * N;
#pragma unroll 1
    for (int n = 0; n < 16 && forward.block.warp_top() + n <= forward.block.bottom; ++n) {
      const auto copy = [&](bool is_back) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < N / 2; ++i)
          if (f32& shared = row[lg_my_column() + i / 4 * 8 + i % 2]; n == threadIdx.x % 32 / 4 + i / 2 % 2 * 8) {
            if (is_back) forward.out.sum[i] = shared;
            else shared = forward.out.sum[i];
          }
        __syncwarp();
      };
      copy(false);
      forward.repair(n, row);
      copy(true);
    }
  }

  LG_FN void consume(int warpgroup) {
    const Tile<Mma, 64> queries{smem, warpgroup * 128 * WIDE_K};
    const Turns<Io> turns{warpgroup};
    NextQueries<Io> next;
    const auto fetch = [&](uidx wave) {
      const QueryBlock<Io> block = block_at(wave);
      next.load(block);
      UserMask(block.attn_mask, smem + MASK).fetch(block.queries_of_warp(), block.first, steps_of(block, warpgroup) > 0);
    };
    fetch(0);
    if (warpgroup == WARPGROUPS - 1) turns.pass();
    next.store(queries, warpgroup);
    for (uidx wave = 0; schedule.has(wave); ++wave) {
      const QueryBlock<Io> block = block_at(wave);
      const idx steps = steps_of(block, warpgroup);
      Forward<Io> forward(block, warpgroup, smem + MASK);
      // The last tile's queries are fetched again for no one, which saves keeping them apart.
      const uidx following = wave + schedule.has(wave + 1);
      if (steps > 0) {
        attend(forward, queries, turns, steps);
        fetch(following);
        const u32 values = ring.acquire();
        forward.before_pv();
        forward.start_pv(tile(values));
        lg_wgmma_wait<Mma>();
        ring.release(values);
        forward.after_pv();
      } else {
        fetch(following);
      }
#pragma unroll 1
      for (idx step = steps; step < block.count; ++step) {
        turns.take(), turns.pass();
        ring.release(ring.acquire());
        ring.release(ring.acquire());
      }
      forward.finish();
      // This comes before the results' stores, since its fence would wait for those.
      next.store(queries, warpgroup);
      if (forward.is_spoiled()) repair(forward);
      const idx outer = block.attn_mask.batch * io.heads() + block.first_head;
      forward.store_statistics(outer);
      store_accumulators<typename Io::Out0, Io::VALUE_DIM>(TokenOutputs<Io, PACK>{io, 0}, forward.out.sum, outer, block.warp_top(), block.rows);
    }
    if (warpgroup == 0) turns.take();
    if (UserMask::GROUPS) asm volatile("cp.async.wait_all;" ::: "memory");
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int ROWS = 64 * Io::WARPGROUPS;
  Pipeline<Io> pipeline{io, smem, {io, tile, (uidx)(io.batch() * (io.heads() / Io::PACK)), (uidx)(io.queries() * Io::PACK + ROWS - 1) / ROWS}};
  specialize(
      io, [&] { pipeline.ring.init(1, 4 * Io::WARPGROUPS); }, [&](int warpgroup) { pipeline.consume(warpgroup); },
      [&](int warp) {
        if (warp == 0 && lg_elect_one()) pipeline.produce();
      });
}

}  // namespace lg::attention_sm90
