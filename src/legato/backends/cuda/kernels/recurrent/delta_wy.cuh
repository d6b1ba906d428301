// The gated delta rule's WY representation on Hopper: a chunk's triangular inverse and its scores, by a warpgroup.
//
// As a kernel, a block takes one chunk of one value head, and stores both tiles as shared memory has them,
// with the factors that a sweep needs. With L2NORM it also stores the unit queries and keys.
//
// Requires: sm_90.
#pragma once
#include "recurrent/delta_factors.cuh"

namespace lg::delta {

// A sweep reads the factors up to BETA.
constexpr int SWEEP_FACTORS = BETA + 1;

// Where a packed sequence's chunks start among those that are stored. Any of them may end with part of one.
LG_FN idx lg_first_slot(idx sequence, idx start) { return start / CHUNK + sequence; }

// Scales each query and key to length 1, in place. A thread has one.
template <class Io, class Mma>
LG_FN void lg_normalize(const Io& io, Tile<Mma, CHUNK> queries) {
  const Tile<Mma, CHUNK> tile = queries.from_column(threadIdx.x / CHUNK % 2 * Io::WIDE);
  const auto place = [&](int vec) { return tile.smem + tile.vec(threadIdx.x % CHUNK, vec); };
  f32 values[8], sums[4] = {};
#pragma unroll
  for (int vec = 0; vec < Io::KEY_DIM / 8; ++vec) {
    lg_read_vector<Mma>(values, place(vec));
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[e % 4] = fmaf(values[e], values[e], sums[e % 4]);
  }
  const f32 factor = rsqrtf((sums[0] + sums[1]) + (sums[2] + sums[3]) + io.eps());
  // Kept from the first pass, the row would not fit the registers.
  asm volatile("" ::: "memory");
#pragma unroll
  for (int vec = 0; vec < Io::KEY_DIM / 8; ++vec) {
    Pack<u32, 4> pairs;
    lg_read_vector<Mma>(values, place(vec));
#pragma unroll
    for (f32& x : values) x *= factor;
    lg_narrow<Mma>(values, pairs.at);
    lg_store((u32*)place(vec), pairs);
  }
}

// Fills two tiles from `results` on. The keys follow the `queries`, and `diagonals` is DIAGONAL_BYTES of shared
// memory. The first warp has nothing to do during `meanwhile`.
template <class Io, class Mma, class Meanwhile>
LG_FN void lg_inverse_and_scores(const Io& io, Tile<Mma, CHUNK> results, Tile<Mma, CHUNK> queries, Factors factors, f32* diagonals, int warp, Meanwhile meanwhile) {
  const Tile<Mma, CHUNK> keys = queries.from_column(Io::WIDE);
  f32 overlaps[CHUNK / 2] = {}, scores[CHUNK / 2] = {};
  lg_start_mmas<Mma>([&] {
    lg_mma_ABt<Io::KEY_DIM>(overlaps, keys, keys, false);
    lg_mma_ABt<Io::KEY_DIM>(scores, queries, keys, false);
  }, overlaps, scores);
  const f32 beta[2] = {factors.of_row(BETA, 0), factors.of_row(BETA, 2)};
  const Factors own_block{factors.smem, factors.start + warp * BLOCK * 4};
  f32 diagonal_decays[8];
#pragma unroll
  for (int e = 0; e < 8; ++e)
    diagonal_decays[e] = lg_approx_exp_f32((factors.of_row(HIGH, e) - own_block.of_column(HIGH, e)) + (factors.of_row(LOW, e) - own_block.of_column(LOW, e)));
  lg_finish_mmas<Mma>(overlaps, scores, diagonal_decays);

  // It works in the tiles that then get the results.
  const BlockInverse<Mma> inverse{results, results.from_column(CHUNK), diagonals + warp * BLOCK * BLOCK, warp};
  u32 score_pairs[CHUNK / 4] = {}, inverse_pairs[CHUNK / 4];
#pragma unroll
  for (int block = 0; block < BLOCKS; ++block) {
    f32 score[8], entry[8];
    if (block == warp) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        score[e] = lg_row_of(e) % BLOCK < lg_column_of(e) ? 0 : scores[8 * block + e] * io.scale() * diagonal_decays[e];
        entry[e] = overlaps[8 * block + e] * -beta[e / 2 % 2] * diagonal_decays[e];
      }
      lg_narrow<Mma>(score, *(u32(*)[4])&score_pairs[4 * block]);
      inverse.put_diagonal(entry);
    } else if (block < lg_min(warp, BLOCKS - 1)) {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int i = 8 * block + e;
        const f32 of_row = factors.of_row(lg_across(block), i), of_column = factors.of_column(lg_across(block), i);
        score[e] = scores[i] * (io.scale() * of_row) * of_column;
        entry[e] = overlaps[i] * (-beta[e / 2 % 2] * of_row) * of_column;
      }
      lg_narrow<Mma>(score, *(u32(*)[4])&score_pairs[4 * block]);
      inverse.put(block, entry);
    }
  }
  inverse.invert_diagonal();
  lg_sync_warpgroup();
  inverse.solve(inverse_pairs);
  meanwhile();
  lg_sync_warpgroup();
  lg_give<false>(results, inverse_pairs);
  lg_give<false>(results.from_column(CHUNK), score_pairs);
}

}  // namespace lg::delta

namespace lg::delta_wy {
using namespace delta;

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  const RowVectors<128> my{threadIdx.x};
  const Tile<Mma, CHUNK> queries{smem, 0}, keys = queries.from_column(Io::WIDE), results = keys.from_column(Io::WIDE);
  const Factors factors{smem, results.from_column(2 * CHUNK).start + DIAGONAL_BYTES};
  static_assert((2 * Io::WIDE / CHUNK + 2) * TILE_BYTES + DIAGONAL_BYTES + ALL_FACTORS * CHUNK * 4 == Io::SHARED_BYTES);
  const uidx item = tile / Io::VALUE_HEADS;
  const idx batch = item / io.slots(), slot = item % io.slots(), head = tile % Io::VALUE_HEADS, key_head = head / Io::HEADS_PER_KEY;
  const int warp = lg_my_warp();

  lg_grid_dep_wait();
  idx first = slot * CHUNK, end = io.tokens();
  if constexpr (Io::PACKED) {
    const auto bound = [&](idx sequence) {
      i64 found[1];
      io.load_bounds(sequence, found);
      return (idx)found[0];
    };
    if (io.sequences() == 0) return;
    idx sequence = 0;
    for (idx beyond = io.sequences(); beyond - sequence > 1;) {
      const idx middle = (sequence + beyond) / 2;
      if (lg_first_slot(middle, bound(middle)) <= slot) sequence = middle;
      else beyond = middle;
    }
    first = bound(sequence) + (slot - lg_first_slot(sequence, bound(sequence))) * CHUNK, end = bound(sequence + 1);
    if (first >= end) return;
  }
  lg_cp_async_tile<Io::KEY_DIM, Io::WIDE, THREADS>(queries, io.q() + io.q(batch, first, key_head, 0), io.q_pitch(), end - first);
  lg_cp_async_tile<Io::KEY_DIM, Io::WIDE, THREADS>(keys, io.k() + io.k(batch, first, key_head, 0), io.k_pitch(), end - first);
  lg_cp_async_commit();
  if (warp == 0) {
    f32 g[2][1], beta[2][1], found[ALL_FACTORS][2];
    const idx token = first + 2 * threadIdx.x;
#pragma unroll
    for (int e = 0; e < 2; ++e) io.load_g(batch, lg_min(token + e, end - 1), head, g[e]), io.load_beta(batch, lg_min(token + e, end - 1), head, beta[e]);
    const auto live = [&](const f32(&x)[2][1], int e) { return token + e < end ? x[e][0] : 0; };
    lg_factors({live(g, 0), live(g, 1)}, {live(beta, 0), live(beta, 1)}, found, factors);
#pragma unroll
    for (int which = 0; which < SWEEP_FACTORS; ++which) lg_put<typename Io::Out1>(io, found[which], batch, head, slot, which * CHUNK / 2 + threadIdx.x);
  }
  lg_cp_async_wait<Mma, 0>();

  f32 found[8];
  if constexpr (Io::L2NORM) {
    lg_normalize(io, queries);
    lg_cp_async_wait<Mma, 0>();
#pragma unroll
    for (int i = 0; i < my.COUNT; ++i)
#pragma unroll
      for (int column = 0; column < Io::WIDE; column += CHUNK) {
        const idx token = first + my.row(i), vec = column / 8 + my.vec();
        if (head % Io::HEADS_PER_KEY || token >= end || 8 * vec >= Io::KEY_DIM) continue;
        lg_read_vector<Mma>(found, smem + my.place(queries.from_column(column), i));
        lg_put<typename Io::Out2>(io, found, batch, token, key_head, vec);
        lg_read_vector<Mma>(found, smem + my.place(keys.from_column(column), i));
        lg_put<typename Io::Out3>(io, found, batch, token, key_head, vec);
      }
  }
  lg_inverse_and_scores(io, results, queries, factors, (f32*)(smem + factors.start - DIAGONAL_BYTES), warp, [] {});
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2 * TILE_BYTES / 16 / THREADS; ++i) {
    lg_read_vector<Mma>(found, smem + results.start + 16 * (i * THREADS + threadIdx.x));
    lg_put<typename Io::Out0>(io, found, batch, head, slot, i * THREADS + threadIdx.x);
  }
}

}  // namespace lg::delta_wy
