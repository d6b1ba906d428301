"""Elementwise roots, exponentials, logarithms and trigonometry."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from legato.loops import expr as ex
from legato.loops.expr import Expr, call
from legato.ops.elementwise import FLOAT, INEXACT, TRANSCENDENTAL, Elementwise, elementwise

_POSITIVE = (0.01, 10.0)


def _library(
    name: str, doc: str, reference: Callable[..., Any], domain: tuple[float, float] = (-5.0, 5.0)
) -> Elementwise:
    """A real function that C's math library has under the same name."""
    return elementwise(
        name,
        doc,
        reference=reference,
        scalar=lambda x: call(name, x),
        kinds=FLOAT,
        domain=domain,
        cost=TRANSCENDENTAL,
    )


def _exp(x: Expr) -> Expr:
    size = call("exp", ex.real(x))
    if not ex.is_complex(x):
        return size
    return ex.make_complex(size * call("cos", ex.imag(x)), size * call("sin", ex.imag(x)))


def _log(x: Expr) -> Expr:
    if not ex.is_complex(x):
        return call("log", x)
    re, im = ex.real(x), ex.imag(x)
    return ex.make_complex(call("log", call("hypot", re, im)), call("atan2", im, re))


exp = elementwise(
    "exp", "e to the power `x`.", reference=np.exp, scalar=_exp, kinds=INEXACT, cost=TRANSCENDENTAL
)
log = elementwise(
    "log",
    "The natural logarithm.",
    reference=np.log,
    scalar=_log,
    kinds=INEXACT,
    domain=_POSITIVE,
    cost=TRANSCENDENTAL,
)
rsqrt = elementwise(
    "rsqrt",
    "`1 / sqrt(x)`.",
    reference=lambda x: 1 / np.sqrt(x),
    scalar=lambda x: 1 / call("sqrt", x),
    kinds=FLOAT,
    domain=_POSITIVE,
    cost=TRANSCENDENTAL,
)
atan2 = elementwise(
    "atan2",
    "The angle of the point (`x2`, `x1`).",
    reference=np.arctan2,
    scalar=lambda y, x: call("atan2", y, x),
    kinds=FLOAT,
    cost=TRANSCENDENTAL,
)
sqrt = _library("sqrt", "The square root.", np.sqrt, _POSITIVE)
expm1 = _library("expm1", "`exp(x) - 1`, accurate near 0.", np.expm1)
log1p = _library("log1p", "`log(1 + x)`, accurate near 0.", np.log1p, (-0.9, 10.0))
log2 = _library("log2", "The logarithm to base 2.", np.log2, _POSITIVE)
log10 = _library("log10", "The logarithm to base 10.", np.log10, _POSITIVE)
sin = _library("sin", "The sine.", np.sin)
cos = _library("cos", "The cosine.", np.cos)
tanh = _library("tanh", "The hyperbolic tangent.", np.tanh)
erf = _library("erf", "The error function.", np.vectorize(math.erf, otypes=[np.float64]))
