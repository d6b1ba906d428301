"""Whisper's encoder and decoder. Modules have transformers' names."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import legato as lg
from legato import Array, nn
from legato.generation.kv_cache import PAGE_SIZE
from legato.models.layers.attention import MultiHeadAttention
from legato.models.layers.kv_cache import KVCache
from legato.models.layers.mlp import ACTIVATIONS
from legato.models.whisper.config import Config
from legato.models.whisper.window import WINDOW_FRAMES

#: What a layer's cross-attention reads: its keys and values, or the encoder's output itself.
EncoderKV: TypeAlias = KVCache | Array


class Paging(NamedTuple):
    """Where windows with positions of their own have their caches, in pools that they share."""

    #: Self-attention's pages, each with `PAGE_SIZE` positions of every beam, and each window's
    #: page for this step.
    page_table: Array
    pages: Array
    #: [windows, 1]: cross-attention has a whole window in one page.
    slots: Array
    is_live: Array

    def update(self, kv_cache: KVCache, new: KVCache, position: Array) -> KVCache:
        beams = new.keys.shape[1]
        at = self.pages[:, None], position % PAGE_SIZE * beams + lg.arange(beams, dtype=lg.int32)
        return KVCache(
            *(x.at[at].set(y, "drop", unique=True) for x, y in zip(kv_cache, new, strict=True))
        )

    def of_text(self, position: Array, beams: Any, mask: Array | None) -> dict[str, Any]:
        """The options of self-attention."""
        if mask is not None:
            missing = self.page_table.shape[1] * PAGE_SIZE * beams - mask.shape[3]
            mask = lg.pad(mask, [(0, 0), (0, 0), (0, 0), (0, missing)])
        length = lg.where(self.is_live, (position[:, 0] + 1) * beams, 0)
        return {"page_table": self.page_table, "kv_length": length, "mask": mask}

    def of_audio(self) -> dict[str, Any]:
        """The options of cross-attention."""
        return {"page_table": self.slots, "kv_length": lg.where(self.is_live, WINDOW_FRAMES, 0)}


class _Layer(nn.Module):
    def __init__(self, config: Config, num_heads: int, intermediate_size: int) -> None:
        self.self_attn_layer_norm = nn.LayerNorm(config.d_model)
        self.self_attn = MultiHeadAttention(config.d_model, num_heads)
        self.final_layer_norm = nn.LayerNorm(config.d_model)
        self.fc1 = nn.Linear(config.d_model, intermediate_size)
        self.activation = ACTIVATIONS[config.activation_function]
        self.fc2 = nn.Linear(intermediate_size, config.d_model)

    def self_attention(self, x: Array, causal: bool = False) -> Array:
        h = self.self_attn_layer_norm(x)
        return self.self_attn(h, self.self_attn.project_kv(h), causal=causal)

    def mlp(self, x: Array) -> Array:
        return self.fc2(self.activation(self.fc1(self.final_layer_norm(x))))


class EncoderLayer(_Layer):
    def __init__(self, config: Config) -> None:
        super().__init__(config, config.encoder_attention_heads, config.encoder_ffn_dim)

    def __call__(self, x: Array) -> Array:
        x = x + self.self_attention(x)
        return x + self.mlp(x)


class DecoderLayer(_Layer):
    def __init__(self, config: Config) -> None:
        super().__init__(config, config.decoder_attention_heads, config.decoder_ffn_dim)
        self.encoder_attn_layer_norm = nn.LayerNorm(config.d_model)
        self.encoder_attn = MultiHeadAttention(config.d_model, config.decoder_attention_heads)

    def __call__(
        self,
        x: Array,
        position: Array,
        kv_cache: KVCache,
        encoder_kv: EncoderKV,
        mask: Array | None,
        paging: Paging | None,
    ) -> tuple[Array, KVCache]:
        h, beams = self.self_attn_layer_norm(x), x.shape[1]
        if paging:
            kv_cache = paging.update(kv_cache, self.self_attn.project_kv(h), position)
            x = x + self.self_attn(h, kv_cache, **paging.of_text(position, beams, mask))
        else:
            kv_cache = kv_cache.update(*self.self_attn.project_kv(h), position * beams)
            x = x + self.self_attn(h, kv_cache, kv_length=(position + 1) * beams, mask=mask)
        x = x + self.cross_attention(x, encoder_kv, **(paging.of_audio() if paging else {}))
        return x + self.mlp(x), kv_cache

    def cross_attention(self, x: Array, encoder_kv: EncoderKV, **pages: Any) -> Array:
        h = self.encoder_attn_layer_norm(x)
        if isinstance(encoder_kv, KVCache):
            return self.encoder_attn(h, encoder_kv, **pages)
        return self.encoder_attn.absorbed(h, encoder_kv)


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        self.conv1 = nn.Conv1d(config.num_mel_bins, config.d_model, 3, padding=1)
        self.conv2 = nn.Conv1d(config.d_model, config.d_model, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(WINDOW_FRAMES, config.d_model)
        self.layers = [EncoderLayer(config) for _ in range(config.encoder_layers)]
        self.layer_norm = nn.LayerNorm(config.d_model)

    def __call__(self, features: Array) -> Array:
        """The last hidden state, for `features` as [batch, mels, frames]."""
        x = nn.gelu(self.conv2(nn.gelu(self.conv1(features))))
        x = x.mT + self.embed_positions.weight
        for layer in self.layers:
            x = layer(x)
        return self.layer_norm(x)


class Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        self.embed_positions = nn.Embedding(config.max_target_positions, config.d_model)
        self.layers = [DecoderLayer(config) for _ in range(config.decoder_layers)]
        self.layer_norm = nn.LayerNorm(config.d_model)

    def __call__(
        self,
        tokens: Array,
        position: Array,
        kv_caches: Sequence[KVCache],
        encoder_kv: Sequence[EncoderKV],
        mask: Array | None,
        paging: Paging | None = None,
    ) -> tuple[Array, list[KVCache]]:
        """A decode step for `tokens` [batch, beams]: their last hidden state, and the KV caches.

        The beams of a window lie side by side in its cache, and `mask` says which keys are whose.
        """
        x, updated = self.embed_tokens(tokens) + self.embed_positions(position), []
        for layer, kv_cache, audio in zip(self.layers, kv_caches, encoder_kv, strict=True):
            x, kv_cache = layer(x, position, kv_cache, audio, mask, paging)
            updated.append(kv_cache)
        return self.layer_norm(x), updated

    def empty_caches(self, batch: int | lg.Dim, length: int) -> list[KVCache]:
        table = self.embed_tokens.weight
        return [KVCache.zeros((batch, length, table.shape[1]), table.dtype)] * len(self.layers)

    def project_kv(self, encoded: Array) -> list[KVCache]:
        """Each layer's cross-attention KV cache."""
        return [layer.encoder_attn.project_kv(encoded) for layer in self.layers]

    def cross_attention_probabilities(
        self, tokens: Array, encoder_kv: Sequence[KVCache], heads: Sequence[tuple[int, int]]
    ) -> tuple[Array, Array]:
        """For `tokens` [1, T]: those of some (layer, head) pairs, as [heads, T, frames], and the
        last hidden state.
        """
        x, found = self.embed_tokens(tokens) + self.embed_positions.weight[: tokens.shape[1]], []
        for n, (layer, kv) in enumerate(zip(self.layers, encoder_kv, strict=True)):
            x = x + layer.self_attention(x, causal=True)
            h = layer.encoder_attn_layer_norm(x)
            found += [layer.encoder_attn.probabilities(h, kv, head) for m, head in heads if m == n]
            x = x + layer.cross_attention(x, kv)
            x = x + layer.mlp(x)
        return lg.stack(found), self.layer_norm(x)


class WhisperModel(nn.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)
        self.proj_out = nn.Linear(config.d_model, config.vocab_size, bias=False)

    @property
    def dtype(self) -> Any:
        return self.proj_out.weight.dtype

    def encode(self, audio: Array) -> Array:
        """The encoder's last hidden state, for 30 s of audio as [batch, samples]."""
        features = lg.signal.whisper_log_mel(audio, self.config.num_mel_bins)
        return self.encoder(features.astype(self.dtype))

    def logits(self, hidden: Array, tokens: Sequence[int] | None = None) -> Array:
        """Those of every token, or of `tokens`. The vocabulary may have been padded."""
        if tokens is not None:
            rows = self.proj_out.replace(weight=self.proj_out.weight[lg.asarray(tokens)])
            return rows(hidden).astype(lg.float32)
        return self.proj_out(hidden)[..., : self.config.vocab_size].astype(lg.float32)
