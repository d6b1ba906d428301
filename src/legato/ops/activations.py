"""Activations and normalisations. Half types are computed in float32 and rounded once."""

from __future__ import annotations

import math

from legato.ir import dtypes
from legato.ir.errors import DTypeError, ShapeError
from legato.ops import arithmetic, indexing, reductions
from legato.ops.arguments import as_axis, as_choice, as_shape, require_rank, require_shape
from legato.ops.array import Array, ArrayLike, ShapeLike
from legato.ops.conversion import as_inexact, astype, together, widen
from legato.ops.core import apply, composite
from legato.ops.definition import FREE, Given, Sample
from legato.ops.transcendental import erf, exp, log, rsqrt, tanh


def as_real(name: str, x: ArrayLike) -> Array:
    array = as_inexact(x)
    if dtypes.kind(array.dtype) != "float":
        raise DTypeError(f"{name} takes real numbers, not {array.dtype}")
    return array


def relu(input: ArrayLike) -> Array:
    """`max(input, 0)`."""
    return arithmetic.maximum(input, 0)


def gelu(input: ArrayLike, approximate: str = "none") -> Array:
    """The Gaussian error linear unit: exact, or with `approximate="tanh"`."""
    as_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return gelu_p(as_real("gelu", input), approximate=approximate)


@composite(
    samples=[
        Sample(lambda x: [gelu(x), gelu(x, "tanh")], Given((FREE, 8), dtype, -6, 6))
        for dtype in (dtypes.float32, dtypes.float16)
    ]
)
def gelu_p(x: Array, *, approximate: str) -> Array:
    wide = widen(x)
    if approximate == "tanh":
        gate = tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide))
    else:
        gate = erf(wide * math.sqrt(0.5))
    return astype(0.5 * wide * (1 + gate), x.dtype)


def row_peak(x: Array, axis: int) -> Array:
    """The maximum along `axis`, kept as an axis of 1, and minus infinity if the axis is empty."""
    peak = apply(reductions.reduce_p, x, kind="max", axes=(axis % x.ndim,))
    return peak.reshape([1 if a == axis % x.ndim else size for a, size in enumerate(x.shape)])


def softmax(input: ArrayLike, dim: int = -1) -> Array:
    """`exp(input)`, scaled to sum to 1 along the axis `dim`."""
    x = as_real("softmax", input)
    return softmax_p(x, axis=as_axis("softmax", dim, x.ndim))


@composite(
    samples=[
        Sample(softmax, Given((FREE, 1500), dtypes.float16)),
        Sample(softmax, Given((3, FREE), low=-90, high=90)),
        Sample(lambda x: softmax(x, 0), Given((FREE, 40))),
    ]
)
def softmax_p(x: Array, *, axis: int) -> Array:
    wide = widen(x)
    weights = exp(wide - row_peak(wide, axis))
    return astype(weights * (1 / reductions.sum(weights, axis, keepdims=True)), x.dtype)


def log_softmax(input: ArrayLike, dim: int = -1) -> Array:
    """The logarithm of `softmax`, computed without underflow."""
    x = as_real("log_softmax", input)
    return log_softmax_p(x, axis=as_axis("log_softmax", dim, x.ndim))


@composite(samples=[Sample(log_softmax, Given((FREE, 33), low=-90, high=90))])
def log_softmax_p(x: Array, *, axis: int) -> Array:
    shifted = widen(x) - row_peak(widen(x), axis)
    return astype(shifted - log(reductions.sum(exp(shifted), axis, keepdims=True)), x.dtype)


def layer_norm(
    input: ArrayLike,
    normalized_shape: ShapeLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """`input` with mean 0 and variance 1 over its last axes, times `weight`, plus `bias`."""
    x, scale, shift = together(input, weight, bias)
    shape = as_shape("layer_norm", normalized_shape)
    if not 0 < len(shape) <= x.ndim:
        raise ShapeError(f"layer_norm: cannot normalise {list(shape)} of shape {list(x.shape)}")
    require_shape("layer_norm", "the input's last axes", x.shape[-len(shape) :], shape)
    for what, operand in (("the weight", scale), ("the bias", shift)):
        if operand is not None:
            require_shape("layer_norm", what, operand.shape, shape)
    return layer_norm_p(as_real("layer_norm", x), scale, shift, rank=len(shape), eps=float(eps))


@composite(
    samples=[
        Sample(
            lambda x, w, b: layer_norm(x, 384, w, b),
            *(Given(shape, dtypes.float16) for shape in ((FREE, 384), (384,), (384,))),
        ),
        Sample(lambda x: layer_norm(x, x.shape[1:]), Given((2, FREE, 5), low=100, high=110)),
    ]
)
def layer_norm_p(
    x: Array, weight: Array | None, bias: Array | None, *, rank: int, eps: float
) -> Array:
    axes = range(-rank, 0)
    centred = widen(x) - reductions.mean(widen(x), axes, keepdims=True)
    result = centred * rsqrt(reductions.mean(centred * centred, axes, keepdims=True) + eps)
    result = result if weight is None else result * weight
    return astype(result if bias is None else result + bias, x.dtype)


def embedding(input: ArrayLike, weight: ArrayLike) -> Array:
    """The rows of `weight` that the integers `input` name."""
    indices, table = together(input, weight)
    require_rank("embedding", "the weight", table.shape, 2)
    return indexing.take(table, indices, axis=0)
