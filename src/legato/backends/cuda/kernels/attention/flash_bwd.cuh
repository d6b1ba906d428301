// The gradient of attention's queries or, with OF_KEYS, of its keys and values, on tensor cores.
//
// A block of four warps owns 64 queries, or keys. It meets those of the other side TILE at a time and
// computes their weights again, so no two blocks add to one sum. Keys meet the queries of every head
// that shares them. A block has registers for PART channels of the result.
//
// Each side has two arrays. The product of the first ones (q, k) gives the scores, and that of the
// second (the cotangent, v) the cotangents of the weights.
//
// Requires: halves, and head sizes DEPTH and VALUES that are multiples of 8, padded to WIDE.

// Starts to fill a tile with the two arrays of a side, one beside the other, from row `top` to `end`.
template <bool KEYS, int THREADS, class Io, int ROWS>
LG_FN void lg_fill_side(const Io& io, Tile<ROWS> tile, idx batch, idx head, idx top, idx end) {
  const Element* first = KEYS ? io.k() + io.k(batch, head, top, 0) : io.q() + io.q(batch, head, top, 0);
  const Element* second = KEYS ? io.v() + io.v(batch, head, top, 0) : io.cotangent() + io.cotangent(batch, head, top, 0);
  lg_fill<Io::DEPTH, Io::WIDE, THREADS>(tile, first, KEYS ? io.k_pitch() : io.q_pitch(), end - top);
  lg_fill<Io::VALUES, Io::WIDE, THREADS>(tile.from_column(Io::WIDE), second, KEYS ? io.v_pitch() : io.cotangent_pitch(), end - top);
}

template <class Io>
LG_FN void lg_attention_gradient(const Io io) {
  constexpr bool OF_KEYS = Io::OF_KEYS;
  constexpr int ROWS = 64, THREADS = 128, TILE = Io::TILE;
  constexpr int WIDE = Io::WIDE, PART = Io::PART, PARTS = WIDE / PART;

  const idx sharers = io.heads() / io.key_heads();
  const idx heads = OF_KEYS ? io.key_heads() : io.heads(), rows = OF_KEYS ? io.keys() : io.queries();
  const idx tiles = (rows + ROWS - 1) / ROWS;
  idx item, tile;
  lg_head_and_tile(io.batch() * heads, tiles * PARTS, item, tile);
  const idx batch = item / heads, head = item % heads;
  const int channel = tile % PARTS * PART;
  const idx top = (OF_KEYS ? tile / PARTS : tiles - 1 - tile / PARTS) * ROWS;
  const idx own = top + lg_my_row();

  lg_wait();
  const Sight<Io> sight(io, batch);
  const auto first_seen = [&](idx row) { return OF_KEYS ? sight.first_query(row) : sight.first_key(row); };
  const auto end_seen = [&](idx row) { return OF_KEYS ? sight.end_query(row) : sight.end_key(row); };
  const idx own_end = OF_KEYS ? sight.live : rows, bottom = lg_min(top + ROWS, own_end) - 1;
  const idx first = first_seen(top), end = bottom < top ? first : end_seen(bottom);
  const idx steps = lg_max(end - first + TILE - 1, 0) / TILE * (OF_KEYS ? sharers : 1);

  // What the softmax found for a query: its peak, log2 of its total, and the mean cotangent of its weights.
  const auto summary = [&](idx head, idx query) {
    f32 peak[1], log_total[1], mean[1];
    query = lg_min(query, io.queries() - 1);
    io.load_peak(batch, head, query, peak);
    io.load_log_total(batch, head, query, log_total);
    io.load_mean(batch, head, query, mean);
    return make_float4(peak[0], log_total[0] * LOG2_E, mean[0], 0);
  };
  const Tile<ROWS> mine{0};
  const auto theirs = [](idx step) { return Tile<TILE>{4 * WIDE * (ROWS + (int)(step & 1) * TILE)}; };
  const auto summaries = [](idx step) { return (float4*)(lg_shared() + 4 * WIDE * (ROWS + 2 * TILE)) + (step & 1) * TILE; };

  // The head and the first row of a step's tile.
  struct Place { idx head, start; };
  const auto after = [&](Place at) { return at.start + TILE < end || !OF_KEYS ? Place{at.head, at.start + TILE} : Place{at.head + 1, first}; };
  Place at{OF_KEYS ? head * sharers : head / sharers, first};
  float4 kept[2];
  const auto fetch = [&](idx step, Place at) {
    lg_fill_side<!OF_KEYS, THREADS>(io, theirs(step), batch, at.head, at.start, end);
    lg_end_copies();
    if (OF_KEYS && threadIdx.x < TILE) kept[0] = summary(at.head, at.start + threadIdx.x);
  };
  const auto publish = [&](idx step) {
    if (OF_KEYS && threadIdx.x < TILE) summaries(step)[threadIdx.x] = kept[0];
  };
  if (steps > 0) {
    lg_fill_side<OF_KEYS, THREADS>(io, mine, batch, head, top, own_end);
    fetch(0, at);
    publish(0);
    if (!OF_KEYS) kept[0] = summary(head, own), kept[1] = summary(head, own + 8);
  }

  f32 of_first[PART / 2] = {}, of_second[OF_KEYS ? PART / 2 : 1] = {};
  for (idx step = 0; step < steps; ++step, at = after(at)) {
    f32 weights[TILE / 2], slopes[TILE / 2];
    u32 narrow_weights[TILE / 4], narrow_slopes[TILE / 4];
    const Tile<TILE> other = theirs(step);
    lg_await_copies<0>();
    lg_begin_products();
    lg_rows_by_rows<Io::DEPTH>(weights, mine, other, false);
    lg_rows_by_rows<Io::VALUES>(slopes, mine.from_column(WIDE), other.from_column(WIDE), false);
    lg_end_products();
    if (step + 1 < steps) fetch(step + 1, after(at));
    lg_await_products();
    lg_settle(weights), lg_settle(slopes);

    const idx near = at.start + lg_my_column();
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) {
      const idx row = own + i / 2 % 2 * 8, column = near + i / 4 * 8 + i % 2;
      weights[i] *= io.scale();
      weights[i] = OF_KEYS ? sight.masked(weights[i], at.head, column, row) : sight.masked(weights[i], head, row, column);
    }
    if (top + ROWS > own_end || at.start < first_seen(bottom) || at.start + TILE > end_seen(top)) {
#pragma unroll
      for (int i = 0; i < TILE / 2; ++i) {
        const idx row = own + i / 2 % 2 * 8, column = i / 4 * 8 + i % 2;
        if (column < first_seen(row) - near || column >= end_seen(row) - near) weights[i] = -LG_INFINITY;
      }
    }
#pragma unroll
    for (int i = 0; i < TILE / 2; ++i) {
      const float4 found = OF_KEYS ? summaries(step)[lg_my_column() + i / 4 * 8 + i % 2] : kept[i / 2 % 2];
      weights[i] = lg_exp2(fmaf(weights[i] - found.x, LOG2_E, -found.y));
      slopes[i] = weights[i] * (slopes[i] - found.z);
    }
    lg_narrow(weights, narrow_weights), lg_narrow(slopes, narrow_slopes);

    lg_settle(narrow_slopes), lg_settle(of_first);
    if constexpr (OF_KEYS) lg_settle(narrow_weights), lg_settle(of_second);
    lg_begin_products();
    lg_registers_by_columns(of_first, narrow_slopes, other.from_column(channel));
    if constexpr (OF_KEYS) lg_registers_by_columns(of_second, narrow_weights, other.from_column(WIDE + channel));
    lg_end_products();
    publish(step + 1);
    lg_await_products();
    lg_settle(narrow_slopes), lg_settle(of_first);
    if constexpr (OF_KEYS) lg_settle(narrow_weights), lg_settle(of_second);
  }

#pragma unroll
  for (f32& sum : of_first) sum *= io.scale();
  TileWriter<typename Io::Out0, ROWS, PART, THREADS> writer{item, top, rows, channel, Io::DEPTH};
  writer.fetch(io);
  writer.write(io, of_first);
  if constexpr (OF_KEYS) {
    TileWriter<typename Io::Out1, ROWS, PART, THREADS> writer{item, top, rows, channel, Io::VALUES};
    writer.fetch(io);
    writer.write(io, of_second);
  }
}
