// Bitonic sort, in shared memory, of each tile of each row of 64-bit sort keys.
//
// A tile is padded to a power of two with the greatest key. A block holds SLOTS keys: one tile, or
// io.tiles_per_block() short rows. Each thread compares SLOTS / 2 / THREADS pairs in a stage.
//
// Requires: io.tiles_per_block() padded tiles fit in SLOTS, and THREADS divides SLOTS / 2.
#pragma once
#include "prelude.cuh"

namespace lg::sort_tiles {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int SLOTS = Io::SLOTS, THREADS = Io::THREADS, TILE = Io::TILE;
  static_assert(SLOTS * sizeof(u64) <= Io::SHARED_BYTES);
  u64* const keys = (u64*)smem;
  const idx length = io.length(), across = (length + TILE - 1) / TILE, tiles = io.rows() * across;
  const int levels = 32 - __clz((int)lg_min(length, TILE) - 1), width = 1 << levels;
  const int used = io.tiles_per_block() << levels;

  // Where the key in a slot lies, and whether there is one.
  const auto find = [&](int slot, idx& row, idx& at) {
    const idx number = (idx)tile * io.tiles_per_block() + (slot >> levels);
    row = number / across;
    at = number % across * TILE + (slot & (width - 1));
    return slot < used && number < tiles && at < length;
  };
  idx row, at;

  lg_grid_dep_wait();
#pragma unroll
  for (int k = 0; k < SLOTS / THREADS; ++k) {
    u64 key[1] = {~0ull};
    if (find(k * THREADS + threadIdx.x, row, at)) io.load(row, at, key);
    keys[k * THREADS + threadIdx.x] = key[0];
  }
  __syncthreads();

  for (int run = 2; run <= width; run *= 2) {
    for (int distance = run / 2; distance; distance /= 2) {
#pragma unroll
      for (int k = 0; k < SLOTS / 2 / THREADS; ++k) {
        const int pair = k * THREADS + threadIdx.x, low = 2 * pair - (pair & (distance - 1));
        // The first stage of a run compares mirror images, so every run can ascend.
        const int high = distance == run / 2 ? low ^ (run - 1) : low + distance;
        const u64 a = keys[low], b = keys[high];
        if (a > b) keys[low] = b, keys[high] = a;
      }
      // Up to a distance of 32, the pairs of a warp lie in 64 keys that no other warp touches.
      const int next = distance > 1 ? distance / 2 : run;
      if (distance > 32 || next > 32) __syncthreads();
      else __syncwarp();
    }
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < SLOTS / THREADS; ++k)
    if (find(k * THREADS + threadIdx.x, row, at)) io.store(row, at, keys[k * THREADS + threadIdx.x]);
}

}  // namespace lg::sort_tiles
