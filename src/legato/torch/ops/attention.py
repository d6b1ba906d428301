"""Scaled dot-product attention."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import legato as lg
from legato import Array, extend, nn
from legato.torch.lowering.interpreter import Site, cast, is_one, widen
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import same

# The kind of mask that is [batch, keys].
_KEY_PADDING = 1


@lowers("scaled_dot_product_attention")
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    chance: float,
    causal: bool,
    *,
    scale: float | None,
    site: Site,
) -> Array:
    *qkv, mask = _operands(site.shape, causal, q, k, v, mask)
    options = _options(qkv[0], qkv[1], chance, causal, scale, site.key() if chance else None)
    return nn.attention(*qkv, mask=mask, **options).reshape(site.shape)


def attention_forward(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    chance: float,
    causal: bool,
    scale: float | None,
    enable_gqa: bool,
    seed: Array | None,
    *,
    site: Site,
) -> list[Array]:
    """The result, and what `attention_backward` needs so as not to run the forward again."""
    *qkv, mask = _operands(site.shape, causal, q, k, v, mask)
    key = None if seed is None else lg.random.key(seed)
    options = _options(qkv[0], qkv[1], chance, causal, scale, key)
    result, *statistics = extend.attention_forward(*qkv, mask=mask, **options)
    return [result.reshape(site.shape), *(x.reshape(site.shape[:-1]) for x in statistics)]


def attention_backward(
    cotangent: Array, kept: Sequence[Array], needed: Sequence[bool], *values: Any
) -> list[Array]:
    """`values` are the arguments of `attention_forward`, and `needed` goes by their arrays."""
    *arrays, chance, causal, scale, _, seed = values
    given = [x for x in arrays if x is not None and x.dtype != lg.bool]

    def operands(*varied: Array) -> list[Array]:
        return _operands(cotangent.shape, causal, *varied, *arrays[len(given) :])

    *qkv, mask = operands(*given)
    key = None if seed is None else lg.random.key(seed)
    options = _options(qkv[0], qkv[1], chance, causal, scale, key)
    rows = qkv[0].shape[:3]
    of_result, result = (x.reshape(*rows, x.shape[-1]) for x in (cotangent, kept[0]))
    statistics = (x.reshape(rows) for x in kept[1:])
    found = extend.attention_backward(of_result, [result, *statistics], *qkv, mask=mask, **options)
    _, pull_back = lg.vjp(lambda *varied: operands(*varied)[: len(given)], *given)
    return list(itertools.compress(pull_back(found[: len(given)]), needed))


def _operands(
    shape: Sequence[Any], causal: bool, q: Array, k: Array, v: Array, mask: Array | None
) -> list[Any]:
    """As `nn.attention` takes them, for a result of `shape`."""
    *outer, queries, _ = shape
    batch, heads = [1, *outer[:-1]], outer[-1] if outer else 1

    def in_heads(x: Array, *, whole_batch: bool = True) -> Array:
        """[batch, heads, rows, columns], from any rank."""
        x = x.reshape((1,) * (len(batch) + 3 - x.ndim) + x.shape)
        if whole_batch or not all(map(is_one, x.shape[:-3])):
            x = lg.broadcast_to(x, (*batch, *x.shape[-3:]))
        return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])

    q, k, v = map(in_heads, (q, k, v))
    q = lg.broadcast_to(q, (q.shape[0], heads, *q.shape[2:]))
    mask = None if mask is None else in_heads(mask, whole_batch=False)
    if causal and not same(queries, k.shape[2]):
        # PyTorch aligns the first query with the first key, and legato the last with the last.
        seen = lg.arange(k.shape[2]) <= lg.arange(queries)[:, None]
        hidden = False if mask is None or mask.dtype == lg.bool else -lg.inf
        mask = seen if mask is None else lg.where(seen, mask, hidden)
    if not same(k.shape[1], v.shape[1]):
        k, v = (lg.repeat(x, heads // x.shape[1], axis=1) for x in (k, v))
    return [q, k, v, mask]


def _options(
    q: Array, k: Array, chance: float, causal: bool, scale: float | None, key: Array | None
) -> dict[str, Any]:
    is_causal = causal and same(q.shape[2], k.shape[2])
    return {"causal": is_causal, "scale": scale, "dropout": chance, "key": key}


def _weights(q: Array, k: Array, seen: Array | None) -> Array:
    # A score may be too large for float16 until it is scaled.
    scores = widen(cast(widen(q) * cast(q.shape[-1], widen(q).dtype) ** -0.5, q.dtype) @ k.mT)
    if seen is None:
        return cast(nn.softmax(scores), q.dtype)
    scores = lg.where(seen, scores, -lg.inf)
    blind = (scores == -lg.inf).all(-1, keepdims=True)
    return cast(lg.where(blind, 0, nn.softmax(lg.where(blind, 0, scores))), q.dtype)


@lowers("_native_multi_head_attention")
def multi_head_attention(q: Array, k: Array, v: Array, *rest: Any) -> list[Array | None]:
    """What `nn.MultiheadAttention` becomes in inference. Where a mask is not 0, a key is hidden."""
    width, heads, weight, bias, out_weight, out_bias, mask, weighed, averaged, mask_kind = rest
    q, k, v = (
        nn.linear(x, weight[n * width :][:width], bias[n * width :][:width])
        .reshape(*x.shape[:2], heads, width // heads)
        .transpose(0, 2, 1, 3)
        for n, x in enumerate((q, k, v))
    )
    seen = None if mask is None else ~cast(mask, lg.bool)
    if seen is not None and mask_kind == _KEY_PADDING:
        seen = seen[:, None, None]
    mixed = nn.attention(q, k, v, mask=seen).transpose(0, 2, 1, 3)
    result = nn.linear(mixed.reshape(*mixed.shape[:2], width), out_weight, out_bias)
    weights = _weights(q, k, seen) if weighed else None
    return [result, weights.mean(1) if weights is not None and averaged else weights]


@lowers("_transformer_encoder_layer_fwd")
def encoder_layer(x: Array, width: int, heads: int, *rest: Any) -> Array:
    """What `nn.TransformerEncoderLayer` becomes in inference."""
    projections, (is_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norms, up, down, (mask, kind) = (rest[7:9], rest[9:11]), rest[11:13], rest[13:15], rest[15:]

    def attend(h: Array) -> Any:
        return multi_head_attention(h, h, h, width, heads, *projections, mask, False, False, kind)[
            0
        ]

    def feed_forward(h: Array) -> Array:
        return nn.linear((nn.gelu if is_gelu else nn.relu)(nn.linear(h, *up)), *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(nn.layer_norm(x, width, weight, bias, eps))
        else:
            x = nn.layer_norm(x + block(x), width, weight, bias, eps)
    return x
