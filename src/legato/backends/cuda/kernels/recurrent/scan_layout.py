"""How a recurrent cell lies over blocks, warps and shared memory, and a model of its time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES
from legato.compiler.recurrence.cell import Cell

#: A block's units are a multiple of this, which is whole vectors of any dtype.
_UNIT_STEP = 8
_THREADS = (128, 256)
_MAX_ROWS = 32
# These bound the code: a thread's elements are unrolled, and so are its vectors of weights.
_MAX_ELEMENTS = 4
_MAX_VECTORS = 128
_MAX_REGISTERS = 255
# What a thread needs beside its weights, its accumulators and its cell's variables.
_WORKING_REGISTERS = 44
# And each of its elements, to find its places in memory.
_ADDRESS_REGISTERS = 6
# FMA takes up to so many rows for each read of a weight, at the cost of accumulators.
_FMA_ROWS = 4
# The count of a group's arrivals has a line of the cache to itself.
_COUNTER_BYTES = 128
# A cluster lies in one GPC. There is one for about so many SMs, of which so many can be counted on.
_SMS_PER_GPC, _USABLE_SMS = 18, 16

# In cycles, fitted to 200 layouts on an H200, whose times they give to 8%.
_STEP = 170
# An instruction of a thread's element, and what each warp of the block adds to that.
_INSTRUCTION, _INSTRUCTION_PER_WARP = 0.38, 0.26
# That of an element.
_REDUCTION = 160
# Of a warp: an MMA, an FMA, a tile of partial sums, and a byte of the input or the weights.
_MMA, _FMA, _PARTIALS = 0.36, 0.15, 12
_INPUT_BYTE, _SPILLED_BYTE = 0.0097, 0.007
_SHUFFLES = 290
# An all-gather, and each byte that a block receives.
_IN_CLUSTER, _IN_GRID = (400, 0.098), (2820, 0.017)


class MatmulShape(NamedTuple):
    itemsize: int
    inputs: int
    outputs: int


@dataclass(frozen=True)
class CellShape:
    """All of a cell that its layout depends on."""

    width: int
    matmuls: tuple[MatmulShape, ...]
    #: The itemsize of each.
    reductions: tuple[int, ...]
    #: What an element keeps from step to step, and about its instructions in one.
    registers: int
    instructions: int

    @classmethod
    def of(cls, *cells: Cell) -> CellShape | None:
        """That which serves all `cells`, if they are alike."""
        kinds = {
            (
                cell.width,
                tuple(
                    MatmulShape(x.dtype.itemsize, len(x.inputs), len(x.outputs))
                    for x in cell.matmuls
                ),
                tuple(x.outputs[0].dtype.itemsize for x in cell.reductions),
            )
            for cell in cells
        }
        registers = max(len(cell.carries) + 2 * len(cell.reads) for cell in cells)
        instructions = max(
            sum(8 if x.op == "call" else 1 for x in cell.expressions()) + 4 * len(cell.reads)
            for cell in cells
        )
        return cls(*kinds.pop(), registers, instructions) if len(kinds) == 1 else None


@dataclass(frozen=True)
class MatmulLayout:
    shape: MatmulShape
    #: So many warps share a tile, and split K.
    splits: int
    #: Each warp's tiles of 16 columns, and chunks of four vectors of K.
    tiles: int
    chunks: int
    in_registers: int

    @property
    def chunk_registers(self) -> int:
        return 8 * self.tiles

    @property
    def spilled_registers(self) -> int:
        """What a thread has in shared memory instead."""
        return (self.chunks - self.in_registers) * self.chunk_registers


class Offsets:
    """Lays buffers one after another."""

    def __init__(self, start: int = 0) -> None:
        self.end = start

    def take(self, nbytes: int) -> int:
        start = self.end
        self.end += -(-nbytes // 128) * 128
        return start


@dataclass(frozen=True)
class Memory:
    """The constants of the templates' buffers, by the names that those have for them."""

    stop: dict[str, int]
    #: For each matmul, those of its `Shape` and of its `Buffer`.
    matmuls: list[tuple[dict[str, int], dict[str, int]]]
    reductions: list[int]
    cleared_bytes: int
    shared_bytes: int
    workspace_bytes: int


@dataclass(frozen=True)
class Layout:
    cell: CellShape
    #: Of a group.
    blocks: int
    units: int
    rows: int
    threads: int
    is_clustered: bool
    matmuls: tuple[MatmulLayout, ...] = ()

    @property
    def is_replicated(self) -> bool:
        return bool(self.cell.reductions)

    @property
    def is_cooperative(self) -> bool:
        return self.blocks > 1 and not self.is_clustered

    @property
    def span(self) -> int:
        """The elements that a block has of each row."""
        return -(-self.cell.width // 32) * 32 if self.is_replicated else self.units

    @property
    def elements(self) -> int:
        """Of each thread."""
        return -(-self.rows * self.span // self.threads)

    @property
    def rows_at_once(self) -> int:
        """For FMA."""
        return -(-self.rows // -(-self.rows // _FMA_ROWS))

    def groups(self, target: Target) -> int:
        """How many run at once."""
        if not self.is_clustered or self.blocks == 1:
            return target.sm_count // self.blocks
        return max(target.sm_count // _SMS_PER_GPC, 1) * max(_USABLE_SMS // self.blocks, 1)

    def padded(self, shape: MatmulShape) -> int:
        """The units of all blocks, in whole chunks."""
        chunk = 4 * VECTOR_BYTES // shape.itemsize
        return -(-self.blocks * self.units // chunk) * chunk

    def input_vectors(self, matmul: MatmulLayout) -> int:
        return matmul.splits * matmul.chunks * 4 * self.rows

    def sent_vectors(self, matmul: MatmulLayout) -> int:
        shape = matmul.shape
        each = 4 * shape.outputs if self.is_replicated else shape.itemsize * shape.inputs
        return self.rows * self.units * each // VECTOR_BYTES

    def memory(self) -> Memory:
        # Two mbarriers for each buffer come first.
        shared, workspace = Offsets(), Offsets(_COUNTER_BYTES)
        shared.take(16 * (len(self.matmuls) + 1))

        def buffer(number: int, sent: int, vectors: int) -> dict[str, int]:
            nbytes = vectors * VECTOR_BYTES * (self.blocks > 1)
            places = shared.take(nbytes * (1 + self.is_clustered)), workspace.take(2 * nbytes)
            names = "NUMBER", "SENT", "VECTORS", "SHARED", "WORKSPACE"
            return dict(zip(names, (number, sent, vectors, *places), strict=True))

        stop, matmuls = buffer(len(self.matmuls), 1, self.blocks), []
        for number, matmul in enumerate(self.matmuls):
            sent, whole = self.sent_vectors(matmul), self.input_vectors(matmul)
            staged = whole if self.is_replicated or self.blocks == 1 else sent
            results = self.rows * matmul.shape.outputs * self.padded(matmul.shape) // 4
            gathered = buffer(number, sent, results if self.is_replicated else whole)
            matmuls.append(({"INPUT": shared.take(staged * VECTOR_BYTES)}, gathered))
        cleared = shared.end
        for (offsets, _), matmul in zip(matmuls, self.matmuls, strict=True):
            columns = self.threads // 32 * matmul.tiles * 16 + 4 * matmul.splits
            offsets["PARTIALS"] = shared.take(4 * (self.rows + self.rows % 2) * columns)
            offsets["SPILLED"] = shared.take(4 * self.threads * matmul.spilled_registers)
        warps = self.elements * self.threads // 32
        reductions = [shared.take(itemsize * warps) for itemsize in self.cell.reductions]
        in_workspace = workspace.end * self.is_cooperative
        return Memory(stop, matmuls, reductions, cleared, shared.end, in_workspace)

    def multiply_cycles(self, matmul: MatmulLayout) -> float:
        warps, eights = self.threads // 32, -(-self.rows // 8)
        fragments = 2 * matmul.tiles * matmul.chunks
        spilled = _SPILLED_BYTE * matmul.spilled_registers * 128
        partials = _PARTIALS * matmul.tiles * eights
        if matmul.shape.itemsize == 2:
            each = _MMA * fragments + _INPUT_BYTE * 512 * matmul.chunks
            return warps * (eights * each + spilled + partials)
        each = _FMA * (4 * fragments + 6 * matmul.tiles) + _INPUT_BYTE * 256 * matmul.chunks
        passes = -(-self.rows // self.rows_at_once)
        return _SHUFFLES + warps * (passes * (self.rows_at_once * each + spilled) + partials)

    def step_cycles(self) -> float:
        instruction = _INSTRUCTION + _INSTRUCTION_PER_WARP * self.threads / 32
        element = instruction * self.cell.instructions + _REDUCTION * len(self.cell.reductions)
        cycles = _STEP + self.elements * element + sum(map(self.multiply_cycles, self.matmuls))
        latency, byte = _IN_CLUSTER if self.is_clustered else _IN_GRID
        for matmul in self.matmuls if self.blocks > 1 else ():
            cycles += latency + byte * self.sent_vectors(matmul) * self.blocks * VECTOR_BYTES
        return cycles

    def cycles(self, batch: int, copies: int, target: Target) -> float:
        """Of a step of `copies` such cells, side by side."""
        tiles, groups = -(-batch // self.rows), self.groups(target)
        if self.is_cooperative:
            return -(-tiles // (groups // copies)) * self.step_cycles()
        return -(-tiles * copies // groups) * self.step_cycles()


@functools.lru_cache(maxsize=256)
def choose(cell: CellShape, batch: int, copies: int, target: Target) -> Layout | None:
    """The quickest of those that fit."""
    found = candidates(cell, batch, copies, target)
    return min(found, key=lambda layout: layout.cycles(batch, copies, target), default=None)


def candidates(cell: CellShape, batch: int, copies: int, target: Target) -> Iterator[Layout]:
    steps = -(-cell.width // _UNIT_STEP)
    most = target.sm_count // copies if target.has_cooperative_launch else target.max_large_cluster
    for each in sorted({-(-steps // blocks) for blocks in range(1, most + 1)}, reverse=True):
        blocks, units = -(-steps // each), each * _UNIT_STEP
        is_clustered = blocks <= target.max_large_cluster
        groups = Layout(cell, blocks, units, 1, 1, is_clustered).groups(target)
        # Those that just fill some number of waves.
        fewest = -(-batch // max(groups // copies, 1))
        options = {-(-fewest // waves) for waves in range(1, 5)} | {1, 2, 4, 8, 16, _MAX_ROWS}
        for rows in sorted(x for x in options if x <= min(fewest, _MAX_ROWS)):
            for threads in _THREADS:
                bare = Layout(cell, blocks, units, rows, threads, is_clustered)
                if bare.elements <= _MAX_ELEMENTS and (layout := _with_weights(bare, target)):
                    yield layout


def _with_weights(bare: Layout, target: Target) -> Layout | None:
    """Each matmul in turn takes the registers that are left."""
    room = _MAX_REGISTERS - _WORKING_REGISTERS
    room -= bare.elements * (bare.cell.registers + _ADDRESS_REGISTERS)
    placed: list[MatmulLayout] = []
    for shape in bare.cell.matmuls:
        options = []
        for x in _splits(bare, shape):
            free = room - max(_accumulators(bare, other) for other in (*placed, x))
            if free >= 0:
                options.append(replace(x, in_registers=min(x.chunks, free // x.chunk_registers)))
        if not options:
            return None
        placed.append(best := min(options, key=bare.multiply_cycles))
        room -= best.in_registers * best.chunk_registers
    layout = replace(bare, matmuls=tuple(placed))
    is_short = sum(2 * x.tiles * x.chunks for x in placed) <= _MAX_VECTORS
    return layout if is_short and layout.memory().shared_bytes <= target.smem_per_block else None


def _splits(bare: Layout, shape: MatmulShape) -> Iterator[MatmulLayout]:
    warps = bare.threads // 32
    tiles = -(-shape.outputs * bare.units // 16)
    chunks = shape.inputs * bare.padded(shape) * shape.itemsize // (4 * VECTOR_BYTES)
    for splits in (1 << n for n in range(int(math.log2(warps)) + 1)):
        each = -(-chunks // splits)
        yield MatmulLayout(shape, splits, -(-tiles * splits // warps), each, each)


def _accumulators(layout: Layout, matmul: MatmulLayout) -> int:
    """With the vectors of the input that they are multiplied by."""
    if matmul.shape.itemsize == 4:
        return layout.rows_at_once * (2 * matmul.tiles + 4)
    eights = -(-layout.rows // 8)
    return 4 * eights * (max(matmul.tiles, 2) + 1)
