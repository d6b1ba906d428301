"""The residual blocks of transformers and of Mamba. Modules have transformers' names."""

from typing import Any

import legato as lg
from legato import Array, nn
from legato.generation.kv_cache import Positions
from legato.models.language.config import Config, Experts, MambaConfig, TransformerConfig
from legato.models.language.layer_types import LINEAR, SLIDING
from legato.models.layers.attention import GroupedQueryAttention
from legato.models.layers.experts import SparseMoE
from legato.models.layers.gated_delta_net import GatedDeltaNet
from legato.models.layers.mamba import Mamba2Mixer, MambaMixer, MambaSizes
from legato.models.layers.mlp import GatedMLP
from legato.models.layers.rope import RotaryEmbedding


class DecoderLayer(nn.Module):
    def __init__(self, config: TransformerConfig, number: int) -> None:
        size, eps, kind = config.hidden_size, config.rms_norm_eps, config.layer_types[number]
        self.is_linear = kind == LINEAR
        if self.is_linear:
            assert config.delta_net
            self.linear_attn = GatedDeltaNet(size, config.delta_net, eps)
        else:
            self.self_attn = GroupedQueryAttention(
                size,
                config.num_attention_heads,
                config.num_key_value_heads,
                config.head_dim,
                RotaryEmbedding(config.rope.frequencies, config.rope.attention_factor),
                qkv_bias=config.qkv_bias,
                output_bias=config.output_bias,
                qk_norm_eps=eps if config.qk_norm else None,
                gated=config.hybrid,
                window=config.sliding_window if kind == SLIDING else None,
            )
        self.mlp = (
            _mixture(size, config.experts)
            if config.experts and number in config.experts.layers
            else GatedMLP(size, config.intermediate_size, config.mlp_bias)
        )
        self.input_layernorm = nn.RMSNorm(size, eps)
        self.post_attention_layernorm = nn.RMSNorm(size, eps)

    @property
    def mixer(self) -> Any:
        return self.linear_attn if self.is_linear else self.self_attn

    def __call__(self, x: Array, positions: Positions, cache: Any) -> tuple[Array, Any]:
        y, cache = self.mixer(self.input_layernorm(x), positions, cache)
        x = x + y
        return x + self.mlp(self.post_attention_layernorm(x)), cache


class SharedExpertMoE(SparseMoE):
    """Every token also takes one more expert, which has a gate of its own."""

    def __init__(self, hidden_size: int, *routed: Any, shared_size: int) -> None:
        super().__init__(hidden_size, *routed)
        self.shared_expert = GatedMLP(hidden_size, shared_size, bias=False)
        self.shared_expert_gate = nn.Linear(hidden_size, 1, bias=False)

    def __call__(self, x: Array) -> Array:
        return super().__call__(x) + nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)


def _mixture(hidden_size: int, x: Experts) -> SparseMoE:
    routed = x.moe_intermediate_size, x.num_experts, x.num_experts_per_tok, x.norm_topk_prob
    if shared_size := x.shared_expert_intermediate_size:
        return SharedExpertMoE(hidden_size, *routed, shared_size=shared_size)
    return SparseMoE(hidden_size, *routed)


class MambaBlock(nn.Module):
    def __init__(self, config: MambaConfig) -> None:
        size, eps = config.hidden_size, config.rms_norm_eps
        self.residual_in_fp32 = config.residual_in_fp32
        self.norm = nn.RMSNorm(size, eps)
        self.mixer = (
            MambaMixer(size, config.mixer)
            if isinstance(config.mixer, MambaSizes)
            else Mamba2Mixer(size, config.mixer, eps)
        )

    def __call__(self, x: Array, positions: Positions, state: Any) -> tuple[Array, Any]:
        y, state = self.mixer(normed(self.norm, x), positions, state)
        return (x.astype(lg.float32) if self.residual_in_fp32 else x) + y, state


def normed(norm: nn.RMSNorm, residual: Array) -> Array:
    """In the dtype of the weights, as the `residual` may be wider."""
    assert norm.weight is not None
    return norm(residual).astype(norm.weight.dtype)


def block(config: Config, number: int) -> DecoderLayer | MambaBlock:
    if isinstance(config, MambaConfig):
        return MambaBlock(config)
    assert isinstance(config, TransformerConfig)
    return DecoderLayer(config, number)
