"""A checkpoint's tensors, checked against the shapes of a model's modules."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np

import legato as lg
from legato.models.checkpoint import Checkpoint
from legato.models.pretrained.act_order import alike
from legato.models.pretrained.stored import FLOATS, QUANTIZED, Stored, safetensors_of
from legato.models.pretrained.stored import Tensor as Tensor

_Model = TypeVar("_Model", bound=lg.nn.Module)


class Half(NamedTuple):
    """Half the rows of each matrix in a stored tensor."""

    name: str
    is_second: bool


@dataclass(frozen=True)
class Layout:
    """Where a checkpoint has a model's weights. Each is looked for under its own name first."""

    #: The model's spelling of a stored name.
    rename: Callable[[str], str]
    #: An output matrix's embedding. Either stands for the other if that is not stored, and they
    #: are one array unless both are stored and they differ.
    tied: Mapping[str, str]
    #: For a weight that may be stored as one tensor for each index of its first axis, their names.
    part: Callable[[str, int], str | None] = lambda name, index: None
    #: For a weight that may be stored together with another, where it is.
    half: Callable[[str], Half | None] = lambda name: None


def load_weights(
    model: _Model,
    checkpoint: Checkpoint,
    prefixes: Sequence[str],
    tied: Mapping[str, str],
    prepare: Callable[[str, Tensor], Any],
    aliases: Mapping[str, str] = MappingProxyType({}),
) -> _Model:
    """`model`, from `nn.skip_init`, with what `prepare` makes of each tensor as it is read.

    A stored name may start with any of `prefixes`, in their order, and the rest may be one of
    `aliases`. For `tied`, see `Layout`.
    """
    checkpoint.config.require({"quantization_config": None})
    rename = functools.partial(weight_name, prefixes=prefixes, aliases=aliases)
    found = find_weights(model, checkpoint, safetensors_of(checkpoint), Layout(rename, tied))
    return with_weights(model, {name: prepare(name, x.read()) for name, x in found.items()}, tied)


def weight_name(key: str, prefixes: Sequence[str], aliases: Mapping[str, str]) -> str:
    """A model's name for the tensor that is stored as `key`."""
    for prefix in prefixes:
        key = key.removeprefix(prefix)
    return aliases.get(key, key)


def with_weights(model: _Model, weights: Mapping[str, Any], tied: Mapping[str, str]) -> _Model:
    leaves = (weights[name if name in weights else tied[name]] for name in model.state_dict())
    loaded: _Model = lg.tree.unflatten(lg.tree.structure(model), leaves)
    return loaded


def find_weights(
    model: lg.nn.Module,
    checkpoint: Checkpoint,
    tensors: Iterable[tuple[str, Stored]],
    layout: Layout,
) -> dict[str, Stored]:
    """Each weight that is not just its tied embedding. Others, as of a vision tower, are left."""
    stored: dict[str, list[Stored]] = {}
    for key, tensor in tensors:
        stored.setdefault(layout.rename(key), []).append(tensor)
    for output, embedding in layout.tied.items():
        if output in stored and embedding not in stored:
            stored[embedding] = stored.pop(output)

    def checked(name: str, shape: tuple[int, ...]) -> Stored:
        if name not in stored:
            raise checkpoint.invalid("its weights", f"{name} is missing")
        tensor, *others = stored[name]
        if others:
            problem = f"{name} is stored twice; it is in {tensor.file} too"
            raise checkpoint.invalid(others[0].file, problem)
        if tensor.shape != shape:
            problem = f"{name} is {list(tensor.shape)}, but config.json implies {list(shape)}"
        elif tensor.dtype not in (*FLOATS, QUANTIZED):
            problem = f"{name} is {tensor.dtype}, and only {', '.join(FLOATS)} are supported"
        else:
            return tensor
        raise checkpoint.invalid(tensor.file, problem)

    def find(name: str, shape: tuple[int, ...]) -> Stored:
        if name not in stored:
            if (half := layout.half(name)) and half.name in stored:
                whole = checked(half.name, (*shape[:-2], 2 * shape[-2], shape[-1]))
                rows = slice(shape[-2], None) if half.is_second else slice(shape[-2])
                return replace(whole, shape=shape, read=lambda: _rows(whole, rows))
            if layout.part(name, 0):
                parts = [checked(str(layout.part(name, n)), shape[1:]) for n in range(shape[0])]
                return replace(parts[0], shape=shape, read=_stacking(checkpoint, name, parts))
        return checked(name, shape)

    found = {
        name: find(name, spec.shape)
        for name, spec in model.state_dict().items()
        if name in stored or name not in layout.tied
    }
    for output, embedding in layout.tied.items():
        pair = [found[x] for x in (output, embedding) if x in found and found[x].dtype in FLOATS]
        if len(pair) == 2 and np.array_equal(*(x.read() for x in pair)):
            del found[output]
    return found


def _rows(tensor: Stored, rows: slice) -> Any:
    return tensor.read()[(*[slice(None)] * (len(tensor.shape) - 2), rows)]


def _stacking(checkpoint: Checkpoint, name: str, parts: Sequence[Stored]) -> Callable[[], Any]:
    problem = f"the experts of {name} are not all quantised alike"
    if len({part.dtype == QUANTIZED for part in parts}) > 1:
        raise checkpoint.invalid("its weights", problem)

    def read() -> Any:
        if parts[0].dtype != QUANTIZED:
            return np.stack([part.read() for part in parts])
        weights = alike([part.read() for part in parts])
        if len({repr(weight) for weight in weights}) > 1:
            raise checkpoint.invalid("its weights", problem)
        return lg.tree.map(lambda *arrays: lg.stack(arrays), *weights)

    return read
