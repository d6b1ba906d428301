"""Scaled dot-product attention, and the ops for which a GPU has FlashAttention kernels.

The definitions here store the scores. They are the kernels' fallback, and their test.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from legato._util.errors import DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least, require_equal
from legato.ir.graph import TensorType
from legato.ops.core import autocast, rules
from legato.ops.core.apply import composite, listed, with_absent
from legato.ops.core.arguments import (
    as_float,
    as_int,
    broadcast_shapes,
    require_rank,
    require_shape,
)
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, asarray, astype, promote, together, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg import matmul
from legato.ops.nn import softmax
from legato.ops.pointwise import arithmetic
from legato.ops.pointwise.logic import isfinite, where
from legato.ops.pointwise.transcendental import exp, log, rsqrt
from legato.ops.reduce import reductions
from legato.ops.shape import views
from legato.ops.shape.creation import arange, zeros

_NO_KEY = 2**31 - 1


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    kv_length: ArrayLike | None = None,
    window: int | None = None,
) -> Array:
    """`softmax(q @ k.mT * scale) @ v`, for arrays [B, H, T, D]. `k` and `v` may have fewer heads.

    A boolean `mask` is true for unmasked keys, and a float one is added to the scores; it
    broadcasts to [B, H, queries, keys]. `kv_length`, a scalar or [B] on the device, says how many
    keys are live. `causal` aligns the last query with the last live key, where PyTorch aligns the
    first with the first. With `window`, a query attends only to keys fewer than that many positions
    from its own. `scale` defaults to `D ** -0.5`.

    A query with every key masked gives zeros. A NaN in a key or a value spoils only the queries
    that attend to it. A float mask's minus infinity masks the value alone, as it is added to the
    key's score. FlashAttention is about a hundred times slower where it has to leave such a value
    out, so clear padding or give `kv_length`. Gradients are PyTorch's, in which a masked NaN
    spreads, but for those beyond `kv_length`.

    From sm_80, fp16 and bf16 with a D that is a multiple of 8 up to 256 get FlashAttention, forward
    and backward, and heads may be strided views of one matmul. The scores are stored for float32
    with more than 4 queries, for the gradient of a float mask, in forward mode, and on the CPU. On
    a GPU with 99 KiB of shared memory, so are those of the gradient for a D over 192.
    """
    query, key, value, *rest = together(*promote(q, k, v, inexact=True), mask, kv_length)
    return autocast.multiply(
        lambda *qkv, **params: attention_p(*qkv, *rest, **params),
        as_real("attention", query),
        key,
        value,
        causal=bool(causal),
        scale=None if scale is None else as_float("attention", "scale", scale),
        window=None if window is None else as_int("attention", "window", window, 1),
    )


def _check(q: Array, k: Array, v: Array, mask: Array | None, kv_length: Array | None) -> None:
    for what, x in (("q", q), ("k", k), ("v", v)):
        require_rank("attention", what, x.shape, 4)
    batch, heads, _, head_dim = q.shape
    require_shape("attention", "k", k.shape, (batch, *k.shape[1:3], head_dim))
    require_shape("attention", "v", v.shape, (*k.shape[:3], v.shape[3]))
    message = f"attention: {heads} query heads do not split among {k.shape[1]} key heads"
    require_at_least(k.shape[1], 1, message)
    require_equal(heads % k.shape[1], 0, message)
    if mask is not None and dtypes.kind(mask.dtype) not in ("bool", "float"):
        raise DTypeError(f"attention: the mask must be boolean or float, not {mask.dtype}")
    if mask is not None:
        scores = (*q.shape[:3], k.shape[2])
        joint = broadcast_shapes("attention's mask and scores", mask.shape, scores)
        require_shape("attention", "the mask, once broadcast,", joint, scores)
    if kv_length is not None:
        if dtypes.kind(kv_length.dtype) != "int":
            raise DTypeError(f"attention: kv_length must be an integer, not {kv_length.dtype}")
        require_shape("attention", "kv_length", kv_length.shape, (batch,) * min(kv_length.ndim, 1))


def _samples(queries: int, keys: int, head_dim: int, dtype: dtypes.DType) -> list[Sample]:
    qkv = [
        Given((2, heads, t, head_dim), dtype) for heads, t in ((4, queries), (2, keys), (2, keys))
    ]
    return [
        Sample(attention, *qkv),
        Sample(
            lambda q, k, v, n: attention(q, k, v, causal=True, kv_length=n, window=4),
            *qkv,
            Given((2,), dtypes.int32, 0, keys),
        ),
        *(
            Sample(
                lambda q, k, v, m: attention(q, k, v, mask=m, scale=0.3),
                *qkv,
                Given((2, 1, queries, keys), kind),
            )
            for kind in (dtypes.bool_, dtypes.float32)
        ),
    ]


def _batch(at: rules.Batch, *operands: Array, absent: tuple[int, ...] = (), **params: Any) -> Any:
    size, batch = at.spread[0].shape[:2]
    q, k, v, mask, length, *rest = with_absent(at.spread, absent)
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


def _fixed_sizes(
    q: TensorType, k: TensorType, v: TensorType, *rest: object, **params: object
) -> dim.Shape:
    return (*q.shape[1::2], *k.shape[1::2], *v.shape[3:])


def _live(k: Array, kv_length: Array | None) -> Array:
    """How many keys are live, in a shape that broadcasts with the scores."""
    if kv_length is None:
        return asarray(k.shape[2])
    live = arithmetic.minimum(astype(kv_length, dtypes.int64), k.shape[2])
    return live.reshape(*live.shape, 1, 1, 1)


def _cleared(x: Array, kv_length: Array | None) -> Array:
    """Keys or values with zeros beyond the live ones, where a NaN would survive a weight of 0."""
    return (
        x if kv_length is None else where(arange(x.shape[2])[:, None] < _live(x, kv_length), x, 0)
    )


def _stacked(x: Array, k: Array) -> Array:
    """The heads that share a key head as more rows of one matmul."""
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, k.shape[1], heads // k.shape[1] * rows, columns)


def _times(x: Array, y: Array, dtype: dtypes.DType, tf32: bool) -> Array:
    """`x @ y`, for an `x` with the heads of the queries and a `y` with those of the keys."""
    return matmul.bmm(_stacked(x, y), y, dtype, tf32=tf32).reshape(*x.shape[:3], y.shape[3])


def _scale(q: Array, scale: float | None) -> Array | float:
    return (
        rsqrt(asarray(dim.maximum(q.shape[3], 1), dtypes.widened(q.dtype)))
        if scale is None
        else scale
    )


def _positions(q: Array, k: Array, kv_length: Array | None) -> Array:
    """Where each query stands among the keys, as a column."""
    positions: Array = arange(q.shape[2])[:, None] + (_live(k, kv_length) - q.shape[2])
    return positions


def _unmasked(
    q: Array,
    k: Array,
    mask: Array | None,
    kv_length: Array | None,
    causal: bool,
    window: int | None,
) -> list[Array]:
    """What must all hold for a key to be unmasked. Each broadcasts to the scores."""
    keys = arange(k.shape[2])
    unmasked = [] if kv_length is None else [keys < _live(k, kv_length)]
    behind = _positions(q, k, kv_length) - keys
    if causal:
        unmasked.append(behind >= 0)
    if window is not None:
        unmasked.append(abs(behind) < window)
    if mask is not None and mask.dtype == dtypes.bool_:
        unmasked.append(mask)
    return unmasked


def _scores(
    q: Array,
    k: Array,
    mask: Array | None,
    kv_length: Array | None,
    *,
    causal: bool,
    scale: float | None,
    window: int | None,
    tf32: bool,
) -> Array:
    """[B, H, queries, keys], with minus infinity where a key is masked."""
    scores = _times(q, _cleared(k, kv_length).mT, dtypes.widened(q.dtype), tf32) * _scale(q, scale)
    if mask is not None and mask.dtype != dtypes.bool_:
        scores = scores + astype(views.broadcast_to(mask, scores.shape), scores.dtype)
    unmasked = _unmasked(q, k, mask, kv_length, causal, window)
    return (
        where(functools.reduce(operator.and_, unmasked), scores, -math.inf) if unmasked else scores
    )


def _weighted_values(
    weights: Array,
    v: Array,
    mask: Array | None,
    kv_length: Array | None,
    *,
    causal: bool,
    scale: float | None,
    window: int | None,
    tf32: bool,
) -> Array:
    """`weights @ v`, where a value that is not finite reaches only queries that attend to it.

    A weight of 0 would not stop it, so it is left out of the matmul and put back afterwards. To
    save a second matmul, a query that attends to one gets those of the keys before that one too.
    """
    (batch, heads, queries, _), v = weights.shape, _cleared(v, kv_length)
    only_causal = mask is None and window is None
    if only_causal and (not causal or dim.at_least(1, queries)):
        return _times(weights, v, v.dtype, tf32)

    def for_each_head(x: Array) -> Array:
        """[B, key heads, n] as [B, H, 1, n]."""
        shape = (batch, x.shape[1], heads // x.shape[1], x.shape[2])
        return views.broadcast_to(x[:, :, None], shape).reshape(batch, heads, 1, x.shape[2])

    finite, keys = isfinite(v), arange(v.shape[2], dtype=dtypes.int32)
    last = _positions(weights, v, kv_length)
    if not only_causal:
        unmasked = _unmasked(weights, v, mask, kv_length, causal, window)
        unmasked += [] if mask is None or mask.dtype == dtypes.bool_ else [mask != -math.inf]
        met = functools.reduce(operator.and_, unmasked, for_each_head(~reductions.all(finite, -1)))
        last = reductions.reduce("max", where(met, keys, -1), -1, keepdims=True)
    first = reductions.reduce("min", where(finite, _NO_KEY, keys[:, None]), -2)
    left_out = reductions.sum(where(finite, 0, v), -2)
    clean = _times(weights, where(finite, v, 0), v.dtype, tf32)
    return where(last >= for_each_head(first), clean + for_each_head(left_out), clean)


_PLAIN = {"causal": True, "scale": None, "window": None, "tf32": False}
_QKV = [Given((1, heads, FREE, 8), dtypes.float16) for heads in (2, 1, 1)]


def _forward_sample(*qkv: Array) -> list[Array]:
    """The row max has no derivative, so only its sum with the other residual can be checked."""
    result, row_max, log_row_sum = attention_forward_p.many(*qkv, None, None, **_PLAIN)
    return [result, astype(row_max + log_row_sum, result.dtype)]


@composite(samples=[Sample(_forward_sample, *_QKV)], batch=_batch, fixed_sizes=_fixed_sizes)
def attention_forward_p(
    q: Array, k: Array, v: Array, mask: Array | None, kv_length: Array | None, **params: Any
) -> list[Array]:
    """The result and, for each query, the max of its scores and the log-sum-exp of what is left.

    FlashAttention keeps their sum, the LSE, in which a huge max would swallow the other.
    """
    _check(q, k, v, mask, kv_length)
    scores = _scores(q, k, mask, kv_length, **params)
    row_max = softmax.row_max(scores, -1)
    row_max = where(row_max == -math.inf, 0, row_max)
    weights = exp(scores - row_max)
    row_sum = reductions.sum(weights, -1, keepdims=True)
    row_sum = where(row_sum == 0, 1, row_sum)
    weights = astype(weights * (1 / row_sum), q.dtype)
    result = _weighted_values(weights, v, mask, kv_length, **params)
    return [result, row_max.reshape(q.shape[:3]), log(row_sum).reshape(q.shape[:3])]


def _backward_sample(cotangent: Array, *qkv: Array) -> Any:
    residuals = attention_forward_p.many(*qkv, None, None, **_PLAIN)
    return attention_backward_p.many(cotangent, *residuals, *qkv, None, None, **_PLAIN)


_BACKWARD = [Sample(_backward_sample, _QKV[0], *_QKV)]


@composite(samples=_BACKWARD, batch=_batch, fixed_sizes=_fixed_sizes)
def attention_gradient_p(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    kv_length: Array | None,
    cotangent: Array,
    row_max: Array,
    log_row_sum: Array,
    mean: Array,
    *,
    of: str,
    **params: Any,
) -> list[Array]:
    """The cotangent of the "queries", of the "keys" and values, or of the "scores".

    `mean` is FlashAttention's D: for each query, the weighted mean of its weights' cotangents.
    """
    wide, tf32, scale = row_max.dtype, params["tf32"], _scale(q, params["scale"])
    scores = _scores(q, k, mask, kv_length, **params)
    weights = exp(scores - row_max[..., None] - log_row_sum[..., None])
    of_scores = weights * (
        _times(cotangent, _cleared(v, kv_length).mT, wide, tf32) - mean[..., None]
    )
    if of == "scores":
        return [of_scores]
    weights, of_scores = astype(weights, q.dtype), astype(of_scores, q.dtype)
    if of == "queries":
        return [astype(_times(of_scores, _cleared(k, kv_length), wide, tf32) * scale, q.dtype)]
    of_k, of_v = (
        matmul.bmm(_stacked(x, k).mT, _stacked(y, k), dtype, tf32=tf32)
        for x, y, dtype in ((of_scores, q, wide), (weights, cotangent, q.dtype))
    )
    return [astype(of_k * scale, q.dtype), of_v]


@composite(samples=_BACKWARD)
def attention_backward_p(
    cotangent: Array,
    result: Array,
    row_max: Array,
    log_row_sum: Array,
    *operands: Any,
    **params: Any,
) -> list[Array]:
    mean = reductions.sum(widen(cotangent) * widen(result), -1)

    def gradient(of: str) -> Sequence[Array]:
        known = (*operands, cotangent, row_max, log_row_sum, mean)
        return attention_gradient_p.many(*known, of=of, **params)

    def of_other(x: Array) -> Array:
        if not dtypes.is_inexact(x.dtype):
            return zeros(x.shape, x.dtype)
        return astype(reductions.unbroadcast(gradient("scores")[0], x.shape), x.dtype)

    others = [of_other(x) for x in operands[3:] if x is not None]
    return [*gradient("queries"), *gradient("keys"), *others]


@composite(
    samples=[
        *_samples(1, 700, 64, dtypes.float16)[:2],
        *_samples(3, FREE, 16, dtypes.float32),
        *_samples(FREE, 12, 8, dtypes.bfloat16)[1:],
    ],
    fixed_sizes=_fixed_sizes,
    forward=attention_forward_p,
    backward=attention_backward_p,
    keeps_result=True,
    batch=_batch,
)
def attention_p(*operands: Array | None, **params: Any) -> Array:
    return attention_forward_p(*operands, **params)
