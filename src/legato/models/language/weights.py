"""From a checkpoint's tensors to the weights that the model computes with."""

from collections.abc import Mapping
from typing import Any

import legato as lg
from legato import nn
from legato.models.checkpoint import Checkpoint
from legato.models.gguf.checkpoint import GGUFCheckpoint
from legato.models.language import naming, quantization
from legato.models.language.config import Config
from legato.models.language.model import CausalLM
from legato.models.language.quantization import EMBEDDING
from legato.models.pretrained import quantizer
from legato.models.pretrained.act_order import ReorderedWeight, with_reordered_layers
from legato.models.pretrained.quantized_formats import tensors_of
from legato.models.pretrained.state_dict import find_weights, with_weights
from legato.models.pretrained.stored import QUANTIZED, Stored


def load(checkpoint: Checkpoint, config: Config, dtype: Any, quantize: str | None) -> CausalLM:
    model, layout = nn.skip_init(CausalLM, config), naming.layout(config)
    if isinstance(checkpoint, GGUFCheckpoint):
        tensors = checkpoint.tensors({k: x.shape for k, x in model.state_dict().items()}, dtype)
    else:
        tensors = tensors_of(checkpoint, dtype)
    return filled(model, find_weights(model, checkpoint, tensors, layout), dtype, quantize)


def filled(
    model: CausalLM, tensors: Mapping[str, Stored], dtype: Any, quantize: str | None
) -> CausalLM:
    """`model`, from `nn.skip_init`, with `tensors`, which are read one at a time."""
    formats = quantization.formats({name: x.shape for name, x in tensors.items()}, quantize)

    def prepare(name: str, tensor: Any) -> Any:
        if tensors[name].dtype == QUANTIZED:
            is_reordered_table = name == EMBEDDING and isinstance(tensor, ReorderedWeight)
            if naming.may_be_quantized(name) and not is_reordered_table:
                return tensor
            tensor = tensor.dequantize()
        elif name in formats:
            kind, group_size = formats[name]
            return quantizer.quantize(lg.asarray(tensor), kind, dtype, group_size)
        precision = lg.float32 if naming.stays_float32(name) else dtype
        return lg.asarray(naming.transformed(model.config, name, tensor), precision)

    weights = {name: prepare(name, x.read()) for name, x in tensors.items()}
    model = with_weights(model, weights, naming.layout(model.config).tied)
    return quantizer.with_quantized_layers(with_reordered_layers(model))
