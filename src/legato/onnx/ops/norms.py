"""Normalisation."""

from __future__ import annotations

import math
from typing import Any

import legato as lg
from legato import Array, nn
from legato.onnx import limits
from legato.onnx.importer.registry import op
from legato.onnx.importer.values import widened
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import as_axis


def _fit(shape: tuple[Any, ...], *vectors: Array | None) -> bool:
    return all(x is None or sizes.same_shape(x.shape, shape) for x in vectors)


@op("LayerNormalization")
def layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, ...]:
    axes = tuple(range(as_axis(axis, x.ndim), x.ndim))
    shape, wide = x.shape[axes[0] :], widened(x)
    if _fit(shape, scale, bias):
        y = nn.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = nn.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias)
    moments = wide.mean(axes, keepdims=True), lg.rsqrt(wide.var(axes, keepdims=True) + epsilon)
    return y, *(moment.astype(lg.float32) for moment in moments)


@op("RMSNormalization")
def rms_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    shape = x.shape[as_axis(axis, x.ndim) :]
    if _fit(shape, scale) and scale.dtype == x.dtype:
        return nn.rms_norm(x, shape, scale, epsilon)
    return nn.rms_norm(x, shape, eps=epsilon).astype(scale.dtype) * scale


@op("BatchNormalization", precision="own")
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Array | tuple[Array, ...]:
    if not spatial or (x.ndim == 1 and not training_mode):
        return ((x - mean) * lg.rsqrt(variance + epsilon) * scale + bias).astype(x.dtype)
    if not training_mode:
        return nn.batch_norm(x, mean, variance, scale, bias, eps=epsilon).astype(x.dtype)
    axes = (0, *range(2, x.ndim))
    moments = widened(x).mean(axes), widened(x).var(axes)
    running = (
        (old * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip((mean, variance), moments, strict=True)
    )
    return nn.batch_norm(x, *moments, scale, bias, eps=epsilon).astype(x.dtype), *running


@op("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return nn.instance_norm(x, weight=scale, bias=bias, eps=epsilon)


@op("GroupNormalization")
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    # Before opset 21 there was one of each for a group.
    each = (lg.repeat(v, x.shape[1] // v.shape[0]) for v in (scale, bias))
    return nn.group_norm(x, num_groups, next(each), next(each), epsilon)


@op("LpNormalization", precision="wide")
def lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    wide = widened(x)
    norm = (
        abs(wide).sum(axis, keepdims=True)
        if p == 1
        else lg.sqrt((wide * wide).sum(axis, keepdims=True))
    )
    return lg.where(norm == 0, 0, wide / norm).astype(x.dtype)


@op("LRN")
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    limits.TABLE.check(size)
    wide = widened(x).reshape(*x.shape[:2], math.prod(x.shape[2:]))
    squares = lg.pad(wide * wide, [(0, 0), ((size - 1) // 2, size // 2), (0, 0)])
    means = nn.avg_pool1d(squares.mT, size, 1).mT
    return (wide / (bias + alpha * means) ** beta).astype(x.dtype).reshape(x.shape)
