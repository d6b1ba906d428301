"""Arithmetic, logic, activations and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

import legato as lg
from legato import Array, extend, nn
from legato.onnx.importer.graphs import DType, as_dtype
from legato.onnx.importer.registry import Precision, op
from legato.onnx.importer.values import SMALL, Value, is_float, to_array, widened
from legato.onnx.shapes import sizes

if TYPE_CHECKING:
    from legato.onnx.importer.walk import Scope

#: The ops each of whose elements depends only on the matching ones of its operands.
ELEMENTWISE: set[str] = set()


def _elementwise(name: str, precision: Precision = "follow") -> Callable[[Any], Any]:
    ELEMENTWISE.add(name)
    return op(name, precision=precision, folds=True)


def _register(name: str, function: Callable[..., Array]) -> None:
    # An exponential soon leaves the range of fp16 or bf16.
    @_elementwise(name, "wide" if name == "Exp" else "follow")
    def apply(*operands: Array) -> Array:
        return function(*sizes.broadcastable(*operands))


def _divisor(value: Value) -> Array:
    b = to_array(value)
    if is_float(b.dtype) or (isinstance(value, np.ndarray) and value.all()):
        return b
    return extend.checked(b, (b != 0).all(), "an integer is divided by zero")


def _truncated_remainder(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return lg.copysign(abs(a) % abs(b), a)
    floored = a % b
    return lg.where((floored != 0) & ((a < 0) != (b < 0)), floored - b, floored)


def _power(x: Array, y: Array) -> Array:
    if is_float(x.dtype):
        return lg.pow(widened(x), y.astype(widened(x).dtype)).astype(x.dtype)
    common = lg.float64 if is_float(y.dtype) else x.dtype
    return lg.pow(x.astype(common), y.astype(common)).astype(x.dtype)


def _folded(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    return lambda *operands: functools.reduce(function, operands)


def _in_own_dtype(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x).astype(x.dtype)


_SAME_NAME = (
    "Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Equal Exp Expm1 Floor Greater IsNaN "
    "Less Log Log1p Reciprocal Round Sign Sin Sinh Sqrt Tan Tanh Where"
)
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(lg, name.lower()) for name in _SAME_NAME.split()},
    "And": lg.logical_and,
    "BitwiseAnd": lg.bitwise_and,
    "BitwiseNot": lg.bitwise_invert,
    "BitwiseOr": lg.bitwise_or,
    "BitwiseXor": lg.bitwise_xor,
    "Erf": _in_own_dtype(lg.erf),
    "GreaterOrEqual": lg.greater_equal,
    "HardSwish": nn.hardswish,
    "LessOrEqual": lg.less_equal,
    "Max": _folded(lg.maximum),
    "Mean": lambda *operands: functools.reduce(lg.add, operands) / len(operands),
    "Min": _folded(lg.minimum),
    "Mish": nn.mish,
    "Mul": lg.multiply,
    "Neg": lg.negative,
    "Not": lg.logical_not,
    "Or": lg.logical_or,
    "PRelu": lambda x, slope: lg.where(x < 0, x * slope, x),
    "Relu": nn.relu,
    "Sigmoid": nn.sigmoid,
    "Softplus": nn.softplus,
    "Softsign": nn.softsign,
    "Sub": lg.subtract,
    "Sum": _folded(lg.add),
    "Xor": lg.logical_xor,
}
for _name, _function in _FUNCTIONS.items():
    _register(_name, _function)


@_elementwise("Pow", "wide")
def power(x: Array, y: Value) -> Array:
    """Exporters write squares and cubes so, and a product is far quicker than a power."""
    if isinstance(y, np.ndarray) and y.size == 1 and y.ndim <= x.ndim and y.item() in (2, 3):
        return functools.reduce(lg.multiply, [widened(x)] * int(y.item())).astype(x.dtype)
    return _power(*sizes.broadcastable(x, to_array(y)))


@_elementwise("Div")
def divide(x: Array, y: Value) -> Array:
    a, b = sizes.broadcastable(x, _divisor(y))
    return a / b if is_float(a.dtype) else (a - _truncated_remainder(a, b)) // b


@_elementwise("Mod")
def modulo(x: Array, y: Value, *, fmod: int = 0) -> Array:
    return (_truncated_remainder if fmod else lg.remainder)(*sizes.broadcastable(x, _divisor(y)))


@_elementwise("BitShift")
def shift(x: Array, y: Array, *, direction: str) -> Array:
    function = {"LEFT": lg.bitwise_left_shift, "RIGHT": lg.bitwise_right_shift}[direction]
    return function(*sizes.broadcastable(x, y))


@_elementwise("IsInf")
def is_infinite(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return lg.isinf(x) & lg.where(x < 0, bool(detect_negative), bool(detect_positive))


@_elementwise("Clip")
def clip(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    """A bound that is left out is the last finite number, and one that is NaN does nothing."""
    bounds = lg.finfo(x.dtype) if is_float(x.dtype) else lg.iinfo(x.dtype)
    low, high = bounds.min if min is None else min, bounds.max if max is None else max
    x = lg.where(x < low, low, x)
    return lg.where(x > high, high, x)


@_elementwise("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    wide = widened(x)
    return (lg.maximum(wide, 0) + lg.minimum(alpha * lg.expm1(wide / alpha), 0)).astype(x.dtype)


@_elementwise("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    real = x if is_float(x.dtype) else x.astype(lg.float32)
    shrunk = lg.where(real < -lambd, real + bias, lg.where(real > lambd, real - bias, 0))
    return shrunk.astype(x.dtype)


@_elementwise("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return nn.leaky_relu(x, alpha)


@_elementwise("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return nn.elu(x, alpha)


@_elementwise("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return lg.clip(x * alpha + beta, 0, 1)


@_elementwise("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    return nn.gelu(x, approximate)


def _cast(x: Value, dtype: DType, scope: Scope) -> Value:
    if x.dtype == dtype or (scope.importer.is_narrow(x.dtype) and dtype == lg.float32):
        return x
    # Weights are converted once. Integers stay as they are, and are converted as they are read.
    if isinstance(x, np.ndarray) and (x.size <= SMALL or is_float(x.dtype)):
        with np.errstate(all="ignore"):
            return (x.astype(np.float32) if x.dtype.kind == "V" else x).astype(dtype)
    return to_array(x).astype(dtype)


@_elementwise("Cast", "own")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up", scope: Scope) -> Value:
    """`saturate` and `round_mode` are for 8-bit floats."""
    return _cast(x, as_dtype(to), scope)


@_elementwise("CastLike", "own")
def cast_like(
    x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", scope: Scope
) -> Value:
    narrowed = scope.importer.is_narrow(like.dtype) and x.dtype == lg.float32
    return x if narrowed else _cast(x, like.dtype, scope)
