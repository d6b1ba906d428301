"""Rolling, tiling, splitting and differencing, all made of views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dim import Size
from legato.ops.core.apply import unchanged
from legato.ops.core.arguments import (
    as_axis,
    as_int,
    as_shape,
    as_size,
    as_sizes,
    broadcast_shapes,
    replaced,
    require_shape,
)
from legato.ops.core.array import Array, ArrayLike, Axes, ShapeLike
from legato.ops.core.conversion import asarray, promote, together
from legato.ops.indexing.gather import take
from legato.ops.shape import views
from legato.ops.shape.creation import arange


def broadcast_arrays(*arrays: ArrayLike) -> list[Array]:
    """The arrays, each broadcast to the shape that they have together."""
    parts = together(*arrays)
    shape = broadcast_shapes("broadcast_arrays", (), *(x.shape for x in parts))
    return [views.broadcast_to(x, shape) for x in parts]


def _roll_axis(x: Array, shift: Size | Array, axis: int) -> Array:
    length = x.shape[axis]
    if not isinstance(shift, Array):
        shift = as_size("roll", "a shift", shift)
    elif shift.ndim or dtypes.kind(shift.dtype) != "int":
        raise DTypeError(f"roll: a shift must be an integer, not {shift._type}")
    if not (isinstance(shift, int) and isinstance(length, int)):
        sources = arange(length, device=x.device) - asarray(shift, dtypes.int64, x.device)
        return take(x, sources % length, axis=axis)
    moved = shift % max(length, 1)
    if not moved:
        return x
    kept = length - moved
    return views.concat(
        [views.narrow(x, axis, kept, moved), views.narrow(x, axis, 0, kept)], axis=axis
    )


def roll(
    x: ArrayLike, /, shift: Size | Array | Sequence[Size | Array], *, axis: Axes = None
) -> Array:
    """`x` moved by `shift` along each `axis`, with what leaves one end entering at the other.

    Without `axis`, the elements move in row-major order. A shift may be traced.
    """
    array = asarray(x)
    if axis is None:
        return views.reshape(roll(views.reshape(array, -1), shift, axis=0), array.shape)
    axes = axis if isinstance(axis, Sequence) else [axis]
    shifts = shift if isinstance(shift, Sequence) else [shift] * len(axes)
    if len(shifts) != len(axes):
        raise ArgumentError(f"roll: {len(shifts)} shifts need as many axes, not {len(axes)}")
    for by, along in zip(shifts, axes, strict=True):
        array = _roll_axis(array, by, as_axis("roll", along, array.ndim))
    return unchanged(array)


def tile(x: ArrayLike, repetitions: ShapeLike, /) -> Array:
    """Copies of `x` laid side by side. `repetitions` counts them along the last axes."""
    array, counts = asarray(x), as_shape("tile", repetitions)
    ones = (1,) * abs(array.ndim - len(counts))
    if array.ndim < len(counts):
        pairs = list(zip(counts, ones + array.shape, strict=True))
    else:
        pairs = list(zip(ones + counts, array.shape, strict=True))
    single = views.reshape(array, [n for _, size in pairs for n in (1, size)])
    copies = views.broadcast_to(single, [n for pair in pairs for n in pair])
    return views.reshape(copies, [count * size for count, size in pairs])


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`, which must not be dynamic."""
    array = asarray(x)
    axis = as_axis("unstack", axis, array.ndim)
    return tuple(array[(*[slice(None)] * axis, i)] for i in range(array.shape[axis]))


def split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """`ary` cut along `axis` into a number of equal parts, or before each of a list of positions.

    Positions are the bounds of slices, so they may be negative or past the end.
    """
    array = asarray(ary)
    axis = as_axis("split", axis, array.ndim)
    if isinstance(indices_or_sections, Sequence) or getattr(indices_or_sections, "ndim", 0) > 0:
        bounds = itertools.pairwise([None, *as_sizes("split", indices_or_sections), None])
        return [array[(*[slice(None)] * axis, slice(*pair))] for pair in bounds]
    length, count = (
        array.shape[axis],
        as_int("split", "the number of parts", indices_or_sections, 1),
    )
    require_equal(length % count, 0, f"split: {length} elements do not make {count} equal parts")
    each = dim.floordiv(length, count)
    return [views.narrow(array, axis, n * each, each) for n in range(count)]


def diff(
    x: ArrayLike,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    """The differences of neighbours along `axis`, taken `n` times. Booleans give `!=`.

    `prepend` and `append` are first joined to `x`. A scalar stands for one slice.
    """
    before, after = ([] if end is None else [end] for end in (prepend, append))
    parts = promote(*before, x, *after)
    shape = parts[len(before)].shape
    axis = as_axis("diff", axis, len(shape))
    parts = [p if p.ndim else views.broadcast_to(p, replaced(shape, axis, 1)) for p in parts]
    for part in parts:
        own = part.shape[axis] if part.ndim == len(shape) else shape[axis]
        require_shape("diff", "what is joined to x", part.shape, replaced(shape, axis, own))
    result = views.concat(parts, axis=axis)
    length = result.shape[axis]
    for order in range(as_int("diff", "n", n, least=0)):
        count = dim.maximum(length - order - 1, 0)
        later, earlier = views.narrow(result, axis, 1, count), views.narrow(result, axis, 0, count)
        result = later != earlier if result.dtype == dtypes.bool_ else later - earlier
    return result
