"""Norms and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import legato as lg
from legato import Array, nn
from legato.torch.lowering.interpreter import Site, cast, widen
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size, is_left_out

_REDUCTIONS = ("none", "mean", "sum")


@lowers("layer_norm")
def layer_norm(
    x: Array, shape: Sequence[Size], weight: Any, bias: Any, eps: float, *_: Any
) -> Array:
    return nn.layer_norm(x, tuple(shape), weight, bias, eps)


@lowers("rms_norm")
def rms_norm(x: Array, shape: Sequence[Size], weight: Any, eps: float | None) -> Array:
    default = lg.finfo(widen(x).dtype).eps
    return nn.rms_norm(x, tuple(shape), weight, default if eps is None else eps)


@lowers("group_norm")
def group_norm(x: Array, groups: int, weight: Any, bias: Any, eps: float, *_: Any) -> Array:
    return nn.group_norm(x, groups, weight, bias, eps)


@lowers("_weight_norm")
def weight_norm(direction: Array, length: Array, dim: int) -> Array:
    return nn.weight_norm(direction, length, dim)


def _moments(x: Array, axes: Sequence[int], eps: float) -> list[Array]:
    """The mean and the inverse deviation, which PyTorch keeps for the backward."""
    wide = widen(x)
    mean, variance = wide.mean(tuple(axes), keepdims=True), wide.var(tuple(axes), keepdims=True)
    return [mean, lg.rsqrt(variance + eps)]


@lowers("native_layer_norm")
def native_layer_norm(x: Array, shape: Any, weight: Any, bias: Any, eps: float) -> list[Array]:
    return [layer_norm(x, shape, weight, bias, eps), *_moments(x, range(-len(shape), 0), eps)]


@lowers("native_group_norm")
def native_group_norm(x: Array, weight: Any, bias: Any, *rest: Any) -> list[Array]:
    batch, channels, area, groups, eps = rest
    moments = _moments(x.reshape(batch, groups, channels // groups * area), [2], eps)
    return [group_norm(x, groups, weight, bias, eps), *(moment[..., 0] for moment in moments)]


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    x: Array, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any, site: Site
) -> list[Any]:
    """The result, two statistics for the backward, and the new running ones."""
    training, momentum, eps = rest
    if not training:
        # The statistics are then empty on the CPU, but not on a GPU.
        is_empty = is_left_out(site.example[1])
        used = [None, None] if is_empty else [mean, lg.rsqrt(widen(variance) + eps)]
        return [nn.batch_norm(x, mean, variance, weight, bias, eps=eps), *used, mean, variance]
    axes, wide = (0, *range(2, x.ndim)), widen(x)
    own_mean, own_variance = wide.mean(axes), wide.var(axes)
    result = nn.batch_norm(x, own_mean, own_variance, weight, bias, eps=eps)
    if mean is not None:
        count = cast(math.prod(x.shape[axis] for axis in axes), wide.dtype)
        mean = (1 - momentum) * widen(mean) + momentum * own_mean
        variance = (1 - momentum) * widen(variance) + momentum * own_variance * count / (count - 1)
    return [result, own_mean, lg.rsqrt(own_variance + eps), mean, variance]


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_of_inference(*args: Any, site: Site) -> list[Any]:
    return batch_norm(*args[:5], False, *args[5:], site=site)[:3]


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    x: Array, weight: Any, bias: Any, *rest: Any, site: Site
) -> list[Any]:
    return batch_norm(x, weight, bias, None, None, *rest, site=site)[:3]


@lowers("cross_entropy_loss")
def cross_entropy(x: Array, target: Array, weight: Any, reduction: int, *rest: Any) -> Array:
    ignored, smoothing = rest
    options = {"ignore_index": ignored, "label_smoothing": smoothing}
    return nn.cross_entropy(x, target, weight, reduction=_REDUCTIONS[reduction], **options)


@lowers("nll_loss_nd")
def nll_loss(x: Array, target: Array, weight: Any, reduction: int, ignored: int) -> Array:
    return nn.nll_loss(x, target, weight, ignore_index=ignored, reduction=_REDUCTIONS[reduction])
