// Least-significant-digit radix sort. For each digit one launch counts, and another moves.
//
// In both, a block has a tile of THREADS * ITEMS of a row. The FIRST pass makes keys of the values, and
// the LAST makes values of the keys. A block that moves adds up the counts of its row's tiles, unless a
// scan has SUMMED them.
//
// Requires: THREADS is at least the count of digits.
#pragma once
#include "scan_sort/keys.cuh"

namespace lg::radix {

template <class Io>
struct Tile {
  typedef typename Io::Key Key;
  static constexpr int SIZE = Io::THREADS * Io::ITEMS;
  idx row, number, first;
  int count;

  LG_FN Tile(const Io& io, u32 tile) : row(tile / (u32)io.tiles()), number(tile % (u32)io.tiles()), first(number * SIZE) {
    count = lg_min(io.length() - first, SIZE);
  }

  // A warp has 32 * ITEMS neighbours, so that ranking them item by item keeps their order.
  static LG_FN int slot(int k) { return (threadIdx.x / 32 * Io::ITEMS + k) * 32 + threadIdx.x % 32; }
  static LG_FN u32 digit(Key key) { return (key >> Io::SHIFT) % DIGITS; }

  // What lies beyond the end sorts last.
  LG_FN void load_keys(const Io& io, Key (&keys)[Io::ITEMS]) const {
    typename Io::Stored stored[Io::ITEMS][1] = {};
#pragma unroll
    for (int k = 0; k < Io::ITEMS; ++k) {
      // A value may have a prologue, which behind a branch would wait for each load in turn.
      if constexpr (Io::FIRST) io.load_key(row, first + min(slot(k), count - 1), stored[k]);
      else if (slot(k) < count) io.load_key(row, first + slot(k), stored[k]);
    }
#pragma unroll
    for (int k = 0; k < Io::ITEMS; ++k) {
      if constexpr (Io::FIRST) keys[k] = Keys<Io>::encode(stored[k][0]);
      else keys[k] = stored[k][0];
      if (slot(k) >= count) keys[k] = ~(Key)0;
    }
  }
};

}  // namespace lg::radix

namespace lg::radix_count {
using namespace radix;

template <class Io>
LG_FN void run(const Io io, u32 number, char* smem) {
  // Backwards, since the cache has the end of what was just written, and should have the start next.
  const Tile<Io> tile(io, io.blocks() - 1 - number);
  u32* const counts = (u32*)smem;
  if (threadIdx.x < DIGITS) counts[threadIdx.x] = 0;
  __syncthreads();
  lg_grid_dep_wait();
  typename Io::Key keys[Io::ITEMS];
  tile.load_keys(io, keys);
#pragma unroll
  for (int k = 0; k < Io::ITEMS; ++k) atomicAdd(&counts[tile.digit(keys[k])], 1u);
  __syncthreads();
  // The padding is counted too, but nothing comes after it.
  if (threadIdx.x < DIGITS) io.store(tile.row, tile.number, threadIdx.x, counts[threadIdx.x]);
}

}  // namespace lg::radix_count

namespace lg::radix_sort {
using namespace radix;

// The lanes that have this lane's digit. From C++ the compiler makes twice the instructions.
LG_FN u32 lg_match_digit(u32 digit) {
  u32 peers = ~0u;
#pragma unroll
  for (int bit = 0; bit < DIGIT_BITS; ++bit) {
    u32 alike;
    asm volatile("{ .reg .pred set; and.b32 %0, %1, %2; setp.ne.u32 set, %0, 0; vote.sync.ballot.b32 %0, set, -1; @!set not.b32 %0, %0; }"
                 : "=r"(alike) : "r"(digit), "r"(1u << bit));
    peers &= alike;
  }
  return peers;
}

struct Counts { u32 row, earlier; };

// For a thread that stands for a digit, how often it comes in the row, and in the earlier tiles.
template <class Io>
LG_FN Counts lg_digit_counts(const Io& io, const Tile<Io>& tile, u32 (&sums)[2][DIGITS]) {
  if constexpr (Io::SUMMED) {
    u32 row[1], earlier[1];
    io.load_counts(tile.row, io.tiles() - 1, threadIdx.x % DIGITS, row);
    io.load_counts(tile.row, lg_max(tile.number - 1, 0), threadIdx.x % DIGITS, earlier);
    return {row[0], tile.number ? earlier[0] : 0};
  } else {
    constexpr int WIDTH = 4, ACROSS = DIGITS / WIDTH;
    u32 row[WIDTH] = {}, earlier[WIDTH] = {};
#pragma unroll 8
    for (idx other = threadIdx.x / ACROSS; other < io.tiles(); other += Io::THREADS / ACROSS) {
      u32 counts[WIDTH];
      io.load_counts(tile.row, other, threadIdx.x % ACROSS, counts);
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) row[k] += counts[k], earlier[k] += other < tile.number ? counts[k] : 0;
    }
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      atomicAdd(&sums[0][threadIdx.x % ACROSS * WIDTH + k], row[k]);
      atomicAdd(&sums[1][threadIdx.x % ACROSS * WIDTH + k], earlier[k]);
    }
    __syncthreads();
    return {sums[0][threadIdx.x % DIGITS], sums[1][threadIdx.x % DIGITS]};
  }
}

template <class Io>
LG_FN void run(const Io io, u32 number, char* smem) {
  typedef typename Io::Key Key;
  constexpr int THREADS = Io::THREADS, ITEMS = Io::ITEMS, WARPS = THREADS / 32;
  struct alignas(8) Entry { Key key; u32 position; };
  struct Shared {
    u16 counts[WARPS][DIGITS];
    u32 sums[2][DIGITS], warp_sums[2][DIGITS / 32];
    Entry entries[THREADS * ITEMS];
  };
  static_assert(sizeof(Shared) <= Io::SHARED_BYTES);
  Shared& shared = *(Shared*)smem;
  u16* const own_counts = shared.counts[threadIdx.x / 32];
  // From a slot of the sorted tile to the place in the row, for each digit.
  u32* const displacements = shared.sums[0];
  const Tile<Io> tile(io, number);
  const bool has_digit = threadIdx.x < DIGITS;
  lg_store(own_counts + threadIdx.x % 32 * (DIGITS / 32), Pack<u16, DIGITS / 32>{});
  if (has_digit) shared.sums[0][threadIdx.x] = shared.sums[1][threadIdx.x] = 0;
  __syncthreads();

  lg_grid_dep_wait();
  Key keys[ITEMS];
  tile.load_keys(io, keys);
  const Counts counts = lg_digit_counts(io, tile, shared.sums);
  u32 ranks[ITEMS], positions[ITEMS][1];
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    const u32 digit = tile.digit(keys[k]), peers = lg_match_digit(digit);
    ranks[k] = own_counts[digit] + __popc(peers & lg_lanes_before());
    __syncwarp();
    if (peers >> threadIdx.x % 32 == 1) own_counts[digit] = ranks[k] + 1;
    __syncwarp();
  }
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    positions[k][0] = tile.first + tile.slot(k);
    if constexpr (!Io::FIRST)
      if (tile.slot(k) < tile.count) io.load_position(tile.row, tile.first + tile.slot(k), positions[k]);
  }
  __syncthreads();

  // Where each digit starts, in the tile and in the row.
  u32 in_tile = 0, in_row = 0;
  if (has_digit) {
    u32 total = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) total += shared.counts[warp][threadIdx.x];
    in_tile = lg_warp_prefix_sum(total), in_row = lg_warp_prefix_sum(counts.row);
    if (threadIdx.x % 32 == 31) shared.warp_sums[0][threadIdx.x / 32] = in_tile, shared.warp_sums[1][threadIdx.x / 32] = in_row;
    in_tile -= total, in_row -= counts.row;
  }
  __syncthreads();
  if (has_digit) {
#pragma unroll
    for (int warp = 0; warp < DIGITS / 32 - 1; ++warp)
      if (warp < threadIdx.x / 32) in_tile += shared.warp_sums[0][warp], in_row += shared.warp_sums[1][warp];
    displacements[threadIdx.x] = in_row + counts.earlier - in_tile;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      const u32 own = shared.counts[warp][threadIdx.x];
      shared.counts[warp][threadIdx.x] = in_tile;
      in_tile += own;
    }
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < ITEMS; ++k) shared.entries[own_counts[tile.digit(keys[k])] + ranks[k]] = {keys[k], positions[k][0]};
  __syncthreads();

#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    const int slot = k * THREADS + threadIdx.x;
    const auto [key, position] = shared.entries[slot];
    const u32 at = displacements[tile.digit(key)] + slot;
    if (slot >= tile.count || (Io::LAST && at >= io.count())) continue;
    if constexpr (!Io::LAST) io.store_value(tile.row, at, key);
    else io.store_value(tile.row, at, Keys<Io>::is_shared(key) ? lg_value_at(io, tile.row, position) : Keys<Io>::decode(key));
    io.store_position(tile.row, at, position);
  }
}

}  // namespace lg::radix_sort
