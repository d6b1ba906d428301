"""Elementwise arithmetic, rounding and the parts of complex numbers."""

from __future__ import annotations

import numpy as np

from legato.ir import dtypes
from legato.loops import expr as ex
from legato.loops.expr import Expr, call
from legato.ops import conversion
from legato.ops.array import Array, ArrayLike
from legato.ops.core import unchanged
from legato.ops.elementwise import (
    INEXACT,
    NUMERIC,
    ORDERED,
    REAL,
    TRANSCENDENTAL,
    Elementwise,
    elementwise,
)


def _is_float(x: Expr) -> bool:
    return dtypes.kind(x.dtype) == "float"


def _remainder(a: Expr, b: Expr) -> Expr:
    if not _is_float(a):
        return call("lg_remainder", a, b)
    rest = call("fmod", a, b)
    adjusted = ex.select((rest < 0).equals(b < 0), rest, rest + b)
    return ex.select(rest.equals(0), call("copysign", rest, b), adjusted)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    if not _is_float(a):
        return call("lg_floor_divide", a, b)
    # From the exact remainder, since `floor(a / b)` is off by one where the quotient rounds up.
    rest = call("fmod", a, b)
    whole = call("rint", (a - rest) / b)
    whole = ex.select(rest.equals(0) | (rest < 0).equals(b < 0), whole, whole - 1)
    return ex.select(b.equals(0), a / b, whole)


def _abs(x: Expr) -> Expr:
    if ex.is_complex(x):
        return call("hypot", ex.real(x), ex.imag(x))
    return call("fabs", x) if _is_float(x) else ex.select(x < 0, -x, x)


def _host_pow(a: dtypes.HostArray, b: dtypes.HostArray) -> dtypes.HostArray:
    if a.dtype.kind != "i":
        return np.asarray(np.power(a, b))
    return np.where(b < 0, np.power(a, b & 1) * (np.abs(a) == 1), np.power(a, np.maximum(b, 0)))


def _rounding(name: str, doc: str, function: str) -> Elementwise:
    return elementwise(
        name,
        doc,
        reference=lambda x: getattr(np, function)(x) if x.dtype.kind == "f" else x,
        scalar=lambda x: call(function, x) if _is_float(x) else x,
        kinds=REAL,
    )


add = elementwise("add", "`x1 + x2`.", reference=np.add, scalar=lambda a, b: a + b)
subtract = elementwise(
    "subtract", "`x1 - x2`.", reference=np.subtract, scalar=lambda a, b: a - b, kinds=NUMERIC
)
multiply = elementwise(
    "multiply",
    "`x1 * x2`.",
    reference=np.multiply,
    scalar=lambda a, b: a & b if a.dtype == dtypes.bool_ else a * b,
)
divide = elementwise(
    "divide", "`x1 / x2`.", reference=np.divide, scalar=lambda a, b: a / b, kinds=INEXACT, cost=8
)
floor_divide = elementwise(
    "floor_divide",
    "`x1 // x2`. An integer divided by 0 gives 0.",
    reference=np.floor_divide,
    scalar=_floor_divide,
    kinds=REAL,
    cost=TRANSCENDENTAL,
)
remainder = elementwise(
    "remainder",
    "`x1 % x2`, with the sign of `x2`.",
    reference=np.remainder,
    scalar=_remainder,
    kinds=REAL,
    cost=TRANSCENDENTAL,
)
_power = elementwise(
    "pow",
    "`x1 ** x2` for any exponent.",
    reference=_host_pow,
    scalar=lambda a, b: call("pow" if _is_float(a) else "lg_pow", a, b),
    kinds=REAL,
    domain=(0.5, 4.0),
    cost=3 * TRANSCENDENTAL,
)
negative = elementwise(
    "negative", "`-x`.", reference=np.negative, scalar=lambda x: -x, kinds=NUMERIC
)
abs = elementwise(
    "abs", "The magnitude.", reference=np.abs, scalar=_abs, kinds=NUMERIC, result=dtypes.real_of
)
sign = elementwise(
    "sign",
    "-1, 0 or 1, and NaN for NaN.",
    reference=np.sign,
    scalar=lambda x: ex.select(
        x > 0, ex.literal(1, x.dtype), ex.select(x < 0, -ex.literal(1, x.dtype), _abs(x))
    ),
    kinds=REAL,
)
square = elementwise(
    "square", "`x * x`.", reference=np.square, scalar=lambda x: x * x, kinds=NUMERIC
)
maximum = elementwise(
    "maximum", "The larger, or NaN.", reference=np.maximum, scalar=ex.maximum, kinds=ORDERED
)
minimum = elementwise(
    "minimum", "The smaller, or NaN.", reference=np.minimum, scalar=ex.minimum, kinds=ORDERED
)
floor = _rounding("floor", "Rounds down.", "floor")
ceil = _rounding("ceil", "Rounds up.", "ceil")
trunc = _rounding("trunc", "Rounds towards zero.", "trunc")
round = _rounding("round", "Rounds to the nearest integer, and a tie to the even one.", "rint")
real = elementwise(
    "real",
    "The real part.",
    reference=np.real,
    scalar=ex.real,
    kinds=NUMERIC,
    result=dtypes.real_of,
)
imag = elementwise(
    "imag",
    "The imaginary part.",
    reference=np.imag,
    scalar=ex.imag,
    kinds=NUMERIC,
    result=dtypes.real_of,
)
conj = elementwise(
    "conj",
    "The complex conjugate.",
    reference=np.conj,
    scalar=lambda x: ex.make_complex(ex.real(x), -ex.imag(x)) if ex.is_complex(x) else x,
    kinds=NUMERIC,
)


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`. An integer to a negative power is rounded towards zero."""
    if isinstance(x1, Array) and isinstance(x2, int | float) and x2 == 2:
        dtype = conversion.result_type(x1, x2)
        return square(x1 if x1.dtype == dtype else x1.astype(dtype))
    if isinstance(x2, Array) and conversion.number_kind(x1) == conversion.number_kind(x2) == "int":
        # In Python the result would be a float, and a program's dtypes cannot depend on a value.
        message = "a traced integer to a negative power; make the base a float"
        x2 = conversion.as_number(
            conversion.require_within(conversion.asarray(x2), 0, 2**63, message)
        )
    return _power(x1, x2)


def clip(x: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """`x` limited to the range from `min` to `max`."""
    result = conversion.asarray(x)
    if min is None and max is None:
        return unchanged(result)
    if min is not None:
        result = maximum(result, min)
    return result if max is None else minimum(result, max)
