// What the kernels of the state-space recurrence share: sequences, their chunks, and their pieces.
// ops/nn/recurrent/state_space.py has the mathematics, and state_space_launches.py the terms.
#pragma once
#include "prelude.cuh"

namespace lg::state_space {

enum Gives { OUTPUTS, STATES, TOTALS };
constexpr f32 LOG2_E = 1.442695041f, LN_2 = 0.6931471806f;

struct Chunk {
  idx batch, first, slot;
  int tokens;  // Those that are the sequence's. A slot that no chunk needs has none.
};

template <class Io>
struct Sequence {
  idx batch, first, length, slot;

  LG_FN Sequence(const Io& io, idx number) : batch(number), first(0), length(io.tokens()), slot(number * chunks()) {
    if constexpr (Io::PACKED) {
      i64 from[1], to[1];
      io.load_bounds(number, from), io.load_bounds(number + 1, to);
      batch = 0, first = from[0], length = to[0] - from[0], slot = first / Io::CHUNK + number;
    }
  }
  LG_FN idx chunks() const { return (length + Io::CHUNK - 1) / Io::CHUNK; }
  LG_FN Chunk chunk(idx n) const {
    const idx left = lg_min(length - n * Io::CHUNK, (idx)Io::CHUNK);
    return {batch, first + n * Io::CHUNK, slot + n, left > 0 ? (int)left : 0};
  }
};

template <class Io>
LG_FN Chunk chunk_in_slot(const Io& io, idx slot) {
  idx number = 0;
  if constexpr (Io::PACKED) {
    for (idx end = io.sequences(); end - number > 1;) {
      const idx middle = (number + end) / 2;
      (Sequence<Io>(io, middle).slot <= slot ? number : end) = middle;
    }
  } else {
    number = slot / Sequence<Io>(io, 0).chunks();
  }
  const Sequence<Io> sequence(io, number);
  return sequence.chunk(slot - sequence.slot);
}

// The `count` chunks that a block of a sweep takes. Pieces and steps count in the sweep's direction.
template <class Io>
struct Piece {
  idx sequence, number;
  Sequence<Io> whole;
  idx skipped, count;

  // The last piece's totals are of no use, so it has no block for them.
  static LG_FN uidx launched(const Io& io) { return io.pieces() - (Io::GIVES == TOTALS); }
  LG_FN Piece(const Io& io, uidx n) : sequence(n / launched(io)), number(n % launched(io)), whole(io, sequence) {
    const idx each = (whole.chunks() + io.pieces() - 1) / io.pieces();
    skipped = lg_min(number * each, whole.chunks()), count = lg_min(each, whole.chunks() - skipped);
  }
  LG_FN Chunk chunk(idx step) const { return whole.chunk(Io::REVERSE ? whole.chunks() - 1 - skipped - step : skipped + step); }
  LG_FN bool stores_state(const Io& io) const { return Io::GIVES == TOTALS || number == io.pieces() - 1; }
  LG_FN idx stored_as() const { return Io::GIVES == TOTALS ? number : 0; }
};

// The block's barrier, which its roles reach at different places. It has no count, as that of lg_cp_async_wait has none.
LG_FN void sync_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }

// `x`, or `least` if that is greater. Unlike fmaxf it keeps a NaN.
LG_FN f32 at_least(f32 x, f32 least) { return x < least ? least : x; }

// A in units of log 2. It stays finite, so that a dt of 0 gives a decay of 1.
LG_FN f32 in_base_2(f32 a) { return at_least(a * LOG2_E, -3.4e38f); }

// A reduce-scatter: sums each of LIVE values over the lanes that differ in the bits from DISTANCE down to LAST.
// Each step halves what a lane holds, and a lane whose bit is set keeps the upper half, at the start of `values`.
template <int LIVE, int LAST, int DISTANCE = 16, int COUNT>
LG_FN void reduce_scatter(f32 (&values)[COUNT]) {
  const bool is_upper = threadIdx.x & DISTANCE;
#pragma unroll
  for (int i = 0; i < LIVE / 2; ++i) {
    const f32 low = values[i], high = values[i + LIVE / 2];
    values[i] = (is_upper ? high : low) + lg_shuffle(is_upper ? low : high, DISTANCE);
  }
  if constexpr (DISTANCE > LAST) reduce_scatter<LIVE / 2, LAST, DISTANCE / 2>(values);
}

// The sum of `x` over the lanes before this one, or with REVERSE those after it.
template <bool REVERSE>
LG_FN f32 exclusive_sum(f32 x) {
  const int others = REVERSE ? 31 - threadIdx.x % 32 : threadIdx.x % 32;
  const auto from = [=](f32 value, int distance) {
    const f32 found = REVERSE ? __shfl_down_sync(0xffffffff, value, distance) : __shfl_up_sync(0xffffffff, value, distance);
    return distance <= others ? found : 0;
  };
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) x += from(x, distance);
  return from(x, 1);
}

LG_FN f32 add(f32 a, f32 b) { return a + b; }

}  // namespace lg::state_space
