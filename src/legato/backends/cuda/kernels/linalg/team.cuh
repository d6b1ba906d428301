// The threads that share a matrix: some of a warp's, or a whole block. They form a grid, whose ROW_THREADS
// neighbouring threads, a *group*, share columns.
//
// A warp's teams stay in step, so what one of them needs all do, and it must change nothing for the others.
// A team beyond the last matrix repeats that one, and stores nothing.
#pragma once
#include "linalg/scalars.cuh"

namespace lg::linalg {

template <class Io, int GROUP = Io::ROW_THREADS>
struct Team {
  static constexpr int SIZE = Io::TEAM_THREADS, ROW_THREADS = GROUP, COLUMN_THREADS = SIZE / GROUP;
  static_assert(SIZE <= 32 || SIZE == Io::THREADS);

  int rank, lane, group;
  idx task;
  bool is_live;
  // Its Io::TEAM_BYTES of shared memory. After those of all teams come 16 bytes for each warp.
  char* memory;

  LG_FN Team(const Io& io, u32 tile, char* smem)
      : rank(threadIdx.x % SIZE), lane(rank % ROW_THREADS), group(rank / ROW_THREADS) {
    const int number = threadIdx.x / SIZE;
    const idx wanted = (idx)tile * (Io::THREADS / SIZE) + number;
    is_live = wanted < io.tasks(), task = is_live ? wanted : io.tasks() - 1;
    memory = smem + number * Io::TEAM_BYTES;
  }

  static LG_FN void sync() {
    if constexpr (SIZE <= 32) __syncwarp();
    else lg_sync_block();
  }

  // Over the team, or over each group. Neither orders memory.
  template <int THREADS = SIZE, class V, class Combine>
  LG_FN V reduce(V value, Combine combine) const {
    return lg_reduce_block<THREADS>(value, combine, (V*)(memory + Io::TEAM_BYTES));
  }
  template <int THREADS = SIZE, class V>
  LG_FN V sum(V value) const { return reduce<THREADS>(value, [](V a, V b) { return a + b; }); }
  template <int THREADS = SIZE, class V>
  LG_FN V greatest(V value) const { return reduce<THREADS>(value, [](V a, V b) { return max(a, b); }); }
  LG_FN bool any(bool flag) const { return greatest((u32)flag); }

  // Whether it holds for any thread of the teams that are in step.
  LG_FN bool any_in_step(bool flag) const {
    if constexpr (SIZE <= 32) return __any_sync(0xffffffff, flag);
    else return any(flag);
  }

  // Shares out `visit(i)` for i below `count`, and waits for all.
  template <int UNROLL = 1, class Index, class Visit>
  LG_FN void each(Index count, Visit visit) const {
#pragma unroll UNROLL
    for (Index start = 0; start < count; start += SIZE)
      if (start + rank < count) visit(start + rank);
    sync();
  }
  // The same for `visit(i, j)`, with neighbouring threads along a row.
  template <class Index, class Visit>
  LG_FN void each(Index rows, Index columns, Visit visit) const {
    each<4>(rows * columns, [&](Index at) { visit(at / columns, at % columns); });
  }
};

// A team with a square matrix of `n` rows, at most Io::PADDED, which it holds in registers as tiles. A thread has
// every ROW_THREADS-th row and every COLUMN_THREADS-th column, so all stay busy as a factorisation shrinks.
// What lies beyond `n` is junk, and never reaches the rest.
template <class Io, int GROUP = Io::ROW_THREADS>
struct SquareTeam : Team<Io, GROUP> {
  typedef typename Io::T T;
  using Team<Io, GROUP>::ROW_THREADS, Team<Io, GROUP>::COLUMN_THREADS;
  static_assert(ROW_THREADS <= 32);
  static constexpr int PADDED = Io::PADDED, ROWS = PADDED / ROW_THREADS, COLUMNS = PADDED / COLUMN_THREADS;
  // With an odd pitch, neither a row nor a column has bank conflicts.
  typedef T Matrix[PADDED][PADDED | 1];

  int n;

  LG_FN SquareTeam(const Io& io, u32 tile, char* smem) : Team<Io, GROUP>(io, tile, smem), n(io.n()) {}

  // A matrix that no nearby launch writes is factored while the launch before this one ends.
  static LG_FN void wait_to_load() { if (!Io::INVARIANT) lg_grid_dep_wait(); }
  static LG_FN void wait_to_store() { if (Io::INVARIANT) lg_grid_dep_wait(); }

  LG_FN int row(int slot) const { return slot * ROW_THREADS + this->lane; }
  LG_FN int column(int slot) const { return slot * COLUMN_THREADS + this->group; }

  // `visit(element, i, j)` for each of a thread's elements.
  template <int WIDTH, class Visit>
  LG_FN void each_of(T (&tile)[ROWS][WIDTH], Visit visit) const {
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) visit(tile[r][c], row(r), column(c));
  }

  // Starts all of a thread's loads of the matrix, with neighbouring threads along a row. Beyond it are zeros.
  LG_FN void load(const Io& io, idx matrix, T (&entries)[ROWS * COLUMNS]) const {
    each_loaded(entries, [&](T& entry, int i, int j) {
      T x[1] = {};
      if (i < n && j < n) io.load(matrix, i, j, x);
      entry = x[0];
    });
  }
  template <class Visit>
  LG_FN void each_loaded(T (&entries)[ROWS * COLUMNS], Visit visit) const {
#pragma unroll
    for (int e = 0; e < ROWS * COLUMNS; ++e) {
      const u32 at = e * this->SIZE + this->rank;
      visit(entries[e], at / PADDED, at % PADDED);
    }
  }

  // `step(k, slot, owner)` for each k below `n`, where k = slot * THREADS + owner. The slot is a constant.
  template <int THREADS, bool REVERSE = false, class Step>
  LG_FN void each_step(Step step) const {
    constexpr int SLOTS = PADDED / THREADS, UNROLL = Io::UNROLLED ? THREADS : 1;
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) {
      const int slot = REVERSE ? SLOTS - 1 - s : s, count = min(n - slot * THREADS, THREADS);
#pragma unroll UNROLL
      for (int t = 0; t < count; ++t) {
        const int owner = REVERSE ? count - 1 - t : t;
        step(slot * THREADS + owner, slot, owner);
      }
    }
  }

  // Whether this thread's warp has the group `owner`.
  LG_FN bool is_in_warp(int owner) const {
    return this->SIZE <= 32 || owner * ROW_THREADS / 32 == this->rank / 32;
  }
};

}  // namespace lg::linalg
