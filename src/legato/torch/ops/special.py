"""The special functions that legato has, and the tails of the normal distribution."""

from __future__ import annotations

import math

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import cast
from legato.torch.lowering.registry import lowers
from legato.torch.ops.special_series import gamma_mean, lowers_in_float64

# From here on `1 - erf` loses digits, and a quadrature with `_NODES` has all those of float64.
_TAIL, _NODES = 1.5, 40
# Below this probability `2 * p - 1` leaves `erfinv` a worse start than the asymptote.
_TINY = 1e-10
_NEWTON_STEPS = 3


def _same_name(name: str) -> None:
    lowers(name)(lambda x, *, site: getattr(lg, name)(cast(x, site.dtype)))


for _name in ("digamma", "erfinv", "i0", "lgamma"):
    _same_name(_name)


def _far_erfcx(x: Array) -> Array:
    mean = gamma_mean(lambda t: 1 / (1 + t / lg.square(x[..., None])), 0.5, _NODES)
    return mean / math.sqrt(math.pi) / x


@lowers_in_float64("special_erfcx")
def erfcx(x: Array) -> Array:
    return lg.where(x < _TAIL, lg.exp(x * x) * (1 - lg.erf(x)), _far_erfcx(x))


@lowers_in_float64("special_log_ndtr")
def log_ndtr(x: Array) -> Array:
    scaled = erfcx(abs(x) * math.sqrt(0.5)) / 2
    return lg.where(x < 0, lg.log(scaled) - x * x / 2, lg.log1p(-scaled * lg.exp(-x * x / 2)))


@lowers_in_float64("special_ndtri")
def ndtri(p: Array) -> Array:
    """In the tails, Newton's method solves `log(erfc(x)) == log(2 * p)`."""
    central, mass = lg.erfinv(2 * p - 1), lg.minimum(p, 1 - p)
    target = lg.log(2 * mass)
    x = lg.where(mass < _TINY, lg.sqrt(-target - lg.log(-math.pi * target) / 2), abs(central))
    for _ in range(_NEWTON_STEPS):
        scaled = _far_erfcx(x)
        x = x + (lg.log(scaled) - x * x - target) * scaled * (math.sqrt(math.pi) / 2)
    is_tail = (abs(central) > _TAIL) & (mass > 0)
    return lg.where(is_tail, lg.copysign(x, central), lg.where(mass < 0, lg.nan, central)) * 2**0.5
