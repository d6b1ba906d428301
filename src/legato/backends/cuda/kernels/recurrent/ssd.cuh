// Mamba-2's chunked SSD algorithm on tensor cores: what its kernels share.
//
// With G the cumulative sum of dt * A in a chunk, since = exp(G), until = exp(G[-1] - G), and S the state before it:
//
//   scores[i, j] = C[i] . B[j] * exp(G[i] - G[j]) * dt[j] for j <= i
//   y = since * C S' + scores x + D * x          S <- since[-1] * S + (until * dt * x)' B
//
// Requires: sm_80, bf16, and HEAD_DIM and STATE_DIM that are multiples of 8, with STATE_DIM up to WIDE.
#pragma once
#include "common/tiles.cuh"
#include "recurrent/state_space.cuh"

namespace lg::ssd {
using namespace state_space;

// The tokens of a chunk, and the channels in a part of a head. A thread has ACC accumulators of such a square.
constexpr int SIDE = 64, ACC = SIDE / 2, PAIRS = ACC / 2, TILE_BYTES = SIDE * 128, WARPGROUP = 128;
// The rows of a chunk's factors. The first two come from memory. LOG is G in units of log 2.
enum Factor { LOG, DT, SINCE, WEIGHT, FACTORS };
constexpr int FACTOR_BYTES = FACTORS * SIDE * 4;
// Two to this power is 0, and a larger sum would only lose the differences within it.
constexpr f32 MIN_LOG = -127;

LG_FN int my_warp() { return threadIdx.x / 32 % 4; }
// Where pair p of a thread's accumulators lies. Its second is in the next column.
LG_FN int pair_row(int p) { return lg_my_row() + p % 2 * 8; }
LG_FN int pair_column(int p) { return lg_my_column() + p / 2 * 8; }

struct Factors {
  f32 at[FACTORS][SIDE];

  template <class Io>
  LG_FN void fetch(const Io& io, idx slot, int head) {
    const int vec = threadIdx.x;
    if (vec < 2 * SIDE / 4) lg_cp_async(lg_shared_address((char*)at, 16 * vec), io.factors() + io.factors(slot, head, vec / 16, vec % 16 * 4), true);
  }
  LG_FN float2 of_columns(Factor which, int p) const { return *(const float2*)&at[which][pair_column(p)]; }
  LG_FN f32 since(int token) const { return lg_approx_exp2(at[LOG][token]); }
  LG_FN f32 until(int token) const { return lg_approx_exp2(at[LOG][SIDE - 1] - at[LOG][token]); }
};

// The channels of a head that one block or step takes.
template <class Io>
struct Part {
  static constexpr int COUNT = (Io::HEAD_DIM + SIDE - 1) / SIDE;
  int head, number;

  LG_FN explicit Part(int n) : head(n / COUNT), number(n % COUNT) {}
  LG_FN int first() const { return number * SIDE; }
  LG_FN bool has(int channel) const { return Io::HEAD_DIM % SIDE == 0 || first() + channel < Io::HEAD_DIM; }
  // Starts to fill a tile with them, from an array that is shaped as x.
  template <int THREADS, class Mma>
  LG_FN void fetch(Tile<Mma, SIDE> tile, const typename Mma::Element* from, idx pitch, Chunk at) const {
    lg_cp_async_tile<SIDE, SIDE, THREADS>(tile, from, pitch, has(threadIdx.x % 8 * 8) ? at.tokens : 0);
  }
};

template <class Mma>
LG_FN float2 widen_pair(u32 pair) { return {Mma::widen((u16)pair), Mma::widen((u16)(pair >> 16))}; }

template <class Mma>
LG_FN void widen_vector(uint4 vector, f32 (&out)[8]) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    const float2 pair = widen_pair<Mma>(words[w]);
    out[2 * w] = pair.x, out[2 * w + 1] = pair.y;
  }
}

// Reads a square tile, or its transpose, in the layout of accumulators and of an MMA's A operand.
template <bool TRANSPOSED, class Mma>
LG_FN void load_pairs(u32 (&pairs)[PAIRS], Tile<Mma, SIDE> tile) {
#pragma unroll
  for (int k = 0; k < PAIRS / 4; ++k) {
    u32(&four)[4] = *(u32(*)[4])(pairs + 4 * k);
    if constexpr (TRANSPOSED) lg_ldmatrix_tile<true, false>(four, tile, 16 * k, 2 * my_warp());
    else lg_ldmatrix_tile<false, true>(four, tile, 16 * my_warp(), 2 * k);
  }
}

// The inverse. A warp writes only what it would read.
template <bool TRANSPOSED, class Mma, int COUNT>
LG_FN void store_pairs(Tile<Mma, SIDE> tile, const u32 (&pairs)[COUNT]) {
  const int lane = threadIdx.x % 32;
  const auto place = [=](int p, int row) {
    return TRANSPOSED ? tile.from_row(p / 2 * 8).vec(row, 2 * my_warp() + p % 2) : tile.from_row(16 * my_warp() + p % 2 * 8).vec(row, p / 2);
  };
#pragma unroll
  for (int p = 0; p < COUNT; p += Mma::ASYNC ? 4 : 1) {
    if constexpr (Mma::ASYNC) {
      static constexpr char PLAIN[] = "", TRANS[] = ".trans";
      asm volatile("stmatrix.sync.aligned.m8n8.x4%5.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(lg_shared_address(tile.smem, place(p + lane / 8, lane % 8))),
                   "r"(pairs[p]), "r"(pairs[p + 1]), "r"(pairs[p + 2]), "r"(pairs[p + 3]), "C"(TRANSPOSED ? TRANS : PLAIN) : "memory");
    } else {
      u32 pair = pairs[p];
      if (TRANSPOSED) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
      *(u32*)(tile.smem + place(p, lane / 4) + lane % 4 * 4) = pair;
    }
  }
}

}  // namespace lg::ssd
