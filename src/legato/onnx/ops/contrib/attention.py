"""Multi-head attention, with or without its projection, as ONNX Runtime fuses it in a BERT."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import legato as lg
from legato import Array, nn
from legato.onnx.importer.graphs import Node
from legato.onnx.importer.registry import op, refuse
from legato.onnx.importer.values import Value, to_array, unrounded
from legato.onnx.ops.attention import merge_heads, split_heads
from legato.onnx.ops.contrib.qlinear import matmul_integer_to_float
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import Size

# ONNX Runtime adds this to a masked key's score. That leaves the key no weight, unless all are.
_MASKED = -10000.0
# And this, in place of that, to the score of a key that is ahead of its query.
_AHEAD = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class _Options:
    num_heads: int
    scale: float = 0.0
    unidirectional: int = 0
    mask_filter_value: float = _MASKED


def like_heads(past: Array, new: Array) -> Array:
    """`past` with the head size of `new`. Exporters may leave it dynamic, which no kernel takes."""
    shape = (*new.shape[:2], past.shape[2], new.shape[3])
    pairs = zip(past.shape, shape, strict=True)
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise ValueError(f"its past has the shape {list(past.shape)}, not {list(shape)}")
    return lg.broadcast_to(past, shape)


def _unmasked(mask: Array, batch: Size, keys: Size) -> Array:
    """Any form of a mask, as booleans [B, 1, queries or 1, keys]."""
    if mask.ndim in (2, 3):
        return (mask > 0)[:, None, None] if mask.ndim == 2 else (mask > 0)[:, None]
    refuse(**{f"mask of {mask.ndim} axes": mask.ndim != 1})
    places, count = lg.arange(keys), mask.shape[0]
    # Each row's end comes first. Then may come its start, or offsets that follow from the ends.
    if sizes.equal(count, batch) or sizes.equal(count, 3 * batch + 2):
        return places < mask[:batch].reshape(batch, 1, 1, 1)
    ends, starts = lg.unstack(mask.reshape(2, batch, 1, 1, 1))
    return (starts <= places) & (places < ends)


def _attend(
    heads: Sequence[Array],
    past: Sequence[Array],
    mask: Array | None,
    bias: Value | None,
    options: _Options,
) -> tuple[Array, Array, Array]:
    """The result, and the keys and values with those of the `past` before them."""
    q, k, v = heads
    batch, queries, new = q.shape[0], q.shape[2], k.shape[2]
    if past:
        k, v = (lg.concat([like_heads(a, b), b], axis=2) for a, b in zip(past, (k, v), strict=True))
    keys, lengths, masked = k.shape[2], None, None
    terms = [] if bias is None else [unrounded(bias)]
    is_plain = not (terms or options.unidirectional) and options.mask_filter_value == _MASKED
    if mask is not None and is_plain and sizes.same_shape(mask.shape, (batch,)):
        # The kernels skip the keys beyond a length. To mask them all is to mask none.
        lengths = lg.where(mask > 0, lg.minimum(mask, keys), keys)
    elif mask is not None:
        fill = lg.asarray(options.mask_filter_value, lg.float32)
        masked = lg.where(_unmasked(mask, batch, keys), 0, fill)
        masked = sizes.stretchable(masked, (*q.shape[:3], keys))
    # A query whose own keys all score as low as those ahead of it attends to those too, as left
    # padding may. The kernels' causal mask would skip them.
    may_tie = any(x.dtype == lg.float32 for x in terms)
    may_tie |= masked is not None and options.mask_filter_value <= _AHEAD
    aligned = bool(options.unidirectional) and not may_tie and sizes.equal(queries, new)
    if options.unidirectional and not aligned:
        # ONNX Runtime aligns the first query with the first new key, and never masks the last.
        rows = lg.arange(queries)[:, None]
        is_ahead = (lg.arange(keys) > rows + (keys - new)) & (rows < queries - 1)
        masked = lg.where(is_ahead, lg.asarray(_AHEAD, lg.float32), 0 if masked is None else masked)
    terms = [sizes.stretchable(x, (*q.shape[:3], keys)) for x in terms]
    terms += [] if masked is None else [masked]
    added = sum(terms[1:], terms[0]) if terms else None
    scale = options.scale or None
    y = nn.attention(q, k, v, mask=added, causal=aligned, scale=scale, kv_length=lengths)
    return merge_heads(y), k, v


def _parts(x: Array, widths: Sequence[Size]) -> list[Array]:
    if not sizes.same(sum(widths), x.shape[-1]):
        raise ValueError(f"it has {x.shape[-1]} channels for Q, K and V of {list(widths)}")
    return [x[..., a:b] for a, b in itertools.pairwise([0, *itertools.accumulate(widths)])]


def _self_attention(
    qkv: Array,
    mask: Array | None,
    past: Array | None,
    bias: Value | None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    node: Node,
    **attributes: Any,
) -> tuple[Array, ...]:
    refuse(do_rotary=bool(do_rotary), past_present_share_buffer=bool(past_present_share_buffer))
    options = _Options(**attributes)
    parts = _parts(qkv, qkv_hidden_sizes or [qkv.shape[2] // 3] * 3)
    heads = [split_heads(x, options.num_heads) for x in parts]
    y, k, v = _attend(heads, () if past is None else lg.unstack(past), mask, bias, options)
    return (y, lg.stack([k, v])) if any(node.outputs[1:]) else (y,)


_LIMITS = "no `do_rotary`, `past_present_share_buffer` or mask of 4 axes"


@op("com.microsoft.Attention", precision="weighted", limits=_LIMITS)
def attention(
    x: Array,
    weights: Value,
    bias: Array | None = None,
    mask_index: Array | None = None,
    past: Array | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> tuple[Array, ...]:
    refuse(past_sequence_length=past_sequence_length)
    rows = to_array(weights.T) if isinstance(weights, np.ndarray) else to_array(weights).T
    qkv = nn.linear(x, rows, bias)
    return _self_attention(qkv, mask_index, past, attention_bias, node=node, **attributes)


@op("com.microsoft.QAttention", precision="wide", limits=_LIMITS)
def quantized_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    w_scale: Array,
    mask_index: Array | None = None,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    past: Array | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> tuple[Array, ...]:
    qkv = matmul_integer_to_float(x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return _self_attention(qkv, mask_index, past, None, node=node, **attributes)


@op(
    "com.microsoft.MultiHeadAttention",
    precision="weighted",
    limits="no `past_sequence_length`, `cache_indirection` or output `qk`",
)
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    key_padding_mask: Array | None = None,
    attention_bias: Value | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    node: Node,
    **attributes: Any,
) -> tuple[Array, ...]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    refuse(**{"output qk": any(node.outputs[3:])})
    options, given = _Options(**attributes), [x for x in (query, key, value) if x is not None]
    past, ranks = [x for x in (past_key, past_value) if x is not None], [x.ndim for x in given]
    if ranks not in ([3, 3, 3], [3, 4, 4], [3, 5], [5]) or len(past) == 1:
        raise ValueError("its queries, keys, values and past are in none of the op's layouts")
    parts: list[Array] = []
    for x in given:
        packed = lg.unstack(x, axis=3) if x.ndim == 5 else ()
        parts += [y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]) for y in packed] or [x]
    if bias is not None:
        widths = [x.shape[2] if x.ndim == 3 else x.shape[1] * x.shape[3] for x in parts]
        # Keys and values that come as heads are a cache, which has its biases already.
        parts = [
            x + b if x.ndim == 3 else x for x, b in zip(parts, _parts(bias, widths), strict=True)
        ]
    heads = [x if x.ndim == 4 else split_heads(x, options.num_heads) for x in parts]
    if any(isinstance(x.shape[1], int) and x.shape[1] != options.num_heads for x in heads):
        raise ValueError(f"its keys and values must have {options.num_heads} heads")
    return _attend(heads, past, key_padding_mask, attention_bias, options)
