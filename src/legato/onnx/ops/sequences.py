"""Sequences and optionals, which exist only at import: as lists, and as a value or None."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

import legato as lg
from legato import Array
from legato.onnx import limits
from legato.onnx.importer.graphs import Host
from legato.onnx.importer.registry import Ints, op
from legato.onnx.importer.values import Value, Wire, to_array
from legato.onnx.ops.shapes import narrow
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import as_axis

if TYPE_CHECKING:
    from legato.onnx.importer.walk import Scope

_INSIDE = "inside the model, with a fixed length"


@op("SequenceConstruct", "SequenceEmpty", precision="own", limits=_INSIDE)
def construct(*items: Value, dtype: int = 1) -> list[Value]:
    return list(items)


@op("SequenceAt", precision="own", limits=_INSIDE)
def item_at(items: Any, position: Ints) -> Any:
    return items[position[0]]


@op("SequenceLength", limits=_INSIDE)
def length(items: Any) -> Host:
    return np.array(len(items))


@op("SequenceInsert", precision="own", limits=_INSIDE)
def insert(items: Any, item: Value, position: Ints | None = None) -> list[Value]:
    place = position[0] if position else len(items)
    if abs(place) > len(items):
        raise lg.OutOfRangeError(f"the position {place} is outside a sequence of {len(items)}")
    return [*items[:place], item, *items[place:]]


@op("SequenceErase", precision="own", limits=_INSIDE)
def erase(items: Any, position: Ints | None = None) -> list[Value]:
    rest = list(items)
    del rest[position[0] if position else -1]
    return rest


@op("SplitToSequence", limits=_INSIDE)
def split(
    x: Array, parts: Wire | None = None, *, axis: int = 0, keepdims: int = 1, scope: Scope
) -> list[Array]:
    axis = as_axis(axis, x.ndim)
    if parts is None or not parts.value.ndim:
        each, total = 1 if parts is None else scope.host(parts).item(), sizes.fixed(x.shape[axis])
        limits.PIECES.check(total / max(each, 1))
        counts: list[Any] = [min(each, total - start) for start in range(0, total, each)]
    else:
        counts = scope.sizes(parts)
        limits.PIECES.check(len(counts))
    starts = itertools.accumulate(counts, initial=0)
    pieces = [narrow(x, axis, start, count) for start, count in zip(starts, counts, strict=False)]
    return pieces if keepdims or parts else [lg.squeeze(piece, axis) for piece in pieces]


@op("ConcatFromSequence", limits=_INSIDE)
def concat(items: Any, *, axis: int, new_axis: int = 0) -> Array:
    return (lg.stack if new_axis else lg.concat)(list(map(to_array, items)), axis=axis)


@op("Optional", "OptionalGetElement", precision="own")
def optional(x: Wire | None = None, *, type: Any = None) -> Wire | None:
    return x


@op("OptionalHasElement")
def has_element(x: Wire | None = None) -> Host:
    return np.array(x is not None)
