"""Scaled dot-product attention."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least, require_equal
from legato.ir.errors import DTypeError
from legato.ir.graph import TensorType
from legato.ops import arithmetic, linalg, precision, reductions, rules, views
from legato.ops.arguments import as_int, require_rank, require_shape
from legato.ops.array import Array, ArrayLike
from legato.ops.conversion import as_real, asarray, astype, promote, together
from legato.ops.core import composite, with_absent
from legato.ops.creation import arange
from legato.ops.definition import FREE, Given, Sample
from legato.ops.logic import where
from legato.ops.softmax import row_peak
from legato.ops.transcendental import exp, rsqrt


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

    A boolean `mask` is true where a key is seen, and a float one is added to the scores; it
    broadcasts to [B, H, queries, keys]. `kv_length`, a scalar or [B], says how many keys are live;
    what lies beyond them has no effect. `causal` aligns the last query with the last live key. With
    `window`, a query sees only keys fewer than that many positions from its own. A query that sees
    no key gives zeros. `scale` defaults to `D ** -0.5`.
    """
    query, key, value, *rest = together(*promote(q, k, v, inexact=True), mask, kv_length)
    return precision.multiply(
        lambda *qkv, **params: attention_p(*qkv, *rest, **params),
        as_real("attention", query),
        key,
        value,
        causal=bool(causal),
        scale=None if scale is None else float(scale),
        window=None if window is None else as_int("attention", "window", window, 1),
    )


def _check(q: Array, k: Array, v: Array, mask: Array | None, kv_length: Array | None) -> None:
    for what, x in (("q", q), ("k", k), ("v", v)):
        require_rank("attention", what, x.shape, 4)
    batch, heads, _, depth = q.shape
    require_shape("attention", "k", k.shape, (batch, *k.shape[1:3], depth))
    require_shape("attention", "v", v.shape, (*k.shape[:3], v.shape[3]))
    message = f"attention: {heads} query heads do not split among {k.shape[1]} key heads"
    require_at_least(k.shape[1], 1, message)
    require_equal(heads % k.shape[1], 0, message)
    if mask is not None and dtypes.kind(mask.dtype) not in ("bool", "float"):
        raise DTypeError(f"attention: the mask must be boolean or float, not {mask.dtype}")
    if kv_length is not None:
        if dtypes.kind(kv_length.dtype) != "int":
            raise DTypeError(f"attention: kv_length must be an integer, not {kv_length.dtype}")
        require_shape("attention", "kv_length", kv_length.shape, (batch,) * min(kv_length.ndim, 1))


def _samples(queries: int, keys: int, depth: int, dtype: dtypes.DType) -> list[Sample]:
    qkv = [Given((2, heads, t, depth), dtype) for heads, t in ((4, queries), (2, keys), (2, keys))]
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
    q, k, v, mask, length = with_absent(at.spread, absent)
    if mask is not None:
        mask = mask.reshape(size, *[1] * (5 - mask.ndim), *mask.shape[1:])
    if length is not None and length.ndim == 1:
        length = length[:, None]
    rows = (
        views.broadcast_to(x, (size, batch, *x.shape[2:]))
        for x in (q, k, v, mask, length)
        if x is not None
    )
    result = at.again(*(x.reshape(size * batch, *x.shape[2:]) for x in rows))
    return result.reshape(size, batch, *result.shape[1:])


def _fixed_sizes(
    q: TensorType, k: TensorType, v: TensorType, *rest: object, **params: object
) -> dim.Shape:
    return (*q.shape[1::2], *k.shape[1::2], *v.shape[3:])


@composite(
    samples=[
        *_samples(1, 700, 64, dtypes.float16),
        *_samples(3, FREE, 16, dtypes.float32),
        *_samples(FREE, 12, 6, dtypes.bfloat16),
    ],
    fixed_sizes=_fixed_sizes,
    batch=_batch,
)
def attention_p(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    kv_length: Array | None,
    *,
    causal: bool,
    scale: float | None,
    window: int | None,
    tf32: bool,
) -> Array:
    _check(q, k, v, mask, kv_length)
    batch, heads, queries, depth = q.shape
    groups, keys = k.shape[1:3]
    wide = dtypes.widened(q.dtype)
    shape = (batch, heads, queries, keys)
    # The heads that share a key head are more rows of one product.
    stacked = (batch, groups, heads // groups * queries)
    scores = linalg.product(q.reshape(*stacked, depth), k.mT, wide, tf32=tf32).reshape(shape)
    scores = scores * (rsqrt(asarray(depth, wide)) if scale is None else scale)

    seen = []
    live = asarray(keys)
    if kv_length is not None:
        live = arithmetic.minimum(astype(kv_length, dtypes.int64), keys)
        live = live.reshape(*live.shape, 1, 1, 1)
        seen.append(arange(keys) < live)
        v = where(arange(keys)[:, None] < live, v, 0)
    behind = arange(queries)[:, None] + (live - queries) - arange(keys)
    if causal:
        seen.append(behind >= 0)
    if window is not None:
        seen.append(abs(behind) < window)
    if mask is not None and mask.dtype == dtypes.bool_:
        seen.append(views.broadcast_to(mask, shape))
    elif mask is not None:
        scores = scores + astype(views.broadcast_to(mask, shape), wide)
    if seen:
        scores = where(functools.reduce(operator.and_, seen), scores, -math.inf)

    peak = row_peak(scores, -1)
    weights = exp(scores - where(peak == -math.inf, 0, peak))
    total = reductions.sum(weights, -1, keepdims=True)
    weights = astype(weights * (1 / where(total == 0, 1, total)), q.dtype)
    result = linalg.product(weights.reshape(*stacked, keys), v, tf32=tf32)
    return result.reshape(*shape[:3], v.shape[3])
