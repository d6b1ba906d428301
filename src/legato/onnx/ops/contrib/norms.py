"""Norms with a residual or an embedding before them."""

from __future__ import annotations

import legato as lg
from legato import Array, nn
from legato.onnx.importer.registry import op
from legato.onnx.importer.values import widened
from legato.onnx.ops.norms import layer_norm, rms_norm
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import as_axis


def _residual_sum(x: Array, skip: Array, bias: Array | None) -> Array:
    """That of fp16 is float32, as in ONNX Runtime, since the norm must not see it overflow."""
    if x.dtype == lg.float16:
        x, skip = widened(x), widened(skip)
    # The bias comes first, as in the epilogue of the GEMM that gave `x`.
    return lg.add(*sizes.broadcastable(x if bias is None else x + bias, skip))


@op("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, Array]:
    axes = tuple(range(as_axis(axis, x.ndim), x.ndim))
    inverse = lg.rsqrt(lg.square(widened(x)).mean(axes, keepdims=True) + epsilon)
    return rms_norm(x, scale, axis=axis, epsilon=epsilon), inverse.astype(lg.float32)


@op("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    total = _residual_sum(x, skip, bias)
    y, *statistics = layer_norm(total, gamma, beta, epsilon=epsilon)
    return y.astype(x.dtype), *statistics, total.astype(x.dtype)


@op("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_norm(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    total = _residual_sum(x, skip, bias)
    y, inverse = simplified_layer_norm(total, gamma, epsilon=epsilon)
    return y.astype(x.dtype), lg.zeros_like(inverse), inverse, total.astype(x.dtype)


@op("com.microsoft.EmbedLayerNormalization", precision="weighted")
def embed_layer_norm(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, ...]:
    """`mask_index_type` only tells shape inference whether there is a second output."""
    if (segment_ids is None) != (segments is None):
        raise ValueError("it needs both segment_ids and segment_embedding, or neither")
    places = lg.arange(ids.shape[1]) if position_ids is None else position_ids
    total = nn.embedding(ids, words) + nn.embedding(sizes.stretchable(places, ids.shape), positions)
    if segment_ids is not None and segments is not None:
        total = total + nn.embedding(segment_ids, segments)
    lengths = lg.zeros(ids.shape[:1]) if mask is None else (mask == 1).sum(1)
    return layer_norm(total, gamma, beta, epsilon=epsilon)[0], lengths.astype(lg.int32), total
