"""The header of a GGUF file: its metadata, and where its tensors lie.

The `gguf` package's reader trusts every count, and makes an array of each string of a vocabulary.
"""

from __future__ import annotations

import itertools
import math
import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import legato as lg
from legato.models.checkpoint import optional
from legato.models.pretrained.stored import Tensor, read_bytes
from legato.models.settings import is_integer

# Each is far above any published model's. Strings and numbers count over all arrays.
_MAX_KEYS = _MAX_TENSORS = 2**16
_MAX_ITEMS = 2**22
_MAX_STRINGS = 2**21
_MAX_HEADER_BYTES = 2**27
_MAX_ALIGNMENT = 2**20
_MAX_RANK = 4

_MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
#: By the format's numbers for the types of values.
_NUMBERS = {n: f"<{code}" for n, code in enumerate("BbHhIif?  Qqd") if code != " "}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    #: With the axis of a row last, as in NumPy. The file lists them the other way round.
    shape: tuple[int, ...]
    #: A `gguf.GGMLQuantizationType`.
    type: Any
    offset: int
    nbytes: int

    def read(self, invalid: Callable[[object], lg.FileError]) -> Tensor:
        """uint8 [..., the bytes of a row]."""
        data = read_bytes(self.path, self.offset, self.nbytes, invalid)
        return data.reshape(*self.shape[:-1], -1)


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(path: Path, invalid: Callable[[object], lg.FileError]) -> Header:
    if not path.is_file():
        raise invalid("it is not a regular file, or is a broken link")
    try:
        with path.open("rb") as file:
            magic = file.read(len(_MAGIC))
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if magic == _MAGIC else None
    except OSError as error:
        raise invalid(error.strerror) from None
    if data is None:
        raise invalid("it is cut short" if _MAGIC.startswith(magic) else "it is not a GGUF file")
    with data:
        return _Parser(data, invalid).header(path)


class _Parser:
    def __init__(self, data: mmap.mmap, invalid: Callable[[object], lg.FileError]) -> None:
        self._data, self._invalid, self._at = data, invalid, len(_MAGIC)
        self._end = min(len(data), _MAX_HEADER_BYTES)
        self._items_left, self._strings_left = _MAX_ITEMS, _MAX_STRINGS
        #: What is being read, for errors.
        self._part = "its header"

    def header(self, path: Path) -> Header:
        if (version := self._number("<I")) not in (2, 3):
            problem = f"version {version}" if version & 0xFFFF else "a big-endian file"
            raise self._invalid(f"{problem} is not supported, only little-endian versions 2 and 3")
        tensors, keys = self._count(_MAX_TENSORS, "tensors"), self._count(_MAX_KEYS, "keys")
        metadata = self._table(keys, self._value)
        entries = self._table(tensors, self._tensor)
        alignment = metadata.get("general.alignment", 32)
        if not is_integer(alignment, 1, _MAX_ALIGNMENT) or alignment & (alignment - 1):
            raise self._invalid(f"general.alignment must be a power of two up to {_MAX_ALIGNMENT}")
        start = self._at + -self._at % alignment
        found = {
            name: TensorInfo(path, shape, kind, start + offset, nbytes)
            for name, (shape, kind, offset, nbytes) in entries.items()
        }
        self._check_places(found, alignment)
        return Header(metadata, found)

    def _table(self, count: int, read: Callable[[], Any]) -> dict[str, Any]:
        table = {}
        for _ in range(count):
            self._part = "its header"
            (name,) = self._strings(1)
            self._part = f"{name!r:.80}"
            if name in table:
                raise self._invalid(f"{self._part} is there twice")
            table[name] = read()
        return table

    def _value(self) -> Any:
        is_array = (kind := self._number("<I")) == _ARRAY
        if is_array:
            kind = self._number("<I")
        if kind != _STRING and kind not in _NUMBERS:
            raise self._invalid(f"{self._part} has values of type {kind}, which is not supported")
        left = self._strings_left if kind == _STRING else self._items_left
        count = self._count(left, "items") if is_array else 1
        if kind == _STRING:
            self._strings_left = max(left - count, 0)
            values = self._strings(count)
        else:
            self._items_left = max(left - count, 0)
            dtype = np.dtype(_NUMBERS[kind])
            values = np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()
        return values if is_array else values[0]

    def _tensor(self) -> tuple[tuple[int, ...], Any, int, int]:
        if not 1 <= (rank := self._number("<I")) <= _MAX_RANK:
            raise self._invalid(f"{self._part} has {rank} dimensions, not 1 to {_MAX_RANK}")
        shape = tuple(self._number("<Q") for _ in range(rank))[::-1]
        number, offset, gguf = self._number("<I"), self._number("<Q"), optional("gguf")
        if number not in gguf.GGML_QUANT_SIZES:
            raise self._invalid(f"{self._part} is of type {number}, unknown to the gguf package")
        kind = gguf.GGMLQuantizationType(number)
        weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
        if not all(shape) or shape[-1] % weights:
            raise self._invalid(f"{self._part} cannot be {list(shape)} in {kind.name}")
        return shape, kind, offset, math.prod(shape) // weights * nbytes

    def _check_places(self, tensors: dict[str, TensorInfo], alignment: int) -> None:
        """As none overlap, a model takes memory in proportion to its file."""
        ordered, size = sorted(tensors.items(), key=lambda x: x[1].offset), len(self._data)
        for name, tensor in ordered:
            end = tensor.offset + tensor.nbytes
            if end > size or end < size < end + -end % alignment:
                problem = f"{name!r:.80} needs {end + -end % alignment} bytes, and it has {size}"
                raise self._invalid(f"it is cut short, or damaged: {problem}")
            if tensor.offset % alignment:
                raise self._invalid(f"{name!r:.80} is not aligned to {alignment} bytes")
        for (name, tensor), (other, after) in itertools.pairwise(ordered):
            if tensor.offset + tensor.nbytes > after.offset:
                raise self._invalid(f"{name!r:.80} overlaps {other!r:.80}")

    def _count(self, most: int, of: str) -> int:
        count: int = self._number("<Q")
        if count > most:
            raise self._invalid(f"{self._part} asks for {count} {of}, over the limit of {most}")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(code, self._take(struct.calcsize(code)))[0]

    def _take(self, nbytes: int) -> bytes:
        self._require(end := self._at + nbytes)
        taken, self._at = self._data[self._at : end], end
        return taken

    def _strings(self, count: int) -> list[str]:
        """With no call of `_take` for each, which would double the time of a large vocabulary."""
        data, at, strings = self._data, self._at, []
        self._require(at + count * _LENGTH.size)
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0] if start <= self._end else start
            if at > self._end:
                self._require(at)
            strings.append(data[start:at].decode(errors="replace"))
        self._at = at
        return strings

    def _require(self, end: int) -> None:
        if end > len(self._data):
            problem = f"{self._part} needs {end} bytes, and it has {len(self._data)}"
            raise self._invalid(f"it is cut short, or damaged: {problem}")
        if end > self._end:
            limit = _MAX_HEADER_BYTES >> 20
            raise self._invalid(f"{self._part} takes the header over the limit of {limit} MiB")
