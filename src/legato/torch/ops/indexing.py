"""Reading and writing at positions that are data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import legato as lg
from legato import Array, extend, nn
from legato.torch.lowering.interpreter import Site, cast, fitted, provided, widen
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size, same
from legato.torch.ops.shapes import axis_of
from legato.torch.tensors import InputError

#: For PyTorch's names of reductions that have another here.
_UPDATES = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}


def _key(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(
        slice(None) if x is None else cast(x, lg.bool) if x.dtype == lg.uint8 else x
        for x in indices
    )


def at_least_1d(x: Array) -> Array:
    return x if x.ndim else x[None]


def _forward_only(index: Array, length: Size) -> Array:
    """Where PyTorch refuses a negative index, it must not count from the end."""
    return lg.where(index < 0, length, cast(index, lg.int64))


lowers("index.Tensor", "_unsafe_index")(lambda x, indices: x[_key(indices)])
lowers("take")(lambda x, index: x.reshape(x.size)[index])


@lowers("embedding")
def embedding(weight: Array, indices: Array, *options: Any) -> Array:
    return nn.embedding(_forward_only(indices, weight.shape[0]), weight)


@lowers("put.default")
def put(x: Array, index: Array, values: Array, accumulate: bool) -> Array:
    flat, places, values = (y.reshape(y.size) for y in (x, index, values))
    return index_put(flat, [places], values, accumulate).reshape(x.shape)


@lowers("index_put", "_unsafe_index_put")
def index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Array:
    # Eager PyTorch makes a `masked_fill` of one value for one mask, and that converts it.
    masks = [index.dtype in (lg.bool, lg.uint8) for index in indices if index is not None]
    if values.dtype != x.dtype and (accumulate or masks != [True] or not same(values.size, 1)):
        raise InputError(f"the values must have the tensor's dtype, {x.dtype}, not {values.dtype}")
    place = x.at[_key(indices)]
    return (place.add if accumulate else place.set)(cast(values, x.dtype))


@lowers("index_select.default")
def index_select(x: Array, dim: int, index: Array) -> Array:
    rows = at_least_1d(x)
    taken = lg.take(rows, _forward_only(at_least_1d(index), rows.shape[dim]), axis=dim)
    return taken if x.ndim else taken.reshape(())


@lowers("gather.default")
def gather(x: Array, dim: int, index: Array) -> Array | None:
    if same(index.size, 0):
        return None
    x, places = at_least_1d(x), at_least_1d(index)
    axis = axis_of(x, dim)
    for other in set(range(x.ndim)) - {axis}:
        x = extend.narrow(x, other, 0, places.shape[other])
    taken = lg.take_along_axis(x, _forward_only(places, x.shape[axis]), axis=axis)
    return taken.reshape(index.shape)


def scatter_along(x: Array, dim: int, index: Array, source: Any, update: str) -> Array:
    if same(index.size, 0):
        return x
    target, places, values = at_least_1d(x), at_least_1d(index), cast(source, x.dtype)
    for axis in range(min(values.ndim, places.ndim)):
        values = extend.narrow(values, axis, 0, places.shape[axis])
    key = [
        lg.arange(size).reshape(size, *[1] * (places.ndim - axis - 1))
        for axis, size in enumerate(places.shape)
    ]
    key[dim] = _forward_only(places, target.shape[dim])
    if update == "multiply":
        return _multiplied(target, tuple(key), values).reshape(x.shape)
    updated: Array = getattr(target.at[tuple(key)], update)(values)
    return updated.reshape(x.shape)


def _multiplied(x: Array, key: tuple[Array, ...], values: Array) -> Array:
    """A sort brings each element's factors together, and a segmented scan multiplies them."""

    def combine(earlier: list[Array], later: list[Array]) -> list[Array]:
        return [later[0], lg.where(earlier[0] == later[0], earlier[1] * later[1], later[1])]

    places = lg.arange(x.size).reshape(x.shape)[key]
    flat = [y.reshape(places.size) for y in lg.broadcast_arrays(places, widen(values))]
    order = lg.argsort(flat[0])
    places, products = lg.associative_scan(combine, [y[order] for y in flat])
    # Of updates to one element the last wins, and that has the whole product.
    factors = lg.ones(x.size, products.dtype).at[places].set(products, mode="drop")
    return widen(x) * factors.reshape(x.shape)


@lowers("scatter")
def scatter(x: Array, dim: int, index: Array, source: Any, *, reduce: str | None = None) -> Array:
    source = source if isinstance(source, Array) else fitted(source, x.dtype)
    return scatter_along(x, dim, index, source, reduce or "set")


lowers("scatter_add.default")(
    lambda x, dim, index, source: scatter_along(x, dim, index, source, "add")
)


@lowers("scatter_reduce")
def scatter_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool
) -> Array:
    update = _UPDATES[reduce]
    if not include_self:
        # Any one of its terms is neutral to a maximum or a minimum.
        x = scatter_along(x, dim, index, {"add": 0, "multiply": 1}.get(update, source), "set")
    total = scatter_along(x, dim, index, source, update)
    if reduce != "mean":
        return total
    counts = scatter_along(lg.full(x.shape, int(include_self)), dim, index, 1, "add")
    divisor = cast(lg.maximum(counts, 1), widen(x).dtype)
    return total // divisor if lg.isdtype(x.dtype, "integral") else total / divisor


@lowers("index_reduce")
def index_reduce(
    x: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool
) -> Array:
    source = at_least_1d(source)
    places = index.reshape(index.size, *[1] * (source.ndim - axis_of(x, dim) - 1))
    places = lg.broadcast_to(places, source.shape)
    return scatter_reduce(x, dim, places, source, reduce, include_self=include_self)


@lowers("embedding_dense_backward")
def embedding_backward(grad: Array, indices: Array, rows: Size, padding: int, scale: bool) -> Array:
    # The forward has checked the indices, so the host need not wait for that again.
    indices, grad = lg.where(indices == padding, rows, cast(indices, lg.int64)), widen(grad)
    total = lg.zeros((rows, grad.shape[-1]), grad.dtype).at[indices].add(grad, mode="drop")
    if scale:
        counts = lg.zeros((rows, 1), grad.dtype).at[indices].add(1, mode="drop")
        total = total / lg.maximum(counts, 1)
    return total


@lowers("nonzero")
def nonzero(x: Array) -> Array:
    places = lg.stack(lg.nonzero(at_least_1d(x)), axis=1)
    return places if x.ndim else places[:, :0]


@lowers("nonzero_static")
def nonzero_static(x: Array, *, size: Size, fill_value: int) -> Array:
    places = lg.stack(lg.nonzero(at_least_1d(x), size=size, fill_value=fill_value), axis=1)
    return places if x.ndim else places[:, :0]


@lowers("masked_select")
def masked_select(x: Array, mask: Array) -> Array:
    x, mask = lg.broadcast_arrays(at_least_1d(x), mask)
    return x[mask]


@lowers("masked_scatter")
def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = lg.broadcast_arrays(x, mask)
    chosen = mask.reshape(mask.size)
    places = lg.where(chosen, lg.cumulative_sum(chosen, dtype=lg.int64), 0)
    values = lg.concat([lg.zeros(1, x.dtype), source.reshape(source.size)])
    # Checking the count against the source's length is checking the last place.
    return lg.where(mask, values[places].reshape(x.shape), x)


@lowers("masked_scatter_backward")
def masked_scatter_backward(grad: Array, mask: Array, shape: Sequence[Size]) -> Array:
    _, pull = lg.vjp(lambda source: masked_scatter(grad, mask, source), lg.zeros(shape, grad.dtype))
    result: Array = pull(grad)[0]
    return result


@lowers("repeat_interleave.Tensor")
def repeat_interleave(counts: Array, *, output_size: Size | None) -> Array:
    places = lg.repeat(lg.arange(counts.shape[0]), counts, size=output_size)
    if output_size is None:
        return places
    holds = (counts.sum() == output_size) & (counts >= 0).all()
    return provided(places, holds, "repeats must not be negative, and must add up to output_size")


@lowers("searchsorted")
def searchsorted(
    edges: Array, x: Any, *, right: bool, side: str | None, sorter: Array | None
) -> Array:
    x = x if isinstance(x, Array) else cast(x, lg.float64 if isinstance(x, float) else lg.int64)
    if sorter is not None:
        edges = lg.take_along_axis(edges, _forward_only(sorter, edges.shape[-1]))

    def search(edges: Array, x: Array) -> Array:
        if edges.ndim > 1:
            found: Array = lg.vmap(search)(edges, x)
            return found
        return lg.searchsorted(edges, x, side="right" if right or side == "right" else "left")

    return search(edges, x)


@lowers("bucketize")
def bucketize(x: Any, edges: Array, *, right: bool) -> Array:
    if edges.ndim != 1:
        raise lg.ShapeError(f"bucketize: the boundaries must have 1 axis, not {edges.ndim}")
    return searchsorted(edges, x, right=right, side=None, sorter=None)


@lowers("sort.default", "sort.stable")
def sort(
    x: Array,
    axis: int = -1,
    down: bool = False,
    *,
    dim: int | None = None,
    descending: bool = False,
) -> list[Array]:
    """One overload takes the last two by position, and the other by name."""
    line, axis = at_least_1d(x), axis if dim is None else dim
    order = lg.argsort(line, axis=axis, descending=down or descending)
    values = lg.sort(line, axis=axis, descending=down or descending)
    return [values.reshape(x.shape), order.reshape(x.shape)]


@lowers("topk")
def topk(x: Array, k: Size, dim: int, largest: bool, ordered: bool, *, site: Site) -> list[Array]:
    if not x.ndim:
        return sort(x)
    if largest and isinstance(k, int):
        return list(lg.top_k(x, k, axis=dim))
    return [extend.narrow(part, dim, 0, k) for part in sort(x, dim, largest)]


@lowers("kthvalue.default")
def kthvalue(x: Array, k: Size, dim: int, keepdim: bool, *, site: Site) -> list[Array]:
    ranked = sort(at_least_1d(x), dim)
    return [extend.narrow(part, dim, k - 1, 1).reshape(site.shape) for part in ranked]


@lowers("median.dim")
def median(x: Array, dim: int, keepdim: bool, *, site: Site) -> list[Array]:
    """The lower of two middle values, or the first NaN."""
    line = at_least_1d(x)
    value, place = kthvalue(line, (line.shape[dim] + 1) // 2, dim, keepdim, site=site)
    spoilt, first = (f(line != line, dim).reshape(site.shape) for f in (lg.any, lg.argmax))
    if lg.isdtype(x.dtype, "integral"):
        return [value, place]
    return [lg.where(spoilt, lg.nan, value), lg.where(spoilt, first, place)]


@lowers("nanmedian.dim")
def nanmedian(x: Array, dim: int, keepdim: bool, *, site: Site) -> list[Array]:
    """NaNs are sorted last, so the others' middle is found by counting them."""
    line = at_least_1d(x)
    middle = lg.maximum((line == line).sum(dim, keepdims=True) - 1, 0) // 2
    ranked = sort(line, dim)
    return [lg.take_along_axis(part, middle, axis=dim).reshape(site.shape) for part in ranked]


def _of_all(name: str, along: Callable[..., list[Array]]) -> None:
    @lowers(f"{name}.default")
    def lower(x: Array, *, site: Site) -> Array:
        if same(x.size, 0):
            return cast(lg.nan, x.dtype)
        return along(x.reshape(x.size), 0, False, site=site)[0]


_of_all("median", median)
_of_all("nanmedian", nanmedian)
