// FlashAttention, backward: the gradient of the queries or, with OF_KEYS, of the keys and values.
//
// A block of four warps owns 64 queries, or keys. It meets those of the other side TILE at a time and
// computes their P again, so no two blocks add to one result. Keys meet the queries of every head
// that shares them. A block has registers for PART channels of the result.
//
// Each side has two arrays. The GEMM of the first ones (q, k) gives the scores, and that of the
// second (the cotangent, v) dP.
//
// Requires: fp16/bf16, and head sizes HEAD_DIM and VALUE_DIM that are multiples of 8, padded to WIDE.
#pragma once
#include "attention/mask.cuh"
#include "common/epilogue.cuh"
#include "common/tiles.cuh"

namespace lg::attention_gradient {

// Starts to fill a tile with the two arrays of a side, one beside the other, from row `top` to `end`.
template <bool KEYS, int THREADS, class Io, class Mma, int ROWS>
LG_FN void cp_async_side(const Io& io, Tile<Mma, ROWS> tile, idx batch, idx head, idx top, idx end) {
  const auto* first = KEYS ? io.k() + io.k(batch, head, top, 0) : io.q() + io.q(batch, head, top, 0);
  const auto* second = KEYS ? io.v() + io.v(batch, head, top, 0) : io.cotangent() + io.cotangent(batch, head, top, 0);
  lg_cp_async_tile<Io::HEAD_DIM, Io::WIDE, THREADS>(tile, first, KEYS ? io.k_pitch() : io.q_pitch(), end - top);
  lg_cp_async_tile<Io::VALUE_DIM, Io::WIDE, THREADS>(tile.from_column(Io::WIDE), second, KEYS ? io.v_pitch() : io.cotangent_pitch(), end - top);
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr bool OF_KEYS = Io::OF_KEYS;
  constexpr int ROWS = 64, THREADS = 128, TILE = Io::TILE;
  constexpr int WIDE = Io::WIDE, PART = Io::PART, PARTS = WIDE / PART;

  const idx heads_per_key = io.heads() / io.key_heads();
  const idx heads = OF_KEYS ? io.key_heads() : io.heads(), rows = OF_KEYS ? io.keys() : io.queries();
  const idx tiles = (rows + ROWS - 1) / ROWS;
  idx item, in_head;
  lg_head_and_tile(tile, io.batch() * heads, tiles * PARTS, item, in_head);
  const idx batch = item / heads, head = item % heads;
  const int channel = in_head % PARTS * PART;
  const idx top = (OF_KEYS ? in_head / PARTS : tiles - 1 - in_head / PARTS) * ROWS;
  const idx own = top + lg_my_row();

  lg_grid_dep_wait();
  const AttentionMask<Io> attn_mask(io, batch);
  const auto first_unmasked = [&](idx row) { return OF_KEYS ? attn_mask.first_query(row) : attn_mask.first_key(row); };
  const auto end_unmasked = [&](idx row) { return OF_KEYS ? attn_mask.end_query(row) : attn_mask.end_key(row); };
  const idx own_end = OF_KEYS ? attn_mask.live : rows, bottom = lg_min(top + ROWS, own_end) - 1;
  const idx first = first_unmasked(top), end = bottom < top ? first : end_unmasked(bottom);
  const idx steps = lg_max(end - first + TILE - 1, 0) / TILE * (OF_KEYS ? heads_per_key : 1);

  // What the softmax found for a query: its row max, log2 of its row sum, and the mean of its dP.
  const auto summary = [&](idx head, idx query) {
    f32 row_max[1], log_sum[1], mean[1];
    query = lg_min(query, io.queries() - 1);
    io.load_row_max(batch, head, query, row_max);
    io.load_log_sum(batch, head, query, log_sum);
    io.load_mean(batch, head, query, mean);
    return make_float4(row_max[0], log_sum[0] * LOG2_E, mean[0], 0);
  };
  const Tile<Mma, ROWS> mine{smem, 0};
  const auto theirs = [=](idx step) { return Tile<Mma, TILE>{smem, 4 * WIDE * (ROWS + (int)(step & 1) * TILE)}; };
  const auto summaries = [=](idx step) { return (float4*)(smem + 4 * WIDE * (ROWS + 2 * TILE)) + (step & 1) * TILE; };

  // The head and the first row of a step's tile.
  struct Place { idx head, start; };
  const auto after = [&](Place at) { return at.start + TILE < end || !OF_KEYS ? Place{at.head, at.start + TILE} : Place{at.head + 1, first}; };
  Place at{OF_KEYS ? head * heads_per_key : head / heads_per_key, first};
  float4 kept[2];
  const auto fetch = [&](idx step, Place at) {
    cp_async_side<!OF_KEYS, THREADS>(io, theirs(step), batch, at.head, at.start, end);
    lg_cp_async_commit();
    if (OF_KEYS && threadIdx.x < TILE) kept[0] = summary(at.head, at.start + threadIdx.x);
  };
  const auto publish = [&](idx step) {
    if (OF_KEYS && threadIdx.x < TILE) summaries(step)[threadIdx.x] = kept[0];
  };
  if (steps > 0) {
    cp_async_side<OF_KEYS, THREADS>(io, mine, batch, head, top, own_end);
    fetch(0, at);
    publish(0);
    if (!OF_KEYS) kept[0] = summary(head, own), kept[1] = summary(head, own + 8);
  }

  f32 of_first[PART / 2] = {}, of_second[OF_KEYS ? PART / 2 : 1] = {};
  for (idx step = 0; step < steps; ++step, at = after(at)) {
    f32 p[TILE / 2], ds[TILE / 2];
    u32 narrow_p[TILE / 4], narrow_ds[TILE / 4];
    const Tile<Mma, TILE> other = theirs(step);
    lg_cp_async_wait<Mma, 0>();
    lg_wgmma_fence<Mma>();
    lg_mma_ABt<Io::HEAD_DIM>(p, mine, other, false);
    lg_mma_ABt<Io::VALUE_DIM>(ds, mine.from_column(WIDE), other.from_column(WIDE), false);
    lg_wgmma_commit<Mma>();
    if (step + 1 < steps) fetch(step + 1, after(at));
    lg_wgmma_wait<Mma>();
    lg_fence_regs(p), lg_fence_regs(ds);

    const idx near = at.start + lg_my_column();
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) {
      const idx row = own + i / 2 % 2 * 8, column = near + i / 4 * 8 + i % 2;
      p[i] *= io.scale();
      p[i] = OF_KEYS ? attn_mask.masked(p[i], at.head, column, row) : attn_mask.masked(p[i], head, row, column);
    }
    if (top + ROWS > own_end || at.start < first_unmasked(bottom) || at.start + TILE > end_unmasked(top)) {
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i) {
        const idx row = own + i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
        if (column < first_unmasked(row) - near || column >= end_unmasked(row) - near) p[i] = -LG_INFINITY;
      }
    }
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) {
      const float4 found = OF_KEYS ? summaries(step)[lg_my_column() + i / 4 * 8 + i % 2] : kept[i / 2 % 2];
      p[i] = lg_exp2(fmaf(p[i] - found.x, LOG2_E, -found.y));
      ds[i] = p[i] * (ds[i] - found.z);
    }
    lg_narrow<Mma>(p, narrow_p), lg_narrow<Mma>(ds, narrow_ds);

    lg_fence_regs(narrow_ds), lg_fence_regs(of_first);
    if constexpr (OF_KEYS) lg_fence_regs(narrow_p), lg_fence_regs(of_second);
    lg_wgmma_fence<Mma>();
    lg_mma_rs_AB(of_first, narrow_ds, other.from_column(channel));
    if constexpr (OF_KEYS) lg_mma_rs_AB(of_second, narrow_p, other.from_column(WIDE + channel));
    lg_wgmma_commit<Mma>();
    publish(step + 1);
    lg_wgmma_wait<Mma>();
    lg_fence_regs(narrow_ds), lg_fence_regs(of_first);
    if constexpr (OF_KEYS) lg_fence_regs(narrow_p), lg_fence_regs(of_second);
  }

#pragma unroll
  for (f32& sum : of_first) sum *= io.scale();
  Epilogue<Mma, typename Io::Out0, ROWS, PART, THREADS> epilogue{smem, item, top, rows, channel, Io::HEAD_DIM};
  epilogue.fetch(io);
  epilogue.write(io, of_first);
  if constexpr (OF_KEYS) {
    Epilogue<Mma, typename Io::Out1, ROWS, PART, THREADS> epilogue{smem, item, top, rows, channel, Io::VALUE_DIM};
    epilogue.fetch(io);
    epilogue.write(io, of_second);
  }
}

}  // namespace lg::attention_gradient
