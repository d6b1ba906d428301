// mbarriers, cluster barriers and register budgets: what the roles of a warp-specialised kernel meet by.
//
// Requires: sm_90.
#pragma once
#include "prelude.cuh"

// A phase ends when `count` threads have arrived and all the bytes that they expect have come.
struct Mbarrier {
  u32 address;  // Of 8 bytes of shared memory.

  LG_FN Mbarrier operator[](int n) const { return {address + 8 * n}; }
  LG_FN void init(u32 count) const { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory"); }
  LG_FN void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  LG_FN void arrive_expect(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  LG_FN void expect(u32 bytes) const { asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(bytes) : "memory"); }
  // At the barrier that block `rank` of the cluster has in this place.
  LG_FN void arrive_in(u32 rank) const {
    asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                 ::"r"(address), "r"(rank) : "memory");
  }
  // For the end of the phase with this parity. The first has 0, and a new barrier counts as just past a 1.
  LG_FN void wait(u32 parity) const {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(address), "r"(parity) : "memory");
  }
  // The same, but it gives up after a while.
  LG_FN bool try_wait(u32 parity) const {
    u32 ended;
    asm volatile("{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
                 : "=r"(ended) : "r"(address), "r"(parity) : "memory");
    return ended;
  }
  // The same, without waiting.
  LG_FN bool test(u32 parity) const {
    u32 ended;
    asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
                 : "=r"(ended) : "r"(address), "r"(parity) : "memory");
    return ended;
  }
};

// Follows `init`, and comes before the barrier of the block or the cluster that publishes it.
LG_FN void lg_mbarrier_init_fence() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A barrier for a whole cluster that orders no memory, and so does not wait for stores to land.
LG_FN void lg_sync_cluster_relaxed() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// One that orders shared memory alone.
LG_FN void lg_sync_cluster_shared() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  lg_sync_cluster_relaxed();
}

// A place in a ring of STAGES buffers, and the parity of the lap.
template <int STAGES>
struct RingPosition {
  u32 stage = 0, parity = 0;
  LG_FN void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// True in one thread of a converged warp. The assembler keeps what follows in uniform registers.
LG_FN bool lg_elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// For a whole warpgroup, on sm_90a. The kernel needs `min_blocks_per_sm`, and each role a branch of its own.
template <int REGISTERS>
LG_FN void lg_setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS>
LG_FN void lg_setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
