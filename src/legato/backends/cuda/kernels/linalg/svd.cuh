// The SVD by Hestenes' one-sided Jacobi method, in the odd-even order.
//
// A TEAM has a matrix, or its transpose if it is wide, and rotates its columns until they are orthogonal. LANES neighbouring threads
// hold a pair of columns in registers, with VECTORS also those of V. After each rotation they pass one of the two around a ring.
//
// U is the normalised columns. Gram-Schmidt in shared memory finds the others: those that are negligible, and those of a FULL U.
//
// Requires: LANES is a power of two up to 32, and TEAM at least LANES for each pair of COLUMNS. ROWS and COLUMNS bound the sizes.
#pragma once
#include "linalg/jacobi.cuh"

namespace lg::svd {
using namespace jacobi;

template <int LANES, class T>
LG_FN T sum_lanes(T x) { return lg_reduce_warp<LANES>(x, [](T a, T b) { return a + b; }); }

// Of conj(x) and y. It sums in runs, since the roundings of many equal terms would add up.
template <class T>
LG_FN T dot(const T* x, const T* y, int count) {
  constexpr int RUN = 16;
  T total = {};
  for (int start = 0; start < count; start += RUN) {
    T sum = {};
    for (int i = start; i < min(start + RUN, count); ++i) sum = multiply_add(conj(x[i]), y[i], sum);
    total = total + sum;
  }
  return total;
}

// Gives each of the columns of `u` that `is_missing`, and so holds zeros, a unit vector that is orthogonal to the others.
template <int TEAM, class Shared>
LG_FN void complete(Shared& shared, int rows, int columns) {
  auto& u = shared.u;
  typedef typename Shared::Element T;
  typedef jacobi::Team<TEAM> Team;
  const int member = Team::member();
  for (int i = member; i < rows; i += TEAM) {
    RealOf<T> weight = 0;
    for (int j = 0; j < columns; ++j) weight = inner_add(u[j][i], u[j][i], weight);
    shared.weights[i] = weight;
  }
  for (int j = 0; j < columns; ++j) {
    const bool is_missing = shared.is_missing[j];
    if (!Team::any_in_step(is_missing)) continue;
    const auto subtract_projections = [&] {
      Team::sync();
      for (int i = member; is_missing && i < rows; i += TEAM) {
        T sum = {};
        for (int other = 0; other < columns; ++other) sum = multiply_add(shared.projections[other], u[other][i], sum);
        u[j][i] = u[j][i] - sum;
      }
      Team::sync();
    };
    // The axis that the others span least keeps at least 1 / rows of its square. So it is enough to project twice.
    Team::sync();
    int axis = 0;
    for (int i = 1; i < rows; ++i) axis = shared.weights[i] < shared.weights[axis] ? i : axis;
    for (int other = member; other < columns; other += TEAM) {
      shared.projections[other] = conj(u[other][axis]);
      if (is_missing && other == j) u[j][axis] = make<T>(1);
    }
    subtract_projections();
    for (int other = member; other < columns; other += TEAM) shared.projections[other] = other == j ? T{} : dot(u[other], u[j], rows);
    subtract_projections();
    const RealOf<T> square = real(dot(u[j], u[j], rows));
    Team::sync();
    for (int i = member; is_missing && i < rows; i += TEAM) {
      u[j][i] = u[j][i] * (1 / sqrt(square));
      shared.weights[i] = inner_add(u[j][i], u[j][i], shared.weights[i]);
    }
  }
  Team::sync();
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::T T;
  typedef RealOf<T> Real;
  typedef jacobi::Team<Io::TEAM> Team;
  constexpr int TEAM = Io::TEAM, LANES = Io::LANES, ROWS = Io::ROWS, BASIS = Io::FULL ? ROWS : Io::COLUMNS;
  // A thread's elements of a column: first the matrix's, and then V's.
  constexpr int OF_A = (ROWS + LANES - 1) / LANES, ITEMS = OF_A + (Io::VECTORS ? (Io::COLUMNS + LANES - 1) / LANES : 0);
  struct Column {
    T at[ITEMS];
    int number;
  };
  struct Shared {
    typedef T Element;
    union {
      T passed[Team::IS_BLOCK ? ITEMS : 1][TEAM];
      T u[Io::VECTORS ? BASIS : 1][ROWS | 1];
    };
    T projections[BASIS];
    Real weights[ROWS], values[BASIS];
    int ranks[BASIS], numbers[Team::IS_BLOCK ? TEAM / LANES : 1], peak;
    bool is_missing[BASIS];
  };
  static_assert(sizeof(Shared) <= Io::TEAM_BYTES);
  Shared& shared = *(Shared*)(smem + threadIdx.x / TEAM * Io::TEAM_BYTES);
  const bool is_wide = io.m() < io.n();
  const int rows = is_wide ? io.n() : io.m(), columns = is_wide ? io.m() : io.n(), pairs = (columns + 1) / 2;
  const int member = Team::member(), pair = member / LANES, lane = member % LANES;
  const idx number = (idx)tile * (Io::THREADS / TEAM) + threadIdx.x / TEAM, matrix = lg_min(number, io.tasks() - 1);

  Column held[2];
  int peak = ZERO_EXPONENT;
  lg_grid_dep_wait();
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int j = held[side].number = 2 * pair + side;
#pragma unroll
    for (int r = 0; r < ITEMS; ++r) {
      const int i = (r < OF_A ? r : r - OF_A) * LANES + lane;
      T x[1] = {make<T>(r >= OF_A && i == j)};
      if (r < OF_A && i < rows && j < columns) io.load(matrix, is_wide ? j : i, is_wide ? i : j, x), peak = max(peak, exponent(x[0]));
      held[side].at[r] = x[0];
    }
  }
  // No sum of squares then overflows. A column whose square is under the floor is far below the rounding of the largest.
  peak = Team::greatest(peak, shared.peak);
  const bool is_finite = peak <= Limits<T>::MAX_EXPONENT;
  const int power = Io::EXPONENT - peak;
  const Real floor = power_of_two<Real>(-Io::EXPONENT);
#pragma unroll
  for (Column& x : held)
#pragma unroll
    for (int r = 0; r < OF_A; ++r) x.at[r] = times_power_of_two(x.at[r], power);

  const auto square = [&](const Column& x, Real factor) {
    Real sum = 0;
#pragma unroll
    for (int r = 0; r < OF_A; ++r) sum = inner_add(x.at[r] * factor, x.at[r] * factor, sum);
    return sum_lanes<LANES>(sum);
  };
  // Gives whether the pair was coupled.
  const auto rotate = [&](bool may_turn) {
    const Real first = square(held[0], 1), second = square(held[1], 1);
    T entry = {};
#pragma unroll
    for (int r = 0; r < OF_A; ++r) entry = multiply_add(held[0].at[r], conj(held[1].at[r]), entry);
    entry = sum_lanes<LANES>(entry);
    const Real cosine = larger_part(entry) * inverse_root(first) * inverse_root(second);
    if (!(may_turn && fmin(first, second) >= floor && cosine > Io::TOLERANCE * Limits<T>::EPSILON)) return false;
    Real shift;
    const Rotation<T> rotation = Rotation<T>::of(first, second, entry, true, shift);
#pragma unroll
    for (int r = 0; r < ITEMS; ++r) rotation.apply(held[0].at[r], held[1].at[r]);
    return true;
  };
  // Takes the column of the pair that is `step` further around the ring.
  const auto pass = [&](Column& x, int step) {
    const int source = pair < pairs ? (pair + step) % pairs : pair;
    if constexpr (Team::IS_BLOCK) {
#pragma unroll
      for (int r = 0; r < ITEMS; ++r) shared.passed[r][member] = x.at[r];
      if (lane == 0) shared.numbers[pair] = x.number;
      Team::sync();
#pragma unroll
      for (int r = 0; r < ITEMS; ++r) x.at[r] = shared.passed[r][source * LANES + lane];
      x.number = shared.numbers[source];
      Team::sync();
    } else if constexpr (TEAM > LANES) {
      const int from = threadIdx.x + (source - pair) * LANES;
#pragma unroll
      for (T& element : x.at) element = broadcast<32>(element, from);
      x.number = broadcast<32>(x.number, from);
    }
  };

  // A matrix that is finished goes through the motions, so its bits do not depend on its neighbours.
  bool is_coupled = is_finite;
  for (int sweep = 0; sweep < Io::MAX_SWEEPS && Team::any_in_step(is_coupled); ++sweep) {
    bool turned = false;
#pragma unroll 1
    for (int round = 0; round < pairs; ++round) {
      turned |= rotate(is_coupled);
      pass(held[1], 1);
      // The last pair now has the two ends of the line, which do not meet, and so do not change places.
      const bool has_ends = pair == pairs - 1;
      turned |= rotate(is_coupled && !has_ends);
      const Column first = held[0], second = held[1];
      if (has_ends) held[0] = second, held[1] = first;
      pass(held[0], pairs - 1);
    }
    is_coupled = Team::any(turned);
  }

  const bool valid = is_finite && !is_coupled, exists = number < io.tasks();
  const int basis = Io::FULL ? rows : columns;
  bool is_short = basis > columns;
#pragma unroll
  for (const Column& x : held) {
    // A negligible column's square might underflow.
    constexpr int LIFT = Limits<T>::MAX_EXPONENT / 2 + 16;
    const Real plain = square(x, 1), lifted = square(x, power_of_two<Real>(LIFT));
    const Real norm = plain >= floor ? sqrt(plain) : times_power_of_two(sqrt(lifted), -LIFT);
    if (x.number >= columns) continue;
    if (lane == 0) shared.values[x.number] = -norm, shared.is_missing[x.number] = valid && plain < floor;
    is_short |= plain < floor;
#pragma unroll
    for (int r = 0; r < OF_A * Io::VECTORS; ++r)
      if (r * LANES + lane < rows) shared.u[x.number][r * LANES + lane] = plain >= floor ? x.at[r] * (1 / norm) : T{};
  }
  Team::sync();
  for (int j = member; j < basis; j += TEAM) {
    const int rank = shared.ranks[j] = valid && j < columns ? rank_of(shared.values, columns, j) : j;
    if (j >= columns) shared.is_missing[j] = valid;
    else if (exists) io.store_value(matrix, rank, finished(times_power_of_two(-shared.values[j], -power), valid));
  }
  if constexpr (Io::VECTORS) {
    for (int k = member; k < (basis - columns) * rows; k += TEAM) shared.u[columns + k / rows][k % rows] = {};
    Team::sync();
    // The factors of a transpose are those of the matrix, transposed and exchanged.
    const auto store = [&](bool is_left, int i, int j, T x) {
      if (!exists) return;
      if (is_left != is_wide) io.store_left(matrix, i, shared.ranks[j], finished(x, valid));
      else io.store_right(matrix, shared.ranks[j], i, finished(x, valid));
    };
#pragma unroll
    for (const Column& x : held)
#pragma unroll
      for (int r = OF_A; r < ITEMS; ++r) {
        const int i = (r - OF_A) * LANES + lane;
        if (i < columns && x.number < columns) store(false, i, x.number, conj(x.at[r]));
      }
    if (Team::any_in_step(is_short)) complete<TEAM>(shared, rows, basis);
    for (int k = member; k < rows * basis; k += TEAM) store(true, k / basis, k % basis, shared.u[k % basis][k / basis]);
  }
}

}  // namespace lg::svd
