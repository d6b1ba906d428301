"""The sparse mixture of experts of Mixtral and Qwen3-MoE."""

from typing import Any

import legato as lg
from legato import Array, nn


class Experts(nn.Module):
    """SwiGLU blocks, whose weights are stacked as [experts, out, in]."""

    def __init__(self, hidden_size: int, intermediate_size: int, num_experts: int) -> None:
        self.gate_proj: Any = lg.Spec([num_experts, intermediate_size, hidden_size])
        self.up_proj: Any = lg.Spec([num_experts, intermediate_size, hidden_size])
        self.down_proj: Any = lg.Spec([num_experts, hidden_size, intermediate_size])

    def __call__(self, x: Array, chosen: Array) -> Array:
        """[..., k, hidden], for tokens [..., hidden] and their experts [..., k]."""
        gate = nn.grouped_matmul(x[..., None, :], self.gate_proj, chosen)
        up = nn.grouped_matmul(x[..., None, :], self.up_proj, chosen)
        return nn.grouped_matmul(nn.silu(gate) * up, self.down_proj, chosen)


class SparseMoE(nn.Module):
    """Each token takes its `top_k` likeliest experts. With `normalize`, their shares sum to 1."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        normalize: bool,
    ) -> None:
        self.top_k, self.normalize = top_k, normalize
        self.gate = nn.Linear(hidden_size, num_experts, bias=False)
        self.experts = Experts(hidden_size, intermediate_size, num_experts)

    def __call__(self, x: Array) -> Array:
        probabilities = nn.softmax(self.gate(x).astype(lg.float32), -1)
        shares, chosen = lg.top_k(probabilities, self.top_k)
        if self.normalize:
            shares = shares / shares.sum(-1, keepdims=True)
        return (self.experts(x, chosen) * shares[..., None]).sum(-2).astype(x.dtype)
