"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import legato as lg
from legato import Array, nn
from legato.torch.lowering.interpreter import Site, cast, is_one, widen
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import same
from legato.torch.ops.random import dropout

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
    *outer, queries, _ = site.shape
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
    if causal and (chance or not same(queries, k.shape[2])):
        # PyTorch aligns the first query with the first key, and legato the last with the last.
        seen, causal = lg.arange(k.shape[2]) <= lg.arange(queries)[:, None], False
        hidden = False if mask is None or mask.dtype == lg.bool else -lg.inf
        mask = seen if mask is None else lg.where(seen, mask, hidden)
    if chance or not same(k.shape[1], v.shape[1]):
        k, v = (lg.repeat(x, heads // x.shape[1], axis=1) for x in (k, v))
    if chance:
        return (dropout(_weights(q, k, mask, scale), chance, site) @ v).reshape(site.shape)
    return nn.attention(q, k, v, mask=mask, causal=causal, scale=scale).reshape(site.shape)


def _weights(q: Array, k: Array, mask: Array | None, scale: float | None) -> Array:
    factor = cast(q.shape[-1], widen(q).dtype) ** -0.5 if scale is None else scale
    # A score may be too large for float16 until it is scaled.
    scores = widen(cast(widen(q) * factor, q.dtype) @ k.mT)
    if mask is None:
        return cast(nn.softmax(scores), q.dtype)
    scores = lg.where(mask, scores, -lg.inf) if mask.dtype == lg.bool else scores + mask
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
    weights = _weights(q, k, seen, None) if weighed else None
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
