// GEMV and small-M GEMM: a few rows x times one or more matrices of weights, as in a decode step.
//
// A block computes BLOCK_N columns of one output. With NORM it first normalises x into shared memory,
// which every block repeats, as that costs less than a launch. gemv_fma.cuh, gemv_mma.cuh or
// quantized_gemv.cuh does the rest.
//
// With M_TILES, rows are cut into tiles of M, and neighbouring blocks take the same columns of each.
//
// Requires: WIDTH divides K, and without M_TILES there are at most M rows.
#pragma once
#include "gemm/gemv_fma.cuh"
#include "gemm/gemv_mma.cuh"
#include "gemm/quantized_gemv.cuh"

namespace lg::gemv {

template <class... Outs>
struct Outputs {};

template <class Out, class Io>
LG_FN void columns(const Io& io, idx first, char* smem) {
  if constexpr (Io::QUANTIZED) columns_quantized<Out>(io, first, smem);
  else if constexpr (Io::TENSOR_CORES) columns_mma<Out>(io, first, smem);
  else columns_fma<Out>(io, first, smem);
}

// The blocks of each output follow those of the one before.
template <class Io, class Out, class... Rest>
LG_FN void dispatch(const Io& io, idx block, char* smem, Outputs<Out, Rest...>) {
  const idx blocks = (io.columns(Out{}) + Out::BLOCK_N - 1) / Out::BLOCK_N;
  if (!sizeof...(Rest) || block < blocks) columns<Out>(io, block * Out::BLOCK_N, smem);
  else if constexpr (sizeof...(Rest) > 0) dispatch(io, block - blocks, smem, Outputs<Rest...>{});
}

// The rows from `top` on, as if there were no others.
template <class Io>
struct MTile : Io {
  idx top;

  LG_FN idx rows() const { return lg_min(Io::rows() - top, Io::M); }
  LG_FN void load_x(idx row, idx vec, typename Io::Element (&x)[Io::WIDTH]) const { Io::load_x(top + row, vec, x); }
  template <class Out>
  LG_FN void fetch_early(Out& out, idx row, idx column) const { Io::fetch_early(out, top + row, column); }
  template <class Out>
  LG_FN void fetch(Out& out, idx row, idx column) const { Io::fetch(out, top + row, column); }
  template <class Out>
  LG_FN void store(const Out& out, idx row, idx column, const f32 (&sum)[1]) const { Io::store(out, top + row, column, sum); }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  if constexpr (Io::M_TILES) {
    const u32 m_tiles = (io.rows() + Io::M - 1) / Io::M;
    dispatch(MTile<Io>{io, (idx)(tile % m_tiles * Io::M)}, tile / m_tiles, smem, typename Io::All{});
  } else {
    dispatch(io, tile, smem, typename Io::All{});
  }
}

}  // namespace lg::gemv
