"""The ops for which a GPU has FlashAttention kernels. All take `definition.Operands`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from legato.ir import dim, dtypes
from legato.ir.graph import TensorType
from legato.ops.core import rules
from legato.ops.core.apply import composite, listed, with_absent
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg import matmul
from legato.ops.nn import softmax
from legato.ops.nn.attention.definition import (
    Attention,
    Operands,
    check,
    paged,
    stacked,
    unpaged,
    within_window,
)
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import exp, log
from legato.ops.reduce import reductions
from legato.ops.shape import views
from legato.ops.shape.creation import zeros

#: Where a gradient has its cotangent, row max, log of the row sum and mean, among the `Operands`.
GRADIENT_OPERANDS = slice(5, 9)
PLAIN = {"causal": True, "scale": None, "window": None, "tf32": False}
QKV = [Given((1, heads, FREE, 8), dtypes.float16) for heads in (2, 1, 1)]


def _sample(*operands: Array | None, **params: Any) -> Array:
    return attention_p(*Operands(*operands).listed(), **{**PLAIN, "causal": False, **params})


def _samples(queries: int, keys: int, head_dim: int, dtype: dtypes.DType) -> list[Sample]:
    qkv = [
        Given((2, heads, t, head_dim), dtype) for heads, t in ((4, queries), (2, keys), (2, keys))
    ]
    return [
        Sample(_sample, *qkv),
        Sample(
            lambda q, k, v, n: _sample(q, k, v, None, n, causal=True, window=4),
            *qkv,
            Given((2,), dtypes.int32, 0, keys),
        ),
        *(
            Sample(lambda *x: _sample(*x, scale=0.3), *qkv, Given((2, 1, queries, keys), kind))
            for kind in (dtypes.bool_, dtypes.float32)
        ),
    ]


def _packed_sample(q: Array, k: Array, v: Array, length: Array, key: Array, table: Array) -> Array:
    bounds = views.stack([asarray(n, dtypes.int64) for n in (0, 3, q.shape[2])])
    return _sample(q, k, v, None, length, key, bounds, None, table, causal=True, dropout=0.25)


_PACKED = Sample(
    _packed_sample,
    QKV[0],
    *[Given((5, 1, 4, 8), dtypes.float16)] * 2,
    Given((2,), dtypes.int32, 6, 12),
    Given((2,), dtypes.uint32, 0, 99),
    Given((2, 3), dtypes.int32, 0, 4),
)


def _batch(at: rules.Batch, *operands: Array, absent: tuple[int, ...] = (), **params: Any) -> Any:
    size, batch = at.spread[0].shape[:2]
    q, k, v, mask, length, *rest = with_absent(at.spread, absent)
    # Sequences are numbered for dropout, packing and pages, and a larger batch would change that.
    if rest[4 * ("of" in params) :]:
        return NotImplemented
    if mask is not None:
        mask = mask.reshape(size, *[1] * (5 - mask.ndim), *mask.shape[1:])
    if length is not None and length.ndim == 1:
        length = length[:, None]
    rows = (
        views.broadcast_to(x, (size, batch, *x.shape[2:]))
        for x in (q, k, v, mask, length, *rest)
        if x is not None
    )
    results = listed(at.again(*(x.reshape(size * batch, *x.shape[2:]) for x in rows)))
    return [result.reshape(size, batch, *result.shape[1:]) for result in results]


def _fixed_sizes(*operands: TensorType, absent: tuple[int, ...] = (), **params: Any) -> dim.Shape:
    q, k, v, *rest = with_absent(operands, absent)
    is_paged = "of" not in params and Operands(q, k, v, *rest).page_table is not None
    return (*q.shape[1::2], *k.shape[1::2], *v.shape[3:], *k.shape[2 : 2 + is_paged])


def _forward_sample(*qkv: Array) -> list[Array]:
    """The row max has no derivative, so only its sum with the other residual can be checked."""
    result, row_max, log_row_sum = attention_forward_p.many(*qkv, None, None, **PLAIN)
    return [result, astype(row_max + log_row_sum, result.dtype)]


@composite(samples=[Sample(_forward_sample, *QKV)], batch=_batch, fixed_sizes=_fixed_sizes)
def attention_forward_p(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    kv_length: Array | None,
    *rest: Array | None,
    **params: Any,
) -> list[Array]:
    """The result and, for each query, the max of its scores and the log-sum-exp of what is left.

    FlashAttention keeps their sum, the LSE, in which a huge max would swallow the other.
    """
    operands = Operands(q, k, v, mask, kv_length, *rest)
    check(operands)
    operands = within_window(operands, params["window"], params.get("dropout", 0))
    steps = Attention(unpaged(operands), **params)
    scores = steps.scores()
    row_max = softmax.row_max(scores, -1)
    row_max = where(row_max == -math.inf, 0, row_max)
    weights = exp(scores - row_max)
    row_sum = reductions.sum(weights, -1, keepdims=True)
    row_sum = where(row_sum == 0, 1, row_sum)
    result = steps.weighted_values(astype(steps.dropped(weights * (1 / row_sum)), q.dtype))
    return [result, row_max.reshape(q.shape[:3]), log(row_sum).reshape(q.shape[:3])]


def _backward_sample(cotangent: Array, *qkv: Array) -> Any:
    residuals = attention_forward_p.many(*qkv, None, None, **PLAIN)
    return attention_backward_p.many(cotangent, *residuals, *qkv, None, None, **PLAIN)


_BACKWARD = [Sample(_backward_sample, QKV[0], *QKV)]


@composite(samples=_BACKWARD, batch=_batch, fixed_sizes=_fixed_sizes)
def attention_gradient_p(
    *operands: Any, of: str, finds_mean: bool = False, **params: Any
) -> list[Array]:
    """The cotangent of the "queries", of the "keys" and values, or of the "scores".

    `mean` is FlashAttention's D: for each query, the weighted mean of its weights' cotangents. With
    `finds_mean`, attention's result is given in its place, and it follows the queries' cotangent.
    """
    others = list(operands)
    cotangent, row_max, log_row_sum, mean = others[GRADIENT_OPERANDS]
    del others[GRADIENT_OPERANDS]
    mean = reductions.sum(widen(cotangent) * widen(mean), -1) if finds_mean else mean
    steps, (q, k, v), wide = Attention(Operands(*others), **params), others[:3], row_max.dtype
    weights = exp(steps.scores() - row_max[..., None] - log_row_sum[..., None])
    of_weights = steps.dropped(steps.times(cotangent, steps.cleared(v).mT, wide))
    of_scores = weights * (of_weights - mean[..., None])
    if of == "scores":
        return [of_scores]
    of_scores = astype(of_scores, q.dtype)
    if of == "queries":
        of_q = astype(steps.times(of_scores, steps.cleared(k), wide) * steps.factor, q.dtype)
        return [of_q, mean] if finds_mean else [of_q]
    weights = astype(steps.dropped(weights), q.dtype)
    of_k, of_v = (
        matmul.bmm(stacked(x, k).mT, stacked(y, k), dtype, tf32=steps.tf32)
        for x, y, dtype in ((of_scores, q, wide), (weights, cotangent, q.dtype))
    )
    return [astype(of_k * steps.factor, q.dtype), of_v]


@composite(samples=_BACKWARD)
def attention_backward_p(
    cotangent: Array,
    result: Array,
    row_max: Array,
    log_row_sum: Array,
    *operands: Any,
    **params: Any,
) -> list[Array]:
    given = Operands(*operands)
    known, place = unpaged(given).listed(), GRADIENT_OPERANDS.start

    def gradient(mean: Array, **options: Any) -> Sequence[Array]:
        own = cotangent, row_max, log_row_sum, mean
        return attention_gradient_p.many(*known[:place], *own, *known[place:], **options, **params)

    of_q, mean = gradient(result, of="queries", finds_mean=True)

    def of_other(x: Array) -> Array:
        if not dtypes.is_inexact(x.dtype):
            return zeros(x.shape, x.dtype)
        return astype(reductions.unbroadcast(gradient(mean, of="scores")[0], x.shape), x.dtype)

    of_kv = [x if given.page_table is None else paged(x, given) for x in gradient(mean, of="keys")]
    return [of_q, *of_kv, *(of_other(x) for x in operands[3:] if x is not None)]


@composite(
    samples=[
        *_samples(1, 700, 64, dtypes.float16)[:2],
        *_samples(3, FREE, 16, dtypes.float32),
        *_samples(FREE, 12, 8, dtypes.bfloat16)[1:],
        _PACKED,
    ],
    fixed_sizes=_fixed_sizes,
    forward=attention_forward_p,
    backward=attention_backward_p,
    keeps_result=True,
    batch=_batch,
)
def attention_p(*operands: Array | None, **params: Any) -> Array:
    return attention_forward_p(*operands, **params)
