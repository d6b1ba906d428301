"""Neural network functions and modules, with the meanings of `torch.nn` where it has them."""

from legato.nn.experts import grouped_matmul
from legato.nn.layers import LSTM, Conv1d, Conv2d, Embedding, LayerNorm, Linear, RMSNorm
from legato.nn.module import Module, skip_init
from legato.nn.quantized import (
    QuantizedEmbedding,
    QuantizedLinear,
    QuantizedWeight,
    quantized_matmul,
)
from legato.ops.core.replay import replay_ops as _replay_ops
from legato.ops.linalg.matmul import linear
from legato.ops.nn.activations import (
    celu,
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
)
from legato.ops.nn.alignment.ctc import ctc_loss
from legato.ops.nn.alignment.forced_align import forced_align
from legato.ops.nn.alignment.rnnt import rnnt_loss
from legato.ops.nn.attention.sdpa import attention
from legato.ops.nn.conv.causal_conv import causal_conv1d
from legato.ops.nn.conv.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from legato.ops.nn.conv.im2col import col2im, im2col
from legato.ops.nn.embedding import embedding
from legato.ops.nn.fake_quantize import fake_quantize
from legato.ops.nn.interpolation import interpolate
from legato.ops.nn.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
    one_hot,
    smooth_l1_loss,
)
from legato.ops.nn.normalize import normalize, weight_norm
from legato.ops.nn.norms import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from legato.ops.nn.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from legato.ops.nn.recurrent.gated_delta import gated_delta_rule
from legato.ops.nn.recurrent.lstm_gru import gru, lstm
from legato.ops.nn.recurrent.selective_scan import selective_scan
from legato.ops.nn.recurrent.ssd import ssd
from legato.ops.nn.rotary import rope
from legato.ops.nn.softmax import log_softmax, softmax
from legato.ops.pointwise.transcendental import tanh
from legato.ops.random import dropout

__all__ = [
    "LSTM",
    "Conv1d",
    "Conv2d",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "QuantizedWeight",
    "RMSNorm",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "causal_conv1d",
    "celu",
    "col2im",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "elu",
    "embedding",
    "fake_quantize",
    "forced_align",
    "gated_delta_rule",
    "gelu",
    "glu",
    "group_norm",
    "grouped_matmul",
    "gru",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "huber_loss",
    "im2col",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "logsigmoid",
    "lstm",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mish",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "prelu",
    "quantized_matmul",
    "relu",
    "relu6",
    "rms_norm",
    "rnnt_loss",
    "rope",
    "selective_scan",
    "selu",
    "sigmoid",
    "silu",
    "skip_init",
    "smooth_l1_loss",
    "softmax",
    "softplus",
    "softsign",
    "ssd",
    "tanh",
    "weight_norm",
]

_replay_ops(globals())
