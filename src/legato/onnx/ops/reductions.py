"""Reductions, cumulative sums and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable

import legato as lg
from legato import Array, extend, nn
from legato.onnx.importer.graphs import Node
from legato.onnx.importer.registry import Ints, op
from legato.onnx.importer.values import is_float, widened
from legato.onnx.ops.gathering import along
from legato.onnx.ops.shapes import narrow
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import as_axis

Axes = tuple[int, ...]


def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True)


def _extreme(x: Array, axes: Axes, greatest: bool) -> Array:
    if x.dtype == lg.bool:
        return (x.any if greatest else x.all)(axes, keepdims=True)
    if any(sizes.same(x.shape[axis], 0) for axis in axes):
        low, high = (
            (-math.inf, math.inf)
            if is_float(x.dtype)
            else (lg.iinfo(x.dtype).min, lg.iinfo(x.dtype).max)
        )
        return lg.full(_sum(x, axes).shape, low if greatest else high, dtype=x.dtype)
    return (x.max if greatest else x.min)(axes, keepdims=True)


def _real(x: Array) -> Array:
    return x if is_float(x.dtype) else x.astype(lg.float64)


def _mean(x: Array, axes: Axes) -> Array:
    """That of no elements is 0, as in ONNX Runtime."""
    count = math.prod(x.shape[axis] for axis in axes)
    if sizes.provably(count, 1):
        return _real(x).mean(axes, keepdims=True)
    return _sum(_real(x), axes) / extend.max_size(count, 1)


_REDUCTIONS: dict[str, Callable[[Array, Axes], Array]] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: lg.sqrt(_sum(_real(x) * _real(x), axes)),
    "ReduceLogSum": lambda x, axes: lg.log(_sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: lg.logsumexp(_real(x), axes, keepdims=True),
    "ReduceMax": lambda x, axes: _extreme(x, axes, greatest=True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: _extreme(x, axes, greatest=False),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


@op(*_REDUCTIONS, precision="wide", folds=True)
def reduce(
    x: Array,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    node: Node,
) -> Array:
    every = () if noop_with_empty_axes else range(x.ndim)
    listed = tuple({as_axis(axis, x.ndim) for axis in axes or every})
    function = _REDUCTIONS[node.op]
    if x.dtype.kind in "iu" and x.dtype.itemsize < 8 and node.op not in ("ReduceMax", "ReduceMin"):
        # ONNX Runtime saturates these.
        bounds = lg.iinfo(x.dtype)
        result = lg.clip(function(_real(x), listed), bounds.min, bounds.max).astype(x.dtype)
    else:
        result = function(widened(x), listed).astype(x.dtype)
    return result if keepdims else lg.squeeze(result, listed)


@op("ArgMax", "ArgMin", folds=True)
def position_of_extreme(
    x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, node: Node
) -> Array:
    find = lg.argmax if node.op == "ArgMax" else lg.argmin
    found = find(lg.flip(x, axis=axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


@op("CumSum", "CumProd", precision="wide", folds=True)
def cumulative(x: Array, axes: Ints, *, exclusive: int = 0, reverse: int = 0, node: Node) -> Array:
    axis = as_axis(axes[0], x.ndim)
    function = lg.cumulative_sum if node.op == "CumSum" else lg.cumulative_prod
    rows = lg.flip(x, axis=axis) if reverse else x
    running = function(rows, axis=axis, dtype=x.dtype, include_initial=bool(exclusive))
    running = narrow(running, axis, 0, x.shape[axis])
    return lg.flip(running, axis=axis) if reverse else running


def _hardmax(x: Array, axis: int) -> Array:
    if sizes.same(x.shape[axis], 0):
        return x
    return (along(axis, x.shape[axis], x.ndim) == x.argmax(axis, keepdims=True)).astype(x.dtype)


@op("Softmax", "LogSoftmax", "Hardmax")
def softmax(x: Array, *, axis: int | None = None, node: Node) -> Array:
    function: Callable[[Array, int], Array]
    function = {"Softmax": nn.softmax, "LogSoftmax": nn.log_softmax, "Hardmax": _hardmax}[node.op]
    if node.version >= 13:
        return function(x, as_axis(-1 if axis is None else axis, x.ndim))
    # It was taken over all the axes from `axis` on.
    first = as_axis(1 if axis is None else axis, x.ndim)
    return function(x.reshape(*x.shape[:first], math.prod(x.shape[first:])), first).reshape(x.shape)
