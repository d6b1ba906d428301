"""Pointwise activations. fp16 and bf16 are computed in float32 and rounded once.

At a kink, each has the derivative that PyTorch gives it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dtypes import DType
from legato.loops.expr import call
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_axis, as_choice, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, asarray, astype, together, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.pointwise.approximate import approx_normal_cdf, approx_sigmoid, exp_for
from legato.ops.pointwise.arithmetic import clip, maximum, minimum, square
from legato.ops.pointwise.declare import FLOAT, TRANSCENDENTAL, elementwise
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import erf, exp, expm1, log1p, tanh

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805
# With "tanh", gelu's gate is `(1 + tanh(u)) / 2` for an odd cubic, and so the sigmoid of `2 u`.
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
# Beyond this, gelu's slope is 0 or 1 even in float64, and a power of the input may overflow.
_GELU_FLAT = 40.0

_SAMPLED = [Given((FREE, 8), dtype, -6, 6) for dtype in (dtypes.float32, dtypes.float16)]

_logistic = elementwise(
    "sigmoid",
    "`1 / (1 + exp(-x))`.",
    reference=lambda x: 1 / (1 + np.exp(-x)),
    scalar=lambda x: 1 / (call("exp", -x) + 1),
    approximate=lambda x: call("lg_approx_sigmoid", x),
    derivative=lambda x, y: y * (1 - y),
    kinds=FLOAT,
    cost=TRANSCENDENTAL,
)


def sigmoid(input: ArrayLike) -> Array:
    """`1 / (1 + exp(-input))`."""
    return _logistic(input)


def relu(input: ArrayLike) -> Array:
    """`max(input, 0)`. Integers stay integers."""
    x = asarray(input)
    return relu_p(as_real("relu", x)) if dtypes.is_inexact(x.dtype) else maximum(x, 0)


@composite(
    samples=[Sample(relu, given) for given in _SAMPLED],
    # From the result, which the next layer keeps anyway, so that the operand need not be stored.
    jvp=lambda at, x: where(at.result <= 0, 0, at.of[0]),
    batch=rules.pointwise,
)
def relu_p(x: Array) -> Array:
    return where(x <= 0, 0, x)


def gelu(input: ArrayLike, approximate: str = "none") -> Array:
    """The Gaussian error linear unit: exact, or with `approximate="tanh"`."""
    as_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return gelu_p(as_real("gelu", input), approximate=approximate)


def sigmoid_for(dtype: DType, x: Array) -> Array:
    """The sigmoid of a widened array, as precisely as a result of `dtype` needs it."""
    return approx_sigmoid(x) if dtypes.is_half(dtype) else sigmoid(x)


def _gelu_gate(dtype: DType, x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return sigmoid_for(dtype, x * (_GELU_LINEAR + _GELU_CUBIC * x * x))
    return approx_normal_cdf(x) if dtypes.is_half(dtype) else 0.5 * (1 + erf(x * math.sqrt(0.5)))


def _gelu_jvp(at: rules.Tangents, x: Array, *, approximate: str) -> Array:
    near = clip(widen(x), -_GELU_FLAT, _GELU_FLAT)
    gate = _gelu_gate(x.dtype, near, approximate)
    if approximate == "tanh":
        bell = gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * near * near)
    else:
        bell = exp_for(x.dtype, -0.5 * near * near) * math.sqrt(0.5 / math.pi)
    return widen(at.filled[0]) * (gate + near * bell)


@composite(
    samples=[Sample(lambda x: [gelu(x), gelu(x, "tanh")], given) for given in _SAMPLED],
    jvp=_gelu_jvp,
    batch=rules.pointwise,
)
def gelu_p(x: Array, *, approximate: str) -> Array:
    wide = widen(x)
    return astype(wide * _gelu_gate(x.dtype, wide, approximate), x.dtype)


def relu6(input: ArrayLike) -> Array:
    """`input` limited to the range from 0 to 6."""
    return _activate("hardtanh", as_real("relu6", input), 0, 6)


def hardtanh(input: ArrayLike, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    """`input` limited to the range from `min_val` to `max_val`."""
    if min_val > max_val:
        raise ArgumentError(f"hardtanh: min_val {min_val} is greater than max_val {max_val}")
    return _activate("hardtanh", input, min_val, max_val)


def hardsigmoid(input: ArrayLike) -> Array:
    """`relu6(input + 3) / 6`."""
    return _activate("hardsigmoid", input)


def hardswish(input: ArrayLike) -> Array:
    """`input * hardsigmoid(input)`."""
    return _activate("hardswish", input)


def leaky_relu(input: ArrayLike, negative_slope: float = 0.01) -> Array:
    """`input` where it is positive, and `negative_slope * input` elsewhere."""
    return _activate("leaky_relu", input, negative_slope)


def elu(input: ArrayLike, alpha: float = 1.0) -> Array:
    """`input` where it is positive, and `alpha * expm1(input)` elsewhere."""
    return _activate("elu", input, alpha, 1, 1)


def selu(input: ArrayLike) -> Array:
    """`1.0507 * elu(input, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    return _activate("elu", as_real("selu", input), _SELU_ALPHA, _SELU_SCALE, 1)


def celu(input: ArrayLike, alpha: float = 1.0) -> Array:
    """`input` where it is positive, and `alpha * expm1(input / alpha)` elsewhere."""
    if alpha == 0:
        raise ArgumentError("celu: alpha must not be 0")
    return _activate("elu", as_real("celu", input), alpha, 1, 1 / alpha)


def silu(input: ArrayLike) -> Array:
    """`input * sigmoid(input)`."""
    return _activate("silu", input)


def mish(input: ArrayLike) -> Array:
    """`input * tanh(softplus(input))`."""
    return _activate("mish", input)


def logsigmoid(input: ArrayLike) -> Array:
    """The logarithm of `sigmoid`, computed without underflow."""
    return _activate("logsigmoid", input)


def softplus(input: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """`log1p(exp(beta * input)) / beta`, or `input` where `beta * input` is over `threshold`."""
    if beta == 0:
        raise ArgumentError("softplus: beta must not be 0")
    return _activate("softplus", input, beta, threshold)


def softsign(input: ArrayLike) -> Array:
    """`input / (1 + abs(input))`."""
    return _activate("softsign", input)


def _hardtanh(x: Array, low: float, high: float) -> Array:
    # `clip` would pass half the gradient at each end, where PyTorch passes none.
    return where(x <= low, low, where(x >= high, high, x))


def _hardsigmoid(x: Array) -> Array:
    return (_hardtanh(x, -3, 3) + 3) / 6


def _elu(x: Array, alpha: float, scale: float, rate: float) -> Array:
    return where(x > 0, scale * x, scale * alpha * expm1(rate * x))


def _elu_slope(x: Array, alpha: float, scale: float, rate: float) -> Array:
    return where(x > 0, scale, scale * alpha * rate * exp(rate * where(x > 0, 0, x)))


def _log1p_exp(x: Array) -> Array:
    return maximum(x, 0) + log1p(exp(-abs(x)))


def _silu_slope(x: Array, logistic: Callable[[Array], Array] = sigmoid) -> Array:
    gate = logistic(x)
    return gate * (1 + x * (1 - gate))


def _mish_slope(x: Array) -> Array:
    gate = tanh(softplus(x, threshold=math.inf))
    return gate + x * sigmoid(x) * (1 - gate * gate)


@dataclass(frozen=True)
class _Curve:
    """An activation, as functions of a widened array and then its options."""

    value: Callable[..., Array]
    #: None where differentiating `value` does as well.
    slope: Callable[..., Array] | None = None


_CURVES = {
    "hardtanh": _Curve(_hardtanh),
    "hardsigmoid": _Curve(_hardsigmoid),
    "hardswish": _Curve(
        lambda x: x * _hardsigmoid(x), lambda x: where(x <= -3, 0, where(x >= 3, 1, x / 3 + 0.5))
    ),
    "leaky_relu": _Curve(lambda x, slope: where(x > 0, x, slope * x)),
    "elu": _Curve(_elu, _elu_slope),
    "silu": _Curve(lambda x: x * sigmoid(x), _silu_slope),
    "mish": _Curve(lambda x: x * tanh(_log1p_exp(x)), _mish_slope),
    "logsigmoid": _Curve(lambda x: minimum(x, 0) - log1p(exp(-abs(x))), lambda x: sigmoid(-x)),
    "softplus": _Curve(
        lambda x, beta, limit: where(beta * x > limit, x, _log1p_exp(beta * x) / beta),
        lambda x, beta, limit: where(beta * x > limit, 1, sigmoid(beta * x)),
    ),
    "softsign": _Curve(lambda x: x / (1 + abs(x)), lambda x: square(1 / (1 + abs(x)))),
}


# For results of fp16 and bf16.
_APPROXIMATE_CURVES = _CURVES | {
    "silu": _Curve(lambda x: x * approx_sigmoid(x), lambda x: _silu_slope(x, approx_sigmoid)),
}


def _curve(kind: str, dtype: DType) -> _Curve:
    return (_APPROXIMATE_CURVES if dtypes.is_half(dtype) else _CURVES)[kind]


def _activate(kind: str, x: ArrayLike, *options: float) -> Array:
    return activation_p(as_real(kind, x), kind=kind, options=tuple(map(float, options)))


def _activation_jvp(at: rules.Tangents, x: Array, *, kind: str, options: tuple[float, ...]) -> Any:
    slope = _curve(kind, x.dtype).slope
    return NotImplemented if slope is None else widen(at.filled[0]) * slope(widen(x), *options)


@composite(
    samples=[
        Sample(lambda x: [relu6(x), hardsigmoid(x), hardswish(x), leaky_relu(x)], _SAMPLED[0]),
        Sample(lambda x: [selu(x), celu(x, 2), softplus(x, 2, 10), softsign(x)], _SAMPLED[0]),
        Sample(lambda x: [silu(x), mish(x), logsigmoid(x)], _SAMPLED[0]),
        Sample(silu, _SAMPLED[1]),
    ],
    jvp=_activation_jvp,
    batch=rules.pointwise,
)
def activation_p(x: Array, *, kind: str, options: tuple[float, ...]) -> Array:
    return astype(_curve(kind, x.dtype).value(widen(x), *options), x.dtype)


def prelu(input: ArrayLike, weight: ArrayLike) -> Array:
    """`leaky_relu` with the slopes in `weight`: one, or one for each channel along axis 1."""
    x, slopes = (as_real("prelu", operand) for operand in together(input, weight))
    require_rank("prelu", "the weight", slopes.shape, 0, 1)
    if dim.same(slopes.size, 1):
        return prelu_p(x, slopes.reshape(()))
    require_shape("prelu", "the weight", slopes.shape, x.shape[1:2] or (1,))
    return prelu_p(x, slopes.reshape(slopes.shape + (1,) * (x.ndim - 2)))


@composite(
    samples=[
        Sample(prelu, Given((FREE, 3, 4)), Given((3,))),
        Sample(prelu, Given((FREE,), dtypes.float16), Given((1,), dtypes.float16)),
    ],
    batch=rules.pointwise,
)
def prelu_p(x: Array, weight: Array) -> Array:
    return astype(widen(x) * where(x > 0, 1, widen(weight)), x.dtype)


def glu(input: ArrayLike, dim: int = -1) -> Array:
    """The first half of `input` along the axis `dim`, times the `sigmoid` of the second half."""
    x = as_real("glu", input)
    axis = as_axis("glu", dim, x.ndim)
    require_equal(x.shape[axis] % 2, 0, f"glu: axis {axis} of {list(x.shape)} must be even")
    return glu_p(x, axis=axis)


@composite(
    samples=[*(Sample(glu, x) for x in _SAMPLED), Sample(lambda x: glu(x, 0), Given((4, FREE)))],
    batch=rules.leading("axis"),
)
def glu_p(x: Array, *, axis: int) -> Array:
    halves = widen(x).reshape(*x.shape[:axis], 2, x.shape[axis] // 2, *x.shape[axis + 1 :])
    value, gate = (halves[(slice(None),) * axis + (half,)] for half in range(2))
    return astype(value * sigmoid_for(x.dtype, gate), x.dtype)
