"""Whisper's encoder and decoder. Weights have the names that transformers gives them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import legato as lg
from legato import Array, nn

#: [batch, time, width] each.
KeysValues: TypeAlias = tuple[Array, Array]
#: For each decoder layer.
KVCache: TypeAlias = list[KeysValues]
#: What a decoder layer attends to: its keys and values, or the encoder's output itself.
EncoderKV: TypeAlias = KeysValues | Array

_TANH_GELU = functools.partial(nn.gelu, approximate="tanh")
#: By transformers' names. The convolutions always have GELU.
ACTIVATIONS: Mapping[str, Callable[[Array], Array]] = {
    "gelu": nn.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": nn.relu,
    "silu": nn.silu,
    "swish": nn.silu,
}


def update_kv_cache(cache: KeysValues, new: KeysValues, position: Array) -> KeysValues:
    keys, values = (
        lg.dynamic_update_slice(old, x, (0, position, 0)) for old, x in zip(cache, new, strict=True)
    )
    return keys, values


@dataclass(frozen=True)
class Network:
    weights: Mapping[str, Array]
    encoder_layers: int
    encoder_heads: int
    decoder_layers: int
    decoder_heads: int
    #: The embedding may have more rows, of zeros.
    vocabulary_size: int
    activation: str = "gelu"

    @property
    def embedding(self) -> Array:
        """[vocabulary, width]"""
        return self.weights["decoder.embed_tokens.weight"]

    @property
    def positions(self) -> Array:
        """[the most tokens in a window, width]"""
        return self.weights["decoder.embed_positions.weight"]

    def encode(self, audio: Array) -> Array:
        """The encoder's last hidden state, for 30 s of audio as [batch, samples]."""
        mels = self.weights["encoder.conv1.weight"].shape[1]
        features = lg.signal.whisper_log_mel(audio, mels).astype(self.embedding.dtype)
        return self.encode_features(features)

    def project(self, encoded: Array) -> KVCache:
        return [
            self._keys_values(f"decoder.layers.{n}.encoder_attn", encoded)
            for n in range(self.decoder_layers)
        ]

    def encode_features(self, features: Array) -> Array:
        """The encoder's last hidden state, for `features` as [batch, mels, frames]."""
        x = nn.gelu(nn.conv1d(features, *self._affine("encoder.conv1"), padding=1))
        x = nn.gelu(nn.conv1d(x, *self._affine("encoder.conv2"), stride=2, padding=1))
        x = x.mT + self.weights["encoder.embed_positions.weight"]
        for layer in (f"encoder.layers.{n}" for n in range(self.encoder_layers)):
            name = f"{layer}.self_attn"
            h = self._norm(f"{name}_layer_norm", x)
            x = x + self._attend(name, self.encoder_heads, h, *self._keys_values(name, h))
            x = x + self._feed_forward(layer, x)
        return self._norm("encoder.layer_norm", x)

    def empty_cache(self, batch: int | lg.Dim, length: int) -> KVCache:
        empty = lg.zeros((batch, length, self.positions.shape[1]), self.positions.dtype)
        return [(empty, empty)] * self.decoder_layers

    def decode(
        self,
        tokens: Array,
        position: Array,
        cache: KVCache,
        audio: Sequence[EncoderKV],
        seen: Array | None,
    ) -> tuple[Array, KVCache]:
        """The last hidden state for `tokens` [batch, beams], and the cache with them at `position`.

        The beams of a window lie side by side in its cache, and `seen` says which keys are whose.
        """
        x, beams = self.embedding[tokens] + self.positions[position], tokens.shape[1]
        updated = []
        for n, (past, encoder_kv) in enumerate(zip(cache, audio, strict=True)):
            layer = f"decoder.layers.{n}"
            name = f"{layer}.self_attn"
            h = self._norm(f"{name}_layer_norm", x)
            keys, values = update_kv_cache(past, self._keys_values(name, h), position * beams)
            updated.append((keys, values))
            live = (position + 1) * beams
            x = x + self._attend(
                name, self.decoder_heads, h, keys, values, kv_length=live, mask=seen
            )
            x = self._cross_attention_and_mlp(layer, x, encoder_kv)
        return self._norm("decoder.layer_norm", x), updated

    def attention_to_audio(
        self, tokens: Array, audio: KVCache, heads: Sequence[tuple[int, int]]
    ) -> tuple[Array, Array]:
        """For `tokens` [1, T]: the weights [heads, T, frames] of some (layer, head) pairs, and the
        last hidden state.
        """
        x, found = self.embedding[tokens] + self.positions[: tokens.shape[1]], []
        depth = x.shape[-1] // self.decoder_heads
        for n, encoder_kv in enumerate(audio):
            layer = f"decoder.layers.{n}"
            name = f"{layer}.self_attn"
            h = self._norm(f"{name}_layer_norm", x)
            x = x + self._attend(
                name, self.decoder_heads, h, *self._keys_values(name, h), causal=True
            )
            h = self._norm(f"{layer}.encoder_attn_layer_norm", x)
            queries = nn.linear(h, *self._affine(f"{layer}.encoder_attn.q_proj"))
            for head in (head for own, head in heads if own == n):
                q, k = (
                    t[0, :, head * depth :][:, :depth].astype(lg.float32)
                    for t in (queries, encoder_kv[0])
                )
                found.append(nn.softmax(q @ k.T * depth**-0.5))
            x = self._cross_attention_and_mlp(layer, x, encoder_kv)
        return lg.stack(found), self._norm("decoder.layer_norm", x)

    def logits(self, hidden: Array, tokens: Sequence[int] | None = None) -> Array:
        """Those of every token, or of `tokens`."""
        output = self.weights.get("proj_out.weight", self.embedding)
        if tokens is not None:
            return nn.linear(hidden, output[lg.asarray(tokens)]).astype(lg.float32)
        return nn.linear(hidden, output)[..., : self.vocabulary_size].astype(lg.float32)

    def _cross_attention_and_mlp(self, layer: str, x: Array, encoder_kv: EncoderKV) -> Array:
        """A decoder layer after its attention to the tokens."""
        name = f"{layer}.encoder_attn"
        h = self._norm(f"{name}_layer_norm", x)
        if isinstance(encoder_kv, tuple):
            x = x + self._attend(name, self.decoder_heads, h, *encoder_kv)
        else:
            x = x + self._attend_unprojected(name, h, encoder_kv)
        return x + self._feed_forward(layer, x)

    def _attend_unprojected(self, name: str, x: Array, encoded: Array) -> Array:
        """`_attend` with the keys' projection moved to the queries, and the values' to the result.

        That takes more arithmetic, but reads one array for two, and the same one in every layer.
        """
        (batch, count, width), heads = x.shape, self.decoder_heads
        of_keys, of_values = (
            self.weights[f"{name}.{part}_proj.weight"].reshape(heads, -1, width) for part in "kv"
        )

        def by_head(rows: Array, matrices: Array) -> Array:
            stacked = rows.reshape(batch * count, heads, matrices.shape[1]).transpose(1, 0, 2)
            return (stacked @ matrices).transpose(1, 0, 2)

        queries = by_head(nn.linear(x, *self._affine(f"{name}.q_proj")), of_keys)
        queries, both = queries.reshape(batch, 1, count * heads, width), encoded[:, None]
        mixed = nn.attention(queries, both, both, scale=(width // heads) ** -0.5)
        # A query's weights add up to 1, so the values' bias passes through whole.
        mixed = by_head(mixed, of_values.mT).reshape(x.shape) + self.weights[f"{name}.v_proj.bias"]
        return nn.linear(mixed, *self._affine(f"{name}.out_proj"))

    def _affine(self, name: str) -> tuple[Array, Array]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def _norm(self, name: str, x: Array) -> Array:
        return nn.layer_norm(x, x.shape[-1], *self._affine(name))

    def _keys_values(self, name: str, x: Array) -> tuple[Array, Array]:
        keys = nn.linear(x, self.weights[f"{name}.k_proj.weight"])
        return keys, nn.linear(x, *self._affine(f"{name}.v_proj"))

    def _attend(
        self, name: str, heads: int, x: Array, keys: Array, values: Array, **options: Any
    ) -> Array:
        queries = nn.linear(x, *self._affine(f"{name}.q_proj"))
        q, k, v = (
            t.reshape(*t.shape[:2], heads, -1).transpose(0, 2, 1, 3)
            for t in (queries, keys, values)
        )
        mixed = nn.attention(q, k, v, **options).transpose(0, 2, 1, 3).reshape(x.shape)
        return nn.linear(mixed, *self._affine(f"{name}.out_proj"))

    def _feed_forward(self, layer: str, x: Array) -> Array:
        h = nn.linear(self._norm(f"{layer}.final_layer_norm", x), *self._affine(f"{layer}.fc1"))
        return nn.linear(ACTIVATIONS[self.activation](h), *self._affine(f"{layer}.fc2"))
