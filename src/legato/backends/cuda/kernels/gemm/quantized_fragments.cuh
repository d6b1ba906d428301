// Dequantisation to fp16/bf16, two weights at a time, from the layout of ops/linalg/quantized.py.
//
// A weight is value * scale + minimum, by one FMA in the 16-bit type. Its value is first made exactly: an integer put in
// the last bits of BASE, a float whose last bit counts 1, is BASE + that integer.
//
// Requires: sm_80, and groups that are multiples of 16.
#pragma once
#include "common/dtypes.cuh"

namespace lg::quantized {

enum Kind { INT4, INT8, E4M3 };

// `ScaleDtype` is that of the scales in memory, where a group has PARTS of them: its scale, and perhaps its minimum.
template <class Dtype, Kind KIND, class ScaleDtype, int PARTS, int GROUP_SIZE>
struct Format {
  static constexpr bool IS_INT4 = KIND == INT4, IS_BF16 = Dtype::PTX[0] == 'b';
  // The weights in a vector of 16 bytes, and how many groups that can touch.
  static constexpr int GROUP = GROUP_SIZE, PER_VEC = IS_INT4 ? 32 : 16, GROUPS_PER_VEC = GROUP % PER_VEC ? 2 : 1;
  static constexpr u32 BOTH = 0x10001, BASE = (IS_BF16 ? 0x4300 : 0x6400) * BOTH, ONE = (IS_BF16 ? 0x3f80 : 0x3c00) * BOTH;
  static constexpr u32 SIGNS = 0x8000 * BOTH;
  // A group's scale and minimum as they lie in memory.
  typedef typename Word<PARTS * sizeof(typename ScaleDtype::Element)>::type Stored;

  // The scale in the low half and the minimum in the high, as `Dtype`.
  static LG_FN u32 rounded(Stored stored) {
    // An e4m3's bits in an fp16 are 256 times too small. Making up for that here keeps small scales normal.
    constexpr bool FOLDS_BIAS = KIND == E4M3 && !IS_BF16;
    if constexpr (ScaleDtype::PTX[0] == Dtype::PTX[0] && !FOLDS_BIAS) {
      return stored;
    } else {
      const float2 parts = widened(stored);
      u32 both;
      asm("cvt.rn.%3x2.f32 %0, %1, %2;" : "=r"(both) : "f"(parts.y), "f"(parts.x * (FOLDS_BIAS ? 256 : 1)), "C"(Dtype::PTX));
      return both;
    }
  }

  // Nibbles i and i + 4 of `word`.
  static LG_FN u32 nibbles(u32 word, int i, u32 group) {
    return scaled(fma(offset_nibbles(word, i), ONE, BASE | SIGNS), group);
  }

  // The same values plus OFFSET, and not scaled.
  static constexpr f32 OFFSET = IS_BF16 ? 128 : 1024;
  static LG_FN u32 offset_nibbles(u32 word, int i) { return masked(word >> 4 * i, 15 * BOTH, BASE); }

  static LG_FN float2 widened(Stored stored) {
    typename ScaleDtype::Element parts[PARTS];
    memcpy(parts, &stored, sizeof stored);
    return {ScaleDtype::widen(parts[0]), PARTS > 1 ? ScaleDtype::widen(parts[PARTS - 1]) : 0};
  }

  // Bytes 2 * i and 2 * i + 1 of `word`. The scale of an e4m3 that is NaN is NaN too.
  static LG_FN u32 bytes(u32 word, int i, u32 group) {
    u32 extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(word), "r"(0x9180 + 0x2222 * i));
    if constexpr (KIND == E4M3 && IS_BF16) return scaled(fma(extended << 4 & 0x87f0 * BOTH, 0x7b80 * BOTH, SIGNS), group);
    if constexpr (KIND == E4M3) return scaled(extended << 7 & 0xbf80 * BOTH, group);
    // bf16 has room for seven bits, so the eighth chooses what to subtract.
    return scaled(fma(masked(extended, 0x7f * BOTH, BASE), ONE, masked(extended, 0x80 * BOTH, BASE | SIGNS)), group);
  }

  // A whole vector's weights, in the order of K. `groups` are `rounded`.
  static LG_FN void vector(uint4 packed, const u32 (&groups)[GROUPS_PER_VEC], u32 (&pairs)[PER_VEC / 2]) {
    const u32 words[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int n = 0; n < PER_VEC / 2; ++n) {
      if constexpr (IS_INT4) pairs[n] = nibbles(words[n % 4], n / 4, groups[n / 8 % GROUPS_PER_VEC]);
      else pairs[n] = bytes(words[n / 2], n % 2, groups[0]);
    }
  }

 private:
  static LG_FN u32 masked(u32 bits, u32 mask, u32 others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));  // a & b | c
    return bits;
  }
  static LG_FN u32 fma(u32 a, u32 b, u32 c) {
    asm("fma.rn.%3x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c), "C"(Dtype::PTX));
    return a;
  }
  // The assembler makes these moves part of the FMA.
  static LG_FN u32 scaled(u32 values, u32 group) {
    u32 scales, minima;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; mov.b32 %0, {low, low}; mov.b32 %1, {high, high}; }"
        : "=r"(scales), "=r"(minima) : "r"(group));
    return fma(values, scales, PARTS > 1 ? minima : SIGNS);
  }
};

}  // namespace lg::quantized
