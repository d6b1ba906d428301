// What the quantised GEMMs share: a warp's 16 rows of weights, from a stage in shared memory to the A operand of an MMA.
//
// The GEMMs compute the transposed result, since only A can come from registers. A stage has 128 bytes of each row, as a
// `Tile`, and is used by quarters. The scales do not pass through shared memory, as their rows have any length. Each
// thread of a quad fetches those of one quarter, a stage ahead, and passes them to the others.
#pragma once
#include "gemm/gemm_epilogue.cuh"
#include "gemm/quantized_fragments.cuh"

namespace lg::quantized {

template <class Io, class Own>
struct WithFormat : Io {
  typedef Own Format;
};

// The formats of the weights that lie side by side, and the columns at which they end.
template <class Format, int END>
struct Columns {};
template <class... All>
struct Formats {};

// Runs `Kernel` for a tile that starts at `column`. It lies within one format.
template <template <class> class Kernel, class Io, class Format, int END, class... Rest>
LG_FN void dispatch(const Io& io, idx column, u32 tile, char* smem, Formats<Columns<Format, END>, Rest...>) {
  if (!sizeof...(Rest) || column < END) Kernel<WithFormat<Io, Format>>::run({io}, tile, smem);
  else if constexpr (sizeof...(Rest) > 0) dispatch<Kernel>(io, column, tile, smem, Formats<Rest...>{});
}

template <class Io>
struct WeightRows {
  typedef typename Io::Format Format;
  // So many neighbours in a quarter surely share a scale.
  static constexpr int STAGE_K = 8 * Format::PER_VEC, QUARTER_K = STAGE_K / 4;
  static constexpr int RUN = Format::GROUP % QUARTER_K == 0 ? QUARTER_K : Format::GROUP % 32 ? 16 : 32, RUNS = QUARTER_K / RUN;

  typename Format::Stored next[2][RUNS];
  u32 groups[2][RUNS];

  // `column` is the weights' row for the first of the warp's 16.
  LG_FN void fetch_scales(const Io& io, idx column, u32 stage) {
#pragma unroll
    for (int i = 0; i < 2 * RUNS; ++i) {
      const u32 k = min(stage * STAGE_K + threadIdx.x % 4 * QUARTER_K + i % RUNS * RUN, Io::K - 1u);
      const idx own = lg_min(column + threadIdx.x % 32 / 4 + i / RUNS * 8, (io.columns() << Io::PAIRED) - 1);
      next[i / RUNS][i % RUNS] = *(const typename Format::Stored*)io.scales(own, k / Format::GROUP);
    }
  }

  // Brings those of the stages up to `end` into the L2 cache. From memory they would queue behind the weights in flight.
  static LG_FN void prefetch_scales(const Io& io, idx column, u32 first, u32 end) {
    constexpr u32 APART = 64 / sizeof(typename Format::Stored);
    const idx own = lg_min(column + threadIdx.x % 16, (io.columns() << Io::PAIRED) - 1);
    const u32 last = (min(end * STAGE_K, (u32)Io::K) - 1) / Format::GROUP;
#pragma unroll 1
    for (u32 group = first * STAGE_K / Format::GROUP + threadIdx.x / 16 % 2 * APART; group < last + APART; group += 2 * APART)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(io.scales(own, min(group, last))));
  }

  LG_FN void take_scales() {
#pragma unroll
    for (int i = 0; i < 2 * RUNS; ++i) groups[i / RUNS][i % RUNS] = Format::rounded(next[i / RUNS][i % RUNS]);
  }

  // Four registers for each 16 of K. `tile` starts at the warp's first row.
  template <class Mma, int ROWS>
  LG_FN void dequantize(u32* fragments, Tile<Mma, ROWS> tile, int quarter) const {
    u32 own[2][RUNS];
#pragma unroll
    for (int i = 0; i < 2 * RUNS; ++i) own[i / RUNS][i % RUNS] = __shfl_sync(~0u, groups[i / RUNS][i % RUNS], quarter, 4);
    if constexpr (Format::IS_INT4) {
      u32 words[4];
      lg_ldmatrix_tile<false, true>(words, tile, 0, 2 * quarter);
#pragma unroll
      for (int i = 0; i < 16; ++i) fragments[i] = Format::nibbles(words[i / 8 * 2 + i % 2], i / 2 % 4, own[i % 2][i / 4 * 16 / RUN]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int at = tile.from_row(i % 2 * 8).vec(threadIdx.x % 32 / 4, 2 * quarter + i / 4) + i / 2 % 2 * 8 + lg_my_column();
        fragments[i] = Format::bytes(*(const u16*)(tile.smem + at), 0, own[i % 2][i / 4 * 16 / RUN]);
      }
    }
  }
};

// Stages a warp's accumulators, whose 16 rows are the tile's columns from `column` on, or `adds` them to what is there.
template <class Io, int COUNT>
LG_FN void stage_transposed(const gemm::Staging<Io>& staging, const f32 (&acc)[COUNT], int column, bool adds = false) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    auto& element = *staging.element(i / 4 * 8 + lg_my_column() + i % 2, column + i / 2 % 2 * 8 + threadIdx.x % 32 / 4);
    element = Io::Staged::narrow(adds ? Io::Staged::widen(element) + acc[i] : acc[i]);
  }
}

}  // namespace lg::quantized
