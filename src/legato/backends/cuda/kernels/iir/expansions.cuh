// Floating-point expansions: a number as the unevaluated sum of WORDS doubles, each worth about 53 more bits.
#pragma once

namespace lg::iir {

// Knuth's TwoSum. `a` becomes the rounded sum, and the result is what that lost.
LG_FN f64 two_sum(f64& a, f64 b) {
  const f64 sum = a + b, from_b = sum - a, error = (a - (sum - from_b)) + (b - from_b);
  a = sum;
  return error;
}

template <int WORDS>
struct Expansion {
  f64 word[WORDS];

  template <int OTHER>
  LG_FN Expansion<OTHER> resized() const {
    Expansion<OTHER> result{};
#pragma unroll
    for (int w = 0; w < WORDS && w < OTHER; ++w) result.word[w] = word[w];
    return result;
  }

  // Of a term about as large as word `first`. Only the last word is rounded.
  LG_FN void add(f64 term, int first = 0) {
#pragma unroll
    for (int w = 0; w < WORDS - 1; ++w)
      if (w >= first) term = two_sum(word[w], term);
    word[WORDS - 1] += term;
  }

  LG_FN void add_product(const Expansion a, const Expansion b) {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
#pragma unroll
      for (int j = 0; i + j < WORDS - 1; ++j) {
        const f64 product = a.word[i] * b.word[j];
        add(product, i + j), add(fma(a.word[i], b.word[j], -product), i + j + 1);
      }
      word[WORDS - 1] = fma(a.word[i], b.word[WORDS - 1 - i], word[WORDS - 1]);
    }
  }

  // With each word far below the one before it again, as a factor must be, however much has cancelled.
  LG_FN Expansion normalized() const {
    Expansion result = *this;
#pragma unroll
    for (int pass = 1; pass < WORDS; ++pass) {
#pragma unroll
      for (int w = WORDS - 1; w; --w) result.word[w] = two_sum(result.word[w - 1], result.word[w]);
    }
    return result;
  }
};

typedef Expansion<2> DoubleDouble;

}  // namespace lg::iir
