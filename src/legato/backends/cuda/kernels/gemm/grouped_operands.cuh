// The matrices of the grouped kernels, each of which is seen as [outer, rows, COLUMNS], plain or quantised. Weights may have two
// halves, as a GLU's gate and up projections are.
//
// An operand has a tag in Io, with its constants, and functors that take the tag first:
//   load(tag, half, outer, row, piece, out)     WIDTH plain elements
//   address(tag, half, outer, row, column)      of plain ones that are COPIED, or of quantised ones, in their stored type
//   scales(tag, half, outer, row, group, out)   a group's scale, and its minimum if it has PARTS of 2
#pragma once
#include "gemm/quantized_fragments.cuh"

namespace lg::grouped {

struct Place {
  bool half;
  idx outer, row, column;
};

// LENGTH neighbours of a row, as they lie in memory. Those that are not live, or are beyond the row, are zeros.
template <class Dtype, class Source, int LENGTH, bool QUANTIZED = Source::QUANTIZED>
struct Vector {
  typedef typename Dtype::Element Element;
  static constexpr int WIDTH = Source::WIDTH;
  Words<Element, LENGTH> words;

  template <class Io>
  LG_FN void fetch(const Io& io, Place at, bool live) {
    Element pieces[LENGTH / WIDTH][WIDTH] = {};
#pragma unroll
    for (int i = 0; i < LENGTH / WIDTH; ++i)
      if (live && (WIDTH == LENGTH || at.column + i * WIDTH < Source::COLUMNS))
        io.load(Source{}, at.half, at.outer, at.row, (uidx)at.column / WIDTH + i, pieces[i]);
    memcpy(&words, pieces, sizeof pieces);
  }

  LG_FN Pack<Element, LENGTH> elements() const {
    Pack<Element, LENGTH> all;
    memcpy(&all, &words, sizeof all);
    return all;
  }
};

template <class Dtype, class Source, int LENGTH>
struct Vector<Dtype, Source, LENGTH, true> {
  typedef typename Dtype::Element Element;
  typedef typename Source::ScaleDtype ScaleDtype;
  typedef quantized::Format<Dtype, (quantized::Kind)Source::KIND, ScaleDtype, Source::PARTS, Source::GROUP> Format;
  static constexpr int GROUPS = Source::GROUP % LENGTH ? 2 : 1;
  uint4 values;
  typename Format::Stored scales[GROUPS];

  template <class Io>
  LG_FN void fetch(const Io& io, Place at, bool live) {
    typename ScaleDtype::Element parts[GROUPS][Source::PARTS] = {};
    values = {};
    if (live) {
      values = *(const uint4*)io.address(Source{}, at.half, at.outer, at.row, (uidx)at.column / (Source::IS_INT4 ? 8 : 1));
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) io.scales(Source{}, at.half, at.outer, at.row, (uidx)(at.column + 16 * i) / Source::GROUP, parts[i]);
    }
    memcpy(scales, parts, sizeof parts);
  }

  LG_FN Pack<Element, LENGTH> elements() const {
    Pack<Element, LENGTH> all;
    if constexpr (Source::IN_PAIRS) {
      u32 groups[GROUPS], pairs[LENGTH / 2];
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) groups[i] = Format::rounded(scales[i]);
      Format::vector(values, groups, pairs);
      memcpy(&all, pairs, sizeof all);
    } else {
      const u32 words[] = {values.x, values.y, values.z, values.w};
      typename ScaleDtype::Element parts[GROUPS][Source::PARTS];
      memcpy(parts, scales, sizeof parts);
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) {
        const u8 code = Source::IS_INT4 ? words[i / 2 % 4] >> (i / 8 * 4 + i % 2 * 16) & 15 : words[i / 4 % 4] >> i % 4 * 8;
        const auto& group = parts[i / 16 % GROUPS];
        const f32 scaled = Source::value(code) * ScaleDtype::widen(group[0]);
        all.at[i] = Dtype::narrow(Source::PARTS > 1 ? scaled + ScaleDtype::widen(group[Source::PARTS - 1]) : scaled);
      }
    }
    return all;
  }
};

}  // namespace lg::grouped
