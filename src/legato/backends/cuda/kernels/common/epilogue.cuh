// The GEMM epilogue, with the split-K reduction: a block's accumulators, ROWS by N, go to an output of
// shape [outer, rows, columns].
//
// They pass through the start of shared memory, so that a thread stores neighbouring elements. With
// K_SPLITS > 1 the blocks of a cluster hold partial results, and each adds up some rows in a fixed order.
// They are staged by rows or, for an output that lies across, may be BY_COLUMNS, which a cluster reads faster.
#pragma once
#include "common/smem_tile.cuh"

template <class Mma, class Out, int ROWS, int N, int THREADS, int K_SPLITS = 1, bool BY_COLUMNS = false>
struct Epilogue {
  static constexpr int WIDTH = Out::WIDTH, MINE = ROWS / K_SPLITS, VECS = N / WIDTH;
  static constexpr int PITCH = BY_COLUMNS ? 1 : N + (Out::ACROSS ? 1 : 8), STEP = BY_COLUMNS ? ROWS + 4 : 1;
  static constexpr int ITEMS = (MINE * VECS + THREADS - 1) / THREADS, MOST = BY_COLUMNS ? 8 : 4, BATCH = ITEMS < MOST ? ITEMS : MOST;

  char* smem;
  // Where the tile starts, and where the output ends.
  idx outer, first_row, rows, first_column, columns;
  u32 split = 0;  // The block's rank in its cluster.
  Out held[BATCH];

  LG_FN bool place(int item, int& row, int& vec) const {
    const u32 at = item * THREADS + threadIdx.x;
    row = split * MINE + (Out::ACROSS ? at % MINE : at / VECS);
    vec = Out::ACROSS ? at / MINE : at % VECS;
    return at < MINE * VECS && first_row + row < rows && first_column + vec * WIDTH < columns;
  }

  // Fetches what the stores of a batch read. It must be called for the first batch before `write`.
  template <class Io>
  LG_FN void fetch(const Io& io, int first = 0) {
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      // Clamped rather than skipped, so that the compiler sees which loads are the same.
      int row, vec;
      place(first + b, row, vec);
      const idx i = lg_min(first_row + row, rows - 1), j = lg_min(first_column / WIDTH + vec, columns / WIDTH - 1);
      io.fetch_early(held[b], outer, i, j);
      io.fetch(held[b], outer, i, j);
    }
  }

  template <class Io>
  LG_FN void write(const Io& io, const f32 (&acc)[N / 2]) {
    stage(acc);
    store(io);
  }

  // Between `stage` and `store`, a warp may change its own 16 rows here.
  LG_FN f32* staged_row(int row) const { return (f32*)smem + row * PITCH; }

  static LG_FN void wait_for_tiles() { lg_cp_async_wait<Mma, 0, THREADS>(); }

  LG_FN void stage(const f32 (&acc)[N / 2]) const {
    f32* const mine = staged_row(threadIdx.x / 128 * 64 + lg_my_row()) + lg_my_column() * STEP;
    wait_for_tiles();
#pragma unroll
    for (int i = 0; i < N / 2; i += 2) {
      f32* const to = mine + i / 2 % 2 * 8 * PITCH + i / 4 * 8 * STEP;
      if (Out::ACROSS) to[0] = acc[i], to[STEP] = acc[i + 1];
      else *(float2*)to = make_float2(acc[i], acc[i + 1]);
    }
  }

  template <class Io>
  LG_FN void store(const Io& io) {
    barrier();
#pragma unroll 1
    for (int first = 0; first < ITEMS; first += BATCH) {
      if (first) fetch(io, first);
      // Single elements are all read first, or each would wait for its own behind a branch.
      f32 singles[BATCH];
      if constexpr (WIDTH == 1) {
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
          int row, vec;
          if (!place(first + b, row, vec)) row = vec = 0;
          singles[b] = total(row, vec).at[0];
        }
        lg_fence_regs(singles);
      }
#pragma unroll
      for (int b = 0; b < BATCH; ++b)
        if (int row, vec; place(first + b, row, vec)) {
          const auto sum = WIDTH == 1 ? Pack<f32, WIDTH>{singles[b]} : total(row, vec);
          io.store(held[b], outer, first_row + row, first_column / WIDTH + vec, sum.at);
        }
    }
    // A block's shared memory goes when it ends.
    if (K_SPLITS > 1) barrier();
  }

  // In place of `store`, for the block's threads beyond THREADS: a cluster's barriers count them too.
  static LG_FN void stand_by() {
    if constexpr (K_SPLITS > 1) barrier(), barrier();
  }

  LG_FN Pack<f32, WIDTH> total(int row, int vec) const {
    const f32* const at = staged_row(row) + vec * WIDTH * STEP;
    Pack<f32, WIDTH> sum = part(at, 0);
#pragma unroll
    for (int rank = 1; rank < K_SPLITS; ++rank) {
      const auto more = part(at, rank);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sum.at[i] += more.at[i];
    }
    return sum;
  }

  static LG_FN void barrier() {
    if constexpr (K_SPLITS > 1) lg_sync_cluster();
    else lg_sync_first<THREADS>();
  }

  static LG_FN Pack<f32, WIDTH> part(const f32* at, int rank) {
    if constexpr (K_SPLITS > 1) at = lg_in_block(at, rank);
    return lg_load<f32, WIDTH>(at);
  }
};
