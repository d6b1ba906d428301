"""From a checkpoint's tensors to the weights that the model computes with."""

import functools
from typing import Any

import numpy as np

import legato as lg
from legato import Array, nn
from legato.models.checkpoint import Checkpoint
from legato.models.language import quantization
from legato.models.language.config import Config
from legato.models.language.model import CausalLM
from legato.models.language.quantization import GROUP_SIZE, QuantizedWeight
from legato.models.pretrained.state_dict import load_weights

# A recurrent state compounds the errors of its gates, whose weights are few.
_FLOAT32 = ("A_log", "dt_bias")
_NEVER_QUANTIZED = ("in_proj_a.weight", "in_proj_b.weight")


def load(checkpoint: Checkpoint, config: Config, dtype: Any, quantize: str | None) -> CausalLM:
    tied = {"lm_head.weight": "embed_tokens.weight"} if config.tie_word_embeddings else {}
    model = load_weights(
        nn.skip_init(CausalLM, config),
        checkpoint,
        ("model.", "language_model."),
        tied,
        functools.partial(prepare, config, dtype, quantize),
    )
    return quantization.with_quantized_layers(model) if quantize else model


def prepare(
    config: Config, dtype: Any, quantize: str | None, name: str, tensor: Any
) -> Array | QuantizedWeight:
    if name.endswith(_FLOAT32):
        return lg.asarray(tensor, lg.float32)
    if name.endswith("conv1d.weight"):
        # With the channels last, as in the inputs.
        return lg.asarray(np.asarray(tensor)[:, 0].T, dtype)
    if config.hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
        return lg.asarray(np.asarray(tensor, np.float32) + 1, dtype)
    is_grouped = tensor.ndim == 2 and tensor.shape[1] % GROUP_SIZE == 0
    if quantize and is_grouped and not name.endswith(_NEVER_QUANTIZED):
        return quantization.quantize(lg.asarray(tensor), quantize, dtype)
    return lg.asarray(tensor, dtype)
