"""Cutting a graph where the host must read a size that depends on data."""

from collections.abc import Collection
from dataclasses import dataclass

from legato.compiler.fusion.elements import role
from legato.ir import dim
from legato.ir.dim import Dim
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import constant_p


@dataclass(frozen=True)
class Segment:
    """A graph whose inputs and outputs are values of the whole one."""

    graph: Graph
    #: The size that its last output is the value of. The last segment has none.
    measures: Dim | None
    donated: frozenset[int] = frozenset()


def split_into_segments(graph: Graph, donated: Collection[int] = ()) -> list[Segment]:
    """Each segment but the last computes only what its size needs.

    The last takes all the graph's inputs first, and gives the graph's outputs.
    """
    measures: dict[str, Node] = {}
    for node in graph.nodes:
        if node.defines is not None:
            measures.setdefault(node.defines.key, node)
    if not measures:
        return [Segment(graph, None, frozenset(donated))]

    work = Graph(graph.inputs, tuple(n for n in graph.nodes if n.defines is None), graph.outputs)
    stored = set(graph.inputs)
    parts: list[tuple[list[Value], list[Node], tuple[Value, ...]]] = []
    for goals in (*(node.inputs for node in measures.values()), graph.outputs):
        nodes = work.nodes_for(goals, stored)
        used = [*(value for node in nodes for value in node.inputs), *goals]
        first = graph.inputs if len(parts) == len(measures) else ()
        parts.append(
            (list(dict.fromkeys([*first, *filter(stored.__contains__, used)])), nodes, goals)
        )
        # Constants and views cost nothing to make again.
        stored.update(
            v for n in nodes if n.op is not constant_p and role(n) != "view" for v in n.outputs
        )

    passed = {value for inputs, _, _ in parts for value in inputs}
    known = dim.names_in(size for value in graph.inputs for size in value.type.shape)
    segments = []
    for (inputs, nodes, goals), size in zip(
        parts, [*(n.defines for n in measures.values()), None], strict=True
    ):
        kept = [] if size is None else [v for node in nodes for v in node.outputs if v in passed]
        guards = tuple(guard for guard in graph.guards if dim.names_in([guard.slack]) <= known)
        part = Graph(tuple(inputs), tuple(nodes), (*kept, *goals), guards)
        segments.append(Segment(part, size, frozenset(donated if size is None else ())))
        known |= dim.names_in([] if size is None else [size])
    return segments
