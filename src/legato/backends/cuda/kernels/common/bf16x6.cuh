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
// Requires: sm_90a, and a kernel with `min_blocks_per_sm`.
#pragma once
#include "common/mbarrier.cuh"
#include "common/tiles_wgmma.cuh"

// A thread's COUNT vectors of a step, on their way from memory to the three planes of a stage.
//
// With SWAP, the last four vectors of a row have their halves exchanged, so that a load meets no bank of the L1
// cache twice. Rows that run along K allow that, as both operands get the same order.
template <int COUNT, int PLANE_BYTES, bool SWAP>
struct SplitVectors {
  Pack<f32, 8> held[COUNT];
  u32 address[COUNT];
  u32 remainders = 0;

  struct Copy {
    SplitVectors& vectors;
    LG_FN void operator()(int slot, u32 to, const f32* from, bool live) const {
      const int first = SWAP ? threadIdx.x & 4 : 0;
      const Pack<f32, 4> halves[2] = {lg_load<f32, 4>(from + first, live), lg_load<f32, 4>(from + (first ^ 4), live)};
      memcpy(&vectors.held[slot], halves, sizeof halves), vectors.address[slot] = to;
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

// Adds `steps` products to `total`, and says whether that is right in the whole block.
//
// The kernel is warp-specialised. The block's first THREADS multiply, and only they return. As many again fetch
// and split the operands, into two stages of three planes at the start of `smem`. Four mbarriers and a flag follow.
// Later barriers of the block must be lg_sync_first, and those of the cluster be the Epilogue's.
//
//   fetch(step, copy)          calls copy(slot, address in plane 0, source, live), a SplitVectors::Copy, for each slot
//   multiply(acc, a, b, add)   multiplies the left tile of plane a by the right tile of plane b
template <int VECTORS, int PLANE_BYTES, bool SWAP, int THREADS, class Epilogue, int COUNT, class Fetch, class Multiply>
LG_FN bool lg_bf16x6_pipeline(char* smem, idx steps, f32 (&total)[COUNT], Fetch fetch, Multiply multiply) {
  typedef Wgmma<BF16> Mma;
  constexpr int STAGES = 2, LEFT[] = {2, 0, 1, 1, 0, 0}, RIGHT[] = {0, 2, 1, 0, 1, 0};
  // Two sets of so many accumulators need more than an equal share of the registers.
  constexpr bool UNEQUAL = COUNT > 32;
  const Mbarrier full{lg_shared_address(smem, 3 * STAGES * PLANE_BYTES)}, empty = full[STAGES];
  const auto arrive = [](Mbarrier barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier.arrive();
  };
  u32* const is_wrong = (u32*)(smem + 3 * STAGES * PLANE_BYTES + 16 * STAGES);
  if (threadIdx.x == 0) {
#pragma unroll
    for (int n = 0; n < 2 * STAGES; ++n) full[n].init(THREADS / 32);
    *is_wrong = 0;
  }
  __syncthreads();
  RingPosition<STAGES> at;

  if (lg_warpgroup() >= THREADS / 128) {
    if constexpr (UNEQUAL) lg_setmaxnreg_dec<104>();
    SplitVectors<VECTORS, PLANE_BYTES, SWAP> vectors;
#pragma unroll 1
    for (idx step = 0; step < steps; ++step, at.advance()) {
      fetch(step, {vectors});
      empty[at.stage].wait(at.parity ^ 1);
#pragma unroll
      for (int slot = 0; slot < VECTORS; ++slot) vectors.split(slot, at.stage);
      if (step + 1 == steps && vectors.remainders << 16) atomicOr(is_wrong, 1);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      arrive(full[at.stage]);
    }
    Epilogue::stand_by();
    asm volatile("exit;");
    __builtin_unreachable();
  }

  if constexpr (UNEQUAL) lg_setmaxnreg_inc<152>();
  f32 acc[COUNT] = {};
#pragma unroll 1
  for (idx step = 0; step < steps; ++step, at.advance()) {
    full[at.stage].wait(at.parity);
    lg_fence_regs(acc);
    lg_wgmma_fence<Mma>();
#pragma unroll
    for (int product = 0; product < 6; ++product) multiply(acc, 3 * at.stage + LEFT[product], 3 * at.stage + RIGHT[product], product > 0);
    lg_wgmma_commit<Mma>();
    lg_wgmma_wait<Mma>();
    lg_fence_regs(acc);
    arrive(empty[at.stage]);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) total[i] += acc[i];
  }
  bool wrong = false;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) wrong |= !(fabsf(total[i]) < 0x1p126f);
  if (wrong) atomicOr(is_wrong, 1);
  lg_sync_first<THREADS>();
  return !*is_wrong;
}
