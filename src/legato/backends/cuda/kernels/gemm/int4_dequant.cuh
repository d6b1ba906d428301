// int4 dequantisation to fp16/bf16, two weights at a time.
#pragma once
#include "common/dtypes.cuh"

// out[i] = int4 number i of `qweight` * scale + minimum, rounded once. An int4 put in the last bits of
// BASE, a 16-bit float whose last bit counts 1, is BASE + that int4.
template <class Dtype>
LG_FN void lg_dequantize_int4(u32 qweight, u16 scale, u16 minimum, u16 (&out)[8]) {
  constexpr bool IS_BF16 = Dtype::PTX[0] == 'b';
  constexpr u32 BOTH = 0x10001, BASE = (IS_BF16 ? 0x4300 : 0x6400) * BOTH, ONE = (IS_BF16 ? 0x3f80 : 0x3c00) * BOTH;
  const auto multiply_add = [](u32 a, u32 b, u32 c) {
    asm("fma.rn.%3x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c), "C"(Dtype::PTX));
    return a;
  };
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 based = __byte_perm(qweight, qweight >> 4, i | (4 + i) << 8);
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(based) : "r"(15 * BOTH), "r"(BASE));  // a & b | c
    pairs[i] = multiply_add(multiply_add(based, ONE, BASE | 0x8000 * BOTH), scale * BOTH, minimum * BOTH);
  }
  memcpy(out, pairs, sizeof pairs);
}
