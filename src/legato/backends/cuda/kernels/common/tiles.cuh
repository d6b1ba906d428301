// A warpgroup's GEMMs of tiles in shared memory, by wgmma, mma.sync or FMA as the tiles' type says.
//
//   lg_mma_ABt<DEPTH>(sums, a, b, add)  sums += a[64, DEPTH] * transpose(b[N, DEPTH]), from 0 unless `add`
//   lg_mma_AtB<DEPTH>(sums, a, b)       sums += transpose(a[DEPTH, 64]) * b[DEPTH, N]
//   lg_mma_rs_AB(sums, pairs, b)        sums += pairs[64, DEPTH] * b[DEPTH, N], for fp16/bf16
//   lg_mma_rs_ABt(sums, pairs, b)       sums += pairs[64, DEPTH] * transpose(b[N, DEPTH]), likewise
#pragma once
#include "common/tiles_fma.cuh"
#include "common/tiles_mma.cuh"
#include "common/tiles_wgmma.cuh"
