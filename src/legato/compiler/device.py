"""What the runtime asks of a backend: somewhere to keep arrays, and a way to run graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from legato.compiler.plan import Plan
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import Graph, TensorType
from legato.ops.storage import Data, Storage

#: Queues one call, from the inputs' storage to the outputs'. Safe to use from any thread.
Launcher: TypeAlias = Callable[[Sequence[Any]], Sequence[Storage]]


class Executable(ABC):
    """A graph made ready for one device."""

    #: None if the graph is interpreted.
    plan: Plan | None = None

    @abstractmethod
    def bind(self, sizes: Mapping[str, int]) -> Launcher:
        """Prepare calls in which the dynamic sizes have these values."""

    def warmup(self) -> None:  # noqa: B027
        """Compile every variant of every kernel."""


class Device(ABC):
    name: str

    @abstractmethod
    def upload(self, host: HostArray) -> Storage:
        """A dense copy of `host`, which the caller may change as soon as this returns."""

    @abstractmethod
    def load(self, graph: Graph, donated: frozenset[int]) -> Executable: ...

    def copy(self, storage: Storage, type: TensorType) -> Storage:
        """A copy here of storage that is here or on another device."""
        return self.upload(storage.read(type))

    def resident(self, data: Data) -> Any:
        """The storage of a constant on this device."""
        content = data.content
        if not isinstance(content, Storage):
            return self.upload(content)
        return content if content.device_name == self.name else self.copy(content, data.type)

    @property
    def stream(self) -> int | None:
        """The stream that another library must order its work before, to lend us an array."""
        return None

    @abstractmethod
    def adopt(self, address: int, nbytes: int, owner: object) -> Storage:
        """Storage over foreign memory, which stays valid while `owner` lives."""

    def can_compute_at(self, address: int, dtype: DType) -> bool:
        """Whether an array at `address` is aligned as kernels require."""
        return address % dtype.itemsize == 0

    def synchronize(self) -> None:  # noqa: B027
        """Wait for everything queued."""

    def memory_stats(self) -> dict[str, int]:
        return {}
