"""What the runtime asks of a backend: somewhere to keep arrays, and a way to run graphs."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple, Protocol, TypeAlias

from legato.compiler.plan import Buffer, Plan, Run
from legato.compiler.preparation import Prepared
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import Graph, TensorType
from legato.ops.storage import Data, Storage

#: Queues one call, from the inputs' storage to the outputs'. Safe to use from any thread.
Launcher: TypeAlias = Callable[[Sequence[Any]], Sequence[Storage]]
#: What each launch is issued inside, so that other profilers can name it.
Ranges: TypeAlias = Mapping[Run, AbstractContextManager[Any]]

# The sizes of copy to try for the copy rate. The first is several times any cache.
_COPY_BYTES = [1 << bits for bits in range(28, 19, -1)]


class Lap(NamedTuple):
    """One launch that ran."""

    run: Run
    seconds: float


class Stepper(Protocol):
    """Makes calls launch by launch. Each waits for its work, and raises at a bad index."""

    def rehearse(self, inputs: Sequence[Any], ranges: Ranges) -> Sequence[Storage]:
        """The outputs."""

    def time(self, inputs: Sequence[Any], ranges: Ranges) -> list[Lap]:
        """The launches in the order in which they ran."""


class Executable(ABC):
    """A graph made ready for one device."""

    #: None if the graph is interpreted.
    plan: Plan | None = None

    @abstractmethod
    def bind(self, sizes: Mapping[str, int]) -> Launcher:
        """Prepare calls in which the dynamic sizes have these values."""

    def stepper(self, sizes: Mapping[str, int]) -> Stepper:
        """Like `bind`, for profiling. Only an executable with a plan has one."""
        raise NotImplementedError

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

    def constants(self, plan: Plan) -> dict[Buffer, Any]:
        """The storage of each of the plan's constants on this device."""
        graph = plan.preparation
        prepared = self.load(graph, frozenset()).bind({})(()) if graph else ()
        return {
            buffer: prepared[data.number] if isinstance(data, Prepared) else self._resident(data)
            for buffer, data in plan.constants.items()
        }

    def _resident(self, data: Data) -> Storage:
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

    @abstractmethod
    def time_copy(self, nbytes: int) -> float:
        """The seconds that a copy within the device takes at best."""

    @functools.cached_property
    def copy_rate(self) -> float:
        """The bytes that a large copy reads and writes in a second."""
        *larger, least = _COPY_BYTES
        for nbytes in larger:
            with suppress(MemoryError):
                return 2 * nbytes / self.time_copy(nbytes)
        return 2 * least / self.time_copy(least)

    def memory_stats(self) -> dict[str, int]:
        return {}
