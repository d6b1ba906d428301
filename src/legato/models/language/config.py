"""What a `config.json` says of the model."""

from dataclasses import dataclass
from typing import NamedTuple

from legato.models.language.families import FAMILIES, MULTIMODAL, Family
from legato.models.language.rope_scaling import Rope, read_rope
from legato.models.layers.gated_delta_net import DeltaNetSizes
from legato.models.settings import (
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_POSITIONS,
    MAX_VOCAB_SIZE,
    Settings,
    is_integer,
    is_text,
    list_of,
)

#: As in transformers, a layer with a recurrent state is `LINEAR`.
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# A decode step has a term for each tap.
_MAX_CONV_KERNEL = 256
_MAX_EXPERTS = 4096
_UNSUPPORTED = dict.fromkeys(
    ("attention_chunk_size", "kv_sharing_modes", "per_layer_config", "rope_interleaved")
)


class Experts(NamedTuple):
    #: The numbers of the layers that have them in place of an MLP.
    layers: frozenset[int]
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool
    shared_expert_intermediate_size: int | None


@dataclass(frozen=True, kw_only=True)
class Config:
    """Named as in the file, where that has the setting."""

    vocab_size: int
    max_position_embeddings: int
    hidden_size: int
    intermediate_size: int
    #: `FULL`, `SLIDING` or `LINEAR` for each layer.
    layer_types: tuple[str, ...]
    rms_norm_eps: float
    tie_word_embeddings: bool
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rope: Rope
    #: That of the `SLIDING` layers. None if it would mask nothing.
    sliding_window: int | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    #: Qwen3.5 gates its attention, and stores its norms' weights less one.
    hybrid: bool
    delta_net: DeltaNetSizes | None
    experts: Experts | None

    @staticmethod
    def from_settings(settings: Settings) -> "Config":
        model_type = settings.choice(
            "model_type", None, [x for x in FAMILIES if not FAMILIES[x].has_experts]
        )
        text = settings.section("text_config") if model_type in MULTIMODAL else settings
        text.choice("hidden_act", "silu", ("silu", "swish"))
        text.require({**_UNSUPPORTED, "is_causal": True})
        family = FAMILIES[model_type]
        is_tied = any(x.flag("tie_word_embeddings") for x in (settings, text))
        return _transformer(family.completed(text), family, is_tied)


def _transformer(settings: Settings, family: Family, is_tied: bool) -> Config:
    hidden_size = settings.size("hidden_size", 4096)
    intermediate_size = settings.size("intermediate_size", 11008)
    heads = settings.size("num_attention_heads", 32, MAX_HEADS)
    kv_heads = settings.size("num_key_value_heads", heads, MAX_HEADS)
    _require_multiple(settings, "num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_dim = settings.size("head_dim", hidden_size // heads, MAX_HEAD_DIM)
    max_positions = settings.size("max_position_embeddings", 2048, MAX_POSITIONS)
    rope = read_rope(settings, head_dim, max_positions, is_partial=family.hybrid)
    window = _window(settings, family, rope.context)
    layer_types = _layer_types(settings, family, has_window=window is not None)
    attention_bias = settings.flag("attention_bias")
    return Config(
        vocab_size=settings.size("vocab_size", 32000, MAX_VOCAB_SIZE),
        max_position_embeddings=rope.context,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        layer_types=layer_types,
        rms_norm_eps=settings.number("rms_norm_eps", 1e-6),
        tie_word_embeddings=is_tied,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        rope=rope,
        sliding_window=window if window and window < rope.context else None,
        qkv_bias=settings.flag("qkv_bias", attention_bias),
        output_bias=attention_bias,
        mlp_bias=settings.flag("mlp_bias"),
        qk_norm=family.qk_norm,
        hybrid=family.hybrid,
        delta_net=_delta_net(settings) if family.hybrid else None,
        experts=_experts(settings, family, len(layer_types), intermediate_size),
    )


def _require_multiple(settings: Settings, name: str, value: int, other: str, factor: int) -> None:
    if value % factor:
        raise settings.invalid(f"{name}, {value}, must be a multiple of {other}, {factor}")


def _window(settings: Settings, family: Family, context: int) -> int | None:
    if family.slides:
        is_used = settings.flag("use_sliding_window")
        return settings.size("sliding_window", None, MAX_POSITIONS) if is_used else None
    settings.require({"use_sliding_window": None})
    # Llama's layers have no window, but transformers' cache for them would.
    if not family.hybrid and settings.size("sliding_window", context, MAX_POSITIONS) < context:
        settings.require({"sliding_window": None})
    return None


def _layer_types(settings: Settings, family: Family, has_window: bool) -> tuple[str, ...]:
    count = settings.size("num_hidden_layers", 32, MAX_LAYERS)
    interval = settings.size("full_attention_interval", 4) if family.hybrid else 1

    def usual_type(layer: int) -> str:
        if has_window and family.slides and family.slides(settings, layer):
            return SLIDING
        return LINEAR if (layer + 1) % interval else FULL

    usual = [usual_type(n) for n in range(count)]
    layers = settings.get("layer_types", usual, list_of(is_text), "a list of names")
    if len(layers) != count:
        raise settings.invalid(f"layer_types names {len(layers)} layers, not {count}")
    for kind in layers:
        if kind == SLIDING and family.slides:
            if not has_window:
                raise settings.invalid(f"layer_types has {kind!r}, but no sliding_window is in use")
        elif kind != FULL and not (family.hybrid and kind == LINEAR):
            raise settings.invalid(f"layer_types: {kind!r} is not supported")
    if layers != usual and not family.reads_layer_types:
        raise settings.invalid("layer_types: in this family a sliding_window holds for every layer")
    return tuple(layers)


def _experts(settings: Settings, family: Family, layers: int, dense_size: int) -> Experts | None:
    if not family.has_experts:
        return None
    # Either name may be there: transformers 5 saves Qwen's under Mixtral's.
    name = "num_local_experts" if "num_local_experts" in settings else "num_experts"
    count, top_k = settings.size(name, 1, _MAX_EXPERTS), settings.size("num_experts_per_tok", 1)
    if top_k > count:
        raise settings.invalid(f"num_experts_per_tok, {top_k}, is more than {name}, {count}")
    step = settings.size("decoder_sparse_step", 1)
    are_layers = list_of(lambda x: is_integer(x, 0, MAX_LAYERS))
    dense = settings.get("mlp_only_layers", [], are_layers, "a list of layers' numbers")
    return Experts(
        frozenset(range(step - 1, layers, step)).difference(dense),
        count,
        top_k,
        settings.size("moe_intermediate_size", dense_size),
        settings.flag("norm_topk_prob"),
        settings.size("shared_expert_intermediate_size", 1) if family.has_shared_expert else None,
    )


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
