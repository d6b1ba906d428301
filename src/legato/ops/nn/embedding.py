"""Looking up rows of a table."""

from __future__ import annotations

from legato._util.errors import OutOfRangeError
from legato.ir.builder import require_at_least
from legato.ops.core.arguments import as_int, require_rank
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import together
from legato.ops.core.markers import stop_gradient
from legato.ops.indexing import gather
from legato.ops.pointwise import logic


def embedding(input: ArrayLike, weight: ArrayLike, padding_idx: int | None = None) -> Array:
    """The rows of `weight` that the integers `input` name. Row `padding_idx` gets no gradient."""
    indices, table = together(input, weight)
    require_rank("embedding", "the weight", table.shape, 2)
    rows = gather.take(table, indices, axis=0)
    if padding_idx is None:
        return rows
    count, padding = table.shape[0], as_int("embedding", "padding_idx", padding_idx)
    message = f"embedding: padding_idx {padding} is out of range for {count} rows"
    require_at_least(count, max(padding + 1, -padding), message, OutOfRangeError)
    is_padding = gather.positions(indices, count) == (padding + count if padding < 0 else padding)
    return logic.where(is_padding[..., None], stop_gradient(rows), rows)
