// Radix keys: unsigned integers in the order of the values, with -0 equal to 0 and NaN the greatest.
//
// Io::Bits has the size of Io::T, and Io::Key at least that. Io::INFINITY_BITS is 0 for integers.
#pragma once
#include "prelude.cuh"

namespace lg::radix {

constexpr int DIGIT_BITS = 8, DIGITS = 1 << DIGIT_BITS;

template <class Io>
struct Keys {
  typedef typename Io::T T;
  typedef typename Io::Bits Bits;
  typedef typename Io::Key Key;
  static constexpr Key ALL = (Bits)~0ull, SIGN = ALL ^ (ALL >> 1), REVERSAL = Io::DESCENDING ? ALL : 0;

  static LG_FN Key encode(T value) {
    Bits bits;
    memcpy(&bits, &value, sizeof bits);
    Key key = bits;
    if constexpr (Io::INFINITY_BITS != 0) {
      const Key magnitude = key & ~SIGN;
      key = magnitude > Io::INFINITY_BITS ? ALL : key & SIGN ? SIGN - magnitude : SIGN + magnitude;
    } else if constexpr (Io::SIGNED) {
      key ^= SIGN;
    }
    return key ^ REVERSAL;
  }

  // Whether several values have this key, so that `decode` cannot tell which it was.
  static LG_FN bool is_shared(Key key) {
    return Io::INFINITY_BITS != 0 && ((key ^ REVERSAL) == ALL || (key ^ REVERSAL) == SIGN);
  }

  static LG_FN T decode(Key key) {
    key ^= REVERSAL;
    if constexpr (Io::INFINITY_BITS != 0) key = key & SIGN ? key ^ SIGN : SIGN | (SIGN - key);
    else if constexpr (Io::SIGNED) key ^= SIGN;
    const Bits bits = key;
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }
};

template <class Io>
LG_FN typename Io::T lg_value_at(const Io& io, idx row, idx at) {
  typename Io::T value[1];
  io.load(row, at, value);
  return value[0];
}

LG_FN u32 lg_lanes_before() { return (1u << threadIdx.x % 32) - 1; }

// The sum of `count` over this lane and those before it.
LG_FN u32 lg_warp_prefix_sum(u32 count) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(0xffffffff, count, distance);
    if (threadIdx.x % 32 >= distance) count += earlier;
  }
  return count;
}

}  // namespace lg::radix
