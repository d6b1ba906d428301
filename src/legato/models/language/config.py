"""What a `config.json` says of the model."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from legato.models.language.families import FAMILIES, MULTIMODAL, Family
from legato.models.language.layer_types import LINEAR, read_layer_types, read_window
from legato.models.language.rope_scaling import Rope, read_rope
from legato.models.layers.gated_delta_net import DeltaNetSizes
from legato.models.layers.mamba import Mamba2Sizes, MambaSizes
from legato.models.settings import (
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_POSITIONS,
    MAX_VOCAB_SIZE,
    Settings,
    is_integer,
    list_of,
)

#: Positions are still counted in int32.
NO_LIMIT = 2**30

_MAMBAS = ("mamba", "mamba2", "falcon_mamba")
# A decode step has a term for each tap.
_MAX_CONV_KERNEL = 256
_MAX_EXPERTS = 4096
_MAX_FLOAT = 1e38
# As transformers 5 writes it, since JSON has none.
_INFINITY = {"__float__": "Infinity"}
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
    """What every family has. Fields are named as in the file, where that has the setting."""

    vocab_size: int
    #: `NO_LIMIT` for a model that has no positions.
    max_position_embeddings: int
    hidden_size: int
    #: `FULL`, `SLIDING` or `LINEAR` for each layer.
    layer_types: tuple[str, ...]
    rms_norm_eps: float
    tie_word_embeddings: bool
    #: Qwen3.5 gates its attention, and stores its norms' weights less one.
    hybrid: bool = False

    @staticmethod
    def from_settings(settings: Settings) -> "Config":
        model_type = settings.choice("model_type", None, [*FAMILIES, *_MAMBAS])
        text = settings.section("text_config") if model_type in MULTIMODAL else settings
        text.choice("hidden_act", "silu", ("silu", "swish"))
        text.require({**_UNSUPPORTED, "is_causal": True})
        if model_type in _MAMBAS:
            return _mamba(settings, model_type)
        family = FAMILIES[model_type]
        is_tied = any(x.flag("tie_word_embeddings") for x in (settings, text))
        return _transformer(family.completed(text), family, is_tied)


@dataclass(frozen=True, kw_only=True)
class MambaConfig(Config):
    mixer: MambaSizes | Mamba2Sizes
    residual_in_fp32: bool


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(Config):
    intermediate_size: int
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
    delta_net: DeltaNetSizes | None
    experts: Experts | None


def _transformer(settings: Settings, family: Family, is_tied: bool) -> TransformerConfig:
    hidden_size = settings.size("hidden_size", 4096)
    intermediate_size = settings.size("intermediate_size", 11008)
    heads = settings.size("num_attention_heads", 32, MAX_HEADS)
    kv_heads = settings.size("num_key_value_heads", heads, MAX_HEADS)
    _require_multiple(settings, "num_attention_heads", heads, "num_key_value_heads", kv_heads)
    head_dim = settings.size("head_dim", hidden_size // heads, MAX_HEAD_DIM)
    max_positions = settings.size("max_position_embeddings", 2048, MAX_POSITIONS)
    rope = read_rope(settings, head_dim, max_positions, is_partial=family.hybrid)
    window = read_window(settings, family, rope.context)
    layer_types = read_layer_types(settings, family, has_window=window is not None)
    attention_bias = settings.flag("attention_bias")
    return TransformerConfig(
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


def _mamba(settings: Settings, model_type: str) -> MambaConfig:
    is_second = model_type == "mamba2"
    hidden_size = settings.size("hidden_size", 4096 if is_second else 768)
    layers = settings.size("num_hidden_layers", 64 if is_second else 32, MAX_LAYERS)
    return MambaConfig(
        vocab_size=settings.size("vocab_size", 32768 if is_second else 50280, MAX_VOCAB_SIZE),
        max_position_embeddings=NO_LIMIT,
        hidden_size=hidden_size,
        layer_types=(LINEAR,) * layers,
        rms_norm_eps=settings.number("layer_norm_epsilon", 1e-5),
        tie_word_embeddings=settings.flag("tie_word_embeddings", not is_second),
        mixer=_mamba2_sizes(settings, hidden_size)
        if is_second
        else _mamba_sizes(settings, hidden_size, is_falcon=model_type == "falcon_mamba"),
        residual_in_fp32=settings.flag("residual_in_fp32", True),
    )


def _mamba_sizes(settings: Settings, hidden_size: int, is_falcon: bool) -> MambaSizes:
    rank = math.ceil(hidden_size / 16)
    if settings.values.get("time_step_rank") != "auto":
        rank = settings.size("time_step_rank", rank)
    return MambaSizes(
        # Falcon Mamba's published `expand` does not agree with its `intermediate_size`, which wins.
        settings.size("intermediate_size", settings.size("expand", 2) * hidden_size),
        settings.size("state_size", 16, MAX_HEAD_DIM),
        settings.size("conv_kernel", 4, _MAX_CONV_KERNEL),
        settings.flag("use_bias"),
        settings.flag("use_conv_bias", True),
        rank,
        settings.number("mixer_rms_eps", 1e-6) if is_falcon else None,
    )


def _mamba2_sizes(settings: Settings, hidden_size: int) -> Mamba2Sizes:
    heads, groups = settings.size("num_heads", 128, MAX_HEADS), settings.size("n_groups", 8)
    _require_multiple(settings, "num_heads", heads, "n_groups", groups)
    channels = settings.size("expand", 2) * hidden_size
    if channels != (of_heads := heads * settings.size("head_dim", 64, MAX_HEAD_DIM)):
        problem = f"expand * hidden_size, {channels}, must equal num_heads * head_dim, {of_heads}"
        raise settings.invalid(problem)
    wanted = "a least and a greatest time step, from 0 to infinity"
    low, high = settings.get("time_step_limit", [0, math.inf], _is_range, wanted)
    return Mamba2Sizes(
        channels,
        settings.size("state_size", 128, MAX_HEAD_DIM),
        settings.size("conv_kernel", 4, _MAX_CONV_KERNEL),
        settings.flag("use_bias"),
        settings.flag("use_conv_bias", True),
        heads,
        groups,
        (float(low), math.inf if high == _INFINITY or high > _MAX_FLOAT else float(high)),
    )


def _is_range(value: Any) -> bool:
    ends = [math.inf if x == _INFINITY else x for x in value] if isinstance(value, list) else []
    are_numbers = len(ends) == 2 and all(type(x) in (int, float) for x in ends)
    return are_numbers and 0 <= ends[0] <= min(ends[1], _MAX_FLOAT)
