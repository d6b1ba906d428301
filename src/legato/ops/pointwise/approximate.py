"""Functions of float32 that are right to 14 bits, for results that are rounded to fp16 or bf16.

On a GPU each takes a third of the instructions of the precise one, which counts in a GEMM's
epilogue. A result below the normal range of float32 may be 0. Elsewhere they are the precise ones.
"""

import math

import numpy as np

from legato.ir import dtypes
from legato.ir.dtypes import DType
from legato.loops.expr import Expr, call
from legato.ops.core.array import Array
from legato.ops.pointwise.declare import FLOAT, elementwise
from legato.ops.pointwise.transcendental import exp, host_erf


def _of_float32(name: str, x: Expr, precise: Expr) -> Expr:
    return call(f"lg_approx_{name}", x) if x.dtype == dtypes.float32 else precise


approx_exp = elementwise(
    "approx_exp",
    "e to the power `x`.",
    reference=np.exp,
    scalar=lambda x: _of_float32("exp", x, call("exp", x)),
    derivative=lambda x, y: y,
    kinds=FLOAT,
    only=dtypes.float32,
    cost=4,
)
approx_sigmoid = elementwise(
    "approx_sigmoid",
    "`1 / (1 + exp(-x))`.",
    reference=lambda x: 1 / (1 + np.exp(-x)),
    scalar=lambda x: _of_float32("sigmoid", x, 1 / (call("exp", -x) + 1)),
    derivative=lambda x, y: y * (1 - y),
    kinds=FLOAT,
    only=dtypes.float32,
    cost=8,
)
approx_normal_cdf = elementwise(
    "approx_normal_cdf",
    "The distribution function of the standard normal. Below -4, it is right to 2%.",
    reference=lambda x: 0.5 * (1 + host_erf(x * math.sqrt(0.5)).astype(x.dtype)),
    scalar=lambda x: _of_float32("normal_cdf", x, (call("erf", x * math.sqrt(0.5)) + 1) * 0.5),
    derivative=lambda x, y: approx_exp(-0.5 * x * x) * math.sqrt(0.5 / math.pi),
    kinds=FLOAT,
    only=dtypes.float32,
    domain=(-0.01, 0.01),
    cost=12,
)


def exp_for(dtype: DType, x: Array) -> Array:
    """`exp` of a widened array, as precisely as a result of `dtype` needs it."""
    return approx_exp(x) if dtypes.is_half(dtype) else exp(x)
