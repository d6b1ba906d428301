// The GEMMs of tiles.cuh by FMA in true float32, without tensor cores.
#pragma once
#include "common/smem_tile.cuh"

template <int K, class T, int COUNT, int A, int B>
LG_FN void lg_mma_ABt(f32 (&acc)[COUNT], Tile<Fma<T>, A> a, Tile<Fma<T>, B> b, bool add) {
#pragma unroll
  for (f32& sum : acc) sum = add ? sum : 0;
#pragma unroll 2
  for (int k = 0; k < K; k += T::VEC) {
    const float4 left[2] = {a.template read<float4>(lg_my_row(), k), a.template read<float4>(lg_my_row() + 8, k)};
#pragma unroll
    for (int n = 0; n < COUNT / 4; ++n)
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float4 y = b.from_row(8 * n).template read<float4>(lg_my_column() + e, k);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float4 x = left[half];
          f32& sum = acc[4 * n + 2 * half + e];
          sum = fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, sum))));
        }
      }
  }
}

template <int K, class T, int COUNT, int A, int B>
LG_FN void lg_mma_AtB(f32 (&acc)[COUNT], Tile<Fma<T>, A> a, Tile<Fma<T>, B> b) {
#pragma unroll 8
  for (int k = 0; k < K; ++k) {
    const f32 left[2] = {a.template read<f32>(k, lg_my_row()), a.template read<f32>(k, lg_my_row() + 8)};
#pragma unroll
    for (int n = 0; n < COUNT / 4; ++n) {
      const float2 y = b.from_column(8 * n).template read<float2>(k, 8 * n % Fma<T>::ATOM + lg_my_column());
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[4 * n + i] = fmaf(left[i / 2], i % 2 ? y.y : y.x, acc[4 * n + i]);
    }
  }
}

template <class T, int COUNT, int A, int K>
LG_FN void lg_mma_AB(f32 (&acc)[COUNT], Tile<Fma<T>, A> a, Tile<Fma<T>, K> b) {
#pragma unroll 8
  for (int k = 0; k < K; ++k)
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int column = i / 4 * 8 + lg_my_column() + i % 2;
      acc[i] = fmaf(a.template read<f32>(lg_my_row() + i / 2 % 2 * 8, k), b.template read<f32>(k, column), acc[i]);
    }
}
