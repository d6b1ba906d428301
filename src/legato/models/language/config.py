"""What a `config.json` says of the model."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from legato.models.layers.gated_delta_net import DeltaNetSizes
from legato.models.settings import (
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_POSITIONS,
    MAX_VOCAB_SIZE,
    Settings,
    is_text,
    list_of,
)

FULL, LINEAR = "full_attention", "linear_attention"


class _Defaults(NamedTuple):
    """What transformers takes for a key that is absent. None follows from the other sizes."""

    vocab_size: int
    max_position_embeddings: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int | None
    head_dim: int | None


_QWEN3_5 = _Defaults(248320, 32768, 12288, 16, 4, 256)
_FAMILIES = {
    "llama": _Defaults(32000, 2048, 11008, 32, None, None),
    "qwen2": _Defaults(151936, 32768, 22016, 32, 32, None),
    "qwen3": _Defaults(151936, 32768, 22016, 32, 32, 128),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5": _QWEN3_5,
}
# A decode step has a term for each tap.
_MAX_CONV_KERNEL = 256
_UNSUPPORTED = dict.fromkeys(
    (
        "attention_chunk_size",
        "kv_sharing_modes",
        "per_layer_config",
        "quantization_config",
        "rope_interleaved",
        "use_sliding_window",
    )
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Named as in the file, where that has the setting."""

    vocab_size: int
    max_position_embeddings: int
    hidden_size: int
    intermediate_size: int
    #: `FULL` or `LINEAR` for each layer.
    layer_types: tuple[str, ...]
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope_frequencies: tuple[float, ...]
    rms_norm_eps: float
    tie_word_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    #: Qwen3.5 gates its attention, and stores its norms' weights less one.
    hybrid: bool
    delta_net: DeltaNetSizes | None

    @classmethod
    def from_settings(cls, settings: Settings) -> "Config":
        family = settings.choice("model_type", None, _FAMILIES)
        hybrid, defaults = family in ("qwen3_5", "qwen3_5_text"), _FAMILIES[family]
        text = settings.section("text_config") if family == "qwen3_5" else settings
        text.choice("hidden_act", "silu", ("silu", "swish"))
        text.require({**_UNSUPPORTED, "is_causal": True})
        max_positions = text.size(
            "max_position_embeddings", defaults.max_position_embeddings, MAX_POSITIONS
        )
        # Llama's layers have no window, but transformers' cache for them would.
        if (
            family == "llama"
            and text.size("sliding_window", max_positions, MAX_POSITIONS) < max_positions
        ):
            text.require({"sliding_window": None})

        hidden_size = text.size("hidden_size", 4096)
        heads = text.size("num_attention_heads", defaults.num_attention_heads, MAX_HEADS)
        # Here null is not the same as absent: it means a key head for each query head.
        usual = None if "num_key_value_heads" in text.values else defaults.num_key_value_heads
        kv_heads = text.size("num_key_value_heads", usual or heads, MAX_HEADS)
        _require_multiple(text, "num_attention_heads", heads, "num_key_value_heads", kv_heads)
        head_dim = text.size("head_dim", defaults.head_dim or hidden_size // heads, MAX_HEAD_DIM)

        attention_bias = family != "qwen2" and text.flag("attention_bias")
        return cls(
            mlp_bias=family == "llama" and text.flag("mlp_bias"),
            vocab_size=text.size("vocab_size", defaults.vocab_size, MAX_VOCAB_SIZE),
            max_position_embeddings=max_positions,
            hidden_size=hidden_size,
            intermediate_size=text.size("intermediate_size", defaults.intermediate_size),
            layer_types=_layer_types(text, hybrid),
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=head_dim,
            rope_frequencies=_frequencies(text, head_dim, max_positions, hybrid),
            rms_norm_eps=text.number("rms_norm_eps", 1e-6),
            tie_word_embeddings=any(x.flag("tie_word_embeddings") for x in (settings, text)),
            qkv_bias=family == "qwen2" or attention_bias,
            output_bias=attention_bias,
            qk_norm=hybrid or family == "qwen3",
            hybrid=hybrid,
            delta_net=_delta_net(text) if hybrid else None,
        )


def _require_multiple(settings: Settings, name: str, value: int, other: str, factor: int) -> None:
    if value % factor:
        raise settings.invalid(f"{name}, {value}, must be a multiple of {other}, {factor}")


def _layer_types(settings: Settings, hybrid: bool) -> tuple[str, ...]:
    count = settings.size("num_hidden_layers", 32, MAX_LAYERS)
    interval = settings.size("full_attention_interval", 4) if hybrid else 1
    usual = [LINEAR if (n + 1) % interval else FULL for n in range(count)]
    layers = settings.get("layer_types", usual, list_of(is_text), "a list of names")
    if len(layers) != count:
        raise settings.invalid(f"layer_types names {len(layers)} layers, not {count}")
    for kind in layers:
        if kind != FULL and not (hybrid and kind == LINEAR):
            raise settings.invalid(f"layer_types: {kind!r} is not supported")
    return tuple(layers)


def _delta_net(settings: Settings) -> DeltaNetSizes:
    sizes = DeltaNetSizes(
        settings.size("linear_num_key_heads", 16, MAX_HEADS),
        settings.size("linear_num_value_heads", 32, MAX_HEADS),
        settings.size("linear_key_head_dim", 128, MAX_HEAD_DIM),
        settings.size("linear_value_head_dim", 128, MAX_HEAD_DIM),
        settings.size("linear_conv_kernel_dim", 4, _MAX_CONV_KERNEL),
    )
    values, keys = sizes.num_value_heads, sizes.num_key_heads
    _require_multiple(settings, "linear_num_value_heads", values, "linear_num_key_heads", keys)
    return sizes


def _frequencies(
    settings: Settings, head_dim: int, max_positions: int, hybrid: bool
) -> tuple[float, ...]:
    # Before version 5, transformers kept the base and the share beside the other settings.
    rope = settings.section(
        "rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters"
    )
    rope.require({FULL: None, LINEAR: None})
    key = "rope_type" if "rope_type" in rope else "type"
    kind = rope.choice(key, "default", ("default", "linear", "llama3"))
    theta = rope.number("rope_theta", settings.number("rope_theta", 10000, above=1), above=1)
    share = settings.number("partial_rotary_factor", 0.25 if hybrid else 1)
    share = rope.number("partial_rotary_factor", share)
    if not hybrid and kind != "default" and share != 1:
        raise settings.invalid(f"partial_rotary_factor is not supported with {kind!r}")
    dims = int(head_dim * share) if hybrid else head_dim
    if dims % 2 or not 0 < dims <= min(head_dim, MAX_HEAD_DIM):
        problem = f"head_dim and partial_rotary_factor rotate {dims} of {head_dim} elements"
        raise settings.invalid(f"{problem}; it must be an even number, up to {MAX_HEAD_DIM}")
    plain = [theta ** (-n / dims) for n in range(0, dims, 2)]
    if kind == "default":
        return tuple(plain)
    factor = rope.number("factor", above=1e-20)
    if kind == "linear":
        return tuple(f / factor for f in plain)

    # Llama 3 slows the waves that turn only a few times over the context it was trained on.
    low = rope.number("low_freq_factor")
    high = rope.number("high_freq_factor", above=low)
    name = "original_max_position_embeddings"
    trained = settings.size(name, rope.size(name, max_positions, MAX_POSITIONS), MAX_POSITIONS)
    turns = [f * trained / (2 * math.pi) for f in plain]
    kept = [min(max((count - low) / (high - low), 0), 1) for count in turns]
    return tuple(f * (k + (1 - k) / factor) for f, k in zip(plain, kept, strict=True))
