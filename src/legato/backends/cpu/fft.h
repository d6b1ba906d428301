// The forward DFT of rows whose length is a power of two, by radix-2 steps. A unit is one row.
//
// The text before this defines T, a complex type, with its arithmetic, and LONGEST.

void kernel(void** buffers, const idx* sizes, i32* error_flag, i32 check_id, idx begin, idx end) {
  const idx n = sizes[0];
  T roots[LONGEST / 2];
  for (idx k = 0; k < n / 2; ++k) {
    const f64 angle = -6.28318530717958647692 * k / n;
    roots[k] = (T){cos(angle), sin(angle)};
  }
  for (idx row = begin; row < end; ++row) {
    const T* x = (const T*)buffers[0] + row * n;
    T* y = (T*)buffers[1] + row * n;
    for (idx j = 0, reversed = 0; j < n; ++j) {
      y[reversed] = x[j];
      idx bit = n / 2;
      for (; reversed & bit; bit /= 2) reversed ^= bit;
      reversed |= bit;
    }
    for (idx half = 1; half < n; half *= 2)
      for (T* low = y; low < y + n; low += 2 * half)
        for (idx k = 0, step = n / 2 / half; k < half; ++k) {
          const T turned = times(low[half + k], roots[k * step]);
          low[half + k] = minus(low[k], turned);
          low[k] = plus(low[k], turned);
        }
  }
}
