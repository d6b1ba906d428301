"""transformers' models written as GGUF files by the `gguf` package, in llama.cpp's conventions."""

import json
import re

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "mamba": "mamba",
    "falcon_mamba": "mamba",
    "mamba2": "mamba2",
}
#: The metadata that each of transformers' settings becomes.
_KEYS = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_rms_epsilon",
    "vocab_size": "vocab_size",
    "sliding_window": "attention.sliding_window",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "state_size": "ssm.state_size",
    "conv_kernel": "ssm.conv_kernel",
    "time_step_rank": "ssm.time_step_rank",
    "num_heads": "ssm.time_step_rank",
    "n_groups": "ssm.group_count",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}


def metadata_of(peer):
    config, kind = peer.config.to_dict(), peer.config.model_type
    keys = {new: config[old] for old, new in _KEYS.items() if config.get(old)}
    if "mamba" in kind:
        keys["ssm.inner_size"] = peer.backbone.layers[0].mixer.out_proj.in_features
        keys["ssm.dt_b_c_rms"] = kind == "falcon_mamba"
    else:
        rope, size = config["rope_parameters"], config["head_dim"]
        keys |= {"attention.key_length": size, "attention.value_length": size}
        keys["rope.freq_base"] = float(rope["rope_theta"])
        keys["rope.dimension_count"] = int(size * rope.get("partial_rotary_factor", 1))
        if rope["rope_type"] in ("linear", "yarn"):
            keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        if rope["rope_type"] == "yarn":
            keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if kind == "qwen3_5_text":
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["full_attention_interval"] = config["layer_types"].index("full_attention") + 1
    name = ARCHITECTURES[kind]
    return {"general.architecture": name} | {f"{name}.{key}": x for key, x in keys.items()}


def vocabulary_of(tokenizer, pre="gpt-2"):
    """A byte-level one."""
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    added = {n: 3 if x.special else 4 for n, x in tokenizer.added_tokens_decoder.items()}
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": list(map(" ".join, merges))}
    keys["token_type"] = [added.get(n, 1) for n in range(len(tokens))]
    keys["eos_token_id"] = tokenizer.eos_token_id
    template = {"tokenizer.chat_template": tokenizer.chat_template}
    return {f"tokenizer.ggml.{key}": x for key, x in keys.items()} | template


def tensors_of(peer):
    config, state = peer.config, {k: x.numpy() for k, x in peer.state_dict().items()}
    name = ARCHITECTURES[config.model_type]
    kind = next(k for k, x in gguf.MODEL_ARCH_NAMES.items() if x == name)
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    if config.tie_word_embeddings:
        del state["lm_head.weight"]
    for key, x in state.items():
        if match := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(\w+)_proj", key):
            parts = match[2].split("_")
            for part, rows in zip(parts, np.split(x, len(parts), 1), strict=True):
                tensors[f"blk.{match[1]}.ffn_{part}_exps.weight"] = rows
            continue
        if name == "llama" and re.search("[qk]_proj", key):
            x = x.reshape(-1, 2, config.head_dim // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
        if name == "qwen35":
            x = _as_qwen35(config, key, x)
        x = -np.exp(x) if key.endswith("A_log") else x[:, 0] if "conv1d.weight" in key else x
        if name == "mamba2" and x.ndim == 1 and re.search(r"(A_log|\.D|mixer.norm.weight)$", key):
            x = x.reshape(config.n_groups, -1) if "norm" in key else x[:, None]
        key = key.replace(".dt_bias", ".dt_proj.bias")
        tensors[names.get_name(key, try_suffixes=(".weight", ".bias"))] = x
    if name == "llama" and (rope := config.rope_parameters)["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = np.float32(plain / peer.model.rotary_emb.inv_freq.numpy())
    return tensors


def _as_qwen35(config, key, x):
    if key.endswith("norm.weight"):
        return x if "linear_attn" in key else x + 1
    if "linear_attn" not in key:
        return x
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    x = x.T if "out_proj" in key else x
    start = max(len(x) - values * config.linear_value_head_dim, 0)
    tiled = x[start:].reshape(keys, values // keys, -1).swapaxes(0, 1).reshape(x[start:].shape)
    x = np.concatenate([x[:start], tiled])
    return x.T if "out_proj" in key else x


def write(path, metadata, tensors, **options):
    """A tensor is an array, or its bytes and their type. A key that is None is left out."""
    metadata = {key: x for key, x in metadata.items() if x is not None and x != []}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, x in metadata.items():
        kind = gguf.GGUFValueType.get_type(x)
        writer.add_key_value(key, x, gguf.GGUFValueType.UINT32 if type(x) is int else kind)
    for name, x in tensors.items():
        data, kind = x if isinstance(x, tuple) else (x, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(shape, kind, seed=0):
    """Any bytes, but for the blocks' float16 scales, as `gguf` cannot make the K types."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    ends = {Type.Q2_K: [80, 82], Type.Q3_K: [108], Type.Q6_K: [208]}
    has_two = kind in (Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K)
    for at in ends.get(kind, [0, 2] if has_two else [0]):
        scales = random.normal(0, 1e-3, (len(blocks), 1)).astype(np.float16)
        blocks[:, at : at + 2] = scales.view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)
