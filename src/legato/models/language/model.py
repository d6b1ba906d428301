"""Llama, Qwen and Qwen3.5: decoder-only transformers. Modules have transformers' names."""

from typing import Any, TypeAlias

import legato as lg
from legato import Array, nn
from legato.generation.kv_cache import PagedKVCache, Positions
from legato.models.language.config import LINEAR, SLIDING, Config
from legato.models.layers.attention import GroupedQueryAttention
from legato.models.layers.gated_delta_net import GatedDeltaNet, RecurrentState
from legato.models.layers.mlp import GatedMLP
from legato.models.layers.rope import RotaryEmbedding

#: By the numbers of the layers of full attention, and of those of linear attention.
KVCaches: TypeAlias = dict[int, PagedKVCache]
RecurrentStates: TypeAlias = dict[int, RecurrentState]


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, kind: str) -> None:
        size, eps = config.hidden_size, config.rms_norm_eps
        self.is_linear = kind == LINEAR
        if self.is_linear:
            assert config.delta_net
            self.linear_attn = GatedDeltaNet(size, config.delta_net, eps)
        else:
            self.self_attn = GroupedQueryAttention(
                size,
                config.num_attention_heads,
                config.num_key_value_heads,
                config.head_dim,
                RotaryEmbedding(config.rope.frequencies, config.rope.attention_factor),
                qkv_bias=config.qkv_bias,
                output_bias=config.output_bias,
                qk_norm_eps=eps if config.qk_norm else None,
                gated=config.hybrid,
                window=config.sliding_window if kind == SLIDING else None,
            )
        self.mlp = GatedMLP(size, config.intermediate_size, config.mlp_bias)
        self.input_layernorm = nn.RMSNorm(size, eps)
        self.post_attention_layernorm = nn.RMSNorm(size, eps)

    @property
    def attention(self) -> Any:
        return self.linear_attn if self.is_linear else self.self_attn

    def __call__(self, x: Array, positions: Positions, cache: Any) -> tuple[Array, Any]:
        y, cache = self.attention(self.input_layernorm(x), positions, cache)
        x = x + y
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class CausalLM(nn.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [DecoderLayer(config, x) for x in config.layer_types]
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def __call__(
        self, tokens: Array, positions: Positions, kv_caches: KVCaches, states: RecurrentStates
    ) -> tuple[Array, KVCaches, RecurrentStates]:
        """The last hidden state for `tokens` [batch, time], and the caches after them."""
        caches: dict[int, Any] = {**kv_caches, **states}
        x = self.embed_tokens(tokens)
        for n, layer in enumerate(self.layers):
            x, caches[n] = layer(x, positions, caches[n])
        return x, {n: caches[n] for n in kv_caches}, {n: caches[n] for n in states}

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    def logits(self, hidden: Array) -> Array:
        return self.lm_head(self.norm(hidden)).astype(lg.float32)

    def empty_kv_caches(self, pages: int) -> KVCaches:
        return self._empty(pages, is_linear=False)

    def empty_states(self, sequences: int) -> RecurrentStates:
        return self._empty(sequences, is_linear=True)

    def _empty(self, count: int, is_linear: bool) -> dict[int, Any]:
        dtype = self.embed_tokens.weight.dtype
        layers = ((n, x) for n, x in enumerate(self.layers) if x.is_linear == is_linear)
        return {n: layer.attention.empty_cache(count, dtype) for n, layer in layers}
