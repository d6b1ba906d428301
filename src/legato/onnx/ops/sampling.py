"""Resizing, and sampling an image between its pixels."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato import Array, extend
from legato.onnx import limits
from legato.onnx.importer.graphs import Host, Node
from legato.onnx.importer.registry import Ints, Sizes, op
from legato.onnx.importer.values import HARMLESS_ERROR, Ratio, excess, is_float, widened
from legato.onnx.ops.gathering import along
from legato.onnx.ops.shapes import reflected
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import Size, as_axis

#: Whole places along one axis, each with its weight, or None if that is 1.
Taps = list[tuple[Array, Array | None]]

# ONNX Runtime takes a place within this of halfway between two elements for a tie.
_TIE = 1e-6

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: lg.floor(x) + (x - lg.floor(x) - 0.5 > _TIE),
    "round_prefer_ceil": lambda x: lg.floor(x) + (x - lg.floor(x) - 0.5 >= -_TIE),
    "floor": lg.floor,
    "ceil": lg.ceil,
}


def taps_at(places: Array, cubic: float | None = None) -> Taps:
    """The neighbours of `places`."""
    filter, base = extend.ResizeFilter(cubic), lg.floor(places)
    return [
        (base.astype(lg.int64) + offset, filter.weights(abs(base + offset - places)))
        for offset in range(1 - filter.radius, filter.radius + 1)
    ]


def interpolate(read: Callable[[Sequence[Array]], Array], axes: Sequence[Taps]) -> Array:
    """The weighted sum of what `read` gives at each combination of the axes' taps."""
    limits.PIECES.check(math.prod(map(len, axes)))
    terms = []
    for corner in itertools.product(*axes):
        weights = [weight for _, weight in corner if weight is not None]
        terms.append(functools.reduce(operator.mul, weights, read([place for place, _ in corner])))
    return functools.reduce(operator.add, terms)


def within(taps: Taps, length: Size) -> Taps:
    """`taps` with no weight outside the axis."""
    inside = (((place >= 0) & (place < length), place, weight) for place, weight in taps)
    return [
        (lg.clip(at, 0, length - 1), lg.where(ok, 1.0 if w is None else w, 0))
        for ok, at, w in inside
    ]


def read_or_zero(x: Array, planes: Sequence[Array], places: Sequence[Array]) -> Array:
    """`x[*planes, *places]`, or 0 outside it. A weight of 0 would let a NaN at the edge through."""
    pairs = list(zip(places, x.shape[len(planes) :], strict=True))
    inside = functools.reduce(operator.and_, ((at >= 0) & (at < length) for at, length in pairs))
    return lg.where(inside, x[(*planes, *(lg.clip(at, 0, length - 1) for at, length in pairs))], 0)


def _real(size: Size | float) -> Array:
    return lg.asarray(size, lg.float32)


def _sources(mode: str, old: Size, new: Size, scale: Array, crop: Sequence[float]) -> Array:
    """Where in the input each place of the output lies, in float32 as other runtimes have it."""
    i, last, steps = lg.arange(new, dtype=lg.float32), _real(old - 1), _real(new - 1)
    centred = (i + 0.5) / scale - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            offset = _real(old) / 2 * (1 - _real(new) / (scale * _real(old)))
            # ONNX Runtime rounds this one only once, which decides its ties.
            return (offset + (i.astype(lg.float64) + 0.5) / scale - 0.5).astype(lg.float32)
        case "pytorch_half_pixel":
            return lg.where(steps > 0, centred, 0)
        case "align_corners":
            return lg.where(steps > 0, i * last / steps, 0)
        case "asymmetric":
            return i / scale
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / scale
        case "tf_crop_and_resize":
            spread = crop[0] * last + i * (crop[1] - crop[0]) * last / steps
            return lg.where(steps > 0, spread, 0.5 * (crop[0] + crop[1]) * last)
    raise ValueError(f"the coordinate_transformation_mode {mode!r} is unknown")


def _scaled(size: Size, scale: float) -> Size:
    """The floor of their product in float32, where 90 times 1.3 is less than 117."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Ratio.of(scale)
    if ratio.is_simple and excess(scale) >= -HARMLESS_ERROR:
        return size * ratio.top // ratio.bottom
    return extend.measure((_real(size) * scale).astype(lg.int64), "resized")


def _targets(
    old: Sequence[Size], scales: Host | None, wanted: Sizes | None, policy: str
) -> list[tuple[Size, float | None]]:
    """The new length of each axis, and its scale if that is not just the ratio of the lengths."""
    if not wanted:
        assert scales is not None
        pairs = zip(old, map(float, scales), strict=True)
        return [(_scaled(size, scale), scale) for size, scale in pairs]
    if policy == "stretch":
        return [(size, None) for size in wanted]
    factors = [sizes.fixed(new) / sizes.fixed(size) for new, size in zip(wanted, old, strict=True)]
    scale = {"not_larger": min, "not_smaller": max}[policy](factors)
    return [(math.floor(scale * sizes.fixed(size) + 0.5), scale) for size in old]


@op("Resize", "Upsample")
def resize(
    x: Array,
    roi: Host | None = None,
    scales: Host | None = None,
    shape: Sizes | None = None,
    *,
    axes: Ints | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    keep_aspect_ratio_policy: str = "stretch",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    node: Node,
) -> Array:
    transform, old_form = coordinate_transformation_mode, node.version < 11
    if old_form:
        scales, transform = scales if roi is None else roi, "asymmetric"
    listed = [as_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    targets = _targets([x.shape[n] for n in listed], scales, shape, keep_aspect_ratio_policy)
    lengths = dict(zip(listed, (new for new, _ in targets), strict=True))
    resized = [lengths.get(n, size) for n, size in enumerate(x.shape)]
    limits.check_shape(resized)
    cropping = transform == "tf_crop_and_resize" and roi is not None
    y = x if mode == "nearest" else widened(x) if is_float(x.dtype) else x.astype(lg.float32)
    truncates = mode == "linear" and not (antialias or is_float(x.dtype))
    outside, sources = [], {}
    for n, (axis, (new, given)) in enumerate(zip(listed, targets, strict=True)):
        old = x.shape[axis]
        # ONNX Runtime leaves an axis as it is if its scale is 1, or if no length changes.
        by_length = given in (None, 1) or (antialias and not cropping)
        kept = _are_equal([old], [new]) if by_length else _are_equal(x.shape, resized)
        if kept is True:
            continue
        crop = (
            list(map(float, roi[n :: len(listed)])) if cropping and roi is not None else [0.0, 1.0]
        )
        scale = _real(new) / _real(old) if given is None else _real(given)
        places = _sources(transform, old, new, scale, crop)
        if kept is not False:
            places = lg.where(kept, lg.arange(new, dtype=lg.float32), places)
        shaped = (new, *[1] * (x.ndim - 1 - axis))
        outside += [((places < 0) | (places > old - 1)).reshape(shaped)] * cropping
        shrink = min(given or sizes.fixed(new) / sizes.fixed(old), 1) if antialias else 1
        cubic = cubic_coeff_a if mode == "cubic" else None
        if mode == "nearest":
            rounding = ("ceil" if (given or 1) < 1 else "floor") if old_form else nearest_mode
            nearest = _ROUNDINGS[rounding](places).astype(lg.int64)
            y = extend.resize_axis(y, axis, lg.clip(nearest, 0, old - 1)[:, None], checked=True)
        elif truncates:
            sources[axis] = places.reshape(shaped)
        elif 0 < shrink < 1:
            y = _antialiased(y, axis, places, cubic, shrink, exclude_outside)
        else:
            taps = taps_at(places, cubic)
            y = _blend(y, axis, within(taps, old) if exclude_outside else taps, exclude_outside)
    y = lg.trunc(_blend_at_once(y, sources)) if sources else y
    for mask in outside:
        y = lg.where(mask, lg.asarray(extrapolation_value).astype(y.dtype), y)
    return (y if is_float(x.dtype) or mode == "nearest" else _saturated(y, x)).astype(x.dtype)


def _are_equal(old: Sequence[Size], new: Sequence[Size]) -> bool | Array:
    """An array if that depends on dynamic sizes."""
    gaps = [a - b for a, b in zip(old, new, strict=True) if not sizes.same(a, b)]
    if any(sizes.provably(gap, 1) or sizes.provably(-1, gap) for gap in gaps):
        return False
    return (lg.asarray(gaps, lg.int64) == 0).all() if gaps else True


def _blend_at_once(x: Array, sources: Mapping[int, Array]) -> Array:
    """Linear interpolation, rounded at the same steps as ONNX Runtime's, since it is truncated."""
    terms = []
    corners: list[Taps] = []
    for axis, length in enumerate(x.shape):
        if axis not in sources:
            corners.append([(along(axis, length, x.ndim), None)])
            continue
        at = lg.clip(sources[axis], 0, length - 1)
        low, high = lg.floor(at), lg.minimum(lg.floor(at) + 1, length - 1)
        ends = (low, high - at), (high, at - low)
        corners.append([(end.astype(lg.int64), lg.where(low == high, 0.5, w)) for end, w in ends])
    limits.PIECES.check(2 ** len(sources))
    for corner in itertools.product(*corners):
        weight = functools.reduce(operator.mul, [w for _, w in corner[::-1] if w is not None])
        terms.append(weight * x[tuple(place for place, _ in corner)])
    return functools.reduce(operator.add, terms)


def _saturated(y: Array, like: Array) -> Array:
    return lg.clip(lg.round(y), lg.iinfo(like.dtype).min, lg.iinfo(like.dtype).max)


def _blend(x: Array, axis: int, taps: Taps, normalize: int) -> Array:
    def shaped(weight: Any) -> Array:
        return weight.reshape(weight.shape[0], *[1] * (x.ndim - 1 - axis))  # type: ignore[no-any-return]

    def read(places: Sequence[Array]) -> Array:
        return lg.take(x, lg.clip(places[0], 0, x.shape[axis] - 1), axis=axis)

    total = interpolate(read, [[(place, shaped(weight)) for place, weight in taps]])
    return total / shaped(sum(w for _, w in taps if w is not None)) if normalize else total


def _antialiased(
    x: Array, axis: int, places: Array, cubic: float | None, shrink: float, exclude_outside: int
) -> Array:
    """The filter is widened by `1 / shrink`, so its taps may be many, and are an axis."""
    filter, length = extend.ResizeFilter(cubic), x.shape[axis]
    reach = math.ceil(filter.radius / shrink)
    limits.TABLE.check(2 * reach)
    taps = lg.floor(places).astype(lg.int64)[:, None] + lg.arange(1 - reach, reach + 1)
    weights = filter.weights(abs(taps.astype(places.dtype) - places[:, None]) * shrink)
    weights = lg.where((taps >= 0) & (taps < length), weights, 0) if exclude_outside else weights
    taps, weights = lg.clip(taps, 0, length - 1), weights / weights.sum(1, keepdims=True)
    return extend.resize_axis(x, axis, taps, weights, checked=True, skip_zeros=True)


@op("AffineGrid", precision="wide")
def affine_grid(theta: Array, size: Sizes, *, align_corners: int = 0) -> Array:
    """ONNX's own definition squeezes away a batch of 1."""
    space, rank = size[2:], len(size) - 2
    rows = widened(theta).reshape(size[0], *[1] * rank, rank, rank + 1)
    grid = rows[..., rank]
    for axis, length in enumerate(space):
        i = along(axis, length, rank + 1).astype(rows.dtype)
        unit = 2 * i / extend.max_size(length - 1, 1) if align_corners else (2 * i + 1) / length
        grid = grid + rows[..., rank - 1 - axis] * (unit - 1)
    return grid.astype(theta.dtype)


@op("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Array:
    axes = []
    for axis, length in enumerate(x.shape[2:]):
        unit = widened(grid)[:, None, ..., x.ndim - 3 - axis] + 1
        places = unit / 2 * (length - 1) if align_corners else (unit * length - 1) / 2
        cubic = -0.75 if mode.endswith("cubic") else None
        taps: Taps = (
            [(lg.round(places).astype(lg.int64), None)]
            if mode == "nearest"
            else taps_at(places, cubic)
        )
        if padding_mode == "reflection":
            taps = [(reflected(at, length, align_corners), w) for at, w in taps]
        clamped = [(lg.clip(at, 0, length - 1), w) for at, w in taps]
        axes.append(taps if padding_mode == "zeros" else clamped)
    planes = [along(axis, x.shape[axis], x.ndim) for axis in (0, 1)]
    return interpolate(lambda at: read_or_zero(widened(x), planes, at), axes).astype(x.dtype)
