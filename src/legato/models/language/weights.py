"""From a checkpoint's tensors to the weights that the model computes with."""

from typing import Any

import legato as lg
from legato import Array, nn
from legato.models.checkpoint import Checkpoint
from legato.models.language import naming
from legato.models.language.config import Config
from legato.models.language.model import CausalLM
from legato.models.pretrained import quantizer
from legato.models.pretrained.state_dict import find_weights, with_weights
from legato.models.pretrained.stored import safetensors_of


def load(checkpoint: Checkpoint, config: Config, dtype: Any, quantize: str | None) -> CausalLM:
    model, layout = nn.skip_init(CausalLM, config), naming.layout(config)
    found = find_weights(model, checkpoint, safetensors_of(checkpoint), layout)
    weights = {name: prepare(config, dtype, quantize, name, x.read()) for name, x in found.items()}
    return quantizer.with_quantized_layers(with_weights(model, weights, layout.tied))


def prepare(
    config: Config, dtype: Any, quantize: str | None, name: str, tensor: Any
) -> Array | nn.QuantizedWeight:
    is_grouped = tensor.ndim >= 2 and tensor.shape[-1] % quantizer.GROUP_SIZE == 0
    if quantize and is_grouped and naming.may_be_quantized(name):
        return quantizer.quantize(lg.asarray(tensor), quantize, dtype)
    precision = lg.float32 if naming.stays_float32(name) else dtype
    return lg.asarray(naming.transformed(config, name, tensor), precision)
