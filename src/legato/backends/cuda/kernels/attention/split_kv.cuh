// What the Flash-Decoding kernels share: which queries and keys a block takes, and merging the softmaxes of its parts.
//
// A block takes ROWS rows. Those are queries, each in the PACK heads that share a key head. KV_SPLITS blocks of a
// cluster divide the keys, and merge through shared memory. PARTS such clusters divide them too, and each stores its
// own result for another kernel to merge. In a persistent kernel, up to GRID_SPLITS blocks do, as grid_attention.cuh
// says. The order of every sum is fixed.
#pragma once
#include "attention/mask.cuh"

namespace lg::attention {

template <class Io>
struct SplitKv {
  static constexpr int ROWS = Io::ROWS, PACK = Io::PACK, WARPS = Io::THREADS / 32, KV_SPLITS = Io::KV_SPLITS;
  static constexpr int SPLITS = KV_SPLITS * Io::PARTS * Io::GRID_SPLITS, ROWS_PER_BLOCK = (ROWS + KV_SPLITS - 1) / KV_SPLITS;

  // A row's softmax over some keys, with its result not yet divided by the sum.
  struct Partial {
    f32 row_max, row_sum, out[Io::VALUE_DIM];
  };

  const Io& io;
  Partial* const of_warps;
  idx split, batch, first_head, key_head, top;

  LG_FN SplitKv(const Io& io, u32 tile, char* smem) : io(io), of_warps((Partial*)smem), split(tile % SPLITS) {
    static_assert((WARPS * ROWS + (KV_SPLITS > 1) * KV_SPLITS * ROWS_PER_BLOCK) * sizeof(Partial) <= Io::SHARED_BYTES);
    const uidx tiles = (io.queries() * PACK + ROWS - 1) / ROWS, groups = io.heads() / PACK, item = tile / SPLITS;
    top = item % tiles * ROWS, first_head = item / tiles % groups * PACK, batch = item / tiles / groups;
    key_head = first_head / (io.heads() / io.key_heads());
    // Says early that this block has started, which the others must know before they write to it.
    if constexpr (KV_SPLITS > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  // The blocks that divide the keys.
  LG_FN int splits() const {
    if constexpr (Io::GRID_SPLITS > 1) return io.splits;
    else return SPLITS;
  }

  // A row beyond the last is the last again.
  LG_FN Query query(int row) const {
    const uidx at = lg_min(top + (row < ROWS ? row : ROWS - 1), io.queries() * PACK - 1);
    return {first_head + (idx)(at % PACK), (idx)(at / PACK)};
  }

  // A key from `end` on is the one before that.
  LG_FN Row key_row(idx key, idx end) const { return cache_row(io, batch, key_head, lg_min(key, end - 1)); }

  // Where a warp leaves what it found.
  LG_FN Partial& of_warp(int row) const { return of_warps[row * WARPS + threadIdx.x / 32]; }

  LG_FN void merge_and_store() const {
    Partial* const of_blocks = of_warps + WARPS * ROWS;
    const int rank = split % KV_SPLITS;
    lg_sync_block();
    if constexpr (KV_SPLITS > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
    merge<WARPS, ROWS>(of_warps, [&](int row, int channel, f32 row_max, f32 row_sum, f32 out) {
      if constexpr (KV_SPLITS > 1) {
        // The blocks take the rows in turn.
        Partial* const to = lg_in_block(&of_blocks[row / KV_SPLITS * KV_SPLITS + rank], row % KV_SPLITS);
        if (channel == 0) to->row_max = row_max, to->row_sum = row_sum;
        to->out[channel] = out;
      } else if (splits() == 1 || Io::GRID_SPLITS == 1) {
        store(row, channel, row_max, row_sum, out);
      } else if constexpr (Io::GRID_SPLITS > 1) {
        io.post(row * Io::VALUE_DIM + channel, row_max, row_sum, out);
      }
    });
    if constexpr (Io::GRID_SPLITS > 1)
      if (splits() > 1) io.merge_blocks([&](int row, int channel, f32 row_max, f32 row_sum, f32 out) { store(row, channel, row_max, row_sum, out); });
    if constexpr (KV_SPLITS > 1) {
      lg_sync_cluster();
      if (rank >= ROWS) return;
      merge<KV_SPLITS, ROWS_PER_BLOCK>(of_blocks, [&](int n, int channel, f32 row_max, f32 row_sum, f32 out) {
        if (n * KV_SPLITS + rank < ROWS) store(n * KV_SPLITS + rank, channel, row_max, row_sum, out);
      });
    }
  }

 private:
  // Gives `use` each channel of each of MERGED rows, from COUNT partials that lie together.
  template <int COUNT, int MERGED, class Use>
  static LG_FN void merge(const Partial* partials, Use use) {
#pragma unroll 2
    for (u32 item = threadIdx.x; item < MERGED * Io::VALUE_DIM; item += Io::THREADS) {
      const int row = item / Io::VALUE_DIM, channel = item % Io::VALUE_DIM;
      const Partial* const parts = partials + row * COUNT;
      f32 row_max = -LG_INFINITY, row_sum = 0, out = 0;
#pragma unroll
      for (int n = 0; n < COUNT; ++n) row_max = fmaxf(row_max, parts[n].row_max);
      const f32 base = row_max == -LG_INFINITY ? 0 : row_max;
#pragma unroll
      for (int n = 0; n < COUNT; ++n) {
        const f32 factor = lg_exp2<sizeof(typename Io::Dtype::Element) == 4>((parts[n].row_max - base) * LOG2_E);
        row_sum = fmaf(factor, parts[n].row_sum, row_sum);
        out = fmaf(factor, parts[n].out[channel], out);
      }
      use(row, channel, row_max, row_sum, out);
    }
  }

  LG_FN void store(int row, int channel, f32 row_max, f32 row_sum, f32 out) const {
    if (top + row >= io.queries() * PACK) return;
    const Query at = query(row);
    const idx outer = (Io::PARTS > 1 ? split / KV_SPLITS * io.batch() : 0) + batch;
    lg_put<typename Io::Out0>(io, {row_sum == 0 ? 0 : out / row_sum}, outer, at.head, at.token, channel);
    if constexpr (Io::PARTS > 1)
      if (channel == 0) {
        lg_put<typename Io::Out1>(io, {row_max}, outer, at.head, at.token);
        lg_put<typename Io::Out2>(io, {row_sum == 0 ? 0 : logf(row_sum)}, outer, at.head, at.token);
      }
  }
};

}  // namespace lg::attention
