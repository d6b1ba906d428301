// Merge sort: sorts each tile of each row of keys or, if MERGING, joins a row's sorted runs in pairs. A unit is
// one tile of the result.
//
// The text before this defines TILE and MERGING.

// The first `count` keys of the merge of a[0..na) and b[0..nb).
static void merge(const u64* a, idx na, const u64* b, idx nb, u64* out, idx count) {
  idx i = 0, j = 0;
  while (i + j < count && i < na && j < nb) {
    const bool first = a[i] <= b[j];
    out[i + j] = first ? a[i] : b[j];
    i += first;
    j += !first;
  }
  for (; i + j < count && i < na; ++i) out[i + j] = a[i];
  for (; i + j < count; ++j) out[i + j] = b[j];
}

static void sort_tile(const u64* from, u64* out, idx count) {
  u64 spare[TILE];
  int passes = 1;
  while ((idx)1 << passes < count) ++passes;
  for (idx run = 1; passes--; run *= 2) {
    u64* const to = passes % 2 ? spare : out;
    for (idx at = 0; at < count; at += 2 * run) {
      const idx na = lg_min(run, count - at), nb = lg_min(run, count - at - na);
      merge(from + at, na, from + at + na, nb, to + at, na + nb);
    }
    from = to;
  }
}

static void merge_tile(const u64* row, idx length, idx run, idx first, u64* out, idx count) {
  const idx pair = first / (2 * run) * (2 * run), done = first - pair;
  const idx na = lg_min(run, length - pair), nb = lg_min(run, length - pair - na);
  const u64 *a = row + pair, *b = a + na;
  // How many of the `done` keys before this tile come from a.
  idx low = lg_max(done - nb, 0), high = lg_min(done, na);
  while (low < high) {
    const idx middle = (low + high) / 2;
    if (a[middle] <= b[done - 1 - middle]) low = middle + 1;
    else high = middle;
  }
  merge(a + low, na - low, b + done - low, nb - (done - low), out, count);
}

void kernel(void** buffers, const idx* sizes, i32* error_flag, i32 check_id, idx begin, idx end) {
  const idx length = sizes[0], tiles = (length + TILE - 1) / TILE;
  for (idx unit = begin; unit < end; ++unit) {
    const idx start = unit / tiles * length, first = unit % tiles * TILE;
    const idx count = lg_min(TILE, length - first);
    const u64* row = (const u64*)buffers[0] + start;
    u64* out = (u64*)buffers[1 + MERGING] + start + first;
    if (MERGING) merge_tile(row, length, *(const i64*)buffers[1], first, out, count);
    else sort_tile(row + first, out, count);
  }
}
