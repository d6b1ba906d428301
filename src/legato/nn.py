"""Neural network functions, with the meanings of `torch.nn.functional` where it has them."""

from legato.ops.activations import gelu, relu
from legato.ops.attention import attention
from legato.ops.convolution import conv1d, im2col
from legato.ops.embedding import embedding
from legato.ops.linalg import linear
from legato.ops.norms import layer_norm
from legato.ops.softmax import log_softmax, softmax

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
