"""Gated DeltaNet: the linear attention of Qwen3.5."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import legato as lg
from legato import Array, nn
from legato.models.layers.kv_cache import Positions


class DeltaNetSizes(NamedTuple):
    """Named as in config.json, after `linear_`."""

    num_key_heads: int
    num_value_heads: int
    key_head_dim: int
    value_head_dim: int
    conv_kernel_dim: int

    @property
    def key_dim(self) -> int:
        return self.num_key_heads * self.key_head_dim

    @property
    def value_dim(self) -> int:
        return self.num_value_heads * self.value_head_dim

    @property
    def conv_dim(self) -> int:
        return 2 * self.key_dim + self.value_dim


class RecurrentState(NamedTuple):
    #: The convolution's last inputs, as [batch, time, channels].
    conv: Array
    #: float32 [batch, heads, key_head_dim, value_head_dim]
    matrix: Array

    def for_decoding(self) -> RecurrentState:
        """The inputs become a ring buffer, with a place for the newest, so that none moves."""
        return RecurrentState(lg.pad(self.conv, ((0, 0), (0, 1), (0, 0))), self.matrix)


class CausalConv1d(nn.Module):
    """Depthwise, over [batch, time, channels].

    A checkpoint has `weight` as [channels, 1, taps]. It is to be loaded as [taps, channels].
    """

    def __init__(self, channels: int, kernel_size: int) -> None:
        self.weight: Any = lg.Spec([channels, 1, kernel_size])

    def __call__(self, x: Array, state: Array, step: Array | None) -> tuple[Array, Array]:
        if step is None:
            y, state = nn.causal_conv1d(x.mT, self.weight.mT, state=state.mT)
            return y.mT, state.mT
        taps = self.weight.shape[0]
        ring = lg.dynamic_update_slice(state, x, (0, (step + taps - 1) % taps, 0))
        inputs = (ring[:, (step + n) % taps, None].astype(lg.float32) for n in range(taps))
        terms = (each * self.weight[n] for n, each in enumerate(inputs))
        return functools.reduce(lg.add, terms).astype(x.dtype), ring


class GatedDeltaNet(nn.Module):
    def __init__(self, hidden_size: int, sizes: DeltaNetSizes, eps: float) -> None:
        self.sizes, heads = sizes, sizes.num_value_heads
        self.in_proj_qkv = nn.Linear(hidden_size, sizes.conv_dim, bias=False)
        self.in_proj_z = nn.Linear(hidden_size, sizes.value_dim, bias=False)
        self.in_proj_a = nn.Linear(hidden_size, heads, bias=False)
        self.in_proj_b = nn.Linear(hidden_size, heads, bias=False)
        self.conv1d = CausalConv1d(sizes.conv_dim, sizes.conv_kernel_dim)
        self.A_log: Any = lg.Spec([heads])
        self.dt_bias: Any = lg.Spec([heads])
        self.norm = nn.RMSNorm(sizes.value_head_dim, eps)
        self.out_proj = nn.Linear(sizes.value_dim, hidden_size, bias=False)

    def empty_cache(self, batch: int, dtype: Any) -> RecurrentState:
        sizes = self.sizes
        return RecurrentState(
            lg.zeros((batch, sizes.conv_kernel_dim - 1, sizes.conv_dim), dtype),
            lg.zeros((batch, sizes.num_value_heads, sizes.key_head_dim, sizes.value_head_dim)),
        )

    def __call__(
        self, x: Array, positions: Positions, state: RecurrentState
    ) -> tuple[Array, RecurrentState]:
        sizes, key_dim = self.sizes, self.sizes.key_dim

        def heads(t: Array, count: int) -> Array:
            return t.reshape(*t.shape[:2], count, t.shape[2] // count)

        qkv, z, a, b = self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x)
        qkv, conv_state = self.conv1d(qkv, state.conv, positions.step)
        qkv = nn.silu(qkv)
        q = heads(qkv[..., :key_dim], sizes.num_key_heads)
        k = heads(qkv[..., key_dim : 2 * key_dim], sizes.num_key_heads)
        v = heads(qkv[..., 2 * key_dim :], sizes.num_value_heads)
        g = -lg.exp(self.A_log) * nn.softplus(a.astype(lg.float32) + self.dt_bias)
        beta = nn.sigmoid(b).astype(lg.float32)

        y, matrix = nn.gated_delta_rule(
            q, k, v, g=g, beta=beta, initial_state=state.matrix, l2norm=True
        )
        y = self.norm(y) * nn.silu(heads(z, sizes.num_value_heads))
        y = self.out_proj(y.reshape(*x.shape[:2], sizes.value_dim))
        return y, RecurrentState(conv_state, matrix)
