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

    A Philox block serves the eight weights that a thread holds of a 16 by 16 tile of accumulators.
    """
    head, row, column = (astype(x, dtypes.uint64) for x in (head, row, column))
    block = (row >> 4 << 3 | row & 7) << 32 | column >> 4 << 2 | column >> 1 & 3
    word = column >> 2 & 2 | row >> 3 & 1
    bits = random.word(key, block, head + random.FIRST_FREE_STREAM, word)
    return (bits >> (column & 1) * _BITS & (1 << _BITS) - 1) >= threshold(chance)
