"""The GEMM's tilings, and the model of their times by which bind chooses one."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from legato.backends.cuda.kernels.common.tiles import ATOM_BYTES, WARPGROUP_ROWS, WARPGROUP_THREADS
from legato.backends.cuda.target import Target
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType

BLOCK_K = 64
_MAX_STAGES = 8
# With the producer's they are two warpgroups.
_EPILOGUE_WARPS = 7
# For the biases and the mbarriers, and what the driver keeps for each block.
_SPARE_BYTES = 2304
_RESERVED_BYTES = 1024
# Each variant of a GEMM with dynamic sizes is one more kernel to compile.
_MAX_VARIANTS = 3
_SAMPLED_SIZES = (1, 4, 16, 48, 128, 300, 750, 2000, 5000, 16000)


@dataclass(frozen=True)
class Problem:
    batch: Size
    m: Size
    #: With `paired`, of each half.
    n: Size
    k: Size
    staged: DType = dtypes.float16
    paired: bool = False
    #: The weights are copied 64 columns at a time, as they must be if they are MN-major.
    whole_atoms: bool = False
    transposed_result: bool = False

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.batch, self.m, self.n, self.k

    @property
    def steps(self) -> Size:
        return dim.ceildiv(self.k, BLOCK_K)


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    persistent: bool = False
    #: The blocks of a cluster that share the weights, or that split K.
    multicast: int = 1
    k_splits: int = 1
    blocks_per_sm: int = 1

    @property
    def warpgroups(self) -> int:
        return min(self.m // WARPGROUP_ROWS, 2)

    @property
    def threads(self) -> int:
        return self.warpgroups * WARPGROUP_THREADS + 32 * (1 + _EPILOGUE_WARPS * self.persistent)

    @property
    def cluster(self) -> int:
        return self.multicast * self.k_splits

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * ATOM_BYTES

    def staged(self, problem: Problem) -> DType:
        return dtypes.float32 if self.k_splits > 1 else problem.staged

    def staging_bytes(self, problem: Problem) -> int:
        padding = 8 * (self.n if problem.transposed_result else self.m)
        return (self.m * self.n + padding) * self.staged(problem).itemsize

    def stages(self, problem: Problem, target: Target) -> int:
        """As many as fit and can be used, or 0 if the tiling does not fit."""
        room = (target.smem_per_block + _RESERVED_BYTES) // self.blocks_per_sm
        room -= _RESERVED_BYTES + _SPARE_BYTES + self.staging_bytes(problem)
        ring = room if self.persistent else room + self.staging_bytes(problem)
        most = min(ring // self.stage_bytes, _MAX_STAGES)
        if room < 0 or most < 3:
            return 0
        steps = dim.ceildiv(problem.steps, self.k_splits)
        return most if self.persistent or not isinstance(steps, int) else max(min(most, steps), 2)

    def shared_bytes(self, problem: Problem, target: Target) -> int:
        parts = self.stages(problem, target) * self.stage_bytes, self.staging_bytes(problem)
        return (sum(parts) if self.persistent else max(parts)) + _SPARE_BYTES

    def tiles(self, problem: Problem) -> Size:
        """With each split, and each block of a multicast, counted as one."""
        down = dim.ceildiv(problem.m, self.m * self.multicast)
        across = dim.ceildiv(problem.n, self.n >> problem.paired)
        return problem.batch * down * across * self.cluster

    def blocks(self, problem: Problem, target: Target) -> Size:
        most = target.sm_count // self.cluster * self.cluster
        return dim.minimum(self.tiles(problem), most) if self.persistent else self.tiles(problem)

    def cycles(self, problem: Problem, target: Target) -> Size:
        step = max(self.m * self.n // 32, (self.m + self.n) * 3)
        waves = dim.ceildiv(self.tiles(problem), target.sm_count)
        each = dim.ceildiv(problem.steps, self.k_splits) * step
        return waves * (each + (500 if self.persistent else 3000 + 1000 * (self.k_splits > 1)))


def _candidates(target: Target) -> Iterator[Tiling]:
    if not target.has_wgmma:
        yield from (Tiling(128, 128), Tiling(64, 128), Tiling(64, 64))
        return
    large = [*((128, n) for n in (256, 192, 160, 128, 96, 64)), (256, 128), (256, 64)]
    for (m, n), multicast in itertools.product(large, (2, 1)):
        yield Tiling(m, n, persistent=True, multicast=multicast)
    yield from (Tiling(128, n) for n in (256, 224, 192, 160))
    small = itertools.product((128, 64), (128, 96, 64, 32), (1, 2, 3, 4, 6, 8), (2, 1))
    for m, n, k_splits, blocks_per_sm in small:
        yield Tiling(m, n, k_splits=k_splits, blocks_per_sm=blocks_per_sm)


def _fits(tiling: Tiling, problem: Problem, target: Target) -> bool:
    grain = (BLOCK_K if problem.whole_atoms or not target.has_wgmma else 16) << problem.paired
    is_whole = tiling.n % grain == 0 and tiling.cluster <= target.max_cluster
    return is_whole and tiling.stages(problem, target) > 0


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem, target: Target) -> tuple[Tiling, ...]:
    """The quickest tiling or, for dynamic sizes, a few that together are quick at any."""
    tilings = [tiling for tiling in _candidates(target) if _fits(tiling, problem, target)]
    samples = list(dict.fromkeys(_sample(problem, size) for size in _SAMPLED_SIZES))
    times = {x: [int(x.cycles(sample, target)) for sample in samples] for x in tilings}
    least = [max(min(column), 1) for column in zip(*times.values(), strict=True)]

    def loss(chosen: list[Tiling]) -> float:
        return sum((min(times[x][n] for x in chosen) / best) ** 2 for n, best in enumerate(least))

    chosen: list[Tiling] = []
    for _ in range(_MAX_VARIANTS):
        more = min(([*chosen, tiling] for tiling in tilings), key=loss)
        if not chosen or loss(more) < 0.97 * loss(chosen):
            chosen = more
    return tuple(chosen)


def _sample(problem: Problem, size: int) -> Problem:
    """`problem` with about `size` for each of its dynamic sizes."""
    batch, m, n, k = (
        int(min(max(size, dim.bounds(x)[0], 1), dim.bounds(x)[1])) for x in problem.sizes
    )
    return replace(problem, batch=batch, m=m, n=n, k=k)
