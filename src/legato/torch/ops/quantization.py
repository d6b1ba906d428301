"""Fake quantisation, and the bits of one dtype read as another."""

from __future__ import annotations

from typing import Any

import legato as lg
from legato import Array, nn
from legato.torch.lowering.interpreter import Site, cast, widen
from legato.torch.lowering.registry import lowers


@lowers("view.dtype")
def view_as_dtype(x: Array, dtype: Any, *, site: Site) -> Array:
    """PyTorch scales the last axis, where `bitcast` adds or removes one."""
    old, new = x.dtype.itemsize, site.dtype.itemsize
    if old < new:
        x = x.reshape(*x.shape[:-1], x.shape[-1] * old // new, new // old)
    bits = lg.bitcast(x, site.dtype)
    return bits.reshape(*x.shape[:-1], x.shape[-1] * (old // new)) if old > new else bits


def _with_mask(
    x: Array, scale: Any, zero_point: Any, low: int, high: int, axis: int | None
) -> list[Array]:
    """The result, and where the gradient passes."""
    result, slope = lg.jvp(
        lambda y: nn.fake_quantize(y, scale, zero_point, low, high, axis=axis),
        [widen(x)],
        [lg.ones_like(widen(x))],
    )
    return [result, slope != 0]


@lowers("fake_quantize_per_tensor_affine_cachemask")
def per_tensor(x: Array, scale: Any, zero_point: Any, low: int, high: int) -> list[Array]:
    return _with_mask(x, scale, zero_point, low, high, None)


@lowers("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def per_tensor_if(x: Array, scale: Array, zero_point: Array, *rest: Any) -> list[Array]:
    enabled, low, high = rest
    result, mask = _with_mask(x, scale, zero_point, low, high, None)
    is_on = enabled.reshape(()) >= 1
    return [lg.where(is_on, result, cast(x, result.dtype)), mask | ~is_on]


@lowers("fake_quantize_per_channel_affine_cachemask")
def per_channel(x: Array, scale: Array, zero_point: Array, *rest: int) -> list[Array]:
    axis, low, high = rest
    if not lg.isdtype(zero_point.dtype, "integral"):
        raise lg.DTypeError("legato's fake quantisation by channels needs integer zero points")
    return _with_mask(x, scale, zero_point, low, high, axis)
