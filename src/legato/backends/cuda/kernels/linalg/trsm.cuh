// TRSM by forward substitution: solves a x = b for lower triangles a [batch, n, n] and b [batch, n, m].
//
// GROUP neighbouring threads share a column, and each row's sum. Rows that are solved are read back
// from x.
//
// Requires: GROUP is 1 or 32. Io has T and its arithmetic.
#pragma once
#include "prelude.cuh"

namespace lg::solve {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::T T;
  constexpr int GROUP = Io::GROUP, THREADS = Io::THREADS;
  const T *a = io.in0, *const b = io.in1;
  T* const x = io.out0;
  const idx columns = io.columns(), n = io.n(), m = io.m();
  const idx column = (idx)tile * (THREADS / GROUP) + threadIdx.x / GROUP;
  const int member = threadIdx.x % GROUP;
  lg_grid_dep_wait();
  if (column >= columns) return;
  const idx start = column / m * n * m + column % m;
  a += column / m * n * n;
  for (idx i = 0; i < n; ++i, a += n) {
    T sum = {};
#pragma unroll 4
    for (idx j = member; j < i; j += GROUP) sum = Io::plus(sum, Io::times(a[j], x[start + j * m]));
    sum = lg_reduce_warp<GROUP>(sum, [](T p, T q) { return Io::plus(p, q); });
    const T rest = Io::minus(b[start + i * m], sum);
    if (member == 0) x[start + i * m] = Io::UNIT ? rest : Io::over(rest, a[i]);
    if constexpr (GROUP > 1) __syncwarp();
  }
}

}  // namespace lg::solve
