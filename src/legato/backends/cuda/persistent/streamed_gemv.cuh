// GEMV for up to 16 rows of fp16/bf16, whose weights come through the ring. A block takes its share of each output.
//
// The warps split K. The first HELD chunks are in registers before the input arrives. A tile's 8 rows are the A operand
// of mma.sync twice over, with one half of each vector above the other. Each row of x is two columns of B, one for each
// half, so an instruction takes four rows, and a result is the sum of two accumulators. After every BATCH tiles the
// warps' sums are added in shared memory, by a thread for each result.
//
// Requires: BATCH * 8 * M is at most THREADS, and HELD at most the chunks of BATCH tiles.
#pragma once
#include "common/mma.cuh"
#include "gemm/gemv.cuh"
#include "persistent/runtime.cuh"

namespace lg::streamed_gemv {

using namespace persistent;

// One output's tiles are numbers `start` to `end` among the block's.
template <class Io, class Out>
struct Epilogue {
  Share share;
  int start, end;
  Out out = {};
  int row, slot, column;
  bool is_live;

  LG_FN Epilogue(u32 block, int& tiles)
      : share(block, Io::BLOCKS, Out::COLUMNS, Out::SHIFT), start(tiles), end(tiles += (share.count + TILE_N - 1) / TILE_N) {}

  // How many rows of weights the tile lacks, if it is this output's last.
  LG_FN int missing(int tile) const { return tile == end - 1 ? -share.count & TILE_N - 1 : 0; }

  // For the batch of tiles from `base` on. Each output starts at another warp, so that they do not take turns.
  LG_FN void begin(const Io& io, int base) {
    const int item = (threadIdx.x + THREADS - 64 * Out::NUMBER % THREADS) % THREADS, tile = max(base, start) + item / (TILE_N * Io::M);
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
  constexpr int M = Io::M, QUADS = (M + 3) / 4, CHUNK_K = Io::CHUNK_K, STEPS = (CHUNK_K - 1) / (32 * WARPS) + 1, STRIDE = 4 * WARPS, HELD = Io::HELD;
  constexpr int CHUNKS = (Io::VECS * 8 + CHUNK_K - 1) / CHUNK_K, HELD_TILES = (HELD + CHUNKS - 1) / CHUNKS;
  constexpr bool KEEPS_X = CHUNKS * STEPS * QUADS <= 16;
  static_assert(WARPS == 8 && HELD_TILES <= Io::BATCH && Io::BATCH * M * TILE_N * WARPS * sizeof(f32) <= Io::SCRATCH_BYTES);
  const int line = threadIdx.x % 32 / 4, in_line = threadIdx.x % 4, warp = threadIdx.x / 32;
  f32* const parts = (f32*)smem;

  const auto rows_of = [&](int tile) { return TILE_N - (epilogues.missing(tile) + ...); };
  uint4 held[HELD][STEPS] = {};
  (epilogues.begin(io, 0), ...);
#pragma unroll
  for (int n = 0; n < HELD; ++n)
    if (n < tiles * CHUNKS) ring.template take<CHUNK_K>(held[n], rows_of(n / CHUNKS));
  const gemv::Rows<Io> rows(io, smem);
  if (tiles == 0) return;
  (epilogues.fetch(io), ...);
  rows.prepare();

  // Beyond K the ring has whatever was there before.
  const auto is_inside = [&](int step) { return (step + 1) * STRIDE <= Io::VECS || step * STRIDE + 4 * warp + in_line < Io::VECS; };
  const auto load_x = [&](int step, int quad) {
    const auto vec = rows.load(M == 1 ? 0 : 4 * quad + line / 2, step * STRIDE + 4 * warp + in_line);
    uint4 x;
    memcpy(&x, &vec, sizeof x);
    return !is_inside(step) ? uint2{} : line % 2 ? uint2{x.z, x.w} : uint2{x.x, x.y};
  };
  uint2 kept[KEEPS_X ? CHUNKS * STEPS : 1][QUADS] = {};
  if constexpr (KEEPS_X)
#pragma unroll
    for (int n = 0; n < CHUNKS * STEPS * QUADS; ++n)
      if (n / QUADS * STRIDE < Io::VECS) kept[n / QUADS][n % QUADS] = load_x(n / QUADS, n % QUADS);

  // `first` is the number of its first chunk, if that may be held.
  const auto multiply_tile = [&](int tile, int slot, int first) {
    f32 acc[2][QUADS][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      uint4 taken[STEPS];
      if (first + chunk >= HELD) ring.template take<CHUNK_K>(taken, rows_of(tile));
#pragma unroll
      for (int n = 0; n < STEPS; ++n) {
        const int step = chunk * STEPS + n;
        if (step * STRIDE >= Io::VECS) break;
        const uint4 w = !is_inside(step) ? uint4{} : first + chunk < HELD ? held[min(first + chunk, HELD - 1)][n] : taken[n];
        const u32 a[4] = {w.x, w.z, w.y, w.w};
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
      if (4 * quad + in_line < M) parts[((slot * M + 4 * quad + in_line) * TILE_N + row_of_tile(threadIdx.x % 32)) * WARPS + warp] = sum;
    }
  };

  // Tiles that are held whole need no branch between them.
#pragma unroll
  for (int tile = 0; tile < HELD_TILES; ++tile)
    if ((tile + 1) * CHUNKS <= HELD || tile < tiles) multiply_tile(tile, tile, tile * CHUNKS);
  for (int base = 0, tile = HELD_TILES;;) {
    if constexpr (Io::MOST_TILES > HELD_TILES)
#pragma unroll 1
      for (; tile < min(tiles, base + Io::BATCH); ++tile) multiply_tile(tile, tile - base, HELD);
    lg_sync_block();
    (epilogues.store(io, parts), ...);
    if (Io::MOST_TILES <= Io::BATCH || (base += Io::BATCH) >= tiles) return;
    (epilogues.begin(io, base), ...);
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
