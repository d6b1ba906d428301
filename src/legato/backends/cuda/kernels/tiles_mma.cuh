// The products of tiles.cuh by mma.sync, in which each warp multiplies its own 16 rows.

// Four blocks of eight rows and one run. Threads 8 * j to 8 * j + 7 give the rows of block j.
template <bool TURNED>
LG_FN void lg_blocks(u32 (&out)[4], int at) {
#define LG_BLOCKS(turn)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" turn ".shared.b16 {%0,%1,%2,%3}, [%4];"   \
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(lg_shared_address(at)) : "memory")
  if (TURNED) LG_BLOCKS(".trans");
  else LG_BLOCKS("");
  if constexpr (sizeof(Element) == 4) {
#pragma unroll
    for (u32& x : out) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x) : "f"(__uint_as_float(x)));
  }
}

// 16 rows and two runs, with the blocks in the order (0, 0), (8, 0), (0, 1), (8, 1) if DOWN, and else
// (0, 0), (0, 1), (8, 0), (8, 1).
template <bool TURNED, bool DOWN, int ROWS>
LG_FN void lg_square(u32 (&out)[4], Tile<ROWS> tile, int row, int run) {
  const int lane = threadIdx.x % 32, first = lane / 8 % 2, second = lane / 16;
  lg_blocks<TURNED>(out, tile.from_row(row + 8 * (DOWN ? first : second)).run(lane % 8, run + (DOWN ? second : first)));
}

template <int DEPTH, int COUNT, int A, int B>
LG_FN void lg_rows_by_rows(f32 (&sums)[COUNT], Tile<A> a, Tile<B> b, bool add) {
#pragma unroll
  for (f32& sum : sums) sum = add ? sum : 0;
#pragma unroll
  for (int run = 0; run * RUN < DEPTH; run += 2) {
    u32 left[4], right[4];
    lg_square<false, true>(left, a, threadIdx.x / 32 % 4 * 16, run);
#pragma unroll
    for (int n = 0; n < COUNT / 8; ++n) {
      lg_square<false, false>(right, b, 16 * n, run);
      lg_mma(&sums[8 * n], left, right[0], right[1]);
      lg_mma(&sums[8 * n + 4], left, right[2], right[3]);
    }
  }
}

template <int COUNT, int PAIRS, int B>
LG_FN void lg_registers_by_columns(f32 (&sums)[COUNT], const u32 (&pairs)[PAIRS], Tile<B> b) {
#pragma unroll
  for (int k = 0; k < PAIRS / 4; ++k)
#pragma unroll
    for (int n = 0; n < COUNT / 8; ++n) {
      u32 right[4];
      lg_square<true, true>(right, b, 16 * k, 2 * n);
      lg_mma(&sums[8 * n], &pairs[4 * k], right[0], right[1]);
      lg_mma(&sums[8 * n + 4], &pairs[4 * k], right[2], right[3]);
    }
}

// For halves only.
template <int DEPTH, int COUNT, int A, int B>
LG_FN void lg_columns_by_columns(f32 (&sums)[COUNT], Tile<A> a, Tile<B> b) {
#pragma unroll
  for (int k = 0; k < DEPTH; k += 16) {
    u32 left[4];
    lg_square<true, false>(left, a, k, threadIdx.x / 32 % 4 * 2);
    lg_registers_by_columns(sums, left, b.from_row(k));
  }
}
