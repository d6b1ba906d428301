"""Logarithms of sums of exponentials. fp16 and bf16 are computed in float32 and rounded once."""

from __future__ import annotations

import math

from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import as_axes
from legato.ops.core.array import Array, ArrayLike, Axes
from legato.ops.core.conversion import as_real, astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stop_gradient
from legato.ops.pointwise import arithmetic
from legato.ops.pointwise.logic import isfinite, isinf, where
from legato.ops.pointwise.transcendental import exp, log
from legato.ops.reduce import cumulative, reductions
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.views import squeeze


def logsumexp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))`, without overflow or underflow on the way. No elements give -inf.

    An element of -inf has a gradient of 0, even if all are.
    """
    array = as_real("logsumexp", x)
    axes = tuple(sorted(as_axes("logsumexp", axis, array.ndim)))
    result = logsumexp_p(array, axes=axes)
    return result if keepdims else squeeze(result, axes)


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


def cumulative_logsumexp(
    x: ArrayLike, /, *, axis: int | None = None, include_initial: bool = False
) -> Array:
    """The `logsumexp` of the elements so far along `axis`, however far apart their values are.

    An element of -inf has a gradient of 0. `include_initial` puts a -inf first.
    """
    array, axis = cumulative.with_axis(
        "cumulative_logsumexp", as_real("cumulative_logsumexp", x), axis
    )
    result = cumulative_logsumexp_p(cumulative.as_lines(array, axis)).reshape(array.shape)
    return pad_axis(result, axis, int(bool(include_initial)), 0, fill=-math.inf)


def _ratio(a: Array, b: Array) -> Array:
    """`exp(a - b)`, which is 1 for equal infinities."""
    return exp(where(a == b, 0, a - b))


def _running_terms(x: Array) -> tuple[Array, Array, Array]:
    """The maximum so far, each exponential on the scale of its place, and each change of scale.

    The scale is the exponential of the maximum, rounded to an integer. If it followed every small
    rise, the roundings of its changes would multiply up along a slow ramp.
    """
    peak = cumulative.prefix_scan("max", stop_gradient(x))
    shift = arithmetic.round(peak)
    terms = exp(where(isinf(x), where(x > 0, 0, -math.inf), x - shift))
    return peak, terms, _ratio(cumulative.shifted(shift, -math.inf), shift)


def _cumulative_jvp(at: rules.Tangents, x: Array) -> Array:
    _, terms, factors = _running_terms(widen(x))
    total = apply(cumulative.linear_scan_p, terms, factors)
    weighted = apply(cumulative.linear_scan_p, terms * widen(at.filled[0]), factors)
    return weighted / where(total == 0, 1, total)


@composite(
    jvp=_cumulative_jvp,
    batch=rules.folded(),
    samples=[
        Sample(lambda x: cumulative_logsumexp(x, axis=1), Given((FREE, 70), low=-900, high=900)),
        Sample(lambda x: cumulative_logsumexp(x, axis=0), Given((FREE, 3), dtypes.float16)),
    ],
)
def cumulative_logsumexp_p(x: Array) -> Array:
    """Along axis 1 of [outer, length, inner]."""
    peak, terms, factors = _running_terms(widen(x))
    total = apply(cumulative.linear_scan_p, terms, factors)
    # Measured against the largest term, a sum that has no other gives that element exactly.
    return astype(peak + log(total / _ratio(peak, arithmetic.round(peak))), x.dtype)
