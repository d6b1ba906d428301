// float32 GEMM on tensor cores, with no operand rounded (BF16x6).
//
// A float32 is exactly the sum of three bf16 pieces, each at most 2^-8 of the one before. Of the nine
// products of pieces, the three that are left out are together at most 2^-23 of the whole, and on average
// far less. Tensor cores truncate as they accumulate, so each K step starts from zero, takes its smallest
// products first, and is then added to the total by an ordinary addition.
//
// That fails for an operand that is not finite, or so small that its last piece underflows, and for a
// total that overflows. The pipeline reports those, and its caller then multiplies the tile by FMA.
//
// Requires: sm_90.
#pragma once
#include "common/tiles_wgmma.cuh"

// A thread's COUNT vectors of a step, on their way from memory to the three planes of a stage.
template <int COUNT, int PLANE_BYTES>
struct SplitVectors {
  Pack<f32, 8> held[COUNT];
  u32 address[COUNT];
  u32 remainders = 0;

  struct Copy {
    SplitVectors& vectors;
    bool wanted;
    LG_FN void operator()(int slot, u32 to, const f32* from, bool live) const {
      vectors.held[slot] = lg_load<f32, 8>(from, live && wanted), vectors.address[slot] = to;
    }
  };

  LG_FN void split(int slot, int stage) {
    f32(&x)[8] = held[slot].at;
#pragma unroll
    for (int plane = 0; plane < 3; ++plane) {
      u32 pairs[4];
      if (plane < 2) lg_narrow<BF16>(x, pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (plane < 2) {
          x[2 * i] -= __uint_as_float(pairs[i] << 16), x[2 * i + 1] -= __uint_as_float(pairs[i] & 0xffff0000);
        } else {
          const u32 low = __float_as_uint(x[2 * i]), high = __float_as_uint(x[2 * i + 1]);
          pairs[i] = __byte_perm(low, high, 0x7632), remainders |= low | high;
        }
      asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address[slot] + (3 * stage + plane) * PLANE_BYTES),
                   "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
    }
  }
};

// Adds `steps` products to `total`, with two stages of three planes. Says whether that is right in the whole block.
//
//   fetch(step, copy)          calls copy(slot, address in plane 0, source, live), a SplitVectors::Copy, for each slot
//   multiply(acc, a, b, add)   multiplies the left tile of plane a by the right tile of plane b
template <int VECTORS, int PLANE_BYTES, int COUNT, class Fetch, class Multiply>
LG_FN bool lg_bf16x6_pipeline(idx steps, f32 (&total)[COUNT], Fetch fetch, Multiply multiply) {
  typedef Wgmma<BF16> Mma;
  constexpr int LEFT[] = {2, 0, 1, 1, 0, 0}, RIGHT[] = {0, 2, 1, 0, 1, 0};
  // The next step is split between the first products, and the one after is fetched during the rest.
  constexpr int SPLITTING = 4;
  SplitVectors<VECTORS, PLANE_BYTES> vectors;
  const auto fetch_or_zeros = [&](idx step) { fetch(step, {vectors, step < steps}); };
  fetch_or_zeros(0);
#pragma unroll
  for (int slot = 0; slot < VECTORS; ++slot) vectors.split(slot, 0);
  fetch_or_zeros(1);

  f32 acc[COUNT] = {};
#pragma unroll 1
  for (idx step = 0; step < steps; ++step) {
    const int stage = step & 1;
    lg_cp_async_wait<Mma, 0>();
    lg_fence_regs(acc);
    lg_wgmma_fence<Mma>();
#pragma unroll
    for (int product = 0; product < 6; ++product) {
      multiply(acc, 3 * stage + LEFT[product], 3 * stage + RIGHT[product], product > 0);
#pragma unroll
      for (int slot = 0; slot < VECTORS; ++slot)
        if (slot * SPLITTING / VECTORS == product) vectors.split(slot, stage ^ 1);
      if (product == SPLITTING - 1) fetch_or_zeros(step + 2);
    }
    lg_wgmma_commit<Mma>();
    lg_wgmma_wait<Mma>();
    lg_fence_regs(acc);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) total[i] += acc[i];
  }
  bool wrong = vectors.remainders << 16;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) wrong |= !(fabsf(total[i]) < 0x1p126f);
  return !__syncthreads_or(wrong);
}
