"""What the ops that computed some indices prove about whether a position can come twice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from legato.ir import dim
from legato.ir.dim import Shape, Size
from legato.ir.graph import Node, Value
from legato.ops.core.array import Array

# A longer chain of views and arithmetic is not followed.
_MAX_DEPTH = 16


@dataclass(frozen=True)
class _Distinct:
    """Indices that are not negative, and that differ along `axis` when the other axes stay put."""

    axis: int
    #: Whether they are the same along the other axes.
    alone: bool
    #: Whether they are 0, 1, 2 and so on.
    counts: bool = False


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if not dim.same(size, 1)]


def _scalar(value: Value) -> int | None:
    node = value.node
    if node and node.op.name == "constant" and not value.type.shape and node.params["data"].on_host:
        return int(node.params["data"].content.item())
    return None


def _constant(node: Node) -> _Distinct | None:
    data, axes = node.params["data"], _long_axes(node.output.type.shape)
    if data.on_host and len(axes) == 1 and (data.content >= 0).all():
        return (
            _Distinct(axes[0], True) if np.unique(data.content).size == data.content.size else None
        )
    return None


def _reshaped(node: Node, fact: _Distinct) -> _Distinct | None:
    old, new = node.inputs[0].type.shape, node.output.type.shape
    before, after = _long_axes(old), _long_axes(new)
    alike = dim.same_shape(tuple(old[a] for a in before), tuple(new[a] for a in after))
    return replace(fact, axis=after[before.index(fact.axis)]) if alike else None


def _sliced(node: Node, fact: _Distinct) -> _Distinct:
    start, step = (node.params[name][fact.axis] for name in ("starts", "steps"))
    return replace(fact, counts=fact.counts and dim.same(start, 0) and step == 1)


def _cast(node: Node, fact: _Distinct) -> _Distinct | None:
    dtype, length = node.output.type.dtype, node.output.type.shape[fact.axis]
    if dtype.kind not in "iu":
        return None
    fits = fact.counts and dim.at_least(int(np.iinfo(dtype).max), length)
    return fact if fits or np.can_cast(node.inputs[0].type.dtype, dtype) else None


def _shifted_or_scaled(node: Node, fact: _Distinct) -> _Distinct | None:
    # What stays this small cannot wrap around.
    by, wide = _scalar(node.inputs[1]), node.output.type.dtype.itemsize == 8
    small = by is not None and 0 < by < 2**24
    return (
        replace(fact, counts=False)
        if wide and small and (fact.counts or node.op.name == "add")
        else None
    )


_KEEPS: dict[str, Callable[[Node, _Distinct], _Distinct | None]] = {
    "reshape": _reshaped,
    "slice": _sliced,
    "cast": _cast,
    "add": _shifted_or_scaled,
    "multiply": _shifted_or_scaled,
    "transpose": lambda node, fact: replace(fact, axis=node.params["axes"].index(fact.axis)),
    "broadcast": lambda node, fact: replace(
        fact, axis=fact.axis + node.output.type.ndim - node.inputs[0].type.ndim
    ),
}


def _never_chosen(condition: Value, depth: int) -> bool:
    """Whether it asks if indices are negative, and they are not."""
    node = condition.node
    if not (node and node.op.name == "less" and node.inputs[1].type.dtype.kind == "i"):
        return False
    return _scalar(node.inputs[1]) == 0 and _distinct(node.inputs[0], depth) is not None


def _distinct(value: Value, depth: int = _MAX_DEPTH) -> _Distinct | None:
    node, fact = value.node, None
    if node is None or not depth:
        return None
    name = node.op.name
    if name == "iota":
        fact = _Distinct(0, alone=True, counts=True)
    elif name == "argsort":
        fact = _Distinct(node.params["axis"], alone=len(_long_axes(value.type.shape)) == 1)
    elif name == "constant":
        fact = _constant(node)
    elif name == "where" and node.inputs[2].type is value.type:
        fact = (
            _distinct(node.inputs[2], depth // 2)
            if _never_chosen(node.inputs[0], depth // 2)
            else None
        )
    elif name in _KEEPS and (fact := _distinct(node.inputs[0], depth - 1)):
        fact = _KEEPS[name](node, fact)
    return fact if fact and not dim.same(value.type.shape[fact.axis], 1) else None


def _facts(indices: Sequence[Array], picked: Shape) -> list[_Distinct | None]:
    """With the axes counted in `picked`, the shape that the indices broadcast to."""
    found = ((x, None if x._value is None else _distinct(x._value)) for x in indices)
    return [fact and replace(fact, axis=fact.axis + len(picked) - x.ndim) for x, fact in found]


def are_unique(indices: Sequence[Array], picked: Shape) -> bool:
    """Whether it is certain that no two elements of `picked` have the same indices."""
    facts = [fact for fact in _facts(indices, picked) if fact]
    left = set(_long_axes(picked)) - {fact.axis for fact in facts if fact.alone}
    return not left or any({fact.axis} == left for fact in facts)


def lines(indices: Sequence[Array], picked: Shape, lengths: Sequence[Size]) -> dict[int, int]:
    """For axes of `picked`, the number of an index that counts through all of its own axis along
    it. Elements that differ along such an axis never meet.
    """
    return {
        fact.axis: number
        for number, fact in enumerate(_facts(indices, picked))
        if fact and fact.counts and dim.same(picked[fact.axis], lengths[number])
    }
