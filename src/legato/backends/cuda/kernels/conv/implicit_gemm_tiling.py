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
# What `nanoseconds` is fitted to: 16-bit sums of at least so many steps, in tiles of these
# warpgroups, columns, stages and lag, with up to so many splits.
_MIN_TIMED_STEPS = 6
_TIMED = {
    (2, 256, 4, 1): 8,
    (2, 192, 5, 1): 4,
    (2, 128, 6, 1): 8,
    (2, 128, 3, 0): 4,
    (2, 64, 3, 0): 2,
    (1, 128, 4, 0): 4,
    (1, 64, 6, 0): 8,
    (1, 64, 4, 0): 2,
}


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


def _busiest_sm(tiling: Tiling, conv: Geometry, bf16x6: bool, target: Target) -> tuple[int, int]:
    """Its blocks, and the waves in which it runs them."""
    # A cluster lies within one GPC, which leaves some SMs of each idle.
    sms = target.sm_count - (tiling.k_splits > 2) * target.sm_count // 11
    each = -(-estimate(tiling.blocks(conv)) // (sms if conv.is_fixed else 1))
    return each, -(-each // (target.smem_per_block // tiling.shared_bytes(bf16x6)))


def steps_of(conv: Geometry, itemsize: int = 2) -> int:
    """The K steps of an fprop's or a dgrad's tile."""
    return -(-conv.taps * conv.channels * itemsize // (conv.phases * tiles.ATOM_BYTES))


def is_timed(conv: Geometry, target: Target) -> bool:
    """Whether `nanoseconds` chooses its tiling."""
    is_known = conv.out_channels % 64 == 0 and steps_of(conv) >= _MIN_TIMED_STEPS
    return conv.is_fixed and is_known and dtypes.is_half(conv.dtype) and target.has_wgmma


def nanoseconds(tiling: Tiling, conv: Geometry, target: Target) -> float:
    """The terms are fitted to 52 shapes on an H100. Its choice is 3% from the best, on average."""
    each, waves = _busiest_sm(tiling, conv, False, target)
    all_rows, area, splits = estimate(conv.rows), tiling.rows * tiling.columns, tiling.k_splits
    rows = all_rows / max(-(-all_rows // tiling.rows), 1)
    # A step multiplies, shares L2 with all the other blocks, and waits for what is in flight.
    step = each * area / 75
    step += 0.73 * estimate(tiling.blocks(conv)) / target.sm_count * (rows + tiling.columns)
    step += waves * 134 * (1 + 1 / (tiling.stages - 1 - tiling.lag))
    ending = each * rows * tiling.columns / 18
    if splits > 1:
        ending += each * rows * tiling.columns / 14 + waves * (1130 + splits * area / 35)
    return 1240 + -(-steps_of(conv) // splits) * step + ending


def _timed_tilings(conv: Geometry, target: Target) -> Iterator[Tiling]:
    for ((warpgroups, columns, stages, lag), most), n in itertools.product(
        _TIMED.items(), _K_SPLITS
    ):
        can_split = n == 1 or n <= min(most, target.max_cluster, steps_of(conv) // (_MIN_STEPS - 1))
        if can_split and (conv.out_channels % columns == 0 or columns == 128):
            yield Tiling(warpgroups, columns, stages, n, lag)


def _bf16x6_cycles(tiling: Tiling, conv: Geometry, target: Target) -> float:
    k = (
        estimate(conv.rows) / conv.pieces
        if conv.pieces
        else conv.taps * conv.channels / conv.phases
    )
    steps = -(-k // (_BF16X6_K * tiling.k_splits))
    each, waves = _busiest_sm(tiling, conv, True, target)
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
    if is_timed(conv, target):
        return [min(_timed_tilings(conv, target), key=lambda x: nanoseconds(x, conv, target))]
    tilings = list(_fprop_tilings(conv, bf16x6, target))
    if conv.is_fixed:
        return tilings
    # Each would be one more kernel to compile.
    first = _bf16x6_tiling(conv, target) if bf16x6 else tilings[0]
    return [first, next((x for x in tilings if x.k_splits == 4), tilings[-1])]


def _fprop_tilings(conv: Geometry, bf16x6: bool, target: Target) -> Iterator[Tiling]:
    out_channels, is_16_bit = conv.out_channels, dtypes.is_half(conv.dtype)
    steps = steps_of(conv, 2 if bf16x6 else conv.dtype.itemsize)
    narrow = 32 if out_channels <= 32 else 64
    if is_16_bit and target.has_wgmma and out_channels % 256 == 0 and steps > 8:
        yield Tiling(2, 256, 4, lag=1)
    if is_16_bit:
        if -out_channels % 96 < min(-out_channels % 128, -out_channels % 64 + 1):
            yield Tiling(2, 96, 3)
        elif -out_channels % 128 <= out_channels // 4:
            yield Tiling(2, 128, 3)
    yield Tiling(2, narrow, 3)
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
