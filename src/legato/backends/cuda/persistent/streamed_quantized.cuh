// streamed_gemv.cuh's GEMV for quantised weights, whose scales come through the ring with each chunk.
//
// A thread dequantises a vector into two or four. The even ones are the upper rows of the A operand, and the odd ones
// the lower. Each output has a loop of its own, as it may have another format. Nothing waits in registers for the input:
// unpacking it would be straight-line code, which is fetched more slowly than it runs.
#pragma once
#include "gemm/quantized_fragments.cuh"
#include "persistent/streamed_gemv.cuh"

namespace lg::streamed_quantized {

using namespace streamed_gemv;

// An output's tiles in the batch from `base` on.
template <class Io, class Out, class Ring>
LG_FN void multiply_tiles(const Input<Io>& input, Ring& ring, f32* parts, u32 thread, const Epilogue<Io, Out>& output, int base) {
  typedef decltype(Io::format(Out{})) Format;
  typedef typename Format::Stored Stored;
  constexpr int M = Io::M, QUADS = (M + 3) / 4, STRIDE = 4 * WARPS, PER_VEC = Format::PER_VEC, VECS = Io::VECS * 8 / PER_VEC;
  constexpr int CHUNK_K = Out::CHUNK_K, STEPS = (CHUNK_K - 1) / (8 * STRIDE) + 1, CHUNKS = (VECS * 8 - 1) / CHUNK_K + 1;
  constexpr int HALVES = PER_VEC / 16, STEP_K = STRIDE * PER_VEC, GROUP = Format::GROUP;
  constexpr bool KEEPS_X = CHUNKS * STEPS * HALVES * QUADS <= 16;
  const int first = max(base, output.start), end = min(base + Io::BATCH, output.start + (int)((u32)(output.share.count + TILE_N - 1) / TILE_N));
  if (first >= end) return;
  const u32 line = thread % 32 / 4, in_line = thread % 4, warp = thread / 32, near = 4 * warp + in_line, row = row_of_tile(thread % 32);
  const u32 place = Ring::template place<CHUNK_K>(thread);
  const u32 scales_at = scales_in_stage(CHUNK_K, Out::SCALE_PITCH, Out::SCALE_CHUNK, output.share.first, row);

  const auto is_inside = [&](int step) { return (step + 1) * STRIDE <= VECS || step * STRIDE + near < VECS; };
  // The threads of columns that no row has read nothing, which saves most of the banks' time.
  const auto load_x = [&](int step, int half, int quad) {
    const int own = 4 * quad + line / 2;
    return own < M && is_inside(step) ? input.vector(own, ((step * STRIDE + near) * HALVES + half) * 2 + line % 2) : uint4{};
  };
  uint4 kept[KEEPS_X ? CHUNKS * STEPS : 1][HALVES][QUADS];
  if constexpr (KEEPS_X)
#pragma unroll
    for (int n = 0; n < CHUNKS * STEPS * HALVES * QUADS; ++n) {
      const int step = n / (HALVES * QUADS), half = n / QUADS % HALVES;
      if (step * STRIDE < VECS) kept[step][half][n % QUADS] = load_x(step, half, n % QUADS);
    }

  f32* const mine = parts + (in_line * TILE_N + row) * WARPS + warp;
#pragma unroll 1
  for (int slot = first - base; slot < end - base; ++slot) {
    f32 acc[2][QUADS][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      uint4 packed[STEPS];
      Stored scales[STEPS][Format::GROUPS_PER_VEC];
      ring.take(packed, place, thread % 32 == 0, [&](const char* stage) {
#pragma unroll
        for (int n = 0; n < STEPS * Format::GROUPS_PER_VEC; ++n) {
          const int step = chunk * STEPS + n / Format::GROUPS_PER_VEC, part = n % Format::GROUPS_PER_VEC;
          const u32 own = near * PER_VEC + 16 * part;
          const u32 group = STEP_K % GROUP ? (step * STEP_K + own) / GROUP : step * STEP_K / GROUP + own / GROUP;
          const Stored* const at = (const Stored*)(stage + scales_at - chunk * Out::SCALE_CHUNK) + group;
          if (step * STRIDE < VECS) scales[step % STEPS][part] = is_inside(step) ? *at : Stored{};
        }
      });
#pragma unroll
      for (int n = 0; n < STEPS; ++n) {
        const int step = chunk * STEPS + n;
        if (step * STRIDE >= VECS) break;
        // Any bits are a finite value, so a scale of 0 is enough to leave a vector out.
        u32 groups[Format::GROUPS_PER_VEC], w[PER_VEC / 2];
#pragma unroll
        for (int part = 0; part < Format::GROUPS_PER_VEC; ++part) groups[part] = Format::rounded(scales[n][part]);
        Format::vector(packed[n], groups, w);
#pragma unroll
        for (int i = 0; i < HALVES * QUADS; ++i) {
          const int half = i / QUADS, quad = i % QUADS;
          const uint4 x = KEEPS_X ? kept[KEEPS_X * step][half][quad] : load_x(step, half, quad);
          const u32* const pairs = w + 8 * half;
          const u32 a[8] = {pairs[0], pairs[4], pairs[1], pairs[5], pairs[2], pairs[6], pairs[3], pairs[7]};
          lg_mma<typename Io::Dtype>(acc[0][quad], a, x.x, x.y), lg_mma<typename Io::Dtype>(acc[1][quad], a + 4, x.z, x.w);
        }
      }
    }
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      const f32 sum = (acc[0][quad][0] + acc[0][quad][3]) + (acc[1][quad][0] + acc[1][quad][3]);
      if (4 * quad + in_line < M) mine[(slot * M + 4 * quad) * TILE_N * WARPS] = sum;
    }
  }
}

template <class Io, class Ring, class... Epilogues>
LG_FN void multiply(const Io& io, Ring& ring, char* smem, int tiles, Epilogues... epilogues) {
  const u32 thread = threadIdx.x;
  f32* const parts = (f32*)smem;
  Input<Io> input(io, smem, thread);
  (epilogues.begin(io, thread, 0), ...);
  io.wait();
  if (Io::FEWEST_TILES == 0 && tiles == 0) return;
  (epilogues.fetch(io), ...);
  input.prepare();
#pragma unroll 1
  for (int base = 0;;) {
    (multiply_tiles(input, ring, parts, thread, epilogues, base), ...);
    lg_sync_block();
    (epilogues.store(io, parts), ...);
    if (Io::MOST_TILES <= Io::BATCH || (base += Io::BATCH) >= tiles) return;
    (epilogues.begin(io, thread, base), ...);
    (epilogues.fetch(io), ...);
    lg_sync_block();
  }
}

template <class Io, class Ring, class... Outs>
LG_FN void run(const Io& io, u32 block, Ring& ring, char* smem, gemv::Outputs<Outs...>) {
  // Braces evaluate their parts in order.
  struct InOrder : Epilogue<Io, Outs>... {};
  int tiles = 0;
  const InOrder all{Epilogue<Io, Outs>(block, tiles)...};
  streamed_quantized::multiply(io, ring, smem, tiles, static_cast<const Epilogue<Io, Outs>&>(all)...);
}

}  // namespace lg::streamed_quantized
