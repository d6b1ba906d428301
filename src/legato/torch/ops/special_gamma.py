"""The gamma function's family: polygamma, Hurwitz's zeta and the incomplete gamma functions."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

import numpy as np

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import Site, cast
from legato.torch.lowering.registry import lowers
from legato.torch.ops.special_series import integral, lowers_in_float64, power_series
from legato.torch.tensors import InputError

# The terms of zeta that are summed, and the corrections of Euler and Maclaurin for the rest.
_SUMMED, _CORRECTIONS = 12, 10
# From here on Stirling's series, with as many corrections, has all the digits of float64.
_STIRLING = 10
# An integrand is dropped where its logarithm has fallen by this.
_DROP = 40
_NODES, _TERMS = 64, 20


@functools.cache
def _bernoulli(n: int) -> Fraction:
    earlier = sum((math.comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction())
    return -earlier / (n + 1) if n else Fraction(1)


def _positive_zeta(s: Array, q: Array) -> Array:
    summed = ((q[..., None] + lg.arange(_SUMMED, dtype=lg.float64)) ** -s[..., None]).sum(-1)
    end, series = q + _SUMMED, lg.zeros_like(q)
    for n in range(2 * _CORRECTIONS, 0, -2):
        rising = (s + (n - 1)) * (s + n) / (end * end)
        series = series * rising + float(_bernoulli(n) / math.factorial(n))
    power = end ** (1 - s)
    rest = power * (1 / (s - 1) + (0.5 + series * s / end) / end)
    return summed + lg.where(power == 0, 0, rest)


@lowers_in_float64("special_zeta")
def zeta(s: Array, q: Array) -> Array:
    """Below 0 it needs a whole `s`. The terms up to 0 are then a difference of two more zetas."""
    is_positive, fraction = q > 0, q - lg.floor(q)
    starts = lg.stack([lg.where(is_positive, q, fraction), lg.ceil(q) - q, 1 - q], axis=-1)
    after, mirrored, beyond = lg.unstack(_positive_zeta(s[..., None], starts), axis=-1)
    reflected = after + lg.where(s % 2 == 1, beyond - mirrored, mirrored - beyond)
    reflected = lg.where(q == lg.floor(q), lg.inf, lg.where(s == lg.floor(s), reflected, lg.nan))
    found = lg.where(is_positive, after, reflected)
    return lg.where(s == 1, lg.inf, lg.where(s < 1, lg.nan, found))


@lowers("polygamma")
def polygamma(n: int, x: Array, *, site: Site) -> Array:
    if n < 0:
        raise InputError(f"polygamma has no negative order, such as {n}")
    x = cast(x, site.dtype)
    if n < 2:
        found: Array = lg.jvp(lg.digamma, (x,), (lg.ones_like(x),))[n]
        return found
    x = cast(x, lg.float64)
    factorial = math.prod(range(1, n + 1), start=1.0)
    return zeta(lg.full_like(x, n + 1), x) * (factorial if n % 2 else -factorial)


def _density(a: Array, x: Array) -> Array:
    """`x ** a * exp(-x) / gamma(a)`. For a large `a`, the logarithms of those would cancel."""
    excess = (x - a) / a
    deviance = excess - lg.where(excess < -0.5, lg.log(x / a), lg.log1p(excess))
    terms = [float(_bernoulli(n) / (n * (n - 1))) for n in range(2, 2 * _CORRECTIONS + 1, 2)]
    large = lg.log(a / (2 * math.pi)) / 2 - a * deviance - power_series(terms, 1 / (a * a)) / a
    return lg.exp(lg.where(a < _STIRLING, a * lg.log(x) - x - lg.lgamma(a), large))


def _outer_tail(a: Array, x: Array) -> Array:
    """The gamma distribution's mass on the side of `x` that is away from `a`, for x from 1 on.

    It is an integral over u, with `x * exp(u)` or `x * exp(-u)` as the variable.
    """
    gap = abs(x - a)
    # Where the integrand has dropped: from u²/2 <= exp(u) - 1 - u, and u²/(2 + u) for -u.
    above = 2 * _DROP / (gap + lg.hypot(gap, lg.sqrt(2 * _DROP * x)))
    above = lg.minimum(above, lg.log1p(above + _DROP / x))
    linear = 2 * gap - _DROP
    below = 4 * _DROP / (linear + lg.hypot(linear, lg.sqrt(8 * _DROP * a)))

    def integrand(u: Array) -> Array:
        signed = lg.where((x >= a)[..., None], u, -u)
        return lg.exp(-gap[..., None] * u - x[..., None] * (lg.expm1(signed) - signed))

    return _density(a, x) * integral(integrand, lg.where(x >= a, above, below), _NODES)


def _incomplete_gamma(is_upper: bool, a: Array, x: Array) -> Array:
    """Below 1, the series of `exp(-t)` is integrated term by term: from 0 to x, or from x to 1."""
    tail = _outer_tail(a, lg.maximum(x, 1))
    powers = a[..., None] + lg.arange(_TERMS, dtype=lg.float64)
    signed = np.array([(-1) ** k / math.factorial(k) for k in range(_TERMS)])
    terms = lg.asarray(signed) / powers * lg.exp(-lg.lgamma(a))[..., None]
    logs = powers * lg.log(x)[..., None]
    near = (terms * lg.exp(logs)).sum(-1)
    if is_upper:
        near = lg.where(a < 1, tail - (terms * lg.expm1(logs)).sum(-1), 1 - near)
    found = lg.where(x < 1, near, lg.where((x >= a) == is_upper, tail, 1 - tail))
    is_all, is_none = (a == 0) | (x == lg.inf), (x == 0) | (a == lg.inf)
    found = lg.where(is_all, float(not is_upper), lg.where(is_none, float(is_upper), found))
    return lg.where((a < 0) | (x < 0) | (is_all & is_none) | ((a == 0) & (x != x)), lg.nan, found)


lowers_in_float64("igamma")(functools.partial(_incomplete_gamma, False))
lowers_in_float64("igammac")(functools.partial(_incomplete_gamma, True))
