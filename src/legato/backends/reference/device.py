"""The device that interprets a graph, and compiles nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from legato.backends.common.device import NO_KERNELS, Executable, Launcher
from legato.backends.common.host_storage import HostDevice, HostStorage
from legato.compiler.interpreter import interpret
from legato.ir.dtypes import HostArray
from legato.ir.graph import Graph, Value


class ReferenceDevice(HostDevice):
    def load(
        self, graph: Graph, donated: frozenset[int], saved: Mapping[str, bytes] = NO_KERNELS
    ) -> Executable:
        return _Interpreted(self, graph)


class _Interpreted(Executable):
    def __init__(self, device: ReferenceDevice, graph: Graph) -> None:
        self._device = device
        self._graph = graph

    def bind(self, sizes: Mapping[str, int]) -> Launcher:
        return _Binding(self._device, self._graph, sizes)


@dataclass(frozen=True)
class _Binding:
    device: ReferenceDevice
    graph: Graph
    sizes: Mapping[str, int]

    def call(self, inputs: Sequence[HostStorage]) -> list[HostStorage]:
        hosts = map(self._view, inputs, self.graph.inputs)
        return [self.device.upload(x) for x in interpret(self.graph, self.sizes, *hosts)]

    def call_at(self, addresses: list[int], stream: int | None) -> None:
        values, count = (*self.graph.inputs, *self.graph.outputs), len(self.graph.inputs)
        hosts = [
            self._view(self.device.adopt(at, int(value.type.bound(self.sizes).nbytes), None), value)
            for at, value in zip(addresses, values, strict=True)
        ]
        results = interpret(self.graph, self.sizes, *hosts[:count])
        for target, result in zip(hosts[count:], results, strict=True):
            target[...] = result

    def _view(self, storage: HostStorage, value: Value) -> HostArray:
        return storage.view(value.type.bound(self.sizes).static_shape, value.type.dtype)
