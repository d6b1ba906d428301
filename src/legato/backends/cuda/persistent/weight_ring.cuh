// The ring in shared memory through which a block's weights stream, phases ahead of their use.
//
// A matrix is [columns, K], as a linear layer stores it, and the blocks share its rows evenly. A tile is up to 8 of a
// block's rows. A chunk, which has a stage of the ring, is a part of K of each row of a tile. One warp copies chunks in the
// order in which the block will use them, and goes on into the next trip. It has about a thousand cycles for each, which
// a ring of chunks of any size would take for its bookkeeping alone.
//
// Quantised weights count as elements of two bytes too, and a chunk's scales follow it in its stage.
//
// Requires: sm_90, and rows that are whole, aligned vectors.
#pragma once
#include "common/mbarrier.cuh"

namespace lg::persistent {

constexpr int TILE_N = 8, MAX_STAGES = 16;
// The halves of a tile lie half a line of banks apart, so that a row of each can be read at a time. Whole rows of a half
// are one copy.
constexpr int HALF = TILE_N / 2, GAP = 64;

// The row of a tile that a thread takes.
LG_FN u32 row_of_tile(u32 lane) { return lane / 4 % 2 * HALF + lane / 8; }

// A block's columns. Those left over go to the blocks from `shift` on.
struct Share {
  int first, count;

  LG_FN Share(u32 block, u32 blocks, u32 columns, u32 shift) {
    const u32 rank = block + (block < shift ? blocks : 0) - shift;
    first = rank * (columns / blocks) + min(rank, columns % blocks), count = columns / blocks + (rank < columns % blocks);
  }
};

// Distances are in elements. With a `k` of 0 it is `columns` vectors that are only to be brought into the L2 cache.
struct Matrix {
  u32 argument, columns, k, chunk_k, shift;
  u64 offset, pitch;
  // The bytes of a row's scales, or 0, and those that come with each chunk. If that is 0, each brings all of the tile's.
  u32 scales_argument;
  u16 scale_pitch, scale_chunk;
};

// Where a stage has a row's scales, in a block whose rows start at `first`. A copy of a whole tile's starts at the
// vector in which they do. Parts of rows lie a vector apart, and so in other banks.
LG_FN u32 scales_in_stage(u32 chunk_k, u32 pitch, u32 chunk_bytes, u32 first, u32 row) {
  return 2 * TILE_N * chunk_k + GAP + (chunk_bytes ? row * (chunk_bytes + 16) : first * pitch % 16 + row * pitch);
}

template <int STAGES, int STAGE_BYTES, int WARPS>
struct WeightRing {
  static_assert(STAGES <= MAX_STAGES);
  char* stages;
  Mbarrier full, empty;
  RingPosition<STAGES> at;

  LG_FN void init() const {
    for (int n = 0; n < STAGES; ++n) full[n].init(1), empty[n].init(WARPS);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // Where a thread reads in a stage: in a row, the vectors that its warp takes in turns with the others, four at a time.
  template <int CHUNK_K>
  static LG_FN u32 place(u32 thread) {
    const u32 row = row_of_tile(thread % 32);
    return row * 2 * CHUNK_K + row / HALF * GAP + thread / 32 * 64 + thread % 4 * 16;
  }

  // Beyond the chunk's rows or K it gives whatever is there, and may read a step beyond the ring.
  // Any `read` is given the stage, for whatever else the thread needs of it.
  template <int STEPS, class... Read>
  LG_FN void take(uint4 (&vectors)[STEPS], u32 place, bool is_leader, Read... read) {
    full[at.stage].wait(at.parity);
#pragma unroll
    for (int n = 0; n < STEPS; ++n) vectors[n] = *(const uint4*)(stages + at.stage * STAGE_BYTES + place + n * WARPS * 64);
    (read(stages + at.stage * STAGE_BYTES), ...);
    __syncwarp();
    if (is_leader) empty[at.stage].arrive();
    at.advance();
  }

  // For a whole warp. It returns after one trip or, if LOOPS, once `done` is set, with no copy in flight.
  //
  // It has MOST chunks in flight while the block uses them as they land, and so fills the memory's queues. Polls would wait
  // in those too. So it has only FEWEST once the block leaves a chunk lying, as it does when it waits for its input.
  template <int FEWEST, int MOST, bool LOOPS, bool SCALES, int COUNT, class Address>
  LG_FN void produce(const Matrix (&matrices)[COUNT], Address address, u32 block, u32 blocks, const volatile u32* done) {
    static_assert(FEWEST <= MOST && MOST < STAGES);
    const u32 lane = threadIdx.x % 32;
    // A new barrier counts as just past a phase of parity 1, so the first chunks wait for nothing.
    RingPosition<STAGES> landed = {STAGES - MOST - 1, 1}, recent = {STAGES - FEWEST, 1};
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    const auto land = [&] { landed.advance(), full[landed.stage].wait(landed.parity); };
    const auto stream = [&](const Matrix matrix) {
      const Share share(block, blocks, matrix.columns, matrix.shift);
      const u32 together = matrix.pitch == matrix.k && matrix.k == matrix.chunk_k ? HALF : 1, row = lane * together;
      u32 to = (u32)__cvta_generic_to_shared(stages) + row * 2 * matrix.chunk_k + row / HALF * GAP;
      u64 from = address(matrix.argument) + 2 * (matrix.offset + (share.first + row) * matrix.pitch);
      // The upper half of the warp copies the scales: its first thread a tile's, or each a row's part.
      const bool copies_scales = SCALES && matrix.scale_pitch && lane >= 16;
      const u32 skew = SCALES ? share.first * matrix.scale_pitch % 16 : 0;
      if (copies_scales) {
        to = (u32)__cvta_generic_to_shared(stages) + scales_in_stage(matrix.chunk_k, matrix.scale_pitch, matrix.scale_chunk, 0, lane - 16);
        from = address(matrix.scales_argument) + (u64)(share.first + lane - 16) * matrix.scale_pitch - skew;
      }
      const u32 tile_bytes = TILE_N * (copies_scales ? matrix.scale_pitch : 2 * matrix.pitch);
      const u32 chunk_bytes = copies_scales ? matrix.scale_chunk : 2 * matrix.chunk_k;
      if (matrix.k == 0) {
        if (lane == 0 && share.count) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(16 * share.count) : "memory");
        return true;
      }
#pragma unroll 1
      for (int left = share.count; left > 0; left -= TILE_N, from += tile_bytes) {
        const int rows = min(left, TILE_N), mine = min(rows - (int)row, (int)together);
#pragma unroll 1
        for (u32 k = 0, copied = 0; k < matrix.k; k += matrix.chunk_k, copied += chunk_bytes) {
          const u32 bytes = 2 * min(matrix.k - k, matrix.chunk_k);
          u32 own = max(mine, 0) * bytes, all = rows * bytes;
          if constexpr (SCALES) {
            const u32 scale_bytes = matrix.scale_chunk ? min(matrix.scale_pitch - copied, chunk_bytes) : (skew + rows * matrix.scale_pitch + 15) / 16 * 16;
            if (copies_scales) own = lane - 16 < (matrix.scale_chunk ? rows : 1) ? scale_bytes : 0;
            all = __reduce_add_sync(~0u, own);
          }
          while (!__all_sync(~0u, empty[at.stage].try_wait(at.parity ^ 1)))
            if (LOOPS && __any_sync(~0u, *done)) return false;
          const RingPosition<STAGES> earlier = landed;
          land();
          if (FEWEST < MOST && !empty[earlier.stage].test(earlier.parity)) full[recent.stage].wait(recent.parity);
          recent.advance();
          __syncwarp();
          if (lane == 0) full[at.stage].arrive_expect(all);
          if (own)
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                         ::"r"(to + at.stage * STAGE_BYTES), "l"(from + copied), "r"(own), "r"(full[at.stage].address), "l"(policy)
                         : "memory");
          at.advance();
        }
      }
      return true;
    };
    bool goes_on = true;
    do {
#pragma unroll 1
      for (int n = 0; n < COUNT && goes_on; ++n) goes_on = stream(matrices[n]);
    } while (LOOPS && goes_on && !__any_sync(~0u, *done));
#pragma unroll 1
    for (int n = 0; n < MOST; ++n) land();
  }
};

}  // namespace lg::persistent
