"""Grouped-query attention over a KV cache, with a length for each row, as in exported LLMs."""

from __future__ import annotations

import math
from typing import Any

import legato as lg
from legato import Array, extend, nn
from legato.onnx.importer.registry import Sizes, op, refuse
from legato.onnx.importer.values import Value, unrounded, widened
from legato.onnx.ops.attention import merge_heads, split_heads
from legato.onnx.ops.contrib.attention import like_heads
from legato.onnx.ops.contrib.rotary import rotate
from legato.onnx.ops.shapes import narrow
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import Size


def _holds(a: Size, b: Size, usually: bool) -> bool | None:
    """Whether `a >= b`, or None if that depends on data."""
    try:
        return sizes.at_least(a, b, usually)
    except sizes.Undecided:
        return None


def _appended(past: Array | None, new: Array, starts: Array, capacity: Size) -> Array:
    """A cache with each row's `new` tokens from its start, its `past` before, and zeros after."""
    places = lg.arange(capacity).reshape(1, 1, capacity, 1)
    offsets = places - starts.reshape(-1, 1, 1, 1)

    def at(x: Array, tokens: Array) -> Array:
        within = lg.clip(tokens, 0, x.shape[2] - 1)
        return lg.take_along_axis(x, lg.broadcast_to(within, (*x.shape[:2], capacity, 1)), axis=2)

    if sizes.same(new.shape[2], 0):
        cache = lg.zeros((*new.shape[:2], capacity, new.shape[3]), new.dtype)
    else:
        cache = lg.where(offsets < new.shape[2], at(new, offsets), 0)
    if past is None or sizes.same(past.shape[2], 0):
        return cache
    return lg.where(offsets < 0, at(like_heads(past, new), places), cache)


def _capped_attention(
    q: Array,
    k: Array,
    v: Array,
    softcap: float,
    *,
    mask: Array | None,
    causal: bool,
    scale: float,
    kv_length: Array,
    window: int | None,
) -> tuple[Array, Array]:
    """`nn.attention` with its scores capped, which no kernel does, and their log-sum-exp."""
    (batch, heads, queries, _), (_, groups, keys, _) = q.shape, k.shape
    rows, places = heads // groups * queries, lg.arange(keys)
    ends = kv_length.reshape(batch, 1, 1, 1)
    scores = widened(q).reshape(batch, groups, rows, q.shape[3]) @ widened(k).mT
    scores = softcap * lg.tanh(scores.reshape(batch, heads, queries, keys) * (scale / softcap))
    if mask is not None:
        scores = lg.where(mask, scores, -math.inf) if mask.dtype == lg.bool else scores + mask
    behind = ends - queries + lg.arange(queries)[:, None] - places
    seen = behind >= 0 if causal else places < ends
    scores = lg.where(seen if window is None else seen & (behind < window), scores, -math.inf)
    total = lg.logsumexp(scores, axis=-1, keepdims=True)
    weights = lg.where(total == -math.inf, 0, lg.exp(scores - total)).astype(v.dtype)
    y = weights.reshape(batch, groups, rows, keys) @ v
    return y.reshape(batch, heads, queries, v.shape[3]), total[..., 0]


@op(
    "com.microsoft.GroupQueryAttention",
    precision="weighted",
    limits="no quantised or sliding-window cache, `query_seqlens` or `qk_output`",
)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    seqlens_k: Array,
    total_sequence_length: Sizes,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Array | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Array, ...]:
    refuse(
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        kv_cache_bit_width=bool(kv_cache_bit_width),
        k_scale=k_scale,
        v_scale=v_scale,
        query_seqlens=query_seqlens,
        qk_output=bool(qk_output),
        sliding_window_cache=bool(sliding_window_cache),
    )
    window = None if local_window_size < 0 else local_window_size
    if window is not None and not (causal and window):
        raise ValueError("a local_window_size must be positive, and needs a causal mask")
    if (key is None, past_key is None) != (value is None, past_value is None):
        raise ValueError("it has keys without values, or values without keys")
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = (
            packed[:, :num_heads],
            packed[:, num_heads:-kv_num_heads],
            packed[:, -kv_num_heads:],
        )
    else:
        q = split_heads(query, num_heads)
        k, v = (split_heads(x, kv_num_heads) for x in (key, value))
    (batch, _, queries, head_size), (total,) = q.shape, total_sequence_length
    # A layer that shares another's cache brings no keys: its past has its queries' tokens too.
    is_shared = past_key is not None and sizes.same(k.shape[2], 0)
    if not (is_shared or sizes.equal(k.shape[2], queries)):
        raise ValueError(f"it has {k.shape[2]} new keys for {queries} queries")

    # The past is either exactly what came before, or a buffer with room for what is to come.
    stored = 0 if past_key is None else past_key.shape[2]
    grows = _holds(total, stored, usually=True)
    capacity = extend.max_size(total, stored) if grows is None else total if grows else stored
    is_prompt = _holds(queries, total, usually=past_key is None)
    lengths = seqlens_k.reshape(batch) + 1
    # A prompt's shorter rows are padded at the end, so they too start at 0.
    starts = lg.maximum(lengths - queries, 0)
    fits = (lengths > 0) & ((lengths if is_shared else starts) <= stored)
    fits &= starts + queries <= total
    starts = extend.checked(
        starts, fits.all(), "seqlens_k does not fit the past and the new tokens"
    )

    if q_norm_weight is not None:
        q = nn.rms_norm(q, head_size, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight is not None:
        k = nn.rms_norm(k, head_size, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        positions = starts[:, None] + lg.arange(queries)
        if position_ids is not None:
            # A prompt counts on from the first position that it is given.
            counted = position_ids[:1, :1] + lg.arange(queries)
            positions = lg.where(lg.asarray(queries) >= total, counted, position_ids)
        q = rotate(q, positions, cos_cache, sin_cache, rotary_interleaved)
        k = k if is_shared else rotate(k, positions, cos_cache, sin_cache, rotary_interleaved)
    kept = lengths if is_shared else starts
    present = _appended(past_key, k, kept, capacity), _appended(past_value, v, kept, capacity)
    k, v = (k, v) if is_prompt and not is_shared else present

    keys, mask = k.shape[2], None
    if attention_bias is not None:
        mask = unrounded(attention_bias)
        mask = lg.pad(mask, [(0, 0)] * 3 + [(0, extend.max_size(keys - mask.shape[3], 0))])
        mask = sizes.stretchable(narrow(mask, 3, 0, keys), (*q.shape[:3], keys))
    if causal and is_prompt is not False:
        is_live = lg.arange(keys) < lengths.reshape(batch, 1, 1, 1)
        mask = is_live if mask is None else lg.where(is_live, mask, -math.inf)
    options: dict[str, Any] = {
        "mask": mask,
        "causal": bool(causal),
        "scale": scale or sizes.fixed(head_size) ** -0.5,
        "kv_length": starts + queries if causal else lengths,
        "window": window,
    }
    has_sink = head_sink is not None or smooth_softmax == 1
    if softcap > 0:
        y, log_sum = _capped_attention(q, k, v, softcap, **options)
    elif has_sink:
        y, peak, rest = extend.attention_forward(q, k, v, **options)
        log_sum = peak + rest
    else:
        y = nn.attention(q, k, v, **options)
    if has_sink:
        # A sink is one more score, whose value is zero.
        sink = 0 if head_sink is None else widened(unrounded(head_sink))[:, None]
        y = (y * nn.sigmoid(log_sum - sink)[..., None]).astype(q.dtype)
    return merge_heads(y), *present
