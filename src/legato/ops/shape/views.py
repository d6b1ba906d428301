"""Ops that only rearrange elements. In a kernel they are index arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError, AxisError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import broadcast_index, reshape_index
from legato.ops.core import rules
from legato.ops.core.apply import apply, unchanged
from legato.ops.core.arguments import as_axes, as_axis, as_shape, as_sizes, replaced, require_shape
from legato.ops.core.array import Array, ArrayLike, Axes, ShapeLike
from legato.ops.core.conversion import asarray, promote
from legato.ops.core.definition import FREE, Given, Operand, Primitive, Sample, Site

# Each operand of a concatenation is a branch at every element, so long lists are joined in stages.
_CONCAT_FAN_IN = 16
# An operand that is spread over this many times its length is read behind a branch.
_SLIVER = 32


def _infer_reshape(x: TensorType, *, shape: Shape) -> TensorType:
    result = TensorType(shape, x.dtype)
    require_equal(x.size, result.size, f"reshape: {list(x.shape)} does not fit {list(shape)}")
    return result


def reshape(x: ArrayLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Array:
    """The same elements, in row-major order, with another shape. One size may be -1.

    `copy` is ignored, as no copy can be told from a view.
    """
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


reshape_p: Primitive = Primitive(
    name="reshape",
    infer=_infer_reshape,
    reference=lambda x, *, shape: x.reshape(shape),
    role="view",
    loop=lambda at, x, *, shape: x(reshape_index(at.index, shape, x.shape)),
    size_params=("shape",),
    jvp=rules.linear,
    transpose=lambda cotangent, x, *, shape: [apply(reshape_p, cotangent, shape=x.shape)],
    batch=lambda at, x, *, shape: at.again(x, shape=(at.size, *shape)),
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
    jvp=rules.linear,
    transpose=lambda cotangent, x, *, axes: [
        permute_dims(cotangent, [axes.index(a) for a in range(x.ndim)])
    ],
    batch=lambda at, x, *, axes: at.again(x, axes=(0, *(axis + 1 for axis in axes))),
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
    jvp=rules.linear,
    transpose=rules.identical,
    batch=lambda at, x, *, shape: at.again(
        x.reshape(at.size, *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:]), shape=(at.size, *shape)
    ),
    samples=[Sample(lambda x: broadcast_to(x, (2, x.shape[0], 4)), Given((FREE, 1)))],
)


def _host_ranges(starts: Shape, steps: tuple[int, ...], shape: Shape) -> tuple[HostArray, ...]:
    ranges = zip(starts, steps, shape, strict=True)
    return np.ix_(*(int(start) + step * np.arange(int(size)) for start, step, size in ranges))


def _batch_ranges(at: rules.Batch, x: Array, *, starts: Shape, steps: Shape, shape: Shape) -> Any:
    return at.again(x, starts=(0, *starts), steps=(1, *steps), shape=(at.size, *shape))


#: Along each axis, `shape` elements from `starts` by `steps`. Callers keep them in range.
slice_p: Primitive = Primitive(
    name="slice",
    infer=lambda x, *, starts, steps, shape: TensorType(shape, x.dtype),
    reference=lambda x, **params: x[_host_ranges(**params)],
    role="view",
    loop=lambda at, x, *, starts, steps, shape: x(
        tuple(start + i * step for start, step, i in zip(starts, steps, at.index, strict=True))
    ),
    size_params=("starts", "shape"),
    jvp=rules.linear,
    transpose=lambda cotangent, x, **params: [
        apply(spread_p, cotangent, **params | {"shape": x.shape})
    ],
    batch=_batch_ranges,
    samples=[
        Sample(lambda x: x[1:, ::2], Given((FREE, 5))),
        Sample(lambda x: x[::-2, -3:-1], Given((FREE, 8), dtypes.uint8, 0, 200)),
    ],
)


def _host_spread(x: HostArray, *, starts: Shape, steps: tuple[int, ...], shape: Any) -> HostArray:
    result = np.zeros(shape, x.dtype)
    result[_host_ranges(starts, steps, x.shape)] = x
    return result


def _spread_loop(
    at: Site, x: Operand, *, starts: Shape, steps: tuple[int, ...], shape: Shape
) -> Expr:
    index, inside = [], ex.TRUE
    for position, start, step, count in zip(at.index, starts, steps, x.shape, strict=True):
        distance = position - start if step > 0 else start - position
        index.append(dim.floordiv(distance, abs(step)))
        inside = (
            inside & ex.within(index[-1], count) & ex.not_negative(index[-1] * abs(step) - distance)
        )
    edge = any(
        isinstance(count, int) and not dim.at_least(_SLIVER * count, size)
        for count, size in zip(x.shape, shape, strict=True)
    )
    choose = ex.rarely if edge else ex.select
    return choose(inside, x(tuple(index), inside), ex.literal(0, at.type.dtype))


def spread(x: Array, axis: int, start: Size, step: int, length: Size) -> Array:
    """Zeros with `length` along `axis`, but for `x` from `start` by `step`, which must fit."""
    starts, steps = replaced((0,) * x.ndim, axis, start), replaced((1,) * x.ndim, axis, step)
    return apply(spread_p, x, starts=starts, steps=steps, shape=replaced(x.shape, axis, length))


def narrow(x: Array, axis: int, start: Size, count: Size, step: int = 1) -> Array:
    """`count` elements along `axis` from `start` by `step`, which must be there."""
    starts, steps = replaced((0,) * x.ndim, axis, start), replaced((1,) * x.ndim, axis, step)
    return apply(slice_p, x, starts=starts, steps=steps, shape=replaced(x.shape, axis, count))


#: Zeros of `shape`, with the operand where the slice from `starts` by `steps` lies.
spread_p: Primitive = Primitive(
    name="spread",
    infer=lambda x, *, starts, steps, shape: TensorType(shape, x.dtype),
    reference=_host_spread,
    role="view",
    loop=_spread_loop,
    size_params=("starts", "shape"),
    jvp=rules.linear,
    transpose=lambda cotangent, x, **params: [
        apply(slice_p, cotangent, **params | {"shape": x.shape})
    ],
    batch=_batch_ranges,
    samples=[
        Sample(lambda x: spread(x, 0, 2, 3, 3 * x.shape[0] + 4), Given((FREE, 4))),
        Sample(
            lambda x: [spread(x, 1, 8, -2, 10), spread(x, 1, 4, 1, 8)],
            Given((FREE, 4), dtypes.float16),
        ),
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


def _concat_transpose(cotangent: Array, *parts: Any, axis: int) -> list[Array]:
    lengths = [part.shape[axis] for part in parts]
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(cotangent, axis, start, n) for start, n in zip(starts, lengths, strict=False)]


concat_p = Primitive(
    name="concat",
    infer=_infer_concat,
    reference=lambda *parts, axis: np.concatenate(parts, axis),
    role="view",
    loop=_concat_loop,
    jvp=rules.linear,
    transpose=_concat_transpose,
    batch=rules.leading("axis"),
    samples=[
        Sample(lambda a, b: concat([a, b, a]), Given((FREE, 4)), Given((2, 4))),
        Sample(lambda a, b: concat([a, b], axis=-1), Given((FREE, 8)), Given((FREE, 4))),
    ],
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
