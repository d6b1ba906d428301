// A warpgroup's GEMMs of tiles in shared memory, by wgmma, mma.sync or FMA as the tiles' type says.
//
//   lg_mma_ABt<K>(acc, a, b, add)  acc += a[64, K] * transpose(b[N, K]), from 0 unless `add`
//   lg_mma_AB(acc, a, b)           acc += a[64, K] * b[K, N]
//   lg_mma_AtB<K>(acc, a, b)       acc += transpose(a[K, 64]) * b[K, N]
//   lg_mma_rs_AB(acc, pairs, b)    acc += pairs[64, K] * b[K, N], with A in registers, for fp16/bf16
//   lg_mma_rs_ABt(acc, pairs, b)   acc += pairs[64, K] * transpose(b[N, K]), likewise
#pragma once
#include "common/tiles_fma.cuh"
#include "common/tiles_mma.cuh"
#include "common/tiles_wgmma.cuh"
