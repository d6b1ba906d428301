"""Reductions over segments of an axis, whose lengths are data."""

from __future__ import annotations

from typing import Any

import legato as lg
from legato import Array, extend
from legato.torch.lowering.interpreter import cast, provided, widen
from legato.torch.lowering.registry import lowers
from legato.torch.ops.indexing import scatter_along, searchsorted

_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "max": -lg.inf, "min": lg.inf}
_UPDATES = {"sum": "add", "mean": "add", "prod": "multiply", "max": "max", "min": "min"}


class _Segments:
    """Those of the last axis of the lengths or offsets. The data may have more axes after it."""

    def __init__(self, data: Array, lengths: Array | None, offsets: Array | None) -> None:
        if offsets is None:
            assert lengths is not None
            offsets = lg.cumulative_sum(lengths, axis=-1, dtype=lg.int64, include_initial=True)
        self.offsets, self.axis = cast(offsets, lg.int64), offsets.ndim - 1
        self._count, inner = offsets.shape[-1] - 1, (..., *[None] * (data.ndim - offsets.ndim))
        self.lengths = (self.offsets[..., 1:] - self.offsets[..., :-1])[inner]
        positions = lg.broadcast_to(lg.arange(data.shape[self.axis]), data.shape[: offsets.ndim])
        found = searchsorted(self.offsets, positions, right=True, side=None, sorter=None) - 1
        # What lies in no segment goes to a spare one.
        self._owners = lg.broadcast_to(lg.where(found < 0, self._count, found)[inner], data.shape)

    def reduce(self, data: Array, name: str, initial: Any = None) -> Array:
        shape = [self._count + 1 if n == self.axis else x for n, x in enumerate(data.shape)]
        start = cast(_IDENTITIES[name] if initial is None else initial, data.dtype)
        total = scatter_along(
            lg.broadcast_to(start, shape), self.axis, self._owners, data, _UPDATES[name]
        )
        return extend.narrow(total, self.axis, 0, self._count)

    def spread(self, values: Array) -> Array:
        """Each segment's value at each of its elements, and 0 outside them all."""
        widths = [(0, int(n == self.axis)) for n in range(values.ndim)]
        return lg.take_along_axis(lg.pad(values, widths), self._owners, axis=self.axis)


@lowers("segment_reduce")
def segment_reduce(
    data: Array, name: str, *, lengths: Any, offsets: Any, unsafe: bool, initial: Any
) -> Array:
    segments = _Segments(data, lengths, offsets)
    result = segments.reduce(widen(data), name, initial)
    if name == "mean":
        counts = segments.lengths if initial is None else lg.maximum(segments.lengths, 1)
        result = result / cast(counts, result.dtype)
    ends, length = segments.offsets[..., -1], data.shape[segments.axis]
    fits = ends <= length if unsafe or lengths is None else ends == length
    holds = (segments.lengths >= 0).all() & fits
    return provided(result, holds, "segments must have no negative length, and add up to the data")


@lowers("_segment_reduce_backward")
def segment_reduce_backward(
    grad: Array, result: Array, data: Array, name: str, *, lengths: Any, offsets: Any, initial: Any
) -> Array:
    segments, grad, data = _Segments(data, lengths, offsets), widen(grad), widen(data)
    if name == "mean":
        grad = grad / cast(segments.lengths, grad.dtype)
    if name in ("sum", "mean"):
        return segments.spread(grad)
    if name == "prod":
        is_zero, factors = cast(data == 0, data.dtype), lg.where(data == 0, 1, data)
        other_zeros = segments.spread(segments.reduce(is_zero, "sum")) - is_zero
        others = segments.spread(grad * segments.reduce(factors, "prod", initial)) / factors
        return lg.where(other_zeros > 0, 0, others)
    chosen = (data == segments.spread(widen(result))) | (data != data)
    ties = segments.reduce(cast(chosen, data.dtype), "sum")
    return lg.where(chosen, segments.spread(grad / ties), 0)
