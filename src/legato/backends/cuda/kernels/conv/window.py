"""The tiles and rings of the convolution that keeps a window of its input, and for what sizes."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import SMEM_ALIGNMENT, KernelSpec
from legato.backends.cuda.kernels.common.tiles import ATOM_BYTES, WARPGROUP_ROWS, WARPGROUP_THREADS
from legato.backends.cuda.kernels.conv import geometry
from legato.backends.cuda.kernels.conv.geometry import Axis, Geometry
from legato.backends.cuda.target import REGISTERS_PER_SM, Target
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.loops.index import iterate, stride

_CONSUMERS = 2
_CHUNK = 64
# Of TMA: what a box may span along an axis, and its largest step.
_MAX_BOX = 256
_MAX_STEP = 8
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
_PRODUCER_REGISTERS = 32
# One team's epilogue overlaps the other's MMAs, which gains more than one with larger tiles does.
_TEAMS = 2
# The columns and slabs that leave registers for an epilogue.
_SHAPES = (
    *((columns, slabs) for columns in (16, 32, 48, 64) for slabs in (2, 1)),
    *((columns, 1) for columns in (80, 96, 128)),
)


class _Tiling(NamedTuple):
    conv: Geometry
    target: Target
    across: bool
    columns: int
    slabs: int
    #: The phases in a tile.
    members: int

    @property
    def rows(self) -> int:
        return _CONSUMERS * WARPGROUP_ROWS * self.slabs

    @property
    def slice(self) -> int:
        """The columns that are staged at once, or 0 if none suits."""
        if self.across:
            return next((n for n in _SLICES if self.columns % n == 0 == n % self.members), 0)
        return math.gcd(self.columns, _SLICES[0]) if self.columns % (8 * self.members) == 0 else 0

    @property
    def axis(self) -> Axis:
        """As the kernel is told of it."""
        (axis,), n = self.conv.axes, self.members
        return axis._replace(taps=axis.taps // n, stride=axis.stride // n, before=axis.before // n)

    @property
    def skipped(self) -> int:
        return self.conv.axes[0].before % self.members

    @property
    def step(self) -> int:
        """From one row of a window to the next, in inputs."""
        return 1 if self.conv.transposed else self.axis.stride

    @property
    def taps(self) -> int:
        """The most that share a window."""
        axis = self.axis
        return -(-axis.taps * math.gcd(axis.stride, axis.dilation) // axis.stride)

    @property
    def boxes(self) -> tuple[int, int]:
        """How many make a window, and the rows of each, which are whole periods of the swizzle."""
        axis = self.axis
        rows = self.rows + (self.taps - 1) * axis.dilation // math.gcd(axis.stride, axis.dilation)
        count = -(-rows // (_MAX_BOX // self.step // 8 * 8))
        return count, -(-rows // (8 * count)) * 8

    @property
    def staging_bytes(self) -> int:
        return -(-_STAGED_ROWS * 4 * self.slice // SMEM_ALIGNMENT) * SMEM_ALIGNMENT

    def shared_bytes(self, windows: int, filters: int) -> int:
        rings = (windows * math.prod(self.boxes) + filters * self.columns) * ATOM_BYTES
        return _TEAMS * (rings + _CONSUMERS * self.staging_bytes + _BARRIER_BYTES)

    @property
    def abreast(self) -> int:
        """The tiles that have the same rows."""
        conv = self.conv
        tiled = -(-conv.out_channels * self.members // self.columns)
        return conv.phases // self.members * conv.groups * tiled

    @property
    def resident_stages(self) -> int:
        """The filters' ring if they can stay in it, for which a team keeps to its columns. Or 0."""
        steps = -(-self.conv.channels // _CHUNK) * self.axis.taps
        fits = steps <= _MAX_RESIDENT_STAGES and self.fits(2, steps)
        busy = self.target.sm_count % self.abreast * _MAX_IDLE_SHARE <= self.target.sm_count
        return steps * (fits and busy and self.members == self.conv.phases)

    def fits(self, windows: int, filters: int) -> bool:
        return self.shared_bytes(windows, filters) <= self.target.smem_per_block

    def stages(self) -> tuple[int, int] | None:
        """Of the two rings, if they fit: those that let both producers run furthest ahead."""
        filters = [self.resident_stages] if self.resident_stages else range(2, _MAX_STAGES + 1)
        pairs = itertools.product(range(2, _MAX_STAGES), filters)
        fitting = (pair for pair in pairs if self.fits(*pair))
        return max(fitting, key=lambda x: (min(x[0] * self.taps, x[1]), x[0]), default=None)

    @property
    def row_tiles(self) -> Size:
        conv = self.conv
        return conv.batch * dim.ceildiv(self.axis.positions + self.skipped, conv.phases * self.rows)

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


def _strides(io: Io) -> Iterator[Size]:
    """Of both operands. TMA cannot walk a view that is flipped or broadcast."""
    for type, load in zip(io.call.operands, io.call.loads, strict=True):
        for variable in iterate(type.shape, "i")[0]:
            step = stride(load.position, variable)
            assert step is not None
            yield step


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    """None or one, for results that fill enough tiles well enough."""
    io = Io(job)
    conv = geometry.of_call(io)
    if not (target.has_wgmma and dtypes.is_half(conv.dtype) and len(conv.axes) == 1):
        return
    whole_steps = conv.groups == 1 or conv.channels % 16 == 0
    copyable = conv.transposed or conv.axes[0].stride <= _MAX_STEP
    if not (whole_steps and copyable):
        return
    (axis,), across = conv.axes, io.stores_across()
    alike = conv.transposed and axis.dilation == 1 and axis.taps % axis.stride == 0
    tilings = (
        _Tiling(conv, target, across, *shape, members)
        for members in {1, conv.phases if alike else 1}
        for shape in _SHAPES
    )
    fitting = [
        (tiling, stages) for tiling in tilings if tiling.slice and (stages := tiling.stages())
    ]
    if fitting:
        yield _spec(io, *min(fitting, key=lambda pair: pair[0].cost()))


def _output(io: Io, tiling: _Tiling) -> None:
    conv, widest = tiling.conv, math.gcd(tiling.slice // 2, 8)
    if not tiling.across:
        width = math.gcd(conv.out_channels, widest)
    elif tiling.members == conv.phases:
        width = geometry.widest(tiling.axis.positions, math.gcd(tiling.skipped, widest))
    else:
        width = 1
    io.output(0, *geometry.access(conv.output_shape, width, tiling.across))


def _spec(io: Io, tiling: _Tiling, stages: tuple[int, int]) -> KernelSpec:
    conv, (boxes, box_rows), members = tiling.conv, tiling.boxes, tiling.members
    consumers = _CONSUMERS * _TEAMS
    threads = (consumers + 1) * WARPGROUP_THREADS
    registers = REGISTERS_PER_SM // threads // 8 * 8 * (consumers + 1)
    conv._replace(axes=(tiling.axis,)).describe(io)
    io.line(f"typedef Wgmma<{dtype_tag(conv.dtype)}> Mma;")
    io.constants(N=tiling.columns, SLABS=tiling.slabs, BOXES=boxes, BOX_ROWS=box_rows)
    io.constants(WINDOW_STAGES=stages[0], STAGES=stages[1], RESIDENT=tiling.resident_stages > 0)
    io.constants(SLICE=tiling.slice, STAGING_BYTES=tiling.staging_bytes, ACROSS=tiling.across)
    io.constants(MEMBERS=members, SKIPPED=tiling.skipped, INVARIANT=io.is_invariant(1))
    io.constants(
        PRODUCER_REGISTERS=_PRODUCER_REGISTERS,
        CONSUMER_REGISTERS=(registers - _PRODUCER_REGISTERS) // consumers // 8 * 8,
    )
    io.sizes(tiles=tiling.tiles, blocks=tiling.blocks)
    io.tensor_map("x", 0, (box_rows * tiling.step, _CHUNK), (tiling.step, 1))
    io.tensor_map("w", 1, (tiling.columns // members, members if tiling.across else 1, _CHUNK))
    _output(io, tiling)
    spec = io.spec(
        "conv_window",
        tiling.blocks,
        threads,
        header="conv/window.cuh",
        shared_bytes=tiling.shared_bytes(*stages),
        min_blocks_per_sm=1,
        flops=conv.flops,
    )
    spec.span = conv.span
    spec.conditions += [
        2 * tiling.tiles - tiling.target.sm_count,
        2 * conv.rows - tiling.row_tiles * tiling.rows,
        *(n - 1 for n in (conv.axes[0].size, *_strides(io))),
    ]
    return spec
