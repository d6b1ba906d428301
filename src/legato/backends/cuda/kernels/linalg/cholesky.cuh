// Cholesky factorisation, right-looking, by a team for each matrix.
//
// The matrix is eliminated in registers. A finished column reaches the other threads through its final place in
// shared memory, so a step has one barrier. What lies above the diagonal is junk, and never reaches what lies below.
#pragma once
#include "linalg/team.cuh"

namespace lg::cholesky {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  using namespace linalg;
  typedef SquareTeam<Io> Square;
  typedef typename Io::T T;
  constexpr int ROWS = Square::ROWS, COLUMNS = Square::COLUMNS;
  constexpr int ROW_THREADS = Square::ROW_THREADS, COLUMN_THREADS = Square::COLUMN_THREADS;
  static_assert(sizeof(typename Square::Matrix) <= Io::TEAM_BYTES);
  const Square team(io, tile, smem);
  auto& lower = *(typename Square::Matrix*)team.memory;
  const auto reaches_diagonal = [](int r, int c) { return (r + 1) * ROW_THREADS > c * COLUMN_THREADS; };
  team.wait_to_load();
  T entries[ROWS * COLUMNS], a[ROWS][COLUMNS];
  team.load(io, team.task, entries);
  team.each_loaded(entries, [&](T x, int i, int j) { lower[i][j] = x; });
  team.sync();
  team.each_of(a, [&](T& x, int i, int j) { x = lower[i][j]; });

  bool has_failed = false;
  team.template each_step<COLUMN_THREADS>([&](int k, int slot, int owner) {
    if (team.is_in_warp(owner)) {
      RealOf<T> pivot = 0;
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        if (reaches_diagonal(r, slot) && team.row(r) == k) pivot = real(a[r][slot]);
      pivot = broadcast<ROW_THREADS>(pivot, k % ROW_THREADS);
      // Another group's junk would send the warp down the slow paths of the root and the division.
      if (team.group == owner) {
        const RealOf<T> root = sqrt(pivot), inverse = 1 / root;
        // An entry that is not finite reaches the pivot of its row.
        has_failed |= !(pivot > 0 && is_finite(pivot));
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
          if (reaches_diagonal(r, slot)) lower[team.row(r)][k] = team.row(r) == k ? make<T>(root) : a[r][slot] * inverse;
      }
    }
    team.sync();
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
      for (int c = slot; c < COLUMNS; ++c)
        if (reaches_diagonal(r, c)) a[r][c] = multiply_add(-lower[team.row(r)][k], conj(lower[team.column(c)][k]), a[r][c]);
  });
  has_failed = team.any(has_failed);
  team.wait_to_store();
  team.each(team.n, team.n, [&](int i, int j) {
    if (team.is_live) io.store(team.task, i, j, has_failed ? not_a_number<T>() : i >= j ? lower[i][j] : T{});
  });
}

}  // namespace lg::cholesky
