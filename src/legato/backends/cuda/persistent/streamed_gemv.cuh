// GEMV for up to 16 rows of fp16/bf16, whose weights come through the ring. A block takes its share of each output.
//
// The warps split K. The first HELD chunks are in registers before the input arrives. A tile's 8 rows are the A operand
// of mma.sync twice over, with the even words of each vector above the odd. Each row of x is two columns of B, one for each
// of those, so an instruction takes four rows, and a result is the sum of two accumulators. After every BATCH tiles the
// warps' sums are added in shared memory, by a thread for each result.
//
// Requires: BATCH * 8 * M is at most THREADS, and HELD at most the chunks of BATCH tiles.
#pragma once
#include "common/mma.cuh"
#include "gemm/gemv.cuh"
#include "persistent/streamed_input.cuh"

namespace lg::streamed_gemv {

using namespace persistent;

// One output's tiles are numbers `start` on among the block's.
template <class Io, class Out>
struct Epilogue {
  Share share;
  int start;
  Out out = {};
  int row, slot, column;
  bool is_live;

  LG_FN Epilogue(u32 block, int& tiles) : share(block, Io::BLOCKS, Out::COLUMNS, Out::SHIFT), start(tiles) {
    tiles += (u32)(share.count + TILE_N - 1) / TILE_N;
  }

  // For the batch of tiles from `base` on. Each output starts at another warp, so that they do not take turns.
  LG_FN void begin(const Io& io, u32 thread, int base) {
    const u32 item = (thread - 64 * Out::NUMBER) % THREADS;
    const int tile = max(base, start) + item / (TILE_N * Io::M);
    row = item / TILE_N % Io::M, slot = ((tile - base) * Io::M + row) * TILE_N + item % TILE_N;
    const int own = (tile - start) * TILE_N + item % TILE_N;
    column = share.first + own, is_live = tile < base + Io::BATCH && own < share.count && row < io.rows();
    if (is_live) io.fetch_early(out, row, column);
  }
  LG_FN void fetch(const Io& io) {
    if (is_live) io.fetch(out, row, column);
  }
  LG_FN void store(const Io& io, const f32* parts) const {
    if (!is_live) return;
    const float4 a = ((const float4*)parts)[2 * slot], b = ((const float4*)parts)[2 * slot + 1];
    io.store(out, row, column, {(a.x + a.y + (a.z + a.w)) + (b.x + b.y + (b.z + b.w))});
  }
};

template <class Io, class Ring, class... Epilogues>
LG_FN void multiply(const Io& io, Ring& ring, char* smem, int tiles, Epilogues... epilogues) {
  constexpr int M = Io::M, QUADS = (M + 3) / 4, STRIDE = 4 * WARPS, HELD = Io::HELD;
  constexpr int CHUNK_K = Io::CHUNK_K, STEPS = (CHUNK_K - 1) / (8 * STRIDE) + 1, CHUNKS = (Io::VECS * 8 - 1) / CHUNK_K + 1;
  constexpr int HELD_TILES = (HELD + CHUNKS - 1) / CHUNKS;
  constexpr bool KEEPS_X = CHUNKS * STEPS * QUADS <= 16;
  static_assert(WARPS == 8 && HELD_TILES <= Io::BATCH && Io::BATCH * M * TILE_N * WARPS * sizeof(f32) <= Io::SCRATCH_BYTES);
  const u32 thread = threadIdx.x, line = thread % 32 / 4, in_line = thread % 4, warp = thread / 32;
  const u32 place = Ring::template place<CHUNK_K>(thread);
  f32* const parts = (f32*)smem;

  Input<Io> input(io, smem, thread);
  (epilogues.begin(io, thread, 0), ...);
  uint4 held[HELD][STEPS];
#pragma unroll
  for (int n = 0; n < HELD; ++n) {
    if (n < Io::FEWEST_TILES * CHUNKS || n < tiles * CHUNKS) {
      ring.take(held[n], place, thread % 32 == 0);
    } else {
#pragma unroll
      for (uint4& vector : held[n]) vector = {};
    }
  }
  io.wait();
  if (Io::FEWEST_TILES == 0 && tiles == 0) return;
  (epilogues.fetch(io), ...);
  input.prepare();

  const auto is_inside = [&](int step) { return (step + 1) * STRIDE <= Io::VECS || step * STRIDE + 4 * warp + in_line < Io::VECS; };
  const auto load_x = [&](int step, int quad) {
    const uint2 x = input.load(M == 1 ? 0 : 4 * quad + line / 2, is_inside(step) ? step * STRIDE + 4 * warp + in_line : 0, line % 2);
    return is_inside(step) ? x : uint2{};
  };
  uint2 kept[KEEPS_X ? CHUNKS * STEPS : 1][QUADS] = {};
  if constexpr (KEEPS_X) {
#pragma unroll
    for (int n = 0; n < CHUNKS * STEPS * QUADS; ++n)
      if (n / QUADS * STRIDE < Io::VECS) kept[n / QUADS][n % QUADS] = load_x(n / QUADS, n % QUADS);
  }

  // `first` is the number of its first chunk, if that may be held.
  f32* const mine = parts + (in_line * TILE_N + row_of_tile(thread % 32)) * WARPS + warp;
  const auto multiply_tile = [&](int slot, int first) {
    f32 acc[2][QUADS][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      uint4 taken[STEPS];
      if (first + chunk >= HELD) ring.take(taken, place, thread % 32 == 0);
#pragma unroll
      for (int n = 0; n < STEPS; ++n) {
        const int step = chunk * STEPS + n;
        if (step * STRIDE >= Io::VECS) break;
        const uint4 w = !is_inside(step) ? uint4{} : first + chunk < HELD ? held[min(first + chunk, HELD - 1)][n] : taken[n];
        const u32 a[4] = {w.x, w.y, w.z, w.w};
#pragma unroll
        for (int quad = 0; quad < QUADS; ++quad) {
          const uint2 x = KEEPS_X ? kept[KEEPS_X * step][quad] : load_x(step, quad);
          lg_mma<typename Io::Dtype>(acc[n % 2][quad], a, x.x, x.y);
        }
      }
    }
#pragma unroll
    for (int quad = 0; quad < QUADS; ++quad) {
      const f32 sum = (acc[0][quad][0] + acc[0][quad][3]) + (acc[1][quad][0] + acc[1][quad][3]);
      if (4 * quad + in_line < M) mine[(slot * M + 4 * quad) * TILE_N * WARPS] = sum;
    }
  };

  // Tiles that are held whole need no branch between them.
#pragma unroll
  for (int tile = 0; tile < HELD_TILES; ++tile)
    if ((tile + 1) * CHUNKS <= HELD || tile < tiles) multiply_tile(tile, tile * CHUNKS);
  for (int base = 0, tile = HELD_TILES;;) {
    if constexpr (Io::MOST_TILES > HELD_TILES) {
#pragma unroll 1
      for (; tile < min(tiles, base + Io::BATCH); ++tile) multiply_tile(tile - base, HELD);
    }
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
  multiply(io, ring, smem, tiles, static_cast<const Epilogue<Io, Outs>&>(all)...);
}

}  // namespace lg::streamed_gemv
