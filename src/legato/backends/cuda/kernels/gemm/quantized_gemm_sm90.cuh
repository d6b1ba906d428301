// GEMM by quantised weights for Hopper. A block has one tile, of M rows and 128 columns.
//
// Two warpgroups each dequantise 64 rows of the weights into registers, and multiply them by x with wgmma while they
// dequantise the next. x and the weights have a ring and a producer warp each, since a stage of the weights is 128 or 256
// of K, and one of many rows of x only 64. So invariant weights stream before the previous kernel has finished. The blocks of a cluster
// split K.
#pragma once
#include "common/tiles_wgmma.cuh"
#include "common/tma.cuh"
#include "gemm/quantized_tile.cuh"

namespace lg::quantized_gemm_sm90 {
using namespace gemm;

template <class Io>
struct Pipeline {
  typedef typename Io::Mma Mma;
  typedef quantized::WeightRows<Io> Weights;
  static constexpr int M = Io::M, N = Io::N, X_STAGES = Io::X_STAGES, W_STAGES = Io::W_STAGES, K_SPLITS = Io::K_SPLITS;
  static constexpr int CONSUMERS = 256, STEPS = Weights::STAGE_K / BLOCK_K, ALL_STAGES = (Io::K - 1) / Weights::STAGE_K + 1;
  static constexpr int X_STEPS = Io::X_STEPS < STEPS ? Io::X_STEPS : STEPS, X_BYTES = Io::X_STEPS * M * 128;
  static constexpr int X_AT = W_STAGES * N * 128, BARRIERS = Io::SHARED_BYTES - 16 * (X_STAGES + W_STAGES);
  static_assert(N == 128 && X_AT + X_STAGES * X_BYTES <= BARRIERS && Staging<Io>::BYTES <= BARRIERS && K_SPLITS <= ALL_STAGES);

  const Io& io;
  char* smem;
  const u32 block, split = block % K_SPLITS, first = split * ALL_STAGES / K_SPLITS, end = (split + 1) * ALL_STAGES / K_SPLITS;
  const Place at = TileOrder<Io, M>{io}.place(block / K_SPLITS);
  const Mbarrier x_full{lg_shared_address(smem, BARRIERS)}, x_empty = x_full[X_STAGES];
  const Mbarrier w_full = x_empty[X_STAGES], w_empty = w_full[W_STAGES];
  const Staging<Io> staging{(typename Staging<Io>::T*)smem};

  LG_FN void init() const {
    if (threadIdx.x == CONSUMERS) io.prefetch_maps();
    if (threadIdx.x < X_STAGES) x_full[threadIdx.x].init(1), x_empty[threadIdx.x].init(CONSUMERS / 32);
    if (threadIdx.x < W_STAGES) w_full[threadIdx.x].init(1), w_empty[threadIdx.x].init(CONSUMERS / 32);
    if (threadIdx.x < 32) lg_mbarrier_init_fence();
    __syncthreads();
  }

  // Each for one thread.
  LG_FN void produce_weights() const {
    if (!Io::INVARIANT) lg_grid_dep_wait();
    RingPosition<W_STAGES> ring;
#pragma unroll 1
    for (u32 stage = first; stage < end; ++stage, ring.advance()) {
      w_empty[ring.stage].wait(ring.parity ^ 1);
      w_full[ring.stage].arrive_expect(N * 128);
#pragma unroll
      for (int n = 0; n < N; n += 64)
        io.copy_weights(TmaTarget{lg_shared_address(smem, (ring.stage * N + n) * 128), w_full[ring.stage]}, weight_column(io, at, n), stage);
    }
  }

  LG_FN void produce_x() const {
    lg_grid_dep_wait();
    RingPosition<X_STAGES> ring;
#pragma unroll 1
    for (u32 step = first * STEPS; step < end * STEPS; step += X_STEPS, ring.advance()) {
      x_empty[ring.stage].wait(ring.parity ^ 1);
      x_full[ring.stage].arrive_expect(X_STEPS * io.copied_rows() * 128);
#pragma unroll
      for (int n = 0; n < X_STEPS; ++n)
        io.x(TmaTarget{lg_shared_address(smem, X_AT + ring.stage * X_BYTES + n * M * 128), x_full[ring.stage]}, at.top, (step + n) * BLOCK_K);
    }
  }

  LG_FN void fetch_first_scales(Weights& weights, int warp) const {
    weights.fetch_scales(io, weight_column(io, at, 16 * warp), first);
    Weights::prefetch_scales(io, weight_column(io, at, 16 * warp), first, end);
  }

  LG_FN void consume(Weights& weights, int warp) const {
    const idx column = weight_column(io, at, 16 * warp);
    const bool is_leader = threadIdx.x % 32 == 0;
    if (!Io::INVARIANT) lg_grid_dep_wait(), fetch_first_scales(weights, warp);
    f32 acc[M / 2] = {};
    lg_fence_regs(acc);
    RingPosition<W_STAGES> w_ring;
    RingPosition<X_STAGES> x_ring;
    u32 fragments[2][16], previous = 0;
#pragma unroll 1
    for (u32 stage = first; stage < end; ++stage, w_ring.advance()) {
      weights.take_scales();
      if (stage + 1 < end) weights.fetch_scales(io, column, stage + 1);
      const Tile<Mma, N> packed{smem, (int)(w_ring.stage * N + 16 * warp) * 128};
      w_full[w_ring.stage].wait(w_ring.parity);
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int i = 0; i < 4 / STEPS; ++i) weights.dequantize(fragments[step % 2] + 8 * i, packed, step * 4 / STEPS + i);
        lg_fence_regs(fragments[step % 2]);
        if (step % X_STEPS == 0) x_full[x_ring.stage].wait(x_ring.parity);
        lg_wgmma_fence<Mma>();
        lg_mma_rs_ABt(acc, fragments[step % 2], Tile<Mma, M>{smem, (int)(X_AT + x_ring.stage * X_BYTES + step % X_STEPS * M * 128)});
        lg_wgmma_commit<Mma>();
        if (step) lg_wgmma_wait<Mma, 1>();
        if (is_leader && step && step % X_STEPS == 0) x_empty[previous].arrive();
        if ((step + 1) % X_STEPS == 0) previous = x_ring.stage, x_ring.advance();
      }
      if (is_leader) w_empty[w_ring.stage].arrive();
      // Not after the loop: the assembler of CUDA 13.0 moves reads of the accumulators above a wait there.
      lg_wgmma_wait<Mma>();
      if (is_leader) x_empty[previous].arrive();
    }
    lg_fence_regs(acc);

    lg_grid_dep_wait();
    lg_named_barrier<CONSUMERS>(1);
    quantized::stage_transposed(staging, acc, 16 * warp);
    if (K_SPLITS > 1) lg_sync_cluster_shared();
    else lg_named_barrier<CONSUMERS>(1);
    staging.template store<M>(io, at, 0, split * CONSUMERS + threadIdx.x, K_SPLITS * CONSUMERS);
  }

  static LG_FN void run(const Io& io, u32 tile, char* smem) {
    // A whole warpgroup of producers can give its registers to the consumers.
    constexpr bool SHARES_REGISTERS = Io::THREADS == 384;
    const Pipeline pipeline{io, smem, tile};
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    Weights weights;
    if (Io::INVARIANT && warp < 8) pipeline.fetch_first_scales(weights, warp);
    pipeline.init();
    if (warp < 8) {
      if constexpr (SHARES_REGISTERS) lg_setmaxnreg_inc<232>();
      pipeline.consume(weights, warp);
    } else {
      if constexpr (SHARES_REGISTERS) lg_setmaxnreg_dec<40>();
      if (warp == 8 && lg_elect_one()) pipeline.produce_weights();
      if (warp == 9 && lg_elect_one()) pipeline.produce_x();
      __syncwarp();
      if (K_SPLITS > 1) lg_sync_cluster_relaxed();
    }
    // A block's shared memory goes when it ends.
    if (K_SPLITS > 1) lg_sync_cluster_relaxed();
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  const idx column = TileOrder<Io, Io::M>{io}.place(tile / Io::K_SPLITS).left;
  quantized::dispatch<Pipeline>(io, column, tile, smem, typename Io::Formats{});
}

}  // namespace lg::quantized_gemm_sm90
