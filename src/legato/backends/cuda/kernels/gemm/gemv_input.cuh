// The rows x of a GEMV, with the LayerNorm or RMSNorm before it fused in.
//
// The first SCRATCH_BYTES of shared memory are for reductions, and the normalised rows follow.
#pragma once
#include "common/dtypes.cuh"

namespace lg::gemv {

template <class Io>
struct Rows {
  typedef typename Io::Dtype Dtype;
  typedef typename Io::Element Element;
  static constexpr int WIDTH = Io::WIDTH, VECS = Io::VECS, THREADS = Io::THREADS;
  // ROW_THREADS threads normalise a row, each of them EACH vectors of it.
  static constexpr int ROW_THREADS = Io::ROW_THREADS, EACH = (VECS + ROW_THREADS - 1) / ROW_THREADS;
  typedef Pack<Element, WIDTH> Vec;

  const Io& io;
  char* const smem;
  f32 gain[EACH][WIDTH], shift[EACH][WIDTH];

  static LG_FN int vec_of(int i) { return i * ROW_THREADS + threadIdx.x % ROW_THREADS; }
  LG_FN Element* staged(int row, int vec) const { return (Element*)(smem + Io::SCRATCH_BYTES) + (row * Io::PITCH + vec) * WIDTH; }

  LG_FN void fetch_norm() {
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if constexpr (Io::HAS_GAIN) io.load_gain(lg_min(vec_of(i), VECS - 1), gain[i]);
      if constexpr (Io::HAS_SHIFT) io.load_shift(lg_min(vec_of(i), VECS - 1), shift[i]);
    }
  }

  // Waits for the previous kernel, having fetched what can be before that.
  LG_FN Rows(const Io& io, char* smem) : io(io), smem(smem) {
    if (Io::INVARIANT_NORM) fetch_norm();
    io.wait();
    if (!Io::INVARIANT_NORM) fetch_norm();
  }

  // Each `pass` has scratch of its own, and so needs only one barrier.
  template <class Term>
  LG_FN f32 mean(int pass, Term term) const {
    constexpr int WARPS = ROW_THREADS / 32;
    static_assert(WARPS <= 1 || 2 * THREADS / 32 * sizeof(f32) <= Io::SCRATCH_BYTES);
    f32 sums[2] = {};
#pragma unroll
    for (int i = 0; i < EACH; ++i)
#pragma unroll
      for (int e = 0; e < WIDTH; ++e) sums[e % 2] += vec_of(i) < VECS ? term(i, e) : 0;
    f32 sum = lg_reduce_warp<(WARPS ? 32 : ROW_THREADS)>(sums[0] + sums[1], [](f32 a, f32 b) { return a + b; });
    if constexpr (WARPS > 1) {
      f32* const parts = (f32*)smem + pass * (THREADS / 32);
      if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = sum;
      lg_sync_block();
      auto all = lg_load<f32, WARPS>(parts + threadIdx.x / ROW_THREADS * WARPS);
#pragma unroll
      for (int n = WARPS - 1; n > 0; --n) all.at[n & n - 1] += all.at[n];
      sum = all.at[0];
    }
    return sum * (1.0f / (VECS * WIDTH));
  }

  // Every thread calls it before `load`.
  LG_FN void prepare() const {
    if constexpr (Io::NORM) {
      // Only rows of several warps need the others to join their barriers.
      const int row = threadIdx.x / ROW_THREADS;
      if (ROW_THREADS > 32 || threadIdx.x / 32 * 32 / ROW_THREADS < io.rows()) {
        Vec x[EACH];
#pragma unroll
        for (int i = 0; i < EACH; ++i) io.load_x(lg_min(row, io.rows() - 1), lg_min(vec_of(i), VECS - 1), x[i].at);
        const f32 centre = Io::CENTRED ? mean(0, [&](int i, int e) { return Dtype::widen(x[i].at[e]); }) : 0;
        const auto centred = [&](int i, int e) { return Dtype::widen(x[i].at[e]) - centre; };
        const f32 scale = rsqrtf(mean(1, [&](int i, int e) { return centred(i, e) * centred(i, e); }) + io.eps());
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
#pragma unroll
          for (int e = 0; e < WIDTH; ++e) {
            f32 y = centred(i, e) * scale;
            if (Io::HAS_GAIN) y *= gain[i][e];
            if (Io::HAS_SHIFT) y += shift[i][e];
            x[i].at[e] = Dtype::narrow(y);
          }
          if (row < io.rows() && vec_of(i) < VECS) lg_store(staged(row, vec_of(i)), x[i]);
        }
      }
      lg_sync_block();
    }
  }

  // Beyond an end it repeats the last row or vector, so that no branch separates the loads.
  LG_FN Vec load(int row, int vec) const {
    row = lg_min(row, io.rows() - 1), vec = lg_min(vec, VECS - 1);
    if constexpr (Io::NORM) return lg_load<Element, WIDTH>(staged(row, vec));
    Vec x;
    io.load_x(row, vec, x.at);
    return x;
  }
};

}  // namespace lg::gemv
