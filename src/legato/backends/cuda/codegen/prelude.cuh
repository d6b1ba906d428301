// What every kernel needs around scalar.h, whose text replaces the line that includes it. The
// kernel's own source defines idx and uidx first, and LG_COMPUTE_THREADS if its blocks have others too.
#pragma once
#define LG_FN __device__ __forceinline__
#define LG_UNROLL _Pragma("unroll")
#define LG_NAN __int_as_float(0x7fffffff)
#define LG_INFINITY __int_as_float(0x7f800000)

#include "scalar.h"

LG_FN f32 lg_from_f16(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
LG_FN f16 lg_to_f16(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
LG_FN f32 lg_from_bf16(bf16 x) { return __uint_as_float((u32)x << 16); }
LG_FN bf16 lg_to_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
  // The conversion of a pair has four times the throughput of that of one value.
  bf16 y;
  asm("{.reg .b32 pair; .reg .b16 high; cvt.rn.bf16x2.f32 pair, %2, %1; mov.b32 {%0, high}, pair;}"
      : "=h"(y) : "f"(x), "f"(0.0f));
  return y;
#else
  const u32 bits = __float_as_uint(x);
  return (bf16)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}

LG_FN f32 lg_from_f8_e5m2(f8_e5m2 x) { return lg_from_f16((f16)(x << 8)); }
#if __CUDA_ARCH__ >= 890
LG_FN f32 lg_from_f8_e4m3(f8_e4m3 x) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)x));
  return lg_from_f16((f16)pair);
}
// The hardware's conversions always saturate, and drop a NaN's sign.
LG_FN f8_e4m3 lg_to_f8_e4m3(f32 x) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(x), "f"(0.0f));
  return (f8_e4m3)(fabsf(x) <= 464.0f ? pair : __float_as_uint(x) >> 24 | 0x7f);
}
LG_FN f8_e5m2 lg_to_f8_e5m2(f32 x) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(x), "f"(0.0f));
  return (f8_e5m2)(fabsf(x) < 61440.0f ? pair : (__float_as_uint(x) >> 24 & 0x80) | (x != x ? 0x7e : 0x7c));
}
#else
LG_FN f32 lg_from_f8_e4m3(f8_e4m3 x) { return lg_from_f16(lg_e4m3_as_f16(x)) * 0x1p8f; }
#define lg_to_f8_e4m3 lg_soft_to_e4m3
#define lg_to_f8_e5m2 lg_soft_to_e5m2
#endif

// The explicit rounding mode keeps the assembler from contracting two of these into one.
#define LG_HALF_NATIVE(type, name, op)                                     \
  LG_FN type lg_##name##_##type(type a, type b) {                          \
    type y;                                                                \
    asm(#op ".rn." #type " %0, %1, %2;" : "=h"(y) : "h"(a), "h"(b));       \
    return y;                                                              \
  }
LG_HALF_NATIVE(f16, add, add)
LG_HALF_NATIVE(f16, subtract, sub)
LG_HALF_NATIVE(f16, multiply, mul)
#if __CUDA_ARCH__ >= 900
LG_HALF_NATIVE(bf16, add, add)
LG_HALF_NATIVE(bf16, subtract, sub)
LG_HALF_NATIVE(bf16, multiply, mul)
#else
LG_HALF_BY_F32(bf16, add, +)
LG_HALF_BY_F32(bf16, subtract, -)
LG_HALF_BY_F32(bf16, multiply, *)
#endif

// For results that are rounded to 16 bits next (ops/pointwise/approximate.py).
#define LG_APPROX(name, instruction) \
  LG_FN f32 name(f32 x) { f32 y; asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); return y; }
LG_APPROX(lg_approx_exp2, "ex2.approx.ftz.f32")
LG_APPROX(lg_approx_reciprocal, "rcp.approx.ftz.f32")
LG_APPROX(lg_approx_tanh_f32, "tanh.approx.f32")
LG_FN f32 lg_approx_exp_f32(f32 x) { return lg_approx_exp2(x * 1.442695041f); }
// Not by tanh, which would cancel in the lower tail.
LG_FN f32 lg_approx_sigmoid_f32(f32 x) { return lg_approx_reciprocal(1.0f + lg_approx_exp_f32(-x)); }

// A polynomial fitted to the logarithm of the tail, which so has a relative error: 4e-5 up to 4, and
// 1.5% up to 13, where bf16 ends. Beyond that it falls to minus infinity.
LG_FN f32 lg_approx_normal_cdf_f32(f32 x) {
  const f32 t = fabsf(x);
  f32 p = fmaf(-8.504381262e-07f, t, 3.838696281e-05f);
  p = fmaf(p, t, -7.222948415e-04f);
  p = fmaf(p, t, 7.611257099e-03f);
  p = fmaf(p, t, -5.203956010e-02f);
  p = fmaf(p, t, -4.603468279e-01f);
  p = fmaf(p, t, -1.150625393e+00f);
  const f32 tail = lg_approx_exp2(fmaf(p, t, -1.0f));
  return x > 0.0f ? 1.0f - tail : tail;
}

// x = k pi + r, and a polynomial fitted to sin(r). The hardware's sine has no digits near its zeros.
LG_FN f32 lg_approx_sin_f32(f32 x) {
  const f32 shifted = fmaf(x, 0.318309886f, 0x1.8p23f), k = shifted - 0x1.8p23f;
  const f32 r = fmaf(k, 8.742277657e-08f, fmaf(k, -3.141592741f, x)), s = r * r;
  const f32 p = fmaf(fmaf(fmaf(-1.851620953e-04f, s, 8.313491191e-03f), s, -1.666580188e-01f), s, 1.0f);
  return __uint_as_float(__float_as_uint(p * r) ^ __float_as_uint(shifted) << 31);
}

// Programmatic dependent launch (PDL). A kernel may start while the one before it still runs, so until
// lg_grid_dep_wait returns it may read only what no nearby kernel writes, and may write nothing.
LG_FN void lg_grid_dep_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
LG_FN void lg_grid_dep_wait() {
#if __CUDA_ARCH__ >= 900 && !defined(LG_COMPUTE_THREADS)
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

#ifdef LG_COMPUTE_THREADS
// The compiler would compute what every phase derives from the thread's index once, before the loop, and spill it.
LG_FN uint3 lg_thread_index() {
  u32 x;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x));
  __builtin_assume(x < 1024);
  return {x, 0, 0};
}
#define threadIdx lg_thread_index()
#endif

// __syncthreads, for code that may be a phase of a persistent kernel.
LG_FN void lg_sync_block() {
#ifdef LG_COMPUTE_THREADS
  asm volatile("bar.sync 1, %0;" ::"n"(LG_COMPUTE_THREADS) : "memory");
#else
  __syncthreads();
#endif
}

// N neighbouring elements, moved by the widest instructions. Their offset is a multiple of N.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

// A vector in whole registers. The compiler would give each element of a Pack its own.
template <class T, int N>
struct Words {
  u32 word[(sizeof(T) * N + 3) / 4];

  LG_FN void operator=(const Pack<T, N>& pack) { memcpy(word, &pack, sizeof pack); }
  LG_FN T at(int n) const {
    if constexpr (sizeof(T) < 4) return (T)(word[n * sizeof(T) / 4] >> n * sizeof(T) % 4 * 8);
    T value;
    memcpy(&value, word + n * sizeof(T) / 4, sizeof value);
    return value;
  }
};

template <int BYTES> struct Word { typedef uint4 type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<4> { typedef u32 type; };
template <> struct Word<2> { typedef u16 type; };
template <> struct Word<1> { typedef u8 type; };

// Copies through whole words, since the compiler may split a copy of a struct into its members.
template <class T, int N>
LG_FN Pack<T, N> lg_load(const T* from, bool live = true) {
  typedef typename Word<sizeof(Pack<T, N>)>::type W;
  constexpr int WORDS = sizeof(Pack<T, N>) / sizeof(W);
  W words[WORDS] = {};
#pragma unroll
  for (int w = 0; w < WORDS; ++w)
    if (live) words[w] = reinterpret_cast<const W*>(from)[w];
  Pack<T, N> pack;
  memcpy(&pack, words, sizeof pack);
  return pack;
}

template <class T, int N>
LG_FN void lg_store(T* to, const Pack<T, N>& pack) {
  typedef typename Word<sizeof(Pack<T, N>)>::type W;
  constexpr int WORDS = sizeof(Pack<T, N>) / sizeof(W);
  W words[WORDS];
  memcpy(words, &pack, sizeof pack);
#pragma unroll
  for (int w = 0; w < WORDS; ++w) reinterpret_cast<W*>(to)[w] = words[w];
}

// One instruction rounds and packs two values. The assembler finds that by itself only for fp16.
template <int N>
LG_FN Pack<bf16, N> lg_to_bf16_pairs(const Pack<f32, N>& wide) {
  Pack<bf16, N> pack;
#if __CUDA_ARCH__ >= 800
  u32 words[N / 2];
#pragma unroll
  for (int w = 0; w < N / 2; ++w)
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(words[w]) : "f"(wide.at[2 * w]), "f"(wide.at[2 * w + 1]));
  memcpy(&pack, words, sizeof pack);
#else
#pragma unroll
  for (int n = 0; n < N; ++n) pack.at[n] = lg_to_bf16(wide.at[n]);
#endif
  return pack;
}

template <class T>
LG_FN T lg_shuffle(T value, int distance) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
#pragma unroll
  for (u32& word : words) word = __shfl_xor_sync(0xffffffff, word, distance);
  memcpy(&value, words, sizeof value);
  return value;
}

// Combines `value` over each aligned group of GROUP threads of a warp, a power of two, in a fixed order.
// The whole warp must call it, and each thread gets its group's result.
template <int GROUP, class T, class Combine>
LG_FN T lg_reduce_warp(T value, Combine combine) {
  static_assert(GROUP <= 32);
#pragma unroll
  for (int distance = GROUP / 2; distance; distance /= 2) value = combine(value, lg_shuffle(value, distance));
  return value;
}

// The same for a group that may have several warps. Then the whole block must call it, and `partial` is
// shared memory for a value from each warp. It first waits for those who still read that.
template <int GROUP, class T, class Combine>
LG_FN T lg_reduce_block(T value, Combine combine, T* partial) {
  value = lg_reduce_warp<(GROUP < 32 ? GROUP : 32)>(value, combine);
  if constexpr (GROUP > 32) {
    constexpr int WARPS = GROUP / 32;
    lg_sync_block();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    lg_sync_block();
    value = lg_reduce_warp<WARPS>(partial[threadIdx.x / GROUP * WARPS + threadIdx.x % WARPS], combine);
  }
  return value;
}

// A barrier for THREADS threads, which are whole warps. Number 0 is that of __syncthreads.
template <int THREADS>
LG_FN void lg_named_barrier(int number) { asm volatile("barrier.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory"); }

// From sm_90: a barrier for a whole cluster, and where another of its blocks has the shared memory `at`.
LG_FN void lg_sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
template <class T>
LG_FN T* lg_in_block(T* at, u32 block) {
  asm volatile("mapa.u64 %0, %0, %1;" : "+l"(at) : "r"(block));
  return at;
}

// Stores a vector of a template's output, with nothing fetched ahead.
template <class Out, class Io, class... Index>
LG_FN void lg_put(const Io& io, const f32 (&values)[Out::WIDTH], Index... index) {
  Out out;
  io.fetch_early(out, index...);
  io.fetch(out, index...);
  io.store(out, index..., values);
}
