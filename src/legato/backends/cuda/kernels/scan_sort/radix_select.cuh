// Radix select: the io.count() smallest keys of each piece of a row, as values and positions.
//
// A block has a piece. It finds the last key's digits from the highest, by a histogram for each, and
// then stores what is smaller, followed by the earliest of what ties. Equal keys keep their order.
// A piece of up to THREADS * ITEMS stays in registers, and a longer one is read for each digit.
//
// Requires: each piece has at least io.count() elements, and that is at least 1.
#pragma once
#include "scan_sort/keys.cuh"

namespace lg::radix_select {
using namespace radix;

struct Bin { u32 digit, before, count; };

// The bin of a histogram that holds the `rank`-th key, counted from 1. Each warp finds it for itself.
LG_FN Bin lg_find_bin(const u32* histogram, u32 rank) {
  constexpr int OWN = DIGITS / 32;
  const u32 first = threadIdx.x % 32 * OWN;
  const Pack<u32, OWN> counts = lg_load<u32, OWN>(histogram + first);
  u32 sum = 0;
#pragma unroll
  for (u32 count : counts.at) sum += count;
  u32 before = lg_warp_prefix_sum(sum) - sum;
  const int lane = __popc(__ballot_sync(0xffffffff, before < rank)) - 1;
  Bin bin = {};
#pragma unroll
  for (int k = 0; k < OWN; ++k) {
    if (before < rank) bin = {first + k, before, counts.at[k]};
    before += counts.at[k];
  }
  return {__shfl_sync(0xffffffff, bin.digit, lane), __shfl_sync(0xffffffff, bin.before, lane), __shfl_sync(0xffffffff, bin.count, lane)};
}

template <class Io>
LG_FN void run(const Io io, u32 tile, char* smem) {
  typedef typename Io::Key Key;
  constexpr int THREADS = Io::THREADS, ITEMS = Io::ITEMS, WARPS = THREADS / 32, TILE = THREADS * ITEMS;
  constexpr int PASSES = sizeof(typename Io::Bits);
  struct Shared { u32 histograms[PASSES * DIGITS], warp_counts[2][WARPS]; };
  static_assert(sizeof(Shared) <= Io::SHARED_BYTES && TILE < 1 << 16);
  Shared& shared = *(Shared*)smem;
  const u32 pieces = io.pieces(), piece = tile % pieces, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const idx row = tile / pieces, share = io.length() / pieces, spare = io.length() % pieces;
  const idx begin = piece * share + lg_min(piece, spare), end = begin + share + (piece < spare);
  const int own = warp * ITEMS * 32 + lane;

  Key keys[ITEMS];
  idx held = -1;
  const auto fetch = [&](idx first) {
    if (first == held) return;
    held = first;
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) keys[k] = Keys<Io>::encode(lg_value_at(io, row, lg_min(first + own + k * 32, end - 1)));
  };

  for (int bin = threadIdx.x; bin < PASSES * DIGITS; bin += THREADS) shared.histograms[bin] = 0;
  __syncthreads();
  lg_grid_dep_wait();

  // The last key has the bits of `prefix` where `known` has ones, and `ties` keys with those are wanted.
  Key prefix = 0, known = 0;
  u32 ties = io.count();
#pragma unroll 1
  for (int pass = PASSES - 1; pass >= 0; --pass) {
    u32* const histogram = shared.histograms + pass * DIGITS;
    for (idx first = begin; first < end; first += TILE) {
      fetch(first);
      const idx left = end - first - own;
#pragma unroll
      for (int k = 0; k < ITEMS; ++k)
        if (k * 32 < left && (keys[k] & known) == prefix) atomicAdd(&histogram[(keys[k] >> pass * DIGIT_BITS) % DIGITS], 1u);
    }
    __syncthreads();
    const Bin bin = lg_find_bin(histogram, ties);
    prefix |= (Key)bin.digit << pass * DIGIT_BITS;
    known |= (Key)(DIGITS - 1) << pass * DIGIT_BITS;
    ties -= bin.before;
    if (ties == bin.count) break;
  }

  u32 next_smaller = 0, next_tie = io.count() - ties, parity = 0;
  for (idx first = begin; first < end; first += TILE, parity ^= 1) {
    fetch(first);
    const idx left = end - first - own;
    const auto is_smaller = [&](int k) { return k * 32 < left && keys[k] < prefix; };
    const auto is_tie = [&](int k) { return k * 32 < left && (keys[k] & known) == prefix; };
    const auto add = [](u32 a, u32 b) { return a + b; };
    // A word has the count of smaller keys, and above it that of ties.
    u32 counts = 0;
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) counts += is_smaller(k) + (is_tie(k) << 16);
    counts = lg_reduce_warp<32>(counts, add);
    if (lane == 0) shared.warp_counts[parity][warp] = counts;
    __syncthreads();
    const u32 sums = lg_warp_prefix_sum(lane < WARPS ? shared.warp_counts[parity][lane] : 0);
    const u32 before = __shfl_sync(0xffffffff, sums, warp) - counts, all = __shfl_sync(0xffffffff, sums, 31);
    u32 smaller_slot = next_smaller + (before & 0xffff), tie_slot = next_tie + (before >> 16);
    next_smaller += all & 0xffff;
    next_tie += all >> 16;
    if (!counts) continue;
#pragma unroll
    for (int k = 0; k < ITEMS; ++k) {
      const u32 smaller = __ballot_sync(0xffffffff, is_smaller(k)), tied = __ballot_sync(0xffffffff, is_tie(k));
      if (!(smaller | tied)) continue;
      const u32 slot = is_smaller(k) ? smaller_slot + __popc(smaller & lg_lanes_before()) : tie_slot + __popc(tied & lg_lanes_before());
      smaller_slot += __popc(smaller);
      tie_slot += __popc(tied);
      if ((is_smaller(k) || is_tie(k)) && slot < io.count()) {
        const idx at = first + own + k * 32;
        io.store_value(row, piece, slot, Keys<Io>::is_shared(keys[k]) ? lg_value_at(io, row, at) : Keys<Io>::decode(keys[k]));
        io.store_position(row, piece, slot, at);
      }
    }
  }
}

}  // namespace lg::radix_select
