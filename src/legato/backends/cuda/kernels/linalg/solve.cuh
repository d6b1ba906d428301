// Solves and inverses, as ops/linalg/solve.py defines them: LU, the test for singularity, and a step of refinement.
//
// A team factors a matrix into shared memory, and holds right-hand sides in registers. A group has whole columns of
// those, so substitution takes shuffles and no barrier. The more columns there are, as in the identity, the smaller
// the groups, and the fewer the shuffles. Very many right-hand sides go to several teams, which each factor.
#pragma once
#include "linalg/lu.cuh"

namespace lg::linalg {

// With P for `order`, P A = L U D: both triangles have ones on their diagonals, and D has the pivots.
template <class Io, int ROW_THREADS>
struct Solver {
  typedef typename Io::T T;
  typedef RealOf<T> Real;
  typedef SquareTeam<Io, ROW_THREADS> Square;
  typedef typename Square::Matrix Matrix;
  static constexpr int ROWS = Square::ROWS, COLUMNS = Square::COLUMNS, COLUMN_THREADS = Square::COLUMN_THREADS;

  const Square team;
  typename Lu<Io>::Memory& memory;

  LG_FN Solver(const Io& io, u32 tile, char* smem) : team(io, tile, smem), memory(*(typename Lu<Io>::Memory*)team.memory) {}

  template <class Change>
  LG_FN void put_in_order(Matrix& matrix, Change change) const {
    T tile[ROWS][COLUMNS];
    team.each_of(tile, [&](T& x, int i, int j) { x = change(matrix[i < team.n ? memory.order[i] : i][j], i, j); });
    team.sync();
    team.each_of(tile, [&](T& x, int i, int j) { matrix[i][j] = x; });
  }

  // x -= (column k of the matrix or its adjoint) * (row k of y), in the rows that are `wanted(slot)`.
  template <bool ADJOINT, int WIDTH, class Wanted>
  LG_FN void subtract(T (&x)[ROWS][WIDTH], const Matrix& matrix, const T (&y)[ROWS][WIDTH], int k, int slot, int owner,
                      int width, Wanted wanted) const {
    T row[WIDTH];
#pragma unroll
    for (int c = 0; c < WIDTH; ++c)
      if (c < width) row[c] = broadcast<ROW_THREADS>(y[slot][c], owner);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      if (!wanted(r)) continue;
      const T entry = ADJOINT ? conj(matrix[k][team.row(r)]) : matrix[team.row(r)][k];
#pragma unroll
      for (int c = 0; c < WIDTH; ++c)
        if (c < width) x[r][c] = multiply_add(-entry, row[c], x[r][c]);
    }
  }

  // x becomes the solution for P A, or its adjoint. With IDENTITY it starts as that, whose zeros save work.
  template <bool ADJOINT, bool IDENTITY = false, int WIDTH>
  LG_FN void substitute(T (&x)[ROWS][WIDTH]) const {
    if (ADJOINT) team.each_of(x, [&](T& value, int i, int) { value = value * conj(memory.inverse_pivots[i]); });
    team.template each_step<ROW_THREADS>([&](int k, int slot, int owner) {
      const int width = IDENTITY ? (Io::UNROLLED ? k : (slot + 1) * ROW_THREADS - 1) / COLUMN_THREADS + 1 : WIDTH;
      subtract<ADJOINT>(x, memory.packed, x, k, slot, owner, width, [&](int r) { return r == slot ? team.lane > owner : r > slot; });
    });
    team.template each_step<ROW_THREADS, true>([&](int k, int slot, int owner) {
      subtract<ADJOINT>(x, memory.packed, x, k, slot, owner, WIDTH, [&](int r) { return r == slot ? team.lane < owner : r < slot; });
    });
    if (!ADJOINT) team.each_of(x, [&](T& value, int i, int) { value = value * memory.inverse_pivots[i]; });
  }

  // It overwrites b.
  template <bool ADJOINT, int WIDTH>
  LG_FN void refine(T (&x)[ROWS][WIDTH], T (&b)[ROWS][WIDTH]) const {
    team.template each_step<ROW_THREADS>([&](int k, int slot, int owner) {
      subtract<ADJOINT>(b, memory.scaled, x, k, slot, owner, WIDTH, [](int) { return true; });
    });
    substitute<ADJOINT>(b);
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) x[r][c] = x[r][c] + b[r][c];
  }

  LG_FN void set_identity(T (&x)[ROWS][COLUMNS]) const {
    team.each_of(x, [&](T& value, int i, int j) { value = make<T>(i == j); });
  }

  LG_FN bool is_regular(const T (&inverse)[ROWS][COLUMNS]) const {
    T total = {};
    Real squared_errors = 0, squared_terms = 0;
#pragma unroll
    for (int c = 0; c < COLUMNS; ++c) {
      const bool exists = team.column(c) < team.n;
      T sum = {};
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        if (!exists || team.row(r) >= team.n) continue;
        const T term = memory.scaled[team.column(c)][team.row(r)] * inverse[r][c];
        sum = sum + term, squared_terms += squared_magnitude(term);
      }
      const T error = team.template sum<ROW_THREADS>(sum) - make<T>(1);
      if (exists && team.lane == 0) total = total + error, squared_errors += squared_magnitude(error);
    }
    const Real made = sqrt(squared_magnitude(team.sum(total))) + sqrt(team.sum(squared_errors));
    return made / 2 + Limits<T>::EPSILON * sqrt(team.sum(squared_terms)) < Io::MAX_UNCERTAINTY;
  }

  // From what `Lu::factor` leaves, makes the factors and the inverse of P A. False if that is singular.
  LG_FN bool invert(T (&inverse)[ROWS][COLUMNS]) const {
    put_in_order(memory.scaled, [](T x, int, int) { return x; });
    put_in_order(memory.packed, [&](T x, int i, int j) { return i < j ? x * memory.inverse_pivots[j] : x; });
    team.sync();
    set_identity(inverse);
    substitute<false, true>(inverse);
    return is_regular(inverse);
  }
};

}  // namespace lg::linalg

namespace lg::inv {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  using namespace linalg;
  typedef typename Io::T T;
  typedef Solver<Io, Io::INVERSE_ROW_THREADS> Inverter;
  const Inverter solver(io, tile, smem);
  const auto& team = solver.team;
  auto& memory = solver.memory;
  T x[Inverter::ROWS][Inverter::COLUMNS], identity[Inverter::ROWS][Inverter::COLUMNS];
  team.wait_to_load();
  const bool is_bounded = Lu<Io>{{io, tile, smem}, memory}.factor(io, team.task);
  const bool is_regular = solver.invert(x) && is_bounded;
  solver.set_identity(identity);
  solver.template refine<false>(x, identity);
  team.sync();
  team.each_of(x, [&](T& value, int i, int j) { if (j < team.n) memory.packed[i][memory.order[j]] = value; });
  team.sync();
  team.wait_to_store();
  team.each(team.n, team.n, [&](int i, int j) {
    const T value = times_power_of_two(memory.packed[i][j], -memory.powers.columns[i] - memory.powers.rows[j]);
    if (team.is_live) io.store(team.task, i, j, is_regular ? value : not_a_number<T>());
  });
}

}  // namespace lg::inv

// Not `solve`, which is the triangular one's.
namespace lg::lu_solve {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  using namespace linalg;
  typedef typename Io::T T;
  typedef Solver<Io, Io::INVERSE_ROW_THREADS> Inverter;
  typedef Solver<Io, Io::RIGHT_ROW_THREADS> Right;
  constexpr int ROWS = Right::ROWS, WIDTH = Io::WIDTH, LIMIT = Limits<T>::MAX_EXPONENT;
  constexpr bool ADJOINT = Io::ADJOINT;
  const Right solver(io, tile, smem);
  const auto& team = solver.team;
  auto& memory = solver.memory;
  const idx matrix = team.task / io.shares(), first = team.task % io.shares() * Io::SHARE;
  T inverse[Inverter::ROWS][Inverter::COLUMNS];
  team.wait_to_load();
  const bool is_bounded = Lu<Io>{{io, tile, smem}, memory}.factor(io, matrix);
  const bool is_regular = Inverter(io, tile, smem).invert(inverse) && is_bounded;
  team.wait_to_store();

  const int *const before = ADJOINT ? memory.powers.columns : memory.powers.rows;
  const int *const after = ADJOINT ? memory.powers.rows : memory.powers.columns;
#pragma unroll 1
  for (idx done = 0; done < min(io.k(), (idx)Io::SHARE); done += WIDTH * Right::COLUMN_THREADS) {
    T b[ROWS][WIDTH], x[ROWS][WIDTH];
    int shifts[WIDTH];
#pragma unroll
    for (int c = 0; c < WIDTH; ++c) {
      int powers[ROWS], peak = 4 * ZERO_EXPONENT;
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const int place = min(team.row(r), team.n - 1), i = ADJOINT ? place : memory.order[place];
        T value[1];
        io.load_right(matrix, i, min(first + done + team.column(c), io.k() - 1), value);
        b[r][c] = value[0], powers[r] = before[i], peak = max(peak, exponent(value[0]) - powers[r]);
      }
      peak = team.template greatest<Io::RIGHT_ROW_THREADS>(peak);
      shifts[c] = peak - min(max(peak, -(LIMIT + 1) / 2), LIMIT - Io::HEADROOM);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) x[r][c] = b[r][c] = times_power_of_two(b[r][c], -powers[r] - shifts[c]);
    }
    solver.template substitute<ADJOINT>(x);
    solver.template refine<ADJOINT>(x, b);
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
#pragma unroll
      for (int c = 0; c < WIDTH; ++c) {
        const idx j = first + done + team.column(c);
        if (!team.is_live || team.row(r) >= team.n || j >= io.k()) continue;
        const int i = ADJOINT ? memory.order[team.row(r)] : team.row(r);
        io.store(matrix, i, j, is_regular ? times_power_of_two(x[r][c], shifts[c] - after[i]) : not_a_number<T>());
      }
  }
}

}  // namespace lg::lu_solve
