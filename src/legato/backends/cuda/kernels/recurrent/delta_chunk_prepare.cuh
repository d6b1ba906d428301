// The chunked gated delta rule's WY representation: a chunk's triangular inverse, and its scores.
//
// A block takes one chunk of one value head. The inverse is in float32. Its two quarters on the diagonal
// come by substitution, with a thread for each column, and the one below by two matmuls.
#pragma once
#include "recurrent/delta_chunk.cuh"

namespace lg::delta_prepare {
using namespace delta;

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int PITCH = CHUNK + 8, HALF = CHUNK / 2;
  const uidx item = tile / Io::VALUE_HEADS;
  const Chunk at{(idx)(item / io.chunks()), (idx)(tile % Io::VALUE_HEADS), (idx)(item % io.chunks())};
  const Factors factors{smem, 0};
  const Tile<Mma, CHUNK> queries{smem, 2048}, keys = queries.from_column(Io::WIDE);
  lg_grid_dep_wait();
  lg_fetch_queries_and_keys(io, queries, at);
  factors.fetch(io, at);
  lg_cp_async_commit();
  lg_cp_async_wait<Mma, 0>();

  f32 overlaps[CHUNK / 2] = {}, scores[CHUNK / 2] = {};
  lg_multiply<Mma>([&] {
    lg_mma_ABt<Io::KEY_DIM>(overlaps, keys, keys, true);
    lg_mma_ABt<Io::KEY_DIM>(scores, queries, keys, true);
  }, overlaps, scores);
  __syncthreads();

  // The system, negated, takes the place of the tiles.
  f32* const system = (f32*)(smem + queries.start);
#pragma unroll
  for (int i = 0; i < CHUNK / 2; i += 2) {
    f32 score[2], entry[2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      score[e] = factors.decayed(scores[i + e] * io.scale(), i + e, 0);
      entry[e] = factors.decayed(-overlaps[i + e] * factors.of_row(BETA, i), i + e, 1);
    }
    *(float2*)(system + lg_row_of(i) * PITCH + lg_column_of(i)) = make_float2(entry[0], entry[1]);
    lg_put<typename Io::Out1>(io, score, at.batch, at.head, at.number, lg_row_of(i), lg_column_of(i) / 2);
  }
  __syncthreads();

  f32* const inverse = system + CHUNK * PITCH;
  const int warp = threadIdx.x / 32, column = threadIdx.x % 32;
  if (warp < 2) {
    const int corner = warp * (HALF * PITCH + HALF);
    f32 x[HALF] = {};
#pragma unroll
    for (int row = 0; row < HALF; ++row) {
      f32 parts[4] = {row == column ? 1.0f : 0.0f};
#pragma unroll
      for (int j = 0; j < row; j += 4) {
        const auto entries = lg_load<f32, 4>(system + corner + row * PITCH + j);
#pragma unroll
        for (int e = 0; e < 4 && j + e < row; ++e) parts[e] = fmaf(entries.at[e], x[j + e], parts[e]);
      }
      inverse[corner + row * PITCH + column] = x[row] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    }
  }
  // A matmul of two quarters, of which each warp takes eight rows. If `a` is a lower triangle, its
  // zeros are skipped, or they would carry a NaN in `b` to earlier tokens.
  const auto times = [&](f32* to, const f32* a, const f32* b, bool lower) {
    f32 acc[8] = {};
    __syncthreads();
    const auto add = [&](int first, bool on_diagonal) {
#pragma unroll
      for (int j = 0; j < 8; j += 4)
#pragma unroll
        for (int r = 0; r < 8; ++r) {
          const auto entries = lg_load<f32, 4>(a + (8 * warp + r) * PITCH + first + j);
#pragma unroll
          for (int e = 0; e < 4; ++e)
            if (!on_diagonal || j + e <= r) acc[r] = fmaf(entries.at[e], b[(first + j + e) * PITCH + column], acc[r]);
        }
    };
#pragma unroll 1
    for (int first = 0; first < (lower ? 8 * warp : HALF); first += 8) add(first, false);
    if (lower) add(8 * warp, true);
#pragma unroll
    for (int r = 0; r < 8; ++r) to[(8 * warp + r) * PITCH + column] = acc[r];
  };
  times(system + HALF, system + HALF * PITCH, inverse, false);
  times(inverse + HALF * PITCH, inverse + HALF * PITCH + HALF, system + HALF, true);
  __syncthreads();
#pragma unroll
  for (int row = threadIdx.x / 8; row < CHUNK; row += THREADS / 8) {
    const int vec = threadIdx.x % 8;
    const auto found = lg_load<f32, 8>(inverse + row * PITCH + 8 * vec, row >= HALF || 8 * vec < HALF);
    lg_put<typename Io::Out0>(io, found.at, at.batch, at.head, at.number, row, vec);
  }
}

}  // namespace lg::delta_prepare
