// TMA: one thread copies a box of an array to shared memory, where it lies as an atom of a `Tile` does.
// What is outside the array comes as zeros, and counts among the bytes that the mbarrier expects.
//
// Requires: sm_90.
#pragma once
#include "common/mbarrier.cuh"

// A CUtensorMap, as a kernel's __grid_constant__ argument.
struct alignas(64) TensorMap {
  u64 words[16];
};

LG_FN void lg_prefetch_tensor_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// Where a box goes. With `multicast`, to this place in each block of the cluster that has a bit there.
struct TmaTarget {
  u32 address;
  Mbarrier barrier;
  u16 multicast = 0;
};

// Whole vectors, as they lie.
LG_FN void lg_bulk_load(u32 to, const void* from, u32 bytes, Mbarrier barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier.address) : "memory");
}

// The coordinates are those of the box's first element, innermost first. That one starts a vector.
#define LG_DEFINE_TMA_LOAD(RANK, NAMES)                                                                            \
  LG_FN void lg_tma_load(TmaTarget to, const TensorMap* map, const int (&at)[RANK]) {                              \
    if (to.multicast)                                                                                              \
      asm volatile(LG_TMA_COPY(RANK) ".multicast::cluster [%0], [%1, {" NAMES "}], [%2], %3;" LG_TMA_OPERANDS(RANK)); \
    else                                                                                                           \
      asm volatile(LG_TMA_COPY(RANK) " [%0], [%1, {" NAMES "}], [%2];" LG_TMA_OPERANDS(RANK));                     \
  }
#define LG_TMA_COPY(RANK) "cp.async.bulk.tensor." #RANK "d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define LG_TMA_OPERANDS(RANK)                                                                          \
  : : "r"(to.address), "l"(map), "r"(to.barrier.address), "h"(to.multicast), "r"(at[0]), "r"(at[1]), \
      "r"(at[2 % RANK]), "r"(at[3 % RANK]), "r"(at[4 % RANK]) : "memory"
LG_DEFINE_TMA_LOAD(2, "%4, %5")
LG_DEFINE_TMA_LOAD(3, "%4, %5, %6")
LG_DEFINE_TMA_LOAD(4, "%4, %5, %6, %7")
LG_DEFINE_TMA_LOAD(5, "%4, %5, %6, %7, %8")
#undef LG_DEFINE_TMA_LOAD
#undef LG_TMA_COPY
#undef LG_TMA_OPERANDS
