"""Which of a recogniser's matrices `quantize=` puts in which format."""

from collections.abc import Sequence
from typing import Any, TypeVar

import legato as lg
from legato import nn
from legato.models.pretrained import quantizer

_Model = TypeVar("_Model", bound=nn.Module)

# Smaller matrices save nothing worth their error. They are heads of few classes, and gates.
_MIN_WEIGHTS = 1 << 16
# With int4 these stay in 8 bits: what gives logits, what all the audio passes through, and values.
_SENSITIVE = (
    "embed_tokens",
    "head",
    "proj_out",
    "projection",
    "projector",
    "subsampling",
    "v_proj",
)


def quantized(model: _Model, kind: str | None, kept: Sequence[str] = ()) -> _Model:
    """With its linear layers and token embedding as `kind`, but those whose names hold any `kept`.

    A tied matrix stays one array.
    """
    if kind is None:
        return model
    layers = lg.tree.leaves(model, is_leaf=lambda x: isinstance(x, nn.Linear | nn.Embedding))
    matrices = {id(x.weight) for x in layers if isinstance(x, nn.Linear)}
    made: dict[int, nn.QuantizedWeight] = {}

    def convert(name: str, weight: Any) -> Any:
        is_large = id(weight) in matrices and weight.size >= _MIN_WEIGHTS
        if not (is_large and quantizer.can_quantize(weight.shape)) or any(x in name for x in kept):
            return weight
        if id(weight) not in made:
            is_sensitive = kind == "int4" and any(x in name for x in _SENSITIVE)
            made[id(weight)] = quantizer.quantize(
                weight, "int8" if is_sensitive else kind, weight.dtype
            )
        return made[id(weight)]

    leaves = (convert(name, weight) for name, weight in model.state_dict().items())
    converted: _Model = lg.tree.unflatten(lg.tree.structure(model), leaves)
    return quantizer.with_quantized_layers(converted)
