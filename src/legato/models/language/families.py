"""How the families of transformers differ, as transformers reads their `config.json`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from legato.models.settings import MAX_LAYERS, Settings

# For these, null is not the same as absent: it means a key head for each query head, or no window.
_NULLABLE = ("num_key_value_heads", "sliding_window")


@dataclass(frozen=True, kw_only=True)
class Family:
    #: For keys that are absent, where that differs from Llama.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: For keys that the family does not read, and so ignores.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: Whether a layer, by its number, has the sliding window. None if no layer can.
    slides: Callable[[Settings, int], bool] | None = None
    #: Whether `layer_types` may say otherwise.
    reads_layer_types: bool = True
    qk_norm: bool = False
    #: Most layers are Gated DeltaNets.
    hybrid: bool = False
    has_experts: bool = False
    has_shared_expert: bool = False

    def completed(self, settings: Settings) -> Settings:
        given = {k: x for k, x in settings.values.items() if x is not None or k in _NULLABLE}
        return replace(settings, values={**self.defaults, **given, **self.fixed})


def _every_layer(settings: Settings, layer: int) -> bool:
    return True


def _late_layers(settings: Settings, layer: int) -> bool:
    return layer >= settings.count("max_window_layers", 28, MAX_LAYERS)


def _every_other_early_layer(settings: Settings, layer: int) -> bool:
    return layer % 2 == 0 and not _late_layers(settings, layer)


_NO_MLP_BIAS = {"mlp_bias": False, "qkv_bias": None}
_NO_BIAS = _NO_MLP_BIAS | {"attention_bias": False}
_ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}

_MISTRAL = Family(
    defaults={
        "max_position_embeddings": 131072,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    fixed=_NO_BIAS | {"use_sliding_window": True},
    slides=_every_layer,
)
_MIXTRAL = Family(
    defaults={
        **_MISTRAL.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    fixed={**_MISTRAL.fixed, **_ALL_SPARSE, "moe_intermediate_size": None},
    slides=_every_layer,
    reads_layer_types=False,
    has_experts=True,
)

_QWEN = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}
_QWEN2_MOE = Family(
    defaults={
        **_QWEN,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "qkv_bias": True,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    },
    fixed={"mlp_bias": False, "attention_bias": False},
    slides=_every_other_early_layer,
    has_experts=True,
    has_shared_expert=True,
)
_QWEN3_MOE = Family(
    defaults={
        **_QWEN,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    fixed=_NO_MLP_BIAS,
    slides=_every_layer,
    reads_layer_types=False,
    qk_norm=True,
    has_experts=True,
)
_QWEN3_5 = Family(
    defaults={
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    },
    fixed=_NO_MLP_BIAS,
    qk_norm=True,
    hybrid=True,
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    defaults={
        **_QWEN3_5.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    fixed=_NO_MLP_BIAS | _ALL_SPARSE,
    has_experts=True,
    has_shared_expert=True,
)

#: By `model_type`.
FAMILIES = {
    "llama": Family(fixed={"qkv_bias": None}),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "mixtral": _MIXTRAL,
    "qwen2": Family(defaults=_QWEN, fixed=_NO_BIAS | {"qkv_bias": True}, slides=_late_layers),
    "qwen2_moe": _QWEN2_MOE,
    "qwen3": Family(
        defaults=_QWEN | {"head_dim": 128}, fixed=_NO_MLP_BIAS, slides=_late_layers, qk_norm=True
    ),
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
}
#: These have a vision tower too, and their language model's settings under `text_config`.
MULTIMODAL = ("qwen3_5", "qwen3_5_moe")
