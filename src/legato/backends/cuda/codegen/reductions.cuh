// The block and cluster reductions of the row and column schedules, in static shared memory.
#pragma once
#include "common/mbarrier.cuh"
#include "prelude.cuh"

// Shared memory for COUNT values. Reductions whose sizes round to one power of two use the same, so a
// kernel may have any number of them, and each waits for the readers of the one before.
template <int BYTES>
LG_FN void* lg_scratch_bytes() {
  alignas(16) __shared__ u8 bytes[BYTES];
  return bytes;
}
template <class T, int COUNT, int BYTES = 16>
LG_FN T* lg_scratch() {
  if constexpr (BYTES < sizeof(T) * COUNT) return lg_scratch<T, COUNT, 2 * BYTES>();
  else return static_cast<T*>(lg_scratch_bytes<BYTES>());
}

#if __CUDA_ARCH__ >= 800
LG_FN f32 lg_max_or_nan(f32 a, f32 b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
LG_FN f32 lg_min_or_nan(f32 a, f32 b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#else
LG_FN f32 lg_max_or_nan(f32 a, f32 b) { return a > b || a != a ? a : b; }
LG_FN f32 lg_min_or_nan(f32 a, f32 b) { return a < b || a != a ? a : b; }
#endif

LG_FN void lg_prefetch(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Hides where `vectors` came from, so that no registers go to keeping what was computed from them.
template <class T, int N, int STEPS>
LG_FN void lg_forget(Words<T, N> (&vectors)[STEPS]) {
#pragma unroll
  for (int step = 0; step < STEPS; ++step)
#pragma unroll
    for (int w = 0; w < sizeof vectors[0] / 4; ++w) asm volatile("" : "+r"(vectors[step].word[w]));
}

// Once a block is past the wait, all of its cluster have started.
LG_FN void lg_cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
LG_FN void lg_cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The combination of PARTS values that lie STRIDE apart.
template <int PARTS, int STRIDE, class T, class Combine>
LG_FN T lg_fold(const T* first, Combine combine) {
  T total = *first;
#pragma unroll
  for (int part = 1; part < PARTS; ++part) total = combine(total, first[part * STRIDE]);
  return total;
}

// One reduction over each aligned group of GROUP threads, of several warps, in a cluster of BLOCKS.
// Each warp shares its part, and after a barrier, which serves all of a pass, every warp gathers them.
template <class T, int GROUP, int BLOCK, int BLOCKS>
struct Parts {
  static_assert(GROUP > 32 && (BLOCKS == 1 || GROUP == BLOCK));
  static constexpr int COUNT = GROUP / 32 * BLOCKS, WORDS = (sizeof(T) + 3) / 4, BYTES = COUNT * WORDS * 4;
  struct alignas(alignof(T) > 4 ? alignof(T) : 4) Part { T value; } part[BLOCK / 32 * BLOCKS];

  template <class Combine>
  LG_FN void share(T value, Combine combine) {
    value = lg_reduce_warp<32>(value, combine);
    if (threadIdx.x % 32 == 0) part[threadIdx.x / 32].value = value;
  }

  // With every block of a cluster. Each one's `barrier` counts the bytes, so no fence is needed.
  template <class Combine>
  LG_FN void share(T value, Combine combine, Mbarrier barrier) {
    value = lg_reduce_warp<32>(value, combine);
    u32 words[WORDS] = {};
    memcpy(words, &value, sizeof value);
    const u32 own = __cvta_generic_to_shared(&part[blockIdx.x % BLOCKS * (BLOCK / 32) + threadIdx.x / 32]);
    if (threadIdx.x % 32 < BLOCKS)
#pragma unroll
      for (int w = 0; w < WORDS; ++w)
        asm volatile("{ .reg .b32 at, count; mapa.shared::cluster.u32 at, %0, %3; mapa.shared::cluster.u32 count, %2, %3;"
                     "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [at], %1, [count]; }"
                     ::"r"(own + 4 * w), "r"(words[w]), "r"(barrier.address), "r"(threadIdx.x % 32) : "memory");
  }

  template <class Combine>
  LG_FN T gather(Combine combine) const {
    constexpr int LANES = COUNT <= 4 ? 1 : COUNT % 32 ? COUNT & -COUNT : 32;
    const Part* const first = part + threadIdx.x / GROUP * COUNT + threadIdx.x % LANES;
    T value = first->value;
#pragma unroll
    for (int next = LANES; next < COUNT; next += LANES) value = combine(value, first[next].value);
    return lg_reduce_warp<LANES>(value, combine);
  }
};

// Sums each column of LENGTH over the groups of a block, and has some thread call `store` with it. A
// thread's vectors are GROUP vectors apart.
template <int GROUP, int BLOCK, int LENGTH, int STEPS, int N, class Store>
LG_FN void lg_sum_groups(const f32 (&values)[STEPS][N], Store store) {
  // The steps that go through shared memory together, which take at most 32 KiB of it.
  constexpr int MOST = 8192 / (BLOCK * N), RUN = STEPS < MOST ? STEPS : MOST, SPAN = RUN * GROUP * N;
  f32* const shared = lg_scratch<f32, RUN * BLOCK * N>();
#pragma unroll
  for (int first = 0; first < STEPS; first += RUN) {
    __syncthreads();
#pragma unroll
    for (int step = 0; step < RUN; ++step) {
      Pack<f32, N> vector;
#pragma unroll
      for (int n = 0; n < N; ++n) vector.at[n] = first + step < STEPS ? values[(first + step) % STEPS][n] : 0;
      lg_store(shared + threadIdx.x / GROUP * SPAN + (step * GROUP + threadIdx.x % GROUP) * N, vector);
    }
    __syncthreads();
#pragma unroll
    for (int start = 0; start < SPAN; start += BLOCK) {
      const int at = start + threadIdx.x, column = first * GROUP * N + at;
      if (at < SPAN && column < LENGTH)
        store(column, lg_fold<BLOCK / GROUP, SPAN>(shared + at, [](f32 a, f32 b) { return a + b; }));
    }
  }
}

// Combines each of N values over the threads of a cluster that are a multiple of LANES apart.
template <int LANES, int BLOCK, int BLOCKS, class T, int N, class Combine>
LG_FN void lg_exchange_strided(T (&values)[N], Combine combine) {
  constexpr int SPAN = LANES < 32 ? 32 : LANES, PARTS = BLOCK / SPAN, COUNT = N * LANES;
  if constexpr (BLOCKS > 1) lg_cluster_arrive();
#pragma unroll
  for (int n = 0; n < N; ++n)
#pragma unroll
    for (int distance = 16; distance >= LANES; distance /= 2)
      values[n] = combine(values[n], lg_shuffle(values[n], distance));
  if constexpr (PARTS > 1 || BLOCKS > 1) {
    T* const of_warps = lg_scratch<T, PARTS * COUNT>();
    __shared__ T of_blocks[BLOCKS > 1 ? BLOCKS * COUNT : 1];
    const int lane = threadIdx.x % LANES;
    __syncthreads();
    if (threadIdx.x % SPAN < LANES)
#pragma unroll
      for (int n = 0; n < N; ++n) of_warps[threadIdx.x / SPAN * COUNT + n * LANES + lane] = values[n];
    __syncthreads();
    if constexpr (BLOCKS > 1) {
      lg_cluster_wait();
#pragma unroll 1
      for (int at = threadIdx.x; at < COUNT; at += BLOCK) {
        const T total = lg_fold<PARTS, COUNT>(of_warps + at, combine);
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block)
          *lg_in_block(of_blocks + blockIdx.x % BLOCKS * COUNT + at, block) = total;
      }
      lg_sync_cluster();
    }
#pragma unroll 1
    for (int at = threadIdx.x; at < COUNT; at += BLOCK)
      of_warps[at] = BLOCKS > 1 ? lg_fold<BLOCKS, COUNT>(of_blocks + at, combine)
                                : lg_fold<PARTS, COUNT>(of_warps + at, combine);
    __syncthreads();
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = of_warps[n * LANES + lane];
  }
}

// The same for several arrays at once, with the barriers of one.
template <int LANES, int BLOCK, int BLOCKS, class Combine, class T, int N, class... Others>
LG_FN void lg_reduce_strided(Combine combine, T (&first)[N], Others&... others) {
  constexpr int ARRAYS = 1 + sizeof...(Others);
  T* const arrays[] = {first, others...};
  T values[ARRAYS * N];
#pragma unroll
  for (int n = 0; n < ARRAYS * N; ++n) values[n] = arrays[n / N][n % N];
  lg_exchange_strided<LANES, BLOCK, BLOCKS>(values, combine);
#pragma unroll
  for (int n = 0; n < ARRAYS * N; ++n) arrays[n / N][n % N] = values[n];
}
