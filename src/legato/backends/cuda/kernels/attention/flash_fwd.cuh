// FlashAttention, forward, with a block for each tile of rows. flash_fwd_steps.cuh has the arithmetic.
//
// All its threads fill the tiles, and read nothing beyond the live keys. Step j scores the keys of tile j and adds in
// the values of tile j - 1, so it waits for the tensor cores once. Other blocks use them during its softmax, or else a
// second warpgroup does, which meets the block's barrier before its softmax rather than after.
//
// With split-KV, the KV_SPLITS blocks of a cluster divide the tiles and merge their results. PARTS such clusters
// divide them too, and each stores its own result for another kernel to merge.
//
// Requires: sm_80, and HEAD_DIM and VALUE_DIM up to 256, or 128 in float32.
#pragma once
#include "attention/flash_fwd_steps.cuh"
#include "common/epilogue.cuh"

namespace lg::attention {

// Scales a warp's staged rows to their share of the cluster's result. Thread n has the softmax of row n % 16.
template <int KV_SPLITS, int COLUMNS, class Epilogue>
LG_FN Softmax weigh_split(const Epilogue& epilogue, Softmax* shared, Softmax own) {
  const int first_row = threadIdx.x / 32 * 16, lane = threadIdx.x % 32;
  Softmax* const mine = shared + first_row + lane % 16;
  if (lane < 16) *mine = own;
  lg_sync_cluster();
  Softmax parts[KV_SPLITS], all{-LG_INFINITY, 0};
#pragma unroll
  for (int rank = 0; rank < KV_SPLITS; ++rank) parts[rank] = *lg_in_block(mine, rank), all.max = fmaxf(all.max, parts[rank].max);
  const auto share = [&](Softmax part) { return part.sum * exp_below(part.max, all.max); };
#pragma unroll
  for (const Softmax part : parts) all.sum += share(part);
  const f32 factor = all.sum == 0 ? 0 : share(own) / all.sum;
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    const f32 of_row = __shfl_sync(WARP, factor, row);
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 32)
      if (COLUMNS % 32 == 0 || column + lane < COLUMNS) epilogue.staged_row(first_row + row)[column + lane] *= of_row;
  }
  return all;
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int ROWS = 64 * Io::WARPGROUPS, THREADS = 2 * ROWS, TILE = Io::TILE, STAGES = Io::STAGES;
  constexpr int PACK = Io::PACK, PLANES = Io::PLANES, KV_SPLITS = Io::KV_SPLITS, SPLITS = KV_SPLITS * Io::PARTS;
  constexpr int WIDE_K = Forward<Io>::WIDE_K, WIDE_V = Forward<Io>::WIDE_V, N = Forward<Io>::N, MASK_GROUPS = Forward<Io>::UserMask::GROUPS;
  constexpr int QUERY_BYTES = 2 * PLANES * ROWS * WIDE_K, STAGE_BYTES = 2 * PLANES * TILE * (WIDE_K + WIDE_V);

  const idx groups = io.heads() / PACK, split = tile % SPLITS;
  const idx tiles = Io::PACKED ? io.queries() * PACK / ROWS + io.sequences() : (io.queries() * PACK + ROWS - 1) / ROWS;
  idx item, in_head;
  head_and_tile(tile / SPLITS, io.batch() * groups, tiles, item, in_head);
  idx sequence = item / groups, number = tiles - 1 - in_head;

  lg_grid_dep_wait();
  if constexpr (Io::PACKED) sequence = find_sequence<false, ROWS, PACK>(io, number);
  const QueryBlock<Io> block(io, sequence, item % groups * PACK, number, split);
  const AttentionMask<Io>& attn_mask = block.attn_mask;
  if (Io::PACKED && block.bottom < block.top) return;
  const idx count = block.count, end = attn_mask.end_key(block.token(block.bottom));
  const int warpgroup = Io::WARPGROUPS > 1 ? lg_warpgroup() : 0;
  const bool late = warpgroup > 0;
  Forward<Io> forward(block, warpgroup, smem + QUERY_BYTES + STAGES * STAGE_BYTES);

  const Tile<Mma, ROWS> queries{smem, 0}, own_queries = queries.from_row(64 * warpgroup);
  const auto keys = [=](idx step) { return Tile<Mma, TILE>{smem, QUERY_BYTES + (int)((uidx)step % STAGES) * STAGE_BYTES}; };
  const auto values = [&](idx step) { return keys(step).from_column(PLANES * WIDE_K); };
  const auto fetch = [&](idx step) {
    const idx key = block.first + step * TILE, before = key - TILE;
    const auto from = [&](idx start) { return [&, start](idx n) { return attn_mask.key_row(block.key_head, start + n); }; };
    if (step < count) fill_tile<K, WIDE_K, THREADS, !Io::PAGE_SIZE>(io, keys(step), end - key, from(key));
    if (0 < step && step <= count) fill_tile<V, WIDE_V, THREADS, !Io::PAGE_SIZE>(io, values(step), end - before, from(before));
    lg_cp_async_commit();
  };
  forward.user_mask.fetch(block.queries_of_warp(), block.first, count > 0);
#pragma unroll(Io::COPIED ? STAGES : 1)
  for (int step = 0; step < STAGES; ++step) fetch(step);
  // The queries are read once, so whatever makes them may be fused in.
  load_tile<Q, WIDE_K, THREADS>(io, queries, block.rows - block.top, [&](idx n) { return attn_mask.query_row(block.query_at(block.top + n)); });

  if (count > 0) {
    lg_cp_async_wait<Mma, STAGES - 1>();
    forward.start_scores(own_queries, keys(0));
    forward.draw(0);
    lg_wgmma_wait<Mma>();
    if (late) lg_cp_async_wait<Mma, STAGES - 2>();
    forward.weigh(0, count);
    for (idx step = 1; step < count; ++step) {
      forward.before_pv();
      if (!late) lg_cp_async_wait<Mma, STAGES - 2 + MASK_GROUPS>();
      forward.start_scores(own_queries, keys(step));
      forward.start_pv(values(step));
      fetch(step + STAGES - 1);
      forward.draw(step);
      lg_wgmma_wait<Mma>();
      if (late) lg_cp_async_wait<Mma, STAGES - 2>();
      forward.after_pv();
      forward.weigh(step, count);
    }
    forward.before_pv();
    if (!late) lg_cp_async_wait<Mma, STAGES - 2 + MASK_GROUPS>();
    forward.start_pv(values(count));
    lg_wgmma_wait<Mma>();
    forward.after_pv();
  }

  const idx outer = (split / KV_SPLITS * io.batch() + attn_mask.batch) * io.heads() + block.first_head;
  const TokenOutputs<Io, PACK> outputs{io, attn_mask.query_start};
  Epilogue<Mma, typename Io::Out0, ROWS, N, THREADS, KV_SPLITS> epilogue{smem, outer, block.top, block.rows, 0, Io::VALUE_DIM, (u32)split % KV_SPLITS};
  epilogue.fetch(outputs);
  forward.finish();
  epilogue.stage(forward.out.sum);
  if (forward.is_spoiled()) {
    __syncwarp();
#pragma unroll 1
    for (int n = 0; n < 16 && block.warp_top() + n <= block.bottom; ++n) forward.repair(n, epilogue.staged_row(threadIdx.x / 32 * 16 + n));
  }
  if constexpr (KV_SPLITS > 1) forward.found = weigh_split<KV_SPLITS, N>(epilogue, (Softmax*)epilogue.staged_row(ROWS), forward.found);
  if (split % KV_SPLITS == 0) forward.store_statistics(outer);
  epilogue.store(outputs);
}

}  // namespace lg::attention
