"""Neural network functions, with the meanings of `torch.nn.functional` where it has them."""

from legato.ops.activations import embedding, gelu, layer_norm, log_softmax, relu, softmax
from legato.ops.attention import attention
from legato.ops.convolution import conv1d, im2col
from legato.ops.linalg import linear

__all__ = [
    "attention",
    "conv1d",
    "embedding",
    "gelu",
    "im2col",
    "layer_norm",
    "linear",
    "log_softmax",
    "relu",
    "softmax",
]
