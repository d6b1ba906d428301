"""The launches of a merge sort's two steps: bitonic sorts of tiles, and merge path."""

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.target import MAX_THREADS, Target
from legato.compiler.backend import Template
from legato.ir import dim
from legato.ir.graph import Node
from legato.ops.reduce.sort_keys import TILE, sort_tiles_p

# A block of short rows holds at least this many keys.
_MIN_SLOTS = 512
_MERGE_THREADS = 256
_MERGE_ITEMS = 8


def accept(node: Node, target: Target) -> Template:
    # The searches of a merge read a few keys again, and every thread reads the length of a run.
    return Template(node.op.name, reuse=(1,) if node.op is sort_tiles_p else (2, 2**20))


def spec_tiles(io: Io, target: Target) -> KernelSpec:
    rows, length = shape = io.call.result.shape
    width = next_power_of_two(int(min(dim.bounds(length)[1], TILE)))
    slots = max(width, _MIN_SLOTS)
    # Padding a dynamic length to a power of two at most doubles it.
    tiles_per_block = (
        slots // width
        if isinstance(length, int)
        else dim.maximum(dim.floordiv(slots, 2 * length), 1)
    )
    threads = min(slots // 2, MAX_THREADS)
    io.constants(SLOTS=slots, THREADS=threads, TILE=TILE)
    io.sizes(rows=rows, length=length, tiles_per_block=tiles_per_block)
    io.load("load", 0, shape)
    io.store(shape)
    blocks = dim.ceildiv(rows * dim.ceildiv(length, TILE), tiles_per_block)
    return io.spec(
        "sort_tiles", blocks, threads, header="scan_sort/sort_tiles.cuh", shared_bytes=8 * slots
    )


def spec_merge(io: Io, target: Target) -> KernelSpec:
    rows, length = shape = io.call.result.shape
    io.constants(THREADS=_MERGE_THREADS, ITEMS=_MERGE_ITEMS)
    io.sizes(length=length)
    io.load("load", 0, shape)
    io.load("load_run", 1, (1,))
    io.store(shape)
    blocks = rows * dim.ceildiv(length, _MERGE_THREADS * _MERGE_ITEMS)
    # Each thread's keys with a gap after them, and the two ends of the block's merge path.
    shared_bytes = 8 * (_MERGE_THREADS * (_MERGE_ITEMS + 1) + 2)
    return io.spec(
        "merge_runs",
        blocks,
        _MERGE_THREADS,
        header="scan_sort/merge_runs.cuh",
        shared_bytes=shared_bytes,
    )
