// The mask of FlashAttention and Flash-Decoding: causal, sliding window, KV length, and a user's own. With it goes
// where a sequence lies: in a row of the batch, packed among others, or in pages.
// Make an AttentionMask only after lg_grid_dep_wait.
#pragma once
#include "attention/operands.cuh"

constexpr f32 LOG2_E = 1.44269504f;

// Flushes a subnormal result to zero, unless told to keep it.
template <bool SUBNORMALS = false>
LG_FN f32 lg_exp2(f32 x) {
  if constexpr (SUBNORMALS) asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  else asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

namespace lg::attention {

constexpr u32 WARP = 0xffffffff;

LG_FN f32 max_or_nan(f32 a, f32 b) { return a > b || a != a ? a : b; }
// exp(score - row_max), and 0 for a masked key, even if all have been.
LG_FN f32 exp_below(f32 score, f32 row_max) { return score == -LG_INFINITY ? 0 : expf(score - row_max); }

// Where packed sequence n starts, among the keys or the queries.
template <bool KEYS, class Io>
LG_FN idx sequence_start(const Io& io, idx n) {
  i64 bound[1];
  if constexpr (KEYS) io.load_cu_keys(n, bound);
  else io.load_cu_queries(n, bound);
  return bound[0];
}

// The packed sequence of `tile`, which becomes the tile's number in it. A token has PACK rows, and a tile ROWS. Each
// sequence is given a spare tile, so that its first follows from its start alone. The whole warp searches.
template <bool KEYS, int ROWS, int PACK, class Io>
LG_FN idx find_sequence(const Io& io, idx& tile) {
  const auto first_tile = [&](idx n) { return sequence_start<KEYS>(io, n) * PACK / ROWS + n; };
  idx low = 0;
  for (idx count = io.sequences(); count > 1;) {
    const idx step = (count + 31) / 32, mine = threadIdx.x % 32 * step;
    const idx skipped = (__popc(__ballot_sync(WARP, mine < count && first_tile(low + mine) <= tile)) - 1) * step;
    low += skipped, count = lg_min(step, count - skipped);
  }
  tile -= first_tile(low);
  return low;
}

// Where a key is, unless keys are packed.
template <class Io>
LG_FN Row cache_row(const Io& io, idx sequence, idx key_head, idx key) {
  if constexpr (Io::PAGE_SIZE > 0) {
    i32 page[1];
    io.load_page(sequence, (uidx)key / Io::PAGE_SIZE, page);
    return {page[0], key_head, (idx)((uidx)key % Io::PAGE_SIZE)};
  } else {
    return {sequence, key_head, key};
  }
}

// A query of a sequence, in one head.
struct Query {
  idx head, token;
};

// Queries and keys count from the start of their sequence.
template <class Io>
struct AttentionMask {
  const Io& io;
  idx sequence, batch, queries, keys, live, query_start = 0, key_start = 0;

  LG_FN AttentionMask(const Io& io, idx sequence)
      : io(io), sequence(sequence), batch(Io::PACKED ? 0 : sequence), queries(io.queries()), keys(io.keys()) {
    if constexpr (Io::PACKED) {
      query_start = sequence_start<false>(io, sequence);
      queries = sequence_start<false>(io, sequence + 1) - query_start;
    }
    if constexpr (Io::PACKED && !Io::PAGE_SIZE) {
      key_start = sequence_start<true>(io, sequence);
      keys = sequence_start<true>(io, sequence + 1) - key_start;
    }
    live = keys;
    if constexpr (Io::HAS_LENGTH) {
      typename Io::Length length[1];
      io.load_length(sequence, length);
      live = (i64)length[0] < 0 ? 0 : (i64)length[0] < live ? (idx)length[0] : live;
    }
  }

  LG_FN Row query_row(Query query) const { return {batch, query.head, query_start + query.token}; }
  LG_FN Row key_row(idx key_head, idx key) const {
    return Io::PAGE_SIZE ? cache_row(io, sequence, key_head, key) : Row{batch, key_head, key_start + key};
  }

  // The keys of a query, and the queries of a key, that only a user's mask can still mask.
  // They may be empty or reversed.
  LG_FN idx first_key(idx query) const { return Io::WINDOW ? lg_max(query + shift() - Io::WINDOW + 1, 0) : 0; }
  LG_FN idx end_key(idx query) const { return LIMITED ? lg_min(query + shift() + AHEAD, live) : live; }
  LG_FN idx first_query(idx key) const { return LIMITED ? lg_max(key - shift() - AHEAD + 1, 0) : 0; }
  LG_FN idx end_query(idx key) const { return key >= live ? 0 : Io::WINDOW ? lg_min(key - shift() + Io::WINDOW, queries) : queries; }

  // The user's mask as a float: what is added, or whether the key is unmasked. The key may be beyond the last.
  LG_FN f32 user_mask(Query query, idx key) const {
    if constexpr (Io::HAS_MASK) {
      typename Io::Mask mask[1];
      io.load_mask(batch, query.head, query_start + query.token, lg_min(key_start + key, io.keys() - 1), mask);
      return Io::widen_mask(mask[0]);
    }
    return 1;
  }
  // A score, from a product of a query and a key.
  LG_FN f32 score(f32 product, f32 user_mask) const {
    return Io::ADDS_MASK ? fmaf(product, io.scale(), user_mask) : user_mask != 0 ? product * io.scale() : -LG_INFINITY;
  }

 private:
  static constexpr bool LIMITED = Io::CAUSAL || Io::WINDOW;
  static constexpr idx AHEAD = Io::CAUSAL ? 1 : Io::WINDOW;
  // The last query stands where the last live key does.
  LG_FN idx shift() const { return live - queries; }
};

// The head of `tile`, and its number in that head. A few heads at a time keep their keys in the cache, and among
// those every first tile starts before any second, so that the longest can go first.
LG_FN void head_and_tile(u32 tile, idx heads, idx tiles, idx& head, idx& in_head) {
  constexpr int TOGETHER = 8;
  const idx first = tile / (uidx)(TOGETHER * tiles) * TOGETHER, within = tile - first * tiles;
  const uidx count = lg_min(heads - first, TOGETHER);
  head = first + within % count, in_head = within / count;
}

}  // namespace lg::attention
