"""Matmul: the primitive, `linear`, and the GEMM with an epilogue that the compiler makes."""

from __future__ import annotations

from typing import Any

import numpy as np

from legato._util.errors import DTypeError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import TensorType
from legato.ops.core import autocast, rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import broadcast_shapes, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import astype, promote, widen
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.pointwise import arithmetic
from legato.ops.reduce import reductions
from legato.ops.shape import views


def _infer(a: TensorType, b: TensorType, *, dtype: DType, tf32: bool) -> TensorType:
    if dtypes.kind(a.dtype) == "bool":
        raise DTypeError("matmul takes numbers, not booleans")
    require_shape("matmul", "the batch", b.shape[:-2], a.shape[:-2])
    message = (
        f"matmul: {a.shape[-1]} columns on the left do not match {b.shape[-2]} rows on the right"
    )
    require_equal(a.shape[-1], b.shape[-2], message)
    return TensorType((*a.shape[:-1], b.shape[-1]), dtype)


def _reference(a: HostArray, b: HostArray, *, dtype: DType, tf32: bool) -> Any:
    wide = dtypes.widened(a.dtype)
    return np.matmul(a.astype(wide, copy=False), b.astype(wide, copy=False))


def is_gemv(a: TensorType, b: TensorType) -> bool:
    """Whether one operand is a vector, so that no element of the other is used twice."""
    return dim.same(a.shape[-2], 1) or dim.same(b.shape[-1], 1)


def _expand(a: Array, b: Array, *, dtype: DType, tf32: bool) -> Array:
    if dtypes.is_half(a.dtype) and not is_gemv(a._type, b._type):
        return astype(bmm(widen(a), widen(b)), dtype)
    terms = widen(a)[..., :, None, :] * widen(b).mT[..., None, :, :]
    return astype(reductions.sum(terms, -1, dtype=terms.dtype), dtype)


def bmm(a: Array, b: Array, dtype: DType | None = None, *, tf32: bool = False) -> Array:
    """`a @ b` for arrays of one dtype and two axes or more. fp16 and bf16 may give float32."""
    dtype = dtype or a.dtype
    if a.ndim > 2 and b.ndim == 2:
        # One tall GEMM reads `b` once, where a batch of them would read it for each.
        tall = views.reshape(a, (dim.product(a.shape[:-1]), a.shape[-1]))
        return views.reshape(bmm(tall, b, dtype, tf32=tf32), (*a.shape[:-1], b.shape[-1]))
    batch = broadcast_shapes("matmul", a.shape[:-2], b.shape[:-2])
    a, b = (views.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return apply(matmul_p, a, b, dtype=dtype, tf32=tf32)


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix product, with NumPy's rules for vectors and batches."""
    return autocast.multiply(_matmul, *promote(x1, x2))


def _matmul(a: Array, b: Array, *, tf32: bool) -> Array:
    if not (a.ndim and b.ndim):
        raise ShapeError("matmul takes vectors and matrices, not scalars; use *")
    result = bmm(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, tf32=tf32)
    vectors = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    return views.squeeze(result, vectors) if vectors else result


def _transpose(cotangent: Array, a: Any, b: Any, *, dtype: DType, tf32: bool) -> list[Array | None]:
    narrow = astype(cotangent, a.dtype)
    if isinstance(a, TensorType):
        return [bmm(narrow, arithmetic.conjugate(b).mT, tf32=tf32), None]
    return [None, bmm(arithmetic.conjugate(a).mT, narrow, tf32=tf32)]


def _batch(at: rules.Batch, a: Array, b: Array, *, dtype: DType, tf32: bool) -> Array:
    if a.ndim == 2 and dim.same(b.shape[-1], 1):
        # One matrix times a batch of vectors is one GEMM.
        return bmm(b.mT, a.mT, dtype, tf32=tf32).mT
    return bmm(a, b, dtype, tf32=tf32)


#: [..., M, K] times [..., K, N], with equal batches, summed in float32 or wider.
matmul_p = Primitive(
    name="matmul",
    infer=_infer,
    reference=_reference,
    expansion=_expand,
    jvp=rules.bilinear,
    transpose=_transpose,
    batch=_batch,
    samples=[
        *(
            Sample(matmul, Given((FREE, 24), dtype), Given((24, 16), dtype))
            for dtype in dtypes.ARITHMETIC
            if dtypes.is_inexact(dtype) or dtype == dtypes.int32
        ),
        Sample(matmul, Given((FREE, 1, 9, 5)), Given((3, 5, 11))),
        Sample(lambda a, b: a.mT @ b.mT, Given((2, FREE, 13)), Given((2, 10, FREE))),
        Sample(lambda a, b: a[1:, 1:6] @ b[::2], Given((14, 9), dtypes.float16), Given((10, 3))),
        Sample(matmul, Given((FREE,)), Given((FREE,))),
        Sample(lambda a, b: a.mT @ b, Given((3, 100, 130)), Given((3, 100, 150))),
        Sample(lambda a, b: [a[:, 1] @ b, b.T @ a[:, :1]], Given((300, 2)), Given((300, 333))),
        Sample(matmul, Given((FREE, 1, 40), dtypes.float16), Given((FREE, 40, 8), dtypes.float16)),
        Sample(
            lambda x, w: x @ w.T,
            Given((1, 384), dtypes.float16),
            Given((FREE, 384), dtypes.float16),
        ),
        Sample(lambda x, w: x @ w.T, Given((3, 3076)), Given((50, 3076))),
        Sample(
            lambda x, w: x @ w.T, Given((8, 33), dtypes.bfloat16), Given((9, 33), dtypes.bfloat16)
        ),
    ],
)


def _gemm_sample(a: Array, b: Array, bias: Array, residual: Array) -> list[Array]:
    additions = ((bias, None), (bias, residual), (None, residual))
    return [gemm_p(a, b, *terms, tf32=False) for terms in additions]


@composite(
    samples=[
        Sample(_gemm_sample, *(Given(s, dtype) for s in ((FREE, 24), (24, 16), (16,), (FREE, 16))))
        for dtype in (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)
    ]
)
def gemm_p(a: Array, b: Array, bias: Array | None, residual: Array | None, *, tf32: bool) -> Array:
    """A GEMM with the epilogue that libraries can add. The compiler finds these."""
    result = bmm(a, b, dtypes.widened(a.dtype), tf32=tf32)
    for term in (bias, residual):
        result = result if term is None else result + term
    return astype(result, a.dtype)


def linear(input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`input @ weight.T + bias`, for `input` [..., in] and `weight` [out, in]."""
    operands = promote(input, weight) if bias is None else promote(input, weight, bias)
    return autocast.multiply(linear_p, *operands, *[None] * (bias is None))


@composite(
    samples=[
        Sample(linear, Given((FREE, 3, 16)), Given((5, 16)), Given((5,))),
        Sample(linear, Given((64,), dtypes.float16), Given((FREE, 64), dtypes.float16)),
    ],
    fixed_sizes=lambda x, weight, *bias, **params: weight.shape,
    batch=rules.leading(shared=1),
)
def linear_p(x: Array, weight: Array, bias: Array | None, *, tf32: bool) -> Array:
    require_rank("linear", "the weight", weight.shape, 2)
    outputs, inputs = weight.shape
    features = x.shape[-1] if x.ndim else 0
    message = f"linear: the input has {features} features but the weight expects {inputs}"
    require_equal(features, inputs, message)
    result = _matmul(x, weight.T, tf32=tf32)
    if bias is None:
        return result
    require_shape("linear", "the bias", bias.shape, (outputs,))
    return result + bias
