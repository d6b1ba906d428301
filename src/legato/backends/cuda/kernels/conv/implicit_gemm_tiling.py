"""The tiles and split-K of the implicit GEMM."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.kernels.conv.geometry import Geometry
from legato.backends.cuda.target import Target
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim, dtypes
from legato.ir.dim import Size

#: The channels that BF16x6 copies at once, and that a wgrad keeps together if its taps are last.
OCTET = 8
# The least work for each block of a cluster.
_MIN_STEPS = 4
_K_SPLITS = (1, 2, 4, 8)
# From so many steps, one wave of small tiles is bound by reading L2, and split-K's sum costs less.
_LONG_STEPS = 32
# Clusters of four can fill only this share of the SMs with a block each.
_FILLED_BY_FOURS = 0.91
# With few rows latency sets the time, so a block fetches up to this many steps at once.
_MAX_STAGES = 6
# BF16x6 has two stages of three planes each, their mbarriers and a flag.
_BF16X6_PLANES = 6
_BARRIER_BYTES = 48
_BF16X6_K = 64
# Its warpgroups and columns, and the cycles of a busy SM for a step of each.
_BF16X6_STEP = {(2, 128): 4500, (2, 96): 3900, (2, 64): 2900, (1, 64): 1700, (1, 32): 1250}
# The cycles of a step with an SM to itself, of a block's start and end, and of its split-K sum.
_BF16X6_LATENCY = 2600
_BLOCK_CYCLES = 6000
_SPLIT_CYCLES = 3000


class Tiling(NamedTuple):
    warpgroups: int
    columns: int
    stages: int
    #: Split-K: the blocks of a cluster that share a tile's sum.
    k_splits: int = 1
    #: Whether an MMA runs on into the next step, for a block that has an SM to itself.
    lag: int = 0
    #: It uses a multiple of so many of its columns.
    grain: int = 1

    @property
    def rows(self) -> int:
        return self.warpgroups * tiles.WARPGROUP_ROWS

    def shared_bytes(self, bf16x6: bool) -> int:
        stage = (self.rows + self.columns) * tiles.ATOM_BYTES
        ring = _BF16X6_PLANES * stage + _BARRIER_BYTES if bf16x6 else self.stages * stage
        return max(ring, tiles.staging_bytes(self.warpgroups, self.columns))

    def blocks(self, conv: Geometry) -> Size:
        m, n = conv.rows, conv.out_channels
        if conv.pieces:
            m, n = conv.out_channels, conv.taps * conv.channels
        tiled = dim.ceildiv(m, self.rows) * -(-n // (self.columns - self.columns % self.grain))
        return tiled * conv.groups * (conv.pieces or conv.phases) * self.k_splits


def _bf16x6_cycles(tiling: Tiling, conv: Geometry, target: Target) -> float:
    k = (
        estimate(conv.rows) / conv.pieces
        if conv.pieces
        else conv.taps * conv.channels / conv.phases
    )
    steps = -(-k // (_BF16X6_K * tiling.k_splits))
    # A cluster lies within one GPC, which leaves some SMs of each idle.
    sms = target.sm_count - (tiling.k_splits > 2) * target.sm_count // 11
    each = -(-estimate(tiling.blocks(conv)) // (sms if conv.is_fixed else 1))
    waves = -(-each // (target.smem_per_block // tiling.shared_bytes(True)))
    step = max(each * _BF16X6_STEP[tiling[:2]], waves * _BF16X6_LATENCY)
    return steps * step + waves * (_BLOCK_CYCLES + _SPLIT_CYCLES * (tiling.k_splits > 1))


def _bf16x6_tiling(conv: Geometry, target: Target, grain: int = 1) -> Tiling:
    """For dynamic sizes, the one for a result that fills the device."""
    splits = (n for n in _K_SPLITS if n <= (target.max_cluster if conv.is_fixed else 1))
    # A wgrad copies its columns by whole swizzle atoms.
    shapes = (
        x for x in _BF16X6_STEP if not conv.pieces or (x[1] % _BF16X6_K == 0 and x[1] >= grain)
    )
    tilings = (Tiling(*shape, 3, n, grain=grain) for n, shape in itertools.product(splits, shapes))
    return min(tilings, key=lambda tiling: _bf16x6_cycles(tiling, conv, target))


def for_fprop(conv: Geometry, bf16x6: bool, target: Target) -> list[Tiling]:
    """From the tiling for the most rows to that for the fewest, most split."""
    if bf16x6 and conv.is_fixed:
        return [_bf16x6_tiling(conv, target)]
    tilings = list(_fprop_tilings(conv, bf16x6, target))
    if conv.is_fixed:
        return tilings
    # Each would be one more kernel to compile.
    first = _bf16x6_tiling(conv, target) if bf16x6 else tilings[0]
    return [first, next((x for x in tilings if x.k_splits == 4), tilings[-1])]


def _fprop_tilings(conv: Geometry, bf16x6: bool, target: Target) -> Iterator[Tiling]:
    out_channels, is_16_bit = conv.out_channels, dtypes.is_half(conv.dtype)
    row_bytes = conv.taps * conv.channels * (2 if bf16x6 else conv.dtype.itemsize)
    steps = -(-row_bytes // (conv.phases * tiles.ATOM_BYTES))
    narrow = 32 if out_channels <= 32 else 64
    if is_16_bit and target.has_wgmma and out_channels % 256 == 0 and steps > 8:
        yield Tiling(2, 256, 4, lag=1)
    if is_16_bit:
        if -out_channels % 96 < min(-out_channels % 128, -out_channels % 64 + 1):
            yield Tiling(2, 96, 3)
        elif -out_channels % 128 <= out_channels // 4:
            yield Tiling(2, 128, 3)
    yield Tiling(2, narrow, 3)
    if is_16_bit and conv.is_fixed and steps >= _LONG_STEPS and target.max_cluster >= 4:
        wide, paired = Tiling(2, 128, 4, 4), Tiling(1, narrow, 4, 2)
        if out_channels % 128 == 0 and int(wide.blocks(conv)) <= _FILLED_BY_FOURS * target.sm_count:
            yield wide
        if int(paired.blocks(conv)) < 3 * target.sm_count:
            yield paired
    for splits in _K_SPLITS:
        if splits == 1 or splits <= min(target.max_cluster, steps // _MIN_STEPS):
            yield Tiling(1, narrow, min(max(-(-steps // splits), 2), _MAX_STAGES), splits)


def for_wgrad(conv: Geometry, bf16x6: bool, taps_last: bool, target: Target) -> Tiling:
    grain = OCTET * conv.taps if taps_last else 1
    if bf16x6:
        return _bf16x6_tiling(conv, target, grain)
    columns = 128 if conv.taps * conv.channels > 64 else 64
    wide = Tiling(1 + (conv.out_channels > 64), columns, 3, grain=grain)
    if dtypes.is_half(conv.dtype) and int(wide.blocks(conv)) >= target.enough_blocks:
        return wide
    return Tiling(1, 64 if grain <= 64 else 128, 3, grain=grain)
