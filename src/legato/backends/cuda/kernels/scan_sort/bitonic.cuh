// The bitonic sorting network, on words in registers.
//
// A thread holds ITEMS neighbouring words. Threads of a warp compare by shuffles, and others through
// shared memory. A run that must descend is complemented, so that every comparison ascends.
#pragma once
#include "prelude.cuh"

LG_FN u32 lg_complement_if(u32 word, u32 mask) { return word ^ mask; }
LG_FN u64 lg_complement_if(u64 word, u32 mask) { return word ^ (u64)(i64)(i32)mask; }

// Sorts the words of each aligned group of `width` threads, a power of two. The whole block must call
// it, but a warp that is not `active` only meets the barriers. `shared` has room for all the words.
template <int THREADS, int ITEMS, class W>
LG_FN void lg_bitonic_sort(W (&words)[ITEMS], u32 width, bool active, W* shared) {
  const auto order = [](W& low, W& high) {
    const W a = low, b = high;
    low = b < a ? b : a;
    high = b < a ? a : b;
  };
  const auto keep = [](W& own, W other, bool greater) { own = (other < own) != greater ? other : own; };

  if (active) {
#pragma unroll
    for (int run = 2; run < ITEMS; run *= 2)
#pragma unroll
      for (int distance = run / 2; distance; distance /= 2)
#pragma unroll
        for (int k = 0; k < ITEMS; ++k)
          if (!(k & distance)) order(words[k & run ? k | distance : k], words[k & run ? k : k | distance]);
  }

  u32 complemented = 0;
#pragma unroll 1
  for (u32 run = 1; run <= width; run *= 2) {
    const u32 descends = run < width && (threadIdx.x & run) ? ~0u : 0;
#pragma unroll
    for (W& word : words) word = lg_complement_if(word, descends ^ complemented);
    complemented = descends;

    u32 distance = run / 2;
#pragma unroll 1
    for (; distance >= 32; distance /= 2) {
      __syncthreads();
#pragma unroll
      for (int k = 0; k < ITEMS; ++k)
        if (active) shared[k * THREADS + threadIdx.x] = words[k];
      __syncthreads();
#pragma unroll
      for (int k = 0; k < ITEMS; ++k)
        if (active) keep(words[k], shared[k * THREADS + (threadIdx.x ^ distance)], threadIdx.x & distance);
    }
    if (!active) continue;
#pragma unroll 1
    for (; distance; distance /= 2)
#pragma unroll
      for (W& word : words) keep(word, lg_shuffle(word, distance), threadIdx.x & distance);
#pragma unroll
    for (int gap = ITEMS / 2; gap; gap /= 2)
#pragma unroll
      for (int k = 0; k < ITEMS; ++k)
        if (!(k & gap)) order(words[k], words[k | gap]);
  }
}
