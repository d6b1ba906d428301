"""Logarithms of sums of exponentials. fp16 and bf16 are computed in float32 and rounded once."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_axes
from legato.ops.core.array import Array, ArrayLike, Axes
from legato.ops.core.conversion import as_real, astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stop_gradient
from legato.ops.pointwise.logic import isfinite, where
from legato.ops.pointwise.transcendental import exp, log
from legato.ops.reduce import reductions


def logsumexp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))`, without overflow or underflow on the way. No elements give -inf.

    An element of -inf has a gradient of 0, even if all are.
    """
    array = as_real("logsumexp", x)
    axes = tuple(sorted(as_axes("logsumexp", axis, array.ndim)))
    result = logsumexp_p(array, axes=axes)
    return (
        result
        if keepdims
        else result.reshape([n for a, n in enumerate(array.shape) if a not in axes])
    )


def _terms(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The maximum, or 0 if that is not finite, and each exponential over its own."""
    peak = reductions.reduce("max", stop_gradient(widen(x)), axes, keepdims=True)
    shift = where(isfinite(peak), peak, 0)
    return shift, exp(widen(x) - shift)


def _jvp(at: rules.Tangents, x: Array, *, axes: tuple[int, ...]) -> Array:
    """`exp(x - result)` would inherit the rounding of a large result."""
    _, terms = _terms(x, axes)
    total = reductions.sum(terms, axes, keepdims=True)
    weighted = reductions.sum(terms * widen(at.filled[0]), axes, keepdims=True)
    return weighted / where(total == 0, 1, total)


@composite(
    jvp=_jvp,
    batch=rules.leading("axes"),
    samples=[
        Sample(lambda x: [logsumexp(x, 1), logsumexp(x)], Given((FREE, 40), low=-900, high=900)),
        Sample(lambda x: logsumexp(x, 0, keepdims=True), Given((FREE, 5), dtypes.float16)),
    ],
)
def logsumexp_p(x: Array, *, axes: tuple[int, ...]) -> Array:
    """Keeps `axes`, with a length of 1."""
    shift, terms = _terms(x, axes)
    return astype(shift + log(reductions.sum(terms, axes, keepdims=True)), x.dtype)
