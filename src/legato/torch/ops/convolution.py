"""Convolution, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import legato as lg
from legato import Array, nn
from legato.torch.lowering.interpreter import widen
from legato.torch.lowering.registry import lowers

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
    stride, padding, dilation, transposed, extra, groups = map(_each_axis, geometry)
    function = getattr(nn, f"conv{'_transpose' * transposed}{weight.ndim - 2}d")
    rest = (extra, groups, dilation) if transposed else (dilation, groups)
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

    @lowers(f"max_pool{rank}d_with_indices_backward", f"adaptive_max_pool{rank}d_backward")
    def backward(grad: Array, x: Array, *rest: Any) -> Array:
        rows, indices = math.prod(x.shape[:-rank]), rest[-1]
        key = lg.arange(rows)[:, None], indices.reshape(rows, -1)
        total = lg.zeros((rows, math.prod(x.shape[-rank:])), widen(grad).dtype)
        return total.at[key].add(widen(grad).reshape(rows, -1), mode="drop").reshape(x.shape)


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
