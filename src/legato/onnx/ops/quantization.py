"""Quantised tensors. Their matmuls are exact, and run on the kernels for floats."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import legato as lg
from legato import Array
from legato.onnx import limits
from legato.onnx.importer.graphs import DType, Host, as_dtype
from legato.onnx.importer.packed import FORMATS, Packed
from legato.onnx.importer.registry import op
from legato.onnx.importer.values import SMALL, Value, is_float, to_array, widened
from legato.onnx.ops.convolution import conv
from legato.onnx.ops.linalg import multiply
from legato.onnx.ops.shapes import narrow
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import as_axis

# This many products of two differences of bytes add up exactly in float32.
_EXACT_TERMS = 256


def spread(values: Any, like: Any, axis: int, block_size: int) -> Any:
    """Scales or zero points, in a shape that broadcasts to `like`."""
    if block_size:
        axis, xp = as_axis(axis, like.ndim), np if isinstance(values, np.ndarray) else lg
        return narrow(xp.repeat(values, block_size, axis=axis), axis, 0, like.shape[axis])
    if sizes.same(values.size, 1):
        return values.reshape(())
    return values.reshape(-1, *[1] * (like.ndim - 1 - as_axis(axis, like.ndim)))


def saturated(x: Array, zero: Array | int, dtype: DType) -> Array:
    bounds = lg.iinfo(dtype)
    whole = lg.round(widened(x)) + zero
    # NaN becomes the least value, as in ONNX Runtime.
    return lg.where(whole > bounds.min, lg.minimum(whole, bounds.max), bounds.min).astype(dtype)


@op(
    "QuantizeLinear",
    "com.microsoft.QuantizeLinear",
    precision="wide",
    limits="to integers of 8 bits or more",
)
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = as_dtype(output_dtype) if output_dtype else lg.uint8 if zero is None else zero.dtype
    exact = as_dtype(precision) if precision else scale.dtype
    quotient = x.astype(exact) / spread(scale.astype(exact), x, axis, block_size)
    return saturated(quotient, 0 if zero is None else spread(zero, x, axis, block_size), dtype)


@op(
    "DequantizeLinear",
    "com.microsoft.DequantizeLinear",
    precision="own",
    limits="4-bit and 8-bit floats and integers only as weights",
)
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    packs: bool = False,
) -> Value | Packed:
    """Weights that only matmuls read stay packed. Others are converted once."""
    given = [x, scale, *([] if zero is None else [zero])]
    known = all(isinstance(item, np.ndarray) for item in given)
    operands: list[Any] = given if known else list(map(to_array, given))
    dtype = as_dtype(output_dtype) if output_dtype else scale.dtype
    if packs and known and x.ndim == 2 and x.dtype in FORMATS and math.prod(x.shape) > SMALL:
        return _packed(dtype, as_axis(axis, 2), block_size, *operands)
    values, factors, *shifts = (item.astype(np.float32) for item in operands)
    for shift in shifts:
        values = values - spread(shift, x, axis, block_size)
    result = values * spread(factors, x, axis, block_size)
    return result.astype(dtype)  # type: ignore[no-any-return]


def _packed(
    dtype: DType, axis: int, block_size: int, x: Host, scale: Host, zero: Host | None = None
) -> Packed:
    along, across = (block_size, 1) if block_size else (1, x.shape[1 - axis])
    group = x.shape if scale.size == 1 else (across, along) if axis else (along, across)
    shape = tuple(-(-size // each) for size, each in zip(x.shape, group, strict=True))
    if scale.size != math.prod(shape) or (block_size and scale.size > 1 and scale.shape != shape):
        raise ValueError(f"its scales are {list(scale.shape)}, and its weights {list(x.shape)}")
    zero = np.zeros(shape, np.int8) if zero is None else zero.reshape(shape)
    return Packed(x, scale.reshape(shape), zero, (group[0], group[1]), dtype)


@op("DynamicQuantizeLinear", precision="wide")
def quantize_dynamically(x: Array) -> tuple[Array, ...]:
    some = lg.zeros((), x.dtype) if sizes.same(x.size, 0) else x
    low, high = lg.minimum(some.min(), 0), lg.maximum(some.max(), 0)
    scale = lg.where(high == low, 1, (high - low) / 255)
    zero = saturated(-low / scale, 0, lg.uint8)
    return saturated(x / scale, zero, lg.uint8), scale, zero


def _centred(x: Array, zero: Array | None, axis: int, dtype: DType = lg.float32) -> Array:
    if zero is None:
        return x.astype(dtype)
    return x.astype(dtype) - (zero if zero.ndim > 1 else spread(zero, x, axis, 0)).astype(dtype)


@op("MatMulInteger", precision="own")
def matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    k = a.shape[-1]
    dtype = lg.float32 if isinstance(k, int) else lg.float64
    x, y = _centred(a, a_zero, -2, dtype), _centred(b, b_zero, -1, dtype)
    if dtype == lg.float64 or k <= _EXACT_TERMS:
        return multiply(x, y).astype(lg.int32)
    limits.PIECES.check(k / _EXACT_TERMS)
    pieces = (slice(start, start + _EXACT_TERMS) for start in range(0, k, _EXACT_TERMS))
    first, *rest = (
        multiply(x[..., n], y[..., n, :] if y.ndim > 1 else y[n]).astype(lg.int32) for n in pieces
    )
    return sum(rest, first)


@op("ConvInteger", precision="own")
def conv_integer(
    x: Array,
    weight: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    **options: Any,
) -> Array:
    dtype = lg.float32 if sizes.provably(_EXACT_TERMS, math.prod(weight.shape[1:])) else lg.float64
    return conv(
        _centred(x, x_zero, 1, dtype), _centred(weight, w_zero, 0, dtype), **options
    ).astype(lg.int32)


def scale_along(scale: Array, like: Array, axis: int) -> Array:
    return widened(scale if scale.ndim > 1 else spread(scale, like, axis, 0))


@op("QLinearMatMul", precision="own")
def quantized_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    if is_float(a.dtype) or is_float(b.dtype):
        raise lg.DTypeError("the operands must be integers")
    sums = matmul_integer(a, b, a_zero, b_zero)
    factor = (
        scale_along(a_scale, sums, -2)
        * scale_along(b_scale, sums, -1)
        / scale_along(scale, sums, -1)
    )
    return saturated(sums * factor, scale_along(zero, sums, -1), zero.dtype)


@op("QLinearConv", precision="own")
def quantized_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weight: Array,
    w_scale: Array,
    w_zero: Array,
    scale: Array,
    zero: Array,
    bias: Array | None = None,
    **options: Any,
) -> Array:
    sums = conv_integer(x, weight, x_zero, w_zero, **options)
    sums = sums if bias is None else sums + spread(bias, sums, 1, 0)
    factor = (
        scale_along(x_scale, sums, 1) * scale_along(w_scale, sums, 1) / scale_along(scale, sums, 1)
    )
    return saturated(sums * factor, scale_along(zero, sums, 1), zero.dtype)
