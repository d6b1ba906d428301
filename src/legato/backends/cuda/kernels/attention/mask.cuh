// The mask of FlashAttention and Flash-Decoding: causal, sliding window, KV length, and a user's own.
// Make an AttentionMask only after lg_grid_dep_wait.
#pragma once
#include "prelude.cuh"

constexpr f32 LOG2_E = 1.44269504f;

LG_FN f32 lg_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class Io>
struct AttentionMask {
  const Io& io;
  idx batch, live;

  LG_FN AttentionMask(const Io& io, idx batch) : io(io), batch(batch), live(io.keys()) {
    if constexpr (Io::HAS_LENGTH) {
      typename Io::Length length[1];
      io.load_length(batch, length);
      live = (i64)length[0] < 0 ? 0 : (i64)length[0] < live ? (idx)length[0] : live;
    }
  }

  // The keys of a query, and the queries of a key, that only a user's mask can still mask.
  // They may be empty or reversed.
  LG_FN idx first_key(idx query) const { return Io::WINDOW ? lg_max(query + shift() - Io::WINDOW + 1, 0) : 0; }
  LG_FN idx end_key(idx query) const { return LIMITED ? lg_min(query + shift() + AHEAD, live) : live; }
  LG_FN idx first_query(idx key) const { return LIMITED ? lg_max(key - shift() - AHEAD + 1, 0) : 0; }
  LG_FN idx end_query(idx key) const {
    return key >= live ? 0 : Io::WINDOW ? lg_min(key - shift() + Io::WINDOW, io.queries()) : io.queries();
  }

  // A score with the mask applied. The query and the key may be beyond the last.
  LG_FN f32 masked(f32 score, idx head, idx query, idx key) const {
    if constexpr (Io::HAS_MASK) {
      typename Io::Mask mask[1];
      io.load_mask(batch, head, lg_min(query, io.queries() - 1), lg_min(key, io.keys() - 1), mask);
      if constexpr (Io::ADDS_MASK) return score + (f32)mask[0];
      else return mask[0] ? score : -LG_INFINITY;
    }
    return score;
  }

 private:
  static constexpr bool LIMITED = Io::CAUSAL || Io::WINDOW;
  static constexpr idx AHEAD = Io::CAUSAL ? 1 : Io::WINDOW;
  // The last query stands where the last live key does.
  LG_FN idx shift() const { return live - io.queries(); }
};

// The head of `tile`, and its number in that head. A few heads at a time keep their keys in the cache, and among
// those every first tile starts before any second, so that the longest can go first.
LG_FN void lg_head_and_tile(u32 tile, idx heads, idx tiles, idx& head, idx& in_head) {
  constexpr int TOGETHER = 8;
  const idx first = tile / (uidx)(TOGETHER * tiles) * TOGETHER, within = tile - first * tiles;
  const uidx count = lg_min(heads - first, TOGETHER);
  head = first + within % count, in_head = within / count;
}
