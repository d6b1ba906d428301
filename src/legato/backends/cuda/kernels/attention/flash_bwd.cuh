// FlashAttention, backward, with a block of one warpgroup for each tile of rows. flash_bwd_steps.cuh has the arithmetic.
//
// All its threads fill the tiles. The SPLITS blocks of a cluster divide the other side, and add up their results in a
// fixed order.
//
// Requires: sm_80, and HEAD_DIM and VALUE_DIM up to WIDE.
#pragma once
#include "attention/flash_bwd_steps.cuh"
#include "common/epilogue.cuh"

namespace lg::attention_gradient {

using namespace attention;

// Starts to fill a tile with the two arrays of a side, one beside the other, from row `top` to `end`.
template <bool KEYS, class Io, class Tile>
LG_FN void fill_side(const AttentionMask<Io>& attn_mask, Tile tile, idx head, idx top, idx end) {
  const auto row_at = [&](idx n) { return KEYS ? attn_mask.key_row(head, top + n) : attn_mask.query_row({head, top + n}); };
  fill_tile<KEYS ? K : Q, Io::WIDE, 128, true>(attn_mask.io, tile, end - top, row_at);
  fill_tile<KEYS ? V : COTANGENT, Io::WIDE, 128, true>(attn_mask.io, tile.from_column(Io::PLANES * Io::WIDE), end - top, row_at);
}

// Stores a gradient, which is `factor` times a weighted sum of rows of X.
template <class Out, Operand X, class Io>
LG_FN void write(const Work<Io>& work, u32 split, char* smem, const f32 (&acc)[Io::PART / 2], f32 factor) {
  Epilogue<typename Io::Mma, Out, 64, Io::PART, 128, Io::SPLITS> epilogue{smem, work.item, work.top, work.rows, work.channel, CHANNELS<Io, X>, split};
  epilogue.fetch(work.outputs());
  epilogue.stage(acc);
  if constexpr (Io::PLANES > 1) {
    if (!all_finite<true>(acc)) {
      __syncwarp();
#pragma unroll 1
      for (int row = threadIdx.x / 32 * 16, n = 0; n < 16 && work.top + row < work.rows; ++n, ++row)
        if (!is_finite_row<Io::PART>(epilogue.staged_row(row))) work.template recompute<X>(work.top + row, factor, epilogue.staged_row(row));
    }
  }
  epilogue.store(work.outputs());
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr bool OF_KEYS = Io::OF_KEYS;
  constexpr int ROWS = 64, TILE = Io::TILE, SPLITS = Io::SPLITS, PARTS = Io::CHANNEL_PARTS, ROW_BYTES = 4 * Io::PLANES * Io::WIDE;

  const idx heads = Work<Io>::heads(io), tiles = Work<Io>::tiles(io), split = tile % SPLITS;
  idx item, in_head;
  head_and_tile(tile / SPLITS, io.batch() * heads, tiles * PARTS, item, in_head);
  idx sequence = item / heads, number = OF_KEYS ? in_head / PARTS : tiles - 1 - in_head / PARTS;

  lg_grid_dep_wait();
  if constexpr (Io::PACKED) sequence = find_sequence<OF_KEYS, ROWS, 1>(io, number);
  const Work<Io> work(io, sequence, item, number, in_head % PARTS * Io::PART, split);
  if (Io::PACKED && work.top >= work.rows) return;

  const Tile<Mma, ROWS> mine{smem, 0};
  const auto theirs = [=](idx step) { return Tile<Mma, TILE>{smem, ROW_BYTES * (ROWS + (int)(step & 1) * TILE)}; };
  Summaries<Io>* const summaries = (Summaries<Io>*)(smem + ROW_BYTES * (ROWS + 2 * TILE));
  Backward<Io> backward(work, 0, (char*)(summaries + 2));

  Summary kept;
  const auto fetch = [&](idx step, Place at) {
    if (step < work.steps) {
      if (OF_KEYS && threadIdx.x < TILE) kept = summary_of<1>(work.attn_mask, at.head, at.start + threadIdx.x);
      fill_side<!OF_KEYS>(work.attn_mask, theirs(step), at.head, at.start, work.end);
    }
    lg_cp_async_commit();
  };
  const auto publish = [&](idx step) {
    if (OF_KEYS && threadIdx.x < TILE) summaries[step & 1].put(threadIdx.x, kept);
  };
  if (work.steps > 0) {
    fill_side<OF_KEYS>(work.attn_mask, mine, work.head, work.top, work.own_end);
    fetch(0, work.origin);
    backward.fetch_mask(work.origin, true);
    publish(0);
  }
  backward.summarize(split == 0);

  Place at = work.origin;
  for (idx step = 0; step < work.steps; ++step, at = work.after(at)) {
    lg_cp_async_wait<Mma, Backward<Io>::UserMask::GROUPS>();
    backward.step(
        mine, theirs(step), summaries[step & 1], at, step + 1 == work.steps, [&] { fetch(step + 1, work.after(at)); }, [&] { publish(step + 1); });
  }
  backward.finish();
  if constexpr (!Io::OF_SCORES) write<typename Io::Out0, Backward<Io>::FIRST>(work, split, smem, backward.of_first.sum, io.scale());
  if constexpr (OF_KEYS) write<typename Io::Out1, COTANGENT>(work, split, smem, backward.of_second.sum, io.dropout_gain());
}

}  // namespace lg::attention_gradient
