"""Elementwise comparisons, bit operations and selection."""

from __future__ import annotations

import math

import numpy as np

from legato._util.errors import DTypeError
from legato.ir import dtypes
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr, call
from legato.loops.index import broadcast_index
from legato.ops.core import conversion, rules
from legato.ops.core.apply import apply
from legato.ops.core.arguments import broadcast_shapes
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.pointwise.declare import BITS, ORDERED, elementwise, to_bool


def _truth(x: Expr) -> Expr:
    return ex.cast(x, dtypes.bool_)


def _isinf(x: Expr) -> Expr:
    if ex.is_complex(x):
        return _isinf(ex.real(x)) | _isinf(ex.imag(x))
    return call("fabs", x).equals(math.inf) if dtypes.is_inexact(x.dtype) else ~ex.TRUE


equal = elementwise(
    "equal", "`x1 == x2`.", reference=np.equal, scalar=lambda a, b: a.equals(b), result=to_bool
)
not_equal = elementwise(
    "not_equal",
    "`x1 != x2`.",
    reference=np.not_equal,
    scalar=lambda a, b: ~a.equals(b),
    result=to_bool,
)
less = elementwise(
    "less",
    "`x1 < x2`.",
    reference=np.less,
    scalar=lambda a, b: a < b,
    kinds=ORDERED,
    result=to_bool,
)
less_equal = elementwise(
    "less_equal",
    "`x1 <= x2`.",
    reference=np.less_equal,
    scalar=lambda a, b: a <= b,
    kinds=ORDERED,
    result=to_bool,
)
greater = elementwise(
    "greater",
    "`x1 > x2`.",
    reference=np.greater,
    scalar=lambda a, b: a > b,
    kinds=ORDERED,
    result=to_bool,
)
greater_equal = elementwise(
    "greater_equal",
    "`x1 >= x2`.",
    reference=np.greater_equal,
    scalar=lambda a, b: a >= b,
    kinds=ORDERED,
    result=to_bool,
)
isnan = elementwise(
    "isnan",
    "Whether `x` is NaN.",
    reference=np.isnan,
    scalar=lambda x: ~x.equals(x),
    result=to_bool,
)
isinf = elementwise(
    "isinf", "Whether `x` is infinite.", reference=np.isinf, scalar=_isinf, result=to_bool
)
isfinite = elementwise(
    "isfinite",
    "Whether `x` is neither infinite nor NaN.",
    reference=np.isfinite,
    scalar=lambda x: x.equals(x) & ~_isinf(x),
    result=to_bool,
)
logical_and = elementwise(
    "logical_and",
    "Whether both are non-zero.",
    reference=np.logical_and,
    scalar=lambda a, b: _truth(a) & _truth(b),
    result=to_bool,
)
logical_or = elementwise(
    "logical_or",
    "Whether either is non-zero.",
    reference=np.logical_or,
    scalar=lambda a, b: _truth(a) | _truth(b),
    result=to_bool,
)
logical_xor = elementwise(
    "logical_xor",
    "Whether exactly one is non-zero.",
    reference=np.logical_xor,
    scalar=lambda a, b: ~_truth(a).equals(_truth(b)),
    result=to_bool,
)
logical_not = elementwise(
    "logical_not",
    "Whether `x` is zero.",
    reference=np.logical_not,
    scalar=lambda x: ~_truth(x),
    result=to_bool,
)
bitwise_and = elementwise(
    "bitwise_and", "`x1 & x2`.", reference=np.bitwise_and, scalar=lambda a, b: a & b, kinds=BITS
)
bitwise_or = elementwise(
    "bitwise_or", "`x1 | x2`.", reference=np.bitwise_or, scalar=lambda a, b: a | b, kinds=BITS
)
bitwise_xor = elementwise(
    "bitwise_xor",
    "`x1 ^ x2`.",
    reference=np.bitwise_xor,
    scalar=lambda a, b: ex.infix("^", a, b),
    kinds=BITS,
)
bitwise_invert = elementwise(
    "bitwise_invert", "`~x`.", reference=np.invert, scalar=lambda x: ~x, kinds=BITS
)
bitwise_left_shift = elementwise(
    "bitwise_left_shift",
    "`x1 << x2`.",
    reference=np.left_shift,
    scalar=lambda a, b: call("lg_shift_left", a, b),
    kinds=("int",),
    domain=(-3, 70),
)
bitwise_right_shift = elementwise(
    "bitwise_right_shift",
    "`x1 >> x2`.",
    reference=np.right_shift,
    scalar=lambda a, b: call("lg_shift_right", a, b),
    kinds=("int",),
    domain=(-3, 70),
)


def _infer_where(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    if condition.dtype != dtypes.bool_:
        raise DTypeError(f"where: the condition must be boolean, not {condition.dtype}")
    return TensorType(broadcast_shapes("where", condition.shape, a.shape, b.shape), a.dtype)


def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1` where `condition` is true, and `x2` elsewhere.

    No gradient goes to the side that is not chosen, but 0 times infinity is still NaN, so keep that
    side finite.
    """
    a, b = conversion.promote(x1, x2, device=conversion.device_of([condition]))
    return apply(where_p, *conversion.together(condition, a, b))


where_p = Primitive(
    name="where",
    infer=_infer_where,
    reference=np.where,
    role="map",
    loop=lambda at, *operands: ex.select(
        *(x(broadcast_index(at.index, x.shape)) for x in operands)
    ),
    jvp=rules.linear,
    transpose=lambda cotangent, condition, a, b: (
        None,
        where(condition, cotangent, 0),
        where(condition, 0, cotangent),
    ),
    batch=rules.pointwise,
    samples=[
        Sample(where, Given((FREE, 1), dtypes.bool_), Given((FREE, 4), dtype), Given((4,), dtype))
        for dtype in (dtypes.float32, dtypes.bfloat16, dtypes.int8, dtypes.complex64)
    ],
)
