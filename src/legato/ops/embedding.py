"""Looking up rows of a table."""

from __future__ import annotations

from legato.ops import indexing
from legato.ops.arguments import require_rank
from legato.ops.array import Array, ArrayLike
from legato.ops.conversion import together


def embedding(input: ArrayLike, weight: ArrayLike) -> Array:
    """The rows of `weight` that the integers `input` name."""
    indices, table = together(input, weight)
    require_rank("embedding", "the weight", table.shape, 2)
    return indexing.take(table, indices, axis=0)
