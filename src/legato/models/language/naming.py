"""How each family's checkpoints name and store the weights of `CausalLM`."""

import re
from typing import Any

import numpy as np

from legato.models.language.config import Config
from legato.models.pretrained.state_dict import Half, Layout

#: A stored name may start with any of these, in this order.
_PREFIXES = ("model.", "language_model.", "backbone.")
#: Pieces of a stored name, and what the model has in their place.
_ALIASES = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    "embedding.": "embed_tokens.",
    "embeddings.": "embed_tokens.",
    "norm_f.": "norm.",
}
_EXPERTS = re.compile(r"(.*\.experts)\.(gate_proj|up_proj|down_proj)")

# A recurrent state compounds the errors of its gates, whose weights are few.
_FLOAT32 = ("A_log", "dt_bias", "dt_proj.bias", ".D")
# An error in a router changes which experts run.
_NEVER_QUANTIZED = (
    "in_proj_a.weight",
    "in_proj_b.weight",
    "x_proj.weight",
    "dt_proj.weight",
    "conv1d.weight",
    "mlp.gate.weight",
    "shared_expert_gate.weight",
)


def layout(config: Config) -> Layout:
    tied = {"lm_head.weight": "embed_tokens.weight"} if config.tie_word_embeddings else {}
    return Layout(_renamed, tied, _expert, _fused_experts)


def _renamed(key: str) -> str:
    for prefix in _PREFIXES:
        key = key.removeprefix(prefix)
    for stored, ours in _ALIASES.items():
        key = key.replace(stored, ours)
    return key


def _expert(name: str, number: int) -> str | None:
    match = _EXPERTS.fullmatch(name)
    return f"{match[1]}.{number}.{match[2]}.weight" if match else None


def _fused_experts(name: str) -> Half | None:
    """transformers 5 can save the experts already stacked, with each one's gate above its up."""
    match = _EXPERTS.fullmatch(name)
    if not match or match[2] == "down_proj":
        return None
    return Half(f"{match[1]}.gate_up_proj", is_second=match[2] == "up_proj")


def stays_float32(name: str) -> bool:
    return name.endswith(_FLOAT32)


def may_be_quantized(name: str) -> bool:
    """Whether a matrix, or a stack of them, can be a `QuantizedWeight` in the model."""
    return not name.endswith(_NEVER_QUANTIZED + _FLOAT32)


def transformed(config: Config, name: str, tensor: Any) -> Any:
    """A tensor that is not quantised, as the model computes with it."""
    if name.endswith("conv1d.weight"):
        # With the channels last, as in the inputs.
        return np.asarray(tensor)[:, 0].T
    if config.hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
        return np.asarray(tensor, np.float32) + 1
    return tensor
