// Flash-Decoding in a persistent kernel: up to GRID_SPLITS blocks divide a row's keys, and merge through the workspace.
//
// Merging costs an exchange, so the number of blocks follows the keys that are live, and a few keys get one. A block
// posts each channel of its result with the row's max and sum and a tag, as one 16-byte word.
#pragma once
#include "attention/flash_decode.cuh"
#include "persistent/runtime.cuh"

namespace lg::grid_attention {

using namespace persistent;

template <class Io>
struct Split : Io {
  static constexpr int ITEMS = Io::ROWS * Io::VALUE_DIM, AT_ONCE = Io::GRID_SPLITS <= 12 ? Io::GRID_SPLITS : 8;
  // [GRID_SPLITS][ITEMS], of the blocks that have these rows.
  uint4* partials;
  int split, splits;
  u32 tag;

  LG_FN void post(int item, f32 row_max, f32 row_sum, f32 out) const {
    asm volatile("{ .reg .b64 low, high; .reg .b128 all; mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4};"
                 "mov.b128 all, {low, high}; st.relaxed.gpu.global.b128 [%0], all; }"
                 ::"l"(partials + split * ITEMS + item), "f"(row_max), "f"(row_sum), "f"(out), "r"(tag));
  }

  // Gives `use` this block's share of the items.
  template <class Use>
  LG_FN void merge_blocks(Use use) const {
#pragma unroll 1
    for (int item = (threadIdx.x / 32 * splits + split) * 32 + threadIdx.x % 32; item < ITEMS; item += splits * THREADS) {
      f32 row_max = -LG_INFINITY, row_sum = 0, out = 0;
#pragma unroll 1
      for (int first = 0; first < splits; first += AT_ONCE) {
        f32 parts[AT_ONCE][3];
        for (Patience patience;; patience.spend()) {
          u32 differs = 0, tags[AT_ONCE];
#pragma unroll
          for (int n = 0; n < AT_ONCE; ++n)
            asm volatile("{ .reg .b64 low, high; .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%4];"
                         "mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
                         : "=f"(parts[n][0]), "=f"(parts[n][1]), "=f"(parts[n][2]), "=r"(tags[n])
                         : "l"(partials + min(first + n, splits - 1) * ITEMS + item));
#pragma unroll
          for (u32 seen : tags) differs |= seen ^ tag;
          if (!differs) break;
        }
        f32 next_max = row_max;
#pragma unroll
        for (const auto& part : parts) next_max = fmaxf(next_max, part[0]);
        const auto factor = [base = next_max == -LG_INFINITY ? 0 : next_max](f32 x) {
          return lg_exp2<sizeof(typename Io::Dtype::Element) == 4>((x - base) * LOG2_E);
        };
        row_sum *= factor(row_max), out *= factor(row_max), row_max = next_max;
#pragma unroll
        for (int n = 0; n < AT_ONCE; ++n)
          if (first + n < splits) row_sum = fmaf(factor(parts[n][0]), parts[n][1], row_sum), out = fmaf(factor(parts[n][0]), parts[n][2], out);
      }
      use(item / Io::VALUE_DIM, item % Io::VALUE_DIM, row_max, row_sum, out);
    }
  }
};

// Whether the block had work, and so has called `io.wait`.
template <class Io>
LG_FN bool run(const Io& io, u32 tile, char* smem, u32* words, u32 tag) {
  constexpr int MOST = Io::GRID_SPLITS;
  idx keys = io.keys();
  if constexpr (Io::KNOWS_LENGTH)
    keys = attention::AttentionMask<Io>(io, tile / MOST / (io.tiles() / MOST / io.batch())).live;
  if (Io::WINDOW) keys = lg_min(keys, Io::WINDOW);
  const int splits = keys <= Io::UNSPLIT_KEYS ? 1 : lg_min((keys - 1) / Io::KEYS_PER_SPLIT + 1, MOST);
  const Split<Io> block = {io, (uint4*)words + tile / MOST * MOST * Split<Io>::ITEMS, (int)(tile % MOST), splits, tag};
  // A block may post nothing for any number of trips. Its words must not get so old that their tag comes round again.
  if (MOST > 1 && tag % 0x8000 == 0 && (splits == 1 || block.split >= splits))
    for (int item = threadIdx.x; item < block.ITEMS; item += THREADS) block.post(item, 0, 0, 0);
  if (block.split >= splits) return false;
  decode_attention::run(block, tile, smem);
  return true;
}

}  // namespace lg::grid_attention
