// The ring in shared memory through which a block's weights stream, phases ahead of their use.
//
// A matrix is [columns, K], as a linear layer stores it, and the blocks share its rows evenly. A tile is up to 8 of a
// block's rows, and a chunk is a part of K of each row of a tile. One thread copies chunks in the order in which the
// block will use them, and goes on into the next trip. A chunk takes only its own bytes of the ring, and does not wrap.
//
// Requires: sm_90, elements of two bytes, and rows that are whole, aligned vectors.
#pragma once
#include "common/mbarrier.cuh"

namespace lg::persistent {

constexpr int TILE_N = 8, MAX_CHUNKS = 32;

// The halves of a tile lie half a line of banks apart, so that a row of each can be read at a time. Within a half, whole
// rows are one copy: the thread that issues them could not keep up with a copy for each short row.
constexpr int HALF = TILE_N / 2, GAP = 64;

// The row of a tile that a thread takes.
LG_FN int row_of_tile(int lane) { return lane / 4 % 2 * HALF + lane / 8; }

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
};

struct RingState {
  u64 full[MAX_CHUNKS], empty[MAX_CHUNKS];
  // Where each chunk starts, counting all the laps before.
  u32 starts[MAX_CHUNKS];
};

template <int BYTES, int WARPS>
struct WeightRing {
  char* bytes;
  RingState* state;
  // The number of the next chunk, and where the last one ended.
  u32 next, head;

  LG_FN Mbarrier full(u32 chunk) const { return {(u32)__cvta_generic_to_shared(state->full + chunk % MAX_CHUNKS)}; }
  LG_FN Mbarrier empty(u32 chunk) const { return {(u32)__cvta_generic_to_shared(state->empty + chunk % MAX_CHUNKS)}; }
  static LG_FN u32 parity(u32 chunk) { return chunk / MAX_CHUNKS % 2; }

  LG_FN void init() const {
    for (int n = 0; n < MAX_CHUNKS; ++n) full(n).init(1), empty(n).init(WARPS);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // Of the next chunk: a row, and the vectors that a warp takes in turns with the others, four at a time. It may read a
  // step beyond the row, and so beyond the ring.
  template <int CHUNK_K, int STEPS>
  LG_FN void take(uint4 (&vectors)[STEPS], int rows) {
    const int thread = threadIdx.x, row = min(row_of_tile(thread % 32), rows - 1), size = rows * 2 * CHUNK_K + GAP;
    if (head + size > BYTES) head = 0;
    const char* const mine = bytes + head + row * 2 * CHUNK_K + row / HALF * GAP + thread / 32 * 64 + thread % 4 * 16;
    full(next).wait(parity(next));
#pragma unroll
    for (int n = 0; n < STEPS; ++n) vectors[n] = *(const uint4*)(mine + n * WARPS * 64);
    __syncwarp();
    if (thread % 32 == 0) empty(next).arrive();
    ++next, head += size;
  }

  // For one thread. It returns after one trip or, if LOOPS, once `done` is set, with no copy in flight. It asks for no
  // more while over IN_FLIGHT bytes are to come.
  template <int IN_FLIGHT, bool LOOPS, int COUNT, class Address>
  LG_FN void produce(const Matrix (&matrices)[COUNT], Address address, u32 block, u32 blocks, const volatile u32* done) {
    u32 landed = 0, freed = 0, position = 0;
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    const auto land = [&] { full(landed).wait(parity(landed)), ++landed; };
    const auto copy = [&](u64 from, u64 from_pitch, u32 rows, u32 row_bytes, u32 pitch) {
      const u32 size = rows * pitch + GAP;
      while (landed != next && position - state->starts[landed % MAX_CHUNKS] > IN_FLIGHT) land();
      if (head + size > BYTES) position += BYTES - head, head = 0;
      const u32 end = position + size;
      for (; freed != next && (next - freed == MAX_CHUNKS || end - state->starts[freed % MAX_CHUNKS] > BYTES); ++freed) {
        if (landed == freed) land();
        while (!empty(freed).try_wait(parity(freed)))
          if (LOOPS && *done) return false;
      }
      state->starts[next % MAX_CHUNKS] = position;
      full(next).arrive_expect(rows * row_bytes);
      const u32 to = (u32)__cvta_generic_to_shared(bytes) + head;
      const u32 together = from_pitch == pitch ? HALF : 1;
#pragma unroll 1
      for (u32 row = 0; row < rows; row += together, from += together * from_pitch)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                     ::"r"(to + row * pitch + row / HALF * GAP), "l"(from), "r"(min(rows - row, together) * row_bytes),
                     "r"(full(next).address), "l"(policy) : "memory");
      ++next, head += size, position = end;
      return true;
    };
    const auto trip = [&] {
#pragma unroll 1
      for (int n = 0; n < COUNT; ++n) {
        const Matrix matrix = matrices[n];
        const Share share(block, blocks, matrix.columns, matrix.shift);
        const u64 first = address(matrix.argument) + 2 * (matrix.offset + share.first * matrix.pitch);
        if (matrix.k == 0) {
          if (share.count) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(16 * share.count) : "memory");
          continue;
        }
#pragma unroll 1
        for (u32 row = 0; row < share.count; row += TILE_N)
#pragma unroll 1
          for (u32 k = 0; k < matrix.k; k += matrix.chunk_k) {
            const u32 rows = min(share.count - row, TILE_N), row_bytes = 2 * min(matrix.k - k, matrix.chunk_k);
            if (!copy(first + 2 * (row * matrix.pitch + k), 2 * matrix.pitch, rows, row_bytes, 2 * matrix.chunk_k)) return false;
          }
      }
      return LOOPS && !*done;
    };
    while (trip()) {}
    while (landed != next) land();
  }
};

}  // namespace lg::persistent
