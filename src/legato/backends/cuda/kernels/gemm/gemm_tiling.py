"""The GEMM's tilings, and the model of their times by which bind chooses one."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from legato.backends.cuda.kernels.common.tiles import ATOM_BYTES, WARPGROUP_ROWS, WARPGROUP_THREADS
from legato.backends.cuda.kernels.gemm.gemm_epilogue import MIN_WIDTH
from legato.backends.cuda.target import Target
from legato.compiler.fusion.cost_model import typical_sizes
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType

BLOCK_K = 64
_MIN_STAGES, _MAX_STAGES = 3, 8
# With the producer's they are two warpgroups. The registers that FP8's second level of sums needs
# in a tile of more elements than this leave room for only one.
_EPILOGUE_WARPS, _FEW_EPILOGUE_WARPS, _SMALL_FP8_TILE = 7, 3, 128 * 128
# A wider FP8 tile is multiplied in halves.
_MAX_WHOLE_MMA = 192
# For the biases and the mbarriers, and what the driver keeps for each block.
_SPARE_BYTES = 2304
_RESERVED_BYTES = 1024
# In nanoseconds: any launch, from asking for a stage to freeing it, and what a further wave, each
# pair of splits, the epilogue's own warps and a multicast's barriers add.
_LAUNCH, _LATENCY, _WAVE, _SPLIT, _PERSISTENT, _MULTICAST = 2000, 900, 1500, 35, 700, 860
# Storing the ends of a ragged row takes a persistent block so many.
_ROW_ENDS = 13
# Each variant of a GEMM with dynamic sizes is one more kernel to compile, so it must pay.
_MAX_VARIANTS, _MIN_GAIN = 3, 0.97
_SAMPLES, _MAX_SAMPLED_TERMS = 16, 1 << 40


@dataclass(frozen=True)
class Problem:
    batch: Size
    m: Size
    #: With `paired`, of each half.
    n: Size
    k: Size
    staged: DType = dtypes.float16
    paired: bool = False
    transposed_result: bool = False
    #: A tile's columns, or each half's, are a multiple of this.
    grain: int = 16
    is_fp8: bool = False
    #: Whether the scales of FP8 weights change along K.
    has_groups: bool = False

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.batch, self.m, self.n, self.k

    @property
    def is_ragged(self) -> bool:
        """Whether the result's rows are known not to start on vectors, so that a tile stores the
        ends of each singly.
        """
        length = self.m if self.transposed_result else self.n
        return isinstance(length, int) and length % MIN_WIDTH != 0

    @property
    def steps(self) -> Size:
        return dim.ceildiv(self.k, BLOCK_K << self.is_fp8)


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    persistent: bool = False
    #: The blocks of a cluster that share the weights, or that split K.
    multicast: int = 1
    k_splits: int = 1
    blocks_per_sm: int = 1
    epilogue_warps: int = _EPILOGUE_WARPS
    #: Whether a stage has two slots of scales beside it.
    has_scales: bool = False

    @property
    def warpgroups(self) -> int:
        return min(self.m // WARPGROUP_ROWS, 2)

    @property
    def threads(self) -> int:
        return self.warpgroups * WARPGROUP_THREADS + 32 * (
            1 + self.epilogue_warps * self.persistent
        )

    @property
    def cluster(self) -> int:
        return self.multicast * self.k_splits

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * ATOM_BYTES

    @property
    def scale_bytes(self) -> int:
        return self.has_scales * 2 * self.n * dtypes.float32.itemsize

    def staged(self, problem: Problem) -> DType:
        return dtypes.float32 if self.k_splits > 1 else problem.staged

    def staging_bytes(self, problem: Problem) -> int:
        padding = 8 * (self.n if problem.transposed_result else self.m)
        return (self.m * self.n + padding) * self.staged(problem).itemsize

    def max_stages(self, problem: Problem, target: Target) -> int:
        """As many as fit, or 0 if the tiling does not."""
        room = (target.smem_per_block + _RESERVED_BYTES) // self.blocks_per_sm
        room -= _RESERVED_BYTES + _SPARE_BYTES + self.staging_bytes(problem)
        ring = room if self.persistent else room + self.staging_bytes(problem)
        most = min(ring // (self.stage_bytes + self.scale_bytes), _MAX_STAGES)
        return most if room >= most * self.scale_bytes and most >= _MIN_STAGES else 0

    def stages(self, problem: Problem, target: Target) -> int:
        most, steps = self.max_stages(problem, target), dim.ceildiv(problem.steps, self.k_splits)
        return most if self.persistent or not isinstance(steps, int) else max(min(most, steps), 2)

    def shared_bytes(self, problem: Problem, target: Target) -> int:
        stages = self.stages(problem, target)
        parts = stages * self.stage_bytes, self.staging_bytes(problem)
        spare = stages * self.scale_bytes + _SPARE_BYTES
        return (sum(parts) if self.persistent else max(parts)) + spare

    def tiles(self, problem: Problem) -> Size:
        """With each split, and each block of a multicast, counted as one."""
        down = dim.ceildiv(problem.m, self.m * self.multicast)
        across = dim.ceildiv(problem.n, self.n >> problem.paired)
        return problem.batch * down * across * self.cluster

    def blocks(self, problem: Problem, target: Target) -> Size:
        most = target.sm_count // self.cluster * self.cluster
        return dim.minimum(self.tiles(problem), most) if self.persistent else self.tiles(problem)

    def time(self, problem: Problem, target: Target) -> Size:
        """In nanoseconds, less the launch. The terms are fitted to 120 shapes on an H200."""
        rows = dim.minimum(problem.m, self.m)
        # The SMs come in groups, whose remainders larger clusters cannot use.
        sms = target.sm_count if self.cluster <= 2 else max(target.sm_count * 10 // 11, 1)
        # Blocks that can share an SM may do so while others are idle.
        tiles = dim.maximum(dim.ceildiv(self.tiles(problem), sms), self.blocks_per_sm)
        # A step multiplies or waits for its operands, and shares L2 with the other SMs.
        step = dim.maximum(self.m * self.n // 62, (rows + self.n) * 7 // 10)
        step += (rows + self.n // self.multicast) * 4 // 7
        in_flight = self.max_stages(problem, target) * self.blocks_per_sm
        step = dim.maximum(step + (self.blocks_per_sm - 1) * step // 8, _LATENCY // in_flight)
        each = dim.ceildiv(problem.steps, self.k_splits) * step + rows * (self.n // 16) // 3
        if self.k_splits > 1:
            each += rows * (self.n * 3 // 10) + self.k_splits**2 * _SPLIT
        if problem.is_ragged:
            # A persistent block's stores run beside its next tile, but on fewer warps.
            stores = rows * (_ROW_ENDS + self.n // 8)
            in_turn = each + stores // (2 * self.blocks_per_sm * self.k_splits)
            each = dim.maximum(each, stores) if self.persistent else in_turn
        if self.persistent:
            return tiles * each + _PERSISTENT + (self.multicast > 1) * _MULTICAST
        return tiles * each + (dim.ceildiv(tiles, self.blocks_per_sm) - 1) * _WAVE


def _candidates(target: Target) -> Iterator[Tiling]:
    if not target.has_wgmma:
        yield from (Tiling(128, 128), Tiling(64, 128), Tiling(64, 64))
        return
    widths = 256, 224, 192, 176, 160, 144, 128, 112, 96, 64
    for (m, n), multicast in itertools.product([*((128, n) for n in widths), (256, 128)], (2, 1)):
        yield Tiling(m, n, persistent=True, multicast=multicast)
    yield from (Tiling(128, n) for n in widths if n > 128)
    for m, n in itertools.product((64, 128), (128, 112, 96, 64, 32)):
        yield from (Tiling(m, n, k_splits=k_splits) for k_splits in (1, 2, 4, 8))
        yield Tiling(m, n, blocks_per_sm=2)


def _fp8_candidates(problem: Problem, target: Target) -> Iterator[Tiling]:
    for tiling in _candidates(target):
        # Other widths cross a checkpoint's blocks of scales, or have halves that are slow.
        if tiling.n.bit_count() > 1 and (problem.has_groups or tiling.n > _MAX_WHOLE_MMA):
            continue
        scaled = replace(tiling, has_scales=target.has_wgmma)
        if tiling.m * tiling.n * tiling.blocks_per_sm <= _SMALL_FP8_TILE:
            if tiling.blocks_per_sm == 1 or tiling.warpgroups == 1:
                yield scaled
        elif tiling.persistent:
            yield replace(scaled, epilogue_warps=_FEW_EPILOGUE_WARPS)


def _fits(tiling: Tiling, problem: Problem, target: Target) -> bool:
    is_whole = tiling.n % (problem.grain << problem.paired) == 0
    has_room = tiling.cluster <= target.max_cluster and tiling.max_stages(problem, target) > 0
    return is_whole and has_room


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem, target: Target) -> tuple[Tiling, ...]:
    """The quickest tiling or, for dynamic sizes, a few that together are quick at any."""
    candidates = _fp8_candidates(problem, target) if problem.is_fp8 else _candidates(target)
    tilings = [tiling for tiling in candidates if _fits(tiling, problem, target)]
    samples = _samples(problem)
    times = np.array([[_LAUNCH + x.time(sample, target) for sample in samples] for x in tilings])
    losses = (times / times.min(0)) ** 2

    def with_best(chosen: list[int]) -> list[int]:
        least = losses[chosen].min(0, initial=np.inf)
        return [*chosen, int(np.minimum(losses, least).sum(1).argmin())]

    chosen = with_best([])
    for _ in range(_MAX_VARIANTS - 1):
        more = with_best(chosen)
        # The earlier ones were compromises, so each is chosen again beside the others.
        for _ in range(2 * len(more)):
            more = with_best(more[1:])
        if losses[more].min(0).sum() < _MIN_GAIN * losses[chosen].min(0).sum():
            chosen = more
    return tuple(tilings[number] for number in chosen)


def _samples(problem: Problem) -> list[Problem]:
    """`problem` at a range of its dynamic sizes."""
    found: dict[Problem, None] = {}
    for power in range(_SAMPLES):
        # The base is not 2, whose powers fill the tiles better than most sizes do.
        values = typical_sizes(problem.sizes, round(2.1**power))
        batch, m, n, k = (max(dim.evaluate(size, values), 1) for size in problem.sizes)
        if not found or batch * m * n * k <= _MAX_SAMPLED_TERMS:
            found[replace(problem, batch=batch, m=m, n=n, k=k)] = None
    return list(found)
