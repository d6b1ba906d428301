// The block and cluster reductions of the row and column schedules, in static shared memory.
#pragma once
#include "prelude.cuh"

// Shared memory for COUNT values. All reductions of one size use the same, so a kernel may have any
// number of them, and each waits for the readers of the one before.
template <int BYTES>
LG_FN void* lg_scratch_bytes() {
  alignas(16) __shared__ u8 bytes[BYTES];
  return bytes;
}
template <class T, int COUNT>
LG_FN T* lg_scratch() { return static_cast<T*>(lg_scratch_bytes<sizeof(T) * COUNT>()); }

// Combines `value` over each aligned group of GROUP threads, in a block of BLOCK.
template <int GROUP, int BLOCK, class T, class Combine>
LG_FN T lg_reduce_group(T value, Combine combine) {
  if constexpr (GROUP > 32) return lg_reduce_block<GROUP>(value, combine, lg_scratch<T, BLOCK / 32>());
  else return lg_reduce_warp<GROUP>(value, combine);
}

// lg_reduce_group over a whole cluster of BLOCKS. Each block writes its part to all of them.
template <int BLOCKS, int BLOCK, class T, class Combine>
LG_FN T lg_reduce_cluster(T value, Combine combine) {
  __shared__ T parts[BLOCKS];
  // By this barrier every block has started, and has read the parts of the reduction before.
  asm volatile("barrier.cluster.arrive;" ::: "memory");
  value = lg_reduce_group<BLOCK, BLOCK>(value, combine);
  asm volatile("barrier.cluster.wait;" ::: "memory");
  if (threadIdx.x < BLOCKS) *lg_in_block(&parts[blockIdx.x % BLOCKS], threadIdx.x) = value;
  lg_sync_cluster();
  value = parts[0];
#pragma unroll
  for (int block = 1; block < BLOCKS; ++block) value = combine(value, parts[block]);
  return value;
}

// The same over the threads of a block that are a multiple of ROWS apart.
template <int ROWS, int BLOCK, class T, class Combine>
LG_FN T lg_reduce_strided(T value, Combine combine) {
  if constexpr (BLOCK > ROWS) {
    T* const partial = lg_scratch<T, BLOCK>();
    __syncthreads();
    partial[threadIdx.x] = value;
    __syncthreads();
    value = partial[threadIdx.x % ROWS];
#pragma unroll
    for (int next = ROWS; next < BLOCK; next += ROWS)
      value = combine(value, partial[threadIdx.x % ROWS + next]);
  }
  return value;
}
