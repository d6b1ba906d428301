// Reduce-then-scan along the middle axis of [outer, length, inner], in an order that the shape fixes.
//
// TEAM threads share a line, and each scans ITEMS neighbours of a tile. COLUMNS neighbouring threads have
// neighbouring lines. A line may be cut into pieces: a launch for TOTALS then comes first, and a block
// of the second starts from the totals of the pieces before its own, CARRIED to a thread at a time.
//
// With one column, a thread's items are a VECTOR, or else a warp moves them through shared memory. Where
// a vector takes two stores, neighbours are PAIRED so that each store fills its sectors.
//
// Requires: TEAM and COLUMNS are powers of two, and a piece is a whole number of tiles.
#pragma once
#include "scan_sort/monoids.cuh"

namespace lg::prefix {

template <class T>
LG_FN T lg_from_lane(T value, int lane) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (u32& word : words) word = __shfl_sync(0xffffffff, word, lane);
  memcpy(&value, words, sizeof value);
  return value;
}

template <class Io>
struct Team {
  typedef typename Io::template Monoid<Io> M;
  typedef typename M::State State;
  static constexpr int COLUMNS = Io::COLUMNS, TEAM = Io::TEAM;
  static constexpr int LANES = TEAM < 32 / COLUMNS ? TEAM : 32 / COLUMNS, WARPS = TEAM / LANES;
  // Steps take the halves in turn, so that each needs one barrier.
  struct Shared { State totals[2][Io::THREADS / 32][COLUMNS]; };

  Shared& shared;
  State carry;
  u32 parity;

  static LG_FN int member() { return threadIdx.x / COLUMNS % TEAM; }

  // The Kogge-Stone scan of COUNT lanes that lie COLUMNS apart, of which this is number `place`.
  template <int COUNT>
  static LG_FN State scan_lanes(State total, int place) {
#pragma unroll
    for (int distance = 1; distance < COUNT; distance *= 2) {
      const State earlier = lg_from_lane(total, threadIdx.x - distance * COLUMNS);
      if (place >= distance) total = M::combine(earlier, total);
    }
    return total;
  }

  // From this thread's total, all that comes before it. The carry moves past the whole team.
  LG_FN State step(State total) {
    const int lane = threadIdx.x % 32, place = member() % LANES;
    total = scan_lanes<LANES>(total, place);
    State before = carry;
    if constexpr (WARPS > 1) {
      const int warp = threadIdx.x / 32, own = warp % WARPS;
      auto& totals = shared.totals[parity ^= 1];
      if (place == LANES - 1) totals[warp][lane % COLUMNS] = total;
      __syncthreads();
      if constexpr (COLUMNS == 1 && WARPS > 4) {
        const State sums = scan_lanes<WARPS>(totals[warp - own + lane % WARPS][0], lane % WARPS);
        const State earlier = lg_from_lane(sums, own - 1);
        if (own) before = M::combine(carry, earlier);
        carry = M::combine(carry, lg_from_lane(sums, WARPS - 1));
      } else {
#pragma unroll
        for (int other = 0; other < WARPS; ++other) {
          if (other == own) before = carry;
          carry = M::combine(carry, totals[warp - own + other][lane % COLUMNS]);
        }
      }
    } else {
      carry = M::combine(carry, LANES > 1 ? lg_from_lane(total, lane + (LANES - 1 - place) * COLUMNS) : total);
    }
    carry = M::normalized(carry);
    if constexpr (LANES > 1) {
      const State earlier = lg_from_lane(total, lane - COLUMNS);
      if (place) before = M::combine(before, earlier);
    }
    return before;
  }
};

// Between a warp's items as it moves them, with neighbours in neighbouring lanes, and as it scans them.
template <bool TO_SCAN, class T, int ITEMS>
LG_FN void lg_exchange(T (&items)[ITEMS], T* staging) {
  const auto slot = [](bool scanned, int k) {
    const int n = scanned ? threadIdx.x % 32 * ITEMS + k : k * 32 + threadIdx.x % 32;
    return n + n / 32;
  };
  __syncwarp();
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) staging[slot(!TO_SCAN, k)] = items[k];
  __syncwarp();
#pragma unroll
  for (int k = 0; k < ITEMS; ++k) items[k] = staging[slot(TO_SCAN, k)];
}

// Gives an even lane the first halves of its own items and its neighbour's, and that one the second.
template <class T, int ITEMS>
LG_FN void lg_pair_halves(const T (&items)[ITEMS], T (&halves)[2][ITEMS / 2]) {
  const bool odd = threadIdx.x % 2;
#pragma unroll
  for (int k = 0; k < ITEMS / 2; ++k) {
    const T low = items[k], high = items[ITEMS / 2 + k], given = lg_from_lane(odd ? low : high, threadIdx.x ^ 1);
    halves[0][k] = odd ? given : low;
    halves[1][k] = odd ? high : given;
  }
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::T T;
  typedef typename Io::Second Second;
  typedef typename Team<Io>::M M;
  typedef typename M::State State;
  constexpr int ITEMS = Io::ITEMS, COLUMNS = Io::COLUMNS, TEAM = Io::TEAM, TILE = TEAM * ITEMS, WORDS = Io::WORDS;
  constexpr bool STAGED = COLUMNS == 1 && !Io::VECTOR;
  struct Shared {
    typename Team<Io>::Shared team;
    T staging[STAGED ? Io::THREADS / 32 : 1][STAGED ? 33 * ITEMS : 1];
  };
  static_assert(sizeof(Shared) <= Io::SHARED_BYTES && sizeof(State) <= 4 * WORDS);
  Shared& shared = *(Shared*)smem;
  T* const staging = shared.staging[STAGED ? threadIdx.x / 32 : 0];

  // Blocks follow memory. Totals go backwards, so that the scan finds its first elements in the cache.
  const u32 groups = io.groups(), pieces = io.pieces(), number = Io::TOTALS ? groups * pieces - 1 - tile : tile;
  const idx piece = COLUMNS == 1 ? number % pieces : number / groups, group = COLUMNS == 1 ? number / pieces : number % groups;
  const idx length = io.length(), lines = io.lines(), begin = piece * io.piece_length(), end = lg_min(begin + io.piece_length(), length);
  const idx line = group * (Io::THREADS / TEAM) + threadIdx.x / (COLUMNS * TEAM) * COLUMNS + threadIdx.x % COLUMNS;
  const int member = Team<Io>::member();

  // Of an item that this thread moves. One beyond the array repeats its last, which does no harm
  // since nothing follows it.
  struct Place { idx outer, at, inner; bool exists; };
  const auto place = [&](idx first, int k) {
    const u32 slot = threadIdx.x / 32 * 32 * ITEMS + k * 32 + threadIdx.x % 32;
    const idx own = STAGED ? group * (Io::THREADS / TEAM) + slot / TILE : line;
    const idx at = first + (STAGED ? slot % TILE : member * ITEMS + k);
    const uidx source = lg_min(own, lines - 1), inner = io.inner();
    return Place{(idx)(source / inner), lg_min(at, length - (Io::VECTOR ? ITEMS : 1)), (idx)(source % inner), own < lines && at < length};
  };
  constexpr int MOVES = Io::VECTOR ? 1 : ITEMS;
  T items[ITEMS];
  Second seconds[ITEMS] = {};
  const auto fetch = [&](idx first) {
#pragma unroll
    for (int k = 0; k < MOVES; ++k) {
      const Place p = place(first, k);
      if constexpr (Io::VECTOR) {
        io.load_vector(p.outer, p.at, items);
        if constexpr (Io::BINARY) io.load_second_vector(p.outer, p.at, seconds);
      } else {
        io.load(p.outer, p.at, p.inner, (T(&)[1])items[k]);
        if constexpr (Io::BINARY) io.load_second(p.outer, p.at, p.inner, (Second(&)[1])seconds[k]);
      }
    }
  };

  if (Io::INVARIANT) fetch(begin);
  lg_grid_dep_wait();
  if (!Io::INVARIANT) fetch(begin);
  Team<Io> team{shared.team, M::identity(), 0};
  if constexpr (Io::CARRIED != 0) {
    for (idx first = 0; first < piece; first += TEAM * Io::CARRIED) {
      const idx own = first + member * Io::CARRIED;
      u32 words[Io::CARRIED][WORDS];
#pragma unroll
      for (int k = 0; k < Io::CARRIED; ++k) io.load_total(lg_min(own + k, piece - 1), lg_min(line, lines - 1), 0, words[k]);
      State total = M::identity();
#pragma unroll
      for (int k = 0; k < Io::CARRIED; ++k) {
        State state;
        memcpy(&state, words[k], sizeof state);
        if (own + k < piece) total = k ? M::combine(total, state) : state;
      }
      team.step(M::normalized(total));
    }
  }

  for (idx first = begin; first < end; first += TILE) {
    if constexpr (STAGED) lg_exchange<true>(items, staging);
    if constexpr (STAGED && Io::BINARY) lg_exchange<true>(seconds, (Second*)staging);
    typename M::Local states[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      states[k] = M::lift(items[k], seconds[k]);
      if (k) states[k] = M::combine(states[k - 1], states[k]);
    }
    if (first + TILE < end) fetch(first + TILE);
    const auto before = M::to_local(team.step(M::to_state(states[ITEMS - 1])));
    if constexpr (!Io::TOTALS) {
      T results[ITEMS];
#pragma unroll
      for (int k = 0; k < ITEMS; ++k) results[k] = M::lower(k == 0 && first == 0 && member == 0 ? states[k] : M::combine(before, states[k]));
      if constexpr (STAGED) lg_exchange<false>(results, staging);
      if constexpr (Io::PAIRED) {
        T halves[2][ITEMS / 2];
        lg_pair_halves(results, halves);
#pragma unroll
        for (int k = 0; k < 2; ++k) {
          const idx at = first + (member / 2 * 2 + k) * ITEMS + member % 2 * (ITEMS / 2);
          if (line < lines && at < length) io.store_vector(line, at, halves[k]);
        }
      } else {
#pragma unroll
        for (int k = 0; k < MOVES; ++k) {
          const Place p = place(first, k);
          if (!p.exists) continue;
          if constexpr (Io::VECTOR) io.store_vector(p.outer, p.at, results);
          else io.store(p.outer, p.at, p.inner, results[k]);
        }
      }
    }
  }

  if constexpr (Io::TOTALS) {
    u32 words[WORDS] = {};
    memcpy(words, &team.carry, sizeof(State));
#pragma unroll
    for (int w = 0; w < WORDS; ++w)
      if (member == 0 && line < lines) io.store(piece, line, w, words[w]);
  }
}

}  // namespace lg::prefix
