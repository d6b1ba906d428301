// The chunked gated delta rule (Gated DeltaNet): what its kernels share.
// ops/nn/recurrent/gated_delta_chunked.py has the mathematics.
//
// A warpgroup's accumulators have 64 rows.
//
// Requires: fp16/bf16, chunks of 64, and KEY_DIM and VALUE_DIM that are multiples of 8, with KEY_DIM up to WIDE.
#pragma once
#include "common/tiles.cuh"

namespace lg::delta {

enum Factor : int { SINCE, UNTIL, BETA, HIGH, LOW, FACTORS };
constexpr int CHUNK = 64, THREADS = 128, TILE_BYTES = CHUNK * 128, FACTOR_BYTES = FACTORS * CHUNK * 4;

// Where an accumulator lies among its 64 rows and its columns.
LG_FN int lg_row_of(int i) { return lg_my_row() + i / 2 % 2 * 8; }
LG_FN int lg_column_of(int i) { return lg_my_column() + i / 4 * 8 + i % 2; }

struct Chunk {
  idx batch, head, number;
  LG_FN idx first() const { return number * CHUNK; }
};

// A chunk's factors in shared memory.
struct Factors {
  char* smem;
  int start;

  template <class Io>
  LG_FN void fetch(const Io& io, Chunk at) const {
    constexpr int VECS = CHUNK / 4;
    const f32* from = io.factors() + io.factors(at.batch, at.head, at.number, threadIdx.x / VECS, threadIdx.x % VECS * 4);
    if (threadIdx.x < FACTORS * VECS) lg_cp_async(lg_shared_address(smem, start + 16 * threadIdx.x), from, true);
  }
  LG_FN f32 of(Factor which, int token) const { return ((const f32*)(smem + start))[which * CHUNK + token]; }
  LG_FN f32 of_row(Factor which, int i) const { return of(which, lg_row_of(i)); }
  LG_FN f32 of_column(Factor which, int i) const {
    const float2 pair = ((const float2*)(smem + start))[(which * CHUNK + lg_column_of(i & ~1)) / 2];
    return i % 2 ? pair.y : pair.x;
  }
  // `x` times the decay between the tokens of accumulator i, or 0 unless the row is `gap` or more after the
  // column. With TRANSPOSED the two change places.
  template <bool TRANSPOSED = false>
  LG_FN f32 decayed(f32 x, int i, int gap) const {
    const f32 span = (of_row(HIGH, i) - of_column(HIGH, i)) + (of_row(LOW, i) - of_column(LOW, i));
    const int later = lg_row_of(i) - lg_column_of(i);
    // Choosing the product instead would make a branch of each accumulator.
    const bool live = (TRANSPOSED ? -later : later) >= gap;
    return (live ? x : 0) * lg_approx_exp_f32(live ? (TRANSPOSED ? -span : span) : 0);
  }
};

// Starts to fill two tiles, one after the other, with a chunk's queries and keys.
template <class Io, class Mma>
LG_FN void lg_fetch_queries_and_keys(const Io& io, Tile<Mma, CHUNK> queries, Chunk at) {
  const idx head = at.head / Io::HEADS_PER_KEY, first = at.first(), left = io.tokens() - first;
  lg_cp_async_tile<Io::KEY_DIM, Io::WIDE, THREADS>(queries, io.q() + io.q(at.batch, first, head, 0), io.q_pitch(), left);
  lg_cp_async_tile<Io::KEY_DIM, Io::WIDE, THREADS>(queries.from_column(Io::WIDE), io.k() + io.k(at.batch, first, head, 0), io.k_pitch(), left);
}

// Starts to fill a tile with 64 channels, from `channel`, of a chunk of an array that is shaped as the values.
template <class Io, class Mma>
LG_FN void lg_fetch_values(const Io& io, Tile<Mma, CHUNK> tile, const typename Mma::Element* first, idx pitch, Chunk at, int channel) {
  const bool live = channel + threadIdx.x % 8 * Mma::VEC < Io::VALUE_DIM;
  lg_cp_async_tile<CHUNK, CHUNK, THREADS>(tile, first, pitch, live ? io.tokens() - at.first() : 0);
}

// A tile, or its transpose, as the A operand of an MMA.
template <bool TRANSPOSED, class Mma>
LG_FN void lg_take(u32 (&pairs)[CHUNK / 4], Tile<Mma, CHUNK> tile) {
  const int warp = threadIdx.x / 32 % 4;
#pragma unroll
  for (int k = 0; k < CHUNK / 16; ++k)
    lg_ldmatrix_tile<TRANSPOSED, !TRANSPOSED>(*(u32(*)[4])&pairs[4 * k], tile, TRANSPOSED ? 16 * k : 16 * warp, TRANSPOSED ? 2 * warp : 2 * k);
}

template <class Mma>
LG_FN f32 lg_half_of(u32 pair, int which) { return Mma::widen((u16)(pair >> 16 * which)); }

// Times 0, a finite number is 0 and any other NaN.
template <class Mma>
LG_FN bool lg_all_finite(const u32 (&pairs)[CHUNK / 4]) {
  u32 zeros[4] = {};
#pragma unroll
  for (int p = 0; p < CHUNK / 4; ++p) asm("fma.rn.%3x2 %0, %1, %2, %0;" : "+r"(zeros[p % 4]) : "r"(pairs[p]), "r"(0), "C"(Mma::PTX));
  return (zeros[0] | zeros[1] | zeros[2] | zeros[3]) == 0;
}

// Sets to 0 what is not finite in `pairs`, [channel, token], before a GEMM with a triangle: its
// zeros would carry a NaN to earlier tokens. `first` falls to the least such token of this thread, in
// each of its two rows.
template <class Mma>
LG_FN void lg_take_out_non_finite(u32 (&pairs)[CHUNK / 4], int (&first)[2]) {
  if (lg_all_finite<Mma>(pairs)) return;
#pragma unroll
  for (int i = 0; i < CHUNK / 2; ++i)
    if (!isfinite(lg_half_of<Mma>(pairs[i / 2], i % 2))) {
      pairs[i / 2] &= 0xffff0000 >> i % 2 * 16;
      first[i / 2 % 2] = min(first[i / 2 % 2], lg_column_of(i));
    }
}

// What was taken out spoils its channel of the outputs from its token on, and of the state.
template <int COUNT>
LG_FN void lg_put_back_non_finite(f32 (&outputs)[CHUNK / 2], f32 (&state)[COUNT], int (&first)[2]) {
  if (!__any_sync(0xffffffff, min(first[0], first[1]) < CHUNK)) return;
#pragma unroll
  for (int& token : first) token = lg_reduce_warp<4>(token, [](int a, int b) { return min(a, b); });
#pragma unroll
  for (int i = 0; i < CHUNK / 2; ++i) outputs[i] = lg_column_of(i) < first[i / 2 % 2] ? outputs[i] : LG_NAN;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) state[i] = first[i / 2 % 2] < CHUNK ? LG_NAN : state[i];
}

template <class Mma, class Issue, class... Arrays>
LG_FN void lg_multiply(Issue issue, Arrays&... registers) {
  lg_start_mmas<Mma>(issue, registers...);
  lg_finish_mmas<Mma>(registers...);
}

}  // namespace lg::delta
