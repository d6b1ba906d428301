"""Rows of a batch that have their own lengths, which nothing beyond may change."""

from collections.abc import Callable
from typing import TypeAlias

import legato as lg
from legato import Array

#: What training does to features [batch, frames, channels], given each row's length.
Augment: TypeAlias = Callable[[Array, Array], Array] | None


def masked(x: Array, lengths: Array, axis: int) -> Array:
    """`x` with zeros beyond each row's length along `axis`."""
    is_live = lg.arange(x.shape[axis], dtype=lg.int32) < lengths[:, None]
    shape = [size if n in (0, axis) else 1 for n, size in enumerate(x.shape)]
    return lg.where(is_live.reshape(shape), x, 0)


def moments(x: Array, lengths: Array, correction: int = 0) -> tuple[Array, Array]:
    """The mean and variance in float32 of [rows, ..., time], over each row's own time."""
    counts, axis = lengths.reshape(-1, *[1] * (x.ndim - 1)), x.ndim - 1

    def mean(values: Array, fewer: int) -> Array:
        return masked(values, lengths, axis).sum(-1, keepdims=True) / lg.maximum(counts - fewer, 1)

    centre = mean(x.astype(lg.float32), 0)
    return centre, mean(lg.square(x.astype(lg.float32) - centre), correction)
