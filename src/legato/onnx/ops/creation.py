"""Ops that make a tensor from attributes and sizes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

import legato as lg
from legato import Array
from legato.onnx.importer.graphs import Host, as_dtype
from legato.onnx.importer.registry import Sizes, op
from legato.onnx.importer.values import SMALL, Ratio, Value, Wire, elements_of, is_float, to_array
from legato.onnx.shapes import sizes

if TYPE_CHECKING:
    from legato.onnx.importer.walk import Scope


@op("Constant", folds=True, limits="no strings")
def constant(**attributes: Any) -> Host:
    ((name, value),) = attributes.items()
    return np.asarray(value, np.float32 if "float" in name else np.int64 if "int" in name else None)


@op("ConstantOfShape", folds=True)
def constant_of_shape(shape: Sizes, *, value: Host | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    static = [size for size in shape if isinstance(size, int)]
    if len(static) == len(shape) and math.prod(static) <= SMALL:
        return np.full(static, fill)
    return lg.broadcast_to(to_array(fill), shape)


@op("Range", precision="own", folds=True)
def range_(start: Wire, limit: Wire, delta: Host, *, stash_type: int = 1, scope: Scope) -> Value:
    dtype, (step,) = delta.dtype, elements_of(delta).flat
    wide = lg.float64 if is_float(dtype) else lg.int64
    # A whole limit is read as it is, so that its other uses have the same size.
    if any(x.roots is None for x in (start, limit)[: 1 + is_float(dtype)]):
        low, high = (to_array(x.value).astype(wide).reshape(()) for x in (start, limit))
        steps = lg.ceil((high - low) / step) if is_float(dtype) else -((low - high) // step)
        (count,) = scope.sizes(Wire(lg.maximum(steps, 0)))
        return (low + lg.arange(count) * lg.asarray(step, wide)).astype(dtype)
    first, end = (elements_of(scope.resolved(x).value).item() for x in (start, limit))
    if isinstance(first, int | float) and isinstance(end, int | float):
        count = max(
            math.ceil((end - first) / step) if is_float(dtype) else -((first - end) // step), 0
        )
        if count <= SMALL:
            return np.asarray(first + np.arange(count) * step).astype(dtype)
    else:
        a, b, c = map(Ratio.of, (first, end, step))
        if is_float(dtype) and not all(x.is_simple for x in (a, b, c)):
            return range_(Wire(start.value), limit, delta, scope=scope)
        span = (b.top * a.bottom - a.top * b.bottom) * c.bottom
        count = sizes.positive_part(-(-span // (a.bottom * b.bottom * c.top)))
    places = lg.arange(count, dtype=wide)
    plain = step == 1 and isinstance(first, int | float) and first == 0
    return (
        places if plain else to_array(start.value).reshape(()).astype(wide) + places * step
    ).astype(dtype)


@op("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Array:
    rows, columns = x.shape
    diagonal = lg.arange(columns) - lg.arange(rows)[:, None] == k
    return diagonal.astype(as_dtype(dtype) if dtype else x.dtype)


@op("OneHot")
def one_hot(indices: Array, depth: Sizes, values: Array, *, axis: int = -1) -> Array:
    places = indices.astype(lg.int64)[..., None]
    hot = lg.where(places < 0, places + depth[0], places) == lg.arange(depth[0])
    return lg.moveaxis(lg.where(hot, values[1], values[0]), -1, axis)
