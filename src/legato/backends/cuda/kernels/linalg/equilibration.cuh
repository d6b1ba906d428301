// Equilibration, as ops/linalg/equilibration.py defines it, into shared memory. A thread takes a row or a column.
//
// Most matrices skip the search, as a simple scaling is plainly near the best. It is not enough that each row then has
// a large entry in a column of its own: in a nearly triangular matrix, a negligible one may have been lifted too.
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
  // Where scales are further apart, an entry that they take near to underflow may matter.
  static constexpr int HALF = Limits<T>::MAX_EXPONENT / 2;

  struct alignas(16) Powers { int rows[Square::PADDED], columns[Square::PADDED]; };
  struct Scratch {
    int roots[Square::PADDED], best[Square::PADDED];
    Real row_factors[Square::PADDED], column_factors[Square::PADDED];
  };

  const Square& team;
  typename Square::Matrix& a;
  // It overwrites these two.
  typename Square::Matrix& sizes;
  Scratch& scratch;
  int *rows, *columns;

  // `visit(l)` for each place in a line.
  template <class Visit>
  LG_FN void along(Visit visit) const {
#pragma unroll 4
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

  // Large entries that are most of every line tie all the scales together.
  LG_FN bool is_dense() const {
    int small = 0;
    team.each(team.n, [&](int l) {
      int in_row = 0, in_column = 0;
      along([&](int k) { in_row += scaled_exponent(l, k) < -LARGE, in_column += scaled_exponent(k, l) < -LARGE; });
      small = max(small, max(in_row, in_column));
    });
    return 2 * team.greatest(small) < team.n && span() <= HALF;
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
    for (int round = 0; round < Io::ROUNDS; ++round) {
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

  // Sinkhorn's scaling, from the powers in `scratch.best`, whose `span` is 0 if the matrix needs none.
  LG_FN void balance(int span) const {
    const auto size_at = [&](int i, int j) -> Real& { return ((Real*)sizes)[i * (Square::PADDED | 1) + j]; };
    Real *const of_rows = scratch.row_factors, *const of_columns = scratch.column_factors;
    team.each(team.n, [&](int j) { of_columns[j] = 1; });
    bool is_open = span > Io::WIDE_SPAN;
#pragma unroll 1
    for (int passes = 1; team.any_in_step(is_open); ++passes) {
      team.each(team.n, team.n, [&](int i, int j) { size_at(i, j) = scaled_size(i, j); });
      f32 imbalance;
#pragma unroll 1
      for (int round = 0; round < Io::ROUNDS; ++round) {
        imbalance = 0;
        team.each(team.n, [&](int i) { of_rows[i] = inverse_sum([&](int j) { return size_at(i, j); }, of_columns); });
        team.each(team.n, [&](int j) {
          const Real factor = inverse_sum([&](int i) { return size_at(i, j); }, of_rows);
          if (round == Io::ROUNDS - 1) imbalance += fabsf(of_columns[j] / factor - 1);
          of_columns[j] = factor;
        });
      }
      int low = -ZERO_EXPONENT, high = ZERO_EXPONENT;
      team.each(team.n, [&](int j) {
        const int shift = is_open && is_finite(of_columns[j]) ? exponent((Real)1.4142135623730951 / of_columns[j]) : 0;
        columns[j] += shift, of_columns[j] = times_power_of_two(of_columns[j], shift);
        low = min(low, columns[j] - scratch.best[j]), high = max(high, columns[j] - scratch.best[j]);
      });
      team.each(team.n, team.n, [&](int i, int j) { exponent_at(i, j) = exponent(a[i][j]); });
      fit_rows();
      imbalance = team.sum(imbalance), low = -team.greatest(-low), high = team.greatest(high);
      is_open = is_open && imbalance > Io::MAX_IMBALANCE && 2 * passes < span && high - low <= HALF;
    }
  }

  LG_FN void find_powers(bool is_needed) const {
    team.each(team.n, [&](int j) { columns[j] = 0; });
    fit_rows(), fit_columns();
    const bool is_settled = is_dense() || !is_needed;
    if (!team.any_in_step(!is_settled)) return;
    team.sync();
    choose_guess();
    team.each(team.n, [&](int j) { columns[j] = is_settled ? 0 : scratch.best[j]; });
    fit_rows();
    balance(is_settled ? 0 : span());
    fit_columns();
  }

  // Leaves the scaled matrix in `a`, and its powers in `rows` and `columns`.
  LG_FN void load(const Io& io, idx matrix) const {
    T entries[Square::ROWS * Square::COLUMNS];
    team.load(io, matrix, entries);
    team.each_loaded(entries, [&](T x, int i, int j) { exponent_at(i, j) = exponent(x); });
    team.sync();
    // Where sizes are symmetric and the diagonal is large, as in a covariance, its roots serve rows and columns alike.
    const auto root = [&](int l) { return exponent_at(l, l) >> 1; };
    int powers[Square::ROWS * Square::COLUMNS], e = 0, top = 0, skew = 0, low = -ZERO_EXPONENT, high = ZERO_EXPONENT;
    team.each_loaded(entries, [&](T x, int i, int j) {
      powers[e] = root(i) + root(j);
      top = max(top, exponent(x) - powers[e++]), skew = max(skew, exponent(x) - exponent_at(j, i));
    });
    top = team.greatest(skew > LARGE ? skew : top);
    team.each(team.n, [&](int l) { scratch.roots[l] = root(l), low = min(low, root(l)), high = max(high, root(l)); });
    low = -team.greatest(-low), high = team.greatest(high);
    // The last keeps each scale a normal number.
    const bool is_plain = top <= LARGE && 2 * (high - low) <= HALF && max(high, -low) < HALF - LARGE;
    e = 0;
    team.each_loaded(entries, [&](T x, int i, int j) { a[i][j] = x * power_of_two<T>(is_plain ? -powers[e] - top : 0), ++e; });
    if (team.any_in_step(!is_plain)) {
      find_powers(!is_plain);
      team.each(team.n, team.n, [&](int i, int j) {
        if (!is_plain) a[i][j] = times_power_of_two(a[i][j], -rows[i] - columns[j]);
      });
    }
    team.each(team.n, [&](int l) { if (is_plain) columns[l] = scratch.roots[l], rows[l] = columns[l] + top; });
  }
};

}  // namespace lg::linalg
