"""What the decoders share."""

from __future__ import annotations

import importlib
from typing import Any, TypeAlias

import numpy as np

from legato.ir.errors import DependencyError

Samples: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]
#: [frames, channels], and their rate. A decoder gives at least one, which may be empty.
Block: TypeAlias = tuple[Samples, int]

#: Frames read at a time. A header may claim any length, so nothing is allocated on its word.
BLOCK_FRAMES = 1 << 17


class Undecodable(Exception):
    """Its text says why."""


def package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DependencyError(f'reading audio needs {name}, of legato\'s extra "models"') from error
