"""Gated DeltaNet: the linear attention of Qwen3.5."""

from __future__ import annotations

from typing import Any, NamedTuple

import legato as lg
from legato import Array, nn
from legato.generation.kv_cache import Positions
from legato.models.layers.recurrent import CausalConv1d, RecurrentState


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
            lg.zeros((batch, sizes.conv_kernel_dim, sizes.conv_dim), dtype),
            lg.zeros((batch, sizes.num_value_heads, sizes.key_head_dim, sizes.value_head_dim)),
        )

    def __call__(
        self, x: Array, positions: Positions, state: RecurrentState
    ) -> tuple[Array, RecurrentState]:
        sizes, key_dim = self.sizes, self.sizes.key_dim

        def heads(t: Array, count: int) -> Array:
            return t.reshape(*t.shape[:2], count, t.shape[2] // count)

        qkv, z, a, b = self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_a(x), self.in_proj_b(x)
        qkv, conv_state = self.conv1d(qkv, positions, state.conv)
        qkv = nn.silu(qkv)
        q = heads(qkv[..., :key_dim], sizes.num_key_heads)
        k = heads(qkv[..., key_dim : 2 * key_dim], sizes.num_key_heads)
        v = heads(qkv[..., 2 * key_dim :], sizes.num_value_heads)
        g = -lg.exp(self.A_log) * nn.softplus(a.astype(lg.float32) + self.dt_bias)
        beta = nn.sigmoid(b).astype(lg.float32)
        # With no decay and nothing written, an idle sequence's state stays as it is.
        g, beta = (lg.where(positions.is_live[..., None], t, 0) for t in (g, beta))

        y, matrix = nn.gated_delta_rule(
            q,
            k,
            v,
            g=g,
            beta=beta,
            initial_state=state.matrix,
            l2norm=True,
            cu_seqlens=positions.cu_seqlens,
        )
        y = self.norm(y) * nn.silu(heads(z, sizes.num_value_heads))
        y = self.out_proj(y.reshape(*x.shape[:2], sizes.value_dim))
        return y, RecurrentState(conv_state, matrix)
