// GEMV and small-M GEMM: a few rows x times one or more matrices of weights, as in a decode step.
//
// A block computes SHARE columns of one output. With NORM it first normalises x into shared memory,
// which every block repeats, as that costs less than a launch. The file that follows this one
// defines lg_columns, which does the rest.
//
// With BANDS, rows are cut into bands of M, and neighbouring blocks take the same columns of each.
//
// Requires: WIDTH divides the depth, and without BANDS there are at most M rows.

typedef LG_ELEMENT Element;
LG_FN f32 lg_widen(Element x) { return LG_WIDEN(x); }

template <class... Outs>
struct Outputs {};

template <class Io>
struct Rows {
  static constexpr int WIDTH = Io::WIDTH, VECS = Io::VECS, THREADS = Io::THREADS;
  // A TEAM of threads normalises a row, each of them EACH runs of it.
  static constexpr int TEAM = Io::TEAM, EACH = (VECS + TEAM - 1) / TEAM;
  typedef Pack<Element, WIDTH> Run;

  const Io& io;
  f32 gain[EACH][WIDTH], shift[EACH][WIDTH];

  static LG_FN int run_of(int i) { return i * TEAM + threadIdx.x % TEAM; }
  static LG_FN Element* staged(int row, int run) {
    extern __shared__ uint4 shared_words[];
    return (Element*)shared_words + (row * Io::PITCH + run) * WIDTH;
  }

  LG_FN void fetch_norm() {
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if constexpr (Io::HAS_GAIN) io.load_gain(lg_min(run_of(i), VECS - 1), gain[i]);
      if constexpr (Io::HAS_SHIFT) io.load_shift(lg_min(run_of(i), VECS - 1), shift[i]);
    }
  }

  // Waits for the previous kernel, having fetched what can be before that.
  LG_FN Rows(const Io& io) : io(io) {
    if (Io::STABLE_NORM) fetch_norm();
    lg_grid_dep_wait();
    if (!Io::STABLE_NORM) fetch_norm();
  }

  template <class Term>
  static LG_FN f32 mean(Term term) {
    f32 sums[2] = {};
#pragma unroll
    for (int i = 0; i < EACH; ++i)
#pragma unroll
      for (int e = 0; e < WIDTH; ++e) sums[e % 2] += run_of(i) < VECS ? term(i, e) : 0;
    return lg_reduce_group<TEAM, THREADS>(sums[0] + sums[1], [](f32 a, f32 b) { return a + b; }) * (1.0f / (VECS * WIDTH));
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
        const f32 centre = Io::CENTRED ? mean([&](int i, int e) { return lg_widen(x[i].at[e]); }) : 0;
        const auto centred = [&](int i, int e) { return lg_widen(x[i].at[e]) - centre; };
        const f32 scale = rsqrtf(mean([&](int i, int e) { return centred(i, e) * centred(i, e); }) + io.eps());
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
#pragma unroll
          for (int e = 0; e < WIDTH; ++e) {
            f32 y = centred(i, e) * scale;
            if (Io::HAS_GAIN) y *= gain[i][e];
            if (Io::HAS_SHIFT) y += shift[i][e];
            x[i].at[e] = LG_NARROW(y);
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

template <class Out, class Io>
LG_FN void lg_columns(const Io& io, idx first);

template <class Io, class Out, class... Rest>
LG_FN void lg_share_out(const Io& io, idx block, Outputs<Out, Rest...>) {
  const idx blocks = (io.columns(Out{}) + Out::SHARE - 1) / Out::SHARE;
  if (!sizeof...(Rest) || block < blocks) lg_columns<Out>(io, block * Out::SHARE);
  else if constexpr (sizeof...(Rest) > 0) lg_share_out(io, block - blocks, Outputs<Rest...>{});
}

// The rows from `top` on, as if there were no others.
template <class Io>
struct Band : Io {
  idx top;

  LG_FN idx rows() const { return lg_min(Io::rows() - top, Io::M); }
  LG_FN void load_x(idx row, idx run, Element (&x)[Io::WIDTH]) const { Io::load_x(top + row, run, x); }
  template <class Out>
  LG_FN void fetch_early(Out& out, idx row, idx column) const { Io::fetch_early(out, top + row, column); }
  template <class Out>
  LG_FN void fetch(Out& out, idx row, idx column) const { Io::fetch(out, top + row, column); }
  template <class Out>
  LG_FN void store(const Out& out, idx row, idx column, const f32 (&sum)[1]) const { Io::store(out, top + row, column, sum); }
};

template <class Io>
LG_FN void lg_gemv(const Io io) {
  if constexpr (Io::BANDS) {
    const u32 bands = (io.rows() + Io::M - 1) / Io::M;
    lg_share_out(Band<Io>{io, (idx)(blockIdx.x % bands * Io::M)}, blockIdx.x / bands, typename Io::All{});
  } else {
    lg_share_out(io, blockIdx.x, typename Io::All{});
  }
}
