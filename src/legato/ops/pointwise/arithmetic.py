"""Elementwise arithmetic, rounding and the parts of complex numbers."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from legato.ir import dtypes
from legato.ir.dtypes import HostArray, Kind
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr, call
from legato.ops.core import conversion, rules
from legato.ops.core.apply import unchanged
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.rules import Tangents
from legato.ops.pointwise import complex_math, logic, transcendental
from legato.ops.pointwise.declare import (
    FLOAT,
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
    return ex.select(b.equals(0), a / b, call("copysign", whole, a / b))


def _abs(x: Expr) -> Expr:
    if ex.is_complex(x):
        return call("hypot", ex.real(x), ex.imag(x))
    return call("fabs", x) if _is_float(x) else ex.select(x < 0, -x, x)


def _host_pow(a: dtypes.HostArray, b: dtypes.HostArray) -> dtypes.HostArray:
    if a.dtype.kind != "i":
        return np.asarray(np.power(a, b))
    return np.where(b < 0, np.power(a, b & 1) * (np.abs(a) == 1), np.power(a, np.maximum(b, 0)))


def _rounding(name: str, doc: str, function: str, kinds: tuple[Kind, ...] = REAL) -> Elementwise:
    def scalar(x: Expr) -> Expr:
        if ex.is_complex(x):
            return ex.make_complex(scalar(ex.real(x)), scalar(ex.imag(x)))
        return call(function, x) if _is_float(x) else x

    return elementwise(
        name,
        doc,
        reference=lambda x: getattr(np, function)(x) if x.dtype.kind in "fc" else x,
        scalar=scalar,
        jvp=rules.flat,
        kinds=kinds,
    )


def _sign(x: Expr) -> Expr:
    if not ex.is_complex(x):
        one = ex.literal(1, x.dtype)
        return ex.select(x > 0, one, ex.select(x < 0, -one, _abs(x)))
    size = _abs(x)
    return ex.select(
        size.equals(0),
        ex.literal(0, x.dtype),
        ex.make_complex(ex.real(x) / size, ex.imag(x) / size),
    )


def _pow(a: Expr, b: Expr) -> Expr:
    if ex.is_complex(a):
        return complex_math.power(a, b)
    return call("pow" if _is_float(a) else "lg_pow", a, b)


def _total(*terms: Array | None) -> Array:
    return functools.reduce(add, (term for term in terms if term is not None))


def _difference(a: Array | None, b: Array | None) -> Array:
    return _total(a, b) if b is None else -b if a is None else a - b


def conjugate(x: Array | TensorType) -> Array:
    """For a transpose: the conjugate of a factor."""
    array = rules.known(x)
    return conj(array) if dtypes.kind(array.dtype) == "complex" else array


def squared_magnitude(x: Array) -> Array:
    return square(real(x)) + square(imag(x)) if dtypes.kind(x.dtype) == "complex" else square(x)


def _multiply_jvp(at: Tangents, a: Array, b: Array) -> Array:
    return _total(*(None if t is None else t * x for t, x in zip(at.of, (b, a), strict=True)))


def _multiply_transpose(cotangent: Array, a: Any, b: Any) -> tuple[Array | None, Array | None]:
    if isinstance(a, TensorType):
        return cotangent * conjugate(b), None
    return None, cotangent * conjugate(a)


def _divide_jvp(at: Tangents, a: Array, b: Array) -> Array:
    top, bottom = (t if t is None else conversion.widen(t) for t in at.of)
    # Dividing twice keeps the square of `b` from overflowing.
    return _difference(
        None if top is None else top / b,
        None if bottom is None else bottom * (conversion.widen(a) / b / b),
    )


def _abs_jvp(at: Tangents, x: Array) -> Array:
    return at.filled[0] * conjugate(sign(x))


def _sign_jvp(at: Tangents, x: Array) -> Array | None:
    if dtypes.kind(x.dtype) != "complex":
        return None
    # Only the part across the radius moves a point on the unit circle.
    turn = imag(at.filled[0] * conj(at.result)) / logic.where(x == 0, 1, abs(x))
    return turn * (1j * at.result)


def _extreme_jvp(at: Tangents, a: Array, b: Array) -> Array:
    """A tie is shared evenly. Selecting keeps a NaN in the loser's tangent out."""

    def share(tangent: Array | None, own: Array, other: Array) -> Array | None:
        if tangent is None:
            return None
        wins = (own == at.result) | (own != own)
        return logic.where(wins, logic.where(own == other, tangent * 0.5, tangent), 0)

    return _total(*map(share, at.of, (a, b), (b, a)))


def _pow_in_exponent(a: Array, b: Array, result: Array) -> Array:
    return result * transcendental.log(logic.where(a == 0, 1, a))


add = elementwise(
    "add",
    "`x1 + x2`.",
    reference=np.add,
    scalar=lambda a, b: a + b,
    jvp=lambda at, a, b: _total(*at.of),
    transpose=rules.identical,
)
subtract = elementwise(
    "subtract",
    "`x1 - x2`.",
    reference=np.subtract,
    scalar=lambda a, b: a - b,
    jvp=lambda at, a, b: _difference(*at.of),
    transpose=lambda cotangent, a, b: (cotangent, -cotangent),
    kinds=NUMERIC,
)
multiply = elementwise(
    "multiply",
    "`x1 * x2`. As in NumPy, complex numbers use the plain formula: `(1+0j) * inf` is `inf+nanj`.",
    reference=np.multiply,
    scalar=lambda a, b: a & b if a.dtype == dtypes.bool_ else a * b,
    jvp=_multiply_jvp,
    transpose=_multiply_transpose,
)
divide = elementwise(
    "divide",
    "`x1 / x2`. A finite complex number divided by an infinite one is 0.",
    reference=np.divide,
    scalar=lambda a, b: a / b,
    jvp=_divide_jvp,
    transpose=lambda cotangent, a, b: (cotangent / conjugate(b), None),
    kinds=INEXACT,
    cost=8,
)
floor_divide = elementwise(
    "floor_divide",
    "`x1 // x2`. An integer divided by 0 gives 0.",
    reference=np.floor_divide,
    scalar=_floor_divide,
    jvp=rules.flat,
    kinds=REAL,
    cost=TRANSCENDENTAL,
)
remainder = elementwise(
    "remainder",
    "`x1 % x2`, with the sign of `x2`.",
    reference=np.remainder,
    scalar=_remainder,
    derivative=(lambda a, b, y: 1, lambda a, b, y: -(a // b)),
    kinds=REAL,
    cost=TRANSCENDENTAL,
)
_power = elementwise(
    "pow",
    "`x1 ** x2` for any exponent.",
    reference=_host_pow,
    scalar=_pow,
    # The slope of `0 ** 0` is 0, which the exponent -1 would make NaN.
    derivative=(
        lambda a, b, y: b * a ** logic.where((a == 0) & (b == 0), 0, b - 1),
        _pow_in_exponent,
    ),
    kinds=NUMERIC,
    domain=(0.5, 4.0),
    cost=3 * TRANSCENDENTAL,
)
negative = elementwise(
    "negative",
    "`-x`.",
    reference=np.negative,
    scalar=lambda x: -x,
    jvp=rules.linear,
    transpose=lambda cotangent, x: [-cotangent],
    kinds=NUMERIC,
)
abs = elementwise(
    "abs",
    "The magnitude.",
    reference=np.abs,
    scalar=_abs,
    jvp=_abs_jvp,
    kinds=NUMERIC,
    result=dtypes.real_of,
)
sign = elementwise(
    "sign",
    "`x / abs(x)`, and 0 for 0.",
    reference=np.sign,
    scalar=_sign,
    jvp=_sign_jvp,
    kinds=NUMERIC,
)
square = elementwise(
    "square",
    "`x * x`.",
    reference=np.square,
    scalar=lambda x: x * x,
    derivative=lambda x, y: 2 * x,
    kinds=NUMERIC,
)
maximum = elementwise(
    "maximum",
    "The larger, or NaN.",
    reference=np.maximum,
    scalar=ex.maximum,
    jvp=_extreme_jvp,
    kinds=ORDERED,
)
minimum = elementwise(
    "minimum",
    "The smaller, or NaN.",
    reference=np.minimum,
    scalar=ex.minimum,
    jvp=_extreme_jvp,
    kinds=ORDERED,
)
floor = _rounding("floor", "Rounds down.", "floor")
ceil = _rounding("ceil", "Rounds up.", "ceil")
trunc = _rounding("trunc", "Rounds towards zero.", "trunc")
round = _rounding(
    "round", "Rounds to the nearest integer, and a tie to the even one.", "rint", NUMERIC
)
real = elementwise(
    "real",
    "The real part.",
    reference=np.real,
    scalar=ex.real,
    jvp=rules.linear,
    transpose=rules.identical,
    kinds=NUMERIC,
    result=dtypes.real_of,
)
imag = elementwise(
    "imag",
    "The imaginary part.",
    reference=np.imag,
    scalar=ex.imag,
    jvp=rules.linear,
    transpose=lambda cotangent, x: [cotangent * 1j if dtypes.kind(x.dtype) == "complex" else None],
    kinds=NUMERIC,
    result=dtypes.real_of,
)
conj = elementwise(
    "conj",
    "The complex conjugate.",
    reference=np.conj,
    scalar=lambda x: ex.make_complex(ex.real(x), -ex.imag(x)) if ex.is_complex(x) else x,
    jvp=rules.linear,
    transpose=lambda cotangent, x: [conjugate(cotangent)],
    kinds=NUMERIC,
)


def _joined(real: HostArray, imag: HostArray) -> HostArray:
    z = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real, np.complex64))
    z.real, z.imag = real, imag
    return z


as_complex = elementwise(
    "as_complex",
    "`real + 1j * imag`, but exact where a part is infinite or -0.",
    reference=_joined,
    scalar=lambda real, imag: ex.make_complex(real, imag),
    parameters=("real", "imag"),
    derivative=[lambda *_: complex(1), lambda *_: 1j],
    kinds=FLOAT,
    result=lambda dtype: dtypes.complex128 if dtype == dtypes.float64 else dtypes.complex64,
)


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2`. An integer to a negative power is rounded towards zero.

    `0j ** b` is NaN unless `b` is 0 or has a positive real part.
    """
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
    """`x` limited to the range from `min` to `max`, in its dtype unless they are a higher kind."""
    array = conversion.beside(x, conversion.device_of([min, max]))
    if min is None and max is None:
        return unchanged(array)
    result = array if min is None else maximum(array, min)
    result = result if max is None else minimum(result, max)
    same_kind = dtypes.kind(result.dtype) == dtypes.kind(array.dtype)
    return conversion.asarray(result, array.dtype) if same_kind else result
