// What the fused kernels of the gated delta rule do with tiles of a chunk's 64 tokens.
//
// Requires: sm_90.
#pragma once
#include "recurrent/delta_chunk.cuh"

namespace lg::delta {

LG_FN int lg_my_warp() { return __shfl_sync(0xffffffff, threadIdx.x / 32 % 4, 0); }
// threadIdx.x, such that what derives from it is not computed before a loop and kept in registers.
LG_FN u32 lg_fresh_thread() {
  u32 x = threadIdx.x;
  asm volatile("" : "+r"(x));
  return x;
}
LG_FN void lg_fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
LG_FN void lg_sync_warpgroup() { lg_named_barrier<128>(1 + threadIdx.x / 128); }

// The reverse of lg_ldmatrix_tile<TRANSPOSED, !TRANSPOSED>: it stores 16 by 16 of an A operand, or their transpose.
template <bool TRANSPOSED, class Mma>
LG_FN void lg_stmatrix_tile(Tile<Mma, CHUNK> tile, int row, int vec, const u32* pairs) {
  const int lane = threadIdx.x % 32, first = lane / 8 % 2, second = lane / 16;
  const int at = tile.from_row(row + 8 * (TRANSPOSED ? second : first)).vec(lane % 8, vec + (TRANSPOSED ? first : second));
  const u32 to = lg_shared_address(tile.smem, at);
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(to), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                 ::"r"(to), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}

// The reverse of lg_take.
template <bool TRANSPOSED, class Mma>
LG_FN void lg_give(Tile<Mma, CHUNK> tile, const u32 (&pairs)[CHUNK / 4]) {
  const int warp = threadIdx.x / 32 % 4;
#pragma unroll
  for (int k = 0; k < CHUNK / 16; ++k)
    lg_stmatrix_tile<TRANSPOSED>(tile, TRANSPOSED ? 16 * k : 16 * warp, TRANSPOSED ? 2 * warp : 2 * k, &pairs[4 * k]);
}

// Eight of any TEAM neighbouring threads have a row of an atom, so a thread has the same vector of every few rows.
template <int TEAM>
struct RowVectors {
  static constexpr int APART = TEAM / 8, COUNT = CHUNK / APART;
  u32 thread;

  LG_FN int vec() const { return thread % 8; }
  LG_FN int row(int i) const { return thread % TEAM / 8 + i * APART; }
  template <class Mma>
  LG_FN int place(Tile<Mma, CHUNK> tile, int i) const { return tile.vec(row(0), vec()) + i * APART * 128; }

  // Starts to fill an atom from `rows` rows of `columns`, and the rest with zeros.
  template <class Mma>
  LG_FN void fetch(Tile<Mma, CHUNK> tile, const typename Mma::Element* first, idx pitch, idx rows, int columns) const {
    first += row(0) * pitch + vec() * Mma::VEC;
    asm("" : "+l"(first));  // The rows are then offsets from one address.
    const idx left = vec() * Mma::VEC < columns ? rows - row(0) : 0;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) lg_cp_async(lg_shared_address(tile.smem, place(tile, i)), first + i * APART * pitch, i * APART < left);
  }
};

template <class Mma>
LG_FN void lg_read_vector(f32 (&values)[8], const char* from) {
  const auto pairs = lg_load<u32, 4>((const u32*)from);
#pragma unroll
  for (int e = 0; e < 8; ++e) values[e] = lg_half_of<Mma>(pairs.at[e / 2], e % 2);
}

}  // namespace lg::delta
