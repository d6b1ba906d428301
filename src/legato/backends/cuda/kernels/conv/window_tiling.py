"""The tiles and rings of the convolution that keeps a window of its input."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import dataclass

from legato.backends.cuda.codegen.kernel import SMEM_ALIGNMENT
from legato.backends.cuda.kernels.common.tiles import ATOM_BYTES, WARPGROUP_ROWS
from legato.backends.cuda.kernels.conv.geometry import UNIT_AXIS, Axis, Geometry
from legato.backends.cuda.target import Target
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim
from legato.ir.dim import Size

#: One team's epilogue overlaps the other's MMAs, which gains more than larger tiles do.
TEAMS = 2
#: The warpgroups of a team.
CONSUMERS = 2
#: The channels of a window.
CHUNK = 64
# What a box of TMA may span along an axis, and the period of the swizzle in rows.
_MAX_BOX = 256
_SWIZZLE_ROWS = 8
# A warpgroup's staged results: its rows, with their padding, of the columns in a slice.
_STAGED_ROWS = 72
_SLICES = (32, 40, 24, 16)
_BARRIER_BYTES = 512
_MAX_STAGES = 8
_MAX_RESIDENT_STAGES = 24
# Resident filters are worth idling one SM in so many, as all would read the same lines of L2.
_MAX_IDLE_SHARE = 32
# How much slower a tile is whose stores lie a stride apart.
_SCATTER_COST = 2
# A row of a tile costs as much as so many of a window.
_ROW_COST = 4
# The columns and slabs that leave registers for an epilogue.
_SHAPES = (
    *((columns, slabs) for columns in (16, 32, 48, 64) for slabs in (2, 1)),
    *((columns, 1) for columns in (80, 96, 128)),
)


def _shared_taps(axis: Axis) -> int:
    """The most that share a window."""
    return -(-axis.taps * math.gcd(axis.stride, axis.dilation) // axis.stride)


def _reach(axis: Axis) -> int:
    """How far they shift it."""
    return (_shared_taps(axis) - 1) * axis.dilation // math.gcd(axis.stride, axis.dilation)


@dataclass(frozen=True)
class Tiling:
    #: With two axes.
    conv: Geometry
    target: Target
    across: bool
    columns: int
    slabs: int
    #: The phases in a tile.
    members: int

    @property
    def is_plane(self) -> bool:
        return self.conv.axes[0] is not UNIT_AXIS

    @property
    def rows(self) -> int:
        return CONSUMERS * WARPGROUP_ROWS * self.slabs

    @property
    def slice(self) -> int:
        """The columns that are staged at once, or 0 if none suits."""
        if self.across:
            return next((n for n in _SLICES if self.columns % n == 0 == n % self.members), 0)
        whole = self.columns % (_SWIZZLE_ROWS * self.members) == 0
        return math.gcd(self.columns, _SLICES[0]) * whole

    @functools.cached_property
    def axes(self) -> tuple[Axis, Axis]:
        """As the kernel is told of them."""
        (down, axis), n = self.conv.axes, self.members
        return down, axis._replace(
            taps=axis.taps // n, stride=axis.stride // n, before=axis.before // n
        )

    @property
    def skipped(self) -> int:
        return self.conv.axes[1].before % self.members

    @property
    def steps(self) -> tuple[int, ...]:
        """From one input of a window to the next."""
        return tuple(1 if self.conv.transposed else axis.stride for axis in self.axes)

    @property
    def cells(self) -> tuple[Size, ...]:
        """The results of a phase."""
        ends = zip(self.conv.axes, (0, self.skipped), strict=True)
        return tuple(
            dim.ceildiv(axis.positions + skipped, axis.stride if self.conv.transposed else 1)
            for axis, skipped in ends
        )

    @functools.cached_property
    def extent(self) -> tuple[int, int] | None:
        """The height and width that take few tiles and small windows, if any has a box."""
        if not self.is_plane:
            return 1, self.rows
        (high, wide), reaches = map(estimate, self.cells), [*map(_reach, self.axes)]
        tallest, widest = (_MAX_BOX // s - r for s, r in zip(self.steps, reaches, strict=True))
        widths = range(1, min(self.rows, widest) + 1) if tallest > 0 else ()
        extents = ((min((self.rows - w) // (w + reaches[1]) + 1, tallest), w) for w in widths)

        def cost(extent: tuple[int, int]) -> int:
            inputs = math.prod(map(operator.add, extent, reaches))
            return -(-high // extent[0]) * -(-wide // extent[1]) * (_ROW_COST * self.rows + inputs)

        return min(extents, key=cost, default=None)

    @property
    def box(self) -> tuple[int, int, int]:
        """How many make a window, and the lines of each and their length."""
        assert self.extent
        lines, pitch = (n + _reach(axis) for n, axis in zip(self.extent, self.axes, strict=True))
        if self.is_plane:
            return 1, lines, pitch
        count = -(-pitch // (_MAX_BOX // self.steps[1] // _SWIZZLE_ROWS * _SWIZZLE_ROWS))
        return count, 1, -(-pitch // (_SWIZZLE_ROWS * count)) * _SWIZZLE_ROWS

    @functools.cached_property
    def window_rows(self) -> int:
        read = self.rows + _reach(self.axes[0]) * self.box[2] + _reach(self.axes[1])
        return -(-max(read, math.prod(self.box)) // _SWIZZLE_ROWS) * _SWIZZLE_ROWS

    @functools.cached_property
    def staging_bytes(self) -> int:
        return -(-_STAGED_ROWS * 4 * self.slice // SMEM_ALIGNMENT) * SMEM_ALIGNMENT

    def shared_bytes(self, windows: int, filters: int) -> int:
        rings = (windows * self.window_rows + filters * self.columns) * ATOM_BYTES
        return TEAMS * (rings + CONSUMERS * self.staging_bytes + _BARRIER_BYTES)

    def _fits(self, windows: int, filters: int) -> bool:
        return self.shared_bytes(windows, filters) <= self.target.smem_per_block

    @property
    def abreast(self) -> int:
        """The tiles that have the same rows."""
        conv = self.conv
        tiled = -(-conv.out_channels * self.members // self.columns)
        return conv.phases // self.members * conv.groups * tiled

    @functools.cached_property
    def resident_stages(self) -> int:
        """The filters' ring if they can stay in it, for which a team keeps to its columns. Or 0."""
        steps = -(-self.conv.channels // CHUNK) * self.conv.taps // self.members
        fits = steps <= _MAX_RESIDENT_STAGES and self._fits(2, steps)
        busy = self.target.sm_count % self.abreast * _MAX_IDLE_SHARE <= self.target.sm_count
        return steps * (fits and busy and self.members == self.conv.phases)

    @functools.cached_property
    def stages(self) -> tuple[int, int] | None:
        """Of the two rings, if they fit: those that let both producers run furthest ahead."""
        taps = math.prod(map(_shared_taps, self.axes))
        filters = [self.resident_stages] if self.resident_stages else range(2, _MAX_STAGES + 1)
        fitting = (x for x in itertools.product(range(2, _MAX_STAGES), filters) if self._fits(*x))
        return max(fitting, key=lambda x: (min(x[0] * taps, x[1]), x[0]), default=None)

    @property
    def row_tiles(self) -> Size:
        assert self.extent
        return self.conv.batch * dim.product(map(dim.ceildiv, self.cells, self.extent))

    @property
    def tiles(self) -> Size:
        return self.row_tiles * self.abreast

    @property
    def blocks(self) -> Size:
        sms = self.target.sm_count
        return dim.minimum(self.tiles, sms - sms % self.abreast if self.resident_stages else sms)

    def cost(self) -> float:
        """The work of the busiest SM. Each step has an overhead, and so has each slab of it."""
        conv = self.conv
        each = -(-estimate(self.tiles) // (self.target.sm_count if conv.is_fixed else 1))
        scattered = self.across and self.members < conv.phases
        step = self.slabs * (self.columns + 24) + (0 if self.resident_stages else 16)
        return max(each, 1.25) * step * (_SCATTER_COST if scattered else 1)

    def nanoseconds(self, steps: int) -> float:
        """For one axis, and `steps` for each tile. It is fitted with the implicit GEMM's time."""
        waves = estimate(self.tiles) / self.target.sm_count
        each, inputs = math.ceil(waves), self.window_rows / _shared_taps(self.axes[1])
        loaded = inputs + (0 if self.resident_stages else self.columns)
        multiplying = 2.12 * each * self.slabs * (self.columns + 24)
        step = math.hypot(multiplying, 0.875 * waves * loaded + 1.58 * each * inputs)
        return 1820 + steps * step + 4.2 * each * self.slabs * self.columns


def choose(conv: Geometry, target: Target, across: bool) -> Tiling | None:
    tilings = (
        Tiling(conv, target, across, *shape, members)
        for members in dict.fromkeys([1, conv.phases if conv.has_like_phases else 1])
        for shape in _SHAPES
    )
    return min(
        (x for x in tilings if x.slice and x.extent and x.stages), key=Tiling.cost, default=None
    )
