// An IIR filter by reduce-then-scan. A row is cut into chunks, and a thread runs the filter along one, twice: from a
// state of zeros, for what the chunk adds to the state, and, once those are scanned, from its true state.
//
// A block has a piece of a row: THREADS chunks. If a row has several pieces, `iir_ends` makes the first run and each
// piece's total, and a block of `iir_outputs` scans the totals before its own. Short or many rows are not cut at all:
// they are SEQUENTIAL, and a block is a warp with a row for each thread.
//
// A warp moves 32 samples of each of its chunks at a time, through a tile in shared memory that transposes them.
//
// Requires: a chunk's length is a power of two from 32, and a row has at most THREADS pieces.
#pragma once
#include "iir/carry.cuh"

namespace lg::iir {

typedef f64 Tile[32][33];

LG_FN f64 nan_unless_finite(f64 x) {
  const int upper = __double2hiint(x);
  return __hiloint2double((upper & 0x7ff00000) == 0x7ff00000 ? 0x7ff80000 : upper, __double2loint(x));
}

template <class Io>
LG_FN int chunk_bits(const Io& io) {
  if constexpr (Io::SEQUENTIAL) return 0;
  else return 31 - __clz((int)io.chunk());
}

// A warp's chunks: neighbouring ones of one row, or whole rows.
template <class Io>
struct Chunks {
  // So many loads or stores share a branch.
  static constexpr int BATCH = 8;
  const Io& io;
  Tile& tile;
  // Of the first.
  idx row, begin, length;
  int count;

  LG_FN idx row_of(int chunk) const { return Io::SEQUENTIAL ? row + chunk : row; }
  LG_FN idx begin_of(int chunk) const { return Io::SEQUENTIAL ? 0 : begin + chunk * length; }

  // Calls `move(chunk, row, time)` for this thread's sample of each chunk.
  template <class Move>
  LG_FN void each(idx offset, Move move) const {
    const idx at = offset + threadIdx.x % 32, left = io.time() - begin - at;
    const int live = left <= 0 ? 0 : Io::SEQUENTIAL ? count : (int)lg_min(((left - 1) >> chunk_bits(io)) + 1, (idx)32);
#pragma unroll
    for (int first = 0; first < 32; first += BATCH) {
      if (Io::SEQUENTIAL && first >= count) break;
#pragma unroll
      for (int chunk = first; chunk < first + BATCH; ++chunk)
        if (chunk < live) move(chunk, row_of(chunk), begin_of(chunk) + at);
    }
  }

  // Calls `step(sample)` along this thread's chunk. With STORES, what it leaves in the sample is the output.
  template <bool STORES, class Step>
  LG_FN void walk(Step step) const {
    const int lane = threadIdx.x % 32;
    const idx longest = lg_min(length, io.time() - begin), own = lane < count ? io.time() - begin_of(lane) : 0;
    typename Io::Sample ahead[32] = {};
    const auto fetch = [&](idx offset) {
      each(offset, [&](int chunk, idx row, idx at) {
        f64 sample[1];
        io.load(row, at, sample), ahead[chunk] = sample[0];
      });
    };
    fetch(0);
#pragma unroll 1
    for (idx offset = 0; offset < longest; offset += 32) {
#pragma unroll
      for (int chunk = 0; chunk < 32; ++chunk) {
        if (Io::SEQUENTIAL && chunk % BATCH == 0 && chunk >= count) break;
        tile[chunk][lane] = ahead[chunk];
      }
      if (offset + 32 < longest) fetch(offset + 32);
      __syncwarp();
      const int steps = lg_min(own - offset, (idx)32);
#pragma unroll(Io::EXTENDED ? 1 : STORES ? Io::UNROLL : Io::UNROLL / 2)
      for (int k = 0; k < steps; ++k) step(tile[lane][k]);
      __syncwarp();
      if constexpr (STORES) each(offset, [&](int chunk, idx row, idx at) { io.store(row, at, tile[chunk][lane]); });
    }
  }

  template <class Filter>
  LG_FN void store_outputs(const Filter filter, const f64 (&first)[Filter::STATES], bool is_last) const {
    Expansion<1 + Io::EXTENDED> state[Filter::STATES];
#pragma unroll
    for (int k = 0; k < Filter::STATES; ++k) state[k] = {first[k]};
    walk<true>([&](f64& sample) { sample = nan_unless_finite(filter.step(state, sample)); });
#pragma unroll
    for (int k = 0; k < Filter::STATES; ++k)
      if (is_last) io.store_state(row_of(threadIdx.x % 32), k, nan_unless_finite(state[k].word[0]));
  }
};

// A row's first state. It is all NaN if any of it, or of the filter, is not finite.
template <class Io, class Filter>
LG_FN void load_state(const Io& io, idx row, const Filter& filter, f64 (&state)[Filter::STATES]) {
  f64 spoilt = 0;
#pragma unroll
  for (int k = 0; k < Filter::STATES; ++k) {
    io.load_state(row, k, (f64(&)[1])state[k]);
    spoilt += 0 * state[k] + 0 * filter.b[k / Io::ORDER][k % Io::ORDER + 1] + 0 * filter.a[k / Io::ORDER][k % Io::ORDER + 1];
  }
#pragma unroll
  for (f64& element : state) element += spoilt;
}

template <class Io>
struct Piece {
  typedef typename Carry<Io>::Number Number;
  static constexpr int STATES = Carry<Io>::STATES, ORDER = Io::ORDER, THREADS = Io::THREADS;
  struct Shared {
    Carry<Io> carry;
    union {
      Tile tiles[THREADS / 32];
      Number states[THREADS][STATES];
    };
  };
  static_assert(sizeof(Shared) <= Io::SHARED_BYTES);

  const Io& io;
  Shared& shared;
  idx row, number, row_chunks;
  int words;

  LG_FN Piece(const Io& io, u32 tile, char* smem) : io(io), shared(*(Shared*)smem), row(tile / (u32)io.pieces()), number(tile % (u32)io.pieces()) {
    row_chunks = (lg_max(io.time() - 1, 0) >> chunk_bits(io)) + 1;
    if (!Io::INVARIANT) lg_grid_dep_wait();
    words = shared.carry.prepare(io, row, chunk_bits(io), 32 - __clz((int)row_chunks - 1 | 1));
    if (Io::INVARIANT) lg_grid_dep_wait();
  }

  LG_FN idx own_chunk() const { return number * THREADS + threadIdx.x; }

  LG_FN Chunks<Io> chunks() const {
    const idx first = own_chunk() / 32 * 32;
    return {io, shared.tiles[threadIdx.x / 32], row, first << chunk_bits(io), io.chunk(), 32};
  }

  // Leaves in `end` what this thread's chunk adds to the state, once the tiles are free.
  LG_FN void find_end(Number (&end)[STATES], bool is_wanted) const {
    const auto filter = shared.carry.filter;
    if (Io::MIN_WORDS == 1 && words == 1) {
      Expansion<1> state[STATES] = {};
      chunks().template walk<false>([&](f64 sample) { filter.step(state, sample); });
      __syncthreads();
#pragma unroll
      for (int k = 0; k < STATES; ++k)
        if (is_wanted) end[k] = state[k].template resized<Io::WORDS>();
      return;
    }
    DoubleDouble history[STATES] = {};
    chunks().template walk<false>([&](f64 sample) { filter.record(history, sample); });
    __syncthreads();
#pragma unroll
    for (int first = 0; first < STATES; first += ORDER) {
#pragma unroll 1
      for (int k = first; k < first + ORDER && is_wanted; ++k) {
        DoubleDouble sum{};
#pragma unroll
        for (int m = 0; m < ORDER; ++m) sum.add_product(shared.carry.bezoutian[k][m], history[first + m]);
        end[k] = sum.normalized().resized<Io::WORDS>();
      }
    }
  }
};

}  // namespace lg::iir

namespace lg::iir_ends {

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  constexpr int STATES = iir::Piece<Io>::STATES;
  const iir::Piece<Io> piece(io, tile, smem);
  auto* const states = piece.shared.states;
  piece.find_end(states[threadIdx.x], true);
#pragma unroll
  for (int k = 0; k < 2 * STATES; ++k) io.store_end(tile, k, threadIdx.x, states[threadIdx.x][k / 2].word[k % 2]);
  piece.shared.carry.scan(piece.words, states, Io::THREADS, 0, false);
  for (int n = threadIdx.x; n < STATES * Io::WORDS; n += Io::THREADS)
    io.store_total(tile, n, states[Io::THREADS - 1][n / Io::WORDS].word[n % Io::WORDS]);
}

}  // namespace lg::iir_ends

namespace lg::iir_outputs {

template <class Io>
LG_FN void run_rows(const Io& io, u32 tile, char* smem) {
  const idx first = tile * io.warp_rows(), count = lg_min(io.warp_rows(), io.rows() - first);
  const idx row = first + lg_min((idx)threadIdx.x, count - 1), group = row / io.group_rows();
  iir::Cascade<Io::SECTIONS, Io::ORDER> filter;
  f64 state[filter.STATES];
  if (!Io::INVARIANT) lg_grid_dep_wait();
#pragma unroll
  for (int n = 0; n < Io::SECTIONS * (Io::ORDER + 1); ++n) {
    const int s = n / (Io::ORDER + 1), k = n % (Io::ORDER + 1);
    io.load_b(group, s, k, (f64(&)[1])filter.b[s][k]), io.load_a(group, s, k, (f64(&)[1])filter.a[s][k]);
  }
  if (Io::INVARIANT) lg_grid_dep_wait();
  iir::load_state(io, row, filter, state);
#pragma unroll
  for (int s = 0; s < Io::SECTIONS; ++s)
    if (filter.is_cancelled(s)) filter.drop_poles(s, state + s * Io::ORDER);
  iir::Chunks<Io>{io, *(iir::Tile*)smem, first, 0, io.time(), (int)count}.store_outputs(filter, state, threadIdx.x < count);
}

template <class Io>
LG_FN void run_piece(const Io& io, u32 tile, char* smem) {
  constexpr int STATES = iir::Piece<Io>::STATES, THREADS = Io::THREADS, WORDS = Io::WORDS;
  const iir::Piece<Io> piece(io, tile, smem);
  const auto& carry = piece.shared.carry;
  auto* const states = piece.shared.states;
  // Each end goes one place on, behind the first state, so that the scan gives each chunk's start.
  const bool has_next = threadIdx.x + 1 < THREADS;
  auto& next = states[threadIdx.x + has_next];
  if (io.pieces() == 1) piece.find_end(next, has_next);

  f64 state[STATES];
  if (threadIdx.x == 0) {
    iir::load_state(io, piece.row, carry.filter, state);
#pragma unroll
    for (int k = 0; k < STATES; ++k) states[0][k] = {state[k]};
  }
  if constexpr (Io::CUT) {
    if (io.pieces() > 1) {
      for (int n = threadIdx.x; n < piece.number * STATES * WORDS; n += THREADS)
        io.load_total(tile - piece.number + n / (STATES * WORDS), n % (STATES * WORDS), (f64(&)[1])((f64*)(states + 1))[n]);
      carry.scan(piece.words, states, piece.number + 1, Io::LEVELS, true);
      if (threadIdx.x < STATES) states[0][threadIdx.x] = states[piece.number][threadIdx.x];
      __syncthreads();
#pragma unroll
      for (int k = 0; k < STATES; ++k) {
        f64 high[1], low[1];
        io.load_end(tile, 2 * k, threadIdx.x, high), io.load_end(tile, 2 * k + 1, threadIdx.x, low);
        if (has_next) next[k] = {high[0], low[0]};
      }
    }
  }
  carry.scan(piece.words, states, lg_min(piece.row_chunks - piece.number * THREADS, (idx)THREADS), 0, true);
#pragma unroll
  for (int k = 0; k < STATES; ++k) state[k] = states[threadIdx.x][k].word[0];
  __syncthreads();
  piece.chunks().store_outputs(carry.filter, state, piece.own_chunk() == piece.row_chunks - 1);
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  if constexpr (Io::SEQUENTIAL) run_rows(io, tile, smem);
  else run_piece(io, tile, smem);
}

}  // namespace lg::iir_outputs
