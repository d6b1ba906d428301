"""What the runtime asks of a backend: somewhere to keep arrays, and a way to run graphs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeAlias
from weakref import WeakValueDictionary

from legato._util.locks import cached_property
from legato.compiler.backend import Backend
from legato.compiler.passes.weight_prepack import Prepacked, recipe
from legato.compiler.plan import Buffer, LaunchStep, Plan
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import Graph, TensorType
from legato.ops.core.storage import Data, Storage

#: What each launch is issued inside, so that other profilers can name it.
Ranges: TypeAlias = Mapping[LaunchStep, AbstractContextManager[Any]]

NO_KERNELS: Mapping[str, bytes] = MappingProxyType({})

# The sizes of copy to try for the copy rate. The first is several times any cache.
_COPY_BYTES = [1 << bits for bits in range(28, 19, -1)]


class KernelTime(NamedTuple):
    """One launch that ran."""

    run: LaunchStep
    seconds: float


class Launcher(Protocol):
    """Queues calls. Safe to use from any thread."""

    def call(self, inputs: Sequence[Any]) -> Sequence[Storage]:
        """The outputs."""

    def call_at(self, addresses: list[int], stream: int | None) -> None:
        """A call on another library's memory: the inputs, and then the outputs that are new.

        It acts as work on that library's `stream`, as DLPack numbers them. A bad index raises here.
        """


class Stepper(Protocol):
    """Makes calls launch by launch. Each waits for its work, and raises at a bad index."""

    def warm_up(self, inputs: Sequence[Any], ranges: Ranges) -> Sequence[Storage]:
        """The outputs."""

    def time(self, inputs: Sequence[Any], ranges: Ranges) -> list[KernelTime]:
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


class Constants(dict[Buffer, Any]):
    """The storage of each of a plan's constants."""

    #: Keeps the prepared ones where the device's other plans find them.
    prepared: "_Preparation | None" = None


@dataclass(frozen=True, eq=False)
class _Preparation:
    results: Sequence[Storage]


class Device(ABC):
    #: The compute capability and the number of SMs, if it is a GPU.
    arch: int | None = None
    sm_count: int | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        self._prepackings: WeakValueDictionary[Hashable, _Preparation] = WeakValueDictionary()

    @abstractmethod
    def upload(self, host: HostArray) -> Storage:
        """A dense copy of `host`, which the caller may change as soon as this returns."""

    def send(self, host: HostArray) -> tuple[Storage, Callable[[], None]]:
        """Start an upload. `host` must stay as it is until the function given has been called."""
        return self.upload(host), lambda: None

    def receive(self, storage: Storage, type: TensorType) -> Callable[[], HostArray]:
        """Wait for `storage`, and start a download. The function given finishes it."""
        host = storage.read(type)
        return lambda: host

    @abstractmethod
    def pinned_empty(self, type: TensorType) -> HostArray:
        """A host array that crosses to and from this device at the best rate."""

    @abstractmethod
    def load(
        self, graph: Graph, donated: frozenset[int], saved: Mapping[str, bytes] = NO_KERNELS
    ) -> Executable:
        """`saved` has the kernels that came with a saved program."""

    def backend(self) -> Backend | None:
        """What its programs are compiled with, or None if it interprets them."""
        return None

    def copy(self, storage: Storage, type: TensorType) -> Storage:
        """A copy here of storage that is here or on another device."""
        return self.upload(storage.read(type))

    def constants(self, plan: Plan, saved: Mapping[str, bytes] = NO_KERNELS) -> Constants:
        """Plans that derive the same things from the same weights share them."""
        constants = Constants()
        results: Sequence[Storage] = ()
        if plan.prepacking:
            constants.prepared = self._prepare(plan.prepacking, saved)
            results = constants.prepared.results
        for buffer, data in plan.constants.items():
            constants[buffer] = (
                results[data.number] if isinstance(data, Prepacked) else self._on_device(data)
            )
        return constants

    def _prepare(self, graph: Graph, saved: Mapping[str, bytes]) -> _Preparation:
        key = recipe(graph)
        return self._prepackings.get(key) or self._prepackings.setdefault(
            key, _Preparation(self.load(graph, frozenset(), saved).bind({}).call(()))
        )

    def _on_device(self, data: Data) -> Storage:
        content = data.content
        if not isinstance(content, Storage):
            return self.upload(content)
        return content if content.device_name == self.name else self.copy(content, data.type)

    @property
    def stream(self) -> int | None:
        """The stream that another library must order its work before, to export an array to us."""
        return None

    def follow(self, stream: int | None) -> None:  # noqa: B027
        """Make our later work wait for what another library has queued on `stream`."""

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

    @cached_property
    def copy_rate(self) -> float:
        """The bytes that a large copy reads and writes in a second."""
        *larger, least = _COPY_BYTES
        for nbytes in larger:
            with suppress(MemoryError):
                return 2 * nbytes / self.time_copy(nbytes)
        return 2 * least / self.time_copy(least)

    def free_memory(self) -> int:
        """The bytes that a program could take now. Here, those of the host."""
        with open("/proc/meminfo") as lines:
            return next(int(x.split()[1]) << 10 for x in lines if x.startswith("MemAvailable:"))

    @abstractmethod
    def memory_stats(self) -> dict[str, int]:
        """Those of the figures that `lg.memory_stats` gives that are not 0."""
