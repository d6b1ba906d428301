// The warp-specialised GEMM for Hopper: a producer warp fills a ring of STAGES by TMA, and WARPGROUPS
// consumers multiply M / WARPGROUPS rows each by wgmma.
//
// A PERSISTENT block takes every `io.blocks()`th tile. Its consumers only stage their accumulators, and a few
// more warps run the epilogue while the next tile is multiplied. Any other block has one tile, and stages it
// over the ring. All threads share the epilogue of a block's last tile.
//
// The blocks of a cluster either split K, or take MULTICAST tiles, one below the other, and each copy a part
// of the weights for all. Invariant weights are fetched before the previous kernel has finished.
//
// A struct that derives from `Pipeline` may replace `multiply`, with its MMA_N, and `start_stage`.
#pragma once
#include "common/tiles_wgmma.cuh"
#include "common/tma.cuh"
#include "gemm/gemm_epilogue.cuh"

namespace lg::gemm {

template <class Io>
struct Pipeline {
  typedef typename Io::Mma Mma;
  static constexpr int M = Io::M, N = Io::N, STAGES = Io::STAGES, WARPGROUPS = Io::WARPGROUPS, ROWS = M / WARPGROUPS;
  static constexpr int MULTICAST = Io::MULTICAST, K_SPLITS = Io::K_SPLITS, CLUSTER = MULTICAST * K_SPLITS;
  static constexpr int CONSUMERS = 128 * WARPGROUPS, EPILOGUE_THREADS = Io::THREADS - CONSUMERS - 32;
  static constexpr int STAGE_BYTES = (M + N) * 128, STAGING = Io::PERSISTENT * STAGES * STAGE_BYTES;
  static constexpr int BARRIERS = Io::SHARED_BYTES - 8 * 2 * (STAGES + WARPGROUPS), BIASES = BARRIERS - 4 * WARPGROUPS * N;
  // The assembler holds one instruction to the registers that the kernel starts with.
  static constexpr int MMA_N = Io::THREADS == 512 && N > 192 ? N / 2 : N, ACROSS = N / MMA_N, MMAS = ROWS / 64 * ACROSS;
  // For a persistent block's consumers, and for its other warps.
  static constexpr int MANY_REGISTERS = Io::THREADS == 512 ? 160 : 216, FEW_REGISTERS = Io::THREADS == 512 ? 96 : 72;
  static_assert(STAGES * STAGE_BYTES <= BIASES && STAGING + Staging<Io>::BYTES <= BIASES);

  const Io& io;
  char* smem;
  const u32 block, rank = block % CLUSTER, split = K_SPLITS > 1 ? rank : 0;
  const TileOrder<Io, M * MULTICAST> order{io};
  const uidx first = block / CLUSTER, apart = Io::PERSISTENT ? io.blocks() / CLUSTER : 1;
  const uidx last = Io::PERSISTENT ? first + (order.count() - 1 - first) / apart * apart : first;
  const idx first_step = split * io.steps() / K_SPLITS, steps = (split + 1) * io.steps() / K_SPLITS - first_step;
  const Mbarrier full{lg_shared_address(smem, BARRIERS)}, empty = full[STAGES], staged = empty[STAGES], stored = staged[WARPGROUPS];
  const Staging<Io> staging{(typename Staging<Io>::T*)(smem + STAGING)};

  LG_FN Place place(uidx tile) const { return order.place(tile, MULTICAST > 1 ? rank * M : 0); }

  LG_FN void init() const {
    if (threadIdx.x == CONSUMERS) io.prefetch_maps();
    if (threadIdx.x == 0) {
#pragma unroll
      for (int stage = 0; stage < STAGES; ++stage) full[stage].init(1), empty[stage].init(CONSUMERS / 32 * MULTICAST);
#pragma unroll
      for (int n = 0; n < Io::PERSISTENT * WARPGROUPS; ++n) staged[n].init(128), stored[n].init(EPILOGUE_THREADS);
      lg_mbarrier_init_fence();
    }
    if constexpr (MULTICAST > 1) lg_sync_cluster_relaxed();
    else __syncthreads();
  }

  // Starts to copy what else comes with the weights.
  LG_FN void start_stage(const Place&, idx, RingPosition<STAGES>) const {}

  // For one thread.
  template <class Self>
  LG_FN void produce(const Self& self) const {
    const auto start_b = [&](const Place& at, idx step, RingPosition<STAGES> ring) {
      const u32 stage = ring.stage;
      self.start_stage(at, step, ring);
      full[stage].arrive_expect((io.copied_rows() + N) * 128);
      const u32 to = lg_shared_address(smem, stage * STAGE_BYTES + M * 128);
      const auto target = [&](int offset) { return TmaTarget{to + offset, full[stage], MULTICAST > 1 ? (1 << MULTICAST) - 1 : 0}; };
      copy_b<MULTICAST>(io, at, first_step + step, target, rank % MULTICAST);
    };
    int ahead = Io::INVARIANT ? lg_min(steps, STAGES) : 0;
#pragma unroll 1
    for (int step = 0; step < ahead; ++step) start_b(place(first), step, {(u32)step, 0});
    lg_grid_dep_wait();
    RingPosition<STAGES> ring;
    for (uidx tile = first; tile <= last; tile += apart, ahead = 0) {
      const Place at = place(tile);
#pragma unroll 1
      for (idx step = 0; step < steps; ++step, ring.advance()) {
        if (step >= ahead) empty[ring.stage].wait(ring.parity ^ 1), start_b(at, step, ring);
        const u32 to = lg_shared_address(smem, ring.stage * STAGE_BYTES);
        copy_a(io, at, first_step + step, [&](int offset) { return TmaTarget{to + offset, full[ring.stage]}; });
      }
    }
  }

  template <bool MN_MAJOR>
  LG_FN u64 descriptor(int start, int k) const {
    return lg_smem_desc(Tile<Mma, BLOCK_K>{smem, start}, k * (MN_MAJOR ? 128 : 2));
  }

  LG_FN void release(u32 stage) const {
    const u32 lane = threadIdx.x % 32;
    if (MULTICAST == 1 && lane == 0) empty[stage].arrive();
    if (MULTICAST > 1 && lane < MULTICAST) empty[stage].arrive_in(lane);
  }

  // With LAG, an MMA runs on into the next step, which holds a stage for longer.
  LG_FN void multiply(f32 (&acc)[MMAS][MMA_N / 2], const Place&, int warpgroup, RingPosition<STAGES>& ring) const {
    u32 previous = 0;
#pragma unroll 1
    for (idx step = 0; step < steps; ++step, ring.advance()) {
      const int a = ring.stage * STAGE_BYTES + warpgroup * ROWS * 128, b = ring.stage * STAGE_BYTES + M * 128;
      full[ring.stage].wait(ring.parity);
      lg_wgmma_fence<Mma>();
#pragma unroll
      for (int k = 0; k < BLOCK_K; k += 16)
#pragma unroll
        for (int i = 0; i < MMAS; ++i)
          lg_wgmma<Mma, Io::B_MN_MAJOR, Io::A_MN_MAJOR>(acc[i], descriptor<Io::A_MN_MAJOR>(a + i / ACROSS * 64 * 128, k),
                                                        descriptor<Io::B_MN_MAJOR>(b + i % ACROSS * MMA_N * 128, k), true);
      lg_wgmma_commit<Mma>();
      lg_wgmma_wait<Mma, Io::LAG>();
      if (!Io::LAG || step) release(Io::LAG ? previous : ring.stage);
      previous = ring.stage;
    }
    lg_wgmma_wait<Mma>();
    if (Io::LAG && steps) release(previous);
  }

  template <class Self>
  LG_FN void consume(const Self& self, int warpgroup) const {
    constexpr int MMA_N = Self::MMA_N, ACROSS = N / MMA_N, MMAS = ROWS / 64 * ACROSS;
    f32* const biases = (f32*)(smem + BIASES) + warpgroup * N;
    RingPosition<STAGES> ring;
    lg_grid_dep_wait();
    for (uidx tile = first, lap = 0; tile <= last; tile += apart, lap ^= 1) {
      Bias<Io, 128> bias;
      if (split == 0) bias.fetch(io, place(tile));
      f32 acc[MMAS][MMA_N / 2] = {};
#pragma unroll
      for (auto& sums : acc) lg_fence_regs(sums);
      self.multiply(acc, place(tile), warpgroup, ring);
#pragma unroll
      for (auto& sums : acc) lg_fence_regs(sums);

      if (Io::PERSISTENT) stored[warpgroup].wait(lap ^ 1);
      bias.share(biases);
      if (!Io::PERSISTENT) lg_named_barrier<CONSUMERS>(1);
      else if (Io::HAS_BIAS) lg_named_barrier<128>(1 + warpgroup);
#pragma unroll
      for (int i = 0; i < MMAS; ++i)
        staging.put(acc[i], warpgroup * ROWS + i / ACROSS * 64 + threadIdx.x / 32 % 4 * 16, i % ACROSS * MMA_N, biases);
      if (tile != last) staged[warpgroup].arrive();
    }
  }

  // The epilogues from `tile` on.
  LG_FN void store(uidx tile) const {
    constexpr int PARTS = Io::PERSISTENT ? WARPGROUPS : 1;
    for (u32 lap = 0; tile <= last; tile += apart, lap ^= 1) {
      const bool is_last = !Io::PERSISTENT || tile == last;
      const int thread = is_last ? split * Io::THREADS + threadIdx.x : threadIdx.x - CONSUMERS - 32;
      const Place at = place(tile);
      if (K_SPLITS > 1) lg_sync_cluster_shared();
      else if (is_last) lg_named_barrier<Io::THREADS>(0);
#pragma unroll 1
      for (int part = 0; part < PARTS; ++part) {
        if (!is_last) staged[part].wait(lap);
        staging.template store<M / PARTS>(io, at, part * ROWS, thread, is_last ? K_SPLITS * Io::THREADS : EPILOGUE_THREADS);
        if (!is_last) stored[part].arrive();
      }
    }
    // A block's shared memory goes when it ends.
    if (CLUSTER > 1) lg_sync_cluster_relaxed();
  }
};

template <template <class> class Self, class Io>
LG_FN void run_roles(const Self<Io>& pipeline) {
  const int warp = __shfl_sync(0xffffffff, threadIdx.x / 32, 0);
  pipeline.init();
  if (warp < 4 * Io::WARPGROUPS) {
    if constexpr (Io::PERSISTENT) lg_setmaxnreg_inc<Self<Io>::MANY_REGISTERS>();
    pipeline.consume(pipeline, warp / 4);
    if constexpr (Io::PERSISTENT) pipeline.store(pipeline.last);
  } else {
    if constexpr (Io::PERSISTENT) lg_setmaxnreg_dec<Self<Io>::FEW_REGISTERS>();
    const bool is_producer = warp == 4 * Io::WARPGROUPS;
    if (is_producer && lg_elect_one()) pipeline.produce(pipeline);
    __syncwarp();
    lg_grid_dep_wait();
    if constexpr (Io::PERSISTENT) pipeline.store(is_producer ? pipeline.last : pipeline.first);
  }
  if constexpr (!Io::PERSISTENT) pipeline.store(pipeline.last);
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) { run_roles(Pipeline<Io>{io, smem, tile}); }

}  // namespace lg::gemm
