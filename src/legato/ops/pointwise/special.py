"""Special functions. fp16 and bf16 are computed in float32, and the gamma functions in float64.

Every branch is computed for every element, on an argument that is moved into the branch's range
where its derivative would otherwise not be finite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import Composite, composite
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_inexact, as_real, astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.pointwise import arithmetic
from legato.ops.pointwise import special_polynomials as fitted
from legato.ops.pointwise.floats import copysign
from legato.ops.pointwise.logic import isnan, where
from legato.ops.pointwise.special_polynomials import Polynomial
from legato.ops.pointwise.transcendental import atan2, cos, exp, log, sin, sqrt, tan

# From here on the polynomials for tails hold.
_TAIL = 8
# Nearer to 0, lgamma is even to the last bit, and its reflection formula would underflow.
_LGAMMA_EVEN = 1e-18
# i0 and i1 overflow float64 before this.
_BESSEL_OVERFLOW = 1000
# Terms that a power series needs: a Bessel function's up to `_TAIL`, and sinc's slope's up to 1/2.
_BESSEL_TERMS = {"float32": 15, "float64": 22}
_SINC_TERMS = {"float32": 7, "float64": 11}
# The terms in one chain of Horner's rule, as a power of two. Far deeper ones would not fuse.
_CHAIN = 16


def _horner(coefficients: Sequence[float], x: Array) -> Array:
    """Highest power first. A long one is cut in two, for chains of operations half as deep."""
    if len(coefficients) > _CHAIN + 1:
        power = functools.reduce(lambda y, _: y * y, range(_CHAIN.bit_length() - 1), x)
        return _horner(coefficients[:-_CHAIN], x) * power + _horner(coefficients[-_CHAIN:], x)
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _at(polynomial: Polynomial, x: Array) -> Array:
    return _horner(polynomial.coefficients, x - polynomial.centre)


def _special(
    derivative: Callable[[Array], Array] | None, *domains: tuple[float, float]
) -> Callable[[Callable[[Array], Array]], Composite]:
    """An elementwise composite. Without a `derivative`, its definition is differentiated."""

    def define(function: Callable[[Array], Array]) -> Composite:
        def jvp(at: rules.Tangents, x: Array) -> Array:
            assert derivative is not None
            return widen(at.filled[0]) * derivative(widen(x))

        kinds = (dtypes.float32, dtypes.float64, dtypes.float16)
        samples = [
            Sample(lambda x: op(x), Given((FREE, 4), dtype, *domain))
            for dtype, domain in zip(kinds, domains, strict=False)
        ]
        op: Composite = composite(
            samples=samples, jvp=None if derivative is None else jvp, batch=rules.pointwise
        )(function)
        return op

    return define


def angle(x: ArrayLike, /) -> Array:
    """The argument of a complex number, from -pi to pi. At 0 its gradient is 0.

    A real number gives pi if it is below 0, and else 0.
    """
    array = as_inexact(x)
    if dtypes.kind(array.dtype) == "complex":
        return atan2(arithmetic.imag(array), arithmetic.real(array))
    return where(isnan(array), array, astype(array < 0, array.dtype) * math.pi)


def sinc(x: ArrayLike, /) -> Array:
    """`sin(pi * x) / (pi * x)`, which is 1 at 0 and exactly 0 at the other integers."""
    return sinc_p(as_inexact(x))


def _half_turns(x: Array) -> tuple[Array, Array]:
    """An angle within a right angle of 0, and the sign that turns its sine into `sin(pi * x)`.

    Whole half turns are taken away before the product with pi is rounded, so none of `x` is lost.
    """
    whole = arithmetic.round(arithmetic.real(x))
    is_even = arithmetic.floor(whole * 0.5) * 2 == whole
    return (x - whole) * math.pi, astype(is_even, whole.dtype) * 2 - 1


@_special(None, (-3, 3))
def sinc_slope_p(x: Array) -> Array:
    """Near 0 the closed form cancels, so there it is Taylor's series."""
    is_near = abs(x) < 0.5
    near, far = where(is_near, x, 0) * math.pi, where(is_near, 1, x)
    orders = range(_SINC_TERMS[dtypes.real_of(x.dtype).name], 0, -1)
    series = [(-1) ** k * 2 * k * math.pi / math.factorial(2 * k + 1) for k in orders]
    turn, sign = _half_turns(far)
    closed = (cos(turn) - sin(turn) / math.pi / far) * sign / far
    return where(is_near, _horner(series, near * near) * near, closed)


@_special(sinc_slope_p, (-9, 9), (-1, 1), (-3, 3))
def sinc_p(x: Array) -> Array:
    wide = widen(x)
    turn, sign = _half_turns(wide)
    # Below 1/2 both sides then have the same rounding of the angle, even if that is subnormal.
    is_near = abs(wide) < 0.5
    ratio = where(is_near, sin(turn), sin(turn) * sign / math.pi) / where(is_near, turn, wide)
    return astype(where(wide == 0, 1, ratio), x.dtype)


def i0(x: ArrayLike, /) -> Array:
    """The modified Bessel function of the first kind and order 0."""
    return i0_p(as_real("i0", x))


def _bessel(x: Array, order: int) -> Array:
    """The modified Bessel function of the first kind, of order 0 or 1."""
    name, is_far = x.dtype.name, abs(x) > _TAIL
    half = where(is_far, 0, x) * 0.5
    terms = reversed(range(_BESSEL_TERMS[name]))
    near = _horner(
        [1 / (math.factorial(k) * math.factorial(k + order)) for k in terms], half * half
    )
    size = arithmetic.minimum(where(is_far, abs(x), _TAIL), _BESSEL_OVERFLOW)
    tail = _at((fitted.I0_TAIL, fitted.I1_TAIL)[order][name], 1 / size)
    # `exp(size)` would overflow before the result does.
    far = exp(size - _TAIL) * (tail / sqrt(size))
    return where(is_far, copysign(far, x), near * half) if order else where(is_far, far, near)


@_special(None, (-12, 12))
def i1_p(x: Array) -> Array:
    return astype(_bessel(widen(x), 1), x.dtype)


@_special(i1_p, (-12, 12), (-9, 9), (-3, 3))
def i0_p(x: Array) -> Array:
    return astype(_bessel(widen(x), 0), x.dtype)


def erfinv(x: ArrayLike, /) -> Array:
    """The inverse of `erf`: infinite at -1 and 1, and NaN beyond them."""
    return erfinv_p(as_real("erfinv", x))


def _erfinv_slope(x: Array) -> Array:
    y = erfinv_p(x)
    return exp(y * y) * (math.sqrt(math.pi) / 2)


@_special(_erfinv_slope, (-0.99, 0.99), (0.98, 0.999), (-0.9, 0.9))
def erfinv_p(x: Array) -> Array:
    """`erfinv(x) / x` is smooth in `w = -log(1 - x**2)`, and in the tails nearly its root."""
    wide = widen(x)
    w, name = -log((1 - wide) * (1 + wide)), wide.dtype.name
    root = sqrt(w)
    far = _at(fitted.ERFINV_MIDDLE[name], root)
    if wide.dtype == dtypes.float64:
        far = where(root < 4, far, _at(fitted.ERFINV_TAIL, root))
    ratio = where(w < 4, _at(fitted.ERFINV[name], w), where(w == math.inf, w, far))
    return astype(ratio * wide, x.dtype)


def lgamma(x: ArrayLike, /) -> Array:
    """The logarithm of the magnitude of the gamma function, which is +inf at its poles.

    Near its zeros below 0, the error of a float64 result is about 1e-15 absolute, not relative.
    """
    return lgamma_p(as_real("lgamma", x))


def digamma(x: ArrayLike, /) -> Array:
    """The derivative of `lgamma`: NaN at negative integers, -inf at 0.0, and +inf at -0.0.

    Near its zeros below 0, the error of a float64 result is absolute, as that of `lgamma` is.
    """
    return digamma_p(as_real("digamma", x))


@_special(None, (0.2, 12), (-2.8, -2.2))
def trigamma_p(x: Array) -> Array:
    wide = astype(x, dtypes.float64)
    reflects = wide < 0
    size = where(reflects, 1 - wide, wide)
    u = 1 / (size + _TAIL)
    total = u + u * u * (0.5 + u * _at(fitted.TRIGAMMA_TAIL, u * u))
    for k in reversed(range(_TAIL)):
        total = total + arithmetic.square(1 / (size + k))
    cosecant = math.pi / sin(_half_turns(where(reflects, wide, 0.5))[0])
    return astype(where(reflects, cosecant * cosecant - total, total), x.dtype)


def _positive_digamma(x: Array) -> Array:
    """Below `_TAIL`, `digamma(x + 1) = digamma(x) + 1 / x` leads to the range from 1 to 2."""
    t, (root, rest) = x - arithmetic.floor(x), fitted.DIGAMMA_ROOT
    # The reciprocals are added as one fraction, which takes one division.
    top, bottom = where(x < 1, -1, astype(x >= 2, x.dtype)), where(x < 1, x, t + 1)
    for k in range(2, _TAIL - 1):
        takes = x >= k + 1
        top = where(takes, top * (t + k) + bottom, top)
        bottom = where(takes, bottom * (t + k), bottom)
    near = (t - root - rest) * _at(fitted.DIGAMMA, t) + top / bottom
    u = 1 / x
    return where(x < _TAIL, near, log(x) - u * (0.5 + u * _at(fitted.DIGAMMA_TAIL, u * u)))


@_special(trigamma_p, (0.2, 12), (-2.8, -2.2), (0.5, 3))
def digamma_p(x: Array) -> Array:
    wide = astype(x, dtypes.float64)
    direct = _positive_digamma(where(wide < 0, 1 - wide, wide))
    turn = _half_turns(wide)[0]
    reflected = where(turn == 0, math.nan, direct - math.pi / tan(turn))
    return astype(where(wide < 0, reflected, direct), x.dtype)


def _positive_lgamma(x: Array) -> Array:
    """Below `_TAIL`, `gamma(x + 1) = x * gamma(x)` leads to the range from 1 to 3.

    The zeros at 1 and 2 are factors, so that the result is accurate near them.
    """
    whole = where(x < 1, 1, arithmetic.maximum(arithmetic.floor(x), 2))
    t, product = x - whole, where(x < 1, x, 1)
    for k in range(2, _TAIL - 1):
        product = where(whole > k, product * (t + k), product)
    logarithm, u = log(where(x < _TAIL, product, x)), 1 / x
    near = t * (x - (whole - 1)) * _at(fitted.LGAMMA, t) + where(x < 1, -logarithm, logarithm)
    rest = (math.log(2 * math.pi) - 1) / 2 + u * _at(fitted.LGAMMA_TAIL, u * u)
    return where(x < _TAIL, near, (x - 0.5) * (logarithm - 1) + rest)


@_special(digamma_p, (0.2, 12), (-2.8, -2.2), (0.5, 3))
def lgamma_p(x: Array) -> Array:
    wide = astype(x, dtypes.float64)
    direct = _positive_lgamma(abs(wide))
    reflected = -log(abs(sin(_half_turns(wide)[0]) / math.pi * wide)) - direct
    reflected = where(wide == arithmetic.floor(wide), math.inf, reflected)
    return astype(where(wide < -_LGAMMA_EVEN, reflected, direct), x.dtype)
