// Solves a x = b by forward substitution, for lower triangles a [batch, n, n] and b [batch, n, m]. A
// unit is ABREAST neighbouring columns.
//
// The text before this defines T and its arithmetic, UNIT and ABREAST.

void kernel(void** buffers, const idx* sizes, i32* error_flag, i32 check_id, idx begin, idx end) {
  const idx n = sizes[0], m = sizes[1], across = (m + ABREAST - 1) / ABREAST;
  for (idx unit = begin; unit < end; ++unit) {
    const idx batch = unit / across, first = unit % across * ABREAST, count = lg_min(ABREAST, m - first);
    const T* a = (const T*)buffers[0] + batch * n * n;
    const T* b = (const T*)buffers[1] + batch * n * m + first;
    T* x = (T*)buffers[2] + batch * n * m + first;
    for (idx i = 0; i < n; ++i, a += n) {
      T rest[ABREAST];
      for (idx c = 0; c < count; ++c) rest[c] = b[i * m + c];
      for (idx j = 0; j < i; ++j)
        for (idx c = 0; c < count; ++c) rest[c] = minus(rest[c], times(a[j], x[j * m + c]));
      for (idx c = 0; c < count; ++c) x[i * m + c] = UNIT ? rest[c] : over(rest[c], a[i]);
    }
  }
}
