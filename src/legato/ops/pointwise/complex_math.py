"""Functions of a complex scalar, in real arithmetic.

On a branch cut the sign of a zero chooses the side, and infinities and NaN give what C's Annex G
says. The square root, `tanh` and the inverse functions follow Kahan, "Branch cuts for complex
elementary functions" (1987).
"""

import math

import numpy as np

from legato.loops import expr as ex
from legato.loops.expr import Expr, call, make_complex, select


def _parts(z: Expr) -> tuple[Expr, Expr]:
    return ex.real(z), ex.imag(z)


def _swapped(z: Expr) -> Expr:
    """`i * conj(z)`. Doing it before and after turns sinh into sin, asin into asinh, and so on."""
    return make_complex(ex.imag(z), ex.real(z))


def _where(condition: Expr, value: float, otherwise: Expr) -> Expr:
    return select(condition, ex.literal(value, otherwise.dtype), otherwise)


def _signed(value: float, sign: Expr) -> Expr:
    return call("copysign", ex.literal(value, sign.dtype), sign)


def _times(a: Expr, b: Expr) -> Expr:
    """The product, in which zero wins over infinity and NaN."""
    return select(a.equals(0) | b.equals(0), _signed(0, a) * _signed(1, b), a * b)


def _epsilon(x: Expr) -> float:
    return float(np.finfo(x.dtype).eps)


def _near_overflow(x: Expr) -> Expr:
    """Whether `exp(x)` is too large to be formed before it meets a sine or cosine."""
    return x > math.log(np.finfo(x.dtype).max) - 1


def _cosine(x: Expr, y: Expr) -> Expr:
    """`cos(y)`, but 1 where that is NaN and `x` is infinite, so that the infinity survives."""
    cosine = call("cos", y)
    return _where(call("fabs", x).equals(math.inf) & ~cosine.equals(cosine), 1, cosine)


def _scale(x: Expr, y: Expr) -> Expr:
    """A power of 4 by which the parts' magnitude neither overflows nor is subnormal."""
    limits = np.finfo(x.dtype)
    larger = call("fmax", call("fabs", x), call("fabs", y))
    up = _where(larger < float(limits.smallest_normal) * 4, 4.0**32, ex.literal(1, x.dtype))
    return _where(larger > float(limits.max) / 4, 0.25, up)


def _log_size(x: Expr, y: Expr) -> Expr:
    scale = _scale(x, y)
    return call("log", call("hypot", x * scale, y * scale)) - call("log", scale)


def sqrt(z: Expr) -> Expr:
    x, y = _parts(z)
    scale = _scale(x, y)
    a, b = call("fabs", x) * scale, call("fabs", y)
    larger = call("sqrt", (a + call("hypot", a, b * scale)) * 0.5) / call("sqrt", scale)
    smaller = _where(larger.equals(0), 0, b / (larger * 2))
    larger, smaller = (_where(b.equals(math.inf), math.inf, part) for part in (larger, smaller))
    re, im = select(x < 0, smaller, larger), select(x < 0, larger, smaller)
    return make_complex(re, call("copysign", im, y))


def exp(z: Expr) -> Expr:
    x, y = _parts(z)
    large = _near_overflow(x)
    first = call("exp", select(large, x * 0.5, x))
    second = _where(~large, 1, first)
    sine = call("sin", y)
    re, im = first * _cosine(x, y) * second, first * sine * second
    vanishes = y.equals(0) | x.equals(-math.inf)
    return make_complex(re, select(vanishes, _signed(0, sine), im))


def expm1(z: Expr) -> Expr:
    x, y = _parts(z)
    re, im = _parts(exp(z))
    half = call("sin", y * 0.5)
    near = call("expm1", x) * call("cos", y) - half * half * 2
    return make_complex(select(call("fabs", x) < 1, near, re - 1), im)


def log(z: Expr) -> Expr:
    x, y = _parts(z)
    a, b = call("fabs", x), call("fabs", y)
    larger, smaller = ex.maximum(a, b), ex.minimum(a, b)
    near = call("log1p", (larger - 1) * (larger + 1) + smaller * smaller) * 0.5
    re = select((larger > 0.5) & (larger < 2), near, _log_size(x, y))
    return make_complex(re, call("atan2", y, x))


def log1p(z: Expr) -> Expr:
    x, y = _parts(z)
    re, im = _parts(log(make_complex(x + 1, y)))
    near = call("log1p", x * (x + 2) + y * y) * 0.5
    return make_complex(select((x * x < 0.25) & (y * y < 1), near, re), im)


def _log_to_base(z: Expr, base: float) -> Expr:
    return make_complex(*(part / math.log(base) for part in _parts(log(z))))


def log2(z: Expr) -> Expr:
    return _log_to_base(z, 2)


def log10(z: Expr) -> Expr:
    return _log_to_base(z, 10)


def power(a: Expr, b: Expr) -> Expr:
    """`a ** b`. Zero to the power 0 is 1, to one with a positive real part 0, and else NaN."""
    of_zero = _where(ex.real(b) > 0, 0, ex.literal(complex(math.nan, math.nan), a.dtype))
    return _where(b.equals(0), 1, select(a.equals(0), of_zero, exp(b * log(a))))


def _hyperbolic(function: str, x: Expr, factor: Expr) -> Expr:
    """The real sinh or cosh of `x` times `factor`, which may bring it back into range."""
    size = call("fabs", x)
    root = call("exp", size * 0.5)
    half = (call("copysign", root, x) if function == "sinh" else root) * 0.5
    far = _times(_times(half, factor), root)
    return select(_near_overflow(size), far, _times(call(function, x), factor))


def sinh(z: Expr) -> Expr:
    x, y = _parts(z)
    return make_complex(
        _hyperbolic("sinh", x, _cosine(x, y)), _hyperbolic("cosh", x, call("sin", y))
    )


def cosh(z: Expr) -> Expr:
    x, y = _parts(z)
    return make_complex(
        _hyperbolic("cosh", x, _cosine(x, y)), _hyperbolic("sinh", x, call("sin", y))
    )


def tanh(z: Expr) -> Expr:
    x, y = _parts(z)
    size, tangent, sine = call("fabs", x), call("tan", y), call("sinh", x)
    secant2 = tangent * tangent + 1
    below = secant2 * sine * sine + 1
    re = select(x.equals(0), x, secant2 * call("cosh", x) * sine / below)
    im = select(y.equals(0), y, tangent / below)
    tail = tangent / secant2 * 4
    tail = select(size.equals(math.inf), _signed(0, tail), tail * call("exp", size * -2))
    saturated = size > 1 - math.log(_epsilon(x)) / 2
    return make_complex(select(saturated, _signed(1, x), re), select(saturated, tail, im))


def sin(z: Expr) -> Expr:
    return _swapped(sinh(_swapped(z)))


def cos(z: Expr) -> Expr:
    return cosh(make_complex(-ex.imag(z), ex.real(z)))


def tan(z: Expr) -> Expr:
    return _swapped(tanh(_swapped(z)))


def _dwarfs_one(x: Expr, y: Expr) -> Expr:
    return call("hypot", x, y) > 1 / _epsilon(x)


def _arcs(z: Expr) -> tuple[Expr, Expr, Expr]:
    """The real parts of asin and acos, and the imaginary part of asin."""
    x, y = _parts(z)
    p, q = _parts(sqrt(make_complex(-x + 1, -y)))
    r, s = _parts(sqrt(make_complex(x + 1, y)))
    far, height = _dwarfs_one(x, y), call("fabs", y)
    sine = call("atan2", x, select(far, height, p * r - q * s))
    cosine = select(far, call("atan2", height, x), call("atan2", p, r) * 2)
    im = select(far, _log_size(x, y) + math.log(2), call("asinh", p * s - q * r))
    on_axis = x.equals(0)
    return select(on_axis, x, sine), _where(on_axis, math.pi / 2, cosine), call("copysign", im, y)


def asin(z: Expr) -> Expr:
    re, _, im = _arcs(z)
    return make_complex(re, im)


def acos(z: Expr) -> Expr:
    _, re, im = _arcs(z)
    return make_complex(re, -im)


def asinh(z: Expr) -> Expr:
    return _swapped(asin(_swapped(z)))


def acosh(z: Expr) -> Expr:
    _, angle, size = _arcs(z)
    return make_complex(call("fabs", size), call("copysign", angle, ex.imag(z)))


def atanh(z: Expr) -> Expr:
    x, y = _parts(z)
    a = call("fabs", x)
    to_pole = call("hypot", a - 1, y)
    # The square of a small distance may underflow, and there the logarithms do not cancel.
    beside = (call("log", call("hypot", a + 1, y)) - call("log", to_pole)) * 0.5
    re = select(to_pole < 0.5, beside, call("log1p", a / to_pole / to_pole * 4) * 0.25)
    im = call("atan2", y * 2, (-a + 1) * (a + 1) - y * y) * 0.5

    far, half = _dwarfs_one(x, y), call("hypot", x * 0.5, y * 0.5)
    re = _where(half.equals(math.inf) | x.equals(0), 0, select(far, a / half * 0.25 / half, re))
    im = select(far & y.equals(y), _signed(math.pi / 2, y), im)
    return make_complex(call("copysign", re, x), im)


def atan(z: Expr) -> Expr:
    return _swapped(atanh(_swapped(z)))
