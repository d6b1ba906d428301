"""Reading an image or a volume at positions that are data."""

from __future__ import annotations

import math
from typing import Any

import legato as lg
from legato import Array, extend
from legato.torch.lowering.interpreter import cast, widen
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_KEYS_CUBIC = extend.ResizeFilter(-0.75)


def _padded(position: Array, length: Array, padding: int, corners: bool) -> Array:
    """Where the position that lies outside is read. At either end it has no gradient."""
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        start, span = (0.0, length - 1) if corners else (-0.5, length)
        distance = lg.where(position < start, start - position, position - start)
        flips = lg.floor(lg.stop_gradient(distance) / lg.maximum(span, 1))
        rest = distance - flips * span
        position = lg.where(flips % 2 == 0, rest, span - rest) + start
    return lg.where(position > 0, lg.where(position < length - 1, position, length - 1), 0)


def _taps(
    coordinate: Array, size: Size, mode: int, padding: int, corners: bool
) -> tuple[Array, Array]:
    """Along a new last axis, the whole positions that are read, and their weights."""
    length, shifted = cast(size, coordinate.dtype), coordinate[..., None] + 1
    position = shifted / 2 * (length - 1) if corners else (shifted * length - 1) / 2
    if mode != _CUBIC:
        position = _padded(position, length, padding, corners)
    if mode == _NEAREST:
        return lg.round(lg.stop_gradient(position)), lg.ones_like(position)
    below = lg.floor(lg.stop_gradient(position))
    part = position - below
    if mode == _LINEAR:
        return lg.concat([below, below + 1], axis=-1), lg.concat([1 - part, part], axis=-1)
    distances = lg.concat([part + 1, part, 1 - part, 2 - part], axis=-1)
    places = below + cast(lg.arange(-1, 3), below.dtype)
    return _padded(places, length, padding, corners), _KEYS_CUBIC.weights(distances)


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    x: Array, grid: Array, mode: int = _LINEAR, padding: int = _ZEROS, corners: bool = True
) -> Array:
    """One gather reads every tap with all its channels, so the backward is one scatter of rows."""
    (batch, channels, *sizes), points = x.shape, math.prod(grid.shape[1:-1])
    coordinates = widen(grid).reshape(batch, points, len(sizes))
    places, weights, inside = lg.asarray(0), lg.asarray(1, coordinates.dtype), lg.asarray(True)
    for axis, size in enumerate(sizes):
        taps = _taps(coordinates[..., -1 - axis], size, mode, padding, corners)
        counts = [taps[0].shape[-1] if n == axis else 1 for n in range(len(sizes))]
        place, weight = (part.reshape(batch, points, *counts) for part in taps)
        within = (place >= 0) & (place < cast(size, place.dtype))
        places = places * size + cast(lg.where(within, place, 0), lg.int64)
        weights, inside = weights * weight, inside & within
    area = math.prod(sizes)
    rows = lg.moveaxis(widen(x), 1, -1).reshape(batch, area, channels)
    images = lg.arange(batch).reshape(batch, *[1] * (1 + len(sizes)))
    values = lg.where(inside[..., None], rows[images, lg.clip(places, 0, area - 1)], 0)
    total = (values * weights[..., None]).sum(tuple(range(2, 2 + len(sizes))))
    return total.mT.reshape(batch, channels, *grid.shape[1:-1])


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(grad: Array, x: Array, grid: Array, *options: Any) -> list[Array]:
    _, pull = lg.vjp(lambda *both: grid_sample(*both, *options[:3]), widen(x), widen(grid))
    return list(pull(widen(grad)))


lowers("cudnn_grid_sampler")(grid_sample)
lowers("cudnn_grid_sampler_backward")(lambda x, grid, grad: grid_sample_backward(grad, x, grid))
