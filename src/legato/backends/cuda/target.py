"""What the compiler knows of the GPU that it compiles for. No kernel has a card's own numbers."""

from __future__ import annotations

from dataclasses import dataclass

from legato._util.errors import CompileError
from legato.ir import dtypes

OLDEST_ARCH = 75
#: The largest cluster that CUDA calls portable. Only a part of a GPU, as in MIG, may lack it.
PORTABLE_CLUSTER = 8
#: And the largest of all, with the architectures that have it.
LARGE_CLUSTER, _LARGE_CLUSTERS = 16, (90, 100, 103)
#: These are the same on every architecture from `OLDEST_ARCH` on.
MAX_THREADS = 1024
REGISTERS_PER_SM = 1 << 16
MAX_STATIC_SMEM = 48 << 10
# The shared memory that a block may ask for, where that differs from the 99 KiB of the others.
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
# Where only the architecture is named: T4, A100, A10, AGX Orin, L40S, H100 SXM, B200, RTX 5090.
_USUAL_SM_COUNTS = {75: 40, 80: 108, 86: 72, 87: 16, 89: 142, 90: 132, 100: 148, 120: 170}


@dataclass(frozen=True)
class Target:
    #: The compute capability, as 90 for sm_90.
    arch: int
    sm_count: int
    smem_per_block: int
    #: The most blocks that can share their memory: a power of two, and 1 without clusters.
    max_cluster: int
    #: The same for a kernel that asks for more than is portable. Few such clusters run at once.
    max_large_cluster: int
    #: cp.async came with mma.sync for bf16 and TF32.
    has_cp_async: bool
    has_wgmma: bool
    #: With these tensor cores mma.sync is several times slower than cuBLASLt.
    has_tcgen05: bool
    has_tma: bool
    has_fp8: bool
    #: Programmatic dependent launch: a kernel may start before the one before it has finished.
    has_pdl: bool
    #: Only a vGPU may lack the virtual memory API.
    has_virtual_memory: bool = True
    #: Under MPS a graph's loop cannot have one, and a process may not get all the SMs.
    has_cooperative_launch: bool = True

    @classmethod
    def of(cls, arch: int, sm_count: int | None = None, max_cluster: int = LARGE_CLUSTER) -> Target:
        """The default `sm_count` is a usual card's, of this architecture or the nearest."""
        nearest = min(_USUAL_SM_COUNTS, key=lambda known: abs(known - arch))
        most = 1 if arch < 90 else LARGE_CLUSTER if arch in _LARGE_CLUSTERS else PORTABLE_CLUSTER
        max_cluster = min(max_cluster, most)
        return cls(
            arch,
            sm_count or _USUAL_SM_COUNTS[nearest],
            _SHARED_KIB.get(arch, 99) << 10,
            min(max_cluster, PORTABLE_CLUSTER),
            max_cluster,
            has_cp_async=arch >= 80,
            has_wgmma=arch == 90,
            has_tcgen05=100 <= arch < 120,
            has_tma=arch >= 90,
            has_fp8=arch >= 89,
            has_pdl=arch >= 90,
        )

    @property
    def name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def tensor_core_dtypes(self) -> tuple[dtypes.DType, ...]:
        return (dtypes.bfloat16, dtypes.float16) if self.has_cp_async else (dtypes.float16,)

    @property
    def enough_blocks(self) -> int:
        """So many nearly fill the SMs. Larger tiles gain more than a few idle SMs lose."""
        return max(self.sm_count * 8 // 11, 1)

    def check_launch(self, name: str, threads: int, shared_bytes: int, cluster: int) -> None:
        for asked, limit, what in (
            (threads, MAX_THREADS, "threads in a block"),
            (shared_bytes, self.smem_per_block, "bytes of shared memory"),
            (cluster, self.max_large_cluster, "blocks in a cluster"),
        ):
            if asked > limit:
                raise CompileError(
                    f"the kernel {name} needs {asked} {what}, and {self.name} has {limit}"
                )
