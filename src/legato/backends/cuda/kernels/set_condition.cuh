// Tells a conditional node of the running graph whether to run its body. One thread.
typedef int idx;
typedef unsigned uidx;
#include "prelude.cuh"

extern "C" __device__ void cudaGraphSetConditional(u64 handle, u32 value);

extern "C" __global__ void set_condition(const u8* predicate, u64 handle) {
  lg_wait();
  cudaGraphSetConditional(handle, *predicate != 0);
}
