"""The gated delta rule and the short convolution before it, as in exports of Qwen3.5."""

from __future__ import annotations

import legato as lg
from legato import Array, nn
from legato.onnx.importer.registry import op, refuse
from legato.onnx.importer.values import widened
from legato.onnx.ops.convolution import causal_conv
from legato.onnx.shapes import sizes


@op(
    "com.microsoft.LinearAttention",
    precision="own",
    limits="the delta rules, with a decay for each head and no more query heads than value heads",
)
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
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> tuple[Array, Array]:
    refuse(state_window=bool(state_window))
    refuse(**{f"update_rule {update_rule!r:.40}": update_rule not in ("delta", "gated_delta")})
    if beta is None or (decay is None) != (update_rule == "delta"):
        raise ValueError("it needs beta, and a decay if and only if its rule is gated")
    shape, head_size = (*q.shape[:2], kv_num_heads), q.shape[2] // q_num_heads
    refuse(**{"decay by channel": not (decay is None or sizes.same(decay.shape[2], kv_num_heads))})
    refuse(**{"queries with more heads than its values": q_num_heads > kv_num_heads})
    q, k = (x.reshape(*shape[:2], x.shape[2] // head_size, head_size) for x in (q, k))
    if not sizes.same(q.shape[2], k.shape[2]):
        q, k = (lg.repeat(x, kv_num_heads // sizes.fixed(x.shape[2]), axis=2) for x in (q, k))
    y, last = nn.gated_delta_rule(
        q,
        k,
        v.reshape(*shape, v.shape[2] // kv_num_heads),
        g=lg.zeros(shape) if decay is None else decay,
        beta=lg.broadcast_to(beta, shape),
        scale=scale or None,
        initial_state=None if state is None else widened(state),
    )
    return y.reshape(v.shape), last.astype((q if state is None else state).dtype)


@op(
    "com.microsoft.CausalConvWithState",
    precision="weighted",
    limits="one spatial axis, after the channels, and no dilation",
)
def causal_conv_with_state(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    state: Array | None = None,
    *,
    activation: str = "none",
    ndim: int = 1,
    dilation: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> tuple[Array, Array]:
    refuse(ndim=ndim != 1, dilation=dilation != 1, channels_last=bool(channels_last))
    refuse(state_window=bool(state_window), activation=activation not in ("none", "silu", "swish"))
    y, last = causal_conv(x, weight, bias, state, activation=activation)
    return y, last
