// y[m, n] = sum over k of x[m, k] * w[n, k], for a few rows m: the product of decoding.
//
// A group of GROUP neighbouring threads takes one n, and each thread STEPS runs of WIDTH weights. All
// of a thread's weights are fetched before any is used and, if they are stable, before the previous
// kernel has finished. Sums are in float32.
//
// Requires: WIDTH divides the depth, RUNS = depth / WIDTH <= GROUP * STEPS, and GROUP is a power of two.

template <class Io>
LG_FN void lg_matvec(const Io io) {
  constexpr int M = Io::M, WIDTH = Io::WIDTH, STEPS = Io::STEPS, GROUP = Io::GROUP, RUNS = Io::RUNS;
  const idx n = (idx)blockIdx.x * (Io::THREADS / GROUP) + threadIdx.x / GROUP;
  const int member = threadIdx.x % GROUP;

  // Indices past an end are clamped, so that no branch separates the loads.
  f32 w[STEPS][WIDTH];
  if (!Io::STABLE) lg_wait();
#pragma unroll
  for (int s = 0; s < STEPS; ++s)
    io.load_w(lg_min(n, io.outputs() - 1), lg_min(s * GROUP + member, RUNS - 1), w[s]);
  if (Io::STABLE) lg_wait();

  f32 sums[M];
#pragma unroll
  for (int m = 0; m < M; ++m) {
    sums[m] = 0;
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      f32 x[WIDTH], part = 0;
      io.load_x(m, lg_min(s * GROUP + member, RUNS - 1), x);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) part = fmaf(x[i], w[s][i], part);
      if (s * GROUP + member < RUNS) sums[m] += part;
    }
  }

  struct Sums { f32 at[M]; } all;
  memcpy(all.at, sums, sizeof sums);
  all = lg_reduce_group<GROUP, Io::THREADS>(all, [](Sums a, Sums b) {
#pragma unroll
    for (int m = 0; m < M; ++m) a.at[m] += b.at[m];
    return a;
  });
#pragma unroll
  for (int m = 0; m < M; ++m)
    if (member == m % GROUP && n < io.outputs()) io.store(m, n, all.at[m]);
}
