// Brent and Kung's scan of a filter's state over a block: `state[c] += P state[c - 1]`, where P is a power of the
// matrix A that takes a state through one sample of silence. A thread makes one element of a product at a time.
//
// Where poles cluster, the powers have entries as large as some K, which may be 1e12, and they cancel. A sequential
// filter then errs by eps K. Here a squaring loses K^2, what a chunk adds to a state may be K times that state, and
// later samples amplify the error by K. So numbers are expansions, of as many words as the filter's K needs.
#pragma once
#include "iir/cascade.cuh"

namespace lg::iir {

template <class Io>
struct Carry {
  static constexpr int ORDER = Io::ORDER, STATES = Io::SECTIONS * ORDER, THREADS = Io::THREADS;
  typedef Expansion<Io::WORDS> Number;
  typedef Number Vector[STATES];
  // By columns.
  typedef Vector Matrix[STATES];

  Cascade<Io::SECTIONS, ORDER> filter;
  DoubleDouble bezoutian[STATES][ORDER];
  // Number n spans 2^n chunks.
  Matrix powers[2 * Io::LEVELS];
  // For each count of words, the base-2 logarithms of K and of the samples for which the filter rings.
  struct Growth { int gain, memory; } growth[Io::WORDS];

  // One element of `addend + matrix * vector`. An unstable filter's powers overflow, which must not spoil silence.
  template <int WORDS = Io::WORDS>
  static LG_FN Number dot(int words, const Number addend, const Matrix& matrix, int row, const Vector& vector) {
    if constexpr (WORDS > Io::MIN_WORDS)
      if (words < WORDS) return dot<WORDS - 1>(words, addend, matrix, row, vector);
    auto sum = addend.template resized<WORDS>();
#pragma unroll(WORDS > 2 ? 2 : 4)
    for (int k = 0; k < STATES; ++k) {
      const auto entry = matrix[k][row].template resized<WORDS>(), element = vector[k].template resized<WORDS>();
      sum.add_product(element.word[0] == 0 ? element : entry, element);
    }
    return sum.normalized().template resized<Io::WORDS>();
  }

  // An entry of A.
  LG_FN Number transition(int row, int column) const {
    const int section = row / ORDER, source = column / ORDER;
    if (column % ORDER || section < source) return {row == column - 1 && column % ORDER ? 1.0 : 0.0};
    if (section == source) return {-filter.a[section][row % ORDER + 1]};
    DoubleDouble entry = bezoutian[row][0];
#pragma unroll 1
    for (int between = source + 1; between < section; ++between) {
      DoubleDouble product{};
      product.add_product(entry, {filter.b[between][0]});
      entry = product.normalized();
    }
    return entry.resized<Io::WORDS>();
  }

  // Whether the scan's error is far below a sequential filter's, or the rounding of a float32 result. Each squaring
  // doubles an error until the filter has rung out.
  static LG_FN bool suffices(int words, Growth found) {
    const int error = 3 * found.gain + max(found.gain, found.memory) - 53 * words;
    return error <= found.gain - 56 || (Io::SINGLE && error <= -28);
  }

  // Makes the tables for chunks of 2^chunk_bits samples, with the first `count` powers. Gives the words to scan with.
  LG_FN int prepare(const Io& io, idx signal, int chunk_bits, int count) {
    const idx group = signal / io.group_rows();
    for (int n = threadIdx.x; n < Io::SECTIONS * (ORDER + 1); n += THREADS) {
      const int s = n / (ORDER + 1), k = n % (ORDER + 1);
      io.load_b(group, s, k, (f64(&)[1])filter.b[s][k]), io.load_a(group, s, k, (f64(&)[1])filter.a[s][k]);
    }
    if (threadIdx.x < Io::WORDS) growth[threadIdx.x] = {};
    __syncthreads();
    if (const int s = threadIdx.x; s < Io::SECTIONS && filter.is_cancelled(s)) {
      f64 state[ORDER];
      lg_grid_dep_wait();
#pragma unroll
      for (int k = 0; k < ORDER; ++k) io.load_state(signal, s * ORDER + k, (f64(&)[1])state[k]);
      filter.drop_poles(s, state);
    }
    __syncthreads();
    for (int n = threadIdx.x; n < STATES * ORDER; n += THREADS)
      bezoutian[n / ORDER][n % ORDER] = filter.bezoutian(n / ORDER / ORDER, n / ORDER % ORDER, n % ORDER);
    __syncthreads();

    // Powers that span less than a chunk take the first two places in turn.
    const auto power = [&](int bits) -> Matrix& { return powers[bits < chunk_bits ? (chunk_bits - bits) % 2 : bits - chunk_bits]; };
#pragma unroll 1
    for (int words = Io::MIN_WORDS;; ++words) {
      Growth own{};
#pragma unroll 1
      for (int bits = 0; bits < chunk_bits + count; ++bits) {
#pragma unroll 1
        for (int n = threadIdx.x; n < STATES * STATES; n += THREADS) {
          const int row = n % STATES, column = n / STATES;
          const Number entry = bits ? dot(words, {}, power(bits - 1), row, power(bits - 1)[column]) : transition(row, column);
          power(bits)[column][row] = entry;
          // Between sections, an entry's size is only their scaling.
          const int exponent = (__double2hiint(entry.word[0]) >> 20 & 0x7ff) - 1022;
          if (row / ORDER == column / ORDER) own = {max(own.gain, exponent), max(own.memory, bits + min(exponent, 0))};
        }
        __syncthreads();
      }
      if (words == Io::WORDS) return words;
      Growth& found = growth[words - 1];
      if (threadIdx.x < STATES * STATES) atomicMax(&found.gain, own.gain), atomicMax(&found.memory, own.memory);
      __syncthreads();
      if (suffices(words, found)) return words;
    }
  }

  // The inclusive scan of `count` states that lie 2^first chunks apart. Without the `down_sweep`, only those whose
  // number is one below a power of two are complete.
  LG_FN void scan(int words, Vector* states, int count, int first, bool down_sweep) const {
    const int levels = 31 - __clz(count);
    __syncthreads();
#pragma unroll 1
    for (int stage = 0; stage < levels << down_sweep; ++stage) {
      const int level = min(stage, 2 * levels - 1 - stage), distance = 1 << level, start = (stage < levels ? 2 : 3) * distance - 1;
#pragma unroll 1
      for (u32 n = threadIdx.x; start + n / STATES * 2 * distance < count; n += THREADS) {
        Vector* const state = states + start + n / STATES * 2 * distance;
        (*state)[n % STATES] = dot(words, (*state)[n % STATES], powers[first + level], n % STATES, state[-distance]);
      }
      __syncthreads();
    }
  }
};

}  // namespace lg::iir
