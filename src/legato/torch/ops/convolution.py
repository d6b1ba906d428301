"""Convolution, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import legato as lg
from legato import Array, nn
from legato.torch.lowering.interpreter import cast, widen
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size, same
from legato.torch.ops.shapes import transposed

_RESIZINGS = {
    "upsample_nearest{}d": ("nearest", (1, 2, 3)),
    "_upsample_nearest_exact{}d": ("nearest-exact", (1, 2, 3)),
    "upsample_linear{}d": ("linear", (1,)),
    "upsample_bilinear{}d": ("bilinear", (2,)),
    "upsample_bicubic{}d": ("bicubic", (2,)),
    "upsample_trilinear{}d": ("trilinear", (3,)),
    "_upsample_bilinear{}d_aa": ("bilinear", (2,)),
    "_upsample_bicubic{}d_aa": ("bicubic", (2,)),
}
#: The ops that stand for the modes of `interpolate`.
RESIZINGS = [f"{name.format(n)}.vec" for name, (_, ranks) in _RESIZINGS.items() for n in ranks]


def _each_axis(values: Any) -> Any:
    """One number in a list serves every axis, and an empty list is the default."""
    if not isinstance(values, Sequence):
        return values
    return tuple(values) if len(values) > 1 else values[0] if values else None


@lowers("convolution")
def convolution(x: Array, weight: Array, bias: Array | None, *geometry: Any) -> Array:
    stride, padding, dilation, is_transposed, extra, groups = map(_each_axis, geometry)
    function = getattr(nn, f"conv{'_transpose' * is_transposed}{weight.ndim - 2}d")
    rest = (extra, groups, dilation) if is_transposed else (dilation, groups)
    result: Array = function(x, weight, bias, stride, padding, *rest)
    return result


@lowers("convolution_backward")
def convolution_backward(
    grad: Array, x: Array, weight: Array, bias_shape: Any, *rest: Any
) -> list[Array]:
    *geometry, _ = rest
    _, pull = lg.vjp(lambda x, weight: convolution(x, weight, None, *geometry), x, weight)
    return [*pull(grad), widen(grad).sum((0, *range(2, grad.ndim)))]


def _pools(rank: int) -> None:
    def window(name: str, **options: Any) -> Any:
        function = getattr(nn, f"{name}{rank}d")
        return lambda x, *rest: function(x, *map(_each_axis, rest), **options)

    lowers(f"avg_pool{rank}d")(window("avg_pool"))
    lowers(f"max_pool{rank}d")(window("max_pool"))
    lowers(f"max_pool{rank}d_with_indices")(window("max_pool", return_indices=True))
    lowers(f"adaptive_avg_pool{rank}d", f"_adaptive_avg_pool{rank}d")(window("adaptive_avg_pool"))
    lowers(f"adaptive_max_pool{rank}d")(window("adaptive_max_pool", return_indices=True))
    lowers(f"avg_pool{rank}d_backward")(transposed(window("avg_pool")))
    lowers(f"_adaptive_avg_pool{rank}d_backward")(
        lambda grad, x: transposed(window("adaptive_avg_pool"))(grad, x, grad.shape[-rank:])
    )

    @lowers(
        f"max_pool{rank}d_with_indices_backward",
        f"adaptive_max_pool{rank}d_backward",
        f"fractional_max_pool{rank}d_backward",
    )
    def backward(grad: Array, x: Array, *rest: Any) -> Array:
        rows, indices = math.prod(x.shape[:-rank]), rest[-1]
        key = lg.arange(rows)[:, None], indices.reshape(rows, -1)
        total = lg.zeros((rows, math.prod(x.shape[-rank:])), widen(grad).dtype)
        return total.at[key].add(widen(grad).reshape(rows, -1), mode="drop").reshape(x.shape)


@lowers("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(
    x: Array, window: Sequence[int], counts: Sequence[Size], draws: Array
) -> list[Array]:
    """Graham's pseudorandom windows, placed for each plane and axis by one of `draws`."""
    rank = len(window)
    outer, lengths = x.shape[:-rank], x.shape[-rank:]
    planes, draws = math.prod(outer), widen(draws).reshape(-1, rank)
    places = lg.asarray(0)
    for axis, (length, width, count) in enumerate(zip(lengths, window, counts, strict=True)):
        # In two dimensions, the first draw is the last axis's.
        draw, steps = draws[:planes, 1 - axis if rank == 2 else axis, None], lg.arange(count)
        stride = cast(length - width, draw.dtype) / lg.maximum(cast(count - 1, draw.dtype), 1)
        starts = cast((cast(steps, draw.dtype) + draw) * stride, lg.int64)
        starts = lg.where(
            steps == count - 1, length - width, starts - cast(draw * stride, lg.int64)
        )
        shape: list[Size] = [1 for _ in range(2 * rank)]
        shape[axis], shape[rank + axis] = count, width
        places = places * length + (starts[..., None] + lg.arange(width)).reshape(planes, *shape)
    places = places.reshape(planes, math.prod(counts), math.prod(window))
    values = x.reshape(planes, math.prod(lengths))[lg.arange(planes)[:, None, None], places]
    best = lg.take_along_axis(places, values.argmax(-1, keepdims=True))
    return [part.reshape(*outer, *counts) for part in (values.max(-1), best)]


def _antialiased(name: str, mode: str) -> None:
    """What `interpolate` becomes under PyTorch's function transforms."""

    @lowers(f"{name}.default")
    def lower(x: Array, size: Sequence[Size], corners: bool, *scales: Any) -> Array:
        if corners or not any(scales):
            return nn.interpolate(x, tuple(size), None, mode, corners, antialias=True)
        result = (
            nn.interpolate(x, None, scales, mode, corners, antialias=True) if all(scales) else x
        )
        if result is x or not all(map(same, result.shape[2:], size)):
            raise lg.CompileError("scale factors that do not give the size are not supported")
        return result

    @lowers(f"{name}_backward")
    def backward(grad: Array, size: Sequence[Size], shape: Sequence[Size], *rest: Any) -> Array:
        return transposed(lower)(grad, lg.zeros(shape, grad.dtype), size, *rest)


def _resizing(name: str, mode: str) -> None:
    @lowers(f"{name}.vec")
    def lower(x: Array, size: Any, *rest: Any) -> Array:
        *corners, scales = rest
        return nn.interpolate(
            x,
            size and tuple(size),
            scales and tuple(scales),
            mode,
            corners[0] if corners else None,
            antialias=name.endswith("_aa"),
        )


for _rank in (1, 2, 3):
    _pools(_rank)
for _name, (_mode, _ranks) in _RESIZINGS.items():
    for _rank in _ranks:
        _resizing(_name.format(_rank), _mode)
for _mode in ("bilinear", "bicubic"):
    _antialiased(f"_upsample_{_mode}2d_aa", _mode)
