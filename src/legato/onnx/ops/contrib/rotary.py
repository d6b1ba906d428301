"""Rotary position embedding, from tables of cosines and sines."""

from __future__ import annotations

import legato as lg
from legato import Array
from legato.onnx.importer.registry import op, refuse
from legato.onnx.importer.values import Value, unrounded, widened
from legato.onnx.ops.attention import merge_heads, split_heads
from legato.onnx.shapes import sizes


def rotate(
    x: Array, positions: Array, cos_cache: Value, sin_cache: Value, interleaved: int
) -> Array:
    """`x` [B, H, T, D] at `positions` [B or 1, T]. Channels beyond the tables are left alone."""
    pairs, head_size = sizes.fixed(cos_cache.shape[1]), sizes.fixed(x.shape[3])
    if 2 * pairs > head_size:
        raise ValueError(f"its tables rotate {2 * pairs} channels, but a head has {head_size}")
    positions = sizes.stretchable(positions, (x.shape[0], x.shape[2]))
    # A negative position must fail as one beyond the tables does, and not count from their end.
    rows = lg.where(positions < 0, cos_cache.shape[0], positions)
    cos, sin = (
        widened(lg.take(unrounded(t), rows, axis=0))[:, None] for t in (cos_cache, sin_cache)
    )
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = lg.unstack(widened(x[..., : 2 * pairs]).reshape(*x.shape[:3], *shape), axis=axis)
    turned = lg.stack([a * cos - b * sin, b * cos + a * sin], axis=axis)
    turned = turned.reshape(*x.shape[:3], 2 * pairs).astype(x.dtype)
    return turned if 2 * pairs == head_size else lg.concat([turned, x[..., 2 * pairs :]], axis=-1)


@op("com.microsoft.RotaryEmbedding", precision="own", limits="no `scale`")
def rotary_embedding(
    x: Array,
    position_ids: Array,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Array:
    """`is_packed_batching` only allows more tokens than the tables have rows, as we always do."""
    refuse(scale=scale != 1)
    rotated = 2 * sizes.fixed(cos_cache.shape[1])
    heads = x if x.ndim == 4 else split_heads(x, num_heads or sizes.fixed(x.shape[2]) // rotated)
    if rotated != (wanted := rotary_embedding_dim or sizes.fixed(heads.shape[3])):
        raise ValueError(f"its tables rotate {rotated} channels, not {wanted}")
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + lg.arange(heads.shape[2])
    y = rotate(heads, position_ids, cos_cache, sin_cache, interleaved)
    return y if x.ndim == 4 else merge_heads(y)
