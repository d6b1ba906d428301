// Scatter-add, -min and -max with no atomics on the data: a thread gathers the updates of its elements.
//
// The result is [outer, places, inner], and a key of [outer, count] names the place of each update. A
// block has a slab of COLUMNS vectors of some rows: of io.lines() outer indices, every io.groups()-th
// granule of places, so that the frequent tokens of a vocabulary are spread over the blocks.
//
// It first finds each row's stretch of a list of updates, in their order. If SORTED that list is an
// operand, and comes with the totals of the chunks that have one key throughout. Otherwise the block
// picks its own from all the keys, and sorts them. A row's updates are then combined by SPLIT threads for
// each column, or by the whole block if there are very many.
//
// Requires: unless SORTED, io.lines() * io.count() is at most THREADS * PICKS, and PICKS at most ITEMS.
// SPLIT * COLUMNS divides a warp.
#pragma once
#include "scan_sort/bitonic.cuh"

namespace lg::scatter {

template <class Io>
struct Vector {
  typename Io::T at[Io::WIDTH];

  static LG_FN Vector identity() {
    Vector vector;
#pragma unroll
    for (auto& value : vector.at) value = Io::identity();
    return vector;
  }
  LG_FN void add(const Vector& other) {
#pragma unroll
    for (int k = 0; k < Io::WIDTH; ++k) at[k] = Io::combine(at[k], other.at[k]);
  }
};

template <class Io>
LG_FN u32 lg_key_at(const Io& io, idx outer, idx at) {
  u32 key[1];
  io.load_key(outer, at, key);
  return key[0];
}

template <class Io>
LG_FN Vector<Io> lg_update_at(const Io& io, idx outer, idx at, idx column) {
  u32 position[1] = {(u32)at};
  if constexpr (Io::SORTED) io.load_order(outer, at, position);
  Vector<Io> update;
  io.load_update(outer, position[0], column, update.at);
  return update;
}

template <class Io>
struct Block {
  typedef typename Io::Slot Slot;
  static constexpr int THREADS = Io::THREADS, COLUMNS = Io::COLUMNS, TEAMS = THREADS / COLUMNS, SPLIT = Io::SPLIT;
  static constexpr u32 GRANULE = Io::GRANULE, CHUNK = Io::CHUNK, SLOT_BITS = 16, MAX_HEAVY = 64, MAX_RANKED = 256;
  struct Shared {
    Vector<Io> partial[THREADS / 32][COLUMNS];
    alignas(16) u32 words[Io::SORTED ? 1 : THREADS * Io::ITEMS];
    u32 matches, heavy_count, rows_by_level[33], heavy[MAX_HEAVY];
    Slot begins[Io::MAX_ROWS], ends[Io::MAX_ROWS];
  };
  // A row's updates: `head` single ones, then `chunks` whole chunks, and then single ones again.
  struct Row { idx outer, place; u32 line, begin, head, chunks, terms; bool exists; };

  const Io& io;
  Shared& shared;
  idx first_outer, column;
  u32 group, rows;
  bool has_column;

  LG_FN Block(const Io& io, u32 tile, char* smem) : io(io), shared(*(Shared*)smem) {
    const u32 slabs = io.slabs(), groups = io.groups();
    column = tile % slabs * COLUMNS + threadIdx.x % COLUMNS;
    has_column = column < io.vectors();
    column = lg_min(column, io.vectors() - 1);
    group = tile / slabs % groups;
    first_outer = tile / slabs / groups * io.lines();
    rows = lg_min(io.lines(), io.outer() - first_outer) * io.rows_per_line();
  }

  LG_FN Row locate(u32 number) const {
    Row row = {};
    row.line = number / (u32)io.rows_per_line();
    const u32 own = number - row.line * (u32)io.rows_per_line();
    row.outer = first_outer + row.line;
    row.place = ((idx)(own / GRANULE) * io.groups() + group) * GRANULE + own % GRANULE;
    row.exists = number < rows && row.place < io.places();
    return row;
  }

  LG_FN Row row_at(u32 number) const {
    Row row = locate(number);
    if (!row.exists) {
      row.outer = first_outer, row.place = row.line = 0;
      return row;
    }
    row.begin = shared.begins[number];
    const u32 end = shared.ends[number];
    if constexpr (Io::SORTED) {
      row.head = min(-row.begin % CHUNK, end - row.begin);
      row.chunks = (end - row.begin - row.head) / CHUNK;
    }
    row.terms = end - row.begin - row.chunks * (CHUNK - 1);
    return row;
  }

  // Past the row's last term this gives junk, from a place that exists.
  LG_FN Vector<Io> term(const Row& row, u32 n) const {
    if constexpr (Io::SORTED) {
      if (n - row.head < row.chunks) {
        Vector<Io> total;
        io.load_total(row.outer, (row.begin + row.head) / CHUNK + n - row.head, column, total.at);
        return total;
      }
      const u32 at = row.begin + n + (n < row.head ? 0 : row.chunks * (CHUNK - 1));
      return lg_update_at(io, row.outer, n < row.terms ? at : 0, column);
    } else {
      const u32 at = n < row.terms ? shared.words[row.begin + n] % (1 << SLOT_BITS) : 0;
      return lg_update_at(io, row.outer, at, column);
    }
  }

  LG_FN Vector<Io> initial(const Row& row) const {
    Vector<Io> value;
    io.load(row.outer, row.place, column, value.at);
    return value;
  }

  LG_FN void find_in_sorted() {
    for (u32 task = threadIdx.x; task < 2 * rows; task += THREADS) {
      const Row row = locate(task / 2);
      u32 low = 0, high = row.exists ? io.count() : 0;
      while (low < high) {
        const u32 middle = low + (high - low) / 2;
        if (lg_key_at(io, row.outer, middle) < row.place + task % 2) low = middle + 1;
        else high = middle;
      }
      (task % 2 ? shared.ends : shared.begins)[task / 2] = low;
    }
  }

  // A word has the row above the update's position, so the order in which they are found has no effect.
  LG_FN void pick() {
    const u32 count = io.count(), keys = rows / (u32)io.rows_per_line() * count;
    if (!keys) return;
    u32 words[Io::PICKS];
#pragma unroll
    for (int k = 0; k < Io::PICKS; ++k) {
      const u32 slot = min(k * THREADS + threadIdx.x, keys - 1), line = io.lines() > 1 ? slot / count : 0;
      const u32 key = lg_key_at(io, first_outer + line, slot - line * count), round = key / GRANULE / (u32)io.groups();
      const bool own = (k * THREADS + threadIdx.x < keys) & (key < (u32)io.places()) & (key / GRANULE - round * (u32)io.groups() == group);
      const u32 row = line * (u32)io.rows_per_line() + round * GRANULE + key % GRANULE;
      words[k] = own ? row << SLOT_BITS | (slot - line * count) : ~0u;
    }
#pragma unroll
    for (u32 word : words)
      if (word != ~0u) shared.words[atomicAdd(&shared.matches, 1u)] = word;
  }

  // Each word goes to its rank, which RANKERS threads count. After the last come words of all ones.
  LG_FN void sort_few(u32 matches) {
    constexpr int RANKERS = THREADS / MAX_RANKED;
    const u32 n = threadIdx.x / RANKERS, word = shared.words[n];
    u32 rank = 0;
#pragma unroll 2
    for (u32 first = threadIdx.x % RANKERS * 4; first < (n < matches ? matches : 0); first += RANKERS * 4)
#pragma unroll
      for (u32 other : lg_load<u32, 4>(shared.words + first).at) rank += other < word;
    rank = lg_reduce_warp<RANKERS>(rank, [](u32 a, u32 b) { return a + b; });
    __syncthreads();
    if (n < matches && threadIdx.x % RANKERS == 0) shared.words[rank] = word;
  }

  LG_FN void sort_many(u32 matches) {
    constexpr int ITEMS = Io::ITEMS;
    const u32 width = 1 << (32 - __clz((matches - 1) / ITEMS));
    const bool holds = threadIdx.x < width;
    u32 words[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) words[k] = holds && k * width + threadIdx.x < matches ? shared.words[k * width + threadIdx.x] : ~0u;
    lg_bitonic_sort<THREADS>(words, width, threadIdx.x / 32 * 32 < width, shared.words);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < ITEMS; ++k)
      if (holds) shared.words[threadIdx.x * ITEMS + k] = words[k];
  }

  LG_FN void pick_and_sort() {
    pick();
    __syncthreads();
    const u32 matches = shared.matches;
    if (matches > MAX_RANKED) sort_many(matches);
    else if (matches > 1) sort_few(matches);
    __syncthreads();
    for (u32 n = threadIdx.x; n < matches; n += THREADS) {
      const u32 row = shared.words[n] >> SLOT_BITS;
      if (n == 0 || shared.words[n - 1] >> SLOT_BITS != row) shared.begins[row] = n;
      if (n + 1 == matches || shared.words[n + 1] >> SLOT_BITS != row) shared.ends[row] = n + 1;
    }
  }

  // The most terms that a row's own threads should take: they spend a trip to memory on AT_ONCE, and
  // the block about HEAVY_TRIPS on each row that has more.
  LG_FN u32 light_terms() {
    constexpr u32 HEAVY_TRIPS = 3, AT_ONCE = SPLIT * Io::DEPTH, FEW = AT_ONCE < 2 ? 8 : 4 * AT_ONCE;
    bool any = false;
    for (u32 number = threadIdx.x; number < rows; number += THREADS) {
      if ((u32)(shared.ends[number] - shared.begins[number]) <= FEW) continue;
      const u32 terms = row_at(number).terms;
      if (terms > FEW) any = true, atomicAdd(&shared.rows_by_level[32 - __clz(terms - 1)], 1u);
    }
    if (!__syncthreads_or(any)) return ~0u;
    u32 best = ~0u, least = ~0u, heavy = 0;
#pragma unroll 1
    for (int level = min(32 - __clz((u32)io.count()), 31); 1u << level >= FEW && heavy <= MAX_HEAVY; heavy += shared.rows_by_level[level--]) {
      const u32 trips = (1u << level) / AT_ONCE + heavy * HEAVY_TRIPS;
      if (trips < least) least = trips, best = 1u << level;
    }
    return best;
  }

  LG_FN void combine_light(u32 limit) {
    constexpr int ROWS = Io::ROWS_AT_ONCE, DEPTH = Io::DEPTH;
    constexpr int ABREAST = TEAMS / SPLIT;
    const u32 part = threadIdx.x / COLUMNS % SPLIT, in_warp = threadIdx.x % 32 / (COLUMNS * SPLIT);
    // A warp's rows leave the loop together.
    for (u32 first = threadIdx.x / (COLUMNS * SPLIT); first - in_warp < rows; first += ROWS * ABREAST) {
      Row own[ROWS];
      Vector<Io> values[ROWS];
      u32 most = 0;
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        own[r] = row_at(first + r * ABREAST);
        values[r] = part ? Vector<Io>::identity() : initial(own[r]);
        if (own[r].terms > limit) {
          if (threadIdx.x % (COLUMNS * SPLIT) == 0) shared.heavy[atomicAdd(&shared.heavy_count, 1u)] = first + r * ABREAST;
          own[r].terms = own[r].chunks = 0, own[r].exists = false;
        }
        most = max(most, own[r].terms);
      }
#pragma unroll 1
      for (u32 n = part; n < most; n += DEPTH * SPLIT) {
        Vector<Io> terms[ROWS][DEPTH];
#pragma unroll
        for (int k = 0; k < ROWS * DEPTH; ++k) terms[k / DEPTH][k % DEPTH] = term(own[k / DEPTH], n + k % DEPTH * SPLIT);
#pragma unroll
        for (int k = 0; k < ROWS * DEPTH; ++k)
          if (n + k % DEPTH * SPLIT < own[k / DEPTH].terms) values[k / DEPTH].add(terms[k / DEPTH][k % DEPTH]);
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
#pragma unroll
        for (int distance = COLUMNS; distance < COLUMNS * SPLIT; distance *= 2) values[r].add(lg_shuffle(values[r], distance));
        if (own[r].exists && has_column && !part) io.store(own[r].outer, own[r].place, column, values[r].at);
      }
    }
  }

  LG_FN void combine_heavy(const Row& row) {
    constexpr int DEPTH = 4;
    Vector<Io> total = Vector<Io>::identity();
    for (u32 n = threadIdx.x / COLUMNS; n < row.terms; n += DEPTH * TEAMS) {
      Vector<Io> terms[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) terms[k] = term(row, n + k * TEAMS);
#pragma unroll
      for (int k = 0; k < DEPTH; ++k)
        if (n + k * TEAMS < row.terms) total.add(terms[k]);
    }
#pragma unroll
    for (int distance = 16; distance >= COLUMNS; distance /= 2) total.add(lg_shuffle(total, distance));
    if (threadIdx.x % 32 < COLUMNS) shared.partial[threadIdx.x / 32][threadIdx.x % 32] = total;
    __syncthreads();
    if (threadIdx.x < COLUMNS && has_column) {
      Vector<Io> value = initial(row);
#pragma unroll 4
      for (int warp = 0; warp < THREADS / 32; ++warp) value.add(shared.partial[warp][threadIdx.x]);
      io.store(row.outer, row.place, column, value.at);
    }
    __syncthreads();
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  static_assert(sizeof(typename Block<Io>::Shared) <= Io::SHARED_BYTES);
  Block<Io> block(io, tile, smem);
  auto& shared = block.shared;
  if (threadIdx.x == 0) shared.matches = shared.heavy_count = 0;
  if (!Io::SORTED && threadIdx.x < block.MAX_RANKED) shared.words[threadIdx.x] = ~0u;
  if (threadIdx.x < 33) shared.rows_by_level[threadIdx.x] = 0;
  for (u32 number = threadIdx.x; number < block.rows; number += Io::THREADS) shared.begins[number] = shared.ends[number] = 0;
  __syncthreads();

  lg_grid_dep_wait();
  if constexpr (Io::SORTED) block.find_in_sorted();
  else block.pick_and_sort();
  __syncthreads();
  const u32 limit = block.light_terms();
  block.combine_light(limit);
  if (limit == ~0u) return;
  __syncthreads();
  for (u32 n = 0; n < shared.heavy_count; ++n) block.combine_heavy(block.row_at(shared.heavy[n]));
}

}  // namespace lg::scatter

namespace lg::scatter_totals {
using namespace scatter;

// A thread has one vector of one chunk of the sorted updates. With several keys, its total is not used.
template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int DEPTH = 8;
  const idx item = (idx)tile * Io::THREADS + threadIdx.x, column = item % io.vectors();
  const idx outer = item / io.vectors() / io.chunks(), chunk = item / io.vectors() % io.chunks(), first = chunk * Io::CHUNK;
  lg_grid_dep_wait();
  if (outer >= io.outer()) return;
  Vector<Io> total = Vector<Io>::identity();
  const u32 key = lg_key_at(io, outer, first);
  if (key == lg_key_at(io, outer, first + Io::CHUNK - 1) && key < (u32)io.places()) {
#pragma unroll 1
    for (int n = 0; n < Io::CHUNK; n += DEPTH) {
      Vector<Io> terms[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) terms[k] = lg_update_at(io, outer, first + n + k, column);
#pragma unroll
      for (const Vector<Io>& term : terms) total.add(term);
    }
  }
  io.store(outer, chunk, column, total.at);
}

}  // namespace lg::scatter_totals
