// What FlashAttention's warp-specialised kernels share: the order of their tiles, rings that TMA fills, and an epilogue
// that needs no shared memory.
//
// A block has WARPGROUPS consumers, and after them a producer, which gives them most of its registers.
//
// Requires: sm_90a, and fp16/bf16.
#pragma once
#include "attention/mask.cuh"
#include "common/tma.cuh"

namespace lg::attention {

// A block takes one tile in each wave. The tiles of `io.together()` heads come together, so that what they read stays in
// the cache, sorted by their work. That order alternates, as does the blocks' in a wave, so the work evens out.
template <class Io>
struct Schedule {
  const Io& io;
  uidx block, heads, tiles;

  struct Item {
    idx head, rank;  // The tile of rank 0 has the most work.
  };

  LG_FN bool has(uidx wave) const { return position(wave) < heads * tiles; }
  LG_FN Item operator[](uidx wave) const {
    const uidx together = io.together(), last = heads / together - 1, section = lg_min(position(wave) / (together * tiles), last);
    const uidx first = section * together, count = section == last && together > 1 ? heads - first : together, passed = position(wave) - first * tiles;
    const uidx within = (last - section) % 2 ? count * tiles - 1 - passed : passed;
    return {(idx)(first + within % count), (idx)(within / count)};
  }

 private:
  LG_FN uidx position(uidx wave) const { return wave * io.blocks() + (wave % 2 ? io.blocks() - 1 - block : block); }
};

// SLOTS buffers of BYTES from START on, which the producer and each consumer go through in order.
template <int START, int SLOTS, int BYTES>
struct Ring {
  static constexpr int END = START + SLOTS * BYTES, BARRIERS = 2 * SLOTS;
  char* smem;
  Mbarrier full;
  RingPosition<SLOTS> next = {};

  LG_FN void init(int producers, int consumer_warps) const {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) full[slot].init(producers), empty(slot).init(consumer_warps);
  }
  template <class Mma, int ROWS>
  LG_FN Tile<Mma, ROWS> tile(u32 slot) const { return {smem, START + (int)slot * BYTES}; }

  // For a producer: the next slot, once it is empty.
  LG_FN u32 reserve() { return advance(empty(next.stage), 1); }
  // Calls `copy(to, channel)` for each atom of a tile of WIDE channels, `offset` bytes into a slot.
  template <int ROWS, int WIDE, class Copy>
  LG_FN void copy(u32 slot, int offset, Copy copy) const {
#pragma unroll
    for (int channel = 0; channel < WIDE; channel += 64)
      copy(TmaTarget{lg_shared_address(smem, START + slot * BYTES + offset + 2 * ROWS * channel), full[slot]}, channel);
  }

  // For a consumer's warp: the next slot, once it is full.
  LG_FN u32 acquire() { return advance(full[next.stage], 0); }
  LG_FN void release(u32 slot) const {
    if (threadIdx.x % 32 == 0) empty(slot).arrive();
  }

 private:
  LG_FN Mbarrier empty(u32 slot) const { return full[SLOTS + slot]; }
  LG_FN u32 advance(Mbarrier barrier, u32 laps_behind) {
    const u32 slot = next.stage;
    barrier.wait(next.parity ^ laps_behind);
    next.advance();
    return slot;
  }
};

// Runs `init` in one thread, and then `consume(warpgroup)` or `produce(warp)` in each.
template <class Io, class Init, class Consume, class Produce>
LG_FN void specialize(const Io& io, Init init, Consume consume, Produce produce) {
  constexpr int CONSUMERS = Io::WARPGROUPS, OF_PRODUCER = CONSUMERS > 2 ? 32 : 40, OF_CONSUMER = CONSUMERS > 3 ? 112 : CONSUMERS > 2 ? 160 : 232;
  const int warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
  if (threadIdx.x == 128 * CONSUMERS) io.prefetch_maps();
  if (threadIdx.x == 0) init(), lg_mbarrier_init_fence();
  __syncthreads();
  lg_grid_dep_wait();
  if (warp < 4 * CONSUMERS) {
    lg_setmaxnreg_inc<OF_CONSUMER>();
    consume(warp / 4);
  } else {
    lg_setmaxnreg_dec<OF_PRODUCER>();
    produce(warp % 4);
  }
}

// Stores a warp's accumulators, as the rows from `top` that are before `end`. Neighbouring threads swap pairs, so
// that each has four columns and a row's four threads fill a sector.
template <class Out, int COLUMNS, class Outputs, int COUNT>
LG_FN void store_accumulators(const Outputs& outputs, const f32 (&acc)[COUNT], idx outer, idx top, idx end) {
  static_assert(Out::WIDTH == 4);
  const bool is_odd = threadIdx.x % 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const idx row = top + threadIdx.x % 32 / 4 + 8 * half;
    Out held[COUNT / 8];
    const auto vec = [&](int n) { return 4 * n + 2 * is_odd + (int)(threadIdx.x % 4 / 2); };
#pragma unroll
    for (int n = 0; n < COUNT / 8; ++n) {
      outputs.fetch_early(held[n], outer, lg_min(row, end - 1), min(vec(n), COLUMNS / 4 - 1));
      outputs.fetch(held[n], outer, lg_min(row, end - 1), min(vec(n), COLUMNS / 4 - 1));
    }
#pragma unroll
    for (int n = 0; n < COUNT / 8; ++n) {
      f32 values[4];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const f32 left = acc[8 * n + 2 * half + e], right = acc[8 * n + 4 + 2 * half + e], given = lg_shuffle(is_odd ? left : right, 1);
        values[e] = is_odd ? given : left, values[2 + e] = is_odd ? right : given;
      }
      if (row < end && (16 * n + 16 <= COLUMNS || vec(n) < COLUMNS / 4)) outputs.store(held[n], outer, row, vec(n), values);
    }
  }
}

}  // namespace lg::attention
