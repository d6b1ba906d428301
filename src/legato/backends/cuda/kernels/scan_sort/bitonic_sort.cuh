// Bitonic sort of rows that fit a block. It stores the first io.count() values and positions of each.
//
// A word has a key above its position, so all differ and the sort is stable. A row is padded to a power
// of two with the greatest key, and a block takes as many rows as its THREADS * ITEMS words hold.
#pragma once
#include "scan_sort/bitonic.cuh"
#include "scan_sort/keys.cuh"

namespace lg::bitonic_sort {

constexpr int POSITION_BITS = 12;

template <class Packed>
struct Words {
  typedef Packed Type;
  static LG_FN Type pack(Packed key, u32 position) { return key << POSITION_BITS | position; }
  static LG_FN u16 position(Type word) { return word & ((1 << POSITION_BITS) - 1); }
};

struct Triple {
  u32 high, low, position;
  LG_FN u64 key() const { return (u64)high << 32 | low; }
  LG_FN bool operator<(Triple other) const {
    return (key() < other.key()) | ((key() == other.key()) & (position < other.position));
  }
};
LG_FN Triple lg_complement_if(Triple word, u32 mask) { return {word.high ^ mask, word.low ^ mask, word.position ^ mask}; }

template <>
struct Words<Triple> {
  typedef Triple Type;
  static LG_FN Type pack(u64 key, u32 position) { return {(u32)(key >> 32), (u32)key, position}; }
  static LG_FN u16 position(Type word) { return word.position; }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef radix::Keys<Io> Keys;
  typedef Words<typename Io::Packed> Words;
  typedef typename Words::Type W;
  constexpr int THREADS = Io::THREADS, ITEMS = Io::ITEMS, SLOTS = THREADS * ITEMS;
  static_assert(SLOTS <= 1 << POSITION_BITS && SLOTS * sizeof(W) <= Io::SHARED_BYTES);
  const int length = io.length();
  const u32 width = io.padded_length() / ITEMS, levels = 31 - __clz(width);
  const idx first_row = (idx)tile * (THREADS >> levels), row = first_row + (threadIdx.x >> levels);

  lg_grid_dep_wait();
  typename Io::T values[ITEMS];
  const auto position = [&](int k) { return (int)(k * width + (threadIdx.x & (width - 1))); };
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) values[k] = radix::lg_value_at(io, lg_min(row, io.rows() - 1), min(position(k), length - 1));
  W words[ITEMS];
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) words[k] = Words::pack(position(k) < length ? Keys::encode(values[k]) : Keys::ALL, position(k));

  lg_bitonic_sort<THREADS>(words, width, true, (W*)smem);

  u16* const order = (u16*)smem;
  Pack<u16, ITEMS> own;
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) own.at[k] = Words::position(words[k]);
  __syncthreads();
  lg_store(order + threadIdx.x * ITEMS, own);
  __syncthreads();

  struct Place { idx row, at; bool wanted; };
  const auto place = [&](int k) {
    const u32 slot = k * THREADS + threadIdx.x;
    const idx row = first_row + (slot / ITEMS >> levels), at = slot & (width * ITEMS - 1);
    return Place{row, at, row < io.rows() && at < io.count()};
  };
  // All the loads come first, since the compiler cannot move one above a store.
#pragma unroll
  for (int k = 0; k < ITEMS; ++k)
    if (place(k).wanted) values[k] = radix::lg_value_at(io, place(k).row, order[k * THREADS + threadIdx.x]);
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) {
    const auto [row, at, wanted] = place(k);
    if (!wanted) continue;
    io.store_value(row, at, values[k]);
    io.store_position(row, at, order[k * THREADS + threadIdx.x]);
  }
}

}  // namespace lg::bitonic_sort
