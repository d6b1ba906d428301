"""When a direct convolution keeps its inputs in registers, with what tiles, and its functors."""

from __future__ import annotations

import math
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.conv.geometry import Geometry
from legato.backends.cuda.target import MAX_STATIC_SMEM, Target
from legato.ir import dim
from legato.ir.dim import Size

_THREADS = 256
# Wider lanes and longer runs share more loads, and need more registers.
_WIDTH = 4
_MAX_WIDE_TAPS = 9
_MAX_ACCUMULATORS = 32
_MAX_INPUTS = 64
# A thread that holds up to so many floats leaves registers for one more block on an SM.
_LIGHT_FLOATS = 80
# With more taps, or more loads of each input, staging those in shared memory costs less.
_MAX_TAPS = 16
_MAX_RELOADS = 4
# A block reads this much of a position. Less leaves it more runs, which share their inputs.
_LINE_BYTES = 128
_MAX_DENSE_LANES = 64
_MIN_BLOCKS = 3
_MIN_WGRAD_BLOCKS = 2


class Tiling(NamedTuple):
    conv: Geometry
    width: int
    lanes: int
    run: int

    @property
    def runs(self) -> int:
        return _THREADS // self.lanes

    @property
    def window(self) -> tuple[int, int]:
        """How far the inputs of a run start before it, and how many they are."""
        axis = self.conv.axes[1]
        reach = (axis.taps - 1) * axis.dilation
        if not self.conv.transposed:
            return axis.before, (self.run - 1) * axis.stride + reach + 1
        lead = (reach - axis.before) // axis.stride
        return lead, lead + (self.run - 1 + axis.before) // axis.stride + 1

    @property
    def inputs(self) -> int:
        """The floats that a thread loads for a run."""
        down = self.conv.axes[0]
        rows = -(-down.taps // down.stride) if self.conv.transposed else down.taps
        return rows * self.window[1] * self.width

    @property
    def min_blocks(self) -> int:
        if self.conv.pieces:
            return _MIN_WGRAD_BLOCKS
        return _MIN_BLOCKS + (self.inputs + self.run * self.width <= _LIGHT_FLOATS)

    @property
    def lines(self) -> Size:
        return self.conv.batch * self.conv.axes[0].positions

    @property
    def blocks(self) -> Size:
        conv = self.conv
        abreast = -(-conv.groups * conv.channels // (self.width * self.lanes))
        runs = self.lines * dim.ceildiv(conv.axes[1].positions, self.run)
        return abreast * (conv.pieces or dim.ceildiv(runs, self.runs))

    @property
    def shared_bytes(self) -> int:
        conv = self.conv
        if conv.pieces:
            return 4 * self.lanes * self.runs * (self.width * conv.taps | 1)
        parts = self.runs * self.run * (self.lanes | 1) * (conv.channels > 1)
        return 4 * conv.out_channels * (conv.taps * (self.lanes * self.width + 4) + parts)


def choose(conv: Geometry, target: Target) -> Tiling | None:
    """For a convolution whose arrays all lie with channels last."""
    channels, axis = conv.groups * conv.channels, conv.axes[1]
    width = math.gcd(channels, _WIDTH >> (conv.taps > _MAX_WIDE_TAPS))
    if width == 1 or conv.taps > _MAX_TAPS:
        return None
    if conv.channels == conv.out_channels == 1:
        lanes = min(channels // width, _LINE_BYTES // (width * conv.dtype.itemsize))
    elif conv.groups == 1 and not conv.pieces and channels // width <= _MAX_DENSE_LANES:
        lanes = channels // width
    else:
        return None
    grain = axis.stride if conv.transposed else 1
    tilings = [
        Tiling(conv, width, lanes, run)
        for run in range(grain, _MAX_ACCUMULATORS // width + 1, grain)
    ]
    tilings = [x for x in tilings if x.inputs <= _MAX_INPUTS and x.shared_bytes <= MAX_STATIC_SMEM]

    spread = 1 if conv.transposed else math.prod(x.stride for x in conv.axes)
    if all(x.inputs > _MAX_RELOADS * x.run * width * spread for x in tilings):
        return None

    def cost(tiling: Tiling) -> float:
        """The loads and products of a row, or of one run while blocks are too few."""
        each = tiling.window[1] * 3 + tiling.run * axis.taps / grain + 20
        if not conv.is_fixed:
            return each / tiling.run
        if conv.pieces:
            return each * -(-int(axis.positions) // tiling.run)
        return each * max(int(tiling.blocks), 2 * target.sm_count)

    return min(tilings, key=cost, default=None)


def spec(io: Io, tiling: Tiling) -> KernelSpec:
    conv, width, (lead, span) = tiling.conv, tiling.width, tiling.window
    conv.describe(io)
    io.constants(WIDTH=width, LANES=tiling.lanes, RUNS=tiling.runs, RUN=tiling.run)
    io.constants(LEAD=lead, SPAN=span, INVARIANT=io.is_invariant(1))
    io.sizes(lines=tiling.lines)
    io.load("x", 0, conv.input_shape, width)
    if conv.pieces:
        io.load("cotangent", 1, conv.output_shape, width)
        io.store((conv.pieces, *conv.filter_shape))
    else:
        io.load("w", 1, conv.filter_shape)
        io.output(0, conv.output_shape, 1 if conv.channels > 1 else width)
    spec = io.spec(
        "conv_direct_nhwc_wgrad" if conv.pieces else "conv_direct_nhwc",
        tiling.blocks,
        tiling.lanes * tiling.runs,
        header="conv/direct_nhwc.cuh",
        shared_bytes=tiling.shared_bytes,
        min_blocks_per_sm=tiling.min_blocks,
        flops=conv.flops,
    )
    spec.span = conv.span
    return spec
