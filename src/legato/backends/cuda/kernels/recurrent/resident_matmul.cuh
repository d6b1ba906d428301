// A recurrent cell's matmul, whose weights stay in the registers and shared memory of a group of blocks.
//
// A block has the weights of its UNITS hidden units for each of the OUTPUTS. They are mma.sync's A operand,
// in tiles of 16 columns of the result and chunks of four vectors of K, and the batch's rows are its B.
// Warps split the tiles and K. Lane (g, t) holds vector t of a chunk for columns g and g + 8, and reads
// the same vector of row g: K's order does not matter if both agree. float32 uses FMA in that layout.
//
// A sharded cell all-gathers the matmul's input, and a replicated one its result.
//
// Requires: the barrier in `start` separates its writes from the reads of the step before.
#pragma once
#include "common/mma.cuh"
#include "recurrent/block_group.cuh"

namespace lg::persistent_scan {

template <class T, int N, class Combine>
LG_FN T combine_pairwise(T (&parts)[N], Combine combine) {
#pragma unroll
  for (int distance = 1; distance < N; distance *= 2)
#pragma unroll
    for (int n = 0; n + distance < N; n += 2 * distance) parts[n] = combine(parts[n], parts[n + distance]);
  return parts[0];
}

template <class Io, class Shape>
struct ResidentMatmul {
  typedef typename Shape::Dtype Dtype;
  typedef typename Dtype::Element T;
  typedef BlockGroup<Io> Group;
  static constexpr int VEC = Dtype::VEC, THREADS = Io::THREADS, ROWS = Io::ROWS, UNITS = Io::UNITS;
  static constexpr int INPUTS = Shape::INPUTS, OUTPUTS = Shape::OUTPUTS, SPLITS = Shape::SPLITS;
  // Of each warp. The first chunks are in registers.
  static constexpr int TILES = Shape::TILES, CHUNKS = Shape::CHUNKS, IN_REGISTERS = Shape::IN_REGISTERS;
  // Of one of the inputs or outputs, with all the blocks' units: whole chunks.
  static constexpr int PADDED = (Io::BLOCKS * UNITS + 4 * VEC - 1) / (4 * VEC) * (4 * VEC);
  // Of a row of partial sums. The 4 spreads a warp's stores over the banks.
  static constexpr int PITCH = THREADS / 32 / SPLITS * TILES * 16 + 4;
  static constexpr bool GATHERS_INPUT = Io::BLOCKS > 1 && !Io::REPLICATED, GATHERS_RESULT = Io::BLOCKS > 1 && Io::REPLICATED;

  // MMA takes the rows by eights, and a lane has the sums of two.
  static constexpr int EIGHTS = (ROWS + 7) / 8, PARTIAL_ROWS = (ROWS + 1) / 2 * 2;
  typedef typename Shape::Buffer Buffer;
  typedef AllGather<Io, Buffer> Gather;

  // Where an element puts its inputs, and gets its outputs.
  struct Place { Shared<T> input; Shared<f32> output; bool is_real; };

  Group& group;
  uint4 weights[IN_REGISTERS ? IN_REGISTERS : 1][TILES][2];
  Gather gather;
  Shared<uint4> vectors, last_vectors, spilled, sent[Gather::EACH];
  Shared<f32> partials;
  u32 t, gathered = 0;

  LG_FN ResidentMatmul(const Io& io, Group& group) : group(group), t(opaque(threadIdx.x % 4)) {
    const u32 g = threadIdx.x % 32 / 4, split = threadIdx.x / 32 % SPLITS, first_column = threadIdx.x / 32 / SPLITS * TILES * 16 + g;
    const char* const input = group.smem + (GATHERS_INPUT ? Buffer::SHARED : Shape::INPUT);
    vectors = {input, position(split * CHUNKS * 4 + t, VEC == 4 ? 0 : g)};
    last_vectors = {input, position(split * CHUNKS * 4 + t, min(EIGHTS * 8 - 8 + g, ROWS - 1))};
    partials = {group.smem + Shape::PARTIALS, split * PARTIAL_ROWS * PITCH + first_column + t * (VEC == 4 ? 8 : 2 * PITCH)};
    spilled = {group.smem + Shape::SPILLED, threadIdx.x};
    if constexpr (Io::BLOCKS > 1) init_gather();

    const auto fetch = [&](int chunk, int tile, int half) {
      const u32 column = first_column + tile * 16 + half * 8, vector = (split * CHUNKS + chunk) * 4 + t;
      const u32 output = column / UNITS, unit = group.rank * UNITS + column % UNITS;
      const u32 input = vector / (PADDED / VEC), within = vector % (PADDED / VEC);
      T values[VEC] = {};
      if (output < OUTPUTS && unit < Io::WIDTH && input < INPUTS && within * VEC < Io::WIDTH) Shape::load(io, output, unit, input, within, values);
      uint4 packed;
      memcpy(&packed, values, sizeof packed);
      return packed;
    };
    // An MMA takes four consecutive registers, with half a vector of each of the lane's two columns.
    const auto fill = [&](int chunk, int tile, uint4& first, uint4& second) {
      const uint4 top = fetch(chunk, tile, 0), bottom = fetch(chunk, tile, 1);
      first = VEC == 4 ? top : uint4{top.x, bottom.x, top.y, bottom.y};
      second = VEC == 4 ? bottom : uint4{top.z, bottom.z, top.w, bottom.w};
    };
#pragma unroll 2
    for (int chunk = IN_REGISTERS; chunk < CHUNKS; ++chunk)
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) fill(chunk, tile, in_shared(chunk, tile, 0), in_shared(chunk, tile, 1));
#pragma unroll
    for (int chunk = 0; chunk < IN_REGISTERS; ++chunk)
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) fill(chunk, tile, weights[chunk][tile][0], weights[chunk][tile][1]);
  }

  LG_FN Place place(u32 row, u32 unit, bool is_real) const {
    const u32 input = GATHERS_INPUT ? row * UNITS + unit : position(unit / VEC, row) * VEC + unit % VEC;
    const u32 output = row * (GATHERS_RESULT ? OUTPUTS * PADDED : PITCH) + unit;
    return {{group.smem + Shape::INPUT, input}, {group.smem + (GATHERS_RESULT ? Buffer::SHARED : Shape::PARTIALS), output}, is_real};
  }

  LG_FN void put(const Place& place, int input, T value) const {
    if (place.is_real) place.input.at()[input * ROWS * (GATHERS_INPUT ? UNITS : PADDED)] = value;
  }

  // Follows every `put`. Work that does not need the result may come between this and `finish`.
  LG_FN void start() {
    __syncthreads();
    if constexpr (GATHERS_INPUT) gather.send(group, [&](int n) { return *sent[n].at(); });
    else multiply(0);
    if constexpr (GATHERS_RESULT) {
      __syncthreads();
      gather.send(group, [&](int n) { return sum_of_vectors(reinterpret_cast<const float4*>(sent[n].at())); });
    }
  }

  LG_FN void finish() {
    if constexpr (GATHERS_RESULT) {
      gathered = gather.wait(group);
    } else {
      if constexpr (GATHERS_INPUT) multiply(gather.wait(group));
      __syncthreads();
    }
  }

  LG_FN f32 get(const Place& place, int output) const {
    if constexpr (GATHERS_RESULT) return place.output.at(gathered)[output * PADDED];
    f32 parts[SPLITS];
#pragma unroll
    for (int n = 0; n < SPLITS; ++n) parts[n] = place.output.at()[n * PARTIAL_ROWS * PITCH + output * UNITS];
    return combine_pairwise(parts, [](f32 a, f32 b) { return a + b; });
  }

 private:
  // Of a vector of the input. The rows of a chunk are neighbours, so that a warp's reads do not conflict.
  static LG_FN u32 position(u32 vector, u32 row) { return (vector / 4 * ROWS + row) * 4 + vector % 4; }

  LG_FN void init_gather() {
    // The vectors that a block has of one row of an input, or of an output.
    constexpr int OWN = UNITS / (GATHERS_INPUT ? VEC : 4);
    gather.init([&](u32 n) {
      const u32 within = group.rank * OWN + n % OWN;
      return GATHERS_INPUT ? position(n / (OWN * ROWS) * (PADDED / VEC) + within, n / OWN % ROWS) : n / OWN * (PADDED / 4) + within;
    });
#pragma unroll
    for (int n = 0; n < Gather::EACH; ++n) {
      const u32 own = Gather::own(n);
      if constexpr (GATHERS_INPUT) sent[n] = {group.smem + Shape::INPUT, own};
      else sent[n] = {group.smem + Shape::PARTIALS, own / (OWN * OUTPUTS) * (PITCH / 4) + own % (OWN * OUTPUTS)};
    }
  }

  LG_FN uint4& in_shared(int chunk, int tile, int half) const {
    return spilled.at()[(((chunk - IN_REGISTERS) * TILES + tile) * 2 + half) * THREADS];
  }
  LG_FN uint4 weight(int chunk, int tile, int half) const {
    return chunk < IN_REGISTERS ? weights[chunk][tile][half] : in_shared(chunk, tile, half);
  }

  static LG_FN uint4 sum_of_vectors(const float4* first) {
    float4 parts[SPLITS];
#pragma unroll
    for (int n = 0; n < SPLITS; ++n) parts[n] = first[n * PARTIAL_ROWS * PITCH / 4];
    const float4 sum = combine_pairwise(parts, [](float4 a, float4 b) { return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; });
    return {__float_as_uint(sum.x), __float_as_uint(sum.y), __float_as_uint(sum.z), __float_as_uint(sum.w)};
  }

  LG_FN void multiply(u32 offset) const {
    if constexpr (VEC == 4) by_fma(vectors.at(offset));
    else by_mma(vectors.at(offset), last_vectors.at(offset));
  }

  static LG_FN void mma(f32* acc, uint4 a, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    const u32 words[] = {a.x, a.y, a.z, a.w};
    lg_mma<Dtype>(acc, words, b0, b1);
#else
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
  }

  LG_FN void by_mma(const uint4* input, const uint4* last_input) const {
    // Few tiles get two accumulators each, so that an MMA need not wait for the one before it.
    constexpr int CHAINS = TILES * EIGHTS < 4 ? 2 : 1;
    f32 acc[EIGHTS][TILES][CHAINS][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      uint4 x[EIGHTS];
#pragma unroll
      for (int n = 0; n < EIGHTS; ++n) x[n] = n + 1 < EIGHTS ? input[position(chunk * 4, n * 8)] : last_input[position(chunk * 4, 0)];
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
          const uint4 a = weight(chunk, tile, half);
#pragma unroll
          for (int n = 0; n < EIGHTS; ++n) mma(acc[n][tile][half % CHAINS], a, half ? x[n].z : x[n].x, half ? x[n].w : x[n].y);
        }
    }
#pragma unroll
    for (int n = 0; n < EIGHTS; ++n) {
      if (n * 8 + 6 >= ROWS && n * 8 + 2 * t >= ROWS) continue;
#pragma unroll
      for (int i = 0; i < TILES * 4; ++i) {
        const auto& chains = acc[n][i / 4];
        const f32 sum = CHAINS > 1 ? chains[0][i % 4] + chains[CHAINS - 1][i % 4] : chains[0][i % 4];
        if (n * 8 + i % 2 < ROWS) partials.at()[(n * 8 + i % 2) * PITCH + i / 2 * 8] = sum;
      }
    }
  }

  LG_FN void by_fma(const uint4* input) const {
    constexpr int AT_ONCE = Shape::ROWS_AT_ONCE;
#pragma unroll 1
    for (int first = 0; first < ROWS; first += AT_ONCE) {
      f32 acc[AT_ONCE][TILES * 2] = {};
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        float4 x[AT_ONCE];
#pragma unroll
        for (int r = 0; r < AT_ONCE; ++r) x[r] = reinterpret_cast<const float4*>(input)[position(chunk * 4, min(first + r, ROWS - 1))];
#pragma unroll
        for (int n = 0; n < TILES * 2; ++n) {
          const uint4 w = weight(chunk, n / 2, n % 2);
#pragma unroll
          for (int r = 0; r < AT_ONCE; ++r) {
            const f32 sum = fmaf(__uint_as_float(w.y), x[r].y, fmaf(__uint_as_float(w.x), x[r].x, acc[r][n]));
            acc[r][n] = fmaf(__uint_as_float(w.w), x[r].w, fmaf(__uint_as_float(w.z), x[r].z, sum));
          }
        }
      }
      // A reduce-scatter over the four lanes of a column: an odd one ends with the tile's second column.
#pragma unroll
      for (int n = 0; n < AT_ONCE * TILES; ++n) {
        const int r = n / TILES, tile = n % TILES;
        const f32 top = acc[r][2 * tile], bottom = acc[r][2 * tile + 1];
        f32 sum = (t % 2 ? bottom : top) + lg_shuffle(t % 2 ? top : bottom, 1);
        sum += lg_shuffle(sum, 2);
        if (t < 2 && first + r < ROWS) partials.at()[(first + r) * PITCH + tile * 16] = sum;
      }
    }
  }
};

}  // namespace lg::persistent_scan
