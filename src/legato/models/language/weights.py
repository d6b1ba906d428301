"""From a checkpoint's tensors to the weights that the model computes with."""

from collections.abc import Mapping
from typing import Any

import legato as lg
from legato import Array, nn
from legato.models.checkpoint import Checkpoint
from legato.models.language import naming, quantization
from legato.models.language.config import Config
from legato.models.language.model import CausalLM
from legato.models.pretrained import quantizer
from legato.models.pretrained.state_dict import find_weights, with_weights
from legato.models.pretrained.stored import Stored, safetensors_of


def load(checkpoint: Checkpoint, config: Config, dtype: Any, quantize: str | None) -> CausalLM:
    model, layout = nn.skip_init(CausalLM, config), naming.layout(config)
    found = find_weights(model, checkpoint, safetensors_of(checkpoint), layout)
    return filled(model, found, dtype, quantize)


def filled(
    model: CausalLM, tensors: Mapping[str, Stored], dtype: Any, quantize: str | None
) -> CausalLM:
    """`model`, from `nn.skip_init`, with `tensors`, which are read one at a time."""
    formats = quantization.formats({name: x.shape for name, x in tensors.items()}, quantize)

    def prepare(name: str, tensor: Any) -> Array | nn.QuantizedWeight:
        if name in formats:
            kind, group_size = formats[name]
            return quantizer.quantize(lg.asarray(tensor), kind, dtype, group_size)
        precision = lg.float32 if naming.stays_float32(name) else dtype
        return lg.asarray(naming.transformed(model.config, name, tensor), precision)

    weights = {name: prepare(name, x.read()) for name, x in tensors.items()}
    tied = naming.layout(model.config).tied
    return quantizer.with_quantized_layers(with_weights(model, weights, tied))
