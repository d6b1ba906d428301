// The columns of gemv.cuh on tensor cores, for up to 16 rows of fp16/bf16.
//
// Four neighbouring threads take one column of each tile of eight, and SPAN runs each in a step. The
// warps take turns along the depth, and their sums are added in shared memory. A sum does not depend
// on which channel stands where, so runs go into the instruction as they lie. A thread has STEPS
// steps of weights in flight, and fetches the first before the previous kernel has finished if they
// are stable. For weights that are packed, a span shares its scales.
//
// Requires: sm_80, a WIDTH of 8, and SPAN divides VECS.

// out[i] = nibble i of `word` * scale + offset, rounded once. A nibble put in the last bits of BASE, a
// half whose last bit counts 1, is BASE + nibble.
LG_FN void lg_dequantize_int4(u32 word, Element scale, Element offset, Element (&out)[8]) {
  constexpr bool BRAIN = LG_OPERANDS[0] == 'b';
  constexpr u32 BOTH = 0x10001, BASE = (BRAIN ? 0x4300 : 0x6400) * BOTH, ONE = (BRAIN ? 0x3f80 : 0x3c00) * BOTH;
  const auto multiply_add = [](u32 a, u32 b, u32 c) {
    asm("fma.rn." LG_OPERANDS "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  };
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 based = __byte_perm(word, word >> 4, i | (4 + i) << 8);
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(based) : "r"(15 * BOTH), "r"(BASE));  // a & b | c
    pairs[i] = multiply_add(multiply_add(based, ONE, BASE | 0x8000 * BOTH), scale * BOTH, offset * BOTH);
  }
  memcpy(out, pairs, sizeof pairs);
}

template <class Out, class Io>
LG_FN void lg_columns(const Io& io, idx first) {
  constexpr int STEPS = Io::STEPS, SPAN = Io::SPAN, SPANS = Io::VECS / SPAN;
  constexpr int SHARE = Out::SHARE, TILES = SHARE / 8, WARPS = Io::THREADS / 32;
  constexpr int MINE = (Io::M * SHARE + Io::THREADS - 1) / Io::THREADS, STRIDE = 4 * WARPS;
  typedef Pack<Element, 8> Run;
  const int line = threadIdx.x % 32 / 4, warp = threadIdx.x / 32, near = 4 * warp + threadIdx.x % 4;
  Out outs[MINE];
  const idx n = first + threadIdx.x % SHARE, columns = io.columns(outs[0]);
  const auto row_of = [](int i) { return (i * Io::THREADS + (int)threadIdx.x) / SHARE; };
  const auto stores = [&](int i) { return n < columns && row_of(i) < io.rows(); };

  Run w[STEPS][TILES][SPAN];
  const auto run_at = [](int span, int i) { return (int)min((u32)span, SPANS - 1u) * SPAN + i; };
  const auto fetch = [&](int step, int span) {
#pragma unroll
    for (int t = 0; t < TILES; ++t)
#pragma unroll
      for (int i = 0; i < SPAN; ++i) io.load_w(outs[0], lg_min(first + 8 * t + line, columns - 1), run_at(span, i), w[step][t][i].at);
  };
  if (!Io::STABLE) lg_grid_dep_wait();
#pragma unroll
  for (int s = 0; s < STEPS; ++s) fetch(s, s * STRIDE + near);
#pragma unroll
  for (int i = 0; i < MINE; ++i)
    if (stores(i)) io.fetch_early(outs[i], row_of(i), n);
  const Rows<Io> rows(io);
#pragma unroll
  for (int i = 0; i < MINE; ++i)
    if (stores(i)) io.fetch(outs[i], row_of(i), n);
  rows.prepare();

  const auto words = [](const Run& run, bool live) {
    uint4 all;
    memcpy(&all, &run, sizeof all);
    return live ? all : uint4{};
  };
  f32 sums[TILES][4] = {};
#pragma unroll 1
  for (int start = 0; start < SPANS; start += STEPS * STRIDE) {
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      const int span = start + s * STRIDE + near;
      const bool live = SPANS % (STEPS * STRIDE) == 0 || (SPANS <= STEPS * STRIDE && (s + 1) * STRIDE <= SPANS) || span < SPANS;
#pragma unroll
      for (int i = 0; i < SPAN; ++i) {
        const uint4 upper = words(rows.load(line, run_at(span, i)), live);
        const uint4 lower = Io::M > 8 ? words(rows.load(line + 8, run_at(span, i)), live) : uint4{};
        const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
#pragma unroll
        for (int t = 0; t < TILES; ++t) {
          const uint4 b = words(w[s][t][i], live);
          lg_mma(sums[t], a, b.x, b.y), lg_mma(sums[t], a + 4, b.z, b.w);
        }
      }
      if (start + STEPS * STRIDE < SPANS) fetch(s, span + STEPS * STRIDE);
    }
  }

  f32* const parts = (f32*)lg_scratch_bytes<WARPS * 16 * SHARE * sizeof(f32)>();
#pragma unroll
  for (int t = 0; t < TILES; ++t)
#pragma unroll
    for (int i = 0; i < (Io::M > 8 ? 4 : 2); ++i)
      parts[(warp * 16 + line + i / 2 * 8) * SHARE + 8 * t + threadIdx.x % 4 * 2 + i % 2] = sums[t][i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < MINE; ++i)
    if (stores(i)) {
      f32 sum[1] = {};
#pragma unroll
      for (int part = 0; part < WARPS; ++part) sum[0] += parts[part * 16 * SHARE + i * Io::THREADS + threadIdx.x];
      io.store(outs[i], row_of(i), n, sum);
    }
}
