// mma.sync, a warp's MMA on tensor cores: acc[16, 8] += a[16, 2 vectors] * transpose(b[8, 2 vectors]).
//
// Requires: sm_80. F32 is multiplied as TF32.
#pragma once
#include "common/dtypes.cuh"

template <class Dtype>
LG_FN void lg_mma(f32* acc, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.%10.row.col.f32.%11.%11.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "C"(Dtype::MMA_SHAPE), "C"(Dtype::PTX));
}
