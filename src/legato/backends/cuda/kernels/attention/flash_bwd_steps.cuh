// The steps of FlashAttention's backward, whichever way its tiles reach shared memory: for the gradient of the queries,
// of the keys and values (OF_KEYS), or of the scores (OF_SCORES).
//
// Each of a block's WARPGROUPS owns 64 queries, or keys. It meets those of the other side TILE at a time and computes
// their P again, so no two add to one result. Keys meet the queries of every head that shares them. A warpgroup has
// registers for PART channels of the result.
//
// Each side has two arrays. The GEMM of the first ones (q, k) gives the scores, and that of the
// second (the cotangent, v) dP. With FINDS_MEAN, the queries' kernel also gives the mean of dP, for the others.
#pragma once
#include "attention/dropout.cuh"
#include "attention/mask_tile.cuh"
#include "attention/recompute.cuh"
#include "attention/softmax.cuh"

namespace lg::attention {

// What the softmax found for a query, and the mean of its dP.
struct Summary {
  f32 row_max, log_sum, mean;
};

// A query's summary as a step uses it. P's exponent is one multiply-add less `offset`, after `huge_max` is subtracted.
struct Terms {
  f32 huge_max, offset, mean;
};

template <class Io>
LG_FN Terms terms_of(Summary found) {
  const bool is_small = fabsf(found.row_max) * LOG2_E < HUGE_EXPONENT<Io>;
  return {is_small ? 0 : found.row_max, (is_small ? found.row_max + found.log_sum : found.log_sum) * LOG2_E, found.mean};
}

// With FINDS_MEAN, SHARERS neighbouring threads ask for the same query, and each multiplies some of its channels.
template <int SHARERS, class Io>
LG_FN Summary summary_of(const AttentionMask<Io>& attn_mask, idx head, idx query) {
  typedef typename Io::Dtype Dtype;
  const Io& io = attn_mask.io;
  const Row at = attn_mask.query_row({head, lg_min(query, attn_mask.queries - 1)});
  f32 row_max[1], log_sum[1], mean[1] = {};
  io.load_row_max(at.batch, at.head, at.row, row_max);
  io.load_log_sum(at.batch, at.head, at.row, log_sum);
  if constexpr (!Io::FINDS_MEAN) {
    io.load_mean(at.batch, at.head, at.row, mean);
  } else if constexpr (SHARERS == 1) {
    mean[0] = dot<COTANGENT, RESULT>(io, at, at);
  } else {
    constexpr int VEC = Dtype::VEC, APART = SHARERS * VEC, PADDED = (Io::VALUE_DIM + APART - 1) / APART * APART;
#pragma unroll
    for (int first = 0; first < PADDED; first += APART) {
      const int channel = first + threadIdx.x % SHARERS * VEC;
      const auto x = load_channels<COTANGENT, VEC, PADDED>(io, at, channel), y = load_channels<RESULT, VEC, PADDED>(io, at, channel);
#pragma unroll
      for (int i = 0; i < VEC; ++i) mean[0] = fmaf(Dtype::widen(x.at[i]), Dtype::widen(y.at[i]), mean[0]);
    }
    mean[0] = lg_reduce_warp<SHARERS>(mean[0], [](f32 a, f32 b) { return a + b; });
  }
  return {row_max[0], log_sum[0], mean[0]};
}

// The terms of a tile's queries, and for each 32 whether any has a huge max.
template <class Io>
struct alignas(16) Summaries {
  f32 terms[3][Io::TILE];
  u32 any_huge[2];

  // For whole warps, with a query for each thread.
  LG_FN void put(int query, Summary summary) {
    const Terms found = terms_of<Io>(summary);
    terms[0][query] = found.huge_max, terms[1][query] = found.offset, terms[2][query] = found.mean;
    const u32 any = __ballot_sync(WARP, found.huge_max != 0);
    if (query % 32 == 0) any_huge[query / 32] = any;
  }
};

// The head and the first row of a step's tile.
struct Place {
  idx head, start;
};

// What a block does. It owns the rows from `top` of a head, and meets `steps` tiles of the other side from `origin` on.
// In each head those start at `first`.
template <class Io>
struct Work {
  static constexpr bool OF_KEYS = Io::OF_KEYS;
  static constexpr int ROWS = 64 * Io::WARPGROUPS, TILE = Io::TILE;
  const AttentionMask<Io> attn_mask;
  const Dropout<Io> dropout;
  // `item` counts heads through the batch.
  idx item, head, top, rows, own_end;
  int channel;
  Place origin;
  idx steps, first, end;

  static LG_FN idx heads(const Io& io) { return OF_KEYS ? io.key_heads() : io.heads(); }
  static LG_FN idx tiles(const Io& io) {
    const idx tokens = OF_KEYS ? io.keys() : io.queries();
    return Io::PACKED ? tokens / ROWS + io.sequences() : (tokens + ROWS - 1) / ROWS;
  }

  LG_FN Work(const Io& io, idx sequence, idx item, idx number, int channel = 0, idx split = 0)
      : attn_mask(io, sequence), dropout(io, sequence), item(item), head(item % heads(io)), top(number * ROWS), channel(channel) {
    rows = OF_KEYS ? attn_mask.keys : attn_mask.queries, own_end = OF_KEYS ? attn_mask.live : rows;
    const idx heads_per_key = io.heads() / io.key_heads(), bottom = lg_min(top + ROWS, own_end) - 1;
    // Dropout's bits and the mask's vectors need tiles to start at a multiple of 16. Masked scores have gradients too.
    first = Io::OF_SCORES ? 0 : first_unmasked(top) / 16 * 16, end = bottom < top ? first : end_unmasked(bottom);
    const idx per_head = lg_max((Io::OF_SCORES ? io.keys() : end) - first + TILE - 1, 0) / TILE, all = per_head * (OF_KEYS ? heads_per_key : 1);
    const idx skipped = (i64)all * split / Io::SPLITS, heads_skipped = OF_KEYS && skipped ? skipped / per_head : 0;
    steps = (i64)all * (split + 1) / Io::SPLITS - skipped;
    origin = {OF_KEYS ? head * heads_per_key + heads_skipped : head / heads_per_key, first + (skipped - heads_skipped * per_head) * TILE};
  }

  LG_FN idx first_unmasked(idx row) const { return OF_KEYS ? attn_mask.first_query(row) : attn_mask.first_key(row); }
  LG_FN idx end_unmasked(idx row) const { return OF_KEYS ? attn_mask.end_query(row) : attn_mask.end_key(row); }
  LG_FN Place after(Place at) const {
    return at.start + TILE < end || !OF_KEYS ? Place{at.head, at.start + TILE} : Place{at.head + 1, first};
  }
  LG_FN TokenOutputs<Io, 1> outputs() const { return {attn_mask.io, OF_KEYS ? attn_mask.key_start : attn_mask.query_start}; }

  // Replaces what is not finite in the gradient of one of the block's own rows.
  template <Operand X>
  LG_FN void recompute(idx own, f32 factor, f32* result) const {
    const Io& io = attn_mask.io;
    const idx low = first_unmasked(own), high = end_unmasked(own);
    RowSum<X, Io> sum{channel};
    Place at = origin;
#pragma unroll 1
    for (idx step = 0; step < steps; ++step, at = after(at))
#pragma unroll 1
      for (int n = 0; n < Io::TILE; n += 32) {
        const idx other = at.start + n + threadIdx.x % 32, key = OF_KEYS ? own : other;
        const Query query = OF_KEYS ? Query{at.head, other} : Query{head, own};
        const Row of_query = attn_mask.query_row(query), of_key = attn_mask.key_row(OF_KEYS ? head : at.head, key);
        const bool is_met = low <= other && other < high;
        f32 weight = 0;
        if (is_met) {
          const Summary found = summary_of<1>(attn_mask, query.head, query.token);
          const f32 below = attn_mask.score(dot<Q, K>(io, of_query, of_key), attn_mask.user_mask(query, key)) - found.row_max;
          // The forward's max may have been rounded otherwise.
          weight = expf((below > 0 ? 0 : below) - found.log_sum);
          if (X == COTANGENT) weight = dropout.apply(query, key, weight);
          else weight *= fmaf(dropout.apply(query, key, dot<COTANGENT, V>(io, of_query, of_key)), io.dropout_gain(), -found.mean);
        }
        sum.add(io, is_met, OF_KEYS ? of_query : of_key, weight);
      }
    sum.scale(factor);
    sum.template replace_non_finite<Io::PART>(result);
  }
};

// Stores a warp's dS, of the queries from `row` and the keys from `column`, as it lies in registers.
template <class Io, int COUNT>
LG_FN void store_scores(const Io& io, const f32 (&ds)[COUNT], idx item, idx row, idx column) {
  typedef typename Io::Out0 Out;
#pragma unroll
  for (int i = 0; i < COUNT; i += Out::WIDTH) {
    const idx query = row + i / 2 % 2 * 8, key = column + i / 4 * 8 + i % 2;
    if (query < io.queries() && key < io.keys()) lg_put<Out>(io, *(const f32(*)[Out::WIDTH]) & ds[i], item, query, key / Out::WIDTH);
  }
}

// A warpgroup's registers, and what it does with them.
template <class Io>
struct Backward {
  typedef typename Io::Mma Mma;
  static constexpr bool OF_KEYS = Io::OF_KEYS;
  static constexpr int TILE = Io::TILE, PLANES = Io::PLANES, WIDE = Io::WIDE, PART = Io::PART;
  static constexpr Operand FIRST = OF_KEYS ? Q : K;
  typedef MaskTile<Io, OF_KEYS ? TILE : 16, OF_KEYS ? 16 : TILE> UserMask;

  const Work<Io>& work;
  const UserMask user_mask;
  const idx top, bottom = lg_min(top + 64, work.own_end) - 1, warp_top = top + threadIdx.x / 32 % 4 * 16;
  Terms own_terms[2] = {};
  bool has_huge = false;
  Accumulator<Io, PART / 2> of_first;
  Accumulator<Io, OF_KEYS ? PART / 2 : 1> of_second;

  LG_FN Backward(const Work<Io>& work, int warpgroup, char* mask_smem)
      : work(work), user_mask(work.attn_mask, mask_smem), top(work.top + 64 * warpgroup) {}

  LG_FN void fetch_mask(Place at, bool wanted) const { user_mask.fetch(queries_at(at), first_key(at), wanted); }

  // Reads the summaries of the warpgroup's own queries.
  LG_FN void summarize(bool stores_mean) {
    const idx own = top + lg_my_row();
    if constexpr (!OF_KEYS) {
#pragma unroll
      for (int half = 0; half < 2; ++half) own_terms[half] = terms_of<Io>(summary_of<4>(work.attn_mask, work.head, own + 8 * half));
      has_huge = __any_sync(WARP, own_terms[0].huge_max != 0 || own_terms[1].huge_max != 0);
    }
    if constexpr (Io::FINDS_MEAN)
      if (const int half = threadIdx.x % 4; half < 2 && own + 8 * half < work.rows && stores_mean)
        lg_put<typename Io::Out1>(work.attn_mask.io, {half ? own_terms[1].mean : own_terms[0].mean}, work.item,
                                  work.attn_mask.query_start + own + 8 * half);
  }

  LG_FN bool meets(Place at) const { return top <= bottom && at.start + TILE > work.first_unmasked(top) && at.start < work.end_unmasked(bottom); }

  // One step, with `other` from `at`. The two functions are called while the first GEMMs run, and the last.
  template <class Mine, class DuringScores, class DuringGradients>
  LG_FN void step(Mine mine, Tile<Mma, TILE> other, const Summaries<Io>& summaries, Place at, bool is_last, DuringScores during_scores,
                  DuringGradients during_gradients) {
    const Io& io = work.attn_mask.io;
    const Tile<Mma, TILE> other_second = other.from_column(PLANES * WIDE);
    const idx own = top + lg_my_row(), near = at.start + lg_my_column();
    f32 p[TILE / 2], ds[TILE / 2];
    u32 dropout_bits[TILE / 8];
    lg_wgmma_fence<Mma>();
    gemm_ABt<Io, Io::HEAD_DIM, WIDE, OF_KEYS>(p, mine, other);
    gemm_ABt<Io, Io::VALUE_DIM, WIDE, OF_KEYS>(ds, mine.from_column(PLANES * WIDE), other_second);
    lg_wgmma_commit<Mma>();
    during_scores();
    work.dropout.template draw<OF_KEYS>(dropout_bits, OF_KEYS ? Query{at.head, at.start} : Query{work.head, warp_top}, first_key(at));
    lg_wgmma_wait<Mma>();
    lg_fence_regs(p), lg_fence_regs(ds);

#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) p[i] *= PRODUCT_SCALE<Io>;
    user_mask.template apply<OF_KEYS>(p, UNSCALED<Io> ? 1 : io.scale(), queries_at(at), first_key(at));
    fetch_mask(work.after(at), !is_last);
    if (top + 64 > work.own_end || at.start < work.first_unmasked(bottom) || at.start + TILE > work.end_unmasked(top)) {
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i) {
        const idx row = own + i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
        if (column < work.first_unmasked(row) - near || column >= work.end_unmasked(row) - near) p[i] = -LG_INFINITY;
      }
    }
    const auto term = [&](int which, int i) {
      if (OF_KEYS) return lg_load<f32, 2>(&summaries.terms[which][lg_my_column() + i / 4 * 8]).at[i % 2];
      const Terms row = own_terms[i / 2 % 2];
      return which == 0 ? row.huge_max : which == 1 ? row.offset : row.mean;
    };
    f32 unit = UNSCALED<Io> ? io.scale() : 1;
    rarely(PLANES > 1 || (OF_KEYS ? summaries.any_huge[0] | summaries.any_huge[TILE > 32] : has_huge), [&] {
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i) p[i] = p[i] * unit - term(0, i);
      unit = 1;
    });
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) {
      const f32 weight = lg_exp2<(PLANES > 1)>(fmaf(p[i], unit * LOG2_E, -term(1, i)));
      ds[i] = weight * fmaf(work.dropout.template apply<OF_KEYS>(dropout_bits, i, ds[i]), io.dropout_gain() * PRODUCT_SCALE<Io>, -term(2, i));
      p[i] = work.dropout.template apply<OF_KEYS>(dropout_bits, i, weight);
    }

    if constexpr (Io::OF_SCORES) {
      store_scores(io, ds, work.item, own, near);
    } else {
      Fragments<Io, TILE / 2> narrow_p, narrow_ds;
      narrow_ds.assign(ds), narrow_ds.fence(), of_first.prepare();
      if constexpr (OF_KEYS) narrow_p.assign(p), narrow_p.fence(), of_second.prepare();
      lg_wgmma_fence<Mma>();
      of_first.template add<WIDE>(narrow_ds, other.from_column(work.channel));
      if constexpr (OF_KEYS) of_second.template add<WIDE>(narrow_p, other_second.from_column(work.channel));
      lg_wgmma_commit<Mma>();
      during_gradients();
      lg_wgmma_wait<Mma>();
      narrow_ds.fence(), of_first.finish();
      if constexpr (OF_KEYS) narrow_p.fence(), of_second.finish();
    }
  }

  // Makes the sums gradients: weighted sums of rows of FIRST times the scale, and of the cotangent times dropout's gain.
  LG_FN void finish() {
    const Io& io = work.attn_mask.io;
#pragma unroll
    for (f32& sum : of_first.sum) sum = sum * PRODUCT_SCALE<Io> * io.scale();
#pragma unroll
    for (f32& sum : of_second.sum) sum = sum * PRODUCT_SCALE<Io> * io.dropout_gain();
  }

 private:
  LG_FN idx first_key(Place at) const { return OF_KEYS ? warp_top : at.start; }
  LG_FN auto queries_at(Place at) const {
    return [this, at](idx n) { return Query{OF_KEYS ? at.head : work.head, lg_min((OF_KEYS ? at.start : warp_top) + n, work.attn_mask.queries - 1)}; };
  }
};

}  // namespace lg::attention
