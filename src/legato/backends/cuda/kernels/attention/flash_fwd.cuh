// FlashAttention, forward.
//
// A block takes 64 queries of one head for each of its WARPGROUPS, and meets their keys TILE
// at a time, with an online softmax. Step j scores the keys of tile j and adds in the values of tile
// j - 1, so it waits for the tensor cores once. Other blocks use them during its softmax, or else a
// second warpgroup does, which meets the block's barrier before its softmax rather than after. Tiles that
// are masked for all the block's queries are skipped, and nothing beyond the live keys is read.
//
// Requires: fp16/bf16, and head sizes HEAD_DIM and VALUE_DIM that are multiples of 8 up to 256.
#pragma once
#include "attention/mask.cuh"
#include "common/epilogue.cuh"
#include "common/tiles.cuh"

namespace lg::attention {

// One query's result again, by a warp, from its unmasked keys alone. It replaces what is not finite
// in `result`.
template <class Io>
LG_FN void redo_query(const Io& io, const AttentionMask<Io>& attn_mask, idx head, idx query, f32* result) {
  typedef typename Io::Mma::Element Element;
  constexpr int VEC = Io::Mma::VEC, EACH = (Io::VALUE_DIM + 31) / 32;
  const int lane = threadIdx.x % 32;
  const idx key_head = head / (io.heads() / io.key_heads()), end = attn_mask.end_key(query);
  const auto widen = [](Element x) { return Io::Mma::widen(x); };
  f32 row_max = -LG_INFINITY, row_sum = 0, acc[EACH] = {};
#pragma unroll 1
  for (idx start = attn_mask.first_key(query); start < end; start += 32) {
    const idx key = lg_min(start + lane, end - 1);
    f32 score = 0;
#pragma unroll 1
    for (int d = 0; d < Io::HEAD_DIM; d += VEC) {
      const auto q = lg_load<Element, VEC>(io.q() + io.q(attn_mask.batch, head, query, 0) + d);
      const auto k = lg_load<Element, VEC>(io.k() + io.k(attn_mask.batch, key_head, key, 0) + d);
#pragma unroll
      for (int i = 0; i < VEC; ++i) score = fmaf(widen(q.at[i]), widen(k.at[i]), score);
    }
    score = start + lane < end ? attn_mask.masked(score * io.scale(), head, query, key) : -LG_INFINITY;
    const f32 new_max = lg_reduce_warp<32>(fmaxf(score, row_max), [](f32 a, f32 b) { return fmaxf(a, b); });
    if (new_max == -LG_INFINITY) continue;
    const f32 p = lg_exp2((score - new_max) * LOG2_E), decay = lg_exp2((row_max - new_max) * LOG2_E);
    row_max = new_max;
    row_sum = fmaf(row_sum, decay, lg_reduce_warp<32>(p, [](f32 a, f32 b) { return a + b; }));
#pragma unroll
    for (f32& sum : acc) sum *= decay;
#pragma unroll 1
    for (u32 unmasked = __ballot_sync(0xffffffff, score != -LG_INFINITY); unmasked; unmasked &= unmasked - 1) {
      const int next = __ffs(unmasked) - 1;
      const f32 p_next = __shfl_sync(0xffffffff, p, next);
      const Element* value = io.v() + io.v(attn_mask.batch, key_head, start + next, 0);
#pragma unroll
      for (int i = 0; i < EACH; ++i) acc[i] = fmaf(p_next, widen(value[min(32 * i + lane, Io::VALUE_DIM - 1)]), acc[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    if (32 * i + lane < Io::VALUE_DIM && !isfinite(result[32 * i + lane])) result[32 * i + lane] = row_sum == 0 ? 0 : acc[i] / row_sum;
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  constexpr int ROWS = 64 * Io::WARPGROUPS, THREADS = 2 * ROWS, TILE = Io::TILE, STAGES = Io::STAGES;
  constexpr int HEAD_DIM = Io::HEAD_DIM, WIDE_K = (HEAD_DIM + 63) / 64 * 64, WIDE_V = (Io::VALUE_DIM + 63) / 64 * 64;
  // Scores are left unscaled where that keeps their order, which saves a multiply for each.
  constexpr bool UNSCALED = Io::RISING && !Io::ADDS_MASK;
  const f32 unit = UNSCALED ? io.scale() : 1, to_exponent = unit * LOG2_E;

  const idx tiles = (io.queries() + ROWS - 1) / ROWS;
  idx item, in_head;
  lg_head_and_tile(tile, io.batch() * io.heads(), tiles, item, in_head);
  const idx batch = item / io.heads(), head = item % io.heads(), key_head = head / (io.heads() / io.key_heads());
  const idx top = (tiles - 1 - in_head) * ROWS, bottom = lg_min(top + ROWS, io.queries()) - 1;
  const int warpgroup = Io::WARPGROUPS > 1 ? lg_warpgroup() : 0;
  const bool late = warpgroup > 0;
  const idx query = top + 64 * warpgroup + lg_my_row();

  lg_grid_dep_wait();
  const AttentionMask<Io> attn_mask(io, batch);
  const idx first = attn_mask.first_key(top), end = attn_mask.end_key(bottom);
  const idx count = lg_max(end - first + TILE - 1, 0) / TILE;

  const Tile<Mma, ROWS> queries{smem, 0};
  const auto keys = [=](idx step) { return Tile<Mma, TILE>{smem, 2 * (ROWS * WIDE_K + (int)((uidx)step % STAGES) * TILE * (WIDE_K + WIDE_V))}; };
  const auto values = [&](idx step) { return keys(step).from_column(WIDE_K); };
  const auto fetch = [&](idx step) {
    const idx key = first + step * TILE, before = key - TILE;
    if (step < count)
      lg_cp_async_tile<HEAD_DIM, WIDE_K, THREADS>(keys(step), io.k() + io.k(batch, key_head, key, 0), io.k_pitch(), end - key);
    if (0 < step && step <= count)
      lg_cp_async_tile<Io::VALUE_DIM, WIDE_V, THREADS>(values(step), io.v() + io.v(batch, key_head, before, 0), io.v_pitch(), end - before);
    lg_cp_async_commit();
  };
  lg_cp_async_tile<HEAD_DIM, WIDE_K, THREADS>(queries, io.q() + io.q(batch, head, top, 0), io.q_pitch(), io.queries() - top);
#pragma unroll
  for (int step = 0; step < STAGES; ++step) fetch(step);

  f32 scores[TILE / 2], out[WIDE_V / 2] = {};
  f32 row_max[2] = {-LG_INFINITY, -LG_INFINITY}, row_sum[2] = {}, decay[2];
  u32 p[TILE / 4];
  const auto score = [&](idx step) {
    lg_wgmma_fence<Mma>();
    lg_mma_ABt<HEAD_DIM>(scores, queries.from_row(64 * warpgroup), keys(step), false);
    lg_wgmma_commit<Mma>();
  };
  const auto add_pv = [&](idx step) {
    lg_wgmma_fence<Mma>();
    lg_mma_rs_AB(out, p, values(step));
    lg_wgmma_commit<Mma>();
  };
  // The online softmax: turns the scores into P, relative to the row max so far.
  const auto softmax = [&](idx step) {
    const idx start = first + step * TILE, key = start + lg_my_column();
    lg_fence_regs(scores);
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i)
      scores[i] = attn_mask.masked(UNSCALED ? scores[i] : scores[i] * io.scale(), head, query + i / 2 % 2 * 8, key + i / 4 * 8 + i % 2);
    if (start < attn_mask.first_key(bottom) || start + TILE > attn_mask.end_key(top + 64 * warpgroup)) {
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i) {
        const idx row = query + i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
        if ((Io::WINDOW && column < attn_mask.first_key(row) - key) || column >= attn_mask.end_key(row) - key) scores[i] = -LG_INFINITY;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // fmaxf passes over a NaN, but its P is NaN all the same.
      f32 maxima[2] = {row_max[half], row_max[half]}, sum[2] = {};
#pragma unroll
      for (int n = 0; n < TILE / 4; ++n) maxima[n % 2] = fmaxf(maxima[n % 2], scores[n / 2 * 4 + 2 * half + n % 2]);
      const f32 new_max = lg_reduce_warp<4>(fmaxf(maxima[0], maxima[1]), [](f32 a, f32 b) { return fmaxf(a, b); });
      const f32 base = new_max == -LG_INFINITY ? 0 : new_max;
      decay[half] = lg_exp2((row_max[half] - base) * to_exponent);
      row_max[half] = new_max;
      // One multiply-add would be quicker, but would overflow for huge scores.
#pragma unroll
      for (int n = 0; n < TILE / 4; ++n) {
        f32& x = scores[n / 2 * 4 + 2 * half + n % 2];
        x = lg_exp2((x - base) * to_exponent);
        sum[n % 2] += x;
      }
      row_sum[half] = fmaf(row_sum[half], decay[half], sum[0] + sum[1]);
    }
  };

  if (count > 0) {
    lg_cp_async_wait<Mma, STAGES - 1>();
    score(0);
    lg_wgmma_wait<Mma>();
    if (late) lg_cp_async_wait<Mma, STAGES - 2>();
    softmax(0);
    lg_narrow<Mma>(scores, p);
    for (idx step = 1; step < count; ++step) {
      lg_fence_regs(out), lg_fence_regs(p);
      if (!late) lg_cp_async_wait<Mma, STAGES - 2>();
      score(step);
      add_pv(step);
      fetch(step + STAGES - 1);
      lg_wgmma_wait<Mma>();
      if (late) lg_cp_async_wait<Mma, STAGES - 2>();
      lg_fence_regs(out), lg_fence_regs(p);
      softmax(step);
#pragma unroll
      for (int i = 0; i < WIDE_V / 2; ++i) out[i] *= decay[i / 2 % 2];
      lg_narrow<Mma>(scores, p);
    }
    lg_fence_regs(out), lg_fence_regs(p);
    if (!late) lg_cp_async_wait<Mma, STAGES - 2>();
    add_pv(count);
    lg_wgmma_wait<Mma>();
    lg_fence_regs(out), lg_fence_regs(p);
  }

  Epilogue<Mma, typename Io::Out0, ROWS, WIDE_V, THREADS> epilogue{smem, item, top, io.queries(), 0, Io::VALUE_DIM};
  epilogue.fetch(io);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const f32 sum = lg_reduce_warp<4>(row_sum[half], [](f32 a, f32 b) { return a + b; });
    row_sum[half] = sum == 0 ? 1 : sum;
    if constexpr (Io::STORES_LSE)
      if (threadIdx.x % 4 == 0 && query + 8 * half <= bottom) {
        lg_put<typename Io::Out1>(io, {row_max[half] == -LG_INFINITY ? 0 : row_max[half] * unit}, item, query + 8 * half);
        lg_put<typename Io::Out2>(io, {logf(row_sum[half])}, item, query + 8 * half);
      }
    row_sum[half] = 1 / row_sum[half];
  }
#pragma unroll
  for (int i = 0; i < WIDE_V / 2; ++i) out[i] *= row_sum[i / 2 % 2];
  epilogue.stage(out);
  if constexpr (Io::HAS_MASK || Io::CAUSAL || Io::WINDOW) {
    // A P of 0 does not stop a value that is not finite, which thus shows in every row.
    f32 zero = 0;
#pragma unroll
    for (int i = 0; i < WIDE_V / 2; i += 4) zero += fmaf(out[i], 0, out[i + 1] * 0);
    if (__any_sync(0xffffffff, zero != 0)) {
      __syncwarp();
      const int first_row = threadIdx.x / 32 * 16;
#pragma unroll 1
      for (int row = 0; row < 16 && top + first_row + row <= bottom; ++row) {
        // With a NaN among its own scores, a row is right as it is.
        if (isnan(__shfl_sync(0xffffffff, row < 8 ? row_sum[0] : row_sum[1], row % 8 * 4))) continue;
        redo_query(io, attn_mask, head, top + first_row + row, epilogue.staged_row(first_row + row));
      }
    }
  }
  epilogue.store(io);
}

}  // namespace lg::attention
