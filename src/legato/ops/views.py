"""Ops that only rearrange elements. In a kernel they are index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import HostArray
from legato.ir.errors import ArgumentError, AxisError, ShapeError
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import broadcast_index, reshape_index
from legato.ops.arguments import as_axes, as_axis, as_shape, as_sizes, replaced, require_shape
from legato.ops.array import Array, ArrayLike, Axes, ShapeLike
from legato.ops.conversion import asarray, promote
from legato.ops.core import apply, unchanged
from legato.ops.definition import FREE, Given, Operand, Primitive, Sample, Site

# Each operand of a concatenation is a branch at every element, so long lists are joined in stages.
_CONCAT_FAN_IN = 16


def _infer_reshape(x: TensorType, *, shape: Shape) -> TensorType:
    result = TensorType(shape, x.dtype)
    require_equal(x.size, result.size, f"reshape: {list(x.shape)} does not fit {list(shape)}")
    return result


def reshape(x: ArrayLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Array:
    """The same elements, in row-major order, with another shape. One size may be -1."""
    array = asarray(x)
    sizes = as_sizes("reshape", shape)
    open_axes = [axis for axis, size in enumerate(sizes) if dim.same(size, -1)]
    if open_axes:
        known = dim.product(as_shape("reshape", replaced(sizes, open_axes[0])))
        message = f"reshape: {list(array.shape)} does not fit {list(sizes)}"
        if dim.same(known, 0):
            raise ShapeError(message)
        missing = dim.floordiv(array.size, known)
        require_equal(missing * known, array.size, message)
        sizes = replaced(sizes, open_axes[0], missing)
    return apply(reshape_p, array, shape=as_shape("reshape", sizes))


reshape_p = Primitive(
    name="reshape",
    infer=_infer_reshape,
    reference=lambda x, *, shape: x.reshape(shape),
    role="view",
    loop=lambda at, x, *, shape: x(reshape_index(at.index, shape, x.shape)),
    size_params=("shape",),
    samples=[
        Sample(lambda x: -reshape(x, (3, -1)), Given((FREE, 6))),
        Sample(lambda x: -reshape(x.mT, (2, -1, 2)), Given((4, FREE, 3), dtypes.int16)),
    ],
)


def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Array:
    """`x` with its axes in the order `axes`."""
    array = asarray(x)
    order = as_axes("permute_dims", axes, array.ndim)
    if len(order) != array.ndim:
        raise AxisError(f"permute_dims: {list(axes)} does not order {array.ndim} axes")
    return apply(transpose_p, array, axes=order)


transpose_p = Primitive(
    name="transpose",
    infer=lambda x, *, axes: TensorType((x.shape[axis] for axis in axes), x.dtype),
    reference=lambda x, *, axes: x.transpose(axes),
    role="view",
    loop=lambda at, x, *, axes: x(tuple(at.index[axes.index(a)] for a in range(len(axes)))),
    samples=[
        Sample(lambda x: permute_dims(x, (2, 0, 1)), Given((FREE, 3, 5))),
        Sample(lambda x: x.mT, Given((FREE, 70, 130), dtypes.float16)),
        Sample(lambda x: x.mT + 1, Given((72, 136), dtypes.bfloat16)),
        Sample(lambda x: x.mT, Given((FREE, 80, 48), dtypes.uint8, 0, 200)),
        Sample(lambda x: x.mT, Given((65, 33), dtypes.complex128)),
    ],
)


def _infer_broadcast(x: TensorType, *, shape: Shape) -> TensorType:
    message = f"broadcast_to: {list(x.shape)} does not broadcast to {list(shape)}"
    if x.ndim > len(shape):
        raise ShapeError(message)
    for size, wanted in zip(reversed(x.shape), reversed(shape), strict=False):
        if not dim.same(size, 1):
            require_equal(size, wanted, message)
    return TensorType(shape, x.dtype)


def broadcast_to(x: ArrayLike, /, shape: ShapeLike) -> Array:
    """`x` repeated along new leading axes and its axes of size 1."""
    array, sizes = asarray(x), as_shape("broadcast_to", shape)
    if dim.same_shape(array.shape, sizes):
        return unchanged(array)
    return apply(broadcast_p, array, shape=sizes)


broadcast_p = Primitive(
    name="broadcast",
    infer=_infer_broadcast,
    reference=lambda x, *, shape: np.broadcast_to(x, shape),
    role="view",
    loop=lambda at, x, *, shape: x(broadcast_index(at.index, x.shape)),
    size_params=("shape",),
    samples=[Sample(lambda x: broadcast_to(x, (2, x.shape[0], 4)), Given((FREE, 1)))],
)


def _host_slice(x: HostArray, *, starts: Shape, steps: tuple[int, ...], shape: Shape) -> HostArray:
    ranges = zip(starts, steps, shape, strict=True)
    picks = (int(start) + step * np.arange(int(size)) for start, step, size in ranges)
    return np.asarray(x[np.ix_(*picks)])


#: Along each axis, `shape` elements from `starts` by `steps`. Callers keep them in range.
slice_p = Primitive(
    name="slice",
    infer=lambda x, *, starts, steps, shape: TensorType(shape, x.dtype),
    reference=_host_slice,
    role="view",
    loop=lambda at, x, *, starts, steps, shape: x(
        tuple(start + i * step for start, step, i in zip(starts, steps, at.index, strict=True))
    ),
    size_params=("starts", "shape"),
    samples=[
        Sample(lambda x: x[1:, ::2], Given((FREE, 5))),
        Sample(lambda x: x[::-2, -3:-1], Given((FREE, 8), dtypes.uint8, 0, 200)),
    ],
)


def _infer_concat(*parts: TensorType, axis: int) -> TensorType:
    first = parts[0]
    for part in parts[1:]:
        own = part.shape[axis] if part.ndim == first.ndim else first.shape[axis]
        require_shape("concat", "each array", part.shape, replaced(first.shape, axis, own))
    length = sum(part.shape[axis] for part in parts)
    return TensorType(replaced(first.shape, axis, length), first.dtype)


def _concat_loop(at: Site, *parts: Operand, axis: int) -> Expr:
    position = at.index[axis]
    value = None
    for part in parts:
        reached = ex.TRUE if value is None else ex.not_negative(position)
        inside = reached & ex.not_negative(part.shape[axis] - 1 - position)
        element = part(replaced(at.index, axis, position), inside)
        value = element if value is None else ex.select(reached, element, value)
        position = position - part.shape[axis]
    assert value is not None
    return value


def concat(arrays: Sequence[ArrayLike], /, *, axis: int | None = 0) -> Array:
    """The arrays joined along an existing axis, or flattened and joined if `axis` is None."""
    if not len(arrays):
        raise ArgumentError("concat: there are no arrays to join")
    parts = promote(*arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    axis = as_axis("concat", axis, parts[0].ndim)
    while len(parts) > 1:
        starts = range(0, len(parts), _CONCAT_FAN_IN)
        parts = [apply(concat_p, *parts[i : i + _CONCAT_FAN_IN], axis=axis) for i in starts]
    return parts[0] if len(arrays) > 1 else unchanged(parts[0])


concat_p = Primitive(
    name="concat",
    infer=_infer_concat,
    reference=lambda *parts, axis: np.concatenate(parts, axis),
    role="view",
    loop=_concat_loop,
    samples=[
        Sample(lambda a, b: concat([a, b, a]), Given((FREE, 4)), Given((2, 4))),
        Sample(lambda a, b: concat([a, b], axis=-1), Given((FREE, 8)), Given((FREE, 4))),
    ],
)


def _host_windows(
    x: HostArray, *, axis: int, count: int, size: int, step: int, gap: int
) -> HostArray:
    return np.take(x, step * np.arange(count)[:, None] + gap * np.arange(size), axis)


def windows(x: Array, axis: int, size: Size, step: int, gap: int = 1) -> Array:
    """`x` with `axis` replaced by two: every window that fits, and the `size` places in a window.

    Windows start `step` apart, and their places are `gap` apart. At least one must fit.
    """
    count = dim.floordiv(x.shape[axis] - gap * (size - 1) - 1, step) + 1
    return apply(windows_p, x, axis=axis % x.ndim, count=count, size=size, step=step, gap=gap)


windows_p = Primitive(
    name="windows",
    infer=lambda x, *, axis, count, size, step, gap: TensorType(
        replaced(x.shape, axis, count, size), x.dtype
    ),
    reference=_host_windows,
    role="view",
    loop=lambda at, x, *, axis, count, size, step, gap: x(
        (*at.index[:axis], at.index[axis] * step + at.index[axis + 1] * gap, *at.index[axis + 2 :])
    ),
    size_params=("count", "size"),
    samples=[Sample(lambda x: windows(x, 1, 2, 2, 3), Given((3, FREE, 2)))],
)


def matrix_transpose(x: ArrayLike, /) -> Array:
    """`x` with its last two axes swapped."""
    array = asarray(x)
    if array.ndim < 2:
        raise ShapeError(f"matrix_transpose needs two axes or more, not shape {list(array.shape)}")
    return moveaxis(array, -1, -2)


def moveaxis(
    x: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int], /
) -> Array:
    """`x` with the axes `source` at `destination`, and the others in their old order."""
    array = asarray(x)
    sources, targets = (as_axes("moveaxis", axes, array.ndim) for axes in (source, destination))
    if len(sources) != len(targets):
        raise AxisError("moveaxis: source and destination must list as many axes")
    order = [axis for axis in range(array.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return unchanged(array) if order == sorted(order) else permute_dims(array, order)


def expand_dims(x: ArrayLike, /, axis: int = 0) -> Array:
    """`x` with a new axis of size 1."""
    array = asarray(x)
    place = as_axis("expand_dims", axis, array.ndim + 1)
    return reshape(array, (*array.shape[:place], 1, *array.shape[place:]))


def squeeze(x: ArrayLike, /, axis: int | Sequence[int]) -> Array:
    """`x` without the given axes, which must have size 1."""
    array = asarray(x)
    axes = as_axes("squeeze", axis, array.ndim)
    for a in axes:
        require_equal(array.shape[a], 1, f"squeeze: axis {a} has size {array.shape[a]}, not 1")
    return reshape(array, [size for a, size in enumerate(array.shape) if a not in axes])


def stack(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Array:
    """The arrays joined along a new axis."""
    return concat([expand_dims(x, axis) for x in promote(*arrays)], axis=axis)


def flip(x: ArrayLike, /, *, axis: Axes = None) -> Array:
    """`x` reversed along the given axes, or along all."""
    array = asarray(x)
    axes = as_axes("flip", axis, array.ndim)
    return array[tuple(slice(None, None, -1 if a in axes else 1) for a in range(array.ndim))]
