// The running combination along the middle axis of [outer, length, inner]. If KEYED, it starts again
// at each new key. A unit is ABREAST neighbouring lines.
//
// The text before this defines T, combine, KEYED and ABREAST.

void kernel(void** buffers, const idx* sizes, i32* error_flag, i32 check_id, idx begin, idx end) {
  const idx length = sizes[0], inner = sizes[1], across = (inner + ABREAST - 1) / ABREAST;
  for (idx unit = begin; unit < end; ++unit) {
    const idx outer = unit / across, first = unit % across * ABREAST;
    const idx count = lg_min(ABREAST, inner - first), start = outer * length * inner + first;
    const T* x = (const T*)buffers[0] + start;
    const i64* keys = KEYED ? (const i64*)buffers[1] + outer * length : 0;
    T* y = (T*)buffers[1 + KEYED] + start;
    for (idx j = 0; j < length; ++j, x += inner, y += inner) {
      const bool continues = j && (!KEYED || keys[j] == keys[j - 1]);
      for (idx i = 0; i < count; ++i) y[i] = continues ? combine(y[i - inner], x[i]) : x[i];
    }
  }
}
