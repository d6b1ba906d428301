// Tiles of matrices in shared memory: filling them in the background, and multiplying them.
//
// A tile's rows are cut into panels of 128 bytes, and each row of a panel into eight runs of 16. The
// runs are swizzled, as wgmma expects and so that ldmatrix meets no bank twice.
//
// A warpgroup multiplies 64 rows by N columns. Sums are float32, N / 2 for each thread:
// sums[4 * n + 2 * half + e] is at row lg_my_row() + 8 * half and column lg_my_column() + 8 * n + e.
//
// Requires: sm_80, and these macros. LG_ELEMENT is f16, bf16 or f32. LG_UNIT is the instruction that
// multiplies: LG_WGMMA (fp16/bf16, on sm_90), LG_MMA (fp16/bf16, or f32 as TF32) or LG_FMA (f32).

#define LG_WGMMA 1
#define LG_MMA 2
#define LG_FMA 3
#define LG_QUOTE(text) #text
#define LG_TEXT(macro) LG_QUOTE(macro)
#define LG_PASTE(a, b) a##b
#define LG_JOIN(a, b) LG_PASTE(a, b)
#define LG_TYPE LG_TEXT(LG_ELEMENT)

typedef LG_ELEMENT Element;
constexpr int VEC = 16 / sizeof(Element), PANEL = 8 * VEC;

LG_FN char* lg_shared() {
  extern __shared__ __align__(1024) char shared_bytes[];
  return shared_bytes;
}
LG_FN u32 lg_shared_address(int offset) { return (u32)__cvta_generic_to_shared(lg_shared()) + offset; }

LG_FN int lg_warpgroup() { return __shfl_sync(0xffffffff, threadIdx.x / 128, 0); }
LG_FN int lg_my_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }
LG_FN int lg_my_column() { return threadIdx.x % 4 * 2; }

template <int ROWS>
struct Tile {
  int start;  // A multiple of 1024 bytes.

  LG_FN Tile from_row(int row) const { return {start + row * 128}; }  // A multiple of 8.
  LG_FN Tile from_column(int column) const { return {start + column / PANEL * ROWS * 128}; }
  LG_FN int run(int row, int run) const { return start + run / 8 * ROWS * 128 + row * 128 + (run % 8 ^ row % 8) * 16; }
  template <class T>
  LG_FN T read(int row, int column) const {
    return *(const T*)(lg_shared() + run(row, column / VEC) + column % VEC * sizeof(Element));
  }
};

// Starts to copy a run, or zeros if it is not live. Passing through the L1 cache was slower.
LG_FN void lg_cp_async(int to, const Element* from, bool live) {
  const u32 target = lg_shared_address(to), bytes = live ? 16 : 0;
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(from), "r"(bytes) : "memory");
}
LG_FN void lg_cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for the whole block, and for all its batches of copies but the last PENDING.
template <int PENDING>
LG_FN void lg_cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  if (LG_UNIT == LG_WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  asm volatile("barrier.sync 0;" ::: "memory");  // Warps may reach it at different places.
}

// Eight neighbouring threads copy a row of a panel, so a thread has the same run of every few rows.
template <int ROWS, int THREADS>
struct Share {
  static constexpr int APART = THREADS / 8, COUNT = (ROWS + APART - 1) / APART;
  static LG_FN int run() { return threadIdx.x % 8; }
  static LG_FN int row(int i) { return threadIdx.x / 8 + i * APART; }
  static LG_FN bool has(int i) { return ROWS % APART == 0 || row(i) < ROWS; }
  static LG_FN int place(Tile<ROWS> tile, int i, int panel = 0) {
    return tile.run(row(0), run()) + (panel * ROWS + i * APART) * 128;
  }
};

// Starts to fill PADDED columns of a tile from `rows` rows of COLUMNS, and the rest with zeros.
template <int COLUMNS, int PADDED, int THREADS, int ROWS>
LG_FN void lg_cp_async_tile(Tile<ROWS> tile, const Element* first, idx pitch, idx rows) {
  typedef Share<ROWS, THREADS> My;
  first += My::row(0) * pitch + My::run() * VEC;
#pragma unroll
  for (int i = 0; i < My::COUNT; ++i)
#pragma unroll
    for (int panel = 0; panel < PADDED / PANEL; ++panel) {
      const bool live = My::row(i) < rows && (COLUMNS == PADDED || panel * PANEL + My::run() * VEC < COLUMNS);
      if (My::has(i)) lg_cp_async(My::place(tile, i, panel), first + i * My::APART * pitch + panel * PANEL, live);
    }
}

// Four blocks of eight rows and one run. Threads 8 * j to 8 * j + 7 give the rows of block j.
template <bool TRANSPOSED>
LG_FN void lg_ldmatrix_x4(u32 (&out)[4], int at) {
#define LG_LDMATRIX(turn)                                                                  \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" turn ".shared.b16 {%0,%1,%2,%3}, [%4];"   \
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3]) : "r"(lg_shared_address(at)) : "memory")
  if (TRANSPOSED) LG_LDMATRIX(".trans");
  else LG_LDMATRIX("");
  if constexpr (sizeof(Element) == 4) {
#pragma unroll
    for (u32& x : out) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x) : "f"(__uint_as_float(x)));
  }
}

// 16 rows and two runs, with the blocks in the order (0, 0), (8, 0), (0, 1), (8, 1) if DOWN, and else
// (0, 0), (0, 1), (8, 0), (8, 1).
template <bool TRANSPOSED, bool DOWN, int ROWS>
LG_FN void lg_ldmatrix_tile(u32 (&out)[4], Tile<ROWS> tile, int row, int run) {
  const int lane = threadIdx.x % 32, first = lane / 8 % 2, second = lane / 16;
  lg_ldmatrix_x4<TRANSPOSED>(out, tile.from_row(row + 8 * (DOWN ? first : second)).run(lane % 8, run + (DOWN ? second : first)));
}

// Products may run in the background. They come between lg_wgmma_fence and lg_wgmma_commit. Their
// registers may be touched only after lg_wgmma_wait, and then lg_fence_regs of each array.
LG_FN void lg_wgmma_fence() {
  if (LG_UNIT == LG_WGMMA) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
LG_FN void lg_wgmma_commit() {
  if (LG_UNIT == LG_WGMMA) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING = 0>
LG_FN void lg_wgmma_wait() {
  if (LG_UNIT == LG_WGMMA) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
template <int COUNT>
LG_FN void lg_fence_regs(f32 (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int COUNT>
LG_FN void lg_fence_regs(u32 (&pairs)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(pairs[i])::"memory");
}

// Rounds sums to fp16/bf16, which lie as the left operand of another product must.
template <int COUNT>
LG_FN void lg_narrow(const f32 (&sums)[2 * COUNT], u32 (&pairs)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    asm("cvt.rn." LG_TYPE "x2.f32 %0, %1, %2;" : "=r"(pairs[i]) : "f"(sums[2 * i + 1]), "f"(sums[2 * i]));
}

// Each unit's file defines these products. The first starts the sums afresh unless `add`.
//
//   lg_mma_ABt<DEPTH>(sums, a, b, add)   sums += a[64, DEPTH] * transpose(b[N, DEPTH])
//   lg_mma_AtB<DEPTH>(sums, a, b)  sums += transpose(a[DEPTH, 64]) * b[DEPTH, N]
//   lg_mma_rs_AB(sums, pairs, b)   sums += pairs[64, DEPTH] * b[DEPTH, N], for fp16/bf16
//   lg_mma_rs_ABt(sums, pairs, b)      sums += pairs[64, DEPTH] * transpose(b[N, DEPTH]), likewise
