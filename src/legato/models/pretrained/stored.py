"""A checkpoint's tensors as its headers describe them, each read when it is needed."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

import legato as lg
from legato.models.checkpoint import Checkpoint, optional

Tensor: TypeAlias = np.ndarray[Any, Any]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

#: The `dtype` of a matrix that is read as a `QuantizedWeight`, or a `ReorderedWeight`.
QUANTIZED = "quantised"
FLOATS = ("F64", "F32", "F16", "BF16")
_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
}


@dataclass(frozen=True)
class Stored:
    file: str
    shape: tuple[int, ...]
    #: As safetensors names it, or `QUANTIZED`.
    dtype: str
    read: Callable[[], Any]


def safetensors_of(checkpoint: Checkpoint) -> Iterator[tuple[str, Stored]]:
    """Only headers are read, so that a refusal is quick."""
    for path in checkpoint.weight_files():
        invalid = functools.partial(checkpoint.invalid, path.name)
        start, header = _header(path, invalid)
        for key in sorted(header.keys() - {"__metadata__"}):
            entry = header[key]
            read = functools.partial(_read, path, start, entry, invalid)
            yield key, Stored(path.name, tuple(entry["shape"]), entry["dtype"], read)


def read_bytes(
    path: Path, offset: int, nbytes: int, invalid: Callable[[object], lg.FileError]
) -> Tensor:
    try:
        data = np.fromfile(path, np.uint8, nbytes, offset=offset)
    except OSError as error:
        raise invalid(error.strerror) from None
    if data.size != nbytes:
        raise invalid("it was cut short while it was being read")
    return data


def _header(path: Path, invalid: Callable[[object], lg.FileError]) -> tuple[int, dict[str, Any]]:
    """Where the data start, and the table. safetensors checks it, but gives NumPy no float8."""
    safetensors = optional("safetensors")
    if not path.is_file():
        raise invalid("it is not a regular file, or is a broken link")
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            return 8 + length, json.loads(file.read(length))
    except (OSError, safetensors.SafetensorError) as error:
        raise invalid(error) from None


def _read(
    path: Path, start: int, entry: dict[str, Any], invalid: Callable[[object], lg.FileError]
) -> Tensor:
    begin, end = entry["data_offsets"]
    data = read_bytes(path, start + begin, end - begin, invalid)
    tensor: Tensor = data.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return tensor
