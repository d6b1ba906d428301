"""Making arrays from a shape."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import current_builder
from legato.ir.dim import Size
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.ops.core.apply import apply_many
from legato.ops.core.arguments import as_choice, as_shape, as_size, require_rank
from legato.ops.core.array import Array, ArrayLike, ShapeLike
from legato.ops.core.conversion import asarray, device_of, result_type, together
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.pointwise import arithmetic, logic
from legato.ops.pointwise.declare import Elementwise
from legato.ops.shape.views import broadcast_to, reshape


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


def empty(shape: ShapeLike, dtype: Any = None, *, device: str | None = None) -> Array:
    """The same as `zeros`, since an array cannot be filled in later."""
    return zeros(shape, dtype, device=device)


def empty_like(x: ArrayLike, /, *, dtype: Any = None, device: str | None = None) -> Array:
    """The same as `zeros_like`, since an array cannot be filled in later."""
    return zeros_like(x, dtype=dtype, device=device)


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: Size,
    *,
    dtype: Any = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced values from `start` to `stop`, which is the last if `endpoint`.

    They are computed in double precision, and rounded down for an integer `dtype`.
    """
    (count,) = as_shape("linspace", [num])
    device = device or device_of([start, stop])
    for end in (start, stop):
        require_rank("linspace", "each end", asarray(end, None, device).shape, 0)
    natural = result_type(start, stop, 0.0)
    first, last = (
        asarray(end, dtypes.EXACT[dtypes.kind(natural)], device) for end in (start, stop)
    )
    steps = dim.maximum(count - 1 if endpoint else count, 1)
    index = arange(count, device=device)
    values = logic.where(index == steps, last, index * ((last - first) / steps) + first)
    wanted = natural if dtype is None else dtypes.as_dtype(dtype)
    if dtypes.kind(wanted) == "int" and dtypes.kind(natural) == "float":
        values = arithmetic.floor(values)
    return values.astype(wanted)


def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> list[Array]:
    """For each vector, its coordinate at every point of their grid.

    The grid's axes are in the order of the vectors for "ij". "xy" swaps the first two.
    """
    as_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    vectors = together(*arrays)
    for vector in vectors:
        require_rank("meshgrid", "each array", vector.shape, 1)
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].shape[0] for axis in axes]
    return [
        broadcast_to(reshape(vector, [vector.size, *[1] * (len(axes) - 1 - axis)]), shape)
        for vector, axis in zip(vectors, axes, strict=True)
    ]


def _diagonals(rows: Size, columns: Size, device: str | None) -> Array:
    """The number of the diagonal that each element of a matrix is on."""
    return arange(columns, device=device) - arange(rows, device=device)[:, None]


def eye(
    n_rows: Size,
    n_cols: Size | None = None,
    /,
    *,
    k: Size = 0,
    dtype: Any = None,
    device: str | None = None,
) -> Array:
    """A matrix of zeros with ones on the diagonal that is `k` above the main one."""
    rows, columns = as_shape("eye", (n_rows, n_rows if n_cols is None else n_cols))
    chosen = _diagonals(rows, columns, device) == as_size("eye", "k", k)
    return chosen.astype(float if dtype is None else dtype)


def _triangle(name: str, x: ArrayLike, k: Size, keeps: Elementwise) -> Array:
    array = asarray(x)
    if array.ndim < 2:
        raise ShapeError(f"{name} needs two axes or more, not shape {list(array.shape)}")
    diagonals = _diagonals(array.shape[-2], array.shape[-1], array.device)
    return logic.where(keeps(diagonals, as_size(name, "k", k)), array, False)


def tril(x: ArrayLike, /, *, k: Size = 0) -> Array:
    """Each matrix of `x` with zeros above the diagonal that is `k` above the main one."""
    return _triangle("tril", x, k, logic.less_equal)


def triu(x: ArrayLike, /, *, k: Size = 0) -> Array:
    """Each matrix of `x` with zeros below the diagonal that is `k` above the main one."""
    return _triangle("triu", x, k, logic.greater_equal)
