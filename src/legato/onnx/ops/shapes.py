"""Ops that move elements. They serve both arrays on the device and those that are known."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import legato as lg
from legato import Array, extend
from legato.onnx.importer.graphs import Node
from legato.onnx.importer.registry import Data, Ints, Sizes, op
from legato.onnx.importer.values import SMALL, Value, Wire, from_elements, is_known, to_array
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import Size, as_axis

if TYPE_CHECKING:
    from legato.onnx.importer.walk import Scope


def _xp(x: Data) -> Any:
    return np if isinstance(x, np.ndarray) else lg


def on_device(x: Data) -> Array:
    if isinstance(x, np.ndarray) and x.dtype == object:
        whole = all(isinstance(item, int | lg.Dim) for item in x.flat)
        return to_array(from_elements(x, lg.int64 if whole else lg.float32))
    return to_array(x)


def _ready_for(x: Data, shape: Sequence[Size]) -> Data:
    """`x`, on the device if what it is to become is dynamic, or large."""
    static = all(isinstance(size, int) for size in shape)
    return (
        x
        if static and sizes.provably(max(SMALL, x.size) if _xp(x) is np else 0, math.prod(shape))
        else on_device(x)
    )


def narrow(x: Data, axis: int, start: Size, count: Size, step: int = 1) -> Data:
    if step == 1 and sizes.same(start, 0) and sizes.same(count, x.shape[axis]):
        return x
    if isinstance(x, np.ndarray) and isinstance(start, int) and isinstance(count, int):
        return x[(slice(None),) * axis + (slice(start, None, step),)][
            (slice(None),) * axis + (slice(count),)
        ]
    return extend.narrow(on_device(x), axis, start, count, step)


@op("Identity", "MemcpyFromHost", "MemcpyToHost", precision="own", folds=True)
def identity(x: Wire | None = None) -> Wire | None:
    return x


@op("Shape", folds=True)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return from_elements(list(x.shape[start:end]), lg.int64)


@op("Size", folds=True)
def size_of(x: Value) -> Value:
    return from_elements([math.prod(x.shape)], lg.int64, ())


@op("Reshape", folds=True)
def reshape(x: Data, shape: Sizes, *, allowzero: int = 0) -> Data:
    copied = [
        x.shape[n] if not allowzero and n < x.ndim and sizes.is_zero(size) else size
        for n, size in enumerate(shape)
    ]
    return (x if all(isinstance(size, int) for size in copied) else on_device(x)).reshape(copied)


@op("Flatten", folds=True)
def flatten(x: Data, *, axis: int = 1) -> Data:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", folds=True)
def squeeze(x: Data, axes: Ints | None = None) -> Data:
    if not axes:
        dropped = [n for n, size in enumerate(x.shape) if sizes.is_one(size)]
    else:
        dropped = [as_axis(axis, x.ndim) for axis in axes]
    for axis in dropped:
        extend.require_at_least(x.shape[axis], 1, f"axis {axis} is empty, so it cannot be squeezed")
        extend.require_at_least(
            1, x.shape[axis], f"axis {axis} has {x.shape[axis]} elements, not 1"
        )
    return x.reshape([size for n, size in enumerate(x.shape) if n not in dropped])


@op("Unsqueeze", folds=True)
def unsqueeze(x: Data, axes: Ints) -> Data:
    shape = list(x.shape)
    for axis in sorted(as_axis(axis, x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return x.reshape(shape)


@op("Transpose", folds=True)
def transpose(x: Data, *, perm: Ints | None = None) -> Data:
    return _xp(x).permute_dims(x, list(range(x.ndim))[::-1] if perm is None else perm)


@op("Concat", folds=True)
def concat(*parts: Data, axis: int) -> Data:
    return parts[0] if len(parts) == 1 else _xp(parts[0]).concat(parts, axis=axis)


@op("Split", folds=True)
def split(
    x: Data, split: Sizes | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> tuple[Data, ...]:
    axis, count = as_axis(axis, x.ndim), len(node.outputs)
    length = x.shape[axis]
    if not split:
        each = (length + count - 1) // count
        split = [each] * (count - 1) + [length - each * (count - 1)]
    for size in split:
        extend.require_at_least(size, 0, f"the part {size} is negative")
    message = f"the parts {split} do not add up to {length}"
    extend.require_at_least(sum(split), length, message)
    extend.require_at_least(length, sum(split), message)
    starts = itertools.accumulate(split, initial=0)
    return tuple(narrow(x, axis, start, size) for start, size in zip(starts, split, strict=False))


@op("Expand", folds=True)
def expand(x: Data, shape: Sizes) -> Data:
    x = sizes.stretchable(x, shape)
    pairs = itertools.zip_longest(x.shape[::-1], shape[::-1], fillvalue=1)
    full = [
        a if sizes.same(b, 1) or (sizes.is_stretched(b, a) and not sizes.same(a, 1)) else b
        for a, b in pairs
    ][::-1]
    if sizes.same_shape(full, x.shape):
        return x
    x = _ready_for(x, full)
    return _xp(x).broadcast_to(x, full)


@op("Tile", folds=True)
def tile(x: Data, repeats: Sizes) -> Data:
    pairs = list(zip(repeats, x.shape, strict=True))
    x = _ready_for(x, [n * size for n, size in pairs])
    spaced = x.reshape([size for _, own in pairs for size in (1, own)])
    copies = _xp(x).broadcast_to(spaced, [size for pair in pairs for size in pair])
    return copies.reshape([n * size for n, size in pairs])


@op("Slice", folds=True)
def slice_(
    x: Data,
    starts: Wire,
    ends: Wire,
    axes: Ints | None = None,
    steps: Ints | None = None,
    *,
    scope: Scope,
) -> Data:
    count = len(starts) if isinstance(starts, list) else sizes.fixed(starts.value.shape[0])
    listed = [as_axis(axis, x.ndim) for axis in axes or range(count)]
    begins, stops = (_places(wire, [x.shape[n] for n in listed], scope) for wire in (starts, ends))
    for axis, start, stop, step in zip(listed, begins, stops, steps or [1] * count, strict=True):
        length = x.shape[axis]
        if step > 0:
            start, stop = (sizes.clamp(n, 0, length) for n in (start, stop))
        else:
            # For ONNX Runtime the greatest integer means "to the end" in either direction.
            stop = -1 if isinstance(stop, int) and stop in (2**31 - 1, 2**63 - 1) else stop
            start, stop = sizes.clamp(start, 0, length - 1), sizes.clamp(stop, -1, length - 1)
        span = sizes.positive_part(stop - start if step > 0 else start - stop)
        span = 0 if sizes.same(length, 0) else span
        x = narrow(x, axis, start, (span + abs(step) - 1) // abs(step), step)
    return x


def _places(wire: Wire | Ints, lengths: Sequence[Size], scope: Scope) -> Sequence[Size]:
    """The starts or the ends of a slice, counted from the front."""
    if isinstance(wire, list) or is_known(wire.value) or wire.roots or scope.trips:
        bounds = zip(wire if isinstance(wire, list) else scope.sizes(wire), lengths, strict=True)
        return [
            (-1 if sizes.is_huge(-n) else n + size) if sizes.is_negative(n) else n
            for n, size in bounds
        ]
    given, length = wire.value.astype(lg.int64), lg.asarray(list(lengths), lg.int64)
    places = lg.where(given < 0, given + length, given)
    # A size cannot be negative, so what is read is how far each place lies from the end.
    left = scope.sizes(Wire(length - lg.clip(places, -1, length)))
    return [size - rest for size, rest in zip(lengths, left, strict=True)]


@op("Pad", folds=True)
def pad(
    x: Array,
    pads: Sizes,
    value: Array | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Array:
    listed = range(x.ndim) if axes is None else [as_axis(axis, x.ndim) for axis in axes]
    if len(pads) != 2 * len(listed):
        raise lg.ShapeError(f"{len(listed)} axes need {2 * len(listed)} pads, not {len(pads)}")
    fill = 0 if value is None else lg.reshape(value, ())
    for axis, *pair in zip(listed, pads, pads[len(listed) :], strict=False):
        cuts = [-n if sizes.is_negative(n) else 0 for n in pair]
        before, after = (n + cut for n, cut in zip(pair, cuts, strict=True))
        # A constant may be cut off again, but what is copied comes from what is left.
        if mode == "constant":
            x = _pad_axis(x, axis, before, after, mode, fill)
        x = narrow(x, axis, cuts[0], x.shape[axis] - sum(cuts))
        if mode != "constant":
            x = _pad_axis(x, axis, before, after, mode, fill)
    return x


def _pad_axis(x: Array, axis: int, before: Size, after: Size, mode: str, fill: Any) -> Array:
    length = x.shape[axis]
    if mode == "reflect" and any(sizes.provably(n, length) for n in (before, after)):
        # It reflects again at the other end.
        return lg.take(x, reflected(lg.arange(-before, length + after), length, 1), axis=axis)
    widths = [(before, after) if n == axis else (0, 0) for n in range(x.ndim)]
    return lg.pad(x, widths, mode, constant_values=fill)


def reflected(places: Array, length: Size, about_centres: int) -> Array:
    """Whole places, mirrored about the centres of the end elements or about their outer edges."""
    period = 2 * length - 2 * about_centres
    folded = places % period
    return lg.maximum(lg.minimum(folded, period - 1 + about_centres - folded), 0)


@op("Trilu", folds=True)
def triangle(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    offsets = lg.arange(x.shape[-1]) - lg.arange(x.shape[-2])[:, None]
    diagonal = 0 if k is None else k.reshape(())
    return lg.where(offsets >= diagonal if upper else offsets <= diagonal, x, lg.zeros((), x.dtype))


@op("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@op("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return (
        x.reshape(n, c, h // b, b, w // b, b).transpose(order).reshape(n, c * b * b, h // b, w // b)
    )
