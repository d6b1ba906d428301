// The GEMMs of tiles.cuh by mma.sync, in which each warp multiplies its own 16 rows.
#pragma once
#include "common/mma.cuh"
#include "common/smem_tile.cuh"

// Step k of two vectors along K, which in `b` goes down the rows if TRANSPOSED.
template <bool TRANSPOSED, class T, int COUNT, int B>
LG_FN void lg_mma_step(f32 (&acc)[COUNT], const u32* left, Tile<MmaSync<T>, B> b, int k) {
#pragma unroll
  for (int n = 0; n < COUNT / 8; ++n) {
    u32 right[4];
    lg_ldmatrix_tile<TRANSPOSED, TRANSPOSED>(right, b, 16 * (TRANSPOSED ? k : n), 2 * (TRANSPOSED ? n : k));
    lg_mma<T>(&acc[8 * n], left, right[0], right[1]);
    lg_mma<T>(&acc[8 * n + 4], left, right[2], right[3]);
  }
}

template <int K, class T, int COUNT, int A, int B>
LG_FN void lg_mma_ABt(f32 (&acc)[COUNT], Tile<MmaSync<T>, A> a, Tile<MmaSync<T>, B> b, bool add) {
#pragma unroll
  for (f32& sum : acc) sum = add ? sum : 0;
#pragma unroll
  for (int k = 0; 2 * k * T::VEC < K; ++k) {
    u32 left[4];
    lg_ldmatrix_tile<false, true>(left, a, threadIdx.x / 32 % 4 * 16, 2 * k);
    lg_mma_step<false>(acc, left, b, k);
  }
}

template <class T, int COUNT, int PAIRS, int B>
LG_FN void lg_mma_rs_AB(f32 (&acc)[COUNT], const u32 (&pairs)[PAIRS], Tile<MmaSync<T>, B> b) {
#pragma unroll
  for (int k = 0; k < PAIRS / 4; ++k) lg_mma_step<true>(acc, &pairs[4 * k], b, k);
}

// For fp16/bf16 only.
template <int K, class T, int COUNT, int A, int B>
LG_FN void lg_mma_AtB(f32 (&acc)[COUNT], Tile<MmaSync<T>, A> a, Tile<MmaSync<T>, B> b) {
#pragma unroll
  for (int k = 0; k < K; k += 16) {
    u32 left[4];
    lg_ldmatrix_tile<true, false>(left, a, k, threadIdx.x / 32 % 4 * 2);
    lg_mma_rs_AB(acc, left, b.from_row(k));
  }
}

template <class T, int COUNT, int PAIRS, int B>
LG_FN void lg_mma_rs_ABt(f32 (&acc)[COUNT], const u32 (&pairs)[PAIRS], Tile<MmaSync<T>, B> b) {
#pragma unroll
  for (int k = 0; k < PAIRS / 4; ++k) lg_mma_step<false>(acc, &pairs[4 * k], b, k);
}

template <class T, int COUNT, int A, int K>
LG_FN void lg_mma_AB(f32 (&acc)[COUNT], Tile<MmaSync<T>, A> a, Tile<MmaSync<T>, K> b) {
#pragma unroll
  for (int k = 0; k < K / 16; ++k) {
    u32 left[4];
    lg_ldmatrix_tile<false, true>(left, a, threadIdx.x / 32 % 4 * 16, 2 * k);
    lg_mma_step<true>(acc, left, b, k);
  }
}
