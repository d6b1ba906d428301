// Householder QR with LAPACK's signs, as its geqr2 and org2r, by a team for each matrix.
//
// The matrix lies by columns in shared memory or, if it is too tall for that, in a workspace. The whole team makes a
// reflector, and each group applies it to its own columns. Then Q takes the reflectors' place, from the last.
#pragma once
#include "linalg/team.cuh"

namespace lg::householder {
using namespace linalg;

// The sum of `term(i)` over every STEP-th i from `first` to `end`. Down a long column, a plain sum's rounding errors
// would add up to a false rank, so those of short runs are added by Kahan's method.
template <class Io, int STEP, class V, class Add>
LG_FN V strided_sum(idx first, idx end, Add add) {
  constexpr int RUN = 8;
  V total = {}, lost = {};
  if constexpr (!Io::LONG) {
#pragma unroll 4
    for (idx i = first; i < end; i += STEP) total = add(i, total);
  } else {
    for (idx start = first; start < end; start += RUN * STEP) {
      V run = lost;
#pragma unroll
      for (int i = 0; i < RUN; ++i)
        if (start + i * STEP < end) run = add(start + i * STEP, run);
      const V following = total + run;
      lost = run - (following - total), total = following;
    }
  }
  return total;
}

template <class Io>
struct Householder {
  typedef typename Io::T T;
  typedef RealOf<T> Real;
  static constexpr int ROW_THREADS = Io::ROW_THREADS, COLUMN_THREADS = Io::COLUMN_THREADS, SIZE = Team<Io>::SIZE;

  const Team<Io>& team;
  T* a;
  idx m, pitch;

  LG_FN T* column(idx j) const { return a + j * pitch; }

  // Turns column k into beta, with v below it, and gives tau.
  LG_FN T make_reflector(idx k) const {
    T* const x = column(k);
    const T given = x[k];
    u32 below = 0;
#pragma unroll 4
    for (idx i = k + 1 + team.rank; i < m; i += SIZE) below = max(below, magnitude_bits(x[i]));
    below = team.greatest(below);
    const int power = nearest_normal_power<T>(-exponent_of_bits<T>(max(below, magnitude_bits(given))));
    const Real scale = power_of_two<T>(power);
    const Real tail = team.sum(strided_sum<Io, SIZE, Real>(k + 1 + team.rank, m, [&](idx i, Real sum) {
      return sum + squared_magnitude(x[i] * scale);
    }));
    const T head = given * scale;
    const Real norm = sqrt(tail + squared_magnitude(head)), beta = real(head) < 0 ? norm : -norm;
    const bool is_done = !below && imag(given) == 0;
    const T factor = is_done ? T{} : reciprocal(head - make<T>(beta));
    team.sync();
#pragma unroll 4
    for (idx i = k + team.rank; i < m; i += SIZE)
      x[i] = i > k ? x[i] * scale * factor : is_done ? given : make<T>(times_power_of_two(beta, -power));
    team.sync();
    return is_done ? T{} : make<T>((beta - real(head)) / beta, -imag(head) / beta);
  }

  // Applies I - tau v vᴴ, of column k, to those after it and before `end`.
  LG_FN void reflect(idx k, T tau, idx end) const {
    const T* const v = column(k);
    const auto entry = [&](idx i) { return i == k ? make<T>(1) : v[i]; };
    for (idx start = k + 1; start < end; start += COLUMN_THREADS) {
      T* const x = column(start + team.group);
      const idx rows = start + team.group < end ? m : 0;
      const T own = strided_sum<Io, ROW_THREADS, T>(k + team.lane, rows, [&](idx i, T sum) {
        return multiply_add(conj(entry(i)), x[i], sum);
      });
      const T projection = -(tau * team.template sum<ROW_THREADS>(own));
#pragma unroll 4
      for (idx i = k + team.lane; i < rows; i += ROW_THREADS) x[i] = multiply_add(entry(i), projection, x[i]);
    }
    team.sync();
  }
};

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::T T;
  const Team<Io> team(io, tile, smem);
  const idx m = io.m(), n = io.n(), kept = io.kept(), count = min(m, n), matrix = team.task;
  T* const taus = (T*)team.memory;
  Householder<Io> qr{team, taus + Io::MAX_COUNT, m, Io::PITCH};
  if constexpr (!Io::PITCH) qr.a = io.workspace() + matrix * m * max(n, kept), qr.pitch = m;
  lg_grid_dep_wait();

  bool has_failed = false;
  team.each(m, n, [&](idx i, idx j) {
    T x[1];
    io.load(matrix, i, j, x);
    qr.column(j)[i] = x[0], has_failed |= !is_finite(x[0]);
  });
  has_failed = team.any(has_failed);
#pragma unroll 1
  for (idx k = 0; k < count; ++k) {
    const T tau = qr.make_reflector(k);
    if (team.rank == 0) taus[k] = tau;
    qr.reflect(k, conj(tau), n);
  }
  team.each(kept, n, [&](idx i, idx j) {
    if (team.is_live) io.store_r(matrix, i, j, has_failed ? not_a_number<T>() : i <= j ? qr.column(j)[i] : T{});
  });

  team.each(kept - count, m, [&](idx j, idx i) { qr.column(count + j)[i] = make<T>(i == count + j); });
#pragma unroll 1
  for (idx k = count - 1; k >= 0; --k) {
    const T tau = taus[k];
    qr.reflect(k, tau, kept);
    T* const x = qr.column(k);
    team.each(m, [&](idx i) { x[i] = i > k ? T{} - tau * x[i] : i == k ? make<T>(1) - tau : T{}; });
  }
  team.each(m, kept, [&](idx i, idx j) {
    if (team.is_live) io.store(matrix, i, j, has_failed ? not_a_number<T>() : qr.column(j)[i]);
  });
}

}  // namespace lg::householder
