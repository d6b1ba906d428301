"""The tiles and rings of the convolution that keeps a window of its input, and for what sizes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common.tiles import ATOM_BYTES, WARPGROUP_ROWS, WARPGROUP_THREADS
from legato.backends.cuda.kernels.conv import geometry
from legato.backends.cuda.kernels.conv.geometry import Geometry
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
# A warpgroup's 64 rows of 32 columns, with their padding.
_STAGING_BYTES = 64 * 36 * 4
_BARRIER_BYTES = 256
_MAX_STAGES = 8
_PRODUCER_REGISTERS = 32
# The widths, slabs for each warpgroup, and teams that leave registers for an epilogue.
_SHAPES = (
    *((columns, slabs, 2) for columns in (16, 32, 48, 64) for slabs in (2, 1)),
    (96, 1, 2),
    (128, 1, 2),
)


class _Tiling(NamedTuple):
    conv: Geometry
    columns: int
    slabs: int
    teams: int

    @property
    def rows(self) -> int:
        return _CONSUMERS * WARPGROUP_ROWS * self.slabs

    @property
    def step(self) -> int:
        """From one row of a window to the next, in inputs."""
        return 1 if self.conv.transposed else self.conv.axes[0].stride

    @property
    def taps(self) -> int:
        """The most that share a window."""
        (axis,) = self.conv.axes
        return -(-axis.taps * math.gcd(axis.stride, axis.dilation) // axis.stride)

    @property
    def boxes(self) -> tuple[int, int]:
        """How many make a window, and the rows of each, which are whole periods of the swizzle."""
        (axis,) = self.conv.axes
        rows = self.rows + (self.taps - 1) * axis.dilation // math.gcd(axis.stride, axis.dilation)
        count = -(-rows // (_MAX_BOX // self.step // 8 * 8))
        return count, -(-rows // (8 * count)) * 8

    def shared_bytes(self, windows: int, filters: int) -> int:
        rings = (windows * math.prod(self.boxes) + filters * self.columns) * ATOM_BYTES
        return self.teams * (rings + _CONSUMERS * _STAGING_BYTES + _BARRIER_BYTES)

    def stages(self, target: Target) -> tuple[int, int] | None:
        """Of the two rings, if they fit: those that let both producers run furthest ahead."""
        pairs = ((a, b) for a in range(2, _MAX_STAGES) for b in range(2, _MAX_STAGES + 1))
        fitting = (pair for pair in pairs if self.shared_bytes(*pair) <= target.smem_per_block)
        return max(fitting, key=lambda x: (min(x[0] * self.taps, x[1]), x[0]), default=None)

    @property
    def row_tiles(self) -> Size:
        cells = dim.ceildiv(self.conv.axes[0].positions, self.conv.phases)
        return self.conv.batch * dim.ceildiv(cells, self.rows)

    @property
    def tiles(self) -> Size:
        conv = self.conv
        return self.row_tiles * conv.phases * conv.groups * -(-conv.out_channels // self.columns)

    def cost(self, target: Target) -> float:
        """The work of the busiest SM. Each step has an overhead, and so has each slab of it."""
        each = -(-estimate(self.tiles) // (target.sm_count if self.conv.is_fixed else 1))
        return max(each, 1.25) * (self.slabs * (self.columns + 24) + 16)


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
    tilings = (_Tiling(conv, *shape) for shape in _SHAPES)
    fitting = [(tiling, stages) for tiling in tilings if (stages := tiling.stages(target))]
    if fitting:
        yield _spec(io, *min(fitting, key=lambda pair: pair[0].cost(target)), target)


def _spec(io: Io, tiling: _Tiling, stages: tuple[int, int], target: Target) -> KernelSpec:
    conv, (boxes, box_rows), across = tiling.conv, tiling.boxes, io.stores_across()
    consumers, blocks = _CONSUMERS * tiling.teams, dim.minimum(tiling.tiles, target.sm_count)
    threads = (consumers + 1) * WARPGROUP_THREADS
    registers = REGISTERS_PER_SM // threads // 8 * 8 * (consumers + 1)
    conv.describe(io)
    io.line(f"typedef Wgmma<{dtype_tag(conv.dtype)}> Mma;")
    io.constants(N=tiling.columns, SLABS=tiling.slabs, BOXES=boxes, BOX_ROWS=box_rows)
    io.constants(WINDOW_STAGES=stages[0], STAGES=stages[1], STAGING_BYTES=_STAGING_BYTES)
    io.constants(TEAMS=tiling.teams, ACROSS=across, INVARIANT=io.is_invariant(1))
    io.constants(
        PRODUCER_REGISTERS=_PRODUCER_REGISTERS,
        CONSUMER_REGISTERS=(registers - _PRODUCER_REGISTERS) // consumers // 8 * 8,
    )
    io.sizes(tiles=tiling.tiles, blocks=blocks)
    io.tensor_map("x", 0, (box_rows * tiling.step, _CHUNK), (tiling.step, 1))
    io.tensor_map("w", 1, (tiling.columns, 1, _CHUNK))
    neighbours = (
        (conv.axes[0].positions if conv.phases == 1 else 1) if across else conv.out_channels
    )
    io.output(0, *geometry.access(conv.output_shape, geometry.widest(neighbours, 8), across))
    spec = io.spec(
        "conv_window",
        blocks,
        threads,
        header="conv/window.cuh",
        shared_bytes=tiling.shared_bytes(*stages),
        min_blocks_per_sm=1,
        flops=conv.flops,
    )
    spec.span = conv.span
    spec.conditions += [
        2 * tiling.tiles - target.sm_count,
        2 * conv.rows - tiling.row_tiles * tiling.rows,
        *(n - 1 for n in (conv.axes[0].size, *_strides(io))),
    ]
    return spec
