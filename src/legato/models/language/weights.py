"""From a checkpoint's tensors to the weights that the network reads."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import legato as lg
from legato import Array
from legato.models.checkpoint import Checkpoint
from legato.models.language.config import Config
from legato.models.language.quantization import GROUP, Packed, pack

# A recurrent state compounds the errors of its gates, whose weights are few.
_FLOAT32 = ("A_log", "dt_bias")
_NEVER_PACKED = ("in_proj_a.weight", "in_proj_b.weight")


def read(checkpoint: Checkpoint, config: Config) -> Iterator[tuple[str, np.ndarray[Any, Any]]]:
    """The tensors that `config` calls for. Others, as of a vision tower, are left out."""
    wanted = config.shapes()
    for stored, tensor in checkpoint.tensors():
        name = stored.removeprefix("model.").removeprefix("language_model.")
        shape = wanted.pop(name, None)
        if shape == tensor.shape:
            yield name, tensor
        elif shape is not None:
            problem = f"{name} is {list(tensor.shape)}, but config.json implies {list(shape)}"
            raise checkpoint.invalid("its weights", problem)
    if wanted:
        raise checkpoint.invalid("its weights", f"{next(iter(wanted))} is missing")


def prepare(
    config: Config, name: str, tensor: Any, dtype: Any, quantize: str | None
) -> Array | Packed:
    if name.endswith(_FLOAT32):
        return lg.asarray(tensor, lg.float32)
    if name.endswith("conv1d.weight"):
        # With the channels last, as in the inputs.
        return lg.asarray(np.asarray(tensor)[:, 0].T, dtype)
    if config.hybrid and name.endswith("norm.weight") and "linear_attn" not in name:
        return lg.asarray(np.asarray(tensor, np.float32) + 1, dtype)
    packs = tensor.ndim == 2 and tensor.shape[1] % GROUP == 0 and not name.endswith(_NEVER_PACKED)
    return pack(lg.asarray(tensor), quantize) if quantize and packs else lg.asarray(tensor, dtype)
