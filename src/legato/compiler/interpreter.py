"""Runs a graph on the host, by each primitive's NumPy meaning and each composite's definition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from legato._util.source import attributed_to
from legato.ir import dim
from legato.ir.dtypes import HostArray
from legato.ir.graph import Graph, Node, TensorType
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
