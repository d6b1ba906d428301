// The GEMM's epilogue. A tile's accumulators get their bias and are staged in shared memory, as `Io::Staged`
// and transposed if the result is. Any threads can then run the store functors over them, by whole vectors.
//
// With K_SPLITS > 1 each block of a cluster has staged a partial sum, and they are added in a fixed order.
#pragma once
#include "gemm/gemm_tiles.cuh"

namespace lg::gemm {

template <class Io>
struct Staging {
  typedef typename Io::Staged::Element T;
  static constexpr bool TRANSPOSED = Io::STAGED_TRANSPOSED, NARROW = sizeof(T) == 2;
  // The padding spreads a warp's fragment over all the banks.
  static constexpr int PITCH = (TRANSPOSED ? Io::M : Io::N) + (TRANSPOSED && !NARROW ? 4 : 8);
  static constexpr int BYTES = (TRANSPOSED ? Io::N : Io::M) * PITCH * sizeof(T);
  // How far from an element its partner lies.
  static constexpr int COLUMNS = Io::N >> Io::PAIRED, PARTNER = COLUMNS * (TRANSPOSED ? PITCH : 1);
  T* smem;

  LG_FN T* element(int row, int column) const { return smem + (TRANSPOSED ? column * PITCH + row : row * PITCH + column); }

  // A warp's 16 rows, from `row` and `column` on.
  template <int COUNT>
  LG_FN void put(f32 (&acc)[COUNT], int row, int column, const f32* bias) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < Io::HAS_BIAS * COUNT; i += 2) {
      const float2 terms = *(const float2*)&bias[column + i / 4 * 8 + lg_my_column()];
      acc[i] += terms.x, acc[i + 1] += terms.y;
    }
#pragma unroll
    for (int n = 0; n < 2 * COUNT; n += 16) {
      const auto& sums = (const f32(&)[8])acc[n / 2];
      if constexpr (NARROW && Io::Mma::ASYNC) {
        u32 pairs[4];
        lg_narrow<typename Io::Staged>(sums, pairs);
        const int down = row + lane / 8 % 2 * 8, across = column + n + lane / 16 * 8;
        stmatrix(TRANSPOSED ? element(down, across + lane % 8) : element(down + lane % 8, across), pairs);
      } else {
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
          T* const to = element(row + lane / 4 + i / 2 % 2 * 8, column + n + i / 4 * 8 + lg_my_column());
          const Pack<T, 2> pair = {Io::Staged::narrow(sums[i]), Io::Staged::narrow(sums[i + 1])};
          if (TRANSPOSED) to[0] = pair.at[0], to[PITCH] = pair.at[1];
          else lg_store(to, pair);
        }
      }
    }
  }

  // What one call of the store functor takes.
  template <class Out>
  struct Item {
    Out fetched;
    T result[Out::WIDTH << Io::PAIRED];
  };

  // The tile's ROWS rows from `lower` on. `thread` is one of the `threads` that share the work.
  template <int ROWS>
  LG_FN void store(const Io& io, const Place& at, int lower, int thread, int threads) const {
    const idx first_row = lg_max(at.row, at.top + lower), top = TRANSPOSED ? at.column : first_row, left = TRANSPOSED ? first_row : at.column;
    const int rows = lg_min(io.rows(), at.top + lower + ROWS) - first_row, columns = lg_min(io.columns(), at.left + COLUMNS) - at.column;
    if (rows <= 0) return;
    const int height = TRANSPOSED ? columns : rows, length = TRANSPOSED ? rows : columns;
    const int origin = element(first_row - at.top, at.column - at.left) - smem;
    typedef typename Io::Out0 Out;
    constexpr int WIDTH = Out::WIDTH, VECS = (TRANSPOSED ? ROWS : COLUMNS) / WIDTH;
    // Enough loads in flight to hide their latency, in the registers that there are.
    constexpr bool IS_NEAR = sizeof(Out) == 1 && Io::K_SPLITS == 1 && WIDTH == 8;
    constexpr int BATCH = sizeof(Item<Out>) > 96 ? 1 : sizeof(Item<Out>) > 48 || IS_NEAR ? 2 : 4;
    // Where rows do not start on a vector, each has its own `skew` elements before its first.
    const auto skew = [&](int row) { return Io::RAGGED ? (int)io.skew(at.batch, top + row) : 0; };
    const auto is_whole = [&](int row, int vec) { return row < height && skew(row) + (vec + 1) * WIDTH <= length; };
#pragma unroll 1
    for (u32 first = thread; first < height * VECS; first += BATCH * threads) {
      Item<Out> items[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; ++b)
        if (const u32 n = first + b * threads, row = n / VECS, vec = n % VECS; is_whole(row, vec))
          fetch(io, items[b], origin + row * PITCH + skew(row) + vec * WIDTH, at.batch, top + row, left / WIDTH + vec);
#pragma unroll
      for (int b = 0; b < BATCH; ++b)
        if (const u32 n = first + b * threads, row = n / VECS, vec = n % VECS; is_whole(row, vec))
          io.store(items[b].fetched, at.batch, top + row, left / WIDTH + vec, items[b].result);
    }
    if constexpr (Io::RAGGED) {
#pragma unroll 1
      for (u32 n = thread; n < height * 2 * WIDTH; n += threads) {
        const int row = n / (2 * WIDTH), head = lg_min(skew(row), length);
        const bool is_tail = n / WIDTH % 2;
        const int column = n % WIDTH + (is_tail ? length - (length - head) % WIDTH : 0);
        if (column >= (is_tail ? length : head)) continue;
        Item<typename Io::Out1> item;
        fetch(io, item, origin + row * PITCH + column, at.batch, top + row, left + column);
        io.store(item.fetched, at.batch, top + row, left + column, item.result);
      }
    }
  }

  template <class Out>
  LG_FN void fetch(const Io& io, Item<Out>& item, int offset, idx batch, idx row, idx vec) const {
    constexpr int WIDTH = Out::WIDTH;
    io.fetch_early(item.fetched, batch, row, vec);
    io.fetch(item.fetched, batch, row, vec);
#pragma unroll
    for (int half = 0; half <= Io::PAIRED; ++half)
#pragma unroll
      for (int rank = 0; rank < Io::K_SPLITS; ++rank) {
        const Pack<T, WIDTH> part = read<WIDTH>(Io::K_SPLITS > 1 ? lg_in_block(smem, rank) : smem, offset + half * PARTNER);
        T* const sums = item.result + half * WIDTH;
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) sums[i] = rank ? sums[i] + part.at[i] : part.at[i];
      }
  }

  template <int WIDTH>
  static LG_FN Pack<T, WIDTH> read(const T* from, int offset) {
    Pack<T, WIDTH> pack;
    if constexpr (!Io::RAGGED || WIDTH == 1) {
      pack = lg_load<T, WIDTH>(from + offset);
    } else {
      const u32* const words = (const u32*)from + offset / (1 + NARROW);
      u32 moved[sizeof pack / 4];
#pragma unroll
      for (int i = 0; i < sizeof pack / 4; ++i) moved[i] = NARROW ? __funnelshift_r(words[i], words[i + 1], offset % 2 * 16) : words[i];
      memcpy(&pack, moved, sizeof pack);
    }
    return pack;
  }

  static LG_FN void stmatrix(T* to, const u32 (&pairs)[4]) {
    static constexpr char PLAIN[] = "", TRANS[] = ".trans";
    asm volatile("stmatrix.sync.aligned.m8n8.x4%5.shared.b16 [%0], {%1,%2,%3,%4};"
                 :: "r"(lg_shared_address((char*)to, 0)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]),
                    "C"(TRANSPOSED ? TRANS : PLAIN) : "memory");
  }
};

}  // namespace lg::gemm
