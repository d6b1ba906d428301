// Scatter of single elements, in tiles of the result that stay in shared memory.
//
// The result is [outer, places], and starts as the identity. A TEAM of threads has io.tile() neighbouring
// elements, and goes through the keys of the lines that those are in. A warp combines updates that share a
// key in their order. A larger team takes atomic maxima, whose order has no effect.
//
// Requires: WIDTH divides io.tile(), which is at most MAX_TILE.
#pragma once
#include "prelude.cuh"

namespace lg::scatter_tiles {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::T T;
  constexpr int TEAM = Io::TEAM, WIDTH = Io::WIDTH, AHEAD = Io::AHEAD;
  static_assert(Io::THREADS / TEAM * Io::MAX_TILE * sizeof(T) <= Io::SHARED_BYTES);
  T* const totals = (T*)smem + threadIdx.x / TEAM * Io::MAX_TILE;
  const int member = threadIdx.x % TEAM;
  const idx begin = ((idx)tile * (Io::THREADS / TEAM) + threadIdx.x / TEAM) * io.tile();
  const int size = lg_min(io.tile(), io.size() - begin);
  const auto sync = [] { TEAM == 32 ? __syncwarp() : __syncthreads(); };

  Pack<T, WIDTH> vector;
#pragma unroll
  for (T& value : vector.at) value = Io::identity();
  for (int at = member * WIDTH; at < size; at += TEAM * WIDTH) lg_store(totals + at, vector);
  sync();
  lg_grid_dep_wait();
  if (size <= 0) return;

  const uidx places = io.places(), count = io.count(), end = ((begin + size - 1) / places + 1) * count;
  for (uidx first = begin / places * count; first < end; first += TEAM * AHEAD) {
    u32 keys[AHEAD][1];
    T updates[AHEAD][1];
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      const uidx n = lg_min(first + k * TEAM + member, end - 1);
      io.load_key(n / count, n % count, keys[k]);
      io.load_update(n / count, n % count, updates[k]);
    }
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      const uidx n = first + k * TEAM + member, at = n / count * places + keys[k][0] - begin;
      bool waits = n < end && keys[k][0] < places && at < size;
      if constexpr (TEAM > 32) {
        if (waits) atomicMax(totals + at, updates[k][0]);
      } else if (const u32 waiting = __ballot_sync(0xffffffff, waits)) {
        const u32 peers = waiting & (waiting - 1) ? __match_any_sync(0xffffffff, waits ? (u32)at : ~0u) : 0;
        for (int turn = __popc(peers & ((1u << member) - 1)); __ballot_sync(0xffffffff, waits); --turn) {
          if (waits && !turn) totals[at] = Io::combine(totals[at], updates[k][0]), waits = false;
          __syncwarp();
        }
      }
    }
  }
  sync();

#pragma unroll 2
  for (int at = member * WIDTH; at + WIDTH <= size; at += TEAM * WIDTH) io.store_vector((begin + at) / WIDTH, lg_load<T, WIDTH>(totals + at).at);
  if (member < size % WIDTH) io.store(begin + size - 1 - member, totals[size - 1 - member]);
}

}  // namespace lg::scatter_tiles

namespace lg::scatter_atomic {

// A thread applies one integer of [outer, count, inner] to [outer, places, inner], where order has no effect.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  const uidx item = (uidx)tile * Io::THREADS + threadIdx.x, inner = item % (uidx)io.inner(), row = item / (uidx)io.inner();
  const uidx outer = row / (uidx)io.count(), at = row % (uidx)io.count();
  lg_grid_dep_wait();
  if (item >= io.size()) return;
  u32 key[1];
  typename Io::T update[1];
  io.load_key(outer, at, key);
  io.load_update(outer, at, inner, update);
  if (key[0] < (u32)io.places()) Io::apply(io.result() + (outer * io.places() + key[0]) * io.inner() + inner, update[0]);
}

}  // namespace lg::scatter_atomic
