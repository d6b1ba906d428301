"""Matmuls and determinants."""

from __future__ import annotations

import numpy as np

import legato as lg
from legato import Array, nn
from legato.onnx.importer.packed import Packed
from legato.onnx.importer.registry import op
from legato.onnx.importer.values import Value, is_float, to_array, widened
from legato.onnx.shapes import sizes


def multiply(a: Array, b: Array) -> Array:
    """`a @ b`, with batch axes that broadcast as ONNX's do."""
    if min(a.ndim, b.ndim) > 2:
        a, b = (sizes.stretchable(x, (*y.shape[:-2], *x.shape[-2:])) for x, y in ((a, b), (b, a)))
    return a @ b


@op("MatMul", precision="weighted")
def matmul(a: Array, b: Value | Packed) -> Array:
    if isinstance(b, Packed):
        return b.T.linear(a)
    if isinstance(b, np.ndarray) and b.ndim == 2 and is_float(b.dtype):
        # A weight is laid out as the kernels for few rows want it.
        return nn.linear(a, to_array(b.T))
    return multiply(a, to_array(b))


@op("Gemm", precision="weighted")
def gemm(
    a: Array,
    b: Value | Packed,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    x = a.mT if transA and a.ndim > 1 else a
    weight: Array | Packed
    if isinstance(b, Packed):
        weight = b if transB else b.T
    else:
        weight = (
            to_array(b) if transB else to_array(b.T) if isinstance(b, np.ndarray) else to_array(b).T
        )
    c = c if beta else None
    if (
        alpha == beta == 1
        and is_float(x.dtype)
        and (c is None or sizes.same_shape(c.shape, weight.shape[:1]))
    ):
        return weight.linear(x, c) if isinstance(weight, Packed) else nn.linear(x, weight, c)
    y = _scaled(widened(weight.linear(x) if isinstance(weight, Packed) else x @ weight.T), alpha)
    return (y if c is None else y + _scaled(widened(sizes.stretchable(c, y.shape)), beta)).astype(
        x.dtype
    )


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else (x if is_float(x.dtype) else x.astype(lg.float64)) * factor


@op("Einsum", precision="weighted")
def einsum(*operands: Array, equation: str) -> Array:
    return lg.einsum(equation.replace(" ", ""), *operands).astype(operands[0].dtype)


@op("Det", precision="wide")
def determinant(x: Array) -> Array:
    """Elimination with partial pivoting, a column at a time."""
    rows = lg.arange(x.shape[-1])

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, total = state
        best = lg.where(rows >= k, abs(a[..., k]), -1).argmax(-1, keepdims=True)
        order = lg.where(rows == k, best, lg.where(rows == best, k, rows))
        a = lg.take_along_axis(a, lg.broadcast_to(order[..., None], a.shape), axis=-2)
        pivot = a[..., k, k]
        factors = lg.where((rows > k) & (pivot[..., None] != 0), a[..., k] / pivot[..., None], 0)
        total = total * lg.where(best[..., 0] == k, pivot, -pivot)
        return a - factors[..., None] * a[..., k, :][..., None, :], total

    start = widened(x), lg.ones(x.shape[:-2], widened(x).dtype)
    return lg.fori_loop(0, x.shape[-1], eliminate, start)[1].astype(x.dtype)
