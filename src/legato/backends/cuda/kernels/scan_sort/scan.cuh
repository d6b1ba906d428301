// The Kogge-Stone inclusive scan along the middle axis of [outer, length, inner]. If KEYED, it is
// segmented: it starts again at each new key.
//
// GROUP neighbouring threads share a line, and go along it AHEAD rounds at a time. With a GROUP of 1,
// neighbouring threads have neighbouring lines. The order of combining is fixed.
//
// Requires: GROUP is a power of two up to 32, and equal keys are adjacent.
#pragma once
#include "prelude.cuh"

namespace lg::prefix {

template <class T>
LG_FN T lg_from_lane(T value, int lane, int group) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (u32& word : words) word = __shfl_sync(0xffffffff, word, lane, group);
  memcpy(&value, words, sizeof value);
  return value;
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::T T;
  constexpr int GROUP = Io::GROUP, AHEAD = Io::AHEAD;
  const int member = threadIdx.x % GROUP;
  const idx length = io.length(), lines = io.lines();
  const idx line = (idx)tile * (Io::THREADS / GROUP) + threadIdx.x / GROUP;
  // Threads past the last line repeat it, since the shuffles need the whole warp.
  const idx source = lg_min(line, lines - 1), outer = source / io.inner(), inner = source % io.inner();
  lg_grid_dep_wait();

  T carry = {};
  i64 carry_key = 0;
  for (idx first = 0; first < length; first += GROUP * AHEAD) {
    T values[AHEAD][1];
    i64 keys[AHEAD][1] = {};
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      const idx at = lg_min(first + k * GROUP + member, length - 1);
      io.load(outer, at, inner, values[k]);
      if constexpr (Io::KEYED) io.load_key(outer, at, keys[k]);
    }
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      T value = values[k][0];
      const i64 key = keys[k][0];
#pragma unroll
      for (int distance = 1; distance < GROUP; distance *= 2) {
        const T earlier = lg_from_lane(value, member - distance, GROUP);
        const bool joined = !Io::KEYED || lg_from_lane(key, member - distance, GROUP) == key;
        if (member >= distance && joined) value = Io::combine(earlier, value);
      }
      if ((first || k) && carry_key == key) value = Io::combine(carry, value);
      const idx at = first + k * GROUP + member;
      if (at < length && line < lines) io.store(outer, at, inner, value);
      carry = GROUP > 1 ? lg_from_lane(value, GROUP - 1, GROUP) : value;
      carry_key = Io::KEYED && GROUP > 1 ? lg_from_lane(key, GROUP - 1, GROUP) : key;
    }
  }
}

}  // namespace lg::prefix
