// Flash-Decoding on tensor cores: split-KV attention for up to 16 rows. split_kv.cuh says what a block takes.
//
// A warp keeps an online softmax over its part of the keys, 16 * SIXTEENS at a time. They go straight from memory to
// the registers of mma.sync, as a sum over channels or keys may take them in any order: four threads read 32 channels
// of a key, and eight read 64 of a value. The second GEMM is transposed, with the rows as its columns, since those come
// in eights. The next keys are asked for as soon as the last have been used.
//
// Requires: sm_80, and fp16/bf16.
#pragma once
#include "attention/split_kv.cuh"

namespace lg::decode_attention {

using namespace attention;

template <class Io>
LG_FN void run_mma(const Io& io, u32 tile, char* smem) {
  typedef typename Io::Dtype Dtype;
  constexpr int EIGHTS = (Io::ROWS + 7) / 8, SIXTEENS = Io::SIXTEENS, KEYS = 16 * SIXTEENS, WARPS = Io::THREADS / 32;
  constexpr int K_STEPS = (Io::HEAD_DIM + 31) / 32, V_STEPS = (Io::VALUE_DIM + 63) / 64;
  // The P of a masked key, which no other has.
  constexpr u32 MINUS_ZERO = 0x80000000;
  const SplitKv<Io> block(io, tile, smem);
  const int quad = threadIdx.x % 32 / 4, in_quad = threadIdx.x % 4;
  // The first keys go to different blocks, as they may be the only live ones.
  const idx offset = (threadIdx.x / 32 * block.splits() + block.split) * KEYS, stride = block.splits() * WARPS * KEYS;

  // A thread has one key of each eight for the first GEMM. For the second it has the two whose scores it has.
  u32 k[2 * SIXTEENS][K_STEPS][4] = {}, v[4 * SIXTEENS][V_STEPS][4] = {};
  const auto scored_key = [&](int n) { return n / 2 * 8 + 2 * in_quad + n % 2; };
  // If a step's keys lie in one page, that is looked up a step earlier, so that no fetch waits for it.
  constexpr bool ONE_PAGE = Io::PAGE_SIZE && Io::PAGE_SIZE % KEYS == 0;
  idx page = 0, next_page = 0;
  const auto page_of = [&](idx start) { return block.key_row(start, io.keys()).batch; };
  const auto row_of = [&](idx key, idx end) {
    if constexpr (ONE_PAGE) return Row{page, block.key_head, (idx)((uidx)lg_min(key, end - 1) % Io::PAGE_SIZE)};
    else return block.key_row(key, end);
  };
  const auto fetch_keys = [&](idx start, idx end) {
#pragma unroll
    for (int n = 0; n < 2 * SIXTEENS; ++n) {
      const Row row = row_of(start + 8 * n + quad, end);
#pragma unroll
      for (int i = 0; i < K_STEPS; ++i) load_words<K, 32 * K_STEPS>(io, row, 32 * i + 8 * in_quad, k[n][i]);
    }
  };
  const auto fetch_values = [&](idx start, idx end) {
#pragma unroll
    for (int n = 0; n < 4 * SIXTEENS; ++n) {
      const Row row = row_of(start + scored_key(n), end);
#pragma unroll
      for (int i = 0; i < V_STEPS; ++i) load_words<V, 64 * V_STEPS>(io, row, 64 * i + 8 * quad, v[n][i]);
    }
  };
  // The first keys are fetched before it is known whether they are live. A checked page table has no bad page.
  constexpr bool EAGER = Io::EAGER;
  if (!Io::INVARIANT) io.wait();
  if (EAGER && offset < io.keys()) {
    if (ONE_PAGE) page = page_of(offset), next_page = page_of(offset + stride);
    fetch_keys(offset, io.keys()), fetch_values(offset, io.keys());
  }
  if (Io::INVARIANT) io.wait();

  Query queries[EIGHTS];
  u32 q[2][K_STEPS][4] = {};
  const auto fetch_queries = [&](int i) {
#pragma unroll
    for (int e = 0; e < EIGHTS; ++e)
      load_words<Q, 32 * K_STEPS>(io, Row{block.batch, queries[e].head, queries[e].token}, 32 * i + 8 * in_quad, q[e][i]);
  };
#pragma unroll
  for (int e = 0; e < EIGHTS; ++e) queries[e] = block.query(8 * e + quad);
#pragma unroll
  for (int i = 0; i < K_STEPS; ++i)
    if (Io::KEEPS_Q) fetch_queries(i);

  const AttentionMask<Io> attn_mask(io, block.batch);
  // A window may start anywhere, and a step must not then cross a page.
  constexpr uidx ALIGNMENT = ONE_PAGE ? KEYS : 1;
  const idx first = (uidx)attn_mask.first_key(block.query(0).token) / ALIGNMENT * ALIGNMENT + offset;
  const idx end = attn_mask.end_key(block.query(Io::ROWS - 1).token);
  f32 user_mask[EIGHTS][4 * SIXTEENS];
  const auto fetch_mask = [&](idx start) {
#pragma unroll
    for (int e = 0; e < EIGHTS; ++e)
#pragma unroll
      for (int n = 0; n < 4 * SIXTEENS; ++n) user_mask[e][n] = attn_mask.user_mask(queries[e], start + scored_key(n));
  };
  if (!EAGER && first < end) {
    if (ONE_PAGE) page = page_of(first), next_page = page_of(first + stride);
    fetch_keys(first, end), fetch_values(first, end);
  }

  // out[i][w][e][2 * c + r] is channel 64 * i + 8 * quad + 2 * w + c of row 8 * e + 2 * in_quad + r.
  f32 row_max[2] = {-LG_INFINITY, -LG_INFINITY}, row_sum[EIGHTS] = {}, out[V_STEPS][4][EIGHTS][4] = {};
  for (idx start = first; start < end; start += stride) {
    const idx next = start + stride;
    if (ONE_PAGE) page = next_page, next_page = page_of(next + stride);
    fetch_mask(start);
    f32 products[2 * SIXTEENS][4] = {};
#pragma unroll
    for (int i = 0; i < K_STEPS; ++i)
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
        if (!Io::KEEPS_Q && w == 0) {
          // Otherwise the compiler would move the loads out of the loop.
          asm volatile("" ::: "memory");
          fetch_queries(i);
        }
        const u32 left[4] = {q[0][i][w], q[1][i][w], q[0][i][w + 1], q[1][i][w + 1]};
#pragma unroll
        for (int n = 0; n < 2 * SIXTEENS; ++n) lg_mma<Dtype>(products[n], left, k[n][i][w], k[n][i][w + 1]);
      }
    if (next < end) fetch_keys(next, end);

    f32 p[EIGHTS][4 * SIXTEENS];
    bool has_masked = false;
#pragma unroll
    for (int e = 0; e < EIGHTS; ++e) {
      f32 new_max = row_max[e];
#pragma unroll
      for (int n = 0; n < 4 * SIXTEENS; ++n) {
        const idx key = start + scored_key(n), token = queries[e].token;
        const bool is_met = (!Io::WINDOW || key >= attn_mask.first_key(token)) && key < attn_mask.end_key(token);
        p[e][n] = is_met ? attn_mask.score(products[n / 2][2 * e + n % 2], user_mask[e][n]) : -LG_INFINITY;
        // fmaxf passes over a NaN, but its P is NaN all the same.
        new_max = fmaxf(new_max, p[e][n]);
      }
      new_max = lg_reduce_warp<4>(new_max, [](f32 a, f32 b) { return fmaxf(a, b); });
      const f32 base = new_max == -LG_INFINITY ? 0 : new_max, decay = lg_exp2((row_max[e] - base) * LOG2_E);
      row_max[e] = new_max;
      row_sum[e] *= decay;
#pragma unroll
      for (f32& x : p[e]) {
        has_masked |= x == -LG_INFINITY;
        x = x == -LG_INFINITY ? __uint_as_float(MINUS_ZERO) : lg_exp2((x - base) * LOG2_E);
        row_sum[e] += x;
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const f32 of_row = __shfl_sync(WARP, decay, 4 * (2 * in_quad + r));
#pragma unroll
        for (int i = 0; i < 4 * V_STEPS; ++i) out[i / 4][i % 4][e][r] *= of_row, out[i / 4][i % 4][e][2 + r] *= of_row;
      }
    }

    // A P of 0 would not stop a value that is not finite.
    u32 zeros = 0;
    if (__any_sync(WARP, has_masked)) {
#pragma unroll
      for (int i = 0; i < 16 * SIXTEENS * V_STEPS; ++i)
        asm("fma.rn.%3x2 %0, %1, %2, %0;" : "+r"(zeros) : "r"(v[i / 4 / V_STEPS][i / 4 % V_STEPS][i % 4]), "r"(0), "C"(Dtype::PTX));
      zeros = __any_sync(WARP, zeros & 0x7fff7fff);
    }
    if (zeros == 0) {
#pragma unroll
      for (int s = 0; s < SIXTEENS; ++s) {
        u32 right[EIGHTS][2];
#pragma unroll
        for (int e = 0; e < EIGHTS; ++e) lg_narrow<Dtype>({p[e][4 * s], p[e][4 * s + 1], p[e][4 * s + 2], p[e][4 * s + 3]}, right[e]);
#pragma unroll
        for (int i = 0; i < 4 * V_STEPS; ++i) {
          const auto pair = [&](int n, u32 halves) { return __byte_perm(v[4 * s + n][i / 4][i % 4], v[4 * s + n + 1][i / 4][i % 4], halves); };
          const u32 left[4] = {pair(0, 0x5410), pair(0, 0x7632), pair(2, 0x5410), pair(2, 0x7632)};
#pragma unroll
          for (int e = 0; e < EIGHTS; ++e) lg_mma<Dtype>(out[i / 4][i % 4][e], left, right[e][0], right[e][1]);
        }
      }
    } else {
#pragma unroll 1
      for (int key = 0; key < KEYS && start + key < end; ++key) {
        const Row row = block.key_row(start + key, end);
#pragma unroll
        for (int e = 0; e < EIGHTS; ++e) {
          f32 held = 0;
#pragma unroll
          for (int n = 0; n < 4 * SIXTEENS; ++n) held = scored_key(n) == key ? p[e][n] : held;
          const f32 weights[2] = {__shfl_sync(WARP, held, 8 * in_quad + key % 8 / 2), __shfl_sync(WARP, held, 8 * in_quad + 4 + key % 8 / 2)};
#pragma unroll
          for (int i = 0; i < V_STEPS; ++i) {
            const auto value = load_channels<V, 8, 64 * V_STEPS>(io, row, 64 * i + 8 * quad);
#pragma unroll
            for (int n = 0; n < 16; ++n) {
              f32& sum = out[i][n / 4][e][n % 4];
              if (__float_as_uint(weights[n % 2]) != MINUS_ZERO) sum = fmaf(weights[n % 2], Dtype::widen(value.at[n / 2]), sum);
            }
          }
        }
      }
    }
    if (next < end) fetch_values(next, end);
  }

#pragma unroll
  for (int e = 0; e < EIGHTS; ++e) {
    const f32 sum = lg_reduce_warp<4>(row_sum[e], [](f32 a, f32 b) { return a + b; });
    if (in_quad == 0 && 8 * e + quad < Io::ROWS) block.of_warp(8 * e + quad).row_max = row_max[e], block.of_warp(8 * e + quad).row_sum = sum;
#pragma unroll
    for (int n = 0; n < 16 * V_STEPS; ++n) {
      const int row = 8 * e + 2 * in_quad + n % 2, channel = n / 16 * 64 + 8 * quad + n % 16 / 2;
      if (row < Io::ROWS && channel < Io::VALUE_DIM) block.of_warp(row).out[channel] = out[n / 16][n / 4 % 4][e][n % 4];
    }
  }
  block.merge_and_store();
}

}  // namespace lg::decode_attention
