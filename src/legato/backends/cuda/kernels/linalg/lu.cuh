// LU factorisation with equilibration and partial pivoting, as ops/linalg/lu.py defines it, by a team for each matrix.
//
// The matrix is eliminated in registers, where no row moves. A pivot's row and multipliers reach the other threads
// through their final places in shared memory, so a step has one barrier. The rows are put in order at the end.
#pragma once
#include "linalg/equilibration.cuh"

namespace lg::linalg {

template <class Io>
struct Lu {
  typedef SquareTeam<Io> Square;
  typedef typename Io::T T;
  static constexpr int ROW_THREADS = Square::ROW_THREADS, COLUMN_THREADS = Square::COLUMN_THREADS;
  static constexpr int PADDED = Square::PADDED, ROWS = Square::ROWS, COLUMNS = Square::COLUMNS;
  // A candidate for a pivot has its row in these bits of its size.
  static constexpr u32 ROW_MASK = 127;
  static_assert(PADDED <= ROW_MASK);

  struct Memory {
    typename Square::Matrix scaled, packed;
    typename Equilibration<Io>::Powers powers;
    T inverse_pivots[PADDED];
    typename Equilibration<Io>::Scratch scratch;
    int order[PADDED];
  };
  static_assert(sizeof(Memory) <= Io::TEAM_BYTES);

  const Square team;
  Memory& memory;

  // Finds the pivot of column k, which the group `owner` has in `slot`, and writes that column's multipliers.
  // That group also keeps them, and gets the pivot's row.
  LG_FN int choose_pivot(T (&a)[ROWS][COLUMNS], u32 pending, u32 failures, int k, int slot, int owner) const {
    u32 best = 0;
    T pivot = {};
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      // Growth needs one exact run of pivots, which other weights of the rows break up.
      const u32 handicap = (team.row(r) * failures * Io::HASH >> 16 & 3) << Limits<T>::EXPONENT_SHIFT;
      const u32 bits = magnitude_bits(a[r][slot]), size = max(bits - min(bits, handicap), bits ? ROW_MASK + 1 : 0);
      const u32 key = (size | ROW_MASK) - team.row(r);
      if (pending >> r & 1 && key > best) best = key, pivot = a[r][slot];
    }
    const int chosen = ~team.template greatest<ROW_THREADS>(best) & ROW_MASK;
    pivot = broadcast<ROW_THREADS>(pivot, chosen % ROW_THREADS);
    const RealOf<T> scale = power_of_two<T>(-exponent(pivot));
    const T inverse = reciprocal(pivot * scale);
    // Below a pivot of 0 there are only zeros, and nothing to eliminate.
    const T factor = magnitude_bits(pivot) ? inverse : T{};
    if (team.group != owner) return chosen;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      a[r][slot] = a[r][slot] * scale * factor;
      if (pending >> r & 1) memory.packed[team.row(r)][k] = team.row(r) == chosen ? pivot : a[r][slot];
    }
    if (team.lane == 0) memory.order[k] = chosen, memory.inverse_pivots[k] = inverse * scale;
    return chosen;
  }

  LG_FN void eliminate(u32 failures) const {
    T a[ROWS][COLUMNS];
    team.each_of(a, [&](T& x, int i, int j) { x = memory.scaled[i][j]; });
    // A bit for each of the thread's rows that has not been a pivot's. The others' registers are junk.
    u32 pending = 0;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) pending |= (team.row(r) < team.n) << r;
    team.template each_step<COLUMN_THREADS>([&](int k, int slot, int owner) {
      int chosen;
      if (team.is_in_warp(owner)) chosen = choose_pivot(a, pending, failures, k, slot, owner);
      if constexpr (COLUMN_THREADS > 1) team.sync(), chosen = memory.order[k];
      T* const upper = memory.packed[chosen];
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        if (team.row(r) != chosen) continue;
        pending &= ~(1 << r);
#pragma unroll
        for (int c = slot; c < COLUMNS; ++c)
          if (c > slot || team.group > owner) upper[team.column(c)] = a[r][c];
      }
      __syncwarp();
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const T multiplier = -(COLUMN_THREADS > 1 ? memory.packed[team.row(r)][k] : a[r][slot]);
#pragma unroll
        for (int c = slot; c < COLUMNS; ++c) a[r][c] = multiply_add(multiplier, upper[team.column(c)], a[r][c]);
      }
    });
    team.sync();
  }

  // Leaves `scaled` and `packed` with their rows in the matrix's order. False if growth spoils every attempt.
  LG_FN bool factor(const Io& io, idx matrix) const {
    const int n = team.n;
    Equilibration<Io>{team, memory.scaled, memory.packed, memory.scratch, memory.powers.rows, memory.powers.columns}.load(io, matrix);
    if constexpr (!Io::MAY_GROW) return eliminate(0), true;

    const u32 bound = magnitude_bits((RealOf<T>)(Io::MAX_GROWTH * n));
    bool has_grown;
#pragma unroll 1
    for (u32 failures = 0;;) {
      eliminate(failures);
      u32 peak = 0;
      team.each(n, n, [&](int i, int j) { peak = max(peak, magnitude_bits(memory.packed[i][j])); });
      has_grown = team.any(peak > bound);
      if (!team.any_in_step(has_grown && failures + 1 < Io::MAX_ATTEMPTS)) break;
      failures += has_grown && failures + 1 < Io::MAX_ATTEMPTS;
    }
    return !has_grown;
  }
};

}  // namespace lg::linalg

namespace lg::lu {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  using namespace linalg;
  const SquareTeam<Io> team(io, tile, smem);
  auto& memory = *(typename Lu<Io>::Memory*)team.memory;
  team.wait_to_load();
  const bool is_bounded = Lu<Io>{team, memory}.factor(io, team.task);
  team.wait_to_store();
  team.each(team.n, team.n, [&](int i, int j) {
    if (team.is_live) io.store(team.task, i, j, is_bounded ? memory.packed[memory.order[i]][j] : not_a_number<typename Io::T>());
  });
  int inversions = 0;
  team.each(team.n, [&](int i) {
    for (int j = 0; j < team.n; ++j) inversions += j < i && memory.order[j] > memory.order[i];
    if (!team.is_live) return;
    io.store_order(team.task, i, memory.order[i]);
    io.store_row_power(team.task, i, memory.powers.rows[i]);
    io.store_column_power(team.task, i, memory.powers.columns[i]);
  });
  inversions = team.sum(inversions);
  if (team.is_live && team.rank == 0) io.store_is_odd(team.task, inversions % 2);
}

}  // namespace lg::lu
