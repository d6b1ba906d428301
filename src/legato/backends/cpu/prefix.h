// The running combination along the middle axis of [outer, length, inner]. If KEYED, it starts again
// at each new key. If LINEAR, what has run so far is first multiplied by the second operand. A unit is
// ABREAST neighbouring lines.
//
// The text before this defines T, KEYED, LINEAR and ABREAST, and advance(running, x, factor), start(x) and
// finish(running) for a Running type that has more precision.

void kernel(void** buffers, const idx* sizes, i32* error_flag, i32 check_id, idx begin, idx end) {
  const idx length = sizes[0], inner = sizes[1], across = (inner + ABREAST - 1) / ABREAST;
  for (idx unit = begin; unit < end; ++unit) {
    const idx outer = unit / across, first = unit % across * ABREAST;
    const idx count = lg_min(ABREAST, inner - first), offset = outer * length * inner + first;
    const T* x = (const T*)buffers[0] + offset;
    const T* factors = (const T*)buffers[LINEAR] + offset;
    const i64* keys = KEYED ? (const i64*)buffers[1] + outer * length : 0;
    T* y = (T*)buffers[1 + KEYED + LINEAR] + offset;
    Running running[ABREAST];
    for (idx j = 0; j < length; ++j, x += inner, factors += inner, y += inner) {
      const bool continues = j && (!KEYED || keys[j] == keys[j - 1]);
      for (idx i = 0; i < count; ++i) {
        running[i] = continues ? advance(running[i], x[i], factors[i]) : start(x[i]);
        y[i] = finish(running[i]);
      }
    }
  }
}
