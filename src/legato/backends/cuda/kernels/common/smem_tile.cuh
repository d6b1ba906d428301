// Swizzled tiles in shared memory, with cp.async to fill them and ldmatrix to read them.
//
// A tile's rows are cut into swizzle atoms of 128 bytes, or ATOM elements, and each row of an atom into
// eight vectors of 16. The vectors are permuted as wgmma expects, so that ldmatrix meets no bank twice.
//
// A warpgroup multiplies 64 rows by N columns. Accumulators are float32, N / 2 for each thread:
// acc[4 * n + 2 * half + e] is at row lg_my_row() + 8 * half and column lg_my_column() + 8 * n + e.
//
// Requires: sm_80.
#pragma once
#include "common/dtypes.cuh"

// What a tile holds, and the instruction that multiplies it. `Io::Mma` is one of the three that follow.
template <class Dtype, bool IS_ASYNC>
struct MmaTraits : Dtype {
  static constexpr bool ASYNC = IS_ASYNC;
  static constexpr int ATOM = 8 * Dtype::VEC;
};
template <class Dtype> struct Wgmma : MmaTraits<Dtype, true> {};     // F16, BF16 or F8_E4M3, on sm_90
template <class Dtype> struct MmaSync : MmaTraits<Dtype, false> {};  // Those, or F32 as TF32
template <class Dtype> struct Fma : MmaTraits<Dtype, false> {};      // F32

LG_FN u32 lg_shared_address(const char* smem, int offset) { return (u32)__cvta_generic_to_shared(smem) + offset; }

LG_FN int lg_warpgroup() { return __shfl_sync(0xffffffff, threadIdx.x / 128, 0); }
LG_FN int lg_my_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }
LG_FN int lg_my_column() { return threadIdx.x % 4 * 2; }

template <class Mma, int ROWS>
struct Tile {
  char* smem;
  int start;  // Both are multiples of 1024 bytes.

  LG_FN Tile from_row(int row) const { return {smem, start + row * 128}; }  // A multiple of 8.
  LG_FN Tile from_column(int column) const { return {smem, start + column / Mma::ATOM * ROWS * 128}; }
  LG_FN int vec(int row, int vec) const { return start + vec / 8 * ROWS * 128 + row * 128 + (vec % 8 ^ row % 8) * 16; }
  template <class T>
  LG_FN T read(int row, int column) const {
    return *(const T*)(smem + vec(row, column / Mma::VEC) + column % Mma::VEC * sizeof(typename Mma::Element));
  }
};

// Starts to copy a vector, or zeros if it is not live. Passing through the L1 cache was slower.
LG_FN void lg_cp_async(u32 to, const void* from, bool live) {
  const u32 bytes = live ? 16 : 0;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
LG_FN void lg_cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// A barrier for the block's first THREADS.
template <int THREADS>
LG_FN void lg_sync_first() { lg_named_barrier<THREADS>(1); }

// Waits for the whole block, or its first THREADS, and for all their cp.async groups but the last PENDING.
template <class Mma, int PENDING, int THREADS = 0>
LG_FN void lg_cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  if (Mma::ASYNC) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  if constexpr (THREADS > 0) lg_sync_first<THREADS>();
  else asm volatile("barrier.sync 0;" ::: "memory");  // Warps may reach it at different places.
}

// Eight neighbouring threads copy a row of an atom, so a thread has the same vector of every few rows.
// They are the block's threads from FIRST on.
template <int ROWS, int THREADS, int FIRST = 0>
struct CopyLayout {
  static constexpr int APART = THREADS / 8, COUNT = (ROWS + APART - 1) / APART;
  static LG_FN int vec() { return threadIdx.x % 8; }
  static LG_FN int row(int i) { return (threadIdx.x - FIRST) / 8 + i * APART; }
  static LG_FN bool has(int i) { return ROWS % APART == 0 || row(i) < ROWS; }
  template <class Mma>
  static LG_FN u32 place(Tile<Mma, ROWS> tile, int i, int atom = 0) {
    return lg_shared_address(tile.smem, tile.vec(row(0), vec()) + (atom * ROWS + i * APART) * 128);
  }
};

// Starts to fill PADDED columns of a tile from `rows` rows of COLUMNS, and the rest with zeros.
template <int COLUMNS, int PADDED, int THREADS, class Mma, int ROWS>
LG_FN void lg_cp_async_tile(Tile<Mma, ROWS> tile, const typename Mma::Element* first, idx pitch, idx rows) {
  constexpr int VEC = Mma::VEC, ATOM = Mma::ATOM;
  typedef CopyLayout<ROWS, THREADS> My;
  first += My::row(0) * pitch + My::vec() * VEC;
#pragma unroll
  for (int i = 0; i < My::COUNT; ++i)
#pragma unroll
    for (int atom = 0; atom < PADDED / ATOM; ++atom) {
      const bool live = My::row(i) < rows && (COLUMNS == PADDED || atom * ATOM + My::vec() * VEC < COLUMNS);
      if (My::has(i)) lg_cp_async(My::place(tile, i, atom), first + i * My::APART * pitch + atom * ATOM, live);
    }
}

// Four blocks of eight rows and one vector. Threads 8 * j to 8 * j + 7 give the rows of block j.
template <bool TRANSPOSED>
LG_FN void lg_ldmatrix_x4(u32 (&out)[4], u32 address) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(address) : "memory");
}

// 16 rows and two vectors, with the blocks in the order (0, 0), (8, 0), (0, 1), (8, 1) if DOWN, and else
// (0, 0), (0, 1), (8, 0), (8, 1).
template <bool TRANSPOSED, bool DOWN, class Mma, int ROWS>
LG_FN void lg_ldmatrix_tile(u32 (&out)[4], Tile<Mma, ROWS> tile, int row, int vec) {
  const int lane = threadIdx.x % 32, first = lane / 8 % 2, second = lane / 16;
  const int at = tile.from_row(row + 8 * (DOWN ? first : second)).vec(lane % 8, vec + (DOWN ? second : first));
  lg_ldmatrix_x4<TRANSPOSED>(out, lg_shared_address(tile.smem, at));
  if constexpr (sizeof(typename Mma::Element) == 4) {
#pragma unroll
    for (u32& x : out) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x) : "f"(__uint_as_float(x)));
  }
}

// MMAs may run in the background. They come between lg_wgmma_fence and lg_wgmma_commit. Their
// registers may be touched only after lg_wgmma_wait, and then lg_fence_regs of each array.
template <class Mma>
LG_FN void lg_wgmma_fence() {
  if (Mma::ASYNC) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
template <class Mma>
LG_FN void lg_wgmma_commit() {
  if (Mma::ASYNC) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <class Mma, int PENDING = 0>
LG_FN void lg_wgmma_wait() {
  if (Mma::ASYNC) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
template <int COUNT>
LG_FN void lg_fence_regs(f32 (&acc)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}
template <int COUNT>
LG_FN void lg_fence_regs(u32 (&pairs)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(pairs[i])::"memory");
}

// Rounds accumulators to fp16/bf16, in the layout of another MMA's A operand.
template <class Dtype, int COUNT>
LG_FN void lg_narrow(const f32 (&acc)[2 * COUNT], u32 (&pairs)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    asm("cvt.rn.%3x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(acc[2 * i + 1]), "f"(acc[2 * i]), "C"(Dtype::PTX));
}

// Commits the MMAs that `issue` starts as one group. They use the arrays in `registers`.
template <class Mma, class Issue, class... Arrays>
LG_FN void lg_start_mmas(Issue issue, Arrays&... registers) {
  (lg_fence_regs(registers), ...);
  lg_wgmma_fence<Mma>();
  issue();
  lg_wgmma_commit<Mma>();
}

// Waits for all the groups but the last PENDING, which frees `registers`.
template <class Mma, int PENDING = 0, class... Arrays>
LG_FN void lg_finish_mmas(Arrays&... registers) {
  lg_wgmma_wait<Mma, PENDING>();
  (lg_fence_regs(registers), ...);
}
