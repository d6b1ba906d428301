// Dropout of attention's weights, with the Philox bits of `ops/nn/attention/dropout.py`.
//
// Of a tile of 16 queries by 16 keys, a Philox block serves two neighbouring threads. A word has 16 bits for each of two
// keys, which serve a query as they are, and the query 8 further on with their bytes swapped.
#pragma once
#include "attention/mask.cuh"

namespace lg::attention {

template <class Io>
struct Dropout {
  Pack<u32, 2> key = {};
  idx first_stream = 0;

  LG_FN Dropout(const Io& io, idx sequence) {
    if constexpr (Io::DROPS) {
      io.load_key(0, key.at);
      first_stream = Io::FIRST_STREAM + sequence * io.heads();
    }
  }

  // The bits of a warp's accumulators, a word for each four. Their first query and key are multiples of 16, and their
  // rows are 16 queries, or 16 keys if TRANSPOSED. Of each two tiles, each neighbour draws one for both.
  template <bool TRANSPOSED, int WORDS>
  LG_FN void draw(u32 (&bits)[WORDS], Query first, idx first_key) const {
    if constexpr (Io::DROPS) {
      const u32 odd = threadIdx.x % 2;
#pragma unroll
      for (int n = 0; n < WORDS / 2; n += 2) {
        const u32 row = (uidx)first.token / 2 + (TRANSPOSED ? 8 * (n + odd) : 0) + threadIdx.x % 32 / 4;
        const u32 column = (uidx)first_key / 8 + (TRANSPOSED ? 0 : 2 * (n + odd)) + threadIdx.x % 4 / 2;
        const auto words = philox(first.head, row, column);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const u32 given = __shfl_xor_sync(WARP, odd ? words.at[i] : words.at[2 + i], 1);
          bits[2 * n + i] = odd ? given : words.at[i], bits[2 * n + 2 + i] = odd ? words.at[2 + i] : given;
        }
      }
      if constexpr (TRANSPOSED) {
#pragma unroll
        for (u32& word : bits) asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
      }
      // Or the compiler would put this off until the GEMMs have ended.
      lg_fence_regs(bits);
    }
  }

  // `x`, or 0 if accumulator i is dropped. What is kept still lacks `io.dropout_gain()`.
  template <bool TRANSPOSED, int WORDS>
  static LG_FN f32 apply(const u32 (&bits)[WORDS], int i, f32 x) {
    const int down = i / 2 % 2, across = i / 4 % 2;
    return !Io::DROPS || keeps(bits[i / 8 * 2 + (TRANSPOSED ? down : across)], i % 2, TRANSPOSED ? across : down) ? x : 0;
  }

  // The same for one weight.
  LG_FN f32 apply(Query query, idx key, f32 x) const {
    if constexpr (Io::DROPS) {
      const uidx i = query.token, j = key;
      const auto words = philox(query.head, i / 16 * 8 + i % 8, j / 16 * 2 + j / 4 % 2);
      const u32 word = j / 2 % 2 ? (j / 8 % 2 ? words.at[3] : words.at[2]) : j / 8 % 2 ? words.at[1] : words.at[0];
      return keeps(word, j % 2, i / 8 % 2) ? x : 0;
    }
    return x;
  }

 private:
  // The four words of lg_philox_u64. Its products are spelled out, since the compiler would add to each.
  LG_FN Pack<u32, 4> philox(idx head, u32 row, u32 column) const {
    const auto multiply = [](u32 x, u32 y) {
      uint2 halves;
      asm("{ .reg .b64 product; mul.wide.u32 product, %2, %3; mov.b64 {%0, %1}, product; }" : "=r"(halves.x), "=r"(halves.y) : "r"(x), "r"(y));
      return halves;
    };
    Pack<u32, 4> x{column, row, (u32)(first_stream + head), 0};
#pragma unroll
    for (u32 round = 0; round < 10; ++round) {
      const uint2 first = multiply(x.at[0], 0xD2511F53), second = multiply(x.at[2], 0xCD9E8D57);
      x = {second.y ^ x.at[1] ^ (key.at[1] + round * 0x9E3779B9), second.x, first.y ^ x.at[3] ^ (key.at[0] + round * 0xBB67AE85), first.x};
    }
    return x;
  }
  static LG_FN bool keeps(u32 word, bool upper, bool swapped) {
    const u32 on_top = swapped ? __byte_perm(word, 0, upper ? 0x2300 : 0x0100) : upper ? word : word << 16;
    return (u64)on_top >= (u64)Io::DROP_BELOW << 16;
  }
};

}  // namespace lg::attention
