// The GEMMs of tiles.cuh by Hopper's wgmma, for N a multiple of 32, or of 16 up to 96.
#pragma once
#include "common/smem_tile.cuh"

// The matrix descriptor of a tile from `offset` bytes on: its address, the distance between its swizzle
// atoms, and that between its groups of eight rows.
template <class T, int ROWS>
LG_FN u64 lg_smem_desc(Tile<Wgmma<T>, ROWS> tile, int offset) {
  const u32 low = ((lg_shared_address(tile.smem, tile.start) & 0x3ffff) >> 4) + (offset >> 4) + (ROWS * 128 >> 4 << 16);
  return (u64)(1 << 30 | 1024 >> 4) << 32 | low;
}

#define LG_ACC_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define LG_ACC_8(i) LG_ACC_4(i), LG_ACC_4(i + 4)
#define LG_ACC_16(i) LG_ACC_8(i), LG_ACC_8(i + 8)
#define LG_ACC_24(i) LG_ACC_16(i), LG_ACC_8(i + 16)
#define LG_ACC_32(i) LG_ACC_16(i), LG_ACC_16(i + 16)
#define LG_ACC_40(i) LG_ACC_32(i), LG_ACC_8(i + 32)
#define LG_ACC_48(i) LG_ACC_32(i), LG_ACC_16(i + 32)
#define LG_ACC_56(i) LG_ACC_48(i), LG_ACC_8(i + 48)
#define LG_ACC_64(i) LG_ACC_32(i), LG_ACC_32(i + 32)
#define LG_ACC_72(i) LG_ACC_64(i), LG_ACC_8(i + 64)
#define LG_ACC_80(i) LG_ACC_64(i), LG_ACC_16(i + 64)
#define LG_ACC_88(i) LG_ACC_80(i), LG_ACC_8(i + 80)
#define LG_ACC_96(i) LG_ACC_64(i), LG_ACC_32(i + 64)
#define LG_ACC_112(i) LG_ACC_96(i), LG_ACC_16(i + 96)
#define LG_ACC_128(i) LG_ACC_64(i), LG_ACC_64(i + 64)

// The names of the first so many operands.
#define LG_TEN(t) "%" t "0,%" t "1,%" t "2,%" t "3,%" t "4,%" t "5,%" t "6,%" t "7,%" t "8,%" t "9,"
#define LG_THIRTY(a, b, c) LG_TEN(a) LG_TEN(b) LG_TEN(c)
#define LG_NINETY LG_THIRTY("", "1", "2") LG_THIRTY("3", "4", "5") LG_THIRTY("6", "7", "8")
#define LG_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define LG_NAMES_16 LG_TEN("") "%10,%11,%12,%13,%14,%15"
#define LG_NAMES_24 LG_TEN("") LG_TEN("1") "%20,%21,%22,%23"
#define LG_NAMES_32 LG_THIRTY("", "1", "2") "%30,%31"
#define LG_NAMES_40 LG_THIRTY("", "1", "2") "%30,%31,%32,%33,%34,%35,%36,%37,%38,%39"
#define LG_NAMES_48 LG_THIRTY("", "1", "2") LG_TEN("3") "%40,%41,%42,%43,%44,%45,%46,%47"
#define LG_NAMES_56 LG_THIRTY("", "1", "2") LG_TEN("3") LG_TEN("4") "%50,%51,%52,%53,%54,%55"
#define LG_NAMES_64 LG_THIRTY("", "1", "2") LG_THIRTY("3", "4", "5") "%60,%61,%62,%63"
#define LG_NAMES_72 LG_THIRTY("", "1", "2") LG_THIRTY("3", "4", "5") LG_TEN("6") "%70,%71"
#define LG_NAMES_80 LG_THIRTY("", "1", "2") LG_THIRTY("3", "4", "5") LG_TEN("6") "%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define LG_NAMES_88 LG_THIRTY("", "1", "2") LG_THIRTY("3", "4", "5") LG_TEN("6") LG_TEN("7") "%80,%81,%82,%83,%84,%85,%86,%87"
#define LG_NAMES_96 LG_NINETY "%90,%91,%92,%93,%94,%95"
#define LG_NAMES_112 LG_NINETY LG_TEN("9") LG_TEN("10") "%110,%111"
#define LG_NAMES_128 LG_NINETY LG_THIRTY("9", "10", "11") "%120,%121,%122,%123,%124,%125,%126,%127"

#define LG_INSTRUCTION(N, K, COUNT, type) \
  "wgmma.mma_async.sync.aligned.m64n" #N "k" #K ".f32.%" #type ".%" #type " {" LG_NAMES_##COUNT "}, "

// One step of two vectors, with the left operand in shared memory or, for fp16/bf16, in registers. FP8 cannot be
// transposed. p0 to p6 are the numbers of the operands after the accumulators.
#define LG_DEFINE_WGMMA(N, COUNT, p0, p1, p2, p3, p4, p5, p6)                                                  \
  template <class T, int TRANSPOSED, int TRANSPOSED_A = TRANSPOSED>                                            \
  LG_FN void lg_wgmma(f32 (&d)[COUNT], u64 a, u64 b, int add) {                                                \
    if constexpr (sizeof(typename T::Element) == 1)                                                            \
      asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #p2 ", 0;" LG_INSTRUCTION(N, 32, COUNT, p3)          \
                   "%" #p0 ", %" #p1 ", add, 1, 1; }"                                                          \
                   : LG_ACC_##COUNT(0) : "l"(a), "l"(b), "r"(add), "C"(T::PTX));                               \
    else                                                                                                       \
      asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #p2 ", 0;" LG_INSTRUCTION(N, 16, COUNT, p5)          \
                   "%" #p0 ", %" #p1 ", add, 1, 1, %" #p3 ", %" #p4 "; }"                                      \
                   : LG_ACC_##COUNT(0)                                                                         \
                   : "l"(a), "l"(b), "r"(add), "n"(TRANSPOSED_A), "n"(TRANSPOSED), "C"(T::PTX));               \
  }                                                                                                            \
  template <class T, int TRANSPOSED>                                                                           \
  LG_FN void lg_wgmma(f32 (&d)[COUNT], const u32* a, u64 b) {                                                  \
    asm volatile(LG_INSTRUCTION(N, 16, COUNT, p6)                                                              \
                 "{%" #p0 ",%" #p1 ",%" #p2 ",%" #p3 "}, %" #p4 ", 1, 1, 1, %" #p5 ";"                         \
                 : LG_ACC_##COUNT(0)                                                                           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TRANSPOSED), "C"(T::PTX));          \
  }
LG_DEFINE_WGMMA(16, 8, 8, 9, 10, 11, 12, 13, 14)
LG_DEFINE_WGMMA(32, 16, 16, 17, 18, 19, 20, 21, 22)
LG_DEFINE_WGMMA(48, 24, 24, 25, 26, 27, 28, 29, 30)
LG_DEFINE_WGMMA(64, 32, 32, 33, 34, 35, 36, 37, 38)
LG_DEFINE_WGMMA(80, 40, 40, 41, 42, 43, 44, 45, 46)
LG_DEFINE_WGMMA(96, 48, 48, 49, 50, 51, 52, 53, 54)
LG_DEFINE_WGMMA(112, 56, 56, 57, 58, 59, 60, 61, 62)
LG_DEFINE_WGMMA(128, 64, 64, 65, 66, 67, 68, 69, 70)
LG_DEFINE_WGMMA(144, 72, 72, 73, 74, 75, 76, 77, 78)
LG_DEFINE_WGMMA(160, 80, 80, 81, 82, 83, 84, 85, 86)
LG_DEFINE_WGMMA(176, 88, 88, 89, 90, 91, 92, 93, 94)
LG_DEFINE_WGMMA(192, 96, 96, 97, 98, 99, 100, 101, 102)
LG_DEFINE_WGMMA(224, 112, 112, 113, 114, 115, 116, 117, 118)
LG_DEFINE_WGMMA(256, 128, 128, 129, 130, 131, 132, 133, 134)

#undef LG_ACC_4
#undef LG_ACC_8
#undef LG_ACC_16
#undef LG_ACC_24
#undef LG_ACC_32
#undef LG_ACC_40
#undef LG_ACC_48
#undef LG_ACC_56
#undef LG_ACC_64
#undef LG_ACC_72
#undef LG_ACC_80
#undef LG_ACC_88
#undef LG_ACC_96
#undef LG_ACC_112
#undef LG_ACC_128
#undef LG_TEN
#undef LG_THIRTY
#undef LG_NINETY
#undef LG_NAMES_8
#undef LG_NAMES_16
#undef LG_NAMES_24
#undef LG_NAMES_32
#undef LG_NAMES_40
#undef LG_NAMES_48
#undef LG_NAMES_56
#undef LG_NAMES_64
#undef LG_NAMES_72
#undef LG_NAMES_80
#undef LG_NAMES_88
#undef LG_NAMES_96
#undef LG_NAMES_112
#undef LG_NAMES_128
#undef LG_INSTRUCTION
#undef LG_DEFINE_WGMMA

template <int K, class T, int COUNT, int A, int B>
LG_FN void lg_mma_ABt(f32 (&acc)[COUNT], Tile<Wgmma<T>, A> a, Tile<Wgmma<T>, B> b, bool add) {
#pragma unroll
  for (int k = 0; k < K; k += 16) {
    const int atom = k / 64 * 128, within = k % 64 * 2;
    lg_wgmma<T, 0>(acc, lg_smem_desc(a, atom * A + within), lg_smem_desc(b, atom * B + within), add || k);
  }
}

template <int K, class T, int COUNT, int A, int B>
LG_FN void lg_mma_AtB(f32 (&acc)[COUNT], Tile<Wgmma<T>, A> a, Tile<Wgmma<T>, B> b, bool add = true) {
#pragma unroll
  for (int k = 0; k < K; k += 16) lg_wgmma<T, 1>(acc, lg_smem_desc(a, k * 128), lg_smem_desc(b, k * 128), add || k);
}

template <class T, int COUNT, int PAIRS, int B>
LG_FN void lg_mma_rs_AB(f32 (&acc)[COUNT], const u32 (&pairs)[PAIRS], Tile<Wgmma<T>, B> b) {
#pragma unroll
  for (int k = 0; k < PAIRS / 4; ++k) lg_wgmma<T, 1>(acc, &pairs[4 * k], lg_smem_desc(b, k * 16 * 128));
}

template <class T, int COUNT, int PAIRS, int B>
LG_FN void lg_mma_rs_ABt(f32 (&acc)[COUNT], const u32 (&pairs)[PAIRS], Tile<Wgmma<T>, B> b) {
#pragma unroll
  for (int k = 0; k < PAIRS / 4; ++k) lg_wgmma<T, 0>(acc, &pairs[4 * k], lg_smem_desc(b, k / 4 * B * 128 + k % 4 * 32));
}

template <class T, int COUNT, int A, int K>
LG_FN void lg_mma_AB(f32 (&acc)[COUNT], Tile<Wgmma<T>, A> a, Tile<Wgmma<T>, K> b, bool add = true) {
#pragma unroll
  for (int k = 0; k < K; k += 16) lg_wgmma<T, 1, 0>(acc, lg_smem_desc(a, k * 2), lg_smem_desc(b, k * 128), add || k);
}
