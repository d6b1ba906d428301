"""Bags of embeddings, and limiting the norms of a table's rows."""

from __future__ import annotations

from typing import Any

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import Site, cast, provided, widen
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size, same
from legato.torch.ops.indexing import embedding, embedding_backward
from legato.torch.ops.reductions import vector_norm

_SUM, _MEAN, _MAX = range(3)


def _bag_of_each(indices: Array, offsets: Array) -> Array:
    positions = lg.arange(indices.shape[0])
    return lg.searchsorted(cast(offsets, lg.int64), positions, side="right") - 1


def _counted(indices: Array, offsets: Array, bags: Size, padding: int) -> Array:
    """The bag that each index counts in, or `bags` if there is none."""
    found = _bag_of_each(indices, offsets)
    return lg.where((indices == padding) | (found < 0), bags, found)


def _sizes(owners: Array, bags: Size) -> Array:
    return lg.zeros(bags, lg.int64).at[owners].add(1, mode="drop")


def _rows_at(table: Array, owners: Array) -> Array:
    """Each index's row of a table that has one for each bag. An index in no bag gets zeros."""
    return lg.pad(table, [(0, 1), (0, 0)])[lg.clip(owners, 0, table.shape[0])]


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Array, indices: Array, offsets: Array, *options: Any, site: Site
) -> list[Array | None]:
    """The result, and for the backward each index's bag, the bags' sizes, and the largest rows."""
    _, mode, _, factors, includes_last, padding = options
    count, bags = indices.shape[0], offsets.shape[0] - includes_last
    owners, rows = _counted(indices, offsets, bags, padding), widen(embedding(weight, indices))
    sizes, shape, largest = _sizes(owners, bags), (bags, weight.shape[1]), None
    if mode == _MAX:
        result = lg.full(shape, -lg.inf, dtype=rows.dtype).at[owners].max(rows, mode="drop")
        is_largest = (rows == _rows_at(result, owners)) | (rows != rows)
        positions = lg.where(is_largest, lg.arange(count)[:, None], count)
        first = lg.full(shape, count).at[owners].min(positions, mode="drop")
        largest = lg.pad(indices, (0, 1))[lg.clip(first, 0, count)]
        result = lg.where(sizes[:, None] > 0, result, 0)
    else:
        rows = rows if factors is None else rows * widen(factors)[:, None]
        result = lg.zeros(shape, rows.dtype).at[owners].add(rows, mode="drop")
        if mode == _MEAN:
            result = result / cast(lg.maximum(sizes, 1), rows.dtype)[:, None]
    bounds = lg.concat([cast(offsets, lg.int64), lg.asarray(count)[None]])
    holds = (bounds[1:] >= bounds[:-1]).all() & (offsets[:1] == 0).all()
    message = "offsets must start at 0, never fall, and not exceed the number of indices"
    # Which of these have elements, and how many, depends on the device and the dtype.
    kept, counted = (site.scope.sizes.find(x.shape[0]) for x in site.example[1:3])
    assert kept is not None and counted is not None
    return [
        provided(result, holds, message),
        _bag_of_each(indices, offsets) if same(kept, count) else None,
        lg.pad(sizes, (0, counted - bags)),
        largest,
    ]


@lowers("_embedding_bag_backward")
def embedding_bag_backward(grad: Array, indices: Array, offsets: Array, *rest: Any) -> Array:
    _, _, largest, count, by_frequency, mode, _, factors, padding = rest
    grad, (bags, width) = widen(grad), grad.shape
    owners = _counted(indices, offsets, bags, padding)
    sizes = _sizes(owners, bags)[:, None]
    if mode == _MAX:
        key = lg.where(sizes > 0, cast(largest, lg.int64), count), lg.arange(width)
        return lg.zeros((count, width), grad.dtype).at[key].add(grad, mode="drop")
    if mode == _MEAN:
        grad = grad / cast(lg.maximum(sizes, 1), grad.dtype)
    rows = _rows_at(grad, owners)
    rows = rows if factors is None else rows * widen(factors)[:, None]
    return embedding_backward(rows, indices, count, padding, by_frequency)


@lowers("_embedding_bag_per_sample_weights_backward")
def factors_backward(
    grad: Array, weight: Array, indices: Array, offsets: Array, *rest: Any
) -> Array:
    owners = _counted(indices, offsets, grad.shape[0], rest[-1])
    return (_rows_at(widen(grad), owners) * widen(embedding(weight, indices))).sum(1)


@lowers("embedding_renorm")
def embedding_renorm(
    weight: Array, indices: Array, most: float, order: float, *, site: Site
) -> Array:
    rows = weight[indices]
    norms = vector_norm(rows, order, -1, True, site=site)
    limited = lg.where(norms > most, widen(rows) * (most / (norms + 1e-7)), widen(rows))
    return weight.at[indices].set(cast(limited, weight.dtype))
