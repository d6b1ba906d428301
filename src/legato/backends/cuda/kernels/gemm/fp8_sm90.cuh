// The FP8 GEMM for Hopper: the pipeline of gemm_sm90.cuh, with scales and two-level accumulation.
//
// wgmma adds e4m3 products with only about 14 bits, and truncates: a sum of 14336 positive terms comes out a
// fifth too small. So each step starts from zero, and the CUDA cores add its result to the tile's accumulators
// while the other warpgroup multiplies.
//
// The producer copies the weights' scales with the stage that needs them. Their ring has two laps of slots, so
// a stage can be released before its scales are read.
#pragma once
#include "gemm/gemm_sm90.cuh"

namespace lg::fp8_gemm {
using namespace gemm;

template <class Io>
struct Scaled : Pipeline<Io> {
  typedef Pipeline<Io> Base;
  typedef typename Io::Mma Mma;
  typedef RingPosition<Io::STAGES> Ring;
  using Base::io, Base::smem, Base::full, Base::first_step, Base::steps;
  static constexpr int N = Io::N, STAGES = Io::STAGES, DOWN = Base::ROWS / 64, SCALES = Base::BIASES - 2 * STAGES * N * 4;
  // A wide tile is multiplied in halves, as the registers hold only half of it twice.
  static constexpr int MMA_N = N > 192 ? N / 2 : N, ACROSS = N / MMA_N, MMAS = DOWN * ACROSS, COUNT = MMA_N / 2;
  static_assert(STAGES * Base::STAGE_BYTES <= SCALES && Base::STAGING + Staging<Io>::BYTES <= SCALES);

  LG_FN int slot(Ring ring) const { return SCALES + (ring.parity * STAGES + ring.stage) * N * 4; }

  LG_FN void start_stage(const Place& at, idx step, Ring ring) const {
    if (!Io::GROUPED && step != steps - 1) return;
    constexpr int COLUMNS = N >> Io::PAIRED;
    const f32* const row = io.scales() + io.scales((first_step + step) / Io::GROUP_STEPS, 0);
    const u32 bytes = lg_min(COLUMNS, (io.columns() + 3) / 4 * 4 - at.left) * 4;
    full[ring.stage].expect(bytes << Io::PAIRED);
#pragma unroll
    for (int n = 0; n < N; n += COLUMNS)
      lg_bulk_load(lg_shared_address(smem, slot(ring) + n * 4), row + weight_column(io, at, n), bytes, full[ring.stage]);
  }

  // Starts MMA `i` of a step.
  LG_FN void issue(f32 (&acc)[COUNT], int i, int warpgroup, u32 stage) const {
    const int a = stage * Base::STAGE_BYTES + (warpgroup * DOWN + i / ACROSS) * 64 * 128;
    const int b = stage * Base::STAGE_BYTES + (Io::M + i % ACROSS * MMA_N) * 128;
    lg_fence_regs(acc);
    lg_wgmma_fence<Mma>();
#pragma unroll
    for (int k = 0; k < 128; k += 32)
      lg_wgmma<Mma, 0>(acc, lg_smem_desc(Tile<Mma, 64>{smem, a}, k), lg_smem_desc(Tile<Mma, 64>{smem, b}, k), k);
    lg_wgmma_commit<Mma>();
  }

  LG_FN const f32* scales(Ring ring, int i) const { return (const f32*)(smem + slot(ring)) + i % ACROSS * MMA_N; }

  // That of the column of accumulator `n` of MMA `i`.
  LG_FN f32 scale(Ring ring, int i, int n) const {
    return lg_load<f32, 2>(scales(ring, i) + n / 4 * 8 + lg_my_column()).at[n % 2];
  }

  // Whether an MMA's columns share one scale, as those in a checkpoint's block of 128 by 128 do.
  static LG_FN bool all_equal(const f32* scales, f32 first) {
    bool equal = true;
#pragma unroll
    for (int n = 0; n < MMA_N; n += 128)
      for (const f32 x : lg_load<f32, 4>(scales + min(n + threadIdx.x % 32 * 4, MMA_N - 4)).at) equal &= x == first;
    return __all_sync(0xffffffff, equal);
  }

  LG_FN void multiply(f32 (&acc)[MMAS][COUNT], const Place& at, int warpgroup, Ring& ring) const {
    f32 row_scales[2 * DOWN][1];
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i)
      io.load_row_scale(lg_min(at.top + (warpgroup * DOWN + i / 2) * 64 + lg_my_row() + i % 2 * 8, io.rows() - 1), row_scales[i]);
    Ring last = ring;
#pragma unroll 1
    for (idx step = 0; step < steps; ++step, last = ring, ring.advance()) {
      full[ring.stage].wait(ring.parity);
#pragma unroll
      for (int i = 0; i < MMAS; ++i) {
        f32 part[COUNT];
        issue(part, i, warpgroup, ring.stage);
        const f32 first = Io::GROUPED ? scales(ring, i)[0] : 1;
        const bool alike = !Io::GROUPED || all_equal(scales(ring, i), first);
        lg_wgmma_wait<Mma>();
        lg_fence_regs(part);
        if (i == MMAS - 1) Base::release(ring.stage);
        if (alike) {
#pragma unroll
          for (int n = 0; n < COUNT; ++n) acc[i][n] = fmaf(part[n], first, acc[i][n]);
        } else {
#pragma unroll
          for (int n = 0; n < COUNT; ++n) acc[i][n] = fmaf(part[n], scale(ring, i, n), acc[i][n]);
        }
      }
    }
    // A split of K may have no steps, and then gets no scales.
    if (!steps) return;
#pragma unroll
    for (int i = 0; i < MMAS; ++i)
#pragma unroll
      for (int n = 0; n < COUNT; ++n) acc[i][n] = acc[i][n] * (Io::GROUPED ? 1 : scale(last, i, n)) * row_scales[i / ACROSS * 2 + n / 2 % 2][0];
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) { run_roles(Scaled<Io>{{io, smem, tile}}); }

}  // namespace lg::fp8_gemm
