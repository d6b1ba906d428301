// Flash-Decoding (split-KV) on tensor cores, for a few queries with very large heads. If the keys are
// also the values (SAME), as in MLA, they are read once.
//
// A cluster of KV_SPLITS blocks takes the ROWS queries that share a key head. Its blocks take tiles of 16
// keys in turn, and a block's eight warps divide the channels. For each eight queries, one warp adds up
// the parts of their scores and keeps their online softmax. The GEMMs are transposed, with the
// queries as columns, since those come in eights rather than sixteens.
//
// Step j has the scores of tile j, the softmax of tile j - 1 and the values of tile j - 2, so it needs only one barrier.
// TMA fills its stage with those keys and values. If they are the SAME, a stage is kept for two more steps instead.
//
// Requires: sm_90, fp16/bf16, no key masked, at most 32 ROWS, and a HEAD_DIM that is a multiple of 128.
#pragma once
#include "attention/softmax.cuh"
#include "common/mma.cuh"
#include "common/smem_tile.cuh"
#include "common/tma.cuh"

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
  // The first warps start the copies, and the last keep the softmaxes.
  static constexpr int COPIERS = 2;
  // P stays below 2 to this power. The max that it is relative to lags by so much, so that results are seldom rescaled.
  static constexpr f32 LAG = 8;

  // What the warps tell each other of a tile. Two follow the stages, and then come the stages' barriers.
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
  const int owned = WARPS - 1 - warp;
  f32 row_max = -LG_INFINITY, row_sum = 0;

  // The warps take 16 channels in turn, so that a thread has the same place in every other atom.
  LG_FN int channel(int s) const { return 16 * (s * WARPS + warp); }
  LG_FN Tile<Mma, TILE> keys(idx step) const { return {smem, (int)((uidx)step % Io::STAGES) * STAGE_BYTES}; }
  LG_FN Tile<Mma, TILE> values(idx step) const { return Io::SAME ? keys(step) : keys(step + 2).from_column(HEAD_DIM); }
  LG_FN Exchange& exchange(idx step) const { return ((Exchange*)(smem + Io::STAGES * STAGE_BYTES))[step & 1]; }
  LG_FN Mbarrier full(idx step) const {
    return Mbarrier{lg_shared_address(smem, Io::STAGES * STAGE_BYTES + 2 * sizeof(Exchange))}[(uidx)step % Io::STAGES];
  }

  // Starts to fill the stage of `step`, of `steps` that have keys. `key_at` gives a tile's first key.
  template <class KeyAt>
  LG_FN void fetch(const Io& io, idx item, idx step, idx steps, KeyAt key_at) const {
    const bool has_keys = step < steps, has_values = !Io::SAME && 2 <= step && step < steps + 2;
    const int copier = __shfl_sync(0xffffffff, warp, 0);
    if (copier >= COPIERS || (Io::SAME && !has_keys) || !lg_elect_one()) return;
    const idx batch = item / io.key_heads(), head = item % io.key_heads();
    full(step).arrive_expect((has_keys + has_values) * 2 * TILE * HEAD_DIM / COPIERS);
#pragma unroll
    for (int n = 0; n < HEAD_DIM / 64; n += COPIERS) {
      const u32 atom = n + copier, channel = 64 * atom;
      const auto to = [&](Tile<Mma, TILE> tile) { return TmaTarget{lg_shared_address(smem, tile.start + atom * TILE * 128), full(step)}; };
      if (has_keys) io.copy_k(to(keys(step)), batch, head, key_at(step), channel);
      if (has_values) io.copy_v(to(values(step - 2)), batch, head, key_at(step - 2), channel);
    }
  }

  LG_FN void begin(const Io& io, idx item) {
#pragma unroll
    for (int n = 0; n < EIGHTS; ++n)
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) {
        typename Mma::Element pair[2];
        io.load_q(item, min(8 * n + line, Io::ROWS - 1), channel(i / 2) / 2 + i % 2 * 4 + quarter, pair);
        memcpy(&q[n][i / 2][i % 2], pair, sizeof pair);
      }
  }

  // Gives `use` each 16 of the warp's channels of a tile, and loads the next ones meanwhile.
  template <bool TRANSPOSED, class Use>
  LG_FN void for_each_fragment(Tile<Mma, TILE> tile, Use use) const {
    constexpr int AHEAD = 2;
    const Tile<Mma, TILE> own = tile.from_column(16 * warp);
    u32 left[STEPS][4];
#pragma unroll
    for (int s = 0; s < STEPS + AHEAD; ++s) {
      if (s < STEPS) lg_ldmatrix_tile<TRANSPOSED, !TRANSPOSED>(left[s], own.from_column(16 * WARPS * s), 0, warp % 4 * 2);
      if (s >= AHEAD) use(s - AHEAD, left[s - AHEAD]);
    }
  }

  // Leaves the warp's part of each score in shared memory, with key k + 8 beside key k.
  LG_FN void score(idx step) const {
    f32 acc[EIGHTS][4] = {};
    for_each_fragment<false>(keys(step), [&](int s, const u32 (&left)[4]) {
#pragma unroll
      for (int n = 0; n < EIGHTS; ++n) lg_mma<Mma>(acc[n], left, q[n][s][0], q[n][s][1]);
    });
#pragma unroll
    for (int n = 0; n < EIGHTS; ++n)
#pragma unroll
      for (int e = 0; e < 2; ++e) ((float2*)exchange(step).parts[warp][8 * n + 2 * quarter + e])[line] = make_float2(acc[n][e], acc[n][e + 2]);
  }

  // Leaves there P for the first `live` keys, relative to the row max so far.
  LG_FN void softmax(idx step, f32 scale, idx live) {
    if (owned >= EIGHTS) return;
    f32 x[4] = {}, new_max = row_max;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      const float4 part = exchange(step).parts[w][8 * owned + line][quarter];
      x[0] += part.x, x[2] += part.y, x[1] += part.z, x[3] += part.w;
    }
    // fmaxf passes over a NaN, but its P is NaN all the same.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      x[i] = 2 * quarter + i % 2 + i / 2 * 8 < live ? x[i] * scale : -LG_INFINITY;
      new_max = fmaxf(new_max, x[i]);
    }
    new_max = lg_reduce_warp<4>(new_max, [](f32 a, f32 b) { return fmaxf(a, b); });
    const bool has_grown = (new_max - row_max) * LOG2_E > LAG;
    new_max = has_grown ? new_max : row_max;
    const f32 decay = has_grown ? exp_below(row_max, new_max) : 1;
    row_max = new_max, row_sum *= decay;
#pragma unroll
    for (f32& each : x) row_sum += each = exp_below(each, new_max);
    u32 pairs[2];
    lg_narrow<Mma>(x, pairs);
    exchange(step).p[owned][threadIdx.x % 32] = make_uint2(pairs[0], pairs[1]);
    if (quarter == 0) exchange(step).decays[8 * owned + line] = decay;
  }
  static LG_FN f32 exp_below(f32 score, f32 row_max) { return lg_exp2((score - (row_max == -LG_INFINITY ? 0 : row_max)) * LOG2_E); }

  LG_FN void add_pv(idx step) {
    const Exchange& given = exchange(step);
    uint2 p[EIGHTS];
#pragma unroll
    for (int n = 0; n < EIGHTS; ++n) p[n] = given.p[n][threadIdx.x % 32];
    attention::rarely(__any_sync(0xffffffff, given.decays[threadIdx.x % 32 % (8 * EIGHTS)] != 1), [&] {
#pragma unroll
      for (int n = 0; n < EIGHTS; ++n) {
        const float2 decays = ((const float2*)given.decays)[4 * n + quarter];
#pragma unroll
        for (int i = 0; i < 4 * STEPS; ++i) out[n][i / 4][i % 4] *= i % 2 ? decays.y : decays.x;
      }
    });
    for_each_fragment<true>(values(step), [&](int s, const u32 (&left)[4]) {
#pragma unroll
      for (int n = 0; n < EIGHTS; ++n) lg_mma<Mma>(out[n][s], left, p[n].x, p[n].y);
    });
  }

  LG_FN f32* result(int query) const { return (f32*)smem + query * PITCH; }
  LG_FN void publish() const {
#pragma unroll
    for (int n = 0; n < EIGHTS; ++n)
#pragma unroll
      for (int s = 0; s < STEPS; ++s)
#pragma unroll
        for (int i = 0; i < 4; ++i) result(8 * n + 2 * quarter + i % 2)[channel(s) + line + i / 2 * 8] = out[n][s][i];
    const f32 sum = lg_reduce_warp<4>(row_sum, [](f32 a, f32 b) { return a + b; });
    if (owned < EIGHTS && quarter == 0) *(float2*)(result(8 * owned + line) + HEAD_DIM) = make_float2(row_max, sum);
  }

  // Joins the blocks' results, of which this one stores its part. A BATCH of loads is in flight at once.
  LG_FN void merge(const Io& io, idx item, u32 split) const {
    typedef typename Io::Out0 Out;
    constexpr int KV_SPLITS = Io::KV_SPLITS, WIDTH = Out::WIDTH, VECS = HEAD_DIM / WIDTH, APART = KV_SPLITS * THREADS;
    constexpr int ITEMS = (Io::ROWS * VECS + APART - 1) / APART, MOST = 28 / KV_SPLITS, BATCH = ITEMS < MOST ? ITEMS : MOST;
#pragma unroll 1
    for (int first = split * THREADS + threadIdx.x; first < Io::ROWS * VECS; first += BATCH * APART) {
      Pack<f32, 2> summaries[BATCH][KV_SPLITS];
      Pack<f32, WIDTH> channels[BATCH][KV_SPLITS];
#pragma unroll
      for (int n = 0; n < BATCH; ++n)
#pragma unroll
        for (int b = 0; b < KV_SPLITS; ++b) {
          const u32 at = min(first + n * APART, Io::ROWS * VECS - 1);
          const f32* theirs = lg_in_block(result(at / VECS), b);
          summaries[n][b] = lg_load<f32, 2>(theirs + HEAD_DIM), channels[n][b] = lg_load<f32, WIDTH>(theirs + at % VECS * WIDTH);
        }
#pragma unroll
      for (int n = 0; n < BATCH; ++n) {
        f32 new_max = -LG_INFINITY, sum = 0, mixed[WIDTH] = {};
#pragma unroll
        for (int b = 0; b < KV_SPLITS; ++b) new_max = fmaxf(new_max, summaries[n][b].at[0]);
#pragma unroll
        for (int b = 0; b < KV_SPLITS; ++b) {
          const f32 factor = exp_below(summaries[n][b].at[0], new_max);
          sum = fmaf(factor, summaries[n][b].at[1], sum);
#pragma unroll
          for (int i = 0; i < WIDTH; ++i) mixed[i] = fmaf(factor, channels[n][b].at[i], mixed[i]);
        }
        const f32 inverse = sum == 0 ? 1 : __fdividef(1, sum);
#pragma unroll
        for (f32& x : mixed) x *= inverse;
        if (const u32 at = first + n * APART; at < Io::ROWS * VECS) lg_put<Out>(io, mixed, item, at / VECS, at % VECS);
      }
    }
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Mma Mma;
  typedef Wide<Io> My;
  constexpr int TILE = My::TILE, STAGES = Io::STAGES, KV_SPLITS = Io::KV_SPLITS, AHEAD = STAGES - (Io::SAME ? 3 : 1);
  const idx item = tile / KV_SPLITS, split = tile % KV_SPLITS, steps = ((io.keys() + TILE - 1) / TILE + KV_SPLITS - 1 - split) / KV_SPLITS;
  const auto key_at = [=](idx step) { return (step * KV_SPLITS + split) * TILE; };
  My my{smem};
  if (threadIdx.x == 0) {
    io.prefetch_maps();
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) my.full(stage).init(My::COPIERS);
    lg_mbarrier_init_fence();
  }
  __syncthreads();
  if (!Io::INVARIANT) lg_grid_dep_wait();
#pragma unroll 1
  for (int step = 0; step < AHEAD; ++step) my.fetch(io, item, step, steps, key_at);
  if (Io::INVARIANT) lg_grid_dep_wait();

  my.begin(io, item);
  for (idx step = 0; step < steps + 2; ++step) {
    my.fetch(io, item, step + AHEAD, steps, key_at);
    if (0 < step && step <= steps) my.softmax(step - 1, io.scale(), io.keys() - key_at(step - 1));
    if (!Io::SAME || step < steps) my.full(step).wait((uidx)step / STAGES % 2);
    if (step >= 2) my.add_pv(step - 2);
    if (step < steps) my.score(step);
    __syncthreads();
  }

  my.publish();
  lg_sync_cluster();
  my.merge(io, item, tile % Io::KV_SPLITS);
  // A block's shared memory goes when it ends.
  lg_sync_cluster();
}

}  // namespace lg::wide_attention
