// Solves a x = b by forward substitution, for lower triangles a [batch, n, n] and b [batch, n, m].
//
// GROUP neighbouring threads share a column, and each row's sum. Rows that are solved are read back
// from x.
//
// Requires: GROUP is 1 or 32. The text before this defines T and its arithmetic.

template <int GROUP, int THREADS, bool UNIT>
LG_FN void lg_solve(const T* a, const T* b, T* x, idx columns, idx n, idx m) {
  const idx column = (idx)blockIdx.x * (THREADS / GROUP) + threadIdx.x / GROUP;
  const int member = threadIdx.x % GROUP;
  lg_grid_dep_wait();
  if (column >= columns) return;
  const idx start = column / m * n * m + column % m;
  a += column / m * n * n;
  for (idx i = 0; i < n; ++i, a += n) {
    T sum = {};
#pragma unroll 4
    for (idx j = member; j < i; j += GROUP) sum = plus(sum, times(a[j], x[start + j * m]));
    sum = lg_reduce_group<GROUP, THREADS>(sum, [](T p, T q) { return plus(p, q); });
    const T rest = minus(b[start + i * m], sum);
    if (member == 0) x[start + i * m] = UNIT ? rest : over(rest, a[i]);
    if constexpr (GROUP > 1) __syncwarp();
  }
}
