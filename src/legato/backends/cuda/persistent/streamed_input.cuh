// The rows x of a streamed GEMV, with the LayerNorm or RMSNorm before it.
//
// It is gemv_input.cuh's job, but here every instruction is on the critical path. So the gain is not touched until the
// input has come, and a LayerNorm's mean and variance take one pass. That sums distances from the row's first element,
// which cannot lie more than sqrt(K) deviations from the mean, and so loses no bit that a 16-bit result has.
//
// The first SCRATCH_BYTES of shared memory are for reductions, and the normalised rows follow.
#pragma once
#include "common/dtypes.cuh"
#include "persistent/runtime.cuh"

namespace lg::streamed_gemv {

template <class Io>
struct Input {
  typedef typename Io::Dtype Dtype;
  typedef typename Io::Element Element;
  // ROW_THREADS threads normalise a row, each of them EACH pieces of PIECE elements.
  static constexpr int PIECE = Io::PIECE, PIECES = Io::VECS * 8 / PIECE, ROW_THREADS = Io::ROW_THREADS;
  static constexpr int EACH = (PIECES + ROW_THREADS - 1) / ROW_THREADS, ROW_WARPS = ROW_THREADS / 32;

  const Io& io;
  char* const smem;
  const u32 thread;
  typename Io::Gain gain[EACH][PIECE];
  typename Io::Shift shift[EACH][PIECE];

  LG_FN bool has(int n) const { return (n + 1) * ROW_THREADS <= PIECES || n * ROW_THREADS + thread % ROW_THREADS < PIECES; }
  LG_FN int piece(int n) const { return has(n) ? n * ROW_THREADS + thread % ROW_THREADS : 0; }
  LG_FN Element* staged(int row) const { return (Element*)(smem + Io::SCRATCH_BYTES) + row * Io::PITCH * 8; }

  LG_FN void fetch_norm() {
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      if constexpr (Io::HAS_GAIN) io.load_gain(piece(n), gain[n]);
      if constexpr (Io::HAS_SHIFT) io.load_shift(piece(n), shift[n]);
    }
  }

  LG_FN Input(const Io& io, char* smem, u32 thread) : io(io), smem(smem), thread(thread) {
    if (Io::INVARIANT_NORM) fetch_norm();
  }

  // Every thread calls it before `load`.
  LG_FN void prepare() {
    if constexpr (Io::NORM) {
      if (!Io::INVARIANT_NORM) fetch_norm();
      const int wanted = thread / ROW_THREADS, row = lg_min(wanted, io.rows() - 1);
      f32 x[EACH][PIECE], first[PIECE] = {};
      if (Io::CENTRED) io.load_piece(row, 0, first);
      Pack<f32, 2> sums = {};
#pragma unroll
      for (int n = 0; n < EACH; ++n) {
        io.load_piece(row, piece(n), x[n]);
        f32 sum = 0, squares = 0;
#pragma unroll
        for (f32& element : x[n]) {
          if (Io::CENTRED) element -= first[0];
          sum += element, squares = fmaf(element, element, squares);
        }
        if (has(n)) sums.at[0] += sum, sums.at[1] += squares;
      }
      const auto add = [](Pack<f32, 2> a, Pack<f32, 2> b) { return Pack<f32, 2>{{Io::CENTRED ? a.at[0] + b.at[0] : 0, a.at[1] + b.at[1]}}; };
      sums = lg_reduce_warp<(ROW_WARPS ? 32 : ROW_THREADS)>(sums, add);
      if constexpr (ROW_WARPS > 1) {
        if (thread % 32 == 0) ((Pack<f32, 2>*)smem)[thread / 32] = sums;
        lg_sync_block();
        auto all = lg_load<Pack<f32, 2>, ROW_WARPS>((Pack<f32, 2>*)smem + wanted * ROW_WARPS);
#pragma unroll
        for (int apart = ROW_WARPS / 2; apart; apart /= 2)
#pragma unroll
          for (int n = 0; n < apart; ++n) all.at[n] = add(all.at[n], all.at[n + apart]);
        sums = all.at[0];
      }
      constexpr f32 SHARE = 1.0f / (Io::VECS * 8);
      const f32 mean = Io::CENTRED ? sums.at[0] * SHARE : 0, variance = fmaf(-mean, mean, sums.at[1] * SHARE);
      const f32 scale = rsqrtf((variance < 0 ? 0 : variance) + io.eps());
#pragma unroll
      for (int n = 0; n < EACH; ++n) {
        Pack<Element, PIECE> y;
#pragma unroll
        for (int e = 0; e < PIECE; ++e) {
          f32 value = (Io::CENTRED ? x[n][e] - mean : x[n][e]) * scale;
          if constexpr (Io::HAS_GAIN) value *= Io::widen_gain(gain[n][e]);
          if constexpr (Io::HAS_SHIFT) value += Io::widen_shift(shift[n][e]);
          y.at[e] = Dtype::narrow(value);
        }
        if (wanted < io.rows() && has(n)) lg_store(staged(row) + piece(n) * PIECE, y);
      }
      lg_sync_block();
    }
  }

  // A row beyond the last is the last again.
  LG_FN uint4 vector(int row, int vec) const {
    row = lg_min(row, io.rows() - 1);
    Pack<Element, 8> x;
    if constexpr (Io::NORM) x = lg_load<Element, 8>(staged(row) + 8 * vec);
    else io.load_x(row, vec, x.at);
    uint4 words;
    memcpy(&words, &x, sizeof words);
    return words;
  }

  // Its even or its odd words.
  LG_FN uint2 load(int row, int vec, bool odd) const {
    const uint4 words = vector(row, vec);
    return odd ? uint2{words.y, words.w} : uint2{words.x, words.z};
  }
};

}  // namespace lg::streamed_gemv
