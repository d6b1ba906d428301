"""Elementwise ops on the signs, neighbours and reciprocals of floating-point numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from legato._util.errors import DTypeError
from legato.ir import dtypes
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr, call
from legato.loops.index import broadcast_index
from legato.ops.core import rules
from legato.ops.core.apply import apply, unchanged
from legato.ops.core.arguments import broadcast_shapes
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, promote
from legato.ops.core.definition import FREE, Given, Operand, Primitive, Sample, Site
from legato.ops.core.dtype_info import finfo
from legato.ops.pointwise.declare import FLOAT, INEXACT, Elementwise, elementwise, to_bool

copysign: Elementwise = elementwise(
    "copysign",
    "The magnitude of `x1` with the sign of `x2`.",
    reference=np.copysign,
    scalar=lambda a, b: call("copysign", a, b),
    derivative=(lambda a, b, y: copysign(1, a) * copysign(1, b), lambda a, b, y: 0),
    kinds=FLOAT,
)
signbit = elementwise(
    "signbit",
    "Whether the sign bit is set, as it is in -0.0.",
    reference=np.signbit,
    scalar=lambda x: call("copysign", ex.literal(1, x.dtype), x) < 0,
    kinds=FLOAT,
    result=to_bool,
)
reciprocal = elementwise(
    "reciprocal",
    "`1 / x`.",
    reference=lambda x: 1 / x,
    scalar=lambda x: 1 / x,
    derivative=lambda x, y: -(y * y),
    kinds=INEXACT,
    domain=(0.5, 5.0),
    cost=8,
)


def positive(x: ArrayLike, /) -> Array:
    """`+x`."""
    return unchanged(asarray(x))


def _infer_nextafter(a: TensorType, b: TensorType) -> TensorType:
    if dtypes.kind(a.dtype) != "float" or a.dtype in dtypes.FLOAT8:
        raise DTypeError(f"nextafter takes floats of 16 bits or more, not {a.dtype}")
    return TensorType(broadcast_shapes("nextafter", a.shape, b.shape), a.dtype)


def _host_nextafter(a: HostArray, b: HostArray) -> Any:
    # Between two zeros, the function of fp16 and bf16 keeps the sign of the first.
    return np.where(a == b, b, np.nextafter(a, b))


def _near_next_half(a: Expr, b: Expr, half: DType) -> Expr:
    """A float32 that rounds to the value of type `half` which follows `a` towards `b`."""
    limits = finfo(half)
    # This is from 5/8 to 5/4 of the gap to either neighbour, even at a power of two.
    step = call("fabs", a) * (0.625 * limits.eps)
    step = ex.maximum(step, ex.literal(limits.smallest_normal * limits.eps, a.dtype))
    moved = ex.select(a < b, a + step, a - step)
    moved = ex.select(step.equals(math.inf), ex.literal(limits.max, a.dtype), moved)
    moved = call("copysign", moved, ex.select(a.equals(0), b, a))
    return ex.select((a < b) | (a > b), moved, ex.select(a.equals(b), b, a + b))


def _nextafter_loop(at: Site, *operands: Operand) -> Expr:
    a, b = (ex.widen(x(broadcast_index(at.index, x.shape))) for x in operands)
    dtype = at.type.dtype
    if dtypes.is_half(dtype):
        return ex.cast(_near_next_half(a, b, dtype), dtype)
    return call("nextafter", a, b)


def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The next value of their dtype after `x1` in the direction of `x2`."""
    return apply(nextafter_p, *promote(x1, x2, inexact=True))


# `elementwise` would take the step in float32, and rounding to fp16 or bf16 would undo it.
nextafter_p = Primitive(
    name="nextafter",
    infer=_infer_nextafter,
    reference=_host_nextafter,
    role="map",
    loop=_nextafter_loop,
    cost=8,
    jvp=lambda at, a, b: at.of[0],
    batch=rules.pointwise,
    samples=[
        Sample(nextafter, Given((FREE, 4), dtype), Given((4,), dtype))
        for dtype in dtypes.ARITHMETIC
        if dtypes.kind(dtype) == "float"
    ],
)
