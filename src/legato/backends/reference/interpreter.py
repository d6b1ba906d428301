"""Runs each primitive's NumPy meaning, and each composite's definition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from legato._util.source import attributed_to
from legato.backends.common.device import NO_KERNELS, Executable, Launcher
from legato.backends.common.host_storage import HostDevice, HostStorage
from legato.ir import dim
from legato.ir.dtypes import HostArray
from legato.ir.graph import Graph, Node, TensorType, Value
from legato.ops.core.apply import expansion_graph
from legato.ops.core.definition import Definition, Primitive


def interpret(graph: Graph, sizes: Mapping[str, int], *inputs: HostArray) -> list[HostArray]:
    values = dict(zip(graph.inputs, inputs, strict=True))
    uses = graph.use_counts()
    for node in graph.nodes:
        with attributed_to(node.source):
            results = _run(node, sizes, [values[value] for value in node.inputs])
        values.update(zip(node.outputs, results, strict=True))
        for value in node.inputs:
            uses[value] -= 1
            if not uses[value]:
                del values[value]
    return [values[value] for value in graph.outputs]


@dataclass(frozen=True)
class _Function:
    """A subgraph as an op's NumPy meaning gets it."""

    graph: Graph
    sizes: Mapping[str, int]

    def __call__(self, *inputs: HostArray) -> list[HostArray]:
        return interpret(self.graph, self.sizes, *inputs)

    @property
    def result_types(self) -> list[TensorType]:
        return [value.type.bound(self.sizes) for value in self.graph.outputs]


def _run(node: Node, sizes: Mapping[str, int], operands: Sequence[HostArray]) -> list[HostArray]:
    op = node.op
    assert isinstance(op, Definition)
    if not isinstance(op, Primitive):
        body = expansion_graph(op, [value.type for value in node.inputs], node.params)
        return interpret(body, sizes, *operands)
    params = {
        **op.map_sizes(node.params, lambda size: dim.evaluate(size, sizes)),
        **{name: _Function(sub, sizes) for name, sub in node.subgraphs.items()},
    }
    return op.on_host(operands, params, [value.type for value in node.outputs])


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
