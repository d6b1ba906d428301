// Reading attention's arrays: into registers, or into tiles of shared memory.
//
// Requires: `Io::Dtype`, HEAD_DIM and VALUE_DIM, and functors that load HEAD_VEC or VALUE_VEC channels.
#pragma once
#include "common/tiles.cuh"

namespace lg::attention {

enum Operand { Q, K, V, COTANGENT, RESULT };
template <class Io, Operand X>
constexpr int CHANNELS = X <= K ? Io::HEAD_DIM : Io::VALUE_DIM;

// In a paged KV cache, `batch` is the page.
struct Row {
  idx batch, head, row;
};

// N channels from `channel` on, which is a multiple of N below PADDED. Those beyond the last are zeros.
template <Operand X, int N, int PADDED, class Io>
LG_FN Pack<typename Io::Dtype::Element, N> load_channels(const Io& io, Row at, int channel) {
  constexpr int VEC = X <= K ? Io::HEAD_VEC : Io::VALUE_VEC;
  typedef typename Io::Dtype::Element Vector[VEC];
  Pack<typename Io::Dtype::Element, N> all = {};
#pragma unroll
  for (int i = 0; i < N; i += VEC) {
    if (CHANNELS<Io, X> != PADDED && channel + i >= CHANNELS<Io, X>) continue;
    Vector& out = *(Vector*)&all.at[i];
    const idx vec = (u32)channel / VEC + i / VEC;
    if constexpr (X == Q) io.load_q(at.batch, at.head, at.row, vec, out);
    else if constexpr (X == K) io.load_k(at.batch, at.head, at.row, vec, out);
    else if constexpr (X == V) io.load_v(at.batch, at.head, at.row, vec, out);
    else if constexpr (X == COTANGENT) io.load_cotangent(at.batch, at.head, at.row, vec, out);
    else io.load_result(at.batch, at.head, at.row, vec, out);
  }
  return all;
}

// Eight channels of fp16/bf16, as pairs.
template <Operand X, int PADDED, class Io>
LG_FN void load_words(const Io& io, Row row, int channel, u32 (&words)[4]) {
  const auto vector = load_channels<X, 8, PADDED>(io, row, channel);
  memcpy(words, &vector, sizeof words);
}

template <Operand X, class Io>
LG_FN const typename Io::Dtype::Element* address(const Io& io, Row at) {
  if constexpr (X == Q) return io.q() + io.q(at.batch, at.head, at.row, 0);
  else if constexpr (X == K) return io.k() + io.k(at.batch, at.head, at.row, 0);
  else if constexpr (X == V) return io.v() + io.v(at.batch, at.head, at.row, 0);
  else return io.cotangent() + io.cotangent(at.batch, at.head, at.row, 0);
}

// Float32 is multiplied on tensor cores as the sum of `Io::PLANES` bf16 numbers. Three hold all its 24 bits, and
// the six products that matter are each exact. Every operand is first scaled by 2^16, so that the last bit of a
// subnormal is within bf16's range. One of 2^40 or more, whose products might then overflow unseen, becomes
// infinite. It so spoils the results that it reaches, and recompute.cuh finds those again by FMA.
constexpr f32 PLANE_SCALE = 0x1p16f;
LG_FN f32 scaled_for_planes(f32 x) { return x * 0x1p88f * (PLANE_SCALE / 0x1p88f); }

// What a product of two operands must be multiplied by.
template <class Io>
constexpr f32 PRODUCT_SCALE = Io::PLANES > 1 ? 1 / (PLANE_SCALE * PLANE_SCALE) : 1;

// The planes of values that are scaled already, as pairs. With one plane they are just rounded.
template <class Mma, int PLANES, int COUNT>
LG_FN void split(f32 (&values)[2 * COUNT], u32 (&planes)[PLANES][COUNT]) {
#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane) {
    lg_narrow<Mma>(values, planes[plane]);
    if (plane + 1 == PLANES) break;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      values[2 * i] -= __uint_as_float(planes[plane][i] << 16);
      values[2 * i + 1] -= __uint_as_float(planes[plane][i] & 0xffff0000);
    }
  }
}

// Accumulators as the A operand of another GEMM.
template <class Io, int COUNT>
struct Fragments {
  u32 planes[Io::PLANES][COUNT / 2];

  LG_FN void assign(const f32 (&acc)[COUNT]) {
    f32 values[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = Io::PLANES > 1 ? acc[i] * PLANE_SCALE : acc[i];
    split<typename Io::Mma>(values, planes);
  }
  LG_FN void fence() {
#pragma unroll
    for (auto& plane : planes) lg_fence_regs(plane);
  }
};

// Tensor cores truncate as they accumulate, so the products of planes come smallest first. With SWAPPED, a GEMM of the
// same operands the other way round has them in the same order, and so gives the same bits.
template <int PLANES, bool SWAPPED, class Multiply>
LG_FN void for_each_product(Multiply multiply) {
#pragma unroll
  for (int order = PLANES - 1; order >= 0; --order)
#pragma unroll
    for (int n = 0; n <= order; ++n) multiply(SWAPPED ? order - n : n, SWAPPED ? n : order - n, order == PLANES - 1 && n == 0);
}

// acc = a * transpose(b), over DEPTH channels of tiles whose planes are WIDE apart.
template <class Io, int DEPTH, int WIDE, bool SWAPPED = false, int COUNT, class A, class B>
LG_FN void gemm_ABt(f32 (&acc)[COUNT], A a, B b) {
  for_each_product<Io::PLANES, SWAPPED>([&](int i, int j, bool first) {
    lg_mma_ABt<DEPTH>(acc, a.from_column(i * WIDE), b.from_column(j * WIDE), !first);
  });
}

// A sum of GEMMs. With planes each starts from zero and is added in float32, or the truncations would pile up.
template <class Io, int COUNT>
struct Accumulator {
  static constexpr bool APART = Io::PLANES > 1;
  f32 sum[COUNT] = {}, last[APART ? COUNT : 1];

  // Comes before lg_wgmma_fence.
  LG_FN void prepare() {
    if constexpr (APART) {
#pragma unroll
      for (f32& x : last) x = 0;
    }
    lg_fence_regs(target());
  }
  template <int WIDE, class A, class B>
  LG_FN void add(const A& a, B b) {
    for_each_product<Io::PLANES, false>([&](int i, int j, bool) { lg_mma_rs_AB(target(), a.planes[i], b.from_column(j * WIDE)); });
  }
  // Comes after lg_wgmma_wait.
  LG_FN void finish() {
    lg_fence_regs(target());
    if constexpr (APART) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) sum[i] += last[i];
    }
  }
  LG_FN f32 (&target())[COUNT] {
    if constexpr (APART) return last;
    else return sum;
  }
};

// Fills a tile through registers, as float32 needs, and rows that are no whole vectors in memory.
template <Operand X, int WIDE, int THREADS, class Io, class Mma, int ROWS, class RowAt>
LG_FN void load_tile(const Io& io, Tile<Mma, ROWS> tile, idx rows, RowAt row_at) {
  typedef CopyLayout<ROWS, THREADS> My;
  constexpr int ATOMS = WIDE / 64, ITEMS = My::COUNT * ATOMS, BATCH = 4;
#pragma unroll
  for (int first = 0; first < ITEMS; first += BATCH) {
    Pack<typename Io::Dtype::Element, 8> held[BATCH];
#pragma unroll
    for (int item = first; item < first + BATCH && item < ITEMS; ++item) {
      const Row at = row_at(lg_max(lg_min(My::row(item / ATOMS), rows - 1), 0));
      held[item - first] = load_channels<X, 8, WIDE>(io, at, item % ATOMS * 64 + My::vec() * 8);
    }
#pragma unroll
    for (int item = first; item < first + BATCH && item < ITEMS; ++item) {
      u32 planes[Io::PLANES][4];
      if constexpr (Io::PLANES > 1) {
        f32 values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = scaled_for_planes(held[item - first].at[i]);
        split<Mma>(values, planes);
      } else {
        memcpy(planes, &held[item - first], sizeof planes);
      }
      const int row = My::row(item / ATOMS);
#pragma unroll
      for (int plane = 0; plane < Io::PLANES; ++plane) {
        const u32* x = planes[plane];
        uint4& to = *(uint4*)(tile.smem + tile.from_column(plane * WIDE + item % ATOMS * 64).vec(row, My::vec()));
        if (My::has(item / ATOMS)) to = row < rows ? make_uint4(x[0], x[1], x[2], x[3]) : uint4{};
      }
    }
  }
}

// Starts to fill WIDE columns of each plane of a tile from `rows` rows, and the rest with zeros. lg_cp_async_wait
// completes that. If EVEN, the rows are the same distance apart in memory.
template <Operand X, int WIDE, int THREADS, bool EVEN, class Io, class Mma, int ROWS, class RowAt>
LG_FN void fill_tile(const Io& io, Tile<Mma, ROWS> tile, idx rows, RowAt row_at) {
  if constexpr (!Io::COPIED) {
    load_tile<X, WIDE, THREADS>(io, tile, rows, row_at);
  } else if constexpr (EVEN) {
    const idx pitch = address<X>(io, Row{0, 0, 1}) - address<X>(io, Row{0, 0, 0});
    lg_cp_async_tile<CHANNELS<Io, X>, WIDE, THREADS>(tile, address<X>(io, row_at(0)), pitch, rows);
  } else {
    typedef CopyLayout<ROWS, THREADS> My;
    const typename Io::Dtype::Element* from[My::COUNT];
#pragma unroll
    for (int i = 0; i < My::COUNT; ++i) from[i] = address<X>(io, row_at(lg_max(lg_min(My::row(i), rows - 1), 0))) + My::vec() * 8;
#pragma unroll
    for (int i = 0; i < My::COUNT; ++i)
#pragma unroll
      for (int atom = 0; atom < WIDE / 64; ++atom) {
        const bool live = My::row(i) < rows && (CHANNELS<Io, X> == WIDE || atom * 64 + My::vec() * 8 < CHANNELS<Io, X>);
        if (My::has(i)) lg_cp_async(My::place(tile, i, atom), from[i] + atom * 64, live);
      }
  }
}

// The outputs of an `Io`, for an `Epilogue` whose rows count from `start` and run through PACK heads for each token.
template <class Io, int PACK>
struct TokenOutputs {
  const Io& io;
  idx start;

  template <class Out>
  LG_FN void fetch_early(Out& out, idx head, uidx row, idx vec) const { io.fetch_early(out, head + row % PACK, start + row / PACK, vec); }
  template <class Out>
  LG_FN void fetch(Out& out, idx head, uidx row, idx vec) const { io.fetch(out, head + row % PACK, start + row / PACK, vec); }
  template <class Out, class Values>
  LG_FN void store(const Out& out, idx head, uidx row, idx vec, const Values& values) const {
    io.store(out, head + row % PACK, start + row / PACK, vec, values);
  }
};

}  // namespace lg::attention
