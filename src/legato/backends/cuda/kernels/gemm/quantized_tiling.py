"""The quantised GEMM's tilings, and the model of their times by which bind chooses one."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from legato.backends.cuda.kernels.common.tiles import ATOM_BYTES
from legato.backends.cuda.target import Target
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType

# For the mbarriers, and what the driver keeps for each block.
_SPARE_BYTES, _RESERVED_BYTES = 256, 1024
# The steps of x that a ring has room for. Each is freed late, so fewer would leave none in flight.
_MIN_X_STEPS, _MAX_X_STAGES, _MAX_STAGES = 5, 6, 4
# In nanoseconds: a wave's start and end, and what each split of K adds.
_WAVE, _SPLIT = 3000, 150


@dataclass(frozen=True)
class Problem:
    m: Size
    #: With `paired`, of each half.
    n: int
    k: int
    #: The most weights in 128 bytes.
    stage_k: int
    staged: DType
    paired: bool
    transposed_result: bool

    @property
    def stages(self) -> int:
        return -(-self.k // self.stage_k)


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    has_wgmma: bool
    #: The blocks of a cluster.
    k_splits: int = 1

    @property
    def threads(self) -> int:
        """On Hopper two more warps copy. The largest tile takes its registers from four."""
        return 256 + self.has_wgmma * (128 if self.m > 128 else 64)

    @property
    def blocks_per_sm(self) -> int:
        return 2 if self.has_wgmma and self.m <= 64 else 1

    @property
    def x_steps(self) -> int:
        """The steps of 64 in a stage of x. With few rows, a barrier each costs too much."""
        return min(max(128 // self.m, 1), 4)

    def staged(self, problem: Problem) -> DType:
        is_summed = self.k_splits > 1 or (not self.has_wgmma and self.n < 256)
        return dtypes.float32 if is_summed else problem.staged

    def _room(self, target: Target) -> int:
        each = (target.smem_per_block + _RESERVED_BYTES) // self.blocks_per_sm
        return each - _RESERVED_BYTES - _SPARE_BYTES

    def _rings(self, problem: Problem, target: Target) -> dict[str, tuple[int, int]]:
        """The stages of each, and the bytes of one."""
        room, weights = self._room(target), self.n * ATOM_BYTES
        if not self.has_wgmma:
            both = weights + 2 * self.m * problem.stage_k
            return {"STAGES": (min(room // both, _MAX_STAGES), both)}
        x, own = self.m * ATOM_BYTES, -(-problem.stages // self.k_splits)
        w_stages = min(
            (room - max(_MIN_X_STEPS, 3 * self.x_steps) * x) // weights, _MAX_STAGES, own
        )
        x *= self.x_steps
        x_stages = min((room - w_stages * weights) // x, _MAX_X_STAGES)
        return {"W_STAGES": (w_stages, weights), "X_STAGES": (x_stages, x)}

    def stages(self, problem: Problem, target: Target) -> dict[str, int]:
        return {name: count for name, (count, _) in self._rings(problem, target).items()}

    def shared_bytes(self, problem: Problem, target: Target) -> int:
        rings = sum(count * nbytes for count, nbytes in self._rings(problem, target).values())
        padding = 8 * (self.n if problem.transposed_result else self.m)
        staging = (self.m * self.n + padding) * self.staged(problem).itemsize
        return max(rings, staging) + _SPARE_BYTES

    def fits(self, problem: Problem, target: Target) -> bool:
        has_room = self.shared_bytes(problem, target) <= self._room(target) + _SPARE_BYTES
        is_pipelined = self.has_wgmma or self.stages(problem, target)["STAGES"] > 1
        return has_room and is_pipelined and self.k_splits <= problem.stages

    def blocks(self, problem: Problem) -> Size:
        across = -(-problem.n // (self.n >> problem.paired))
        return dim.ceildiv(problem.m, self.m) * across * self.k_splits

    def time(self, problem: Problem, target: Target) -> Size:
        """In nanoseconds."""
        # The SMs come in groups, whose remainders larger clusters cannot use.
        sms = target.sm_count if self.k_splits <= 2 else max(target.sm_count * 10 // 11, 1)
        tiles = dim.ceildiv(self.blocks(problem), sms)
        steps = -(-problem.stages // self.k_splits) * problem.stage_k // 64
        # A step of 64 is bound by its MMAs, by dequantising, or by reading x. A block that has an
        # SM to itself hides less of its latency.
        if self.has_wgmma:
            shared, alone = max(self.m * 5 // 2, 70 + self.m), max(self.m * 5 // 2, 140 + self.m)
        else:
            shared = alone = max(self.n * (32 + self.m) // 24, 3 * self.m + self.n // 2)
        ends = _WAVE + 10 * self.m + (self.k_splits > 1) * (self.k_splits * _SPLIT + 20 * self.m)
        waves = dim.ceildiv(tiles, self.blocks_per_sm)
        return dim.maximum(tiles * shared, alone) * steps + waves * ends


def _candidates(m: int, target: Target) -> Iterator[Tiling]:
    if target.has_wgmma:
        yield from (Tiling(m, 128, True, n) for n in range(1, target.max_cluster + 1))
    else:
        sizes = ((rows, n) for rows in (16, 32, 64) for n in (256, 128, 64, 32) if rows <= m)
        yield from (Tiling(rows, n, False) for rows, n in sizes)


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem, target: Target) -> tuple[Tiling, ...]:
    """The quickest at each of a few numbers of rows that `problem` may have."""
    fewest, most = dim.bounds(problem.m)
    usual = (32, 128, 2048) if most > 256 else (16,) if most <= 16 else (most // 2, most)
    samples = dict.fromkeys(int(max(min(m, most), fewest, 1)) for m in usual)

    def best(rows: int) -> Tiling:
        tilings = (x for m in (16, 32, 64, 128, 256) for x in _candidates(m, target))
        fitting = (x for x in tilings if x.fits(problem, target))
        return min(fitting, key=lambda x: int(x.time(replace(problem, m=rows), target)))

    return tuple(dict.fromkeys(map(best, samples)))
