"""What ONNX Runtime's quantisers make of matmuls, and of the ops between them."""

from __future__ import annotations

import math
from typing import Any

import legato as lg
from legato import Array, nn
from legato.onnx.importer.graphs import DType, Node
from legato.onnx.importer.registry import op
from legato.onnx.importer.values import widened
from legato.onnx.ops import quantization
from legato.onnx.ops.contrib.norms import embed_layer_norm
from legato.onnx.ops.convolution import average_pool, max_pool
from legato.onnx.ops.quantization import matmul_integer, saturated, scale_along
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import as_axis


def _real(x: Array, scale: Array, zero: Array | None) -> Array:
    centred = x.astype(lg.float32) - (0 if zero is None else zero.reshape(()).astype(lg.float32))
    return centred * widened(scale).reshape(())


def _whole(x: Array, scale: Array, zero: Array | None, dtype: DType) -> Array:
    return saturated(x / widened(scale).reshape(()), 0 if zero is None else zero.reshape(()), dtype)


def _channels_first(x: Array, is_last: int) -> Array:
    return lg.moveaxis(x, -1, 1) if is_last else x


def _channels_back(x: Array, is_last: int) -> Array:
    return lg.moveaxis(x, 1, -1) if is_last else x


@op("com.microsoft.MatMulIntegerToFloat", precision="wide")
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    sums = matmul_integer(a, b, a_zero, b_zero)
    # The optimiser takes the scales from a `Mul` in either order, so both go by its broadcasting.
    y = sums * (scale_along(a_scale, sums, -1) * scale_along(b_scale, sums, -1))
    return (y if bias is None else y + bias).astype(a_scale.dtype)


@op("com.microsoft.DynamicQuantizeMatMul", precision="wide")
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    whole, scale, zero = quantization.quantize_dynamically(a)
    return matmul_integer_to_float(whole, b, scale, b_scale, zero, b_zero, bias)


@op("com.microsoft.QGemm", precision="own")
def quantized_gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    c: Array | None = None,
    scale: Array | None = None,
    zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    sums = sums if c is None else sums + sizes.stretchable(c, sums.shape)
    factor = alpha * scale_along(a_scale, sums, -2) * scale_along(b_scale, sums, -1)
    if scale is None:
        return sums * factor
    dtype = a.dtype if zero is None else zero.dtype
    return saturated(sums * (factor / scale), 0 if zero is None else zero, dtype)


@op("com.microsoft.QLinearConv", precision="own")
def quantized_conv(x: Array, *operands: Array, channels_last: int = 0, **options: Any) -> Array:
    y = quantization.quantized_conv(_channels_first(x, channels_last), *operands, **options)
    return _channels_back(y, channels_last)


@op("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", precision="own")
def quantized_arithmetic(
    a: Array,
    a_scale: Array,
    a_zero: Array | None,
    b: Array,
    b_scale: Array,
    b_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    node: Node,
) -> Array:
    x, y = sizes.broadcastable(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _whole(x + y if node.op.endswith("Add") else x * y, scale, zero, a.dtype)


@op("com.microsoft.QLinearSigmoid", precision="own")
def quantized_sigmoid(
    x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array | None = None
) -> Array:
    return _whole(nn.sigmoid(_real(x, x_scale, x_zero)), scale, zero, x.dtype)


@op("com.microsoft.QLinearLeakyRelu", precision="own")
def quantized_leaky_relu(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    alpha: float = 0.01,
) -> Array:
    return _whole(nn.leaky_relu(_real(x, x_scale, x_zero), alpha), scale, zero, x.dtype)


@op("com.microsoft.QLinearSoftmax", precision="own")
def quantized_softmax(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array,
    *,
    opset: int,
    axis: int = -1,
) -> Array:
    real, axis = _real(x, x_scale, x_zero), as_axis(axis, x.ndim)
    # Before opset 13, a softmax was over all the axes from `axis` on.
    rows = real if opset >= 13 else real.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    return _whole(nn.softmax(rows, axis).reshape(x.shape), scale, zero, x.dtype)


@op("com.microsoft.QLinearAveragePool", "com.microsoft.QLinearGlobalAveragePool", precision="own")
def quantized_average_pool(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    channels_last: int = 0,
    node: Node,
    **where: Any,
) -> Array:
    real = _channels_first(_real(x, x_scale, x_zero), channels_last)
    if "Global" in node.op:
        means = real.mean(tuple(range(2, x.ndim)), keepdims=True, **where)
    else:
        means = average_pool(real, **where)
    return _channels_back(_whole(means, scale, zero, x.dtype), channels_last)


@op("com.microsoft.NhwcMaxPool")
def channels_last_max_pool(x: Array, *, node: Node, **where: Any) -> Array:
    return lg.moveaxis(max_pool(lg.moveaxis(x, -1, 1), node=node, **where)[0], 1, -1)


@op("com.microsoft.QLinearConcat", precision="own")
def quantized_concat(scale: Array, zero: Array, *triples: Array, axis: int) -> Array:
    parts = [_real(*triples[n : n + 3]) for n in range(0, len(triples), 3)]
    return _whole(lg.concat(parts, axis=axis), scale, zero, zero.dtype)


@op("com.microsoft.QLinearWhere", precision="own")
def quantized_where(
    condition: Array,
    x: Array,
    x_scale: Array,
    x_zero: Array,
    y: Array,
    y_scale: Array,
    y_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    choices = _real(x, x_scale, x_zero), _real(y, y_scale, y_zero)
    return _whole(lg.where(*sizes.broadcastable(condition, *choices)), scale, zero, x.dtype)


@op("com.microsoft.QEmbedLayerNormalization", precision="own")
def quantized_embed_layer_norm(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None,
    *scales_and_zeros: Array,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    tables = words, positions, segments, gamma, beta
    triples = zip(tables, scales_and_zeros[:5], scales_and_zeros[5:], strict=True)
    real: list[Any] = [None if x is None else _real(x, scale, zero) for x, scale, zero in triples]
    real.append(mask)
    return embed_layer_norm(ids, segment_ids, *real, epsilon=epsilon)[:2]
