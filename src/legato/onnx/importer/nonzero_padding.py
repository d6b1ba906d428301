"""Sparing the read-back of a `NonZero` whose rows are gathered, worked on, and scattered back.

That is how `y[mask] = f(x[mask])` is exported. The result of `NonZero` can then have a row for
every element, if nothing ever mixes its rows or uses their number: the rows beyond the true ones
gather from place 0, and scatter nowhere. A first trace, with the true number as a size, shows
whether that holds.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import legato as lg
from legato import extend
from legato.onnx.importer.graphs import Graph, Node
from legato.onnx.importer.values import Ratio, Symbolic, Wire, is_float, to_array
from legato.onnx.ops.elementwise import ELEMENTWISE
from legato.onnx.ops.gathering import scatter_nd
from legato.onnx.shapes import sizes

_GATHERS = ("Gather", "GatherElements", "GatherND")
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ArgMax", "ArgMin")
# These keep rows apart whenever the axis of the rows comes through them.
_HARMLESS = {*ELEMENTWISE, *_REDUCTIONS, "Concat", "ConstantOfShape", "Expand", "Identity"}
_HARMLESS |= {"Split", "Squeeze", "Transpose", "Unsqueeze"}
# The operand in which an op may be given the number of rows.
_TAKES_COUNT = {"ConstantOfShape": 0, "Expand": 1, "Range": 1, "Reshape": 1, "Slice": 2}


@dataclass(frozen=True)
class _Rows:
    """In the indices of a gather or scatter, the axis that has the rows of a `NonZero`."""

    source: Node
    axis: int
    #: The axis of the data that has them too, if any.
    data_axis: int | None


@dataclass
class Padding:
    padded: frozenset[Node] = frozenset()
    indexed: Mapping[Node, _Rows] = field(default_factory=dict)
    counts: dict[Node, lg.Array] = field(default_factory=dict)

    def operands(self, node: Node, operands: Sequence[Wire | None]) -> Sequence[Wire | None]:
        if node not in self.indexed or node.op not in _GATHERS:
            return operands
        assert operands[1] is not None
        indices = to_array(operands[1].value)
        return [operands[0], Wire(lg.where(self.live(node, indices), indices, 0))]

    def result(self, node: Node, operands: Sequence[Wire | None]) -> lg.Array | None:
        if not (node in self.padded or (node in self.indexed and node.op == "ScatterND")):
            return None
        x, *rest = (to_array(wire.value) for wire in operands if wire)
        if node in self.padded:
            self.counts[node] = lg.count_nonzero(x)
            return lg.stack(lg.nonzero(x if x.ndim else x[None], size=x.size))
        rows, (indices, updates) = self.indexed[node], rest
        if rows.data_axis is not None:
            # A place that counts from the end must do so from that of the true rows.
            from_end = (lg.arange(indices.shape[-1]) == rows.data_axis) & (indices < 0)
            indices = lg.where(from_end, indices + self.counts[rows.source], indices)
        live = self.live(node, indices)[..., 0]
        return scatter_nd(
            x, indices, updates, reduction=node.attributes.get("reduction", "none"), live=live
        )

    def live(self, node: Node, indices: lg.Array) -> lg.Array:
        rows = self.indexed[node]
        places = lg.arange(indices.shape[rows.axis]) < self.counts[rows.source]
        return places.reshape(-1, *[1] * (indices.ndim - 1 - rows.axis))


def plan(graph: Graph, wires: Mapping[str, Wire]) -> Padding:
    """What can be padded, judging by the wires of a trace in which nothing was."""
    sources: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if node.op == "NonZero" and isinstance(
            count := wires[node.outputs[0]].value.shape[1], lg.Dim
        ):
            sources.setdefault(str(count), []).append(node)
    names = {name: _names(wire.value) for name, wire in wires.items()}
    refused = set[str]().union(*(names[port.name] for port in graph.outputs))
    indexed: dict[str, dict[Node, _Rows]] = {name: {} for name in sources}
    for node in graph.nodes:
        involved = set[str]().union(*(names[name] for name in node.needs)) & sources.keys()
        for name in involved:
            values = [wires[x].value if x else None for x in node.inputs]
            results = [wires[x].value for x in node.outputs if x]
            if len(involved) > 1 or not _keeps_rows(node, name, values, results):
                refused.add(name)
            elif (
                node.op in (*_GATHERS, "ScatterND") and (axis := _axis(values[1], name)) is not None
            ):
                indexed[name][node] = _Rows(sources[name][0], axis, _axis(values[0], name))
    kept = [name for name in sources if name not in refused]
    return Padding(
        frozenset(node for name in kept for node in sources[name]),
        {node: rows for name in kept for node, rows in indexed[name].items()},
    )


def _names(value: Any) -> set[str]:
    """The dynamic sizes in the shape or the elements of `value`."""
    if isinstance(value, list):
        return set[str]().union(*map(_names, value))
    elements = value.elements.flat if isinstance(value, Symbolic) else getattr(value, "shape", ())
    return set[str]().union(
        *(extend.size_names(Ratio.of(x).top) for x in elements if isinstance(x, lg.Dim | Ratio))
    )


def _axis(value: Any, name: str) -> int | None:
    """The one axis that is the size `name`, if no other is made of it."""
    shape = getattr(value, "shape", ())
    axes = [n for n, size in enumerate(shape) if name in extend.size_names(size)]
    return axes[0] if len(axes) == 1 and str(shape[axes[0]]) == name else None


def _aligned(node: Node, values: Sequence[Any], rows: int | None) -> Sequence[Any]:
    """The operands whose axes are matched with those of the result, from the last."""
    if node.op == "GatherElements":
        return [] if node.attributes.get("axis", 0) % values[0].ndim == rows else values[:1]
    if node.op in ELEMENTWISE or node.op == "Concat":
        return values
    return {"Expand": values[:1], "Gemm": values[2:]}.get(node.op, [])


def _lines_up(value: Any, name: str, result: Any) -> bool:
    """Whether `value` has the rows or broadcasts over them: no other size would fit the padding."""
    shape, axis = getattr(value, "shape", ()), (_axis(result, name) or 0) - result.ndim
    return len(shape) < -axis or str(shape[axis]) in (name, "1")


def _keeps_rows(node: Node, name: str, values: Sequence[Any], results: Sequence[Any]) -> bool:
    if node.subgraphs or node.body:
        return False
    if all(isinstance(x, np.ndarray | Symbolic) for x in results):
        # Sizes may be moved about, or found not to be -1, but nothing may be computed from them.
        moves = (
            "Cast",
            "Concat",
            "Gather",
            "Reshape",
            "Shape",
            "Slice",
            "Squeeze",
            "Unsqueeze",
            "Where",
        )
        tested = node.op == "Equal" and any(
            isinstance(x, np.ndarray) and (x < 0).all() for x in values
        )
        return node.op in moves or tested
    for number, x in enumerate(values):
        counted = isinstance(x, Symbolic) and number == _TAKES_COUNT.get(node.op)
        if name in _names(x) and not counted and _axis(x, name) is None:
            return False
    x, axis = values[0], _axis(values[0], name)
    if node.op == "ScatterND":
        rows = _axis(values[1], name)
        return rows is not None and rows < values[1].ndim - 1 and _axis(values[2], name) == rows
    kept = [_axis(result, name) for result in results]
    if None in kept:
        return False
    if not all(_lines_up(other, name, results[0]) for other in _aligned(node, values, kept[0])):
        return False
    if node.op in ("Div", "Mod") and not is_float(x.dtype):
        # A row of padding could divide by zero.
        return name not in _names(values[1])
    if node.op in ("MatMul", "Gemm"):
        weight = values[1]
        return isinstance(weight, np.ndarray) and weight.ndim == 2
    if node.op == "Reshape" and axis is not None:
        return sizes.same(math.prod(x.shape[:axis]), math.prod(results[0].shape[: kept[0]]))
    if node.op in ("Gather", "GatherElements"):
        return axis != int(node.attributes.get("axis", 0) % x.ndim)
    if node.op == "GatherND":
        return axis is None and kept[0] == _axis(values[1], name)
    if node.op in ("Softmax", "LogSoftmax"):
        first = node.attributes.get("axis", -1 if node.version >= 13 else 1) % x.ndim
        return axis is not None and (axis < first or (axis > first and node.version >= 13))
    if node.op == "CumSum":
        return isinstance(values[1], np.ndarray) and int(values[1].item()) % int(x.ndim) != axis
    if node.op == "Slice":
        steps = values[4] if len(values) > 4 else None
        return axis is not None and (
            steps is None or (isinstance(steps, np.ndarray) and all(steps > 0))
        )
    if node.op == "Pad":
        pads = values[1] if len(values) in (2, 3) else None
        return isinstance(pads, np.ndarray) and not pads.reshape(2, -1)[:, axis].any()
    return node.op in _HARMLESS or node.op == "Range"
