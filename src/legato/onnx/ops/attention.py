"""Attention, linear attention and rotary positions. Rare options use ONNX's own definitions."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import legato as lg
from legato import Array, nn
from legato.onnx.importer.graphs import Node
from legato.onnx.importer.registry import op
from legato.onnx.importer.values import Value, unrounded, widened
from legato.onnx.shapes import sizes


def _heads(x: Array, count: int) -> Array:
    return x.reshape(*x.shape[:2], count, x.shape[2] // count)


def split_heads(x: Array, count: int) -> Array:
    """[B, T, H * D] as [B, H, T, D]."""
    return _heads(x, count).transpose(0, 2, 1, 3)


def merge_heads(x: Array) -> Array:
    batch, heads, tokens, head_size = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, tokens, heads * head_size)


@op("Attention", precision="weighted")
def attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Value | None = None,
    past_k: Array | None = None,
    past_v: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    node: Node,
) -> Any:
    if softcap or any(node.outputs[3:]) or v.dtype != q.dtype:
        return NotImplemented
    packed, mask = q.ndim == 3, None if bias is None else unrounded(bias)
    if packed:
        pairs = ((q, q_num_heads), (k, kv_num_heads), (v, kv_num_heads))
        q, k, v = (split_heads(x, count) for x, count in pairs)
    queries, offset = q.shape[2], 0 if past_k is None else past_k.shape[2]
    if past_k is not None and past_v is not None:
        k, v = lg.concat([past_k, k], axis=2), lg.concat([past_v, v], axis=2)
    keys = k.shape[2]
    if mask is not None:
        masked = False if mask.dtype == lg.bool else -math.inf
        widths = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
        mask = sizes.stretchable(lg.pad(mask, widths, constant_values=masked), (*q.shape[:3], keys))
    # Our own causal mask puts the last query at the last live key.
    aligned = lengths is not None or sizes.same(offset + queries, keys)
    first = offset if lengths is None else (lengths - queries).reshape(-1, 1, 1, 1)
    distance = lg.arange(keys) - lg.arange(queries)[:, None] - first
    limits = [distance <= 0] * (is_causal and not aligned)
    limits += [-distance <= left_window_size] * (left_window_size >= 0)
    limits += [distance <= right_window_size] * (right_window_size >= 0)
    if limits:
        unmasked = functools.reduce(operator.and_, limits)
        mask = unmasked if mask is None else lg.where(unmasked, mask, masked)
    y = nn.attention(
        q, k, v, mask=mask, causal=bool(is_causal and aligned), scale=scale, kv_length=lengths
    )
    return merge_heads(y) if packed else y, k, v


@op("LinearAttention", precision="own")
def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    node: Node,
) -> Any:
    heads = v_num_heads or kv_num_heads
    by_head = decay is None or sizes.same(decay.shape[2], heads)
    if beta is None or not by_head or q_num_heads != kv_num_heads or any(node.outputs[2:]):
        return NotImplemented
    shape = (*q.shape[:2], heads)
    o, last = nn.gated_delta_rule(
        _heads(q, q_num_heads),
        _heads(k, kv_num_heads),
        _heads(v, heads),
        g=lg.zeros(shape) if decay is None else decay,
        beta=lg.broadcast_to(beta, shape),
        scale=scale or None,
        initial_state=None if state is None else widened(state),
    )
    return o.reshape(v.shape), last.astype((q if state is None else state).dtype)
