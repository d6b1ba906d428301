// Dropout of attention's weights, with the Philox bits of `ops/nn/attention/dropout.py`.
//
// A weight has 16 bits, and a Philox block serves the eight that a thread holds of 16 queries by 16 keys.
#pragma once
#include "attention/mask.cuh"

namespace lg::attention {

template <class Io>
struct Dropout {
  u64 key = 0;
  idx first_stream = 0;

  LG_FN Dropout(const Io& io, idx sequence) {
    if constexpr (Io::DROPS) {
      u32 halves[2];
      io.load_key(0, halves);
      key = (u64)halves[0] << 32 | halves[1];
      first_stream = Io::FIRST_STREAM + sequence * io.heads();
    }
  }

  // The bits of a warp's accumulators, a word for each pair. Their first query and key are multiples of 16, and their
  // rows are 16 queries, or 16 keys if TRANSPOSED.
  template <bool TRANSPOSED, int PAIRS>
  LG_FN void draw(u32 (&bits)[PAIRS], Query first, idx first_key) const {
    if constexpr (Io::DROPS) {
#pragma unroll
      for (int n = 0; n < PAIRS / 4; ++n) {
        const u32 row = (uidx)first.token / 2 + (TRANSPOSED ? 8 * n : 0) + threadIdx.x % 32 / 4;
        const u32 column = (uidx)first_key / 4 + (TRANSPOSED ? 0 : 4 * n) + threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          u32& out = bits[4 * n + i] = word(first.head, row, column, TRANSPOSED ? i % 2 * 2 + i / 2 : i);
          if constexpr (TRANSPOSED) asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(out));
        }
      }
    }
  }

  // `x`, or 0 if accumulator i is dropped. What is kept still lacks `io.dropout_gain()`.
  template <int PAIRS>
  static LG_FN f32 apply(const u32 (&bits)[PAIRS], int i, f32 x) {
    if constexpr (Io::DROPS) return keeps(bits[i / 2], i % 2) ? x : 0;
    return x;
  }

  // The same for one weight.
  LG_FN f32 apply(Query query, idx key, f32 x) const {
    if constexpr (Io::DROPS) {
      const uidx i = query.token, j = key;
      return keeps(word(query.head, i / 16 * 8 + i % 8, j / 16 * 4 + j % 8 / 2, j / 8 % 2 * 2 + i / 8 % 2), j % 2) ? x : 0;
    }
    return x;
  }

 private:
  LG_FN u32 word(idx head, u32 row, u32 column, int number) const {
    return lg_philox_u64(key, (u64)row << 32 | column, (u64)(u32)(first_stream + head) << 2 | number);
  }
  static LG_FN bool keeps(u32 word, int half) { return (u64)(half ? word : word << 16) >= (u64)Io::DROP_BELOW << 16; }
};

}  // namespace lg::attention
