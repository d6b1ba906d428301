// Two-sided Jacobi for Hermitian matrices, in Brent and Luk's parallel order.
//
// A TEAM has a matrix, which zeros fill up to PAIRS pairs of neighbouring rows. In a round, a thread for each pair finds its rotation.
// Each thread then rotates a few 2x2 blocks of the lower triangle, and writes them to where the next round's pairs need them in
// shared memory. So its addresses never change. After a sweep all is back in its place.
//
// With VECTORS, SPLIT neighbouring threads hold a row of those in registers, each some pairs of its columns.
//
// Requires: SPLIT is a power of two, and is 1 or divides PAIRS at least twice. TEAM is at least PAIRS, and with VECTORS SPLIT times the size.
#pragma once
#include "linalg/jacobi.cuh"

namespace lg::eigh {
using namespace jacobi;

// Where a row or column goes after a round. The first stays, and the others move around a ring.
template <int PAIRS>
LG_FN int moved(int place) {
  if (place == 0 || PAIRS == 1) return place;
  if (place % 2) return place == 1 ? 2 : place - 2;
  return place == 2 * PAIRS - 2 ? place + 1 : place + 2;
}

// The same for the columns of a row, of which this is `part`.
template <int SPLIT, class T, int COUNT>
LG_FN void move_columns(T (&x)[COUNT][2], int part) {
  if constexpr (COUNT > 1) {
    T before = {}, after = {};
    if constexpr (SPLIT > 1) before = broadcast<32>(x[COUNT - 1][0], threadIdx.x - 1), after = broadcast<32>(x[0][1], threadIdx.x + 1);
    const T first = x[0][0], second = x[0][1], last = x[COUNT - 1][0];
#pragma unroll
    for (int k = 1; k < COUNT; ++k) x[COUNT - k][0] = x[COUNT - k - 1][0], x[k - 1][1] = x[k][1];
    x[0][0] = part == 0 ? first : before;
    x[1][0] = part == 0 ? second : first;
    x[COUNT - 1][1] = part == SPLIT - 1 ? last : after;
  }
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::T T;
  typedef RealOf<T> Real;
  typedef jacobi::Team<Io::TEAM> Team;
  constexpr int TEAM = Io::TEAM, PAIRS = Io::PAIRS, SPLIT = Io::SPLIT, COUNT = PAIRS / SPLIT;
  constexpr int BLOCKS = PAIRS * (PAIRS - 1) / 2, OWN = (BLOCKS + TEAM - 1) / TEAM, ROOM = OWN ? OWN : 1;
  // Rutishauser's: a sweep's shifts are summed apart, so that the value is rounded once for all of them.
  typedef Pack<Real, 2> Diagonal;
  struct Shared {
    Rotation<T> rotations[PAIRS + SPLIT];
    Diagonal diagonal[2][PAIRS];
    T lower[4 * BLOCKS + PAIRS];
    Real values[2 * PAIRS];
    int ranks[2 * PAIRS], peak;
  };
  static_assert(sizeof(Shared) <= Io::TEAM_BYTES);
  Shared& shared = *(Shared*)(smem + threadIdx.x / TEAM * Io::TEAM_BYTES);
  const int member = Team::member(), n = io.n();
  const idx number = (idx)tile * (Io::THREADS / TEAM) + threadIdx.x / TEAM, matrix = lg_min(number, io.tasks() - 1);

  // Of the element below the diagonal that is in row and column i and j. Each corner of the blocks has a plane, and the pivots follow.
  const auto slot = [](int i, int j) {
    const int row = max(i, j), column = min(i, j), k = row / 2, l = column / 2;
    return k == l ? 4 * BLOCKS + k : (row % 2 * 2 + column % 2) * BLOCKS + k * (k - 1) / 2 + l;
  };
  // The parts of a row find their rotations in different banks.
  constexpr int PITCH = COUNT | 1;
  const auto rotation = [&](int k) -> Rotation<T>& { return shared.rotations[SPLIT > 1 ? k / COUNT * PITCH + k % COUNT : k]; };
  const auto load = [&](int i, int j) {
    T x[1] = {};
    if (i < n) io.load(matrix, i, j, x);
    return x[0];
  };
  // A thread that is left over repeats the last pair or block, and writes nothing.
  const int pair = min(member, PAIRS - 1), next[2] = {moved<PAIRS>(2 * pair), moved<PAIRS>(2 * pair + 1)};
  const auto block = [&](int b) { return min(member + b * TEAM, BLOCKS - 1); };
  const auto owns = [&](int b) { return member + b * TEAM < BLOCKS; };
  int rows[ROOM], columns[ROOM], targets[ROOM][4];
  Real signs[ROOM][4];
  T a[ROOM][4] = {};
  lg_grid_dep_wait();
  T pivot = load(2 * pair + 1, 2 * pair);
  Diagonal diagonal[2] = {{real(load(2 * pair, 2 * pair))}, {real(load(2 * pair + 1, 2 * pair + 1))}};
  int peak = max(exponent(pivot), max(exponent(diagonal[0].at[0]), exponent(diagonal[1].at[0])));
#pragma unroll
  for (int b = 0; b < OWN; ++b) {
    rows[b] = (int)(0.5f + sqrtf(2 * block(b) + 1.0f)), columns[b] = block(b) - rows[b] * (rows[b] - 1) / 2;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int i = 2 * rows[b] + c / 2, j = 2 * columns[b] + c % 2;
      a[b][c] = load(i, j), peak = max(peak, exponent(a[b][c]));
      targets[b][c] = slot(moved<PAIRS>(i), moved<PAIRS>(j)), signs[b][c] = moved<PAIRS>(i) > moved<PAIRS>(j) ? 1 : -1;
    }
  }

  // As in ops/linalg/jacobi.py, only what is far below the rounding of the largest entry is then near 1.
  peak = Team::greatest(peak, shared.peak);
  const bool is_finite = peak <= Limits<T>::MAX_EXPONENT;
  const int power = Io::EXPONENT - peak;
  pivot = times_power_of_two(pivot, power);
#pragma unroll
  for (Diagonal& x : diagonal) x.at[0] = times_power_of_two(x.at[0], power);
#pragma unroll
  for (int b = 0; b < OWN; ++b)
#pragma unroll
    for (T& x : a[b]) x = times_power_of_two(x, power);

  const int row = member / SPLIT, part = member % SPLIT;
  T vectors[COUNT][2];
#pragma unroll
  for (int k = 0; k < 2 * COUNT; ++k) vectors[k / 2][k % 2] = make<T>(2 * COUNT * part + k == row);

  bool is_coupled = is_finite;
  for (int sweep = 0;; ++sweep) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      diagonal[side] = {diagonal[side].at[0] + diagonal[side].at[1]};
      if (member < PAIRS) shared.values[2 * pair + side] = sqrt(fabs(diagonal[side].at[0]));
    }
    Team::sync();
    const auto matters = [&](T x, int i, int j) {
      return larger_part(x) > fma(Io::TOLERANCE * Limits<T>::EPSILON * shared.values[i], shared.values[j], Real(1));
    };
    bool found = matters(pivot, 2 * pair, 2 * pair + 1);
#pragma unroll
    for (int b = 0; b < OWN; ++b)
#pragma unroll
      for (int c = 0; c < 4; ++c) found |= matters(a[b][c], 2 * rows[b] + c / 2, 2 * columns[b] + c % 2);
    // A matrix that is finished goes through the motions, so its bits do not depend on its neighbours.
    is_coupled = Team::any(found && is_coupled);
    if (sweep == Io::MAX_SWEEPS || !Team::any_in_step(is_coupled)) break;

#pragma unroll 1
    for (int round = 0; round < 2 * PAIRS - 1; ++round) {
      if (member < PAIRS) {
        const Real first = diagonal[0].at[0] + diagonal[0].at[1], second = diagonal[1].at[0] + diagonal[1].at[1];
        const bool turns = is_coupled && larger_part(pivot) > fma(Limits<T>::EPSILON / 2, fmin(fabs(first), fabs(second)), Real(1));
        Real shift;
        rotation(pair) = Rotation<T>::of(first, second, pivot, turns, shift);
        diagonal[0].at[1] += shift, diagonal[1].at[1] -= shift;
      }
      Team::sync();
      if (member < PAIRS) {
        shared.lower[slot(next[0], next[1])] = {};
#pragma unroll
        for (int side = 0; side < 2; ++side) shared.diagonal[next[side] % 2][next[side] / 2] = diagonal[side];
      }
#pragma unroll
      for (int b = 0; b < OWN; ++b) {
        const Rotation<T> of_rows = rotation(rows[b]).conjugate(), of_columns = rotation(columns[b]);
        of_columns.apply(a[b][0], a[b][1]), of_columns.apply(a[b][2], a[b][3]);
        of_rows.apply(a[b][0], a[b][2]), of_rows.apply(a[b][1], a[b][3]);
#pragma unroll
        for (int c = 0; c < 4; ++c)
          if (owns(b)) shared.lower[targets[b][c]] = make<T>(real(a[b][c]), imag(a[b][c]) * signs[b][c]);
      }
      if constexpr (Io::VECTORS) {
#pragma unroll
        for (int k = 0; k < COUNT; ++k) Rotation<T>(shared.rotations[PITCH * part + k]).apply(vectors[k][0], vectors[k][1]);
        move_columns<SPLIT>(vectors, part);
      }
      Team::sync();
      pivot = shared.lower[4 * BLOCKS + pair], diagonal[0] = shared.diagonal[0][pair], diagonal[1] = shared.diagonal[1][pair];
#pragma unroll
      for (int b = 0; b < OWN; ++b)
#pragma unroll
        for (int c = 0; c < 4; ++c) a[b][c] = shared.lower[c * BLOCKS + block(b)];
    }
  }

  const bool valid = is_finite && !is_coupled, exists = number < io.tasks();
  Team::sync();
  if (member < PAIRS) shared.values[2 * pair] = diagonal[0].at[0], shared.values[2 * pair + 1] = diagonal[1].at[0];
  Team::sync();
  for (int j = member; j < n; j += TEAM) {
    const int rank = shared.ranks[j] = valid ? rank_of(shared.values, n, j) : j;
    if (exists) io.store(matrix, rank, finished(times_power_of_two(shared.values[j], -power), valid));
  }
  if constexpr (Io::VECTORS) {
    Team::sync();
#pragma unroll
    for (int k = 0; k < 2 * COUNT; ++k) {
      const int j = 2 * COUNT * part + k;
      if (exists && row < n && j < n) io.store_vector(matrix, row, shared.ranks[j], finished(vectors[k / 2][k % 2], valid));
    }
  }
}

}  // namespace lg::eigh
