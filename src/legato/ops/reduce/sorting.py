"""Sorting, medians and binary search. Sorts are stable, -0 equals 0, and NaN is the greatest."""

from __future__ import annotations

import math
from typing import Any

from legato._util.errors import DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.ops.control import while_cond
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import (
    as_axes,
    as_axis,
    as_choice,
    as_int,
    require_rank,
    require_shape,
)
from legato.ops.core.array import Array, ArrayLike, Axes
from legato.ops.core.conversion import as_real, asarray, astype, beside, promote, widen
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.indexing import gather
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import sort_keys
from legato.ops.shape import creation, padding, views

_BITS = {dtypes.float32: dtypes.uint32, dtypes.float64: dtypes.uint64}

#: The bits of a float32 or float64, as an unsigned integer.
bits_p: Primitive = Primitive(
    name="bits",
    infer=lambda x: TensorType(x.shape, _BITS[x.dtype]),
    reference=lambda x: x.view(_BITS[x.dtype]),
    role="map",
    loop=lambda at, x: ex.bitcast(x(at.index), at.type.dtype),
    batch=rules.pointwise,
    samples=[Sample(lambda x: apply(bits_p, x), Given((FREE,), dtype)) for dtype in _BITS],
)


def _rank(x: Array) -> Array:
    """Unsigned integers of 32 or 64 bits in the order of the real numbers `x`."""
    unsigned = dtypes.uint64 if x.dtype.itemsize == 8 else dtypes.uint32
    top = 1 << (8 * unsigned.itemsize - 1)
    if not dtypes.is_inexact(x.dtype):
        return astype(x, unsigned) ^ top if x.dtype.kind == "i" else astype(x, unsigned)
    wide = widen(x)
    bits = apply(bits_p, wide)
    ordered = logic.where(wide < 0, ~bits, bits | top)
    return logic.where(logic.isnan(wide), 2 * top - 1, ordered)


def _digits(x: Array) -> list[Array]:
    """Keys of 32 bits that order `x`, the least significant first."""
    rank = _rank(x)
    return (
        [rank]
        if rank.dtype == dtypes.uint32
        else [astype(y, dtypes.uint32) for y in (rank, rank >> 32)]
    )


def _samples(function: Any, *shapes: tuple[int, ...]) -> list[Sample]:
    kinds = (dtypes.float32, dtypes.bfloat16, dtypes.float64, dtypes.int8)
    return [
        Sample(function, Given(shape, dtype, -99, 99))
        for shape, dtype in zip(shapes, kinds, strict=False)
    ]


@composite(
    samples=[
        *_samples(
            lambda x: [sort(x), argsort(x, axis=0, descending=True)],
            (FREE, 40),
            (3, FREE),
            (FREE, 5),
            (FREE, 9),
        ),
        *_samples(lambda x: top_k(x, 5), (2, 9000), (FREE, 300), (2, FREE)),
        *_samples(lambda x: top_k(x.reshape(x.size), 3), (FREE, 700)),
    ],
    batch=rules.folded(),
)
def sort_rows_p(x: Array, *, descending: bool, count: int | None, bits: int) -> list[Array]:
    """The sorted rows of real numbers, or the first `count` of each, and the positions they had.

    `bits` is their width, or for unsigned integers any that holds them all.
    """
    digits, order = _digits(x), None
    for digit in digits:
        key = ~digit if descending else digit
        packed = sort_keys.pack(key if order is None else _reordered(key, order, 1))
        last = count is not None and digit is digits[-1]
        found = sort_keys.indices(
            sort_keys.smallest(packed, count or 0) if last else sort_keys.sort_rows(packed)
        )
        order = found if order is None else _reordered(order, found, 1)
    assert order is not None
    return [_reordered(x, order, 1), order]


def _sort_along(x: Array, axis: int, descending: bool, count: int | None) -> list[Array]:
    if x.dtype == dtypes.float8_e4m3fn:
        # Kernels know a NaN by its being beyond infinity, which this dtype lacks.
        values, order = _sort_along(astype(x, dtypes.float16), axis, descending, count)
        return [astype(values, x.dtype), order]
    *batch, length = (lines := views.moveaxis(x, axis, -1)).shape
    rows = lines.reshape(dim.product(batch), length)
    results = sort_rows_p.many(rows, descending=descending, count=count, bits=8 * x.dtype.itemsize)
    return [views.moveaxis(y.reshape(*batch, y.shape[1]), -1, axis) for y in results]


@composite(
    samples=[Sample(lambda x: argsort(x, axis=0), Given((FREE, 3), dtypes.uint16, 0, 9))],
    batch=rules.leading("axis"),
)
def argsort_p(x: Array, *, axis: int, descending: bool, count: int | None) -> Array:
    """The order along `axis`, or its first `count` places. A real part counts first."""
    if dtypes.kind(x.dtype) != "complex":
        return _sort_along(x, axis, descending, count)[1]
    order = _sort_along(arithmetic.imag(x), axis, descending, None)[1]
    real = _reordered(arithmetic.real(x), order, axis)
    return _reordered(order, _sort_along(real, axis, descending, count)[1], axis)


@composite(
    samples=[Sample(lambda x: [sort(x, axis=0), top_k(x, 2)[0]], Given((FREE, 3)))],
    jvp=lambda at, x, **params: _reordered(at.filled[0], argsort_p(x, **params), params["axis"]),
    batch=rules.leading("axis"),
)
def sorted_p(x: Array, *, axis: int, descending: bool, count: int | None) -> Array:
    """The values at the places that `argsort_p` gives. Used together, the two share their work."""
    return _sort_along(x, axis, descending, count)[0]


def _reordered(x: Array, order: Array, axis: int) -> Array:
    return gather.gather_along(x, order, axis=axis, unique=True)


def _ordered(name: str, x: ArrayLike) -> Array:
    array = asarray(x)
    if dtypes.kind(array.dtype) == "complex":
        raise DTypeError(f"{name}: complex numbers have no order")
    return array


def argsort(
    x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Array:
    """The positions along `axis` that sort `x`. Equal elements always keep their order."""
    array = _ordered("argsort", x)
    return argsort_p(
        array, axis=as_axis("argsort", axis, array.ndim), descending=bool(descending), count=None
    )


def sort(
    x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Array:
    """`x` sorted along `axis`, always stably. NaN counts as the greatest."""
    array = _ordered("sort", x)
    axis = as_axis("sort", axis, array.ndim)
    return sorted_p(array, axis=axis, descending=bool(descending), count=None)


def top_k(x: ArrayLike, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """The `k` greatest elements along `axis`, in descending order, and their positions.

    Of equal elements the earlier comes first. NaN counts as the greatest.
    """
    array, k = _ordered("top_k", x), as_int("top_k", "k", k, 0)
    axis = as_axis("top_k", axis, array.ndim)
    require_at_least(
        array.shape[axis], k, f"top_k: k is {k}, but the axis has {array.shape[axis]} elements"
    )
    params = {"axis": axis, "descending": True, "count": k}
    return sorted_p(array, **params), argsort_p(array, **params)


def median(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The middle element, or the mean of the middle two. Integers give float32.

    It is NaN if any element is, or if there are none.
    """
    array = as_real("median", x)
    axes = as_axes("median", axis, array.ndim)
    kept = [size for a, size in enumerate(array.shape) if a not in axes]
    count = dim.product(array.shape[a] for a in axes)
    rows = views.moveaxis(array, axes, range(-len(axes), 0)).reshape(dim.product(kept), count)
    ones = [1 if a in axes else size for a, size in enumerate(array.shape)]
    return median_p(rows).reshape(ones if keepdims else kept)


@composite(
    samples=[
        Sample(lambda x: [median(x, 0), median(x, 1, keepdims=True)], Given((FREE, 6))),
        Sample(median, Given((FREE, 2), dtypes.int32, -9, 9)),
    ],
    batch=rules.folded(),
)
def median_p(rows: Array) -> Array:
    """[rows, count] to [rows, 1]."""
    count = rows.shape[1]
    # The NaN at the end is all that an empty row has.
    ordered = padding.pad_axis(widen(sort(rows)), 1, 0, 1, fill=math.nan)
    last = dim.maximum(count - 1, 0)
    places = dim.floordiv(last, 2), dim.floordiv(count, 2), last
    low, high, greatest = (views.narrow(ordered, 1, place, 1) for place in places)
    middle = logic.where(logic.isinf(low + high), low / 2 + high / 2, (low + high) / 2)
    return astype(logic.where(logic.isnan(greatest), greatest, middle), rows.dtype)


def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, *, side: str = "left", sorter: ArrayLike | None = None
) -> Array:
    """Where in the sorted vector `x1` each of `x2` would go: before its equals, or after them.

    `sorter` has the positions that sort `x1`, if it is not sorted.
    """
    table, queries = promote(x1, x2)
    require_rank("searchsorted", "x1", _ordered("searchsorted", table).shape, 1)
    if sorter is not None:
        order = beside(sorter, table.device)
        require_shape("searchsorted", "sorter", order.shape, table.shape)
        table = gather.take(table, order)
    return searchsorted_p(
        table, queries, side=as_choice("searchsorted", "side", side, ("left", "right"))
    )


@composite(
    samples=[
        Sample(
            lambda x, y: [searchsorted(sort(x), y, side=side) for side in ("left", "right")],
            Given((FREE,), dtype, -4, 4),
            Given((3, 5), dtype, -5, 5),
        )
        for dtype in (dtypes.int32, dtypes.float32)
    ]
)
def searchsorted_p(table: Array, queries: Array, *, side: str) -> Array:
    """Finds each count of smaller elements bit by bit, from the highest."""
    length, wanted = table.shape[0], _rank(queries)

    def advance(state: tuple[Any, Array]) -> tuple[Any, Array]:
        step, count = state
        found = _rank(gather.gather(table, [count + (step - 1)], raw=True))
        passed = (count + step <= length) & (found < wanted if side == "left" else found <= wanted)
        return step // 2, logic.where(passed, count + step, count)

    count = creation.zeros(queries.shape, dtypes.int64)
    if isinstance(length, int):
        for level in reversed(range(length.bit_length())):
            _, count = advance((1 << level, count))
        return count
    powers = 1 << creation.arange(63)
    first = logic.where(powers <= length, powers, 0).max()
    return while_cond.while_loop(lambda state: state[0] > 0, advance, (first, count))[1]
