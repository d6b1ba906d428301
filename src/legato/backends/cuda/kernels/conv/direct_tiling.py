"""The tile of a direct convolution's block, chosen by an estimate of its time."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from legato.backends.cuda.codegen.kernel import next_power_of_two
from legato.backends.cuda.kernels.conv.geometry import Geometry, widest
from legato.backends.cuda.target import MAX_STATIC_SMEM
from legato.compiler.backend import VECTOR_BYTES
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim
from legato.ir.dim import Shape, Size

_WARP = 32
_THREADS = (256, 128)
# More accumulators or unrolled taps would share more loads, and leave room for fewer blocks.
_MAX_ACCUMULATORS = 48
_MAX_UNROLLED = 41
# Runs of each factor of two, as one of them suits the banks for any number of lanes.
_RUNS = (1, 2, 3, 4, 6, 7, 8, 12, 14, 15, 16)
# The estimate is in cycles of an SM, in each of which it issues for threads and moves bytes.
_ISSUE = 128
_BYTES = 20
_LATENCY = 1200
_RESIDENT_THREADS = 1024
# What a line of a box wastes at its ends.
_SECTOR_BYTES = 32


class Box(NamedTuple):
    """The arguments of `Box` in `direct.cuh`."""

    channels: int
    rows: int
    columns: int
    width: int
    across: bool
    threads: int

    @property
    def pitch(self) -> int:
        return self.rows * self.columns | 1

    @property
    def line(self) -> int:
        return self.columns if self.across else self.channels

    def items(self, along: int) -> int:
        lines = self.channels * self.rows * self.columns // self.line
        return -(-lines * along // self.threads) * -(-self.line // (self.width * along))

    @property
    def along(self) -> int:
        """Up to a warp's worth of elements meet no bank twice. More serve a box of few lines."""
        least = min(_WARP // self.width, next_power_of_two(self.line // self.width))
        return min((n for n in _powers(self.threads) if n >= least), key=self.items)

    def instructions(self) -> int:
        return self.items(self.along) * (5 + 3 * self.width)

    def bytes(self, shape: Shape, itemsize: int) -> int:
        """What moving it costs, if it is a part of an array of `shape`."""
        elements = self.channels * self.rows * self.columns
        is_whole = dim.at_least(self.line, shape[-2 if self.across else -1])
        return elements * itemsize + (0 if is_whole else elements // self.line * _SECTOR_BYTES)

    def c_type(self) -> str:
        *first, threads = map(int, self)
        return f"lg::direct::Box<{', '.join(map(str, (*first, self.along, threads)))}>"


class Tiling(NamedTuple):
    conv: Geometry
    lanes: int
    rows: int
    runs: int
    run: int
    #: Whether the input and the result lie with neighbouring positions side by side.
    across: tuple[bool, bool]

    @property
    def threads(self) -> int:
        return self.lanes * self.rows * self.runs

    @property
    def columns(self) -> int:
        return self.runs * self.run

    @property
    def together(self) -> int:
        return max(self.lanes // self.conv.channels, 1)

    @property
    def chunks(self) -> int:
        return -(-self.conv.channels // self.lanes)

    @property
    def spans(self) -> tuple[int, int]:
        return _spans(self.conv)

    def _width(self, across: bool, size: Size, columns: int, channels: int) -> int:
        """A box starts at a multiple of `columns`, and has a part of each group's `channels`."""
        vector = VECTOR_BYTES // self.conv.dtype.itemsize
        if across:
            return widest(size, math.gcd(vector, columns, self.lanes))
        return math.gcd(vector, self.together * channels, self.conv.groups * channels)

    def window(self) -> tuple[Box, int]:
        """The inputs of a tile, and how many columns they start before it."""
        conv, (down, axis) = self.conv, self.conv.axes
        taps0, taps1 = self.spans if conv.pieces else (down.taps, axis.taps)
        reach0, reach1 = (taps0 - 1) * down.dilation, (taps1 - 1) * axis.dilation
        if conv.transposed:
            rows, step = (self.rows - 1 + reach0) // down.stride + 1, self.columns // axis.stride
            lead = (reach1 - axis.before) // axis.stride
            last = (self.columns - 1 + axis.before) // axis.stride
        else:
            rows, step = (self.rows - 1) * down.stride + reach0 + 1, self.columns * axis.stride
            lead, last = axis.before, (self.columns - 1) * axis.stride + reach1 - axis.before
        if taps1 < axis.taps:
            step = math.gcd(step, taps1 * axis.dilation)
        across = self.across[0]
        width = math.gcd(self._width(across, axis.size, step, conv.channels), self.lanes)
        grain = width if across else 1
        lead += -lead % grain
        columns = lead + (last // grain + 1) * grain
        return Box(self.lanes, rows, columns, width, across, self.threads), lead

    def results(self) -> Box:
        """The results of a tile or, for a wgrad, their cotangents."""
        conv, across = self.conv, self.across[1]
        channels = self.together * conv.out_channels
        width = self._width(across, conv.axes[1].positions, self.columns, conv.out_channels)
        # Vectors would leave few threads to add up the lanes of few channels.
        width = math.gcd(width, next_power_of_two(channels))
        return Box(channels, self.rows, self.columns, width, across, self.threads)

    def shared_bytes(self) -> int:
        conv, window, results = self.conv, self.window()[0], self.results()
        if conv.pieces:
            beside = results.channels * results.pitch
            after = self.threads * (conv.out_channels * math.prod(self.spans) | 1)
        else:
            beside = self.lanes * (conv.out_channels * conv.taps | 1)
            after = self.lanes * conv.out_channels * results.pitch
        return 4 * max(self.lanes * window.pitch + beside, after)

    @property
    def _sharers(self) -> int:
        """The blocks that work on the same positions."""
        conv, (down, axis), (taps0, taps1) = self.conv, self.conv.axes, self.spans
        blocks = -(-conv.groups // self.together)
        splits = self.chunks * down.taps // taps0 * -(-axis.taps // taps1)
        return blocks * splits if conv.pieces else blocks

    @property
    def _tiles(self) -> Size:
        down, axis = self.conv.axes
        tiles = dim.ceildiv(down.positions, self.rows) * dim.ceildiv(axis.positions, self.columns)
        return self.conv.batch * tiles

    @property
    def blocks(self) -> Size:
        return self._sharers * (self.conv.pieces or self._tiles)

    def _step_cycles(self) -> float:
        """To stage one window and multiply by it."""
        conv, (down, axis), window = self.conv, self.conv.axes, self.window()[0]
        taps0, taps1 = self.spans if conv.pieces else (down.taps, axis.taps)
        inputs, spread = self.run, 1
        if conv.transposed:
            inputs, spread = self.run // axis.stride, down.stride
        step = 1 if conv.transposed else axis.stride
        reads = min(inputs * taps1, (inputs - 1) * step + (taps1 - 1) * axis.dilation + 1)
        starts = (
            thread % self.lanes * window.pitch
            + thread // self.lanes % self.runs * inputs * step
            + thread // (self.lanes * self.runs) * down.stride * window.columns
            for thread in range(_WARP)
        )
        conflicts = max(Counter(start % _WARP for start in starts).values())
        others = conv.out_channels * (self.run if conv.pieces else conv.taps / spread)
        loads = taps0 / spread * reads * conflicts + others
        products = conv.out_channels * taps0 / spread * taps1 * inputs
        filters = 0 if conv.pieces else 14 * self.lanes * conv.out_channels * conv.taps
        issued = self.threads * (products + 3 * loads + window.instructions() + 20) + filters
        return issued / _ISSUE + window.bytes(conv.input_shape, conv.dtype.itemsize) / _BYTES / 2

    def cycles(self, sm_count: int) -> float:
        conv, results, blocks = self.conv, self.results(), max(estimate(self.blocks), 1)
        moving = self.threads * results.instructions() / _ISSUE
        moving += results.bytes(conv.output_shape, conv.dtype.itemsize) / _BYTES / 2
        if conv.pieces:
            # The ends of a piece cut tiles.
            steps = estimate(self._tiles) / conv.pieces + 0.5 * conv.is_fixed
            busy = steps * (self._step_cycles() + moving)
        else:
            steps = self.chunks
            adding = 6 * conv.out_channels * self.run + 60
            busy = steps * self._step_cycles() + moving + self.threads * adding / _ISSUE
        resident = min(
            _RESIDENT_THREADS // self.threads, 4 * MAX_STATIC_SMEM // self.shared_bytes()
        )
        each = -(-blocks // (sm_count if conv.is_fixed else 1))
        return each * busy + max(each / resident, 1) * steps * _LATENCY


def _powers(most: int) -> list[int]:
    return [1 << n for n in range(most.bit_length())]


def _spans(conv: Geometry) -> tuple[int, int]:
    """The taps on each axis that a block of a wgrad sums. Otherwise the second are unrolled."""
    down, axis = conv.axes
    most = min(_MAX_UNROLLED, (_MAX_ACCUMULATORS - 1) // conv.out_channels)
    if conv.pieces and conv.taps <= most:
        return down.taps, axis.taps
    if conv.pieces:
        return 1, -(-axis.taps // -(-axis.taps // most))
    if axis.taps <= _MAX_UNROLLED:
        return 1, axis.taps
    return 1, math.lcm(16, axis.stride if conv.transposed else 1)


def _candidates(conv: Geometry, across: tuple[bool, bool]) -> Iterator[Tiling]:
    down, axis = conv.axes
    grain = axis.stride if conv.transposed else 1
    runs = [n * grain for n in _RUNS if n * grain * conv.out_channels <= _MAX_ACCUMULATORS]
    for threads, run in itertools.product(_THREADS, _RUNS if conv.pieces else runs):
        for lanes in _powers(min(threads, next_power_of_two(conv.groups * conv.channels))):
            tallest = next_power_of_two(max(estimate(down.positions), 1))
            for rows in _powers(min(threads // lanes, tallest)):
                tiling = Tiling(conv, lanes, rows, threads // (lanes * rows), run, across)
                if tiling.shared_bytes() <= MAX_STATIC_SMEM:
                    yield tiling


@functools.lru_cache(256)
def fits(conv: Geometry) -> bool:
    """Whether it has a tiling in any layout. Vectors along the positions take the most room."""
    return any(_candidates(conv, (True, True)))


@functools.lru_cache(256)
def choose(conv: Geometry, across: tuple[bool, bool], sm_count: int) -> Tiling:
    return min(_candidates(conv, across), key=lambda tiling: tiling.cycles(sm_count))
