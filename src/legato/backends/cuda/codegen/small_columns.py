"""The block of a column reduction that is so small that one wave's latency sets its time."""

import itertools
import math
from typing import NamedTuple

from legato.backends.cuda.target import MAX_THREADS, Target
from legato.loops.index import points
from legato.loops.nest import Nest

# What the times below were fitted to: the elements in all, and the fewest in a column.
_MAX_POINTS, _MIN_LENGTH = 1 << 22, 64
# For one pass, a cluster is quicker if the columns are this long, and so many times their number.
_LONG, _NARROW = 2048, 12
_WIDTHS, _LANES, _THREADS = (1, 2, 4), (4, 8, 16, 32), (256, 512, 1024)
# The most columns of a block, which bounds its shared memory, and the most loads of a thread.
_MAX_COLUMNS, _MAX_STEPS = 32, 16
# What the registers of a block's threads have room for: bytes of kept loads, and accumulators.
_KEPT_BYTES, _ACCUMULATORS = 64 * MAX_THREADS, 8 * MAX_THREADS
_SECTOR_BYTES = 32
# Picoseconds of an SM: for an element in a reduction, and in a store; for a thread, and for each
# step of its exchange of one accumulator. Then those of the GPU, for reading half a sector.
_REDUCED, _STORED, _THREAD, _EXCHANGE, _HALF_SECTOR = 11.4, 34, 13.7, 24.8, 3.9


class Block(NamedTuple):
    """`lanes` neighbouring threads read `width` columns each, and the others share the rows."""

    width: int
    lanes: int
    threads: int


def choose(nest: Nest, widest: int, itemsize: int, kept: int, target: Target) -> Block | None:
    """The quickest, for vectors of up to `widest` elements and `kept` loads that passes share.

    Its times are fitted to 22 shapes on an H200, where its choice is 4% from the best on average.
    """
    columns, length = points(nest.rows), nest.columns[0].extent
    if not (isinstance(columns, int) and isinstance(length, int)):
        return None
    if length < _MIN_LENGTH or not 0 < columns * length <= _MAX_POINTS:
        return None
    if len(nest.passes()) == 1 and length > max(_LONG, _NARROW * columns):
        return None
    reductions = sum(map(len, nest.passes()))
    stores = sum(not nest.is_per_row(store) for store in nest.stores)

    def fits(width: int, lanes: int, threads: int) -> bool:
        steps = -(-length * lanes // threads)
        is_dense = width * lanes * itemsize >= _SECTOR_BYTES // 2 and lanes * width < 2 * columns
        has_room = kept * max(width * itemsize, 4) * steps * threads <= _KEPT_BYTES
        has_room = has_room and reductions * width * threads <= _ACCUMULATORS
        is_small = width <= widest and width * lanes <= _MAX_COLUMNS and steps <= _MAX_STEPS
        return is_dense and has_room and is_small and threads // lanes < 2 * length

    def picoseconds(block: Block) -> float:
        width, lanes, threads = block
        blocks = -(-columns // (width * lanes))
        each = length * lanes * width * (reductions * _REDUCED + stores * _STORED)
        each += threads * (_THREAD + reductions * width * math.log2(64 / lanes) * _EXCHANGE)
        wasted = blocks * length * (width * lanes * itemsize < _SECTOR_BYTES)
        return -(-blocks // target.sm_count) * each + wasted * _HALF_SECTOR

    options = (Block(*x) for x in itertools.product(_WIDTHS, _LANES, _THREADS) if fits(*x))
    return min(options, key=picoseconds, default=None)
