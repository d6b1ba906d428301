// The selective scan by FMA, token by token: what its kernels share.
//
// A block takes 32 of a group's channels, one for each lane. Its warps take different elements of each channel's state,
// so B and C are broadcast from shared memory, and sums over the state pass through it. What lies beyond the tokens,
// the channels or the state is zeros, which change nothing.
#pragma once
#include "recurrent/state_space.cuh"

namespace lg::selective {
using namespace state_space;

template <class Io>
struct Channel {
  static constexpr int TILES = (Io::CHANNELS + 31) / 32;
  int group;
  bool is_live;
  int number;  // That of the last channel, if it is not live, so that loads need no branch.

  LG_FN Channel(int group, int tile) : group(group), is_live(Io::CHANNELS % 32 == 0 || 32 * tile + threadIdx.x % 32 < Io::CHANNELS),
                                       number(is_live ? 32 * tile + threadIdx.x % 32 : Io::CHANNELS - 1) {}
  LG_FN int head() const { return number / Io::HEAD_DIM; }
};

// The decays of COUNT neighbouring elements of a channel's state. With SHARED_DECAY they are one.
template <class Io, int COUNT>
struct Decays {
  f32 rates[Io::SHARED_DECAY ? 1 : COUNT];

  LG_FN Decays(const Io& io, Channel<Io> channel, int first) {
#pragma unroll
    for (int n = 0; n < (Io::SHARED_DECAY ? 1 : COUNT); ++n) {
      f32 a[1];
      io.load_a(channel.group, channel.head(), Io::SHARED_DECAY ? 0 : min(first + n, Io::STATE_DIM - 1), a);
      rates[n] = in_base_2(a[0]);
    }
  }
  LG_FN f32 rate(int n) const { return rates[Io::SHARED_DECAY ? 0 : n]; }
  LG_FN f32 over(f32 dt, int n) const {
    const f32 log = dt * rate(n);
    f32 decay;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(log));
    // Near 1 the hardware's error has a bias, which a long memory would add up.
    if (Io::PRECISE && fabsf(log) < 0.03125f) decay = fmaf(fmaf(fmaf(0.05550411f, log, 0.2402265f), log, LN_2), log, 1);
    return decay;
  }
};

}  // namespace lg::selective
