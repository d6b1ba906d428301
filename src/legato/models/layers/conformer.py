"""The Conformer block, with Transformer-XL's relative positions. Names are transformers'."""

from collections.abc import Callable
from typing import Any

import numpy as np

import legato as lg
from legato import Array, nn
from legato.models.layers.attention import merge_heads, split_heads
from legato.models.layers.padding import masked


def relative_positions(frames: Any, hidden_size: int) -> Array:
    """Sinusoids of a query's position less a key's, from `frames - 1` down to `-frames`."""
    frequencies = 1 / 10000 ** (np.arange(0, hidden_size, 2, dtype=np.float32) / hidden_size)
    distances = lg.asarray(frames - 1, lg.int32) - lg.arange(2 * frames, dtype=lg.int32)
    angles = distances[:, None].astype(lg.float32) * frequencies
    return lg.stack([lg.sin(angles), lg.cos(angles)], axis=-1).reshape(2 * frames, hidden_size)


class BatchNorm(nn.Module):
    """Over [batch, channels, time], with the statistics that training left."""

    def __init__(self, channels: int) -> None:
        each: Any = lg.Spec([channels])
        self.weight, self.bias, self.running_mean, self.running_var = each, each, each, each

    def __call__(self, x: Array) -> Array:
        statistics = self.running_mean, self.running_var, self.weight, self.bias
        return nn.batch_norm(x.astype(lg.float32), *statistics).astype(x.dtype)


class FeedForward(nn.Module):
    def __init__(
        self, hidden_size: int, inner_size: int, activation: Callable[[Array], Array], bias: bool
    ) -> None:
        self.linear1 = nn.Linear(hidden_size, inner_size, bias)
        self.activation = activation
        self.linear2 = nn.Linear(inner_size, hidden_size, bias)

    def __call__(self, x: Array) -> Array:
        return self.linear2(self.activation(self.linear1(x)))


class RelativeAttention(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int, bias: bool) -> None:
        self.num_heads, self.head_dim = num_heads, hidden_size // num_heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(hidden_size, hidden_size, bias) for _ in "qkvo"
        )
        self.relative_k_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.bias_u: Any = lg.Spec([num_heads, self.head_dim])
        self.bias_v: Any = lg.Spec([num_heads, self.head_dim])

    def __call__(self, x: Array, positions: Array, lengths: Array) -> Array:
        q, k, v = (
            split_heads(p(x), self.num_heads) for p in (self.q_proj, self.k_proj, self.v_proj)
        )
        bias = self._position_scores((q + self.bias_v[:, None]) * self.head_dim**-0.5, positions)
        y = nn.attention(q + self.bias_u[:, None], k, v, mask=bias, kv_length=lengths)
        return self.o_proj(merge_heads(y))

    def _position_scores(self, q: Array, positions: Array) -> Array:
        """Of each query with its distance from each key."""
        batch, heads, time, head_dim = q.shape
        keys = split_heads(self.relative_k_proj(positions)[None], heads)[0]
        scores = q.transpose(1, 0, 2, 3).reshape(heads, batch * time, head_dim) @ keys.mT
        # The relative shift: each query's row starts one place before that of the one above.
        flat = scores.reshape(heads, batch, 2 * time * time)[..., time - 1 : -1]
        return flat.reshape(heads, batch, time, 2 * time - 1)[..., :time].transpose(1, 0, 2, 3)


class ConvolutionModule(nn.Module):
    def __init__(
        self, channels: int, kernel_size: int, activation: Callable[[Array], Array], bias: bool
    ) -> None:
        self.pointwise_conv1 = nn.Conv1d(channels, 2 * channels, 1, bias=bias)
        self.depthwise_conv = nn.Conv1d(
            channels, channels, kernel_size, padding=kernel_size // 2, groups=channels, bias=bias
        )
        self.norm, self.activation = BatchNorm(channels), activation
        self.pointwise_conv2 = nn.Conv1d(channels, channels, 1, bias=bias)

    def __call__(self, x: Array, lengths: Array) -> Array:
        x = masked(nn.glu(self.pointwise_conv1(x.mT), 1), lengths, axis=2)
        return self.pointwise_conv2(self.activation(self.norm(self.depthwise_conv(x)))).mT


class ConformerBlock(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        inner_size: int,
        kernel_size: int,
        activation: Callable[[Array], Array],
        *,
        linear_bias: bool,
        convolution_bias: bool,
    ) -> None:
        self.norm_feed_forward1 = nn.LayerNorm(hidden_size)
        self.feed_forward1 = FeedForward(hidden_size, inner_size, activation, linear_bias)
        self.norm_self_att = nn.LayerNorm(hidden_size)
        self.self_attn = RelativeAttention(hidden_size, num_heads, linear_bias)
        self.norm_conv = nn.LayerNorm(hidden_size)
        self.conv = ConvolutionModule(hidden_size, kernel_size, activation, convolution_bias)
        self.norm_feed_forward2 = nn.LayerNorm(hidden_size)
        self.feed_forward2 = FeedForward(hidden_size, inner_size, activation, linear_bias)
        self.norm_out = nn.LayerNorm(hidden_size)

    def __call__(self, x: Array, positions: Array, lengths: Array) -> Array:
        """`x` may be wider than the weights. The result has their dtype, which `positions` has."""
        dtype = positions.dtype
        x = x + 0.5 * self.feed_forward1(self.norm_feed_forward1(x).astype(dtype))
        x = x + self.self_attn(self.norm_self_att(x).astype(dtype), positions, lengths)
        x = x + self.conv(self.norm_conv(x).astype(dtype), lengths)
        x = x + 0.5 * self.feed_forward2(self.norm_feed_forward2(x).astype(dtype))
        return self.norm_out(x).astype(dtype)
