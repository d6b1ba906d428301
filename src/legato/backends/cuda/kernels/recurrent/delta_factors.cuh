// A chunk's factors from its g and beta, by one warp, in which a thread has two neighbouring tokens.
//
// Each g is cut into a multiple of 2^-10 and a small rest. Sums of the first kind are below 2^13, so they
// and their differences are exact.
#pragma once
#include "recurrent/delta_inverse.cuh"

namespace lg::delta {

// After the FACTORS comes, for each block of 16 tokens but the last, the decay between a token and the end
// of that block. Between tokens of different blocks it is the product of two of those.
constexpr int ALL_FACTORS = FACTORS + BLOCKS - 1;
LG_FN Factor lg_across(int block) { return (Factor)(FACTORS + block); }

// They are left in `found` and in `to`.
LG_FN void lg_factors(const f32 (&g)[2], const f32 (&beta)[2], f32 (&found)[ALL_FACTORS][2], Factors to) {
  // Below this exp is 0, and a larger sum would only lose the differences within it.
  constexpr f32 MIN_LOG = -104;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int e = 0; e < 2; ++e) {
    const f32 log = g[e] < MIN_LOG ? MIN_LOG : g[e];
    found[HIGH][e] = rintf(log * 0x1p10f) * 0x1p-10f, found[LOW][e] = log - found[HIGH][e], found[BETA][e] = beta[e];
  }
#pragma unroll
  for (int n = HIGH; n <= LOW; ++n) {
    f32 sum = found[n][0] + found[n][1];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const f32 before = __shfl_up_sync(0xffffffff, sum, distance);
      if (lane >= distance) sum += before;
    }
    const f32 before = __shfl_up_sync(0xffffffff, sum, 1);
    found[n][0] += lane ? before : 0, found[n][1] = sum;
  }
#pragma unroll
  for (int block = 0; block < BLOCKS; ++block) {
    const int last = (block + 1) * BLOCK / 2 - 1;
    const f32 high = __shfl_sync(0xffffffff, found[HIGH][1], last), low = __shfl_sync(0xffffffff, found[LOW][1], last);
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const f32 span = (high - found[HIGH][e]) + (low - found[LOW][e]);
      found[block < BLOCKS - 1 ? FACTORS + block : UNTIL][e] = lg_approx_exp_f32(lane <= last ? span : -span);
    }
  }
#pragma unroll
  for (int e = 0; e < 2; ++e) found[SINCE][e] = expf(found[HIGH][e] + found[LOW][e]);
#pragma unroll
  for (int which = 0; which < ALL_FACTORS; ++which)
    ((float2*)(to.smem + to.start))[which * CHUNK / 2 + lane] = make_float2(found[which][0], found[which][1]);
}

}  // namespace lg::delta
