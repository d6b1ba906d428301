// Scatter of single elements, in tiles of the result that stay on the SM.
//
// The result is [outer, places]. A team of threads has io.tile() neighbouring elements, and goes through
// the keys of the lines that those are in, AHEAD to a thread at a time. If PARTS is not 0, each line is
// cut into so many tiles, so that none has two lines' keys.
//
// Requires: WIDTH divides io.tile(), which is at most MAX_TILE, and with PARTS it divides io.places().
#pragma once
#include "prelude.cuh"

namespace lg::scatter_tiles {

template <class Io>
struct Tile {
  const Io& io;
  idx begin;
  int size;
  // The updates of its lines, numbered through all of [outer, count].
  uidx first, end;

  LG_FN Tile(const Io& io, idx number) : io(io), begin(number * io.tile()), size(lg_min(io.tile(), io.size() - begin)) {
    if constexpr (Io::PARTS != 0) {
      const idx skipped = number % Io::PARTS * io.tile();
      begin = number / Io::PARTS * io.places() + skipped, size = lg_min(io.tile(), io.places() - skipped);
    }
    first = begin / (uidx)io.places() * io.count();
    end = ((begin + size - 1) / (uidx)io.places() + 1) * io.count();
  }

  // Where in the tile update `n` goes, or -1.
  LG_FN int slot_of(uidx n) const {
    const uidx own = lg_min(n, end - 1), line = own / (uidx)io.count();
    u32 key[1];
    io.load_key(line, own - line * io.count(), key);
    const uidx at = line * io.places() + key[0] - begin;
    return (n < end) & (key[0] < (uidx)io.places()) & (at < size) ? (int)at : -1;
  }

  LG_FN typename Io::T update(uidx n) const {
    typename Io::T value[1];
    io.load_update(n / (uidx)io.count(), n % (uidx)io.count(), value);
    return value[0];
  }
};

// Those of `lanes` whose low BITS are this lane's. Where many values differ, match.any takes longer.
template <int BITS>
LG_FN u32 lg_lanes_alike(u32 value, u32 lanes) {
#pragma unroll
  for (int bit = 0; bit < BITS; ++bit) {
    const int set = (int)(value << (31 - bit)) >> 31;
    lanes &= ~(__ballot_sync(0xffffffff, set) ^ set);
  }
  return lanes;
}

// A team is a warp. Its tile starts as the identity, and updates that share a key are combined in order.
// Where it has whole lines, so that most lanes have an update, its places have SLOT_BITS bits.
template <class Io>
LG_FN void run(const Io io, u32 number, char* smem) {
  typedef typename Io::T T;
  constexpr int WARPS = Io::THREADS / 32, WIDTH = Io::WIDTH, AHEAD = Io::AHEAD;
  static_assert(WARPS * Io::MAX_TILE * sizeof(T) <= Io::SHARED_BYTES);
  T* const totals = (T*)smem + threadIdx.x / 32 * Io::MAX_TILE;
  const int lane = threadIdx.x % 32;
  const Tile<Io> tile(io, (idx)number * WARPS + threadIdx.x / 32);

  Pack<T, WIDTH> vector;
#pragma unroll
  for (T& value : vector.at) value = Io::identity();
  for (int at = lane * WIDTH; at < tile.size; at += 32 * WIDTH) lg_store(totals + at, vector);
  __syncwarp();
  lg_grid_dep_wait();
  if (tile.size <= 0) return;

  for (uidx first = tile.first; first < tile.end; first += 32 * AHEAD) {
    int slots[AHEAD];
    T updates[AHEAD];
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      slots[k] = tile.slot_of(first + k * 32 + lane);
      updates[k] = tile.update(lg_min(first + k * 32 + lane, tile.end - 1));
    }
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      const int at = slots[k];
      const u32 waiting = __ballot_sync(0xffffffff, at >= 0);
      if (!waiting) continue;
      u32 peers = 0;
      if constexpr (Io::SLOT_BITS != 0) peers = lg_lanes_alike<Io::SLOT_BITS>(at, waiting);
      else if (waiting & (waiting - 1)) peers = __match_any_sync(0xffffffff, at);
      int turn = at < 0 ? -1 : __popc(peers & ((1u << lane) - 1));
      do {
        if (!turn) totals[at] = Io::combine(totals[at], updates[k]);
        __syncwarp();
      } while (__any_sync(0xffffffff, --turn >= 0));
    }
  }

#pragma unroll 2
  for (int at = lane * WIDTH; at + WIDTH <= tile.size; at += 32 * WIDTH) io.store_vector((tile.begin + at) / WIDTH, lg_load<T, WIDTH>(totals + at).at);
  if (lane < tile.size % WIDTH) io.store(tile.begin + tile.size - 1 - lane, totals[tile.size - 1 - lane]);
}

}  // namespace lg::scatter_tiles

namespace lg::scatter_set {

// A team is a block, with its tile of x in registers. The last update of each element replaces it, and
// is found by an integer maximum, whose order has no effect.
template <class Io>
LG_FN void run(const Io io, u32 number, char* smem) {
  typedef typename Io::T T;
  constexpr int THREADS = Io::THREADS, WIDTH = Io::WIDTH, AHEAD = Io::AHEAD, VECTORS = Io::MAX_TILE / WIDTH / THREADS;
  static_assert(Io::MAX_TILE * sizeof(u32) <= Io::SHARED_BYTES && VECTORS * WIDTH * THREADS == Io::MAX_TILE);
  // Counted from 1 among the tile's updates.
  u32* const winners = (u32*)smem;
  const scatter_tiles::Tile<Io> tile(io, number);
  const auto start = [](int k) { return (int)(k * THREADS + threadIdx.x) * WIDTH; };
  const auto is_whole = [&](int k) { return start(k) + WIDTH <= tile.size; };

#pragma unroll
  for (int k = 0; k < VECTORS; ++k) lg_store(winners + start(k), Pack<u32, WIDTH>{});
  __syncthreads();
  lg_grid_dep_wait();
  T values[VECTORS][WIDTH] = {};
#pragma unroll
  for (int k = 0; k < VECTORS; ++k)
    if (is_whole(k)) io.load_vector((tile.begin + start(k)) / WIDTH, values[k]);

  for (uidx first = tile.first; first < tile.end; first += THREADS * AHEAD) {
    int slots[AHEAD];
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) slots[k] = tile.slot_of(first + k * THREADS + threadIdx.x);
#pragma unroll
    for (int k = 0; k < AHEAD; ++k)
      if (slots[k] >= 0) atomicMax(winners + slots[k], (u32)(first - tile.first) + k * THREADS + threadIdx.x + 1);
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < VECTORS; ++k) {
    const Pack<u32, WIDTH> own = lg_load<u32, WIDTH>(winners + start(k));
    u32 any = 0;
#pragma unroll
    for (u32 winner : own.at) any |= winner;
    if (!any) continue;
#pragma unroll
    for (int elem = 0; elem < WIDTH; ++elem)
      if (own.at[elem]) values[k][elem] = tile.update(tile.first + own.at[elem] - 1);
  }
#pragma unroll
  for (int k = 0; k < VECTORS; ++k)
    if (is_whole(k)) io.store_vector((tile.begin + start(k)) / WIDTH, values[k]);

  if (threadIdx.x < tile.size % WIDTH) {
    const int at = tile.size - 1 - threadIdx.x;
    T value[1];
    io.load(tile.begin + at, value);
    io.store(tile.begin + at, winners[at] ? tile.update(tile.first + winners[at] - 1) : value[0]);
  }
}

}  // namespace lg::scatter_set

namespace lg::scatter_atomic {

// A thread applies one integer of [outer, count, inner] to [outer, places, inner], where order has no effect.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  const uidx item = (uidx)tile * Io::THREADS + threadIdx.x, inner = item % (uidx)io.inner(), row = item / (uidx)io.inner();
  const uidx outer = row / (uidx)io.count(), at = row % (uidx)io.count();
  lg_grid_dep_wait();
  if (item >= io.size()) return;
  u32 key[1];
  typename Io::Update update[1];
  io.load_key(outer, at, key);
  io.load_update(outer, at, inner, update);
  typename Io::T word = 0;
  memcpy(&word, update, sizeof update);
  if constexpr (Io::NUMBERED) word |= (u64)(at + 1) << 32;
  if (key[0] < (u32)io.places()) Io::apply(io.result() + (outer * io.places() + key[0]) * io.inner() + inner, word);
}

}  // namespace lg::scatter_atomic

namespace lg::scatter_unpack {

// The low bytes of each word that a NUMBERED update has reached, and elsewhere x.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  const auto place = [&](int k) { return ((idx)tile * Io::ITEMS + k) * Io::THREADS + (idx)threadIdx.x; };
  u64 words[Io::ITEMS][1];
  typename Io::T values[Io::ITEMS][1];
  lg_grid_dep_wait();
#pragma unroll
  for (int k = 0; k < Io::ITEMS; ++k) io.load_word(lg_min(place(k), io.size() - 1), words[k]);
#pragma unroll
  for (int k = 0; k < Io::ITEMS; ++k) {
    memcpy(values[k], words[k], sizeof values[k]);
    if (!words[k][0] && place(k) < io.size()) io.load(place(k), values[k]);
  }
#pragma unroll
  for (int k = 0; k < Io::ITEMS; ++k)
    if (place(k) < io.size()) io.store(place(k), values[k][0]);
}

}  // namespace lg::scatter_unpack
