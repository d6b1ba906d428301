// GEMV by FMA in float32, with split-K inside the block.
//
// A group of GROUP neighbouring threads takes one column, and each thread STEPS vectors of its weights.
// All of those are fetched before any is used and, if they are invariant, before the previous kernel has
// finished.
//
// Requires: VECS <= GROUP * STEPS, and GROUP is a power of two.
#pragma once
#include "gemm/gemv_input.cuh"

namespace lg::gemv {

template <class Out, class Io>
LG_FN void columns_fma(const Io& io, idx first, char* smem) {
  typedef typename Io::Dtype Dtype;
  constexpr int M = Io::M, WIDTH = Io::WIDTH, STEPS = Io::STEPS, GROUP = Io::GROUP, VECS = Io::VECS;
  // A thread stores rows member, member + GROUP and so on.
  constexpr int MINE = (M + GROUP - 1) / GROUP;
  const int member = threadIdx.x % GROUP;
  Out outs[MINE] = {};
  const idx n = first + threadIdx.x / GROUP, columns = io.columns(outs[0]);
  const auto stores = [&](int i) { return n < columns && member + i * GROUP < io.rows(); };

  typename Io::Element w[STEPS][WIDTH];
  if (!Io::INVARIANT) lg_grid_dep_wait();
#pragma unroll
  for (int s = 0; s < STEPS; ++s) io.load_w(outs[0], lg_min(n, columns - 1), lg_min(s * GROUP + member, VECS - 1), w[s]);
#pragma unroll
  for (int i = 0; i < MINE; ++i)
    if (stores(i)) io.fetch_early(outs[i], member + i * GROUP, n);
  const Rows<Io> rows(io, smem);
#pragma unroll
  for (int i = 0; i < MINE; ++i)
    if (stores(i)) io.fetch(outs[i], member + i * GROUP, n);
  rows.prepare();

  struct Acc { f32 at[M]; } acc = {};
#pragma unroll
  for (int m = 0; m < M; ++m)
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      const auto x = rows.load(m, s * GROUP + member);
      f32 part = 0;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) part = fmaf(Dtype::widen(x.at[i]), Dtype::widen(w[s][i]), part);
      if (s * GROUP + member < VECS) acc.at[m] += part;
    }
  static_assert(GROUP <= 32 || Io::THREADS / 32 * sizeof(Acc) <= Io::SCRATCH_BYTES);
  acc = lg_reduce_block<GROUP>(acc, [](Acc a, Acc b) {
#pragma unroll
    for (int m = 0; m < M; ++m) a.at[m] += b.at[m];
    return a;
  }, (Acc*)smem);
#pragma unroll
  for (int i = 0; i < MINE; ++i) {
    f32 sum[1] = {};
#pragma unroll
    for (int m = i * GROUP; m < M && m < (i + 1) * GROUP; ++m) sum[0] = m % GROUP == member ? acc.at[m] : sum[0];
    if (stores(i)) io.store(outs[i], member + i * GROUP, n, sum);
  }
}

}  // namespace lg::gemv
