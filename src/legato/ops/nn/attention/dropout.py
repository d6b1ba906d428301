"""Which of attention's weights dropout keeps. `kernels/attention/dropout.cuh` draws the same."""

from legato.ir import dtypes
from legato.ops import random
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype

_BITS = 16


def threshold(chance: float) -> int:
    """A weight is kept if its random bits are at least this."""
    return round(chance * (1 << _BITS))


def gain(chance: float) -> float:
    """The factor of a weight that is kept."""
    return 1 / (1 - chance) if chance < 1 else 0.0


def kept(key: Array, head: Array, row: Array, column: Array, chance: float) -> Array:
    """Whether the weight of query `row` for key `column` is kept. `head` counts through the batch.

    A Philox block serves the 16 weights that two threads hold of a 16 by 16 tile of accumulators.
    Each has a byte of its own, and below that the byte of the weight 8 rows away. That one decides
    only one case in 256, so the two are all but independent, and the chance is still exact.
    """
    head, row, column = (astype(x, dtypes.uint64) for x in (head, row, column))
    block = (row >> 4 << 3 | row & 7) << 32 | column >> 4 << 1 | column >> 2 & 1
    word = random.word(key, block, head + random.FIRST_FREE_STREAM, column & 2 | column >> 3 & 1)
    pair, swap = word >> (column & 1) * _BITS, row & 8
    bits = (pair >> (8 - swap) & 255) << 8 | pair >> swap & 255
    return bits >= threshold(chance)
