"""What a `config.json` says of the network, and the weights that it calls for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Shapes: TypeAlias = dict[str, tuple[int, ...]]

_FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_5_text", "qwen3_5")
FULL, LINEAR = "full_attention", "linear_attention"


class Delta(NamedTuple):
    """The sizes of a layer of linear attention, named as in the file after `linear_`."""

    num_key_heads: int = 0
    num_value_heads: int = 0
    key_head_dim: int = 0
    value_head_dim: int = 0
    conv_kernel_dim: int = 0

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_head_dim

    @property
    def value_width(self) -> int:
        return self.num_value_heads * self.value_head_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width


@dataclass(frozen=True)
class Config:
    vocabulary: int
    context: int
    width: int
    inner_width: int
    #: `FULL` or `LINEAR` for each layer.
    layers: tuple[str, ...]
    heads: int
    kv_heads: int
    head_size: int
    #: In radians a token, for each pair of a head's rotated elements.
    frequencies: tuple[float, ...]
    eps: float
    tied: bool
    #: The projections that have a bias.
    biased: tuple[str, ...]
    head_norms: bool
    #: Qwen3.5 gates its attention, and stores its norms' weights less one.
    hybrid: bool
    delta: Delta

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Config":
        """Raises `KeyError` for a missing setting, and `ValueError` for an unsupported one."""
        family = settings.get("model_type")
        _require("model_type", family, _FAMILIES)
        hybrid = family in ("qwen3_5", "qwen3_5_text")
        text = settings["text_config"] if family == "qwen3_5" else settings
        _require("hidden_act", text.get("hidden_act", "silu"), ("silu", "swish"))
        for name in ("quantization_config", "use_sliding_window", "rope_interleaved"):
            if settings.get(name) or text.get(name):
                raise ValueError(f"{name} is not supported")

        count, heads = _size(text, "num_hidden_layers"), _size(text, "num_attention_heads")
        interval = text.get("full_attention_interval", 4) if hybrid else 1
        layers = text.get("layer_types") or [
            LINEAR if (n + 1) % interval else FULL for n in range(count)
        ]
        if len(layers) != count:
            raise ValueError(f"layer_types names {len(layers)} layers, not {count}")
        for kind in layers:
            _require("the layer type", kind, (FULL, LINEAR) if hybrid else (FULL,))

        width = _size(text, "hidden_size")
        head_size = _size(
            text, "head_dim", 256 if hybrid else 128 if family == "qwen3" else width // heads
        )
        biased = ["q_proj", "k_proj", "v_proj"] * (family == "qwen2")
        biased += ["q_proj", "k_proj", "v_proj", "o_proj"] * bool(text.get("attention_bias"))
        biased += ["gate_proj", "up_proj", "down_proj"] * bool(text.get("mlp_bias"))
        return cls(
            vocabulary=_size(text, "vocab_size"),
            context=_size(text, "max_position_embeddings"),
            width=width,
            inner_width=_size(text, "intermediate_size"),
            layers=tuple(layers[:count]),
            heads=heads,
            kv_heads=_size(text, "num_key_value_heads", heads),
            head_size=head_size,
            frequencies=_frequencies(text, head_size, hybrid),
            eps=float(text.get("rms_norm_eps", 1e-6)),
            tied=bool(settings.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
            biased=tuple(biased),
            head_norms=hybrid or family == "qwen3",
            hybrid=hybrid,
            delta=Delta(*(_size(text, f"linear_{name}") for name in Delta._fields if hybrid)),
        )

    def shapes(self) -> Shapes:
        """Every weight, by the name that transformers gives it."""
        table = (self.vocabulary, self.width)
        shapes: Shapes = {"embed_tokens.weight": table, "norm.weight": (self.width,)}
        if not self.tied:
            shapes["lm_head.weight"] = table
        for n, kind in enumerate(self.layers):
            mixer = self._attention_shapes() if kind == FULL else self._delta_shapes()
            for name, shape in (mixer | self._common_shapes()).items():
                shapes[f"layers.{n}.{name}"] = shape
                if name.split(".")[-2] in self.biased:
                    shapes[f"layers.{n}.{name.removesuffix('weight')}bias"] = shape[:1]
        return shapes

    def _common_shapes(self) -> Shapes:
        return {
            "input_layernorm.weight": (self.width,),
            "post_attention_layernorm.weight": (self.width,),
            "mlp.gate_proj.weight": (self.inner_width, self.width),
            "mlp.up_proj.weight": (self.inner_width, self.width),
            "mlp.down_proj.weight": (self.width, self.inner_width),
        }

    def _attention_shapes(self) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "self_attn.q_proj.weight": (queries * (2 if self.hybrid else 1), self.width),
            "self_attn.k_proj.weight": (keys, self.width),
            "self_attn.v_proj.weight": (keys, self.width),
            "self_attn.o_proj.weight": (self.width, queries),
            **{f"self_attn.{x}_norm.weight": (self.head_size,) for x in "qk" if self.head_norms},
        }

    def _delta_shapes(self) -> Shapes:
        delta, heads = self.delta, self.delta.num_value_heads
        return {
            "linear_attn.in_proj_qkv.weight": (delta.channels, self.width),
            "linear_attn.in_proj_z.weight": (delta.value_width, self.width),
            "linear_attn.in_proj_a.weight": (heads, self.width),
            "linear_attn.in_proj_b.weight": (heads, self.width),
            "linear_attn.conv1d.weight": (delta.channels, 1, delta.conv_kernel_dim),
            "linear_attn.A_log": (heads,),
            "linear_attn.dt_bias": (heads,),
            "linear_attn.norm.weight": (delta.value_head_dim,),
            "linear_attn.out_proj.weight": (self.width, delta.value_width),
        }


def _require(name: str, value: Any, supported: tuple[str, ...]) -> None:
    if value not in supported:
        raise ValueError(f"{name} {value!r} is not supported, only {', '.join(supported)}")


def _size(settings: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = settings[name] if default is None else settings.get(name) or default
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return value


def _frequencies(settings: Mapping[str, Any], head_size: int, hybrid: bool) -> tuple[float, ...]:
    # Before version 5, transformers kept the base and the share beside the other settings.
    rope = {**settings, **(settings.get("rope_scaling") or settings.get("rope_parameters") or {})}
    kind = rope.get("rope_type", rope.get("type", "default"))
    _require("the rope type", kind, ("default", "llama3"))
    dims = int(head_size * rope.get("partial_rotary_factor", 0.25)) if hybrid else head_size
    plain = [float(rope.get("rope_theta", 10000)) ** (-n / dims) for n in range(0, dims, 2)]
    if kind == "default":
        return tuple(plain)

    # Llama 3 slows the waves that turn only a few times over the context it was trained on.
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    turns = [f * rope["original_max_position_embeddings"] / (2 * math.pi) for f in plain]
    kept = [min(max((count - low) / (high - low), 0), 1) for count in turns]
    return tuple(f * (k + (1 - k) / rope["factor"]) for f, k in zip(plain, kept, strict=True))
