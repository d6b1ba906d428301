// Merge path: joins in pairs the sorted runs of each row of 64-bit sort keys.
//
// A block makes THREADS * ITEMS keys of the result. Two warps find which parts of the two runs those
// come from, the block copies them to shared memory, and each thread merges ITEMS of them.
//
// Requires: THREADS * ITEMS divides the length of a run.
#pragma once
#include "prelude.cuh"

namespace lg::merge_runs {

// How many of the first `done` keys of a merge come from a. The 32 threads of a warp each test one
// guess in a round, since a round is a trip to memory.
template <class ComesFirst>
LG_FN idx lg_merge_split(idx na, idx nb, idx done, ComesFirst comes_first) {
  idx low = lg_max(done - nb, 0), high = lg_min(done, na);
  while (low < high) {
    const idx step = (high - low + 31) / 32, guess = low + (threadIdx.x % 32 + 1) * step - 1;
    const int passed = __popc(__ballot_sync(0xffffffff, guess < high && comes_first(guess, done - 1 - guess)));
    low += passed * step;
    high = lg_min(high, low + step - 1);
  }
  return low;
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int THREADS = Io::THREADS, ITEMS = Io::ITEMS, CHUNK = THREADS * ITEMS;
  // The gap after every ITEMS keys spreads the threads' runs over the banks.
  struct Shared { u64 keys[CHUNK + THREADS]; idx splits[2]; };
  static_assert(sizeof(Shared) <= Io::SHARED_BYTES);
  auto& [keys, splits] = *(Shared*)smem;
  const idx length = io.length(), chunks = (length + CHUNK - 1) / CHUNK;
  const idx row = tile / chunks, first = tile % chunks * CHUNK;
  const int count = lg_min(CHUNK, length - first);
  const auto key = [&](idx at) {
    u64 value[1];
    io.load(row, at, value);
    return value[0];
  };

  lg_grid_dep_wait();
  i64 run[1];
  io.load_run(0, run);
  const idx a = first / (2 * run[0]) * (2 * run[0]), done = first - a;
  const idx na = min(run[0], (i64)(length - a)), b = a + na, nb = min(run[0], (i64)(length - b));
  if (threadIdx.x < 64) {
    const int which = threadIdx.x / 32;
    const idx split = lg_merge_split(na, nb, done + which * count, [&](idx i, idx j) { return key(a + i) <= key(b + j); });
    if (threadIdx.x % 32 == 0) splits[which] = split;
  }
  __syncthreads();

  const idx from_a = a + splits[0], from_b = b + done - splits[0];
  const int own_a = splits[1] - splits[0], own_b = count - own_a;
  u64 items[ITEMS];
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    const int slot = min(k * THREADS + (int)threadIdx.x, count - 1);
    items[k] = key(slot < own_a ? from_a + slot : from_b + slot - own_a);
  }
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) keys[k * THREADS + threadIdx.x] = items[k];
  __syncthreads();

  const int before = min((int)threadIdx.x * ITEMS, count);
  int i = max(before - own_b, 0), high = min(before, own_a);
  while (i < high) {
    const int middle = (i + high) / 2;
    if (keys[middle] <= keys[own_a + before - 1 - middle]) i = middle + 1;
    else high = middle;
  }
  int j = own_a + before - i;
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    const u64 x = keys[min(i, count - 1)], y = keys[min(j, count - 1)];
    const bool takes_a = j >= count || (i < own_a && x <= y);
    items[k] = takes_a ? x : y;
    i += takes_a;
    j += !takes_a;
  }
  __syncthreads();

#pragma unroll
  for (int k = 0; k < ITEMS; ++k) keys[threadIdx.x * (ITEMS + 1) + k] = items[k];
  __syncthreads();
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    const int slot = k * THREADS + threadIdx.x;
    if (slot < count) io.store(row, first + slot, keys[slot + slot / ITEMS]);
  }
}

}  // namespace lg::merge_runs
