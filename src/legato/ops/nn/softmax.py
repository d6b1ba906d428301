"""Softmax and its logarithm. fp16 and bf16 are computed in float32 and rounded once."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_axis
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stop_gradient
from legato.ops.pointwise.approximate import exp_for
from legato.ops.pointwise.transcendental import log
from legato.ops.reduce import reductions


def row_max(x: Array, axis: int) -> Array:
    """The maximum along `axis`, kept as an axis of 1, and minus infinity if the axis is empty.

    It has no derivative, since softmax does not depend on what is subtracted.
    """
    return reductions.reduce("max", stop_gradient(x), axis, keepdims=True)


def softmax(input: ArrayLike, dim: int = -1) -> Array:
    """`exp(input)`, scaled to sum to 1 along the axis `dim`."""
    x = as_real("softmax", input)
    return softmax_p(x, axis=as_axis("softmax", dim, x.ndim))


def _softmax_jvp(at: rules.Tangents, x: Array, *, axis: int) -> Array:
    weights, tangent = widen(at.result), widen(at.filled[0])
    weighted = weights * tangent
    return weighted - weights * reductions.sum(weighted, axis, keepdims=True)


@composite(
    jvp=_softmax_jvp,
    batch=rules.leading("axis"),
    samples=[
        Sample(softmax, Given((FREE, 1500), dtypes.float16)),
        Sample(softmax, Given((3, FREE), low=-90, high=90)),
        Sample(lambda x: softmax(x, 0), Given((FREE, 40))),
    ],
)
def softmax_p(x: Array, *, axis: int) -> Array:
    wide = widen(x)
    weights = exp_for(x.dtype, wide - row_max(wide, axis))
    return astype(weights * (1 / reductions.sum(weights, axis, keepdims=True)), x.dtype)


def log_softmax(input: ArrayLike, dim: int = -1) -> Array:
    """The logarithm of `softmax`, computed without underflow."""
    x = as_real("log_softmax", input)
    return log_softmax_p(x, axis=as_axis("log_softmax", dim, x.ndim))


def _log_softmax_jvp(at: rules.Tangents, x: Array, *, axis: int) -> Array:
    tangent = widen(at.filled[0])
    weights = exp_for(x.dtype, _log_weights(x, axis))
    return tangent - reductions.sum(weights * tangent, axis, keepdims=True)


def _log_weights(x: Array, axis: int) -> Array:
    shifted = widen(x) - row_max(widen(x), axis)
    return shifted - log(reductions.sum(exp_for(x.dtype, shifted), axis, keepdims=True))


@composite(
    jvp=_log_softmax_jvp,
    batch=rules.leading("axis"),
    samples=[Sample(log_softmax, Given((FREE, 33), low=-90, high=90))],
)
def log_softmax_p(x: Array, *, axis: int) -> Array:
    return astype(_log_weights(x, axis), x.dtype)
