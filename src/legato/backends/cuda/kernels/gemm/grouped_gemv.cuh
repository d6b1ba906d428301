// The grouped GEMV: each of a few rows reads the matrix of its own expert, as in a decode step of a mixture of experts.
//
// A block takes two tiles of eight columns, for SLOTS rows. It stores their sum, by their shares, if WEIGHTED, and else
// has only one. With HALVES its tiles are the same columns of each half of W. SPLIT warps take turns along a row, and four
// neighbouring threads a column of each tile, with STEPS vectors of it in flight. Blocks of the same columns are neighbours,
// so rows that chose one expert meet in L2.
//
// With GUESSES, the groups were probably written some kernels ago. It then reads them and starts on their weights before the
// previous kernel has finished, and starts again if they turn out to differ.
//
// On tensor cores the tiles are the A operand, and the row is every column of B.
#pragma once
#include "common/mma.cuh"
#include "gemm/gemv_input.cuh"
#include "gemm/grouped_operands.cuh"

namespace lg::grouped_gemv {

constexpr int TILES = 2;

// One row of x, as if there were no others.
template <class Io>
struct OneRow : Io {
  idx row;

  LG_FN idx rows() const { return 1; }
  LG_FN void load_x(idx, idx vec, typename Io::Element (&x)[Io::WIDTH]) const { Io::load_x(row, vec, x); }
};

template <class Io, class Input, class Weights>
LG_FN void accumulate(f32 (&acc)[4], const Input& input, const Weights (&weights)[TILES], int vec, bool live) {
  typedef typename Io::Dtype Dtype;
  constexpr int WIDTH = Io::WIDTH, PIECES = Io::LENGTH / WIDTH;
  Pack<typename Io::Element, Io::LENGTH> w[TILES];
#pragma unroll
  for (int t = 0; t < TILES; ++t) w[t] = weights[t].elements();
#pragma unroll
  for (int i = 0; i < PIECES; ++i) {
    const auto x = input.load(0, vec * PIECES + i);
    if constexpr (Io::TENSOR_CORES) {
      uint4 upper, lower, b;
      memcpy(&upper, w[0].at + 8 * i, 16), memcpy(&lower, w[1].at + 8 * i, 16), memcpy(&b, &x, 16);
      if (!live) b = {};
      const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
      lg_mma<Dtype>(acc, a, b.x, b.y), lg_mma<Dtype>(acc, a + 4, b.z, b.w);
    } else {
#pragma unroll
      for (int e = 0; e < WIDTH; ++e)
#pragma unroll
        for (int t = 0; t < TILES; ++t) {
          f32& sum = acc[2 * t + e % 2];
          sum = fmaf(live ? Dtype::widen(x.at[e]) : 0, Dtype::widen(w[t].at[i * WIDTH + e]), sum);
        }
    }
  }
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Dtype Dtype;
  typedef typename Io::W W;
  constexpr int STEPS = Io::STEPS, SPLIT = Io::SPLIT, SLOTS = Io::SLOTS, STRIDE = 4 * SPLIT;
  constexpr int VECS = W::COLUMNS / Io::LENGTH, N = Io::N, BLOCK_N = 8 * TILES >> Io::HALVES, WARPS = SLOTS * SPLIT;
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, near = warp % SPLIT * 4 + threadIdx.x % 4;
  const idx result = tile % (u32)io.results(), first = tile / (u32)io.results() * BLOCK_N, row = result * SLOTS + warp / SPLIT;
  const OneRow<Io> mine{io, row / io.repeats()};

  i32 expert = -1, group[1];
  grouped::Vector<Dtype, W, Io::LENGTH> w[STEPS][TILES];
  const auto is_live = [](int vec) { return VECS % (STEPS * STRIDE) == 0 || vec < VECS; };
  const auto fetch = [&](int step, int vec) {
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      const idx column = lg_min(first + line + (Io::HALVES ? 0 : 8 * t), N - 1);
      w[step][t].fetch(io, {Io::HALVES && t, expert, column, vec * Io::LENGTH}, is_live(vec));
    }
  };
  const auto start_on = [&](i32 chosen) {
    expert = chosen;
#pragma unroll
    for (int s = 0; s < STEPS; ++s) fetch(s, s * STRIDE + near);
  };
  // A guess may be any number. It bypasses L1, where it would leave a stale line.
  if constexpr (Io::GUESSES) start_on(min((u32)__ldcg(io.groups() + io.groups(row)), Io::EXPERTS - 1u));
  const gemv::Rows<OneRow<Io>> input(mine, smem);
  io.load_group(row, group);
  if (!Io::GUESSES || max(group[0], 0) != expert) start_on(max(group[0], 0));

  // A thread stores a column, or a pair of them. Unpaired halves lie N apart.
  constexpr int STORED = 8 * TILES >> Io::PAIRED;
  const idx column = first + threadIdx.x % BLOCK_N, place = column + threadIdx.x / BLOCK_N * N;
  const bool stores = threadIdx.x < STORED && column < N;
  typename Io::Out0 out;
  if (stores) io.fetch_early(out, result, place), io.fetch(out, result, place);
  f32 share[1];
  if constexpr (Io::WEIGHTED) io.load_share(row, share);
  input.prepare();

  f32 acc[4] = {};
#pragma unroll 1
  for (int start = near; start < VECS + near; start += STEPS * STRIDE) {
#pragma unroll
    for (int s = 0; s < STEPS; ++s) {
      const int vec = start + s * STRIDE;
      accumulate<Io>(acc, input, w[s], vec, is_live(vec));
      if (start + STEPS * STRIDE < VECS + near) fetch(s, vec + STEPS * STRIDE);
    }
  }

  // The norm has the first two words for each warp.
  static_assert((2 + 16 + 1) * WARPS * sizeof(f32) <= Io::SCRATCH_BYTES);
  f32 *const parts = (f32*)smem + 2 * WARPS, *const shares = parts + 16 * WARPS;
#pragma unroll
  for (int t = 0; t < TILES; ++t) {
    const f32 sum = Io::TENSOR_CORES ? acc[2 * t] : lg_reduce_warp<4>(acc[2 * t] + acc[2 * t + 1], [](f32 a, f32 b) { return a + b; });
    if (threadIdx.x % 4 == 0) parts[16 * warp + 8 * t + line] = group[0] < 0 ? 0 : sum;
  }
  if (Io::WEIGHTED && threadIdx.x % 32 == 0) shares[warp] = share[0];
  lg_sync_block();
  if (!stores) return;
  f32 sums[1 + Io::PAIRED] = {};
#pragma unroll
  for (int half = 0; half <= Io::PAIRED; ++half)
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
      f32 sum = 0;
#pragma unroll
      for (int part = 0; part < SPLIT; ++part) sum += parts[16 * (slot * SPLIT + part) + 8 * half + threadIdx.x];
      if constexpr (Io::WEIGHTED) {
        typedef typename Io::ShareDtype Share;
        sum = Share::widen(Share::narrow(Dtype::widen(Dtype::narrow(sum)) * shares[slot * SPLIT]));
      }
      sums[half] += sum;
    }
  io.store(out, result, place, sums);
}

}  // namespace lg::grouped_gemv
