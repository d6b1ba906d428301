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
  // A TEAM of threads normalises a row, each of them EACH runs of it.
  static constexpr int TEAM = Io::TEAM, EACH = (VECS + TEAM - 1) / TEAM;
  typedef Pack<Element, WIDTH> Run;

  const Io& io;
  char* const smem;
  f32 gain[EACH][WIDTH], shift[EACH][WIDTH];

  static LG_FN int run_of(int i) { return i * TEAM + threadIdx.x % TEAM; }
  LG_FN Element* staged(int row, int run) const { return (Element*)(smem + Io::SCRATCH_BYTES) + (row * Io::PITCH + run) * WIDTH; }

  LG_FN void fetch_norm() {
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if constexpr (Io::HAS_GAIN) io.load_gain(lg_min(run_of(i), VECS - 1), gain[i]);
      if constexpr (Io::HAS_SHIFT) io.load_shift(lg_min(run_of(i), VECS - 1), shift[i]);
    }
  }

  // Waits for the previous kernel, having fetched what can be before that.
  LG_FN Rows(const Io& io, char* smem) : io(io), smem(smem) {
    if (Io::STABLE_NORM) fetch_norm();
    lg_grid_dep_wait();
    if (!Io::STABLE_NORM) fetch_norm();
  }

  template <class Term>
  LG_FN f32 mean(Term term) const {
    static_assert(TEAM <= 32 || THREADS / 32 * sizeof(f32) <= Io::SCRATCH_BYTES);
    f32 sums[2] = {};
#pragma unroll
    for (int i = 0; i < EACH; ++i)
#pragma unroll
      for (int e = 0; e < WIDTH; ++e) sums[e % 2] += run_of(i) < VECS ? term(i, e) : 0;
    return lg_reduce_block<TEAM>(sums[0] + sums[1], [](f32 a, f32 b) { return a + b; }, (f32*)smem) * (1.0f / (VECS * WIDTH));
  }

  // Every thread calls it before `load`.
  LG_FN void prepare() const {
    if constexpr (Io::NORM) {
      // Only teams of several warps need the others to join their barriers.
      const int row = threadIdx.x / TEAM;
      if (TEAM > 32 || threadIdx.x / 32 * 32 / TEAM < io.rows()) {
        Run x[EACH];
#pragma unroll
        for (int i = 0; i < EACH; ++i) io.load_x(lg_min(row, io.rows() - 1), lg_min(run_of(i), VECS - 1), x[i].at);
        const f32 centre = Io::CENTRED ? mean([&](int i, int e) { return Dtype::widen(x[i].at[e]); }) : 0;
        const auto centred = [&](int i, int e) { return Dtype::widen(x[i].at[e]) - centre; };
        const f32 scale = rsqrtf(mean([&](int i, int e) { return centred(i, e) * centred(i, e); }) + io.eps());
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
#pragma unroll
          for (int e = 0; e < WIDTH; ++e) {
            f32 y = centred(i, e) * scale;
            if (Io::HAS_GAIN) y *= gain[i][e];
            if (Io::HAS_SHIFT) y += shift[i][e];
            x[i].at[e] = Dtype::narrow(y);
          }
          if (row < io.rows() && run_of(i) < VECS) lg_store(staged(row, run_of(i)), x[i]);
        }
      }
      __syncthreads();
    }
  }

  // Beyond an end it repeats the last row or run, so that no branch separates the loads.
  LG_FN Run load(int row, int run) const {
    row = lg_min(row, io.rows() - 1), run = lg_min(run, VECS - 1);
    if constexpr (Io::NORM) return lg_load<Element, WIDTH>(staged(row, run));
    Run x;
    io.load_x(row, run, x.at);
    return x;
  }
};

}  // namespace lg::gemv
