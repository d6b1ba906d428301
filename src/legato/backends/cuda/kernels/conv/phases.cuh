// The taps that a tile meets along one axis. In a dgrad the results that lie whole strides apart, which
// are a phase, use every few taps, so each phase is a convolution of its own with no inserted zeros.
#pragma once
#include "prelude.cuh"

namespace lg {

__device__ constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

// For j below `count`, result PHASES * i + phase is tap first + PERIOD * j times input SCALE * i + offset + GAP * j.
template <int TAPS, int STRIDE, int DILATION, int BEFORE, bool TRANSPOSED>
struct PhaseTaps {
  static constexpr int PHASES = TRANSPOSED ? STRIDE : 1, SCALE = STRIDE / PHASES;
  static constexpr int PERIOD = PHASES / gcd(PHASES, DILATION), GAP = TRANSPOSED ? -DILATION / gcd(PHASES, DILATION) : DILATION;
  int phase, first = 0, count = TAPS, offset = -BEFORE;

  LG_FN PhaseTaps(uidx number = 0) : phase(number % PHASES) {
    if constexpr (TRANSPOSED) {
      while (PHASES > 1 && first < PERIOD && (phase + BEFORE - first * DILATION) % PHASES) ++first;
      count = first < PERIOD ? (TAPS - first + PERIOD - 1) / PERIOD : 0;
      offset = (phase + BEFORE - first * DILATION) / PHASES;
    }
  }

  // The results of the longest phase.
  static LG_FN uidx cells(uidx results) { return (results + PHASES - 1) / PHASES; }
};

}  // namespace lg
