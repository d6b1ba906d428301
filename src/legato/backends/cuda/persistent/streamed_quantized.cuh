// streamed_gemv.cuh's GEMV for quantised weights, whose scales come through the ring with each chunk.
//
// A thread dequantises a vector into two or four. The even ones are the upper rows of the A operand, and the odd ones
// the lower. Each output has a loop of its own, as it may have another format. Its first HELD tiles are in registers,
// still packed, before the input arrives.
//
// With one row, dequantising int4 would take longer than reading it. So the values are multiplied as they are, and each
// thread of a quad has its own two columns of B, with zeros for the others' channels. Its accumulators are then the sum
// over its own vector, and it scales that.
//
// Requires: only the first output holds tiles, and no more than every block has of it, or than BATCH.
#pragma once
#include "gemm/quantized_fragments.cuh"
#include "persistent/streamed_gemv.cuh"

namespace lg::streamed_quantized {

using namespace streamed_gemv;

template <class Io, class Out>
struct Output : Epilogue<Io, Out> {
  typedef decltype(Io::format(Out{})) Format;
  typedef typename Format::Stored Stored;
  static constexpr int M = Io::M, QUADS = (M + 3) / 4, STRIDE = 4 * WARPS, PER_VEC = Format::PER_VEC, VECS = Io::VECS * 8 / PER_VEC;
  static constexpr int CHUNK_K = Out::CHUNK_K, STEPS = (CHUNK_K - 1) / (8 * STRIDE) + 1, CHUNKS = (VECS * 8 - 1) / CHUNK_K + 1;
  static constexpr int ALL_STEPS = (VECS - 1) / STRIDE + 1, HALVES = PER_VEC / 16, GROUPS = Format::GROUPS_PER_VEC, HELD = Out::HELD;
  static constexpr bool SCALES_SUMS = M == 1 && Format::IS_INT4, KEEPS_X = Out::KEEPS_X;

  // A thread's part of one.
  struct Chunk {
    uint4 packed[STEPS];
    Stored scales[STEPS][GROUPS];
  };
  Chunk held[HELD ? HELD : 1][CHUNKS];

  using Epilogue<Io, Out>::Epilogue;

  // The thread's vector in the first step.
  static LG_FN u32 near(u32 thread) { return thread / 32 * 4 + thread % 4; }
  static LG_FN bool is_inside(u32 thread, int step) { return (step + 1) * STRIDE <= VECS || step * STRIDE + near(thread) < VECS; }

  // Any bits are a finite value, so a scale of 0 is enough to leave a vector out.
  template <class Ring>
  LG_FN void take(Chunk& to, Ring& ring, u32 thread, int chunk) const {
    constexpr int STEP_K = STRIDE * PER_VEC, GROUP = Format::GROUP;
    const u32 scales_at = scales_in_stage(CHUNK_K, Out::SCALE_PITCH, Out::SCALE_CHUNK, this->share.first, row_of_tile(thread % 32));
    ring.take(to.packed, Ring::template place<CHUNK_K>(thread), thread % 32 == 0, [&](const char* stage) {
#pragma unroll
      for (int n = 0; n < STEPS * GROUPS; ++n) {
        const int step = chunk * STEPS + n / GROUPS;
        const u32 own = near(thread) * PER_VEC + n % GROUPS * 16;
        const u32 group = STEP_K % GROUP ? (step * STEP_K + own) / GROUP : step * STEP_K / GROUP + own / GROUP;
        const Stored* const at = (const Stored*)(stage + scales_at - chunk * Out::SCALE_CHUNK) + group;
        if (step < ALL_STEPS) to.scales[n / GROUPS][n % GROUPS] = is_inside(thread, step) ? *at : Stored{};
      }
    });
  }

  template <class Ring>
  LG_FN void hold(Ring& ring, u32 thread) {
#pragma unroll
    for (int n = 0; n < HELD * CHUNKS; ++n) take(held[n / CHUNKS][n % CHUNKS], ring, thread, n % CHUNKS);
  }

  // Its tiles in the batch from `base` on.
  template <bool IS_FIRST_BATCH, class Ring>
  LG_FN void multiply(const Input<Io>& input, Ring& ring, f32* parts, u32 thread, int base) const {
    const int first = max(base, this->start), end = min(base + Io::BATCH, this->start + (int)((u32)(this->share.count + TILE_N - 1) / TILE_N));
    if (!(IS_FIRST_BATCH && HELD) && first >= end) return;
    const u32 line = thread % 32 / 4, in_line = thread % 4;

    // The threads of columns that are not used read nothing, which saves most of the banks' time.
    const auto load_x = [&](int step, int half, int quad) {
      const int row = SCALES_SUMS ? 0 : 4 * quad + line / 2;
      const bool is_used = (SCALES_SUMS ? line / 2 == in_line : row < M) && is_inside(thread, step);
      return is_used ? input.vector(row, ((step * STRIDE + near(thread)) * HALVES + half) * 2 + line % 2) : uint4{};
    };
    uint4 kept[KEEPS_X ? ALL_STEPS : 1][HALVES][QUADS];
    if constexpr (KEEPS_X) {
#pragma unroll
      for (int n = 0; n < ALL_STEPS * HALVES * QUADS; ++n)
        kept[n / (HALVES * QUADS)][n / QUADS % HALVES][n % QUADS] = load_x(n / (HALVES * QUADS), n / QUADS % HALVES, n % QUADS);
    }
    // Of 16 weights, as eight pairs.
    const auto multiply_half = [&](f32 (&even)[4], f32 (&odd)[4], const u32* pairs, int step, int half, int quad) {
      const uint4 x = KEEPS_X ? kept[KEEPS_X * step][half][quad] : load_x(step, half, quad);
      const u32 a[8] = {pairs[0], pairs[4], pairs[1], pairs[5], pairs[2], pairs[6], pairs[3], pairs[7]};
      lg_mma<typename Io::Dtype>(even, a, x.x, x.y), lg_mma<typename Io::Dtype>(odd, a + 4, x.z, x.w);
    };
    // The thread's own sum over a group's part of its vector.
    const auto own_sum = [&](int step, int part, const u32 (&pairs)[PER_VEC / 2]) {
      f32 acc[4] = {};
#pragma unroll
      for (int half = part; half < HALVES; half += GROUPS) multiply_half(acc, acc, pairs + 8 * half, step, half, 0);
      return acc[0] + acc[3];
    };
    f32 x_sums[ALL_STEPS][GROUPS];
    if constexpr (SCALES_SUMS) {
      u32 ones[PER_VEC / 2];
#pragma unroll
      for (u32& pair : ones) pair = Format::ONE;
#pragma unroll
      for (int n = 0; n < ALL_STEPS * GROUPS; ++n) x_sums[n / GROUPS][n % GROUPS] = own_sum(n / GROUPS, n % GROUPS, ones);
    }

    f32* const mine = parts + (in_line * TILE_N + row_of_tile(thread % 32)) * WARPS + thread / 32;
    const auto multiply_tile = [&](int slot, bool is_held) {
      f32 acc[2][QUADS][4] = {}, total = 0;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        Chunk own;
        if (is_held) own = held[slot][chunk];
        else take(own, ring, thread, chunk);
#pragma unroll
        for (int n = 0; n < STEPS; ++n) {
          const int step = chunk * STEPS + n;
          if (step >= ALL_STEPS) break;
          u32 groups[GROUPS], w[PER_VEC / 2];
          if constexpr (SCALES_SUMS) {
            const u32 words[] = {own.packed[n].x, own.packed[n].y, own.packed[n].z, own.packed[n].w};
#pragma unroll
            for (int i = 0; i < 16; ++i) w[i] = Format::offset_nibbles(words[i % 4], i / 4);
#pragma unroll
            for (int part = 0; part < GROUPS; ++part) {
              const float2 group = Format::widened(own.scales[n][part]);
              total = fmaf(group.x, fmaf(-Format::OFFSET, x_sums[step][part], own_sum(step, part, w)), fmaf(group.y, x_sums[step][part], total));
            }
          } else {
#pragma unroll
            for (int part = 0; part < GROUPS; ++part) groups[part] = Format::rounded(own.scales[n][part]);
            Format::vector(own.packed[n], groups, w);
#pragma unroll
            for (int i = 0; i < HALVES * QUADS; ++i) multiply_half(acc[0][i % QUADS], acc[1][i % QUADS], w + i / QUADS * 8, step, i / QUADS, i % QUADS);
          }
        }
      }
      if constexpr (SCALES_SUMS) total = lg_reduce_warp<4>(total, [](f32 a, f32 b) { return a + b; });
#pragma unroll
      for (int quad = 0; quad < QUADS; ++quad) {
        const f32 sum = SCALES_SUMS ? total : (acc[0][quad][0] + acc[0][quad][3]) + (acc[1][quad][0] + acc[1][quad][3]);
        if (4 * quad + in_line < M) mine[(slot * M + 4 * quad) * TILE_N * WARPS] = sum;
      }
    };
#pragma unroll
    for (int slot = 0; slot < IS_FIRST_BATCH * HELD; ++slot) multiply_tile(slot, true);
#pragma unroll 1
    for (int slot = first - base + IS_FIRST_BATCH * HELD; slot < end - base; ++slot) multiply_tile(slot, false);
  }
};

template <class Io, class Ring, class... Outputs>
LG_FN void run_outputs(const Io& io, Ring& ring, char* smem, int tiles, Outputs&... outputs) {
  const u32 thread = threadIdx.x;
  f32* const parts = (f32*)smem;
  Input<Io> input(io, smem, thread);
  (outputs.begin(io, thread, 0), ...);
  (outputs.hold(ring, thread), ...);
  io.wait();
  if (Io::FEWEST_TILES == 0 && tiles == 0) return;
  (outputs.fetch(io), ...);
  input.prepare();
  (outputs.template multiply<true>(input, ring, parts, thread, 0), ...);
#pragma unroll 1
  for (int base = 0;;) {
    lg_sync_block();
    (outputs.store(io, parts), ...);
    if (Io::MOST_TILES <= Io::BATCH || (base += Io::BATCH) >= tiles) return;
    (outputs.begin(io, thread, base), ...);
    (outputs.fetch(io), ...);
    lg_sync_block();
    (outputs.template multiply<false>(input, ring, parts, thread, base), ...);
  }
}

template <class Io, class Ring, class... Outs>
LG_FN void run(const Io& io, u32 block, Ring& ring, char* smem, gemv::Outputs<Outs...>) {
  // Braces evaluate their parts in order.
  struct InOrder : Output<Io, Outs>... {};
  int tiles = 0;
  InOrder all{Output<Io, Outs>(block, tiles)...};
  run_outputs(io, ring, smem, tiles, static_cast<Output<Io, Outs>&>(all)...);
}

}  // namespace lg::streamed_quantized
