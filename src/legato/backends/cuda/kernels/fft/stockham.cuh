// The Stockham FFT of ROWS rows of N complex values in a block, and the steps that make it one of 2 N reals.
//
// There is a Stockham pass for each radix. A thread holds whole butterflies in registers, and between
// passes they cross one buffer in shared memory. In a pass that goes ACROSS, neighbouring threads have
// neighbouring rows; otherwise they have neighbouring butterflies of a row.
//
// Requires: the radices multiply to N. Io::twiddle has each later pass's table in turn, and from
// Io::TURNS on exp(-pi i k / N). Every thread of the block takes part.
#pragma once
#include "fft/butterflies.cuh"

// After the pass, a row takes PITCH places, with PAD unused ones after each finished transform.
template <int R_, bool ACROSS_, int PAD_, int PITCH_>
struct Pass {
  static constexpr int R = R_, PAD = PAD_, PITCH = PITCH_;
  static constexpr bool ACROSS = ACROSS_;
};
template <class... P> struct Passes {};

// Added to an index, this makes the compiler load a value again. It would otherwise hold every
// twiddle of a forward transform for the inverse, in so many registers that one block fills an SM.
LG_FN u32 lg_unknown_zero() { return blockDim.y - 1; }

// Calls visit(round, row, j) for this thread's part of the COUNT places j of each row.
template <class Io, int COUNT, bool ACROSS, class Visit>
LG_FN void lg_for_each(Visit visit) {
  constexpr u32 ITEMS = Io::ROWS * COUNT;
#pragma unroll
  for (u32 first = 0; first < ITEMS; first += Io::THREADS) {
    const u32 item = first + threadIdx.x;
    if (first + Io::THREADS <= ITEMS || item < ITEMS)
      visit(first / Io::THREADS, ACROSS ? item % Io::ROWS : item / COUNT, ACROSS ? item / Io::ROWS : item % COUNT);
  }
}

// Joins transforms of length DONE into ones P::R times as long, and goes on with the other passes.
// read(row, j, offset) gives element j + offset, where the offset is known when compiling.
template <class Io, int DONE, int TABLE, bool READS_SHARED, bool WRITES_SHARED, class P, class... REST, class Read, class Write>
LG_FN void lg_passes(char* smem, Read read, Write write, u32 zero) {
  typedef typename Io::C C;
  constexpr int R = P::R, COUNT = Io::N / R, GROUP = DONE * R;
  constexpr bool LAST = sizeof...(REST) == 0;
  C* const shared = (C*)smem;
  C v[(Io::ROWS * COUNT + Io::THREADS - 1) / Io::THREADS][R];

  lg_for_each<Io, COUNT, P::ACROSS>([&](int round, u32 row, u32 j) {
#pragma unroll
    for (int r = 0; r < R; ++r) v[round][r] = read(row, j, r * COUNT);
  });
  if (READS_SHARED && (WRITES_SHARED || !LAST)) __syncthreads();
  lg_for_each<Io, COUNT, P::ACROSS>([&](int round, u32 row, u32 j) {
    const u32 k = j % DONE;
#pragma unroll
    for (int r = 1; r < R; ++r)
      if (DONE > 1) v[round][r] = lg_cmul(v[round][r], Io::twiddle(TABLE + (r - 1) * DONE + (k + zero)));
    lg_butterfly(v[round]);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      if constexpr (LAST) write(row, j + r * DONE, v[round][r]);
      else shared[row * P::PITCH + j / DONE * (GROUP + P::PAD) + k + r * DONE] = v[round][r];
    }
  });
  if (WRITES_SHARED || !LAST) __syncthreads();

  if constexpr (!LAST) {
    const auto next = [=](u32 row, u32 j, int offset) {
      return shared[row * P::PITCH + j + j / GROUP * P::PAD + offset / GROUP * (GROUP + P::PAD)];
    };
    lg_passes<Io, GROUP, TABLE + (DONE > 1) * (R - 1) * DONE, true, WRITES_SHARED, REST...>(smem, next, write, zero);
  }
}

// The transform of what `read` gives, through write(row, bin, value). The flags say which of the two
// use the buffer. What is written there is complete on return.
template <class Io, bool READS_SHARED, bool WRITES_SHARED, class... P, class Read, class Write>
LG_FN void lg_transform(char* smem, Passes<P...>, Read read, Write write, u32 zero = 0) {
  lg_passes<Io, 1, 0, READS_SHARED, WRITES_SHARED, P...>(smem, read, write, zero);
}

// Where a whole row is kept in the buffer. It has room for N + 1 values.
template <class Io>
LG_FN typename Io::C& lg_kept(char* smem, u32 row, u32 k) {
  return ((typename Io::C*)smem)[row * Io::PITCH + k];
}

template <class Io, bool READS_SHARED, class Read>
LG_FN void lg_transform_and_keep(char* smem, Read read) {
  const auto keep = [=](u32 row, u32 k, typename Io::C value) { lg_kept<Io>(smem, row, k) = value; };
  lg_transform<Io, READS_SHARED, true>(smem, typename Io::Passes(), read, keep);
}

// The inverse transform, with no scale, of the rows that are kept as their conjugates.
template <class Io, bool WRITES_SHARED, class Write>
LG_FN void lg_invert_kept(char* smem, Write write) {
  __syncthreads();
  lg_transform<Io, true, WRITES_SHARED>(
      smem, typename Io::Passes(), [=](u32 row, u32 j, int offset) { return lg_kept<Io>(smem, row, j + offset); },
      [&](u32 row, u32 j, typename Io::C value) { write(row, j, lg_conj(value)); }, lg_unknown_zero());
}

// Bins k and N - k of 2 N real values.
template <class C> struct Mirrored { C low, high; };

// From the kept transform of those values taken as N complex ones.
template <class Io>
LG_FN Mirrored<typename Io::C> lg_untangle(char* smem, u32 row, u32 k) {
  typedef typename Io::C C;
  const C a = lg_kept<Io>(smem, row, k), b = lg_conj(lg_kept<Io>(smem, row, k ? Io::N - k : 0));
  const C even = lg_cadd(a, b), odd = lg_cmul(lg_quarter_turn(lg_csub(a, b)), Io::twiddle(Io::TURNS + k));
  return {lg_scale(lg_cadd(even, odd), 0.5f), lg_scale(lg_conj(lg_csub(even, odd)), 0.5f)};
}

// The other way: keeps what lg_invert_kept turns into the real values, two in each result.
template <class Io>
LG_FN void lg_tangle(char* smem, u32 row, u32 k, Mirrored<typename Io::C> bins) {
  typedef typename Io::C C;
  if (k == 0) bins.low.im = bins.high.im = 0;
  const C a = lg_conj(bins.low), even = lg_cadd(a, bins.high);
  const C odd = lg_cmul(lg_quarter_turn(lg_csub(a, bins.high)), Io::twiddle(Io::TURNS + k));
  lg_kept<Io>(smem, row, Io::N - k) = lg_conj(lg_csub(even, odd));
  lg_kept<Io>(smem, row, k) = lg_cadd(even, odd);
}

// Calls visit(row, k) for each pair of mirrored bins.
template <class Io, class Visit>
LG_FN void lg_each_pair(Visit visit) {
  lg_for_each<Io, Io::N / 2 + 1, Io::PAIRS_ACROSS>([&](int, u32 row, u32 k) { visit(row, k); });
}
