"""The lowerings, one family a file. Importing this fills the registry."""

from legato.torch.ops import (
    attention,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    layers,
    matmul,
    numbers,
    quantization,
    random,
    recurrent,
    reductions,
    shapes,
    signal,
)

__all__ = [
    "attention",
    "control",
    "convolution",
    "creation",
    "elementwise",
    "indexing",
    "layers",
    "matmul",
    "numbers",
    "quantization",
    "random",
    "recurrent",
    "reductions",
    "shapes",
    "signal",
]
