// Flash-Decoding by FMA: split-KV attention for a few queries over many keys. split_kv.cuh says what a block takes.
//
// LANES neighbouring threads take one key, WIDTH of its channels each. Such a group keeps an online softmax for each
// row over its part of the keys, AHEAD of them at a time. Only live keys are used, and sums are in float32.
//
// Requires: LANES is a power of two up to 32, and LANES * WIDTH is at least both head sizes.
#pragma once
#include "attention/split_kv.cuh"

namespace lg::decode_attention {

using namespace attention;

template <class Io>
LG_FN void run_fma(const Io& io, u32 tile, char* smem) {
  typedef typename Io::Dtype Dtype;
  constexpr int LANES = Io::LANES, WIDTH = Io::WIDTH, AHEAD = Io::AHEAD, ROWS = Io::ROWS;
  constexpr int PADDED = LANES * WIDTH, GROUPS = Io::THREADS / LANES;
  const SplitKv<Io> block(io, tile, smem);
  const int channel = threadIdx.x % LANES * WIDTH, group = threadIdx.x / LANES;

  Pack<typename Dtype::Element, WIDTH> k[AHEAD] = {}, v[AHEAD] = {};
  const auto key_at = [&](idx start, int a) { return start + (a * block.splits() + block.split) * GROUPS + group; };
  const auto fetch = [&](idx start, idx end) {
#pragma unroll
    for (int a = 0; a < AHEAD; ++a) {
      const Row row = block.key_row(key_at(start, a), end);
      k[a] = load_channels<K, WIDTH, PADDED>(io, row, channel);
      v[a] = load_channels<V, WIDTH, PADDED>(io, row, channel);
    }
  };
  // The first keys are fetched before it is known whether they are live. A checked page table has no bad page.
  constexpr bool EAGER = Io::EAGER;
  if (!Io::INVARIANT) io.wait();
  if (EAGER && io.keys() > 0) fetch(0, io.keys());
  if (Io::INVARIANT) io.wait();

  f32 q[ROWS][WIDTH], row_max[ROWS], row_sum[ROWS] = {}, out[ROWS][WIDTH] = {};
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    const Query query = block.query(row);
    const auto given = load_channels<Q, WIDTH, PADDED>(io, Row{block.batch, query.head, query.token}, channel);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) q[row][i] = Dtype::widen(given.at[i]);
    row_max[row] = -LG_INFINITY;
  }

  const AttentionMask<Io> attn_mask(io, block.batch);
  const idx first = attn_mask.first_key(block.query(0).token), end = attn_mask.end_key(block.query(ROWS - 1).token);
  for (idx start = first; start < end; start += AHEAD * block.splits() * GROUPS) {
    if (!EAGER || start > 0) fetch(start, end);
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const Query query = block.query(row);
      f32 scores[AHEAD], next_max = row_max[row];
#pragma unroll
      for (int a = 0; a < AHEAD; ++a) {
        const idx key = key_at(start, a);
        f32 product = 0;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) product = fmaf(q[row][i], Dtype::widen(k[a].at[i]), product);
        product = lg_reduce_warp<LANES>(product, [](f32 x, f32 y) { return x + y; });
        const f32 score = attn_mask.score(product, attn_mask.user_mask(query, key));
        const bool is_met = (!Io::WINDOW || key >= attn_mask.first_key(query.token)) && key < attn_mask.end_key(query.token);
        scores[a] = is_met ? score : -LG_INFINITY;
        next_max = max_or_nan(next_max, scores[a]);
      }
      const f32 decay = exp_below(row_max[row], next_max);
      row_max[row] = next_max;
      row_sum[row] *= decay;
#pragma unroll
      for (f32& sum : out[row]) sum *= decay;
#pragma unroll
      for (int a = 0; a < AHEAD; ++a) {
        const f32 p = exp_below(scores[a], next_max);
        row_sum[row] += p;
        if (scores[a] != -LG_INFINITY) {  // A P of 0 would not stop a NaN.
#pragma unroll
          for (int i = 0; i < WIDTH; ++i) out[row][i] = fmaf(p, Dtype::widen(v[a].at[i]), out[row][i]);
        }
      }
    }
  }

  // Merge the groups of a warp.
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    f32 warp_max = row_max[row];
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2) warp_max = max_or_nan(warp_max, lg_shuffle(warp_max, distance));
    const auto across_warp = [p = exp_below(row_max[row], warp_max)](f32 x) {
      x *= p;
#pragma unroll
      for (int distance = LANES; distance < 32; distance *= 2) x += lg_shuffle(x, distance);
      return x;
    };
    auto& mine = block.of_warp(row);
    const f32 warp_sum = across_warp(row_sum[row]);
    if (threadIdx.x % 32 == 0) mine.row_max = warp_max, mine.row_sum = warp_sum;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const f32 sum = across_warp(out[row][i]);
      if (threadIdx.x % 32 < LANES && channel + i < Io::VALUE_DIM) mine.out[channel + i] = sum;
    }
  }
  block.merge_and_store();
}

}  // namespace lg::decode_attention
