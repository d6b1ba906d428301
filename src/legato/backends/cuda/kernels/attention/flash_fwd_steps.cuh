// The steps of FlashAttention's forward, whichever way its tiles reach shared memory.
//
// A block takes 64 rows for each of its WARPGROUPS, and meets their keys TILE at a time, with an online softmax. The
// rows are queries, each in the PACK heads that share a key head. Tiles that are masked for all the block's queries are
// skipped.
#pragma once
#include "attention/dropout.cuh"
#include "attention/mask_tile.cuh"
#include "attention/recompute.cuh"
#include "attention/softmax.cuh"

namespace lg::attention {

// Of a row's scores: their max, and the sum of their exponentials relative to that.
struct Softmax {
  f32 max, sum;
};

// Replaces what is not finite in a query's `result` over the keys from `first` up to `end`, by its unmasked ones alone.
template <int COLUMNS, class Io>
LG_FN Softmax recompute_query(const AttentionMask<Io>& attn_mask, const Dropout<Io>& dropout, Query query, idx key_head,
                              idx first, idx end, f32* result) {
  const Io& io = attn_mask.io;
  Softmax found{-LG_INFINITY, 0};
  RowSum<V, Io> values{0};
  end = lg_min(end, attn_mask.end_key(query.token));
#pragma unroll 1
  for (idx start = lg_max(first, attn_mask.first_key(query.token)); start < end; start += 32) {
    const idx mine = start + threadIdx.x % 32, key = lg_min(mine, end - 1);
    const Row row = attn_mask.key_row(key_head, key);
    const f32 product = dot<Q, K>(io, attn_mask.query_row(query), row);
    const f32 score = mine < end ? attn_mask.score(product, attn_mask.user_mask(query, key)) : -LG_INFINITY;
    const f32 new_max = lg_reduce_warp<32>(max_or_nan(score, found.max), [](f32 a, f32 b) { return max_or_nan(a, b); });
    const f32 p = exp_below(score, new_max), decay = exp_below(found.max, new_max);
    found = {new_max, fmaf(found.sum, decay, lg_reduce_warp<32>(p, [](f32 a, f32 b) { return a + b; }))};
    values.scale(decay);
    values.add(io, score != -LG_INFINITY, row, dropout.apply(query, key, p));
  }
  values.scale(found.sum == 0 ? 0 : io.dropout_gain() / found.sum);
  values.template replace_non_finite<COLUMNS>(result);
  return found;
}

// A block's rows, from `top` to `bottom`, and the `count` tiles of keys that they meet from `first` on.
template <class Io>
struct QueryBlock {
  static constexpr int ROWS = 64 * Io::WARPGROUPS, TILE = Io::TILE, PACK = Io::PACK, SPLITS = Io::KV_SPLITS * Io::PARTS;
  const AttentionMask<Io> attn_mask;
  idx first_head, key_head, rows, top, bottom, first, count;

  LG_FN QueryBlock(const Io& io, idx sequence, idx first_head, idx number, idx split = 0)
      : attn_mask(io, sequence), first_head(first_head), key_head(first_head / (io.heads() / io.key_heads())) {
    rows = attn_mask.queries * PACK, top = number * ROWS, bottom = lg_min(top + ROWS, rows) - 1;
    // Dropout's bits and the mask's vectors need tiles to start at a multiple of 16.
    const idx lowest = attn_mask.first_key(token(top)) / 16 * 16;
    const idx all = tiles(lowest, bottom), skipped = (i64)all * split / SPLITS;
    first = lowest + skipped * TILE, count = (i64)all * (split + 1) / SPLITS - skipped;
  }

  static LG_FN idx token(uidx row) { return row / PACK; }
  LG_FN Query query_at(uidx row) const { return {first_head + (idx)(row % PACK), token(row)}; }
  // Those from the key `from` on that `row` meets.
  LG_FN idx tiles(idx from, idx row) const { return lg_max(attn_mask.end_key(token(row)) - from + TILE - 1, 0) / TILE; }
  LG_FN idx warp_top() const { return top + threadIdx.x / 32 * 16; }
  // Gives row n of this warp, or else the block's last.
  LG_FN auto queries_of_warp() const {
    return [this](idx n) { return query_at(lg_min(warp_top() + n, bottom)); };
  }
};

// A warpgroup's registers, and what it does with them.
template <class Io>
struct Forward {
  typedef typename Io::Mma Mma;
  static constexpr int TILE = Io::TILE, PLANES = Io::PLANES, N = Io::RESULT_COLUMNS;
  static constexpr int WIDE_K = (Io::HEAD_DIM + 63) / 64 * 64, WIDE_V = (Io::VALUE_DIM + 63) / 64 * 64;
  typedef MaskTile<Io, 16, TILE> UserMask;

  const QueryBlock<Io>& block;
  const int warpgroup;
  const UserMask user_mask;
  const Dropout<Io> dropout;
  const f32 unit;
  OnlineSoftmax<Io> online;
  f32 scores[TILE / 2];
  Accumulator<Io, N / 2> out;
  Fragments<Io, TILE / 2> p;
  u32 dropout_bits[TILE / 8];
  // After `finish`, thread n of a warp has that of its row n % 16.
  Softmax found;

  LG_FN Forward(const QueryBlock<Io>& block, int warpgroup, char* mask_smem)
      : block(block), warpgroup(warpgroup), user_mask(block.attn_mask, mask_smem), dropout(block.attn_mask.io, block.attn_mask.sequence),
        unit(UNSCALED<Io> ? block.attn_mask.io.scale() : 1), online{unit * LOG2_E} {}

  template <class Queries>
  LG_FN void start_scores(Queries queries, Tile<Mma, TILE> keys) {
    lg_wgmma_fence<Mma>();
    gemm_ABt<Io, Io::HEAD_DIM, WIDE_K>(scores, queries, keys);
    lg_wgmma_commit<Mma>();
  }
  // `before_pv` and `after_pv` go around this and the wait for it.
  LG_FN void start_pv(Tile<Mma, TILE> values) {
    lg_wgmma_fence<Mma>();
    out.template add<WIDE_V>(p, values);
    lg_wgmma_commit<Mma>();
  }
  LG_FN void before_pv() { out.prepare(), p.fence(); }
  LG_FN void after_pv() { out.finish(), p.fence(); }

  LG_FN void draw(idx step) { dropout.template draw<false>(dropout_bits, block.query_at(block.warp_top()), block.first + step * TILE); }

  // Turns the scores of one of `steps` tiles into P.
  LG_FN void weigh(idx step, idx steps) {
    const AttentionMask<Io>& attn_mask = block.attn_mask;
    const idx start = block.first + step * TILE, key = start + lg_my_column(), row = block.warp_top() + threadIdx.x % 32 / 4;
    lg_fence_regs(scores);
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) scores[i] *= PRODUCT_SCALE<Io>;
    user_mask.template apply<false>(scores, UNSCALED<Io> ? 1 : attn_mask.io.scale(), block.queries_of_warp(), start);
    user_mask.fetch(block.queries_of_warp(), start + TILE, step + 1 < steps);
    if (start < attn_mask.first_key(block.token(block.bottom)) || start + TILE > attn_mask.end_key(block.token(block.top + 64 * warpgroup))) {
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i) {
        const idx query = block.token(row + i / 2 % 2 * 8), column = i / 4 * 8 + i % 2;
        if ((Io::WINDOW && column < attn_mask.first_key(query) - key) || column >= attn_mask.end_key(query) - key) scores[i] = -LG_INFINITY;
      }
    }
    online.step(scores, out.sum);
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) scores[i] = dropout.template apply<false>(dropout_bits, i, scores[i]);
    p.assign(scores);
  }

  // Makes `out.sum` the result.
  LG_FN void finish() {
    online.finish();
    const auto inverse = [&](int half) { return block.attn_mask.io.dropout_gain() / (online.row_sum[half] == 0 ? 1 : online.row_sum[half]); };
    const f32 factors[2] = {inverse(0), inverse(1)};
#pragma unroll
    for (int i = 0; i < N / 2; ++i) out.sum[i] = out.sum[i] * factors[i / 2 % 2] * PRODUCT_SCALE<Io>;
    const auto of_my_row = [](const f32 (&x)[2]) {
      const f32 upper = __shfl_sync(WARP, x[0], threadIdx.x % 8 * 4), lower = __shfl_sync(WARP, x[1], threadIdx.x % 8 * 4);
      return threadIdx.x % 16 < 8 ? upper : lower;
    };
    found = {of_my_row(online.row_max) * unit, of_my_row({online.exact_sum(0), online.exact_sum(1)})};
  }

  // Whether a masked value, or a float32 too large for planes, may have spoiled the warp's result.
  LG_FN bool is_spoiled() const {
    return (PLANES > 1 || Io::HAS_MASK || Io::CAUSAL || Io::WINDOW) && !all_finite<(PLANES > 1)>(out.sum);
  }
  // Mends the warp's row n, which is in shared memory.
  LG_FN void repair(int n, f32* result) {
    // A NaN among its own scores is right, unless planes made it.
    const bool has_nan = isnan(__shfl_sync(WARP, found.sum, n));
    if (PLANES > 1 ? is_finite_row<N>(result) : has_nan) return;
    const Softmax again = recompute_query<N>(block.attn_mask, dropout, block.query_at(block.warp_top() + n), block.key_head, block.first,
                                             block.first + block.count * TILE, result);
    if (has_nan && n == threadIdx.x % 16) found = again;
  }

  // `outer` is the outputs' index of the block's first head.
  LG_FN void store_statistics(idx outer) const {
    if constexpr (Io::STORES_LSE)
      if (const idx row = block.warp_top() + threadIdx.x % 32; threadIdx.x % 32 < 16 && row <= block.bottom) {
        const Io& io = block.attn_mask.io;
        const Row at = block.attn_mask.query_row(block.query_at(row));
        const idx head = outer + at.head - block.first_head;
        lg_put<typename Io::Out1>(io, {found.max == -LG_INFINITY && Io::PARTS == 1 ? 0 : found.max}, head, at.row);
        lg_put<typename Io::Out2>(io, {found.sum == 0 ? 0 : logf(found.sum)}, head, at.row);
      }
  }
};

}  // namespace lg::attention
