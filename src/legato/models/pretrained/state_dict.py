"""A checkpoint's tensors, checked against the shapes of a model's modules."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

import numpy as np

import legato as lg
from legato.models.checkpoint import Checkpoint, optional

_Model = TypeVar("_Model", bound=lg.nn.Module)
Shapes: TypeAlias = dict[str, tuple[int, ...]]
#: The file and key of each tensor.
Places: TypeAlias = dict[str, tuple[Path, str]]
Tensor: TypeAlias = np.ndarray[Any, Any]

_DTYPES = ("F64", "F32", "F16", "BF16")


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
    `aliases`. `tied` maps an output matrix to its embedding. Either stands for the other if that
    is not stored, and they are one array unless both are stored and they differ.
    """
    shapes = {name: spec.shape for name, spec in model.state_dict().items()}
    stored = _find(checkpoint, shapes, prefixes, aliases)
    weights = {name: prepare(name, x) for name, x in _read(checkpoint, shapes, stored, tied)}
    leaves = (weights[name if name in weights else tied[name]] for name in shapes)
    loaded: _Model = lg.tree.unflatten(lg.tree.structure(model), leaves)
    return loaded


def _read(
    checkpoint: Checkpoint, shapes: Shapes, stored: Places, tied: Mapping[str, str]
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of `shapes`, one at a time. Others, as of a vision tower, are left out."""
    for output, embedding in tied.items():
        if output in stored and embedding not in stored:
            stored[embedding] = stored.pop(output)
    for name in shapes:
        if name not in stored and name not in tied:
            raise checkpoint.invalid("its weights", f"{name} is missing")

    def read(name: str) -> Tensor:
        path, key = stored[name]
        with _opened(checkpoint, path) as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    for name in stored:
        tensor = read(name)
        if not (name in tied and np.array_equal(tensor, read(tied[name]))):
            yield name, tensor


def _find(
    checkpoint: Checkpoint, shapes: Shapes, prefixes: Sequence[str], aliases: Mapping[str, str]
) -> Places:
    """Only headers are read, so that a refusal is quick."""
    found: Places = {}
    for path in checkpoint.weight_files():
        with _opened(checkpoint, path) as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            headers = {key: (x.get_shape(), x.get_dtype()) for key, x in slices.items()}
        for key, (shape, dtype) in headers.items():
            name = key
            for prefix in prefixes:
                name = name.removeprefix(prefix)
            if (name := aliases.get(name, name)) not in shapes:
                continue
            if name in found:
                problem = f"{name} is stored twice; it is in {found[name][0].name} too"
            elif tuple(shape) != shapes[name]:
                problem = f"{name} is {shape}, but config.json implies {list(shapes[name])}"
            elif dtype not in _DTYPES:
                problem = f"{name} is {dtype}, and only {', '.join(_DTYPES)} are supported"
            else:
                found[name] = path, key
                continue
            raise checkpoint.invalid(path.name, problem)
    return found


@contextlib.contextmanager
def _opened(checkpoint: Checkpoint, path: Path) -> Iterator[Any]:
    safetensors = optional("safetensors")
    if not path.is_file():
        raise checkpoint.invalid(path.name, "it is not a regular file, or is a broken link")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise checkpoint.invalid(path.name, error) from None
