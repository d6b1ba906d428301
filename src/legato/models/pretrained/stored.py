"""A checkpoint's tensors as its headers describe them, each read when it is needed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from legato.models.checkpoint import Checkpoint, optional

Tensor: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Stored:
    file: str
    shape: tuple[int, ...]
    #: As safetensors names it.
    dtype: str
    read: Callable[[], Any]


def safetensors_of(checkpoint: Checkpoint) -> Iterator[tuple[str, Stored]]:
    """Only headers are read, so that a refusal is quick."""
    for path in checkpoint.weight_files():
        with _opened(checkpoint, path) as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            headers = {key: (tuple(x.get_shape()), x.get_dtype()) for key, x in slices.items()}
        for key, (shape, dtype) in headers.items():
            read = functools.partial(_read, checkpoint, path, key)
            yield key, Stored(path.name, shape, dtype, read)


def _read(checkpoint: Checkpoint, path: Path, key: str) -> Tensor:
    with _opened(checkpoint, path) as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor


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
