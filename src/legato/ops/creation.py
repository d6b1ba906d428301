"""Making arrays from a shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.builder import current_builder
from legato.ir.errors import ArgumentError
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.ops.array import Array, ArrayLike, ShapeLike
from legato.ops.conversion import asarray
from legato.ops.core import apply_many
from legato.ops.definition import FREE, Given, Primitive, Sample
from legato.ops.views import broadcast_to


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: str | None = None
) -> Array:
    """Values from `start` up to but not including `stop`. The ends may be dynamic sizes."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = (
        x.item() if isinstance(x, Array | np.ndarray) else x for x in (start, stop, step)
    )
    if step == 0:
        raise ArgumentError("arange: step must not be 0")
    whole = all(map(dim.is_size, (start, stop, step)))
    if whole:
        start, stop, step = (x if isinstance(x, dim.Dim) else int(x) for x in (start, stop, step))
        count = -((start - stop) // step)
    else:
        start, stop, step = float(start), float(stop), float(step)
        count = math.ceil((stop - start) / step)
    if isinstance(count, dim.Dim) and current_builder.get() is None:
        raise ArgumentError(f"the size {count} has a value only inside jit")
    (values,) = apply_many(iota_p, (), {"count": dim.maximum(count, 0)}, device)
    if not whole:
        values = values.astype(dtypes.float64) * step + start
    elif not (dim.same(start, 0) and dim.same(step, 1)):
        values = values * step + start
    return values.astype((int if whole else float) if dtype is None else dtype)


iota_p = Primitive(
    name="iota",
    infer=lambda *, count: TensorType((count,), dtypes.int64),
    reference=lambda *, count: np.arange(count, dtype=np.int64),
    role="view",
    loop=lambda at, *, count: ex.index_value(at.index[0]),
    size_params=("count",),
    samples=[Sample(lambda x: x + arange(2, 2 + 3 * x.shape[0], 3), Given((FREE,)))],
)


def full(
    shape: ShapeLike, fill_value: ArrayLike, *, dtype: Any = None, device: str | None = None
) -> Array:
    """An array of `shape` in which every element is `fill_value`."""
    return broadcast_to(asarray(fill_value, dtype, device), shape)


def zeros(shape: ShapeLike, dtype: Any = None, *, device: str | None = None) -> Array:
    """An array of zeros, float32 unless `dtype` says otherwise."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: ShapeLike, dtype: Any = None, *, device: str | None = None) -> Array:
    """An array of ones, float32 unless `dtype` says otherwise."""
    return full(shape, 1.0, dtype=dtype, device=device)


def full_like(
    x: ArrayLike, /, fill_value: ArrayLike, *, dtype: Any = None, device: str | None = None
) -> Array:
    """`full` with the shape of `x` and, by default, its dtype and device."""
    like = asarray(x)
    dtype = like.dtype if dtype is None else dtype
    return full(like.shape, fill_value, dtype=dtype, device=device or like.device)


def zeros_like(x: ArrayLike, /, *, dtype: Any = None, device: str | None = None) -> Array:
    """Zeros with the shape of `x` and, by default, its dtype and device."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: ArrayLike, /, *, dtype: Any = None, device: str | None = None) -> Array:
    """Ones with the shape of `x` and, by default, its dtype and device."""
    return full_like(x, 1, dtype=dtype, device=device)
