"""Llama, Qwen and Qwen3.5: decoder-only transformers. Modules have transformers' names."""

from typing import Any, TypeAlias

import legato as lg
from legato import Array, nn
from legato.models.language.config import LINEAR, Config
from legato.models.layers.attention import GroupedQueryAttention
from legato.models.layers.gated_delta_net import GatedDeltaNet, RecurrentState
from legato.models.layers.kv_cache import KVCache, Positions
from legato.models.layers.mlp import GatedMLP
from legato.models.layers.rope import RotaryEmbedding

#: By the numbers of the layers of full attention, and of those of linear attention.
KVCaches: TypeAlias = dict[int, KVCache]
RecurrentStates: TypeAlias = dict[int, RecurrentState]


class DecoderLayer(nn.Module):
    def __init__(self, config: Config, is_linear: bool) -> None:
        size, eps = config.hidden_size, config.rms_norm_eps
        self.is_linear = is_linear
        if is_linear:
            assert config.delta_net
            self.linear_attn = GatedDeltaNet(size, config.delta_net, eps)
        else:
            self.self_attn = GroupedQueryAttention(
                size,
                config.num_attention_heads,
                config.num_key_value_heads,
                config.head_dim,
                RotaryEmbedding(config.rope_frequencies),
                qkv_bias=config.qkv_bias,
                output_bias=config.output_bias,
                qk_norm_eps=eps if config.qk_norm else None,
                gated=config.hybrid,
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
        self.layers = [DecoderLayer(config, x == LINEAR) for x in config.layer_types]
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def __call__(
        self, tokens: Array, positions: Positions, kv_caches: KVCaches, states: RecurrentStates
    ) -> tuple[Array, KVCaches, RecurrentStates]:
        """The last hidden state for `tokens` [batch, time], and the caches after them."""
        x, caches = self.embed_tokens(tokens), {**kv_caches, **states}
        for n, layer in enumerate(self.layers):
            x, caches[n] = layer(x, positions, caches[n])
        return x, *self._by_kind(caches)

    def prefill(
        self, tokens: Array, start: Array, kv_caches: KVCaches, states: RecurrentStates
    ) -> tuple[Array, KVCaches, RecurrentStates]:
        """For `tokens` that follow the `start` others which fill the caches."""
        positions = Positions(start + lg.arange(tokens.shape[1], dtype=lg.int32))
        return self(tokens, positions, kv_caches, states)

    def logits(self, hidden: Array) -> Array:
        return self.lm_head(self.norm(hidden)).astype(lg.float32)

    def empty_caches(self, batch: int) -> tuple[KVCaches, RecurrentStates]:
        dtype = self.embed_tokens.weight.dtype
        caches = (layer.attention.empty_cache(batch, dtype) for layer in self.layers)
        return self._by_kind(dict(enumerate(caches)))

    def _by_kind(self, caches: dict[int, Any]) -> tuple[KVCaches, RecurrentStates]:
        return (
            {n: x for n, x in caches.items() if isinstance(x, KVCache)},
            {n: x for n, x in caches.items() if isinstance(x, RecurrentState)},
        )
