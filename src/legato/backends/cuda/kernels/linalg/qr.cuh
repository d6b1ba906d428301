// Householder QR with LAPACK's signs, as its geqr2 and org2r, by a team for each matrix.
//
// The matrix lies by columns in shared memory or, if it is too tall for that, in a workspace. The whole team makes a
// reflector, and each group applies it to its own columns. Then Q takes the reflectors' place, from the last.
#pragma once
#include "linalg/team.cuh"

namespace lg::householder {
using namespace linalg;

// The loads that a thread has in flight. None moves above a store, so they are made in runs.
template <class Io> constexpr int RUN = Io::PITCH ? 4 : 8;

// `put(i, get(i))` for every STEP-th i from `first` to `end`.
template <class Io, int STEP, class Get, class Put>
LG_FN void strided_map(idx first, idx end, Get get, Put put) {
  for (; first + (RUN<Io> - 1) * STEP < end; first += RUN<Io> * STEP) {
    typename Io::T values[RUN<Io>];
#pragma unroll
    for (int i = 0; i < RUN<Io>; ++i) values[i] = get(first + i * STEP);
#pragma unroll
    for (int i = 0; i < RUN<Io>; ++i) put(first + i * STEP, values[i]);
  }
#pragma unroll 1
  for (; first < end; first += STEP) put(first, get(first));
}

// The sum of those i's terms, where `add(i, sum)` adds one. Down a long column, a plain sum's rounding errors would
// add up to a false rank, so the runs' sums are added by Kahan's method.
template <class Io, int STEP, class V, class Add>
LG_FN V strided_sum(idx first, idx end, Add add) {
  V total = {}, lost = {};
  for (; first + (RUN<Io> - 1) * STEP < end; first += RUN<Io> * STEP) {
    V run = Io::LONG ? lost : total;
#pragma unroll
    for (int i = 0; i < RUN<Io>; ++i) run = add(first + i * STEP, run);
    const V following = Io::LONG ? total + run : run;
    if (Io::LONG) lost = run - (following - total);
    total = following;
  }
#pragma unroll 1
  for (; first < end; first += STEP) lost = add(first, lost);
  return total + lost;
}

template <class Io>
struct Householder {
  typedef typename Io::T T;
  typedef RealOf<T> Real;
  static constexpr int SIZE = Io::TEAM_THREADS, ROW_THREADS = Io::ROW_THREADS, COLUMN_THREADS = SIZE / ROW_THREADS;

  const Team<Io>& team;
  T* a;
  idx m, pitch;

  LG_FN T* column(idx j) const { return a + j * pitch; }

  // `put(i, j, get(i, j))` for each element, with neighbouring threads along a row.
  template <class Get, class Put>
  LG_FN void copy(uidx rows, uidx columns, Get get, Put put) const {
    strided_map<Io, SIZE>(team.rank, rows * columns, [&](uidx at) { return get(at / columns, at % columns); },
                          [&](uidx at, T value) { put(at / columns, at % columns, value); });
    team.sync();
  }

  // Turns column k into beta, with v below it, and gives tau.
  LG_FN T make_reflector(idx k) const {
    T* const x = column(k);
    const T given = x[k];
    u32 below = 0;
    strided_map<Io, SIZE>(k + 1 + team.rank, m, [&](idx i) { return x[i]; }, [&](idx, T value) { below = max(below, magnitude_bits(value)); });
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
    if (team.rank == 0) x[k] = is_done ? given : make<T>(times_power_of_two(beta, -power));
    strided_map<Io, SIZE>(k + 1 + team.rank, m, [&](idx i) { return x[i] * scale * factor; }, [&](idx i, T value) { x[i] = value; });
    team.sync();
    return is_done ? T{} : make<T>((beta - real(head)) / beta, -imag(head) / beta);
  }

  // Applies I - tau v vᴴ, of column k, to those after it and before `end`.
  LG_FN void reflect(idx k, T tau, idx end) const {
    const T* const v = column(k);
    for (idx start = k + 1; start < end; start += COLUMN_THREADS) {
      T* const x = column(start + team.group);
      const idx first = k + 1 + team.lane, rows = start + team.group < end ? m : 0;
      // The 1 that v has in row k is not stored.
      const bool has_head = rows && team.lane == 0;
      const T head = has_head ? x[k] : T{};
      const T own = strided_sum<Io, ROW_THREADS, T>(first, rows, [&](idx i, T sum) { return multiply_add(conj(v[i]), x[i], sum); });
      const T projection = -(tau * team.template sum<ROW_THREADS>(own + head));
      if (has_head) x[k] = head + projection;
      strided_map<Io, ROW_THREADS>(first, rows, [&](idx i) { return multiply_add(v[i], projection, x[i]); },
                                   [&](idx i, T value) { x[i] = value; });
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
  const auto load = [&](idx i, idx j) {
    T x[1];
    io.load(matrix, i, j, x);
    return x[0];
  };
  qr.copy(m, n, load, [&](idx i, idx j, T x) { qr.column(j)[i] = x, has_failed |= !is_finite(x); });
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
    strided_map<Io, Io::TEAM_THREADS>(team.rank, m, [&](idx i) { return make<T>(i == k) - tau * (i > k ? x[i] : make<T>(i == k)); },
                                      [&](idx i, T value) { x[i] = value; });
    team.sync();
  }
  qr.copy(m, kept, [&](idx i, idx j) { return qr.column(j)[i]; }, [&](idx i, idx j, T x) {
    if (team.is_live) io.store(matrix, i, j, has_failed ? not_a_number<T>() : x);
  });
}

}  // namespace lg::householder
