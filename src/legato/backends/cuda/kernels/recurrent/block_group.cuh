// The blocks that run a recurrent cell for the same rows, and their all-gather.
//
// A cluster sends through distributed shared memory onto an mbarrier. A larger group, or one on a GPU
// without clusters, writes to the workspace and counts its arrivals there, so its launch is cooperative.
//
// A buffer has two copies, which rounds take in turns. A block sends round n + 2 only when it has round
// n + 1 from every block, and each sent that after a barrier that followed its reads of round n.
#pragma once
#include "common/mbarrier.cuh"

namespace lg::persistent_scan {

// Over a minute of a block's own polling. Time in which another process has the GPU does not count.
constexpr u32 MAX_POLLS = 1u << 28;

// `x`, which the compilers must then keep in a register. They would compute an address again in each
// step, where every instruction adds to the latency. The whole warp must call it.
LG_FN u32 opaque(u32 x) { return __shfl_sync(0xffffffff, x, threadIdx.x % 32); }

// An address in shared memory that is computed once.
template <class T>
struct Shared {
  u32 address;

  Shared() = default;
  LG_FN Shared(const char* base, u32 index) : address(opaque((u32)__cvta_generic_to_shared(base) + index * sizeof(T))) {}
  LG_FN T* at(u32 bytes = 0) const { return static_cast<T*>(__cvta_shared_to_generic(address + bytes)); }
};

template <class Io>
struct BlockGroup {
  static constexpr bool IN_CLUSTER = Io::BLOCKS > 1 && Io::CLUSTERED, IN_GRID = Io::BLOCKS > 1 && !Io::CLUSTERED;
  char* smem;
  // The group's own part of it, which starts with the count of arrivals.
  char* workspace;
  u32 number, rank, arrivals = 0;

  LG_FN BlockGroup(u32 block, char* smem, char* all)
      : smem(smem), workspace(all + block / Io::BLOCKS * (u64)Io::WORKSPACE_BYTES), number(block / Io::BLOCKS), rank(block % Io::BLOCKS) {
    // What pads a matmul's operand stays zero.
    for (int n = threadIdx.x; n < Io::CLEARED_BYTES / 16; n += Io::THREADS) reinterpret_cast<uint4*>(smem)[n] = {};
    __syncthreads();
    if constexpr (IN_CLUSTER) {
      if (threadIdx.x < 2 * Io::GATHERS) barriers()[threadIdx.x].init(1);
      lg_mbarrier_init_fence();
      lg_sync_cluster();
    }
  }

  LG_FN Mbarrier barriers() const { return {(u32)__cvta_generic_to_shared(smem)}; }

  // No block of a cluster ends while another may still reach its memory.
  LG_FN void leave() const {
    if constexpr (IN_CLUSTER) lg_sync_cluster_relaxed();
  }
};

// Each block gives Buffer::SENT vectors, and gets all Buffer::VECTORS. Buffer also has its NUMBER, and
// its offsets in SHARED memory and in the WORKSPACE.
template <class Io, class Buffer>
struct AllGather {
  typedef BlockGroup<Io> Group;
  static constexpr int VECTORS = Buffer::VECTORS, SENT = Buffer::SENT, THREADS = Io::THREADS;
  // So many threads cover the vectors. In a cluster, further teams of them do so for other blocks.
  static constexpr int LANES = !Group::IN_CLUSTER || SENT > THREADS / 2 ? THREADS : SENT;
  static constexpr int TEAMS = THREADS / LANES < Io::BLOCKS ? THREADS / LANES : Io::BLOCKS, EACH = (SENT + LANES - 1) / LANES;
  u32 round = 0, team, places[EACH];

  // This block's vector n goes to `place(n)` of the buffer.
  template <class Place>
  LG_FN void init(Place place) {
    team = opaque(threadIdx.x / LANES);
#pragma unroll
    for (int n = 0; n < EACH; ++n) places[n] = opaque(16 * place(own(n)));
  }

  // The number of a thread's vector n.
  static LG_FN u32 own(int n) { return n * LANES + threadIdx.x % LANES; }

  // Follows a barrier of the block. `source(n)` gives the thread's vector n.
  template <class Source>
  LG_FN void send(Group& group, Source source) const {
    const u32 barrier = group.barriers()[2 * Buffer::NUMBER + round % 2].address;
    const u32 buffer = (u32)__cvta_generic_to_shared(group.smem + Buffer::SHARED) + received();
#pragma unroll
    for (int n = 0; n < EACH; ++n) {
      if (((n + 1) * LANES > SENT && own(n) >= SENT) || (TEAMS * LANES < THREADS && team >= TEAMS)) continue;
      const uint4 x = source(n);
      if constexpr (Group::IN_CLUSTER) {
#pragma unroll
        for (int block = 0; block < Io::BLOCKS; block += TEAMS) {
          if (block + TEAMS > Io::BLOCKS && block + team >= Io::BLOCKS) continue;
          asm volatile("{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;"
                       "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [barrier]; }"
                       ::"r"(buffer + places[n]), "r"(barrier), "r"((group.rank + block + team) % Io::BLOCKS),
                       "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
        }
      } else {
        *reinterpret_cast<uint4*>(published(group) + places[n]) = x;
      }
    }
    if constexpr (Group::IN_CLUSTER) {
      if (threadIdx.x == THREADS - 1) Mbarrier{barrier}.arrive_expect(16 * SENT * Io::BLOCKS);
    } else {
      __syncthreads();
      if (threadIdx.x == 0) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(group.workspace) : "memory");
      group.arrivals += Io::BLOCKS;
    }
  }

  // Gives the bytes from Buffer::SHARED to where this round's buffer is.
  LG_FN u32 wait(Group& group) {
    const u32 offset = received();
    if constexpr (Group::IN_CLUSTER) {
      group.barriers()[2 * Buffer::NUMBER + round % 2].wait(round / 2 % 2);
    } else {
      if (threadIdx.x == 0) {
        u32 count, polls = 0;
        do {
          asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(group.workspace) : "memory");
          if (++polls == MAX_POLLS) __trap();
        } while ((i32)(count - group.arrivals) < 0);
      }
      __syncthreads();
      copy(reinterpret_cast<uint4*>(group.smem + Buffer::SHARED), reinterpret_cast<const uint4*>(published(group)));
      __syncthreads();
    }
    ++round;
    return offset;
  }

 private:
  LG_FN u32 received() const { return Group::IN_CLUSTER ? round % 2 * (16 * VECTORS) : 0; }
  LG_FN char* published(const Group& group) const { return group.workspace + Buffer::WORKSPACE + round % 2 * (16 * VECTORS); }
  static LG_FN void copy(uint4* to, const uint4* from) {
#pragma unroll 4
    for (u32 n = threadIdx.x; n < VECTORS; n += THREADS) {
#if __CUDA_ARCH__ >= 800
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(to + n)), "l"(from + n) : "memory");
#else
      to[n] = __ldcg(from + n);
#endif
    }
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  }
};

}  // namespace lg::persistent_scan
