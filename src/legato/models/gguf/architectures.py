"""A GGUF file's metadata as the `config.json` that transformers would have."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from legato.models.gguf.header import TensorInfo
from legato.models.pretrained.added_tokens import Json
from legato.models.settings import (
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_POSITIONS,
    Settings,
    list_of,
)

Tensors = Mapping[str, TensorInfo]

#: The `model_type` of each. Mistral and Mixtral are "llama" too.
_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen2moe": "qwen2_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "mamba": "mamba",
    "mamba2": "mamba2",
}
#: What would change the result, as `Settings.require` takes it.
_UNSUPPORTED = {
    "attention.causal": True,
    "attention.clamp_kqv": None,
    "attention.max_alibi_bias": None,
    "attention.scale": None,
    "embedding_scale": None,
    "expert_gating_func": 1,
    "expert_weights_scale": 1,
    "logit_scale": None,
    "residual_scale": None,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": None,
}
EMBEDDING, ROPE_FACTORS = "token_embd.weight", "rope_freqs.weight"


def scoped(metadata: Settings, prefix: str) -> Settings:
    """The keys that start with `prefix`, without it."""
    values = {k.removeprefix(prefix): x for k, x in metadata.values.items() if k.startswith(prefix)}
    return Settings(values, lambda problem: metadata.invalid(f"{prefix}{problem}"))


def architecture_of(metadata: Settings) -> str:
    metadata.choice("general.type", "model", ["model"])
    metadata.require({"prism.hadamard.version": None})
    return metadata.choice("general.architecture", None, _MODEL_TYPES)


def read_config(metadata: Settings, tensors: Tensors, read: Callable[[str], Any]) -> Json:
    """`read` gives a tensor's values."""
    name = architecture_of(metadata)
    keys = scoped(metadata, f"{name}.")
    keys.require(_UNSUPPORTED)
    if EMBEDDING not in tensors:
        raise metadata.invalid(f"{EMBEDDING} is missing")
    # Layers that predict further tokens come last, and are not used.
    further = keys.count("nextn_predict_layers", 0, MAX_LAYERS)
    layers = _size(keys, "block_count", MAX_LAYERS) - further
    config: Json = {
        "model_type": _MODEL_TYPES[name],
        "vocab_size": tensors[EMBEDDING].shape[0],
        "hidden_size": _size(keys, "embedding_length"),
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": further,
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    if name.startswith("mamba"):
        return config | _mamba(keys, config, tensors)
    config |= _attention(keys, config, tensors)
    rotated = keys.size("rope.dimension_count", config["head_dim"], MAX_HEAD_DIM)
    config["rope_parameters"] = _rope(keys, config, tensors, read)
    if name.startswith("qwen35"):
        # The half keeps a quotient that is rounded down from losing an element.
        share = min((rotated + 0.5) / config["head_dim"], 1)
        config |= _delta_net(keys, layers) | {"partial_rotary_factor": share}
    else:
        keys.require({"rope.dimension_count": config["head_dim"]})
    experts: int = keys.count("expert_count", 0)
    if experts or name.endswith("moe"):
        config |= _experts(keys, name, layers, tensors)
    elif "feed_forward_length" not in keys:
        raise keys.invalid("feed_forward_length is missing")
    if name == "llama" and (window := keys.count("attention.sliding_window", 0)):
        model_type = "mixtral" if "num_experts" in config else "mistral"
        config |= {"model_type": model_type, "sliding_window": window}
    return config


def _size(keys: Settings, name: str, *most: int) -> int:
    size = keys.size(name, None, *most)
    if size is None:
        raise keys.invalid(f"{name} is missing")
    return size


def _attention(keys: Settings, config: Json, tensors: Tensors) -> Json:
    heads = _size(keys, "attention.head_count", MAX_HEADS)
    usual = max(config["hidden_size"] // heads, 1)
    head_dim = keys.size("attention.key_length", usual, MAX_HEAD_DIM)
    keys.require({"attention.value_length": head_dim})
    return {
        "max_position_embeddings": _size(keys, "context_length", MAX_POSITIONS),
        "intermediate_size": keys.count("feed_forward_length", None) or None,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads, MAX_HEADS),
        "head_dim": head_dim,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "attention_bias": any(name.endswith("attn_output.bias") for name in tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }


def _rope(keys: Settings, config: Json, tensors: Tensors, read: Callable[[str], Any]) -> Json:
    rope: Json = {"rope_theta": keys.number("rope.freq_base", 10000, above=1)}
    scaling = scoped(keys, "rope.scaling.")
    kind = scaling.choice("type", "linear", ("none", "linear", "yarn"))
    # 0 stands for none, and files from before YaRN have another key.
    factor = scaling.number("factor", keys.number("rope.scale_linear", 1, -1), -1) or 1
    if kind == "yarn":
        if ROPE_FACTORS in tensors:
            raise scaling.invalid(f"type 'yarn' is not supported together with {ROPE_FACTORS}")
        context = config["max_position_embeddings"]
        trained = scaling.size("original_context_length", context, MAX_POSITIONS)
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": trained,
            "attention_factor": scaling.values.get("yarn_attn_factor"),
            "beta_fast": scaling.values.get("yarn_beta_fast"),
            "beta_slow": scaling.values.get("yarn_beta_slow"),
            "truncate": scaling.flag("yarn_truncate", True),
        }
    factor = factor if kind == "linear" else 1
    if ROPE_FACTORS not in tensors:
        return rope if factor == 1 else rope | {"rope_type": "linear", "factor": factor}
    if (shape := tensors[ROPE_FACTORS].shape) != (pairs := config["head_dim"] // 2,):
        raise keys.invalid(f"rope: {ROPE_FACTORS} is {list(shape)}, not [{pairs}]")
    factors = [factor * x for x in read(ROPE_FACTORS).tolist()]
    return rope | {"rope_type": "factors", "factors": factors}


def _experts(keys: Settings, name: str, layers: int, tensors: Tensors) -> Json:
    def rows(suffix: str) -> int | None:
        """Older files leave these sizes out."""
        matrices = (x for key, x in tensors.items() if key.endswith(suffix) and len(x.shape) > 1)
        return next((x.shape[-2] for x in matrices), None)

    return {
        "model_type": "mixtral" if name == "llama" else _MODEL_TYPES[name],
        "num_experts": _size(keys, "expert_count"),
        "num_experts_per_tok": _size(keys, "expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length", rows("up_exps.weight")),
        "shared_expert_intermediate_size": rows("ffn_up_shexp.weight"),
        "norm_topk_prob": keys.flag("expert_weights_norm", name != "qwen2moe"),
        "mlp_only_layers": [n for n in range(layers) if f"blk.{n}.ffn_up.weight" in tensors],
    }


def _delta_net(keys: Settings, layers: int) -> Json:
    heads = _size(keys, "ssm.time_step_rank", MAX_HEADS)
    are_flags = list_of(lambda x: x in (False, True))
    recurrent = keys.get("attention.recurrent_layers", [], are_flags, "a list of flags")
    kinds = ["linear_attention" if x else "full_attention" for x in recurrent[:layers]]
    return {
        "layer_types": kinds or None,
        "full_attention_interval": keys.size("full_attention_interval", 4),
        "linear_conv_kernel_dim": _size(keys, "ssm.conv_kernel"),
        "linear_key_head_dim": _size(keys, "ssm.state_size"),
        "linear_num_key_heads": _size(keys, "ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": _size(keys, "ssm.inner_size") // heads,
    }


def _mamba(keys: Settings, config: Json, tensors: Tensors) -> Json:
    channels, rank = _size(keys, "ssm.inner_size"), _size(keys, "ssm.time_step_rank")
    common = {
        "state_size": _size(keys, "ssm.state_size"),
        "conv_kernel": _size(keys, "ssm.conv_kernel"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_rms_epsilon"),
        "use_bias": "blk.0.ssm_in.bias" in tensors,
        "use_conv_bias": "blk.0.ssm_conv1d.bias" in tensors,
    }
    if config["model_type"] == "mamba":
        model_type = "falcon_mamba" if keys.flag("ssm.dt_b_c_rms") else "mamba"
        sizes = {"intermediate_size": channels, "time_step_rank": rank}
        return common | sizes | {"model_type": model_type}
    return common | {
        "expand": math.ceil(channels / config["hidden_size"]),
        "num_heads": rank,
        "head_dim": channels // rank,
        "n_groups": keys.size("ssm.group_count", 1),
    }
