"""The layers of Llama, Qwen and Qwen3.5. Weights have the names that transformers gives them."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import legato as lg
from legato import Array, nn
from legato.models.language.config import FULL, LINEAR, Config
from legato.models.language.quantization import QuantizedWeight

Pair: TypeAlias = tuple[Array, Array]
#: For each layer of full attention, keys and values as [batch, heads, slots, size].
KVCaches: TypeAlias = list[Pair]
#: For each layer of linear attention, its convolution's last inputs as [batch, time, channels],
#: and the state of its recurrence.
RecurrentStates: TypeAlias = list[Pair]


class Positions(NamedTuple):
    """Where new tokens stand."""

    #: In their texts, as [time] or [batch, time].
    positions: Array
    #: Only when decoding: the token's slot in the caches, which otherwise grow, and the number of
    #: steps before this one.
    slot: Array | None = None
    step: Array | None = None
    #: The slots that each row may see.
    mask: Array | None = None


@dataclass(frozen=True)
class Network:
    config: Config
    #: Arrays, and matrices that may be `QuantizedWeight`.
    weights: Mapping[str, Any]
    dtype: Any

    def empty_state(self, batch: int) -> tuple[KVCaches, RecurrentStates]:
        config, delta = self.config, self.config.delta
        cache = (batch, config.kv_heads, 0, config.head_size)
        window = (batch, delta.conv_kernel_dim - 1, delta.channels)
        matrix = (batch, delta.num_value_heads, delta.key_head_dim, delta.value_head_dim)
        caches = [
            (lg.zeros(cache, self.dtype), lg.zeros(cache, self.dtype))
            for _ in range(config.layers.count(FULL))
        ]
        states = [
            (lg.zeros(window, self.dtype), lg.zeros(matrix, lg.float32))
            for _ in range(config.layers.count(LINEAR))
        ]
        return caches, states

    def read(
        self, tokens: Array, start: Array, caches: KVCaches, states: RecurrentStates
    ) -> tuple[Array, KVCaches, RecurrentStates]:
        """`forward` for `tokens` that follow `start` others, which fill the caches."""
        place = Positions(start + lg.arange(tokens.shape[1], dtype=lg.int32))
        return self.forward(tokens, place, caches, states)

    def forward(
        self, tokens: Array, place: Positions, caches: KVCaches, states: RecurrentStates
    ) -> tuple[Array, KVCaches, RecurrentStates]:
        """The last hidden state for `tokens` [batch, time], and the states after them."""
        table = self.weights["embed_tokens.weight"]
        x = (
            table.rows(tokens).unpack(self.dtype)
            if isinstance(table, QuantizedWeight)
            else table[tokens]
        )
        new_caches: KVCaches = []
        new_states: RecurrentStates = []
        for n, kind in enumerate(self.config.layers):
            layer = f"layers.{n}"
            h = self._norm(f"{layer}.input_layernorm", x)
            if kind == FULL:
                cache = caches[len(new_caches)]
                h, cache = self._attention(f"{layer}.self_attn", h, place, cache)
                new_caches.append(cache)
            else:
                memory = states[len(new_states)]
                h, memory = self._linear_attention(f"{layer}.linear_attn", h, place, memory)
                new_states.append(memory)
            x = x + h
            h = self._norm(f"{layer}.post_attention_layernorm", x)
            x = x + self._feed_forward(f"{layer}.mlp", h)
        return x, new_caches, new_states

    def logits(self, hidden: Array) -> Array:
        output = "lm_head" if "lm_head.weight" in self.weights else "embed_tokens"
        return self._linear(output, self._norm("norm", hidden)).astype(lg.float32)

    def _linear(self, name: str, x: Array) -> Array:
        weight = self.weights[f"{name}.weight"]
        matrix = weight.unpack(self.dtype) if isinstance(weight, QuantizedWeight) else weight
        return nn.linear(x, matrix, self.weights.get(f"{name}.bias"))

    def _norm(self, name: str, x: Array) -> Array:
        return nn.rms_norm(x, x.shape[-1], self.weights[f"{name}.weight"], self.config.eps)

    def _feed_forward(self, name: str, x: Array) -> Array:
        gate, up = self._linear(f"{name}.gate_proj", x), self._linear(f"{name}.up_proj", x)
        return self._linear(f"{name}.down_proj", nn.silu(gate) * up)

    def _attention(self, name: str, x: Array, place: Positions, cache: Pair) -> tuple[Array, Pair]:
        config = self.config
        q = _split(self._linear(f"{name}.q_proj", x), config.heads)
        k, v = (_split(self._linear(f"{name}.{n}_proj", x), config.kv_heads) for n in "kv")
        q, k, v = (t.transpose(0, 2, 1, 3) for t in (q, k, v))
        q, gate = q[..., : config.head_size], q[..., config.head_size :]
        # The values come first, so that their product can store them straight into the cache.
        values = update_kv_cache(cache[1], v, place.slot)
        q = self._rotate(f"{name}.q_norm", q, place.positions)
        keys = update_kv_cache(
            cache[0], self._rotate(f"{name}.k_norm", k, place.positions), place.slot
        )
        if place.slot is None:
            mixed = nn.attention(q, keys, values, causal=True)
        else:
            mixed = nn.attention(q, keys, values, mask=place.mask, kv_length=place.slot + 1)
        if config.hybrid:
            mixed = mixed * nn.sigmoid(gate)
        return self._linear(f"{name}.o_proj", _join(mixed.transpose(0, 2, 1, 3))), (keys, values)

    def _rotate(self, norm: str, x: Array, positions: Array) -> Array:
        """Heads turned to their positions, after their norm if the model has one."""
        frequencies = np.array(self.config.frequencies, np.float32)
        rope = functools.partial(nn.rope, dims=2 * frequencies.size, frequencies=frequencies)
        if not self.config.head_norms:
            return rope(x, positions)
        # The norm's divisor commutes with the rotation. Put last, it lets them be one kernel.
        wide = x.astype(lg.float32)
        scale = lg.rsqrt(lg.mean(wide * wide, axis=-1, keepdims=True) + self.config.eps)
        return (rope(wide * self.weights[f"{norm}.weight"], positions) * scale).astype(x.dtype)

    def _linear_attention(
        self, name: str, x: Array, place: Positions, memory: Pair
    ) -> tuple[Array, Pair]:
        delta, (window, matrix) = self.config.delta, memory
        qkv, z, a, b = (self._linear(f"{name}.in_proj_{n}", x) for n in ("qkv", "z", "a", "b"))
        # Before the convolution, so that the products can do this as they store.
        interval = nn.softplus(a.astype(lg.float32) + self.weights[f"{name}.dt_bias"])
        decay = -lg.exp(self.weights[f"{name}.A_log"]) * interval
        rate = nn.sigmoid(b).astype(lg.float32)
        qkv, window = _convolve(qkv, self.weights[f"{name}.conv1d.weight"], window, place.step)
        qkv, keys = nn.silu(qkv), delta.key_width
        q, k = (_split(qkv[..., n : n + keys], delta.num_key_heads) for n in (0, keys))
        v = _split(qkv[..., 2 * keys :], delta.num_value_heads)

        mixed, matrix = nn.gated_delta_rule(
            q, k, v, g=decay, beta=rate, initial_state=matrix, l2norm=True
        )
        gated = self._norm(f"{name}.norm", mixed) * nn.silu(_split(z, delta.num_value_heads))
        return self._linear(f"{name}.out_proj", _join(gated)), (window, matrix)


def _split(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads)


def _join(x: Array) -> Array:
    return x.reshape(*x.shape[:2], x.shape[2] * x.shape[3])


def update_kv_cache(old: Array, new: Array, slot: Array | None) -> Array:
    if slot is None:
        return lg.concat([old, new], axis=2)
    return lg.dynamic_update_slice(old, new, (0, 0, slot, 0))


def _convolve(x: Array, taps: Array, window: Array, step: Array | None) -> Pair:
    """`x` [batch, time, channels] filtered by `taps` [size, channels], and the next window."""
    if step is None:
        y, window = nn.causal_conv1d(x.mT, taps.mT, state=window.mT)
        return y.mT, window.mT
    # A window that shifts cannot be updated in place, so in decoding it is a ring, one longer.
    size = taps.shape[0]
    ring = lg.dynamic_update_slice(window, x, (0, (step + size - 1) % size, 0))
    terms = (ring[:, (step + n) % size, None].astype(lg.float32) * taps[n] for n in range(size))
    return functools.reduce(lg.add, terms).astype(x.dtype), ring
