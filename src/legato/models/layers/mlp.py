"""Feed-forward blocks."""

import functools
from collections.abc import Callable, Mapping

from legato import Array, nn

_TANH_GELU = functools.partial(nn.gelu, approximate="tanh")
#: By transformers' names.
ACTIVATIONS: Mapping[str, Callable[[Array], Array]] = {
    "gelu": nn.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": nn.relu,
    "silu": nn.silu,
    "swish": nn.silu,
}


class GatedMLP(nn.Module):
    """SwiGLU."""

    def __init__(self, hidden_size: int, intermediate_size: int, bias: bool) -> None:
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(nn.silu(self.gate_proj(x)) * self.up_proj(x))
