// What the phases of a persistent kernel share: their arguments, the grid barrier, and the ways in which a loop stops.
//
// A block has THREADS threads that compute, and then a warpgroup of helpers: one warp streams weights, and one thread of
// block 0 watches the host's stop flag. All the blocks must be resident.
//
// `Config` has the kernel's sizes, and where its parts lie in shared memory and in the workspace.
//
// Requires: sm_90a.
#pragma once
#include "persistent/mailbox.cuh"
#include "persistent/weight_ring.cuh"

namespace lg::persistent {

constexpr int THREADS = 256, WARPS = THREADS / 32, HELPERS = 128;
// With these for each thread, the two roles have all of an SM's registers.
constexpr int REGISTERS = 232, HELPER_REGISTERS = 40;
// The table counts shared memory in these units.
constexpr int SMEM_UNIT = 16;
// A read of host memory takes microseconds, so the stop flag is read only once in so many naps.
constexpr int NAP_NS = 500, NAPS_PER_READ = 256;

// Tells the compiler that a whole warp has this value, so that it branches on it without divergence.
LG_FN u32 uniform(u32 value) { return __shfl_sync(~0u, value, 0); }

template <int COUNT>
struct Arguments {
  char* at[COUNT];
};

// The start of shared memory.
struct Control {
  u64 full[MAX_STAGES], empty[MAX_STAGES];
  // The id of a check that has failed in this block, and whether the host has been told.
  i32 failed, reported;
  // The host's flag is set; a barrier has said that this trip is the last; the last trip has ended.
  u32 interrupted, stopping, done;
  u64 clock;
  u32 discarded[32];
};

// The start of the workspace.
struct Counters {
  // Barriers use these in turn. Each counts arrivals in twos, and its low bit says that the loop is to stop.
  u32 arrivals[2][32];
  // Those of earlier launches, if a launch is one trip.
  u32 trips;
};

template <class Config>
struct Block {
  static constexpr int BLOCKS = Config::BLOCKS;
  typedef WeightRing<Config::STAGES, Config::STAGE_BYTES, WARPS> Ring;
  static_assert(sizeof(Control) <= Config::ARGUMENTS_AT && sizeof(Counters) <= Config::CLOCKS_AT);

  char* smem;
  u32 number;
  char* workspace;
  // Counts from 1, as a cleared mailbox has tags of 0.
  u32 trip;
  u32 barriers;
  Ring ring;

  LG_FN Control& control() const { return *(Control*)smem; }
  LG_FN Counters& counters() const { return *(Counters*)workspace; }
  LG_FN i64* arguments() const { return (i64*)(smem + Config::ARGUMENTS_AT); }
  LG_FN u16* table() const { return (u16*)(smem + Config::TABLE_AT); }
  LG_FN char* scratch() const { return smem + Config::SCRATCH_AT; }
  LG_FN u32 tag() const { return trip & 0xffff; }

  // What an entry of the table stands for. A buffer is held as its distance from the workspace, so that the compiler
  // knows it to be in global memory. With __cvta_global_to_generic, NVRTC 13.0's optimiser may never finish.
  template <class T>
  LG_FN T* global(u32 entry) const { return (T*)(workspace + arguments()[entry]); }
  template <class T>
  LG_FN T* shared(u32 entry) const { return (T*)(smem + Config::ARRAYS_AT + entry * SMEM_UNIT); }
  LG_FN u32* words(u32 entry) const { return (u32*)(workspace + entry * Config::WORKSPACE_UNIT); }
  template <class T>
  LG_FN Mailbox<T> mailbox(u32 entry, T* own = nullptr) const { return {words(entry), own, tag()}; }

  // For all the threads, helpers too.
  template <int COUNT, int ENTRIES>
  LG_FN Block(char* smem, u32 number, const Arguments<COUNT>& given, const u16 (&entries)[ENTRIES])
      : smem(smem), number(number), workspace(given.at[Config::WORKSPACE]) {
    Control& flags = control();
    const auto barriers_at = [](u64* words) { return Mbarrier{(u32)__cvta_generic_to_shared(words)}; };
    ring = {smem + Config::RING_AT, barriers_at(flags.full), barriers_at(flags.empty)};
    trip = 1 + (Config::LOOPS ? 0 : counters().trips), barriers = (trip - 1) * Config::BARRIERS;
    for (int n = threadIdx.x; n < COUNT; n += THREADS + HELPERS)
      arguments()[n] = (i64)given.at[n] - (n < Config::WORKSPACE ? (i64)workspace : 0);
    for (int n = threadIdx.x; n < ENTRIES; n += THREADS + HELPERS) table()[n] = entries[n];
    if (threadIdx.x == 0) {
      flags.failed = flags.reported = flags.interrupted = flags.stopping = flags.done = 0, flags.clock = clock64();
      ring.init();
    }
    __syncthreads();
  }

  template <int COUNT>
  LG_FN void stream(const Matrix (&matrices)[COUNT]) {
    const auto address = [&](u32 entry) { return (u64)global<char>(entry); };
    if (uniform(threadIdx.x / 32) == WARPS)
      ring.template produce<Config::FEWEST_IN_FLIGHT, Config::MOST_IN_FLIGHT, Config::LOOPS, Config::SCALES>(matrices, address, number, BLOCKS, &control().done);
  }

  LG_FN void watch_host() const {
    volatile Control& flags = control();
    if (Config::LOOPS && number == 0 && threadIdx.x == THREADS + 32)
      for (u32 naps = 0; !flags.done; ++naps) {
        if (naps % NAPS_PER_READ == 0 && stop_flag()) flags.interrupted = 1;
        __nanosleep(NAP_NS);
      }
  }

  // For an array that shared memory has from trip to trip.
  static LG_FN void copy(u8* to, const u8* from, int bytes) {
    for (int n = threadIdx.x; n < bytes / 16; n += THREADS) ((uint4*)to)[n] = ((const uint4*)from)[n];
    if (const int n = bytes / 16 * 16 + threadIdx.x; n < bytes) to[n] = from[n];
  }

  // Brings an array into the L1 cache, and does not wait for it.
  LG_FN void prefetch(const char* array, int bytes) const {
    for (int n = 32 * threadIdx.x; n + 4 <= bytes; n += 32 * THREADS)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                   ::"r"((u32)__cvta_generic_to_shared(control().discarded + threadIdx.x % 32)), "l"(array + n));
  }

  // Orders all memory among all the blocks. They also agree here on whether this trip is the last.
  LG_FN void sync_grid() {
    lg_sync_block();
    if (threadIdx.x == 0) {
      volatile Control& flags = control();
      u32 seen = report() || flags.interrupted;
      if constexpr (BLOCKS > 1) {
        u32* const counter = counters().arrivals[barriers % 2];
        if (seen) atomicOr(counter, 1);
        asm volatile("red.release.gpu.global.add.u32 [%0], 2;" ::"l"(counter) : "memory");
        for (Patience patience;; patience.spend()) {
          asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
          if ((i32)(seen - (barriers / 2 + 1) * 2 * BLOCKS) >= 0) break;
        }
      }
      if (seen % 2) flags.stopping = 1;
    }
    ++barriers;
    lg_sync_block();
  }

  // Block 0 adds up the cycles of each phase, for profiles.
  LG_FN void end_phase(int phase) const {
    lg_sync_block();
    if (number == 0 && threadIdx.x == THREADS - 1) {
      const u64 now = clock64();
      atomicAdd((u64*)(workspace + Config::CLOCKS_AT) + phase, now - control().clock);
      control().clock = now;
    }
  }

  LG_FN bool goes_on(const u8* predicate) const {
    const bool holds = uniform(*predicate && !control().stopping);
    lg_sync_block();
    return holds;
  }

  LG_FN void finish() const {
    asm volatile("cp.async.wait_all;" ::: "memory");
    if (threadIdx.x) return;
    *(volatile u32*)&control().done = 1;
    report();
    if (number == 0) counters().trips = trip - 1;
  }

 private:
  LG_FN volatile i32& stop_flag() const { return *(volatile i32*)arguments()[Config::STOP_FLAG]; }
  LG_FN bool report() const {
    Control& flags = control();
    // An earlier failure may be the cause of this one.
    if (flags.failed && !flags.reported && !stop_flag()) stop_flag() = flags.failed;
    flags.reported = flags.failed;
    return flags.failed;
  }
};

// A template's `Io`, whose `wait` runs what comes before the template in its phase.
template <class Io, class Wait>
struct Waiting : Io {
  Wait wait;
};

// Combines a value over the aligned groups of GROUP threads, which have several warps, in a fixed order.
template <int GROUP, class T, class Combine>
struct RowExchange {
  Combine combine;
  T* parts;

  LG_FN void share(T value) const {
    value = lg_reduce_warp<32>(value, combine);
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
  }
  // After a barrier.
  LG_FN T gather() const {
    const T* const first = parts + threadIdx.x / GROUP * (GROUP / 32);
    T value = first[0];
#pragma unroll
    for (int n = 1; n < GROUP / 32; ++n) value = combine(value, first[n]);
    return value;
  }
};

template <int GROUP, class T, class Combine>
LG_FN RowExchange<GROUP, T, Combine> row_exchange(char* scratch, Combine combine) { return {combine, (T*)scratch}; }

// Each of a group of BLOCKS blocks posts its `own`, and gives each of its first threads that of one of them.
template <int BLOCKS, class T>
LG_FN T all_gather(T own, T otherwise, u32* words, u32 block, u32 tag) {
  static_assert(BLOCKS <= THREADS);
  if (threadIdx.x == 0) Mailbox<T>{words, nullptr, tag}[block] = own;
  return threadIdx.x < BLOCKS ? receive_element<T>(words, block / BLOCKS * BLOCKS + threadIdx.x, tag) : otherwise;
}

}  // namespace lg::persistent
