"""Selecting elements at positions that may come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from legato._util.errors import DTypeError, OutOfRangeError
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import Index, broadcast_index
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import (
    as_axis,
    broadcast_shapes,
    replaced,
    require_rank,
)
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_indices, astype, beside, device_of, together
from legato.ops.core.definition import FREE, Given, Operand, Primitive, Sample, Site
from legato.ops.indexing import scatter
from legato.ops.pointwise import logic
from legato.ops.shape import creation, views

# Users of imported models meet this too, so it names nothing of legato's API.
CURE = "clip it to its axis"
OUT_OF_RANGE = f"an index is out of range; {CURE}"


def require_integers(name: str, *indices: TensorType) -> None:
    for index in indices:
        if dtypes.kind(index.dtype) != "int":
            raise DTypeError(f"{name}: indices must be integers, not {index.dtype}")


def checked_position(
    at: Site, index: Expr, length: Size, extent: Size, problem: str
) -> tuple[Size, Expr]:
    """`index`, counted from `length` if negative, and whether it is then below `extent`.

    An op that checks an operand must also give its range in `compiler/passes/guarded_updates.py`.
    """
    if index.dtype.kind == "i" and _proved(index, extent) is None:
        index = ex.cast(index, dtypes.int64)
        index = ex.select(index < 0, index + ex.index_value(length), index)
    position, inside = raw_position(index, extent)
    return position, inside if inside is ex.TRUE else at.check(inside, problem)


def _proved(index: Expr, extent: Size) -> Size | None:
    """`index` as index arithmetic, if it does not come from data and is always below `extent`."""
    if index.op not in ("index", "literal") or index.children:
        return None
    position = index.position if index.op == "index" else ex.literal_value(index)
    return position if dim.at_least(position, 0) and dim.at_least(extent - 1, position) else None


def raw_position(index: Expr, extent: Size) -> tuple[Size, Expr]:
    """`index` as a position, and whether it is from 0 to `extent - 1`."""
    proved = _proved(index, extent)
    if proved is not None:
        return proved, ex.TRUE
    position = ex.cast(index, dtypes.int64)
    return ex.as_index(position, extent), (position >= 0) & (position < ex.index_value(extent))


def read_if(x: Operand, index: Index, valid: Expr) -> Expr:
    """The element, in a form that needs `valid` even if `x` is computed and has no load to mask."""
    element = x(index, valid)
    return (
        element if element.op == "load" else ex.select(valid, element, ex.literal(0, element.dtype))
    )


def _infer_take(x: TensorType, *indices: TensorType, axis: int, **params: Any) -> TensorType:
    require_integers("indexing", *indices)
    picked = broadcast_shapes("indexing", *(index.shape for index in indices))
    return TensorType((*x.shape[:axis], *picked, *x.shape[axis + len(indices) :]), x.dtype)


def _host_take(x: HostArray, *indices: HostArray, axis: int, raw: bool, unique: bool) -> HostArray:
    picks = []
    for index, length in zip(np.broadcast_arrays(*indices), x.shape[axis:], strict=False):
        bad = (index < (0 if raw else -length)) | (index >= length)
        if bad.any() and not raw:
            raise OutOfRangeError(
                f"index {index[bad][0]} is out of range for a length of {length}; {CURE}"
            )
        picks.append(np.where(bad, length, index.astype(np.int64)))
    if raw:
        x = np.pad(x, [(0, int(0 <= a - axis < len(picks))) for a in range(x.ndim)])
    key: Any = (*[slice(None)] * axis, *picks)
    return np.asarray(x[key])


def _take_loop(at: Site, x: Operand, *indices: Operand, axis: int, raw: bool, unique: bool) -> Expr:
    end = axis + max(len(index.shape) for index in indices)
    picked, valid = [], ex.TRUE
    for index, length in zip(indices, x.shape[axis:], strict=False):
        value = index(broadcast_index(at.index[axis:end], index.shape))
        position, inside = (
            raw_position(value, length)
            if raw
            else checked_position(at, value, length, length, OUT_OF_RANGE)
        )
        picked.append(position)
        valid = valid & inside
    return read_if(x, (*at.index[:axis], *picked, *at.index[end:]), valid)


def _take_transpose(
    cotangent: Array, x: TensorType, *indices: Array, axis: int, raw: bool, unique: bool
) -> list[Array | None]:
    axes = range(axis, axis + len(indices))
    places = (
        indices if raw else [positions(i, x.shape[a]) for i, a in zip(indices, axes, strict=True)]
    )
    rank = max(index.ndim for index in indices)
    updates = views.moveaxis(cotangent, range(axis, axis + rank), range(rank))
    zeros = creation.zeros(x.shape, x.dtype)
    return [
        scatter.scatter("sum", zeros, updates, places, axes, unique=unique, indices=indices),
        *[None] * len(indices),
    ]


def _take_batch(at: rules.Batch, x: Array, *indices: Array, axis: int, **params: Any) -> Any:
    if not any(at.mapped[1:]):
        return at.again(x, *indices, axis=axis + 1)
    picks = at.aligned(1)
    if at.mapped[0]:
        examples = along(0, at.size, max(index.ndim for index in picks))
        return views.moveaxis(at.again(views.moveaxis(x, 0, axis), examples, *picks), axis, 0)
    return views.moveaxis(at.again(x, *picks, unique=False), axis, 0)


def along(axis: int, length: Size, ndim: int, device: str | None = None) -> Array:
    """The positions along one of `ndim` axes, to broadcast over the others."""
    return creation.arange(length, device=device).reshape(replaced((1,) * ndim, axis, length))


def gather(
    x: Array, indices: Sequence[Array], axis: int = 0, *, raw: bool = False, unique: bool = False
) -> Array:
    """`x` at `indices`, which broadcast together and run along consecutive axes from `axis`.

    If `raw`, a negative or too large index gives 0. `unique` promises that no element is read
    twice, which saves the gradient a sort.
    """
    return apply(take_p, x, *indices, axis=axis, raw=raw, unique=unique)


def positions(index: Array, length: Size, check: bool = True) -> Array:
    """`index` counted from the start. One out of range stays so, and is an error if `check`."""
    require_integers("indexing", index._type)
    if check:
        return gather(creation.arange(1, length + 1, device=index.device), [index]) - 1
    wide = astype(index, dtypes.int64)
    return logic.where(wide < 0, wide + length, wide) if index.dtype.kind == "i" else wide


def take(x: ArrayLike, indices: ArrayLike, /, *, axis: int | None = None) -> Array:
    """The slices of `x` at `indices` along `axis`, or the elements of the flattened `x`.

    A negative index counts from the end. One out of range is an `IndexError`.
    """
    array = beside(x, device_of([indices]))
    picks = as_indices(indices, array.device)
    if axis is None:
        array, axis = views.reshape(array, -1), 0
    return gather(array, [picks], as_axis("take", axis, array.ndim))


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, *, axis: int = -1) -> Array:
    """For each line of `x` along `axis`, its elements at the matching line of `indices`."""
    array, picks = together(x, indices)
    require_rank("take_along_axis", "indices", picks.shape, array.ndim)
    axis = as_axis("take_along_axis", axis, array.ndim)
    lines = [replaced(y.shape, axis, 1) for y in (array, picks)]
    own = dim.same_shape(lines[0], broadcast_shapes("take_along_axis", *lines))
    return gather_along(array, picks, axis=axis, unique=own and dim.same(picks.shape[axis], 1))


@composite(
    samples=[
        Sample(take_along_axis, Given((FREE, 5)), Given((FREE, 3), dtypes.int32, -5, 4)),
        Sample(
            lambda x, i: take_along_axis(x, i, axis=0),
            Given((5, 1)),
            Given((1, FREE), dtypes.int64, 0, 1),
        ),
    ]
)
def gather_along(x: Array, indices: Array, *, axis: int, unique: bool) -> Array:
    others = [along(a, size, x.ndim) for a, size in enumerate(x.shape)]
    return gather(x, replaced(others, axis, indices), unique=unique)


#: See `gather`.
take_p = Primitive(
    name="take",
    infer=_infer_take,
    reference=_host_take,
    role="view",
    loop=_take_loop,
    jvp=rules.linear,
    transpose=_take_transpose,
    batch=_take_batch,
    samples=[
        Sample(
            lambda x, i: take(x, i, axis=0), Given((5, 8)), Given((FREE, 2), dtypes.int64, -5, 4)
        ),
        Sample(lambda x, i: x[:, i], Given((3, FREE)), Given((4,), dtypes.uint8, 0, 6)),
        Sample(
            lambda x, i, j: [x[:, i, j], x[j, :, i], gather(x, [i, j * 2], 1, raw=True)],
            Given((3, FREE, 4)),
            Given((5, 1), dtypes.int64, -4, 3),
            Given((2,), dtypes.int8, -3, 2),
        ),
    ],
)
