"""Selecting and replacing elements at positions that may come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import HostArray
from legato.ir.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import Index
from legato.ops import views
from legato.ops.arguments import as_axis, as_int, as_shape, as_size, replaced, require_rank
from legato.ops.array import Array, ArrayLike
from legato.ops.conversion import asarray, number_kind, promote, result_type, together
from legato.ops.core import apply
from legato.ops.definition import FREE, Given, Operand, Primitive, Sample, Site


def _require_integers(name: str, *indices: TensorType) -> None:
    for index in indices:
        if dtypes.kind(index.dtype) != "int":
            raise DTypeError(f"{name}: indices must be integers, not {index.dtype}")


def _position(at: Site, name: str, index: Expr, length: Size, extent: Size) -> tuple[Size, Expr]:
    """`index`, counted from `length` if negative, and whether it is then below `extent`."""
    position = ex.cast(index, dtypes.int64)
    if index.dtype.kind == "i":
        position = ex.select(position < 0, position + ex.index_value(length), position)
    inside = (position >= 0) & (position < ex.index_value(extent))
    valid = at.check(inside, f"{name}: an index is out of range")
    return ex.as_index(position, extent), valid


def _read(x: Operand, index: Index, valid: Expr) -> Expr:
    """The element, in a form that needs `valid` even if `x` is computed and has no load to mask."""
    element = x(index, valid)
    return (
        element if element.op == "load" else ex.select(valid, element, ex.literal(0, element.dtype))
    )


def _infer_take(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    _require_integers("take", indices)
    return TensorType(replaced(x.shape, axis, *indices.shape), x.dtype)


def _host_take(x: HostArray, indices: HostArray, *, axis: int) -> HostArray:
    length = x.shape[axis]
    bad = indices[(indices < -length) | (indices >= length)]
    if bad.size:
        raise OutOfRangeError(f"take: index {bad[0]} is out of range for a length of {length}")
    return np.take(x, indices.astype(np.int64), axis)


def _take_loop(at: Site, x: Operand, indices: Operand, *, axis: int) -> Expr:
    end = axis + len(indices.shape)
    position, valid = _position(
        at, "take", indices(at.index[axis:end]), x.shape[axis], x.shape[axis]
    )
    return _read(x, (*at.index[:axis], position, *at.index[end:]), valid)


def take(x: ArrayLike, indices: ArrayLike, /, *, axis: int | None = None) -> Array:
    """The slices of `x` at `indices` along `axis`, or the elements of the flattened `x`.

    A negative index counts from the end. One out of range is an `IndexError`.
    """
    array, picks = together(x, indices)
    if axis is None:
        array, axis = views.reshape(array, -1), 0
    return apply(take_p, array, picks, axis=as_axis("take", axis, array.ndim))


take_p = Primitive(
    name="take",
    infer=_infer_take,
    reference=_host_take,
    role="view",
    loop=_take_loop,
    samples=[
        Sample(
            lambda x, i: take(x, i, axis=0), Given((5, 8)), Given((FREE, 2), dtypes.int64, -5, 4)
        ),
        Sample(lambda x, i: x[:, i], Given((3, FREE)), Given((4,), dtypes.uint8, 0, 6)),
    ],
)


def _infer_window(name: str, x: TensorType, starts: Sequence[TensorType], shape: Shape) -> None:
    _require_integers(name, *starts)
    if not len(starts) == len(shape) == x.ndim:
        raise ShapeError(f"{name}: {x.ndim} axes need as many starts and sizes")
    for start in starts:
        require_rank(name, "each start", start.shape, 0)
    for size, length in zip(shape, x.shape, strict=True):
        require_at_least(length, size, f"{name}: {list(shape)} does not fit in {list(x.shape)}")


def _host_window(
    name: str, x: HostArray, starts: Sequence[HostArray], shape: Sequence[int]
) -> tuple[slice, ...]:
    window = []
    for start, size, length in zip(map(int, starts), shape, x.shape, strict=True):
        first = start + length if start < 0 else start
        if not 0 <= first <= length - size:
            raise OutOfRangeError(
                f"{name}: {size} elements from {start} are out of range for a length of {length}"
            )
        window.append(slice(first, first + size))
    return tuple(window)


def _window_index(
    at: Site, name: str, x: Operand, starts: Sequence[Operand], shape: Shape
) -> tuple[Index, Expr]:
    index = []
    inside = ex.TRUE
    for i, start, size, length in zip(at.index, starts, shape, x.shape, strict=True):
        first = start(())
        if first.op == "literal" and ex.literal_value(first) == 0:
            index.append(i)
        else:
            position, valid = _position(at, name, first, length, length - size + 1)
            index.append(position + i)
            inside = inside & valid
    return tuple(index), inside


def _starts(name: str, starts: Any) -> list[Any]:
    if not (isinstance(starts, Sequence) or getattr(starts, "ndim", 0) > 0):
        raise DTypeError(f"{name}: start_indices is a sequence, with a start for each axis")
    return list(starts)


def _infer_dynamic_slice(x: TensorType, *starts: TensorType, shape: Shape) -> TensorType:
    _infer_window("dynamic_slice", x, starts, shape)
    return TensorType(shape, x.dtype)


def dynamic_slice(
    operand: ArrayLike, start_indices: Sequence[ArrayLike] | Array, slice_sizes: Sequence[Size]
) -> Array:
    """The block of `slice_sizes` that begins at `start_indices`, which may be traced.

    A negative start counts from the end. A block that does not fit is an `IndexError`.
    """
    operands = together(operand, *_starts("dynamic_slice", start_indices))
    return apply(dynamic_slice_p, *operands, shape=as_shape("dynamic_slice", slice_sizes))


dynamic_slice_p = Primitive(
    name="dynamic_slice",
    infer=_infer_dynamic_slice,
    reference=lambda x, *starts, shape: x[_host_window("dynamic_slice", x, starts, shape)],
    role="view",
    loop=lambda at, x, *starts, shape: _read(
        x, *_window_index(at, "dynamic_slice", x, starts, shape)
    ),
    size_params=("shape",),
    samples=[
        Sample(
            lambda x, i: dynamic_slice(x, (i, 0), (3, 8)),
            Given((FREE, 8)),
            Given((), dtypes.int32, 0, 4),
        ),
        Sample(
            lambda x, i: dynamic_slice(x, (1, i), (2, 2)),
            Given((FREE, 8)),
            Given((), dtypes.int64, -8, -2),
        ),
    ],
)


def _infer_update(x: TensorType, update: TensorType, *starts: TensorType) -> TensorType:
    _infer_window("dynamic_update_slice", x, starts, update.shape)
    return x


def _host_update(x: HostArray, update: HostArray, *starts: HostArray) -> HostArray:
    result = x.copy()
    result[_host_window("dynamic_update_slice", x, starts, update.shape)] = update
    return result


def dynamic_update_slice(
    operand: ArrayLike, update: ArrayLike, start_indices: Sequence[ArrayLike] | Array
) -> Array:
    """`operand` with `update` written at `start_indices`, in place if `operand` is not used again.

    A negative start counts from the end. A block that does not fit is an `IndexError`.
    """
    array, block, *starts = together(
        operand, update, *_starts("dynamic_update_slice", start_indices)
    )
    if result_type(array, update if number_kind(update) else block) != array.dtype:
        raise DTypeError(
            f"dynamic_update_slice: writing {block.dtype} into {array.dtype} would narrow it; "
            "convert it with astype"
        )
    return apply(dynamic_update_slice_p, array, promote(array, update)[1], *starts)


dynamic_update_slice_p = Primitive(
    name="dynamic_update_slice",
    infer=_infer_update,
    reference=_host_update,
    role="update",
    loop=lambda at, x, update, *starts: (
        *_window_index(at, "dynamic_update_slice", x, starts, update.shape),
        update(at.index),
    ),
    samples=[
        Sample(
            lambda x, u, i: dynamic_update_slice(x, u * 2, (i, 0)),
            Given((FREE, 8), dtypes.float16),
            Given((2, 8), dtypes.float16),
            Given((), dtypes.int64, 0, 5),
        ),
        Sample(lambda x: dynamic_update_slice(-x, (-x)[:3], (2,)), Given((FREE,))),
    ],
)


def _resolve_slice(key: slice, length: Size) -> tuple[Size, int, Size]:
    """Python's `slice.indices` for sizes that may be dynamic: (start, step, count)."""
    step = 1 if key.step is None else as_int("indexing", "a step", key.step)
    if step == 0:
        raise ArgumentError("indexing: a step must not be 0")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def resolve(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        size = as_size("indexing", "a slice bound", bound)
        if isinstance(size, int) and size < 0:
            return dim.maximum(size + length, low)
        require_at_least(size, 0, f"indexing: the dynamic slice bound {size} must not be negative")
        return dim.minimum(size, high)

    start = resolve(key.start, low if step > 0 else high)
    stop = resolve(key.stop, high if step > 0 else low)
    span = dim.maximum(stop - start if step > 0 else start - stop, 0)
    return start, step, dim.ceildiv(span, abs(step))


def _resolve_integer(key: Any, length: Size) -> Size:
    index = as_size("indexing", "an index", key)
    position = index + length if isinstance(index, int) and index < 0 else index
    message = f"index {index} is out of range for a length of {length}"
    require_at_least(position, 0, message, OutOfRangeError)
    require_at_least(length - 1, position, message, OutOfRangeError)
    return position


def getitem(x: Array, key: Any) -> Array:
    """NumPy's indexing with integers, slices, None, an ellipsis, and at most one integer array."""
    items = list(key) if isinstance(key, tuple) else [key]
    items = [_as_index(item, x) for item in items]
    arrays = [item for item in items if isinstance(item, Array) and item.ndim]
    if len(arrays) > 1 or any(isinstance(item, bool | np.bool_) for item in items):
        raise OutOfRangeError("indexing takes at most one array that is not a scalar, and no mask")
    # Beside an array, integers count as arrays too, and NumPy puts the new axes first if they part.
    picked = [n for n, item in enumerate(items) if isinstance(item, Array) or dim.is_size(item)]
    apart = arrays and picked[-1] - picked[0] >= len(picked)

    ellipses = [n for n, item in enumerate(items) if item is Ellipsis] or [len(items)]
    spare = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise OutOfRangeError(f"too many indices for shape {list(x.shape)}")
    items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare

    ranges: list[tuple[Size, int, Size]] = []
    shape: list[Size] = []
    gathers: list[tuple[Array, int]] = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        length = x.shape[len(ranges)]
        if isinstance(item, Array):
            gathers.append((item, len(shape)))
            item = slice(None)
        if isinstance(item, slice):
            ranges.append(_resolve_slice(item, length))
            shape.append(ranges[-1][2])
        else:
            ranges.append((_resolve_integer(item, length), 1, 1))

    starts, steps, counts = zip(*ranges, strict=True) if ranges else ((), (), ())
    if not dim.same_shape(counts, x.shape) or any(step < 0 for step in steps):
        x = apply(views.slice_p, x, starts=starts, steps=steps, shape=counts)
    x = views.reshape(x, shape)
    for indices, axis in reversed(gathers):
        x = take(x, indices, axis=axis)
    if not apart:
        return x
    # Each scalar before the array has taken an axis away.
    first = next(axis - n for n, (indices, axis) in enumerate(gathers) if indices.ndim)
    return views.moveaxis(x, range(first, first + arrays[0].ndim), range(arrays[0].ndim))


def _as_index(item: Any, x: Array) -> Any:
    if not isinstance(item, np.ndarray | list):
        return item
    return asarray(item, dtypes.int64 if isinstance(item, list) and not item else None, x.device)
