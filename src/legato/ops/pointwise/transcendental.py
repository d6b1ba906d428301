"""Elementwise roots, exponentials, logarithms and trigonometry."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from legato.ir import dtypes
from legato.ir.dtypes import HostArray
from legato.loops import expr as ex
from legato.loops.expr import Expr, call
from legato.ops.core.array import Array
from legato.ops.pointwise import complex_math, logic
from legato.ops.pointwise.declare import FLOAT, INEXACT, TRANSCENDENTAL, Elementwise, elementwise

# Both parts of a complex sample are drawn from the domain, so these avoid the poles of both kinds.
_POSITIVE = (0.1, 10.0)
_WITHIN_ONE = (-0.9, 0.9)
_WITHIN_RIGHT_ANGLE = (-1.2, 1.2)
# As far as `lg_approx_sin` reduces its argument well enough. No finite fp16 is beyond it.
_APPROX_SIN_LIMIT = 65536.0

host_erf = np.vectorize(math.erf, otypes=[np.float64])


def _analytic(
    name: str,
    doc: str,
    reference: Callable[..., Any],
    derivative: Callable[[Array, Array], Array],
    domain: tuple[float, float] = (-5.0, 5.0),
    approximate: Callable[[Expr], Expr] | None = None,
) -> Elementwise:
    """A function that C's math library and `complex_math` both have under this name."""
    of_complex = getattr(complex_math, name)
    return elementwise(
        name,
        doc,
        reference=reference,
        scalar=lambda x: of_complex(x) if ex.is_complex(x) else call(name, x),
        approximate=approximate,
        derivative=derivative,
        kinds=INEXACT,
        domain=domain,
        cost=TRANSCENDENTAL,
    )


def _host_expm1(x: HostArray) -> Any:
    if x.dtype.kind != "c":
        return np.expm1(x)
    # NumPy's has needless overflow, and NaN for `inf + 0j`.
    return np.where(np.abs(x.real) < 1, np.expm1(x), np.exp(x) - 1)


def _host_log1p(x: HostArray) -> Any:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy's loses the real part near 0. Adding 1 would lose an imaginary part's negative zero.
    result = np.asarray(np.log(x - -1))
    near = np.log1p(x.real * (x.real + 2) + x.imag * x.imag) / 2
    result.real = np.where(np.abs(x) < 0.5, near, result.real)
    return result


def _approx_sin(x: Expr) -> Expr:
    near = call("lg_approx_sin", x)
    if x.op == "cast" and x.args[0].dtype == dtypes.float16:
        return near
    return ex.rarely(call("fabs", x) > _APPROX_SIN_LIMIT, call("sin", x), near)


def _logaddexp(a: Expr, b: Expr) -> Expr:
    # Equal infinities have no difference.
    gap = ex.select(a.equals(b), ex.literal(0, a.dtype), call("fabs", a - b))
    return ex.maximum(a, b) + call("log1p", call("exp", -gap))


def _share(a: Array, b: Array) -> Array:
    """`exp(a) / (exp(a) + exp(b))`, which is a half for equal infinities."""
    gap = logic.where(logic.isinf(a) & (a == b), 0, b - a)
    return exp(-logaddexp(0, gap))


def _over(x: Array, radius: Array) -> Array:
    """`x / radius` for a coordinate `x`, and 0 at the origin."""
    return x / logic.where(radius == 0, 1, radius)


def _over_square(x: Array, radius: Array) -> Array:
    return _over(_over(x, radius), radius)


def _is_complex(x: Array) -> bool:
    return x.dtype.kind == "c"


exp = _analytic("exp", "e to the power `x`.", np.exp, lambda x, y: y)
expm1 = _analytic("expm1", "`exp(x) - 1`, accurate near 0.", _host_expm1, lambda x, y: exp(x))
log = _analytic("log", "The natural logarithm.", np.log, lambda x, y: 1 / x, _POSITIVE)
log1p = _analytic(
    "log1p", "`log(1 + x)`, accurate near 0.", _host_log1p, lambda x, y: 1 / (1 + x), (-0.8, 10.0)
)
log2 = _analytic(
    "log2", "The logarithm to base 2.", np.log2, lambda x, y: math.log2(math.e) / x, _POSITIVE
)
log10 = _analytic(
    "log10", "The logarithm to base 10.", np.log10, lambda x, y: math.log10(math.e) / x, _POSITIVE
)
sqrt = _analytic("sqrt", "The square root.", np.sqrt, lambda x, y: 0.5 / y, _POSITIVE)
sin = _analytic("sin", "The sine.", np.sin, lambda x, y: cos(x), approximate=_approx_sin)
cos: Elementwise = _analytic("cos", "The cosine.", np.cos, lambda x, y: -sin(x))
tan = _analytic("tan", "The tangent.", np.tan, lambda x, y: 1 + y * y, _WITHIN_RIGHT_ANGLE)
sinh = _analytic("sinh", "The hyperbolic sine.", np.sinh, lambda x, y: cosh(x))
cosh: Elementwise = _analytic("cosh", "The hyperbolic cosine.", np.cosh, lambda x, y: sinh(x))
tanh = _analytic(
    "tanh",
    "The hyperbolic tangent.",
    np.tanh,
    lambda x, y: 1 - y * y,
    _WITHIN_RIGHT_ANGLE,
    lambda x: call("lg_approx_tanh", x),
)
# The complex derivatives of these four come from the result, which is on the right side of a cut.
asin = _analytic(
    "asin",
    "The inverse sine.",
    np.arcsin,
    lambda x, y: 1 / cos(y) if _is_complex(x) else rsqrt((1 - x) * (1 + x)),
    _WITHIN_ONE,
)
acos = _analytic(
    "acos",
    "The inverse cosine.",
    np.arccos,
    lambda x, y: -1 / sin(y) if _is_complex(x) else -rsqrt((1 - x) * (1 + x)),
    _WITHIN_ONE,
)
asinh = _analytic(
    "asinh",
    "The inverse hyperbolic sine.",
    np.arcsinh,
    lambda x, y: 1 / (cosh(y) if _is_complex(x) else hypot(x, 1)),
    _WITHIN_ONE,
)
acosh = _analytic(
    "acosh",
    "The inverse hyperbolic cosine.",
    np.arccosh,
    lambda x, y: 1 / sinh(y) if _is_complex(x) else rsqrt(x - 1) * rsqrt(x + 1),
    (1.1, 10.0),
)
atan = _analytic(
    "atan", "The inverse tangent.", np.arctan, lambda x, y: 1 / (1 + x * x), _WITHIN_ONE
)
atanh = _analytic(
    "atanh",
    "The inverse hyperbolic tangent.",
    np.arctanh,
    lambda x, y: 1 / ((1 - x) * (1 + x)),
    _WITHIN_ONE,
)
rsqrt: Elementwise = elementwise(
    "rsqrt",
    "`1 / sqrt(x)`.",
    reference=lambda x: 1 / np.sqrt(x),
    scalar=lambda x: 1 / call("sqrt", x),
    derivative=lambda x, y: -0.5 * y / x,
    kinds=FLOAT,
    domain=_POSITIVE,
    cost=TRANSCENDENTAL,
)
erf = elementwise(
    "erf",
    "The error function.",
    reference=host_erf,
    scalar=lambda x: call("erf", x),
    derivative=lambda x, y: 2 / math.sqrt(math.pi) * exp(-(x * x)),
    kinds=FLOAT,
    cost=TRANSCENDENTAL,
)
atan2 = elementwise(
    "atan2",
    "The angle of the point (`x2`, `x1`).",
    reference=np.arctan2,
    scalar=lambda y, x: call("atan2", y, x),
    derivative=(
        lambda y, x, angle: _over_square(x, hypot(x, y)),
        lambda y, x, angle: -_over_square(y, hypot(x, y)),
    ),
    kinds=FLOAT,
    cost=TRANSCENDENTAL,
)
hypot: Elementwise = elementwise(
    "hypot",
    "`sqrt(x1**2 + x2**2)`, without overflow or underflow on the way.",
    reference=np.hypot,
    scalar=lambda a, b: call("hypot", a, b),
    derivative=(lambda a, b, y: _over(a, y), lambda a, b, y: _over(b, y)),
    kinds=FLOAT,
    cost=TRANSCENDENTAL,
)
logaddexp = elementwise(
    "logaddexp",
    "`log(exp(x1) + exp(x2))`, without overflow or underflow on the way.",
    reference=np.logaddexp,
    scalar=_logaddexp,
    derivative=(lambda a, b, y: _share(a, b), lambda a, b, y: _share(b, a)),
    kinds=FLOAT,
    cost=2 * TRANSCENDENTAL,
)
