"""Ops that only move elements about."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

import legato as lg
from legato import Array, extend, nn
from legato.torch.lowering.interpreter import Site, cast, example_of, fitted, is_one, require_fit
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size, hint, is_dense, memory_order, same
from legato.torch.tensors import TORCH_DTYPES

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def axis_of(x: Array, dim: int) -> int:
    """PyTorch lets 0 and -1 name an axis of a scalar."""
    return dim % max(x.ndim, 1)


def viewed_by(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's value is a view of."""
    if node.op != "call_function":
        return None
    if node.target is operator.getitem:
        return node.args[0] if viewed_by(node.args[0]) else None
    return node.args[0] if getattr(node.target, "is_view", False) else None


def root_of(node: fx.Node) -> fx.Node:
    while (base := viewed_by(node)) is not None:
        node = base
    return node


def transposed(linear: Callable[..., Array]) -> Callable[..., Array]:
    """The backward of a lowering that is linear in its first argument."""

    def backward(grad: Array, x: Array, *options: Any) -> Array:
        result: Array = lg.vjp(lambda y: linear(y, *options), x)[1](grad)[0]
        return result

    return backward


@lowers("alias", "clone", "detach", "lift", "lift_fresh", "lift_fresh_copy", "_lazy_clone")
def unchanged(x: Array) -> Array:
    return x


@lowers("view.default", "_unsafe_view")
def view(x: Array, shape: Sequence[Size], *, site: Site) -> Array:
    return x.reshape([b if a is None else a for a, b in zip(site.shape, shape, strict=True)])


@lowers("squeeze")
def squeeze(x: Array, dims: int | Sequence[int] | None = None) -> Array:
    listed = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    return lg.squeeze(x, tuple(dim for dim in listed if x.ndim and is_one(x.shape[dim])))


@lowers("expand")
def expand(x: Array, shape: Sequence[Size]) -> Array:
    own = [*[1] * (len(shape) - x.ndim), *x.shape]
    return lg.broadcast_to(x, [a if same(b, -1) else b for a, b in zip(own, shape, strict=True)])


@lowers("transpose.int")
def transpose(x: Array, first: int, second: int) -> Array:
    swapped = {axis_of(x, first): second, axis_of(x, second): first}
    return lg.permute_dims(x, [swapped.get(axis, axis) for axis in range(x.ndim)])


lowers("t")(lambda x: transpose(x, 0, -1))
lowers("permute")(lambda x, dims: lg.permute_dims(x, dims))
lowers("unsqueeze")(lambda x, dim: lg.expand_dims(x, dim))
lowers("flip")(lambda x, dims: lg.flip(x, axis=tuple(dims)) if x.ndim else x)
lowers("repeat")(lambda x, counts: lg.tile(x, tuple(counts)))
lowers("copy")(lambda x, source, non_blocking: lg.broadcast_to(source, x.shape))
lowers("tril")(lambda x, diagonal: lg.where(_diagonals(x) <= diagonal, x, cast(0, x.dtype)))
lowers("triu")(lambda x, diagonal: lg.where(_diagonals(x) >= diagonal, x, cast(0, x.dtype)))


def _diagonals(x: Array) -> Array:
    return lg.arange(x.shape[-1]) - lg.arange(x.shape[-2])[:, None]


def from_start(place: Size, length: Size) -> Size:
    """A negative place counts from the end. Its sign need not be known while tracing."""
    return place + length * extend.min_size(extend.max_size(-place, 0), 1)


def _span(length: Size, start: Size | None, end: Size | None, step: int) -> tuple[Size, Size]:
    """Where a slice starts, and how long it is."""
    first, last = (
        default
        if place is None or (isinstance(place, int) and place >= 2**62)
        else extend.min_size(extend.max_size(from_start(place, length), 0), length)
        for place, default in ((start, 0 if start is None else length), (end, length))
    )
    return first, extend.max_size(-((first - last) // step), 0)


@lowers("slice.Tensor", "slice_copy.Tensor")
def slice_(x: Array, dim: int, start: Any, end: Any, step: int, *, site: Site) -> Array:
    first, count = _span(x.shape[dim], start, end, step)
    known = site.shape[dim]
    return extend.narrow(x, dim, first, count if known is None else known, step)


@lowers("select.int", "select_copy.int")
def select(x: Array, dim: int, index: Size) -> Array:
    return lg.squeeze(extend.narrow(x, dim, from_start(index, x.shape[dim]), 1), dim)


@lowers("split_with_sizes")
def split_with_sizes(x: Array, sizes: Sequence[Size], dim: int) -> list[Array]:
    starts = itertools.accumulate(sizes, initial=0)
    return [extend.narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@lowers("cat")
def cat(arrays: Sequence[Array], dim: int, *, site: Site) -> Array | None:
    # An empty vector may stand among arrays of any rank.
    kept = [x for x in arrays if not (x.ndim == 1 and same(x.size, 0))]
    return lg.concat([cast(x, site.dtype) for x in kept], axis=dim) if kept else None


@lowers("slice_scatter")
def slice_scatter(x: Array, source: Array, dim: int, start: Any, end: Any, step: int) -> Array:
    axis, source = axis_of(x, dim), cast(source, x.dtype)
    length, count = x.shape[axis], source.shape[axis]
    first, _ = _span(length, start, end, step)
    if same(count, length) or same(count, 0):
        return x if same(count, 0) else source
    places = (lg.arange(length) - first).reshape(length, *[1] * (x.ndim - axis - 1))
    inside = (places >= 0) & (places < count * step) & (places % step == 0)
    return lg.where(inside, slice_backward(source, x.shape, axis, start, end, step), x)


@lowers("slice_backward")
def slice_backward(x: Array, shape: Any, dim: int, start: Any, end: Any, step: int) -> Array:
    """Zeros of `shape`, with `x` as the slice."""
    axis = axis_of(x, dim)
    length, count = shape[axis], x.shape[axis]
    first, _ = _span(length, start, end, step)
    if step > 1:
        spaced = _pad_axis(lg.expand_dims(x, axis + 1), axis + 1, 0, step - 1)
        x = spaced.reshape(*x.shape[:axis], count * step, *x.shape[axis + 1 :])
    return _pad_axis(x, axis, first, length - first - count * step)


@lowers("select_scatter")
def select_scatter(x: Array, source: Array, dim: int, index: Size) -> Array:
    axis = axis_of(x, dim)
    places = lg.arange(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))
    place, message = from_start(index, x.shape[axis]), f"select_scatter: {index} is out of range"
    extend.require_at_least(extend.min_size(place, x.shape[axis] - 1 - place), 0, message)
    chosen = places == place
    return lg.where(chosen, lg.expand_dims(cast(source, x.dtype), axis), x)


def _pad_axis(
    x: Array, axis: int, before: Size, after: Size, mode: str = "constant", value: Any = 0
) -> Array:
    """A negative width crops."""
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    widths[axis] = extend.max_size(before, 0), extend.max_size(after, 0)
    if mode == "wrap":
        # PyTorch crops first in this mode alone, and wraps around once at most.
        first, last = widths[axis][0] - before, widths[axis][1] - after
        x = extend.narrow(x, axis, first, x.shape[axis] - first - last)
        message = "circular padding must not wrap around more than once"
        extend.require_at_least(x.shape[axis], extend.max_size(*widths[axis]), message)
        return lg.pad(x, widths, mode)
    if mode != "constant":
        padded = lg.pad(x, widths, mode)
    elif isinstance(value, Array | lg.Dim):
        value = fitted(value, x.dtype)
        padded = lg.where(lg.pad(lg.ones(x.shape, lg.bool), widths), lg.pad(x, widths), value)
    else:
        require_fit(value, TORCH_DTYPES[x.dtype])
        padded = lg.pad(x, widths, constant_values=x.dtype.type(value))
    return extend.narrow(padded, axis, widths[axis][0] - before, x.shape[axis] + before + after)


@lowers("pad")
def pad(x: Array, widths: Sequence[Size], mode: str, value: Any = None) -> Array:
    value = 0 if value is None else value
    for n, pair in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        x = _pad_axis(x, x.ndim - 1 - n, *pair, _PAD_MODES.get(mode, mode), value)
    return x


lowers("constant_pad_nd")(lambda x, widths, value: pad(x, widths, "constant", value))
for _rank in (1, 2, 3):
    lowers(f"reflection_pad{_rank}d")(lambda x, widths: pad(x, widths, "reflect"))
    lowers(f"replication_pad{_rank}d")(lambda x, widths: pad(x, widths, "replicate"))
    lowers(f"replication_pad{_rank}d_backward")(
        lambda grad, x, widths: transposed(pad)(grad, x, widths, "replicate")
    )


@lowers("unfold")
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x[None][:size]
    axis = axis_of(x, dim)
    rows = lg.moveaxis(x, axis, -1)
    *outer, length = rows.shape
    count = (length - size) // step + 1
    if not size:
        return lg.moveaxis(lg.zeros((*outer, count, 0), x.dtype), -2, axis)
    columns = nn.im2col(rows.reshape(math.prod(outer), 1, 1, length), (1, size), (1, step))
    return lg.moveaxis(columns.reshape(*outer, count, size), -2, axis)


@lowers("unfold_backward")
def unfold_backward(grad: Array, shape: Sequence[Size], dim: int, size: int, step: int) -> Array:
    return transposed(unfold)(grad, lg.zeros(shape, grad.dtype), dim, size, step)


def _diagonal_places(x: Array, offset: int, first: int, second: int) -> tuple[Array, Array, Array]:
    """`x` with the two axes last, and the rows and columns of its diagonal."""
    x = lg.moveaxis(x, (first, second), (-2, -1))
    below, above = max(-offset, 0), max(offset, 0)
    count = extend.max_size(extend.min_size(x.shape[-2] - below, x.shape[-1] - above), 0)
    return x, lg.arange(count) + below, lg.arange(count) + above


@lowers("diagonal.default")
def diagonal(x: Array, offset: int, first: int, second: int) -> Array:
    x, rows, columns = _diagonal_places(x, offset, first, second)
    return x[..., rows, columns]


@lowers("diagonal_scatter")
def diagonal_scatter(x: Array, source: Array, offset: int, first: int, second: int) -> Array:
    x, rows, columns = _diagonal_places(x, offset, first, second)
    updated = x.at[..., rows, columns].set(cast(source, x.dtype), mode="drop")
    return lg.moveaxis(updated, (-2, -1), (first, second))


def _strided(
    site: Site, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> tuple[Array, Array]:
    """The memory that the op's first argument lies in, and the places that the strides name."""
    argument, find = site.node.args[0], site.scope.sizes.find
    root = root_of(argument)
    example, x = example_of(root), site.scope.values[root]
    if not is_dense(example) or example.dtype != example_of(argument).dtype:
        raise lg.CompileError("as_strided of a tensor with gaps in its memory is not supported")
    start: Any = find(example_of(argument).storage_offset()) if offset is None else offset
    origin = find(example.storage_offset())
    if start is None or origin is None:
        raise lg.CompileError("as_strided of a tensor with a dynamic offset is not supported")
    places = lg.asarray(start - origin)
    for size, stride in zip(shape, strides, strict=True):
        places = places[..., None] + lg.arange(size) * stride
    # What lies before the tensor is out of range, and must not count from its end.
    places = lg.where(places < 0, x.size, places)
    return lg.permute_dims(x, memory_order(example) or range(x.ndim)), places


def _extent(example: Any) -> tuple[int, int]:
    """Where in its storage a traced tensor starts, and where it has ended."""
    sizes, start = list(map(hint, example.shape)), hint(example.storage_offset())
    steps = ((n - 1) * hint(step) for n, step in zip(sizes, example.stride(), strict=True))
    return start, start + (1 + sum(steps) if all(sizes) else 0)


@lowers("as_strided")
def as_strided(x: Array, shape: Any, strides: Any, offset: Size | None, *, site: Site) -> Array:
    example, find = example_of(site.node.args[0]), site.scope.sizes.find
    own: list[Any] = [
        find(n) for n in (*example.shape, *example.stride(), example.storage_offset())
    ]
    # Tracing restrides axes of length 1 in this way, which moves nothing.
    if x.ndim == len(shape) and all(n is not None for n in own):
        axes = zip(shape, strides, own, own[x.ndim :], strict=False)
        in_place = offset is None or same(offset, own[-1])
        if in_place and all(same(a, c) and (is_one(a) or same(b, d)) for a, b, c, d in axes):
            return x
    (first, last), (start, end) = _extent(site.example), _extent(example_of(root_of(site.node)))
    if first < last and not start <= first < last <= end:
        raise lg.CompileError("as_strided of memory outside its argument is not supported")
    memory, places = _strided(site, shape, strides, offset)
    return memory.reshape(memory.size)[places]


@lowers("as_strided_scatter")
def as_strided_scatter(x: Array, source: Array, *layout: Any, site: Site) -> Array:
    memory, places = _strided(site, *layout)
    updated = memory.reshape(memory.size).at[places].set(cast(source, x.dtype))
    example = example_of(site.node.args[0])
    strides: Any = map(site.scope.sizes.find, example.stride())
    return updated[_strided(site, x.shape, list(strides), None)[1]]
