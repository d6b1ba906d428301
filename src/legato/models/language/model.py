"""A decoder-only language model: an embedding, residual blocks, a norm and a head."""

from typing import Any, TypeAlias

import legato as lg
from legato import Array, nn
from legato.generation.kv_cache import PagedKVCache, Positions
from legato.models.language.blocks import block, normed
from legato.models.language.config import Config
from legato.models.language.layer_types import LINEAR
from legato.models.layers.recurrent import RecurrentState

#: By the numbers of the layers with attention, and of those with a recurrence.
KVCaches: TypeAlias = dict[int, PagedKVCache]
RecurrentStates: TypeAlias = dict[int, RecurrentState]


class CausalLM(nn.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = [block(config, n) for n in range(len(config.layer_types))]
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
        return self.lm_head(normed(self.norm, hidden)).astype(lg.float32)

    def empty_kv_caches(self, pages: int) -> KVCaches:
        return self._empty(pages, is_linear=False)

    def empty_states(self, sequences: int) -> RecurrentStates:
        return self._empty(sequences, is_linear=True)

    def _empty(self, count: int, is_linear: bool) -> dict[int, Any]:
        dtype = self.embed_tokens.weight.dtype
        numbers = (n for n, x in enumerate(self.config.layer_types) if (x == LINEAR) == is_linear)
        return {n: self.layers[n].mixer.empty_cache(count, dtype) for n in numbers}
