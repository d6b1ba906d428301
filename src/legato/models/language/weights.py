"""From a checkpoint's tensors to the weights that the network reads."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import legato as lg
from legato import Array
from legato.models.checkpoint import Checkpoint
from legato.models.language.config import Config
from legato.models.language.quantization import GROUP, QuantizedWeight, pack
from legato.models.pretrained.state_dict import Tensor, read_state_dict

# A recurrent state compounds the errors of its gates, whose weights are few.
_FLOAT32 = ("A_log", "dt_bias")
_NEVER_PACKED = ("in_proj_a.weight", "in_proj_b.weight")


def read(checkpoint: Checkpoint, config: Config) -> Iterator[tuple[str, Tensor]]:
    tied = {"lm_head.weight": "embed_tokens.weight"} if config.tied else {}
    return read_state_dict(checkpoint, config.shapes(), ("model.", "language_model."), tied)


def prepare(
    config: Config, name: str, tensor: Any, dtype: Any, quantize: str | None
) -> Array | QuantizedWeight:
    if name.endswith(_FLOAT32):
        return lg.asarray(tensor, lg.float32)
    if name.endswith("conv1d.weight"):
        # With the channels last, as in the inputs.
        return lg.asarray(np.asarray(tensor)[:, 0].T, dtype)
    if config.hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
        return lg.asarray(np.asarray(tensor, np.float32) + 1, dtype)
    packs = tensor.ndim == 2 and tensor.shape[1] % GROUP == 0 and not name.endswith(_NEVER_PACKED)
    return pack(lg.asarray(tensor), quantize) if quantize and packs else lg.asarray(tensor, dtype)
