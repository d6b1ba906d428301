// Flash-Decoding: split-KV attention for a few queries over many keys.
//
// KV_SPLITS blocks take one query of one head. LANES neighbouring threads take one key, WIDTH of its
// channels each, and such a group keeps an online softmax over its part of the keys, AHEAD of them
// at a time. The groups' results are merged in shared memory and, if KV_SPLITS > 1, the blocks' results
// through the shared memory of their cluster. Only live keys are used, and sums are in float32.
//
// Requires: keys and values have LANES * WIDTH channels, LANES is a power of two up to 32, and
// KV_SPLITS > 1 only from sm_90, in clusters of that size.
#pragma once
#include "attention/mask.cuh"

namespace lg::decode_attention {

template <class Io>
struct Partial {
  f32 row_max, row_sum, out[Io::LANES * Io::WIDTH];
};

// exp(score - row_max), and 0 for a masked key, even if all have been.
LG_FN f32 exp_below(f32 score, f32 row_max) { return score == -LG_INFINITY ? 0 : expf(score - row_max); }
LG_FN f32 max_or_nan(f32 a, f32 b) { return a > b || a != a ? a : b; }

// One channel of the softmax over all keys, from those over COUNT parts of them.
template <int COUNT, class Get>
LG_FN void merge(Get part, int channel, f32& row_max, f32& row_sum, f32& out) {
  row_max = -LG_INFINITY, row_sum = 0, out = 0;
#pragma unroll
  for (int p = 0; p < COUNT; ++p) row_max = max_or_nan(row_max, part(p)->row_max);
#pragma unroll
  for (int p = 0; p < COUNT; ++p) {
    const f32 factor = exp_below(part(p)->row_max, row_max);
    row_sum = fmaf(factor, part(p)->row_sum, row_sum);
    out = fmaf(factor, part(p)->out[channel], out);
  }
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int LANES = Io::LANES, WIDTH = Io::WIDTH, AHEAD = Io::AHEAD, KV_SPLITS = Io::KV_SPLITS;
  constexpr int CHANNELS = LANES * WIDTH, WARPS = Io::THREADS / 32, GROUPS = Io::THREADS / LANES;
  const idx item = tile / KV_SPLITS;
  const idx query = item % io.queries(), head = item / io.queries() % io.heads();
  const idx batch = item / io.queries() / io.heads(), key_head = head / (io.heads() / io.key_heads());
  const int lane = threadIdx.x % LANES, group = threadIdx.x / LANES, split = tile % KV_SPLITS;

  // Says early that this block has started, which the others must know before they write to it.
  if constexpr (KV_SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");

  f32 q[WIDTH], k[AHEAD][WIDTH], v[AHEAD][WIDTH];
  const auto key_at = [&](idx start, int a) { return start + (a * KV_SPLITS + split) * GROUPS + group; };
  const auto fetch = [&](idx start, idx end) {
#pragma unroll
    for (int a = 0; a < AHEAD; ++a) {
      io.load_k(batch, key_head, lg_min(key_at(start, a), end - 1), lane, k[a]);
      io.load_v(batch, key_head, lg_min(key_at(start, a), end - 1), lane, v[a]);
    }
  };
  // The first keys are fetched before it is known whether they are live.
  constexpr bool EAGER = !Io::WINDOW;
  if (!Io::INVARIANT) lg_grid_dep_wait();
  if (EAGER && io.keys() > 0) fetch(0, io.keys());
  if (Io::INVARIANT) lg_grid_dep_wait();
  io.load_q(batch, head, query, lane, q);

  // The keys from `first` up to `end` are unmasked, but for a user's mask.
  const AttentionMask<Io> attn_mask(io, batch);
  const idx first = attn_mask.first_key(query), end = attn_mask.end_key(query);

  f32 row_max = -LG_INFINITY, row_sum = 0, out[WIDTH] = {};
  for (idx start = first; start < end; start += AHEAD * KV_SPLITS * GROUPS) {
    if (!EAGER || start > 0) fetch(start, end);
    f32 scores[AHEAD], next_max = row_max;
#pragma unroll
    for (int a = 0; a < AHEAD; ++a) {
      f32 score = 0;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) score = fmaf(q[i], k[a][i], score);
      score = lg_reduce_warp<LANES>(score, [](f32 x, f32 y) { return x + y; }) * io.scale();
      score = attn_mask.masked(score, head, query, key_at(start, a));
      scores[a] = key_at(start, a) < end ? score : -LG_INFINITY;
      next_max = max_or_nan(next_max, scores[a]);
    }
    const f32 decay = exp_below(row_max, next_max);
    row_max = next_max;
    row_sum *= decay;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) out[i] *= decay;
#pragma unroll
    for (int a = 0; a < AHEAD; ++a) {
      const f32 p = exp_below(scores[a], row_max);
      row_sum += p;
      if (scores[a] != -LG_INFINITY) {  // A P of 0 would not stop a NaN.
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) out[i] = fmaf(p, v[a][i], out[i]);
      }
    }
  }

  // Merge the groups of a warp, then the warps.
  f32 warp_max = row_max;
#pragma unroll
  for (int distance = LANES; distance < 32; distance *= 2)
    warp_max = max_or_nan(warp_max, lg_shuffle(warp_max, distance));
  const auto across_warp = [p = exp_below(row_max, warp_max)](f32 x) {
    x *= p;
#pragma unroll
    for (int distance = LANES; distance < 32; distance *= 2) x += lg_shuffle(x, distance);
    return x;
  };
  static_assert((WARPS + (KV_SPLITS > 1) * KV_SPLITS) * sizeof(Partial<Io>) <= Io::SHARED_BYTES);
  Partial<Io>* const warps = (Partial<Io>*)smem;
  Partial<Io>& mine = warps[threadIdx.x / 32];
  row_sum = across_warp(row_sum);
  if (threadIdx.x % 32 == 0) mine.row_max = warp_max, mine.row_sum = row_sum;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    const f32 sum = across_warp(out[i]);
    if (threadIdx.x % 32 < LANES) mine.out[lane * WIDTH + i] = sum;
  }
  __syncthreads();
  const int channel = threadIdx.x;
  f32 result;
  if (channel < CHANNELS) merge<WARPS>([&](int w) { return &warps[w]; }, channel, row_max, row_sum, result);

  if constexpr (KV_SPLITS > 1) {
    // Every block writes its part to the first.
    Partial<Io>* const blocks = warps + WARPS;
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (channel < CHANNELS) {
      Partial<Io>* part = lg_in_block(&blocks[split], 0);
      if (channel == 0) part->row_max = row_max, part->row_sum = row_sum;
      part->out[channel] = result;
    }
    lg_sync_cluster();
    if (split > 0) return;
    if (channel < CHANNELS) merge<KV_SPLITS>([&](int b) { return &blocks[b]; }, channel, row_max, row_sum, result);
  }
  if (channel < CHANNELS) io.store(batch, head, query, channel, row_sum == 0 ? 0 : result / row_sum);
}

}  // namespace lg::decode_attention
