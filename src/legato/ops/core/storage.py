"""What an array or a constant holds, as far as ops need to know."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from typing import ClassVar

import numpy as np

from legato._util.errors import OutOfMemoryError
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType

#: Is called whenever this thread reads an array to the host.
read_watcher: ContextVar[Callable[[], None] | None] = ContextVar("legato_reads", default=None)


class Storage(ABC):
    """Dense, row-major elements on one device."""

    __slots__ = ("_read_only", "shared")
    #: Whether more than one array or program refers to it. Donating it then donates a copy.
    shared: bool
    address: int
    #: Takes a new value whenever any storage is first exported.
    last_export: ClassVar[object] = object()

    @property
    @abstractmethod
    def device_name(self) -> str: ...

    @abstractmethod
    def read_into(self, host: HostArray) -> None:
        """Wait for the elements, and copy them to `host`, which has their shape and dtype."""

    def read(self, type: TensorType) -> HostArray:
        if watcher := read_watcher.get():
            watcher()
        try:
            host = np.empty(type.static_shape, type.dtype)
        except MemoryError:
            raise OutOfMemoryError(f"cannot allocate {type.nbytes:,} bytes on the host") from None
        self.read_into(host)
        return host

    @abstractmethod
    def export(self, stream: int | None) -> int:
        """The address, for another library that will use it on `stream`, as DLPack numbers them."""

    @property
    @abstractmethod
    def may_change(self) -> bool:
        """Whether another library has the memory too, and so could write to it."""

    @property
    def read_only(self) -> bool:
        """Whether it came from a library that forbids writing to it."""
        return hasattr(self, "_read_only")

    def forbid_writing(self) -> None:
        self._read_only = True

    def is_ready(self) -> bool:
        return True


class Data:
    """The content of a constant: a host array, compared by value, or storage on some device."""

    def __init__(self, type: TensorType, content: HostArray | Storage) -> None:
        self.type = type
        self.content = content
        self._identity: object = content
        if isinstance(content, np.ndarray):
            self._identity = hashlib.sha256(content.reshape(-1).view(np.uint8).data).digest()

    @property
    def on_host(self) -> bool:
        return isinstance(self.content, np.ndarray)

    def to_host(self) -> HostArray:
        content = self.content
        return content if isinstance(content, np.ndarray) else content.read(self.type)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Data)
            and self.type is other.type
            and self._identity == other._identity
        )

    def __hash__(self) -> int:
        return hash((self.type, self._identity))

    def __repr__(self) -> str:
        return str(self.content) if self.on_host and not self.type.shape else f"<{self.type}>"
