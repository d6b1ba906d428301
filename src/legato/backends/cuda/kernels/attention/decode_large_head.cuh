// Flash-Decoding (split-KV) on tensor cores, for a few queries with very large heads. If the keys are
// also the values (SAME), as in MLA, they are read once.
//
// A cluster of KV_SPLITS blocks takes the ROWS queries that share a key head. Its blocks take tiles of 16
// keys in turn, and a block's eight warps divide the channels. For each eight queries, one warp adds up
// the parts of their scores and keeps their online softmax. The GEMMs are transposed, with the
// queries as columns, since those come in eights rather than sixteens.
//
// Requires: sm_90, fp16/bf16, no key masked, at most 32 ROWS, and a HEAD_DIM that is a multiple of 128.
#pragma once
#include "attention/mask.cuh"
#include "common/mma.cuh"
#include "common/smem_tile.cuh"

namespace lg::wide_attention {

template <class Io>
struct Wide {
  typedef typename Io::Mma Mma;
  static constexpr int TILE = 16, HEAD_DIM = Io::HEAD_DIM, WARPS = 8, THREADS = 32 * WARPS;
  // Queries come in EIGHTS, and a warp's channels in STEPS of 16.
  static constexpr int EIGHTS = (Io::ROWS + 7) / 8, STEPS = HEAD_DIM / WARPS / 16;
  // A block's result in shared memory: for each query its channels, and then its row max and row sum.
  static constexpr int PITCH = HEAD_DIM + 4;
  static constexpr int STAGE_BYTES = 2 * TILE * HEAD_DIM * (Io::SAME ? 1 : 2);

  // What the warps tell each other of a tile. It follows the stages.
  struct Exchange {
    float4 parts[WARPS][8 * EIGHTS][TILE / 4];
    uint2 p[EIGHTS][32];
    f32 decays[8 * EIGHTS];
  };

  char* const smem;
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  // `q` is for query 8 * n + line. `out` is for 8 * n + 2 * quarter, and the next.
  u32 q[EIGHTS][STEPS][2];
  f32 out[EIGHTS][STEPS][4] = {};
  // The last warps keep the softmaxes, since the first four start the copies meanwhile.
  const int owned = WARPS - 1 - warp;
  f32 row_max = -LG_INFINITY, row_sum = 0;

  LG_FN Tile<Mma, TILE> keys(idx step) const { return {smem, (int)((uidx)step % Io::STAGES) * STAGE_BYTES}; }
  LG_FN Tile<Mma, TILE> values(idx step) const { return keys(step).from_column(Io::SAME ? 0 : HEAD_DIM); }
  LG_FN Exchange& exchange() const { return *(Exchange*)(smem + Io::STAGES * STAGE_BYTES); }

  LG_FN void begin(const Io& io, idx item) {
#pragma unroll
    for (int n = 0; n < EIGHTS; ++n)
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) {
        typename Mma::Element pair[2];
        io.load_q(item, min(8 * n + line, Io::ROWS - 1), 4 * (2 * STEPS * warp + i) + quarter, pair);
        memcpy(&q[n][i / 2][i % 2], pair, sizeof pair);
      }
  }

  // Leaves the warp's part of each score in shared memory, with key k + 8 beside key k.
  LG_FN void score(Tile<Mma, TILE> tile) const {
    f32 acc[EIGHTS][2][4] = {};
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      u32 left[4];
      lg_ldmatrix_tile<false, true>(left, tile, 0, 2 * (STEPS * warp + s));
#pragma unroll
      for (int n = 0; n < EIGHTS; ++n) lg_mma<Mma>(acc[n][s % 2], left, q[n][s][0], q[n][s][1]);
    }
#pragma unroll
    for (int n = 0; n < EIGHTS; ++n)
#pragma unroll
      for (int e = 0; e < 2; ++e)
        ((float2*)exchange().parts[warp][8 * n + 2 * quarter + e])[line] =
            make_float2(acc[n][0][e] + acc[n][1][e], acc[n][0][e + 2] + acc[n][1][e + 2]);
  }

  // Leaves there P for the first `live` keys, relative to the row max so far.
  LG_FN void softmax(f32 scale, idx live) {
    if (owned >= EIGHTS) return;
    f32 x[4] = {}, new_max = row_max;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      const float4 part = exchange().parts[w][8 * owned + line][quarter];
      x[0] += part.x, x[2] += part.y, x[1] += part.z, x[3] += part.w;
    }
    // fmaxf passes over a NaN, but its P is NaN all the same.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = 2 * quarter + i % 2 + i / 2 * 8 < live ? x[i] * scale : -LG_INFINITY;
      new_max = fmaxf(new_max, x[i]);
    }
    new_max = lg_reduce_warp<4>(new_max, [](f32 a, f32 b) { return fmaxf(a, b); });
    const f32 decay = exp_below(row_max, new_max);
    row_max = new_max, row_sum *= decay;
#pragma unroll
    for (f32& each : x) row_sum += each = exp_below(each, new_max);
    u32 pairs[2];
    lg_narrow<Mma>(x, pairs);
    exchange().p[owned][threadIdx.x % 32] = make_uint2(pairs[0], pairs[1]);
    if (quarter == 0) exchange().decays[8 * owned + line] = decay;
  }
  static LG_FN f32 exp_below(f32 score, f32 row_max) { return lg_exp2((score - (row_max == -LG_INFINITY ? 0 : row_max)) * LOG2_E); }

  LG_FN void add_pv(Tile<Mma, TILE> tile) {
    uint2 p[EIGHTS];
    float2 decays[EIGHTS];
#pragma unroll
    for (int n = 0; n < EIGHTS; ++n)
      p[n] = exchange().p[n][threadIdx.x % 32], decays[n] = ((const float2*)exchange().decays)[4 * n + quarter];
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      u32 left[4];
      lg_ldmatrix_tile<true, false>(left, tile, 0, 2 * (STEPS * warp + s));
#pragma unroll
      for (int n = 0; n < EIGHTS; ++n) {
#pragma unroll
        for (int i = 0; i < 4; ++i) out[n][s][i] *= i % 2 ? decays[n].y : decays[n].x;
        lg_mma<Mma>(out[n][s], left, p[n].x, p[n].y);
      }
    }
  }

  LG_FN f32* result(int query) const { return (f32*)smem + query * PITCH; }
  LG_FN void publish() const {
#pragma unroll
    for (int n = 0; n < EIGHTS; ++n)
#pragma unroll
      for (int s = 0; s < STEPS; ++s)
#pragma unroll
        for (int i = 0; i < 4; ++i) result(8 * n + 2 * quarter + i % 2)[16 * (STEPS * warp + s) + line + i / 2 * 8] = out[n][s][i];
    const f32 sum = lg_reduce_warp<4>(row_sum, [](f32 a, f32 b) { return a + b; });
    if (owned < EIGHTS && quarter == 0) *(float2*)(result(8 * owned + line) + HEAD_DIM) = make_float2(row_max, sum);
  }

  // Joins the blocks' results, of which this one stores its part.
  LG_FN void merge(const Io& io, idx item, u32 split) const {
    typedef typename Io::Out0 Out;
    constexpr int KV_SPLITS = Io::KV_SPLITS, WIDTH = Out::WIDTH, VECS = HEAD_DIM / WIDTH;
    for (int at = split * THREADS + threadIdx.x; at < Io::ROWS * VECS; at += KV_SPLITS * THREADS) {
      const int query = at / VECS, vec = at % VECS;
      Pack<f32, 2> summaries[KV_SPLITS];
      Pack<f32, WIDTH> channels[KV_SPLITS];
      f32 new_max = -LG_INFINITY, sum = 0, mixed[WIDTH] = {};
#pragma unroll
      for (int b = 0; b < KV_SPLITS; ++b) {
        const f32* theirs = lg_in_block(result(query), b);
        summaries[b] = lg_load<f32, 2>(theirs + HEAD_DIM), channels[b] = lg_load<f32, WIDTH>(theirs + vec * WIDTH);
        new_max = fmaxf(new_max, summaries[b].at[0]);
      }
#pragma unroll
      for (int b = 0; b < KV_SPLITS; ++b) {
        const f32 factor = exp_below(summaries[b].at[0], new_max);
        sum = fmaf(factor, summaries[b].at[1], sum);
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) mixed[i] = fmaf(factor, channels[b].at[i], mixed[i]);
      }
      const f32 inverse = sum == 0 ? 1 : 1 / sum;
#pragma unroll
      for (f32& x : mixed) x *= inverse;
      lg_put<Out>(io, mixed, item, query, vec);
    }
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  typedef Wide<Io> My;
  constexpr int TILE = My::TILE, HEAD_DIM = Io::HEAD_DIM, STAGES = Io::STAGES;
  const idx item = tile / Io::KV_SPLITS, batch = item / io.key_heads(), head = item % io.key_heads();
  const auto key_at = [=](idx step) { return (step * Io::KV_SPLITS + (idx)(tile % Io::KV_SPLITS)) * TILE; };
  My my{smem};
  const auto fetch = [&](idx step) {
    if (const idx key = key_at(step), live = io.keys() - key; live > 0) {
      lg_cp_async_tile<HEAD_DIM, HEAD_DIM, My::THREADS>(my.keys(step), io.k() + io.k(batch, head, key, 0), io.k_pitch(), live);
      if (!Io::SAME) lg_cp_async_tile<HEAD_DIM, HEAD_DIM, My::THREADS>(my.values(step), io.v() + io.v(batch, head, key, 0), io.v_pitch(), live);
    }
    lg_cp_async_commit();
  };
  if (!Io::INVARIANT) lg_grid_dep_wait();
#pragma unroll
  for (int step = 0; step < STAGES - 1; ++step) fetch(step);
  if (Io::INVARIANT) lg_grid_dep_wait();

  my.begin(io, item);
  for (idx step = 0; key_at(step) < io.keys(); ++step) {
    lg_cp_async_wait<Mma, STAGES - 2>();
    my.score(my.keys(step));
    __syncthreads();
    fetch(step + STAGES - 1);
    my.softmax(io.scale(), io.keys() - key_at(step));
    __syncthreads();
    my.add_pv(my.values(step));
  }

  lg_cp_async_wait<Mma, 0>();
  my.publish();
  lg_sync_cluster();
  my.merge(io, item, tile % Io::KV_SPLITS);
  // A block's shared memory goes when it ends.
  lg_sync_cluster();
}

}  // namespace lg::wide_attention
