// The inverse of I - N, for a strictly lower triangle N of 64 by 64, by block substitution.
//
// A warp has 16 rows. It inverts its block on the diagonal in float32, to D[i], and then goes left:
//
//   T[i, i] = D[i]        T[i, j] = (the sum over j < k <= i of T[i, k] N[k, j]) D[j]
//
// T is always the A operand of an mma.sync, so it stays in registers. Each factor is the sum of two
// bf16, which has the range of float32 and 16 bits. N is clamped to finite values, or the zeros of
// D[i] would carry a NaN to earlier rows.
//
// Requires: sm_90.
#pragma once
#include "recurrent/delta_tiles.cuh"

namespace lg::delta {

constexpr int BLOCK = 16, BLOCKS = CHUNK / BLOCK, DIAGONAL_BYTES = CHUNK * BLOCK * 4;

// A thread's eight elements of a block.
struct Bf16x2Block {
  u32 high[4], low[4];

  LG_FN f32 at(int i) const { return lg_half_of<BF16>(high[i / 2], i % 2) + lg_half_of<BF16>(low[i / 2], i % 2); }

  static LG_FN Bf16x2Block of(const f32 (&values)[8]) {
    Bf16x2Block block;
    f32 rest[8];
    lg_narrow<BF16>(values, block.high);
#pragma unroll
    for (int i = 0; i < 8; ++i) rest[i] = values[i] - lg_half_of<BF16>(block.high[i / 2], i % 2);
    lg_narrow<BF16>(rest, block.low);
    return block;
  }

  // acc += this @ right
  LG_FN void multiply(f32 (&acc)[8], const Bf16x2Block& right) const {
#pragma unroll
    for (int term = 0; term < 3; ++term)
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const u32* b = term == 1 ? right.low : right.high;
        lg_mma<BF16>(&acc[4 * n], term == 0 ? low : high, b[2 * n], b[2 * n + 1]);
      }
  }
};

// `put` each block of N, `invert_diagonal`, wait for the warpgroup, and `solve`.
template <class Mma>
struct BlockInverse {
  Tile<Mma, CHUNK> high, low;  // N below the diagonal, and D on it.
  f32* diagonal;               // The warp's own block of N.
  int warp;

  static LG_FN void clamp(f32 (&entries)[8]) {
#pragma unroll
    for (f32& x : entries) asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(0x1p127f));
  }

  LG_FN void put(int column, f32 (&entries)[8]) const {
    clamp(entries);
    const auto block = Bf16x2Block::of(entries);
    lg_stmatrix_tile<false>(high, BLOCK * warp, 2 * column, block.high);
    lg_stmatrix_tile<false>(low, BLOCK * warp, 2 * column, block.low);
  }

  // Only the entries below the diagonal are read.
  LG_FN void put_diagonal(f32 (&entries)[8]) const {
    clamp(entries);
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      if (i != 4) *(float2*)(diagonal + lg_row_of(i) % BLOCK * BLOCK + lg_column_of(i)) = make_float2(entries[i], entries[i + 1]);
  }

  // Two threads solve for each row, and store half of it.
  LG_FN void invert_diagonal() const {
    const u32 thread = lg_fresh_thread(), row = thread % BLOCK, half = thread / BLOCK % 2;
    f32 x[BLOCK], mine[8];
#pragma unroll
    for (int j = 0; j < BLOCK; ++j) x[j] = j == row;
    __syncwarp();
#pragma unroll
    for (int k = BLOCK - 1; k > 0; --k)
#pragma unroll
      for (int j = (k - 1) / 4 * 4; j >= 0; j -= 4) {
        const auto entries = lg_load<f32, 4>(diagonal + k * BLOCK + j);
#pragma unroll
        for (int e = 3; e >= 0; --e)
          if (j + e < k) x[j + e] = fmaf(x[k], entries.at[e], x[j + e]);
      }
#pragma unroll
    for (int j = 0; j < 8; ++j) mine[j] = half ? x[8 + j] : x[j];
    const auto [a, b] = Bf16x2Block::of(mine);
    *(uint4*)(high.smem + high.vec(BLOCK * warp + row, 2 * warp + half)) = make_uint4(a[0], a[1], a[2], a[3]);
    *(uint4*)(low.smem + low.vec(BLOCK * warp + row, 2 * warp + half)) = make_uint4(b[0], b[1], b[2], b[3]);
  }

  template <bool RIGHT>
  LG_FN Bf16x2Block operand(int row, int column) const {
    Bf16x2Block block;
    lg_ldmatrix_tile<RIGHT, true>(block.high, high, BLOCK * row, 2 * column);
    lg_ldmatrix_tile<RIGHT, true>(block.low, low, BLOCK * row, 2 * column);
    return block;
  }

  // The warp's rows of the inverse, as an A operand.
  LG_FN void solve(u32 (&pairs)[CHUNK / 4]) const {
    f32 sums[BLOCKS - 1][8] = {};
#pragma unroll
    for (int k = BLOCKS - 1; k >= 0; --k) {
      f32 found[8] = {};
      if (k <= warp) {
        Bf16x2Block left;
        if (k == BLOCKS - 1 || k == warp) {
          left = operand<false>(k, k);
#pragma unroll
          for (int i = 0; i < 8; ++i) found[i] = left.at(i);
        } else {
          const auto right = operand<true>(k, k);
          Bf16x2Block::of(sums[k % (BLOCKS - 1)]).multiply(found, right);
          left = Bf16x2Block::of(found);
        }
#pragma unroll
        for (int j = k - 1; j >= 0; --j) left.multiply(sums[j], operand<true>(k, j));
      }
      lg_narrow<Mma>(found, *(u32(*)[4])&pairs[4 * k]);
    }
  }
};

}  // namespace lg::delta
