"""Multi-head attention, for self- and cross-attention, and grouped-query attention (GQA)."""

from typing import Any

import legato as lg
from legato import Array, nn
from legato.generation.kv_cache import PagedKVCache, Positions
from legato.models.layers.kv_cache import KVCache
from legato.models.layers.rope import RotaryEmbedding


def split_heads(x: Array, num_heads: int) -> Array:
    """From [batch, time, channels] to [batch, heads, time, head_dim]."""
    return x.reshape(*x.shape[:2], num_heads, x.shape[2] // num_heads).transpose(0, 2, 1, 3)


def merge_heads(x: Array) -> Array:
    batch, heads, time, head_dim = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, time, heads * head_dim)


class MultiHeadAttention(nn.Module):
    """Its keys have no bias, as one would not change the softmax."""

    def __init__(self, hidden_size: int, num_heads: int) -> None:
        self.num_heads, self.head_dim = num_heads, hidden_size // num_heads
        self.q_proj = nn.Linear(hidden_size, hidden_size)
        self.k_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.v_proj = nn.Linear(hidden_size, hidden_size)
        self.out_proj = nn.Linear(hidden_size, hidden_size)

    def project_kv(self, source: Array) -> KVCache:
        """The keys and values of `source`, as [batch, time, hidden_size]."""
        return KVCache(self.k_proj(source), self.v_proj(source))

    def __call__(self, x: Array, kv: KVCache, **masks: Any) -> Array:
        """`masks` are options of `nn.attention`."""
        q, k, v = (split_heads(t, self.num_heads) for t in (self.q_proj(x), *kv))
        return self.out_proj(merge_heads(nn.attention(q, k, v, **masks)))

    def absorbed(self, x: Array, source: Array) -> Array:
        """`self(x, self.project_kv(source))`, with no keys or values made.

        `k_proj` is absorbed into the queries, and `v_proj` applied to the result. That takes more
        arithmetic, but reads one array for two, and the same one in every layer.
        """
        (batch, time, hidden_size), heads = x.shape, self.num_heads
        w_k, w_v = (p.weight.reshape(heads, -1, hidden_size) for p in (self.k_proj, self.v_proj))

        def by_head(rows: Array, matrices: Array) -> Array:
            stacked = rows.reshape(batch * time, heads, matrices.shape[1]).transpose(1, 0, 2)
            return (stacked @ matrices).transpose(1, 0, 2)

        q = by_head(self.q_proj(x), w_k).reshape(batch, 1, time * heads, hidden_size)
        kv = source[:, None]
        y = by_head(nn.attention(q, kv, kv, scale=self.head_dim**-0.5), w_v.mT).reshape(x.shape)
        # A query's probabilities add up to 1, so the values' bias passes through whole.
        return self.out_proj(y if self.v_proj.bias is None else y + self.v_proj.bias)

    def probabilities(self, x: Array, kv: KVCache, head: int) -> Array:
        """One head's softmax in float32, as [time, source time], for a batch of one."""
        channels = slice(head * self.head_dim, (head + 1) * self.head_dim)
        q, k = (t[0, :, channels].astype(lg.float32) for t in (self.q_proj(x), kv.keys))
        return nn.softmax(q @ k.T * self.head_dim**-0.5)


class GroupedQueryAttention(nn.Module):
    """Causal self-attention with RoPE.

    With a `qk_norm_eps`, queries and keys have an RMS norm. If `gated`, each head's query is
    followed by a gate for its output. With a sliding `window`, a token attends to so many tokens,
    itself among them.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        rope: RotaryEmbedding,
        *,
        qkv_bias: bool,
        output_bias: bool,
        qk_norm_eps: float | None,
        gated: bool,
        window: int | None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.rope, self.gated, self.window = rope, gated, window
        self.q_proj = nn.Linear(hidden_size, num_heads * head_dim * (1 + gated), qkv_bias)
        self.k_proj = nn.Linear(hidden_size, num_kv_heads * head_dim, qkv_bias)
        self.v_proj = nn.Linear(hidden_size, num_kv_heads * head_dim, qkv_bias)
        self.o_proj = nn.Linear(num_heads * head_dim, hidden_size, output_bias)
        self.q_norm, self.k_norm = (
            None if qk_norm_eps is None else nn.RMSNorm(head_dim, qk_norm_eps) for _ in "qk"
        )

    def empty_cache(self, pages: int, dtype: Any) -> PagedKVCache:
        return PagedKVCache.zeros(pages, self.num_kv_heads, self.head_dim, dtype)

    def __call__(
        self, x: Array, positions: Positions, kv_cache: PagedKVCache
    ) -> tuple[Array, PagedKVCache]:
        q = split_heads(self.q_proj(x), self.num_heads)
        k = split_heads(self.k_proj(x), self.num_kv_heads)
        v = split_heads(self.v_proj(x), self.num_kv_heads)
        q, gate = q[..., : self.head_dim], q[..., self.head_dim :]
        q = self._rotated(q, self.q_norm, positions.position_ids)
        k = self._rotated(k, self.k_norm, positions.position_ids)

        kv_cache = kv_cache.update(positions, k, v)
        y = kv_cache.attend(positions, q, self.window)
        if self.gated:
            y = y * nn.sigmoid(gate)
        return self.o_proj(merge_heads(y)), kv_cache

    def _rotated(self, x: Array, norm: nn.RMSNorm | None, position_ids: Array) -> Array:
        if norm is None:
            return self.rope(x, position_ids)
        # In float32, so that the two round once.
        return self.rope(norm(x.astype(lg.float32)), position_ids).astype(x.dtype)
