// Mailboxes: how the blocks of a persistent kernel exchange small arrays, with no barrier or fence.
//
// Each word of a mailbox has 16 bits of the array, or a byte if its elements are bytes, below the 16 low bits of the
// number of the trip. Readers poll the words themselves. Every word is written once in each trip, and each trip has a
// grid barrier. So a word is either this trip's or the last one's, and a tag may wrap.
#pragma once
#include "prelude.cuh"

namespace lg::persistent {

// A wait for another block that takes so many polls has taken tens of seconds, and can only be a fault. Polls are
// counted, not time, as another process may have the GPU meanwhile.
constexpr u32 MAX_POLLS = 1 << 26;

struct Patience {
  u32 polls = 0;
  LG_FN void spend() {
    if (++polls == MAX_POLLS) __trap();
  }
};

// Stands for a pointer in generated code. What is stored through it is posted, and kept at `own` if that is not null.
template <class T>
struct Mailbox {
  static constexpr int WORDS = (sizeof(T) + 1) / 2;
  u32* words;
  T* own;
  u32 tag;

  struct Element {
    u32* words;
    T* own;
    u32 tag;
    LG_FN Mailbox operator&() const { return {words, own, tag}; }
    LG_FN void operator=(T value) const { operator&().post(Pack<T, 1>{{value}}); }
  };
  LG_FN Element operator[](idx n) const { return {words + n * WORDS, own ? own + n : nullptr, tag}; }

  template <int N>
  LG_FN void post(const Pack<T, N>& pack) const {
    constexpr int COUNT = N * WORDS;
    typename Word<sizeof(T) == 1 ? 1 : 2>::type parts[COUNT];
    memcpy(parts, &pack, sizeof parts);
    const auto word = [&](int n) { return tag << 16 | parts[n]; };
#pragma unroll
    for (int n = 0; n < COUNT; n += 4) {
      if constexpr (COUNT == 1) {
        asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(words), "r"(word(0)));
      } else if constexpr (COUNT == 2) {
        asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(words), "r"(word(0)), "r"(word(1)));
      } else {
        asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};"
                     ::"l"(words + n), "r"(word(n)), "r"(word(n + 1)), "r"(word(n + 2)), "r"(word(n + 3)));
      }
    }
    if (own) lg_store(own, pack);
  }
};

template <class T, int N>
LG_FN void lg_store(Mailbox<T> to, const Pack<T, N>& pack) { to.post(pack); }
using ::lg_store;

// Up to VECTORS * THREADS vectors of a mailbox, on their way to shared memory. `count` is in words.
template <int THREADS, int VECTORS, bool BYTES>
struct Receiver {
  const u32* words;
  char* to;
  int count;
  uint4 held[VECTORS];

  // A thread's vectors, in words.
  static LG_FN int word_of(u32 thread, int n) { return 4 * (n * THREADS + thread); }
  LG_FN bool has(u32 thread, int n) const { return 4 * (n + 1) * THREADS <= count || word_of(thread, n) < count; }

  LG_FN void poll(u32 thread, u32 wanted) {
#pragma unroll
    for (int n = 0; n < VECTORS; ++n) {
      held[n] = {wanted, wanted, wanted, wanted};
      asm volatile("{ .reg .pred has; setp.ne.u32 has, %5, 0; @has ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                   : "+r"(held[n].x), "+r"(held[n].y), "+r"(held[n].z), "+r"(held[n].w)
                   : "l"(words + word_of(thread, n)), "r"((u32)has(thread, n)));
    }
  }
  // Its high half is 0 if all have come.
  LG_FN u32 difference(u32 thread, u32 wanted) const {
    u32 all = 0;
#pragma unroll
    for (int n = 0; n < VECTORS; ++n) {
      const int left = count % 4 ? count - word_of(thread, n) : 4;
      const uint4 v = held[n];
      all |= (v.x ^ wanted) | (left > 1 ? v.y ^ wanted : 0) | (left > 2 ? v.z ^ wanted : 0) | (left > 3 ? v.w ^ wanted : 0);
    }
    return all;
  }
  LG_FN void deliver(u32 thread) const {
#pragma unroll
    for (int n = 0; n < VECTORS; ++n) {
      const uint4 v = held[n];
      if (!has(thread, n)) continue;
      if constexpr (BYTES) *(u32*)(to + word_of(thread, n)) = __byte_perm(__byte_perm(v.x, v.y, 0x40), __byte_perm(v.z, v.w, 0x40), 0x5410);
      else *(uint2*)(to + 2 * word_of(thread, n)) = {__byte_perm(v.x, v.y, 0x5410), __byte_perm(v.z, v.w, 0x5410)};
    }
  }
};

// All the loads of all `receivers` are in flight at once. A barrier of the block must follow.
template <class... Receivers>
LG_FN void receive(u32 tag, Receivers... receivers) {
  const u32 thread = threadIdx.x, wanted = tag << 16;
  for (Patience patience;; patience.spend()) {
    (receivers.poll(thread, wanted), ...);
    if (__all_sync(~0u, (receivers.difference(thread, wanted) | ...) >> 16 == 0)) break;
  }
  (receivers.deliver(thread), ...);
}

// One element, of a multiple of 8 bytes, for one thread.
template <class T>
LG_FN T receive_element(const u32* words, idx n, u32 tag) {
  constexpr int WORDS = Mailbox<T>::WORDS;
  static_assert(WORDS % 4 == 0);
  u32 held[WORDS];
  for (Patience patience;; patience.spend()) {
#pragma unroll
    for (int w = 0; w < WORDS; w += 4)
      asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(held[w]), "=r"(held[w + 1]), "=r"(held[w + 2]), "=r"(held[w + 3]) : "l"(words + n * WORDS + w));
    u32 differs = 0;
#pragma unroll
    for (u32 word : held) differs |= word ^ tag << 16;
    if (differs >> 16 == 0) break;
  }
  u16 parts[WORDS];
#pragma unroll
  for (int w = 0; w < WORDS; ++w) parts[w] = held[w];
  T value;
  memcpy(&value, parts, sizeof value);
  return value;
}

}  // namespace lg::persistent
