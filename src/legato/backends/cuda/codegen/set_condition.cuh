// Tells a conditional node of the running graph whether to run its body. One thread.
typedef int idx;
typedef unsigned uidx;
#include "prelude.cuh"

extern "C" __device__ void cudaGraphSetConditional(u64 handle, u32 value);

extern "C" __global__ void set_condition(const u8* predicate, u64 handle, const volatile i32* error_flag) {
  // After a bad index a loop runs on junk, and might never end. Ctrl-C sets the flag too. It is in
  // host memory, so it is read while the kernels before this one run; an error of theirs is then seen
  // on the next trip.
  const bool failed = error_flag && *error_flag;
  lg_grid_dep_wait();
  cudaGraphSetConditional(handle, *predicate != 0 && !failed);
}
