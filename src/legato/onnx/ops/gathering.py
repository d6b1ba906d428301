"""Ops whose places come from data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import legato as lg
from legato import Array, extend
from legato.onnx import limits
from legato.onnx.importer.registry import Data, Sizes, op
from legato.onnx.importer.values import SMALL, Symbolic, Value, is_float, to_array
from legato.onnx.ops.shapes import narrow, on_device
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import Size, as_axis

_UPDATES = {"none": "set", "add": "add", "max": "max", "min": "min"}


def along(axis: int, length: Size, rank: int) -> Array:
    """The places of one axis, in a shape that broadcasts over `rank` axes."""
    return lg.arange(length).reshape(length, *[1] * (rank - 1 - axis))


@op("Gather", precision="weighted", folds=True)
def gather(x: Data, indices: Value, *, axis: int = 0) -> Data:
    axis = as_axis(axis, x.ndim)
    if isinstance(indices, np.ndarray) and isinstance(x, np.ndarray):
        if not ((-x.shape[axis] <= indices) & (indices < x.shape[axis])).all():
            raise lg.OutOfRangeError(f"an index is out of range for a length of {x.shape[axis]}")
        if indices.size * x.size <= max(SMALL, x.size) * x.shape[axis]:
            return np.take(x, indices, axis)
    if not isinstance(indices, Array) and not indices.ndim:
        # One place is a view, and needs no check when the program runs.
        place = (indices.elements if isinstance(indices, Symbolic) else indices).item()
        place = place + x.shape[axis] if sizes.is_negative(place) else place
        return narrow(x, axis, place, 1).reshape((*x.shape[:axis], *x.shape[axis + 1 :]))
    return lg.take(on_device(x), to_array(indices), axis=axis)


def _element_places(indices: Array, axis: int) -> tuple[Array, ...]:
    axis = as_axis(axis, indices.ndim)
    return tuple(
        indices if n == axis else along(n, size, indices.ndim)
        for n, size in enumerate(indices.shape)
    )


@op("GatherElements", folds=True)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    for n, size in enumerate(indices.shape):
        x = x if n == as_axis(axis, x.ndim) else narrow(x, n, 0, size)
    return lg.take_along_axis(x, indices, axis=axis)


@op("GatherND", folds=True)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    rows = [along(n, indices.shape[n], indices.ndim - 1) for n in range(batch_dims)]
    picked = x[(*rows, *_coordinates(indices, x.ndim - batch_dims))]
    if sizes.same(indices.shape[-1], 0):
        return lg.broadcast_to(picked, (*indices.shape[:-1], *x.shape[batch_dims:]))
    return picked


def _coordinates(indices: Array, rank: int) -> tuple[Array, ...]:
    if (count := sizes.fixed(indices.shape[-1])) > rank:
        raise lg.ShapeError(f"an index has {count} coordinates, for {rank} axes")
    return lg.unstack(indices, axis=-1)


def _scatter(
    x: Array, places: Sequence[Array], updates: Array, reduction: str, **mode: str
) -> Array:
    if reduction == "mean":
        wide = lg.float64 if x.dtype.itemsize > 2 or not is_float(x.dtype) else lg.float32
        sums = _scatter(x.astype(wide), places, updates.astype(wide), "add", **mode)
        counts = _scatter(lg.ones_like(sums), places, lg.ones(updates.shape, wide), "add", **mode)
        means = sums / counts if is_float(x.dtype) else sums // counts
        return lg.where(counts > 1, means.astype(x.dtype), x)
    if reduction != "mul":
        return getattr(x.at[tuple(places)], _UPDATES[reduction])(updates, **mode)  # type: ignore[no-any-return]
    # There is no scatter that multiplies, so the updates are made in turn.
    shape = lg.broadcast_arrays(*places)[0].shape
    flat = [lg.broadcast_to(place, shape).reshape(math.prod(shape)) for place in places]

    def multiply(total: Array, item: Any) -> tuple[Array, None]:
        key = tuple(place[None] for place in item[0])
        return total.at[key].set(total[key] * item[1]), None

    rows = updates.reshape(math.prod(shape), *x.shape[len(places) :])
    return lg.scan(multiply, x, (flat, rows))[0]


@op("ScatterElements", "Scatter", folds=True)
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scatter(x, _element_places(indices, axis), updates, reduction)


@op("ScatterND", folds=True)
def scatter_nd(
    x: Array, indices: Array, updates: Array, *, reduction: str = "none", live: Any = None
) -> Array:
    """Only the updates that are `live` are made, if that is given."""
    first, *rest = _coordinates(indices, x.ndim)
    if live is None:
        return _scatter(x, [first, *rest], updates, reduction)
    return _scatter(x, [lg.where(live, first, x.shape[0]), *rest], updates, reduction, mode="drop")


@op("TensorScatter")
def tensor_scatter(
    cache: Array,
    update: Array,
    starts: Array | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Array:
    axis = as_axis(axis, cache.ndim)
    places = lg.arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    places = places % cache.shape[axis] if mode == "circular" else places
    rows = lg.arange(cache.shape[0])[:, None]
    updated = lg.moveaxis(cache, axis, 1).at[rows, places].set(lg.moveaxis(update, axis, 1))
    return lg.moveaxis(updated, 1, axis)


@op("NonZero", limits="a read-back, unless its rows are only gathered and scattered back")
def nonzero(x: Value) -> Value:
    """A scalar counts as a vector, as in ONNX Runtime."""
    if isinstance(x, np.ndarray):
        return np.argwhere(np.atleast_1d(x)).T
    return lg.stack(lg.nonzero(to_array(x) if x.ndim else to_array(x)[None]))


@op("Compress", limits="a read-back")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    rows = x.reshape(x.size) if axis is None else x
    return lg.take(rows, lg.nonzero(condition[: rows.shape[axis or 0]])[0], axis=axis or 0)


@op("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    lengths = extend.checked(lengths, (lengths >= 0).all(), "a length is negative")
    times = along(time_axis, x.shape[time_axis], x.ndim)
    ends = lengths.reshape(x.shape[batch_axis], *[1] * (x.ndim - 1 - batch_axis))
    places = lg.broadcast_to(lg.where(times < ends, ends - 1 - times, times), x.shape)
    return lg.take_along_axis(x, places, axis=time_axis)


@op("TopK")
def top_k(
    x: Array, k: Sizes, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    (count,), axis = [k] if isinstance(k, int) else k, as_axis(axis, x.ndim)
    if largest and isinstance(count, int):
        return lg.top_k(x, count, axis=axis)
    order = extend.narrow(lg.argsort(x, axis=axis, descending=bool(largest)), axis, 0, count)
    return lg.take_along_axis(x, order, axis=axis), order


@op("Unique", limits="a read-back")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    if axis is None:
        x = ranks = x.reshape(x.size)
    else:
        # Slices are ranked by one element after another.
        rows = lg.moveaxis(x, axis, 0)
        ranks, count = lg.zeros(rows.shape[0], lg.int64), rows.shape[0]
        width = sizes.fixed(math.prod(rows.shape[1:]))
        limits.PIECES.check(width)
        for column in lg.unstack(rows.reshape(count, width), axis=1):
            joint = ranks * count + lg.searchsorted(lg.sort(column), column)
            ranks = lg.searchsorted(lg.sort(joint), joint)
    _, firsts, inverse, counts = lg.unique_all(ranks)
    if not sorted:
        order = lg.argsort(firsts)
        firsts, inverse, counts = firsts[order], lg.argsort(order)[inverse], counts[order]
    return lg.take(x, firsts, axis=axis or 0), firsts, inverse, counts
