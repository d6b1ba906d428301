"""The file around a saved program: safetensors, whose last tensor is a checksum of all else.

It is read and written here, not by the safetensors package, so that each tensor is hashed as it
passes, on several threads, and no more than a few are in host memory at once.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from legato._util.files import replacing, require_file, too_new
from legato._util.threads import ThreadPool, core_count
from legato.backends.common.host_storage import allocate
from legato.ir import dtypes
from legato.ir.dtypes import DType, HostArray
from legato.runtime.saved import limits

T = TypeVar("T")

VERSION = 1
#: The tensor that holds the graph.
PROGRAM = "program"
_VERSION_ENTRY = "legato_program"
_CHECKSUM = "checksum"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LENGTH_BYTES = 8
# More read faster, and each holds a tensor.
_MAX_THREADS = 8
_NOT_A_PROGRAM = "it is not a program that legato saved, or its start is damaged"


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: DType
    #: Called when it is the tensor's turn to be written.
    fetch: Callable[[], HostArray]

    @staticmethod
    def of_bytes(data: bytes) -> "Tensor":
        return Tensor((len(data),), dtypes.uint8, lambda: np.frombuffer(data, np.uint8))


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # The widest elements first, so that each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {_VERSION_ENTRY: str(VERSION)}}
    end = 0
    for name, tensor in [*ordered, (_CHECKSUM, Tensor.of_bytes(bytes(_CHECKSUM_BYTES)))]:
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        header[name] = {
            "dtype": dtypes.short_name(dtypes.real_of(tensor.dtype)).upper(),
            "shape": [*tensor.shape, *[2] * (tensor.dtype.kind == "c")],
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    limits.HEADER.check(len(text))
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(head)
        digests = []
        for _, tensor in ordered:
            data = np.ascontiguousarray(tensor.fetch()).reshape(-1).view(np.uint8).data
            file.write(data)
            digests.append(hashlib.sha256(data).digest())
        file.write(_checksum(head, digests))


def read(path: Path, take: Callable[[str, HostArray], T]) -> dict[str, T]:
    """What `take` makes of each tensor's bytes. It runs before they have been checked."""
    require_file(path)
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        size = os.fstat(descriptor).st_size
        head = _read_head(descriptor, size)
        spans = _spans(head, size)
        stored = _read_span(descriptor, spans.pop(_CHECKSUM)).tobytes()
        digests, taken = {}, {}

        def fetch(name: str) -> None:
            data = _read_span(descriptor, spans[name])
            digests[name], taken[name] = hashlib.sha256(data.data).digest(), take(name, data)

        largest_first = sorted(spans, key=lambda name: -len(spans[name]))
        ThreadPool(min(core_count(), _MAX_THREADS)).each(fetch, largest_first)
    if _checksum(head, map(digests.__getitem__, spans)) != stored:
        raise ValueError("it is damaged: its checksum does not match")
    return taken


def _checksum(head: bytes, digests: Iterable[bytes]) -> bytes:
    return hashlib.sha256(head + b"".join(digests)).digest()


def _read_span(descriptor: int, span: range) -> HostArray:
    data, done = allocate("the host", len(span)), 0
    while done < len(span):
        count = os.preadv(descriptor, [data[done:].data], span.start + done)
        if not count:
            raise ValueError("it is cut short")
        done += count
    return data


def _read_head(descriptor: int, size: int) -> bytes:
    start = os.pread(descriptor, _LENGTH_BYTES + 1, 0)
    if len(start) > _LENGTH_BYTES and not start.endswith(b"{"):
        raise ValueError(_NOT_A_PROGRAM)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if _LENGTH_BYTES + max(length, 1) > size:
        raise ValueError("it is cut short, or not a program that legato saved")
    limits.HEADER.check(length)
    return _read_span(descriptor, range(_LENGTH_BYTES + length)).tobytes()


def _spans(head: bytes, size: int) -> dict[str, range]:
    """Where in the file each tensor lies, in the order of the header."""
    try:
        header = json.loads(head[_LENGTH_BYTES:])
        version = int(header.pop("__metadata__")[_VERSION_ENTRY])
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise ValueError(_NOT_A_PROGRAM) from None
    if version > VERSION:
        raise too_new(version, VERSION)
    spans, end = {}, 0
    for name, entry in header.items():
        match entry:
            case {"data_offsets": [int(first), int(last)]} if end == first <= last:
                spans[name], end = range(len(head) + first, len(head) + last), last
            case _:
                raise ValueError(_NOT_A_PROGRAM)
    if len(head) + end > size:
        raise ValueError(f"it is cut short: it has {size:,} of {len(head) + end:,} bytes")
    if len(head) + end < size:
        raise ValueError("it is damaged: it goes on past its end")
    if version < 1 or PROGRAM not in spans or len(spans.get(_CHECKSUM, ())) != _CHECKSUM_BYTES:
        raise ValueError(_NOT_A_PROGRAM)
    limits.TEXT.check(len(spans[PROGRAM]))
    return spans
