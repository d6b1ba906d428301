"""Resizing, and sampling an image between its pixels."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato import Array, extend
from legato.onnx import sizes
from legato.onnx.graphs import Host, Node
from legato.onnx.ops.gathering import along
from legato.onnx.ops.shapes import reflected
from legato.onnx.registry import Ints, Sizes, op
from legato.onnx.sizes import Size, as_axis
from legato.onnx.values import HARMLESS_ERROR, Ratio, excess, is_float, widened

#: Whole places along one axis, each with its weight, or None if that is 1.
Taps = list[tuple[Array, Array | None]]

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: lg.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: lg.floor(x + 0.5),
    "floor": lg.floor,
    "ceil": lg.ceil,
}


def taps_at(places: Array, cubic: float | None = None, shrink: float = 1.0) -> Taps:
    """The neighbours of `places` under a triangle or a cubic, which is widened if `shrink` < 1."""
    reach, base, taps = math.ceil((1 if cubic is None else 2) / shrink), lg.floor(places), Taps()
    for offset in range(1 - reach, reach + 1):
        d = abs(base + offset - places) * shrink
        if cubic is None:
            weight = lg.maximum(1 - d, 0)
        else:
            near, far = (
                ((cubic + 2) * d - (cubic + 3)) * d * d + 1,
                ((d - 5) * d + 8) * d * cubic - 4 * cubic,
            )
            weight = lg.where(d <= 1, near, lg.where(d < 2, far, 0))
        taps.append((base.astype(lg.int64) + offset, weight))
    return taps


def interpolate(read: Callable[[Sequence[Array]], Array], axes: Sequence[Taps]) -> Array:
    """The weighted sum of what `read` gives at each combination of the axes' taps."""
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
            return _real(old) / 2 * (1 - _real(new) / (scale * _real(old))) + centred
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
    cropping = transform == "tf_crop_and_resize" and roi is not None
    y = x if mode == "nearest" else widened(x) if is_float(x.dtype) else x.astype(lg.float32)
    outside = []
    for n, (axis, (new, given)) in enumerate(zip(listed, targets, strict=True)):
        old, crop = (
            x.shape[axis],
            list(map(float, roi[n :: len(listed)])) if cropping and roi is not None else [0.0, 1.0],
        )
        if sizes.same(old, new) and given in (None, 1) and crop == [0, 1]:
            continue
        scale = _real(new) / _real(old) if given is None else _real(given)
        places = _sources(transform, old, new, scale, crop)
        shaped = (new, *[1] * (x.ndim - 1 - axis))
        outside += [((places < 0) | (places > old - 1)).reshape(shaped)] * cropping
        if mode == "nearest":
            rounding = ("ceil" if (given or 1) < 1 else "floor") if old_form else nearest_mode
            y = lg.take(
                y, lg.clip(_ROUNDINGS[rounding](places).astype(lg.int64), 0, old - 1), axis=axis
            )
            continue
        shrink = min(given or sizes.fixed(new) / sizes.fixed(old), 1) if antialias else 1
        taps = taps_at(places, cubic_coeff_a if mode == "cubic" else None, shrink)
        y = _blend(
            y, axis, within(taps, old) if exclude_outside else taps, antialias or exclude_outside
        )
    for mask in outside:
        y = lg.where(mask, lg.asarray(extrapolation_value).astype(y.dtype), y)
    return (y if is_float(x.dtype) or mode == "nearest" else _saturated(y, x)).astype(x.dtype)


def _saturated(y: Array, like: Array) -> Array:
    return lg.clip(lg.round(y), lg.iinfo(like.dtype).min, lg.iinfo(like.dtype).max)


def _blend(x: Array, axis: int, taps: Taps, normalize: int) -> Array:
    def shaped(weight: Any) -> Array:
        return weight.reshape(weight.shape[0], *[1] * (x.ndim - 1 - axis))  # type: ignore[no-any-return]

    def read(places: Sequence[Array]) -> Array:
        return lg.take(x, lg.clip(places[0], 0, x.shape[axis] - 1), axis=axis)

    total = interpolate(read, [[(place, shaped(weight)) for place, weight in taps]])
    return total / shaped(sum(w for _, w in taps if w is not None)) if normalize else total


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
        axes.append(within(taps, length) if padding_mode == "zeros" else clamped)
    planes = [along(axis, x.shape[axis], x.ndim) for axis in (0, 1)]
    return interpolate(lambda places: widened(x)[(*planes, *places)], axes).astype(x.dtype)
