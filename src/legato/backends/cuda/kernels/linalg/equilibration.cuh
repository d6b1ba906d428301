// Equilibration, as ops/linalg/equilibration.py defines it, of a matrix in shared memory. A thread takes a row or
// a column. Most matrices are plainly well scaled by their rows' peaks and then their columns', and skip the search.
#pragma once
#include "linalg/team.cuh"

namespace lg::linalg {

template <class Io>
struct Equilibration {
  typedef SquareTeam<Io> Square;
  typedef typename Io::T T;
  typedef RealOf<T> Real;
  // How many powers of two an entry may lie below the peaks, and count as large. More lets more matrices skip the
  // search, and a pivot be so much worse than the best scaling's.
  static constexpr int LARGE = 5;

  struct Powers { int rows[Square::PADDED], columns[Square::PADDED]; };
  struct Scratch {
    int best[Square::PADDED];
    Real row_factors[Square::PADDED], column_factors[Square::PADDED];
  };

  const Square& team;
  const typename Square::Matrix& a;
  // It overwrites these.
  typename Square::Matrix& sizes;
  Scratch& scratch;
  int *rows, *columns;

  // `visit(l)` for each place in a line.
  template <class Visit>
  LG_FN void along(Visit visit) const {
#pragma unroll 8
    for (int l = 0; l < team.n; ++l) visit(l);
  }
  template <class Value>
  LG_FN int peak(Value value) const {
    int found = 4 * ZERO_EXPONENT;
    along([&](int l) { found = max(found, value(l)); });
    return found;
  }
  // The exponents lie in `sizes` until `balance` needs that.
  LG_FN int& exponent_at(int i, int j) const { return ((int*)sizes)[i * (Square::PADDED | 1) + j]; }
  LG_FN int scaled_exponent(int i, int j) const { return exponent_at(i, j) - rows[i] - columns[j]; }
  LG_FN Real scaled_size(int i, int j) const { return times_power_of_two(larger_part(a[i][j]), -rows[i] - columns[j]); }

  LG_FN void find_exponents() const {
    team.each(team.n, team.n, [&](int i, int j) { exponent_at(i, j) = exponent(a[i][j]); });
  }
  LG_FN void fit_rows() const {
    team.each(team.n, [&](int i) { rows[i] = peak([&](int j) { return exponent_at(i, j) - columns[j]; }); });
  }
  LG_FN void fit_columns() const {
    team.each(team.n, [&](int j) { columns[j] = peak([&](int i) { return exponent_at(i, j) - rows[i]; }); });
  }
  LG_FN int span() const {
    int low[2] = {rows[0], columns[0]}, high[2] = {rows[0], columns[0]};
    along([&](int l) {
      low[0] = min(low[0], rows[l]), high[0] = max(high[0], rows[l]);
      low[1] = min(low[1], columns[l]), high[1] = max(high[1], columns[l]);
    });
    return high[0] - low[0] + high[1] - low[1];
  }

  // Whether the scales are near each other, and large entries can be matched to all rows and columns, so that no
  // other scaling is much better. They can if they are the diagonal or, by Hall's theorem, half of every line.
  LG_FN bool is_plain() const {
    bool has_small_diagonal = false, has_sparse_line = false;
    team.each(team.n, [&](int l) { has_small_diagonal |= scaled_exponent(l, l) < -LARGE; });
    has_small_diagonal = team.any(has_small_diagonal);
    if (team.any_in_step(has_small_diagonal)) {
      team.each(team.n, [&](int l) {
        int in_row = 0, in_column = 0;
        along([&](int k) { in_row += scaled_exponent(l, k) >= -LARGE, in_column += scaled_exponent(k, l) >= -LARGE; });
        has_sparse_line |= 2 * min(in_row, in_column) < team.n;
      });
      has_sparse_line = team.any(has_sparse_line);
    }
    return span() <= Io::WIDE_SPAN && !(has_small_diagonal && has_sparse_line);
  }

  template <class Exponent>
  LG_FN int mean(Exponent exponent_of, const int* others) const {
    int total = 0, count = 0;
    along([&](int l) {
      if (const int own = exponent_of(l); own != ZERO_EXPONENT) total += own - others[l], ++count;
    });
    return (int)rintf((f32)total / max(count, 1));
  }

  // Curtis and Reid's scaling, from columns' powers of 0.
  LG_FN void least_squares() const {
#pragma unroll 1
    for (int round = 0; round < Io::MAX_ROUNDS; ++round) {
      bool has_changed = false;
      team.each(team.n, [&](int i) { rows[i] = mean([&](int j) { return exponent_at(i, j); }, columns); });
      team.each(team.n, [&](int j) {
        const int following = mean([&](int i) { return exponent_at(i, j); }, rows);
        has_changed |= following != columns[j], columns[j] = following;
      });
      if (!team.any_in_step(has_changed)) break;
    }
  }

  // Leaves the best of three guesses in `scratch.best`.
  LG_FN void choose_guess() const {
    constexpr int HALF = Limits<T>::MAX_EXPONENT / 2;
    int best_taken = 0;
    f32 best_rest = 0;
#pragma unroll 1
    for (int guess = 0; guess < 3; ++guess) {
      team.each(team.n, [&](int l) { rows[l] = columns[l] = 0; });
      if (guess == 1) fit_columns();
      if (guess == 2) least_squares();
      fit_rows(), fit_columns();
      int taken = 0;
      f32 rest = 0;
      bool is_faint = false;
      const bool is_far_apart = span() > HALF;
      team.each(team.n, [&](int i) {
        Real sum = 0;
        along([&](int j) {
          sum += scaled_size(i, j);
          is_faint |= exponent_at(i, j) != ZERO_EXPONENT && scaled_exponent(i, j) < -HALF;
        });
        taken += rows[i] + columns[i], rest += log2f((f32)sum);
      });
      is_faint = team.any(is_faint);
      taken = team.sum(taken) + (is_faint && is_far_apart ? team.n : 0), rest = team.sum(rest);
      const bool is_best = guess == 0 || taken - best_taken + rest < best_rest;
      if (is_best) best_taken = taken, best_rest = rest;
      team.each(team.n, [&](int j) { if (is_best) scratch.best[j] = columns[j]; });
    }
  }

  template <class Size>
  LG_FN Real inverse_sum(Size size_of, const Real* factors) const {
    Real sum = 0;
    along([&](int l) { sum = fma(size_of(l), factors[l], sum); });
    return 1 / sum;
  }

  // Sinkhorn's scaling.
  LG_FN void balance(bool is_wanted) const {
    const auto size_at = [&](int i, int j) -> Real& { return ((Real*)sizes)[i * (Square::PADDED | 1) + j]; };
    Real *const of_rows = scratch.row_factors, *const of_columns = scratch.column_factors;
    team.each(team.n, [&](int j) { of_columns[j] = 1; });
    team.each(team.n, team.n, [&](int i, int j) { size_at(i, j) = scaled_size(i, j); });
#pragma unroll 1
    for (int round = 0; round < Io::MAX_ROUNDS; ++round) {
      team.each(team.n, [&](int i) { of_rows[i] = inverse_sum([&](int j) { return size_at(i, j); }, of_columns); });
      team.each(team.n, [&](int j) { of_columns[j] = inverse_sum([&](int i) { return size_at(i, j); }, of_rows); });
    }
    team.each(team.n, [&](int j) {
      if (is_wanted && is_finite(of_columns[j])) columns[j] += exponent((Real)1.4142135623730951 / of_columns[j]);
    });
    find_exponents();
  }

  LG_FN void run() const {
    team.each(team.n, [&](int j) { columns[j] = 0; });
    find_exponents(), fit_rows(), fit_columns();
    const bool is_settled = is_plain();
    if (!team.any_in_step(!is_settled)) return;
    team.sync();
    choose_guess();
    team.each(team.n, [&](int j) { columns[j] = is_settled ? 0 : scratch.best[j]; });
    fit_rows();
    const bool is_wide = !is_settled && span() > Io::WIDE_SPAN;
    team.sync();
    if (team.any_in_step(is_wide)) balance(is_wide), fit_rows();
    fit_columns();
  }
};

}  // namespace lg::linalg
