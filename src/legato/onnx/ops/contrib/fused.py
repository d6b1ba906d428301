"""GELUs, and matmuls and convolutions with what ONNX Runtime has fused into them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato import Array, nn
from legato.onnx.importer.registry import op
from legato.onnx.importer.values import Value, to_array
from legato.onnx.ops.convolution import conv
from legato.onnx.ops.linalg import gemm, matmul

# Each takes the node's parameters in order, and has ONNX's defaults for them.
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "": lambda x: x,
    "Clip": lg.clip,
    "Elu": lambda x, alpha=1.0: nn.elu(x, alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: lg.clip(x * alpha + beta, 0, 1),
    "HardSwish": lambda x, alpha=1 / 6, beta=0.5: x * lg.clip(x * alpha + beta, 0, 1),
    "LeakyRelu": lambda x, alpha=0.01: nn.leaky_relu(x, alpha),
    "Relu": lambda x: nn.relu(x),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * nn.elu(x, alpha),
    "Sigmoid": nn.sigmoid,
    "Softplus": lambda x: nn.softplus(x),
    "Softsign": nn.softsign,
    "Tanh": lg.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: lg.where(x > alpha, x, 0),
}


def _activation(name: str) -> Callable[..., Array]:
    if name not in _ACTIVATIONS:
        raise ValueError(f"legato does not support its activation {name!r:.40}")
    return _ACTIVATIONS[name]


@op("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(x: Array, bias: Array | None = None) -> Array:
    return nn.gelu(x if bias is None else x + bias)


@op("com.microsoft.FastGelu")
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return nn.gelu(x if bias is None else x + bias, "tanh")


@op("com.microsoft.QuickGelu")
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return nn.silu(x) if alpha == 1 else x * nn.sigmoid(alpha * x)


def _transposed(x: Value, matrices: int, batch: int) -> Value:
    """`batch` moves the first axis to the rows, and `matrices` then swaps rows and columns."""
    order = list(range(x.ndim))
    if batch and x.ndim > 2:
        order = [*order[1:-1], 0, order[-1]]
    if matrices:
        order[-2:] = order[-2:][::-1]
    if order == sorted(order):
        return x
    return x.transpose(order) if isinstance(x, np.ndarray) else to_array(x).transpose(*order)


@op("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul", precision="weighted")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    x, y = to_array(_transposed(a, transA, transBatchA)), _transposed(b, transB, transBatchB)
    return matmul(x, y) if alpha == 1 else matmul(x, y) * alpha


@op("com.microsoft.FusedGemm", precision="weighted")
def fused_gemm(
    a: Array, b: Value, c: Array | None = None, *, activation: str = "", **options: Any
) -> Array:
    own = [name for name in options if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): options.pop(name) for name in own}
    return _activation(activation)(gemm(a, b, c, **options), **parameters)


@op("com.microsoft.FusedConv", precision="weighted")
def fused_conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **options: Any,
) -> Array:
    y = conv(x, weight, bias, **options)
    return _activation(activation)(y if residual is None else y + residual, *activation_params)
