"""Bessel and Airy functions: power series near 0, and Hankel's integral beyond."""

from __future__ import annotations

import functools
import math

import numpy as np

import legato as lg
from legato import Array
from legato.torch.ops.special_series import gamma_mean, lowers_in_float64, power_series

# From these arguments on, of a function that decays and one that oscillates, `_NODES` give all the
# digits of float64. Up to them, `_TERMS` do.
_DECAYING, _OSCILLATING = 2, 4
_NODES, _TERMS = 24, 17
# Up to here I0 and I1 do not overflow, and from here their asymptotic series are short.
_ASYMPTOTIC, _ASYMPTOTIC_TERMS = 500, 7


def _decaying(order: float, x: Array) -> Array:
    """`K(x) * exp(x) * sqrt(2 * x / pi)`."""
    return gamma_mean(lambda t: (1 + t / (2 * x[..., None])) ** (order - 0.5), order + 0.5, _NODES)


def _oscillating(order: float, x: Array, lag: float) -> Array:
    """The real part of `exp(1j * (x - lag))` times what `_decaying` would be at `-1j * x`."""
    # Subtracting from a large x would round away the phase.
    cosine = (lg.cos(x) * math.cos(lag) + lg.sin(x) * math.sin(lag))[..., None]
    sine = (lg.sin(x) * math.cos(lag) - lg.cos(x) * math.sin(lag))[..., None]

    def integrand(t: Array) -> Array:
        slope = t / (2 * x[..., None])
        angle = lg.atan(slope) * (order - 0.5)
        size = (1 + slope * slope) ** (order / 2 - 0.25)
        return size * (cosine * lg.cos(angle) - sine * lg.sin(angle))

    return gamma_mean(integrand, order + 0.5, _NODES)


def _near_zero(order: int, x: Array, sign: int) -> tuple[Array, Array]:
    """I, or J if `sign` is -1, and the logarithmic series that K, or Y, is made of."""
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_TERMS)]
    digammas = [sum(1 / j for j in range(1, k + 1)) - np.euler_gamma for k in range(_TERMS + 1)]
    weighted = [c * (digammas[k] + digammas[k + order]) / 2 for k, c in enumerate(terms)]
    first, second = (power_series(c, sign * x * x / 4) for c in (terms, weighted))
    if order:
        return first * x / 2, (lg.log(x / 2) * first - second) * x / 2 + sign / x
    return first, lg.log(x / 2) * first - second


def bessel_j(order: int, x: Array) -> Array:
    far = _oscillating(order, abs(x), (order + 0.5) * math.pi / 2) / lg.sqrt(abs(x) * (math.pi / 2))
    far = far * lg.sign(x) if order else far
    return lg.where(abs(x) < _OSCILLATING, _near_zero(order, x, -1)[0], far)


def bessel_y(order: int, x: Array) -> Array:
    far = _oscillating(order, x, (order + 1.5) * math.pi / 2) / lg.sqrt(x * (math.pi / 2))
    near = lg.where(x == 0, -lg.inf, _near_zero(order, x, -1)[1] * (2 / math.pi))
    return lg.where(x < _OSCILLATING, near, far)


def bessel_k(order: int, is_scaled: bool, x: Array) -> Array:
    far = _decaying(order, x) * lg.sqrt(math.pi / 2 / x)
    near = lg.where(x == 0, lg.inf, _near_zero(order, x, 1)[1] * (2 * order - 1))
    near, far = (near * lg.exp(x), far) if is_scaled else (near, far * lg.exp(-x))
    return lg.where(x < _DECAYING, near, far)


def bessel_i(order: int, x: Array) -> Array:
    """I1 is the derivative of I0."""
    found: Array = lg.jvp(lg.i0, (x,), (lg.ones_like(x),))[order]
    return found


def scaled_bessel_i(order: int, x: Array) -> Array:
    ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, _ASYMPTOTIC_TERMS)]
    terms = [math.prod(ratios[:k]) for k in range(_ASYMPTOTIC_TERMS)]
    far = power_series(terms, 1 / abs(x)) / lg.sqrt(abs(x)) / math.sqrt(2 * math.pi)
    far = far * lg.sign(x) if order else far
    return lg.where(abs(x) < _ASYMPTOTIC, bessel_i(order, x) * lg.exp(-abs(x)), far)


for _order in (0, 1):
    for _name, _function in {
        "bessel_j{}": functools.partial(bessel_j, _order),
        "bessel_y{}": functools.partial(bessel_y, _order),
        "modified_bessel_k{}": functools.partial(bessel_k, _order, False),
        "scaled_modified_bessel_k{}": functools.partial(bessel_k, _order, True),
        "modified_bessel_i{}": functools.partial(bessel_i, _order),
        "i{}e": functools.partial(scaled_bessel_i, _order),
    }.items():
        lowers_in_float64("special_" + _name.format(_order))(_function)
lowers_in_float64("special_i1")(functools.partial(bessel_i, 1))


@lowers_in_float64("special_spherical_bessel_j0")
def spherical_bessel_j0(x: Array) -> Array:
    return lg.where(x == 0, 1, lg.where(lg.isinf(x), 0, lg.sin(x) / x))


@lowers_in_float64("special_airy_ai")
def airy_ai(x: Array) -> Array:
    """Far from 0 it is a Bessel function of order 1/3. PyTorch gives NaN at both infinities."""
    # The solutions of y'' = x y that start as 1 and as x are series in the cube of x.
    first, second = (
        [1 / math.prod(3 * j * (3 * j + shift) for j in range(1, k + 1)) for k in range(_TERMS)]
        for shift in (-1, 1)
    )
    value, slope = 3 ** (-2 / 3) / math.gamma(2 / 3), -(3 ** (-1 / 3)) / math.gamma(1 / 3)
    near = value * power_series(first, x * x * x) + slope * x * power_series(second, x * x * x)
    z = abs(x) * lg.sqrt(abs(x)) * (2 / 3)
    right, left = _decaying(1 / 3, z) * lg.exp(-z) / 2, _oscillating(1 / 3, z, math.pi / 4)
    far = lg.where(x > 0, right, left) / lg.sqrt(math.pi * lg.sqrt(abs(x)))
    is_near = z < lg.where(x > 0, _DECAYING, _OSCILLATING)
    return lg.where(is_near, near, lg.where(lg.isinf(x), lg.nan, far))
