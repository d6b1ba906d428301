// A user's mask or bias, with whatever is fused into it, applied to a warp's accumulators.
//
// Loading it as accumulators lie would touch eight cache lines with each instruction, and wait for memory at each
// step. So the arrays that it reads along the keys, its sources, are copied a step ahead to shared memory of the warp's
// own. Their rows may start anywhere, as those of a relative-position shift do: the aligned vectors around are copied.
#pragma once
#include "attention/mask.cuh"

namespace lg::attention {

// QUERIES rows of KEYS elements of a source, or one row if it is the same for them all.
template <class Io, class Source, int QUERIES, int KEYS>
struct StagedSource {
  typedef typename Source::Element Element;
  static constexpr u32 ROWS = Source::BY_ROW ? QUERIES : 1, PITCH = KEYS * sizeof(Element) + 16, VECS = PITCH / 16 - (Source::ALIGNMENT == 16);
  static constexpr int BYTES = Source::USED * ROWS * PITCH;
  char* smem;

  static LG_FN u64 source(const AttentionMask<Io>& of, Query query, idx key) {
    return (u64)of.io.mask_source(Source{}, of.batch, query.head, of.query_start + query.token, of.key_start + key);
  }

  // Where a row starts in its first vector.
  static LG_FN u32 offset(u64 from) { return (u32)from & (16 - Source::ALIGNMENT); }

  template <class QueryAt>
  LG_FN void fetch(const AttentionMask<Io>& of, QueryAt query_at, idx first_key) const {
    if constexpr (Source::USED) {
      // A row is copied by a few threads, so that each finds only one or two rows' addresses.
      constexpr u32 LANES = ROWS == 1 ? 32 : VECS > 3 ? 4 : 1, APART = 32 / LANES;
      const int wanted = lg_max(lg_min(of.keys - first_key, KEYS), 0) * sizeof(Element), lane = threadIdx.x % LANES;
#pragma unroll
      for (u32 row = threadIdx.x % 32 / LANES, n = 0; n < (ROWS + APART - 1) / APART; ++n, row += APART) {
        if (ROWS % APART && row >= ROWS) break;
        const u64 from = source(of, query_at(row), first_key);
        const int end = wanted ? wanted + offset(from) : 0;
#pragma unroll
        for (u32 vec = lane, i = 0; i < (VECS + LANES - 1) / LANES; ++i, vec += LANES) {
          const u32 bytes = min(max(end - (int)vec * 16, 0), 16);
          // A branch here would hide from the assembler that the warp stays converged.
          asm volatile("{ .reg .pred copies; setp.ne.b32 copies, %3, 0; @copies cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2; }" ::"r"(
                           lg_shared_address(smem, row * PITCH + vec * 16)), "l"(from / 16 * 16 + vec * 16), "r"(bytes), "r"((u32)(vec < VECS)) : "memory");
        }
      }
    }
  }

  // With ARE_PAIRS, a thread asks for each even column and the next.
  template <bool ARE_PAIRS>
  LG_FN Element at(const AttentionMask<Io>& of, Query query, idx first_key, int row, u32 column) const {
    if constexpr (Source::USED) {
      constexpr int WIDTH = Source::ALIGNMENT > sizeof(Element) && ARE_PAIRS ? 2 : 1;
      const Element* const first = (const Element*)(smem + row % ROWS * PITCH + offset(source(of, query, first_key)));
      const auto loaded = lg_load<Element, WIDTH>(first + column / WIDTH * WIDTH);
      return loaded.at[column % WIDTH];
    }
    return {};
  }
};

// For QUERIES by KEYS scores. `query_at` gives a query that exists for each of their rows.
template <class Io, int QUERIES, int KEYS>
struct MaskTile {
  typedef StagedSource<Io, typename Io::MaskSource0, QUERIES, KEYS> First;
  typedef StagedSource<Io, typename Io::MaskSource1, QUERIES, KEYS> Second;
  // The cp.async groups that `fetch` commits.
  static constexpr int GROUPS = Io::MaskSource0::USED;
  const AttentionMask<Io>& of;
  First first;
  Second second;

  LG_FN MaskTile(const AttentionMask<Io>& of, char* smem)
      : of(of), first{smem + threadIdx.x / 32 * (First::BYTES + Second::BYTES)}, second{first.smem + First::BYTES} {}

  template <class QueryAt>
  LG_FN void fetch(QueryAt query_at, idx first_key, bool wanted = true) const {
    if constexpr (GROUPS) {
      __syncwarp();
      if (wanted) first.fetch(of, query_at, first_key), second.fetch(of, query_at, first_key);
      lg_cp_async_commit();
    }
  }

  // Multiplies accumulators by `scale`, and masks them. Their rows are the queries, or the keys if TRANSPOSED.
  // Where cp.async fills the tiles too, the thread must have committed at least one other group since `fetch`.
  template <bool TRANSPOSED, int COUNT, class QueryAt>
  LG_FN void apply(f32 (&scores)[COUNT], f32 scale, QueryAt query_at, idx first_key) const {
    if constexpr (GROUPS) {
      asm volatile("cp.async.wait_group %0;" ::"n"(Io::PERSISTENT ? 0 : 1) : "memory");
      __syncwarp();
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if constexpr (Io::HAS_MASK) {
        const int down = threadIdx.x % 32 / 4 + i / 2 % 2 * 8, across = (lg_my_column() + i / 4 * 8) | i % 2;
        const int row = TRANSPOSED ? across : down, column = TRANSPOSED ? down : across;
        const Query query = query_at(row);
        const idx key = lg_min(of.key_start + first_key + column, of.io.keys() - 1);
        const auto mask = of.io.mask(of.batch, query.head, of.query_start + query.token, key, first.template at<!TRANSPOSED>(of, query, first_key, row, column),
                                     second.template at<!TRANSPOSED>(of, query, first_key, row, column));
        scores[i] = Io::ADDS_MASK ? fmaf(scores[i], scale, Io::widen_mask(mask)) : mask ? scores[i] * scale : -LG_INFINITY;
      } else {
        scores[i] *= scale;
      }
    }
  }
};

}  // namespace lg::attention
