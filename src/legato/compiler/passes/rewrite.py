"""The loop that graph-to-graph passes share."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from legato._util.source import attributed_to, replayed_source
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import to_value, traced
from legato.ops.core.array import Array

#: Given a node whose inputs are already in the new graph, and the one of the old graph that it
#: copies: its replacement, or None to keep it.
Rule: TypeAlias = Callable[[Node, Node, Builder], Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule, recurse: Callable[[Graph], Graph]) -> Graph:
    """A copy of `graph` with `rule` applied to each node and `recurse` to each subgraph."""
    builder = Builder()
    with builder.active():
        inputs = [builder.add_input(value.type) for value in graph.inputs]
        outputs = replay(graph, inputs, builder, rule, recurse)
    return Graph(tuple(inputs), tuple(builder.nodes), tuple(outputs), graph.guards).pruned()


def replay(
    graph: Graph,
    inputs: Sequence[Value],
    builder: Builder,
    rule: Rule,
    recurse: Callable[[Graph], Graph],
) -> list[Value]:
    """Add the nodes of `graph` to `builder`."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for old in graph.nodes:
        with attributed_to(old.source):
            params = {**old.params, **{name: recurse(sub) for name, sub in old.subgraphs.items()}}
            types = [value.type for value in old.outputs]
            node = Node(old.op, (values[v] for v in old.inputs), params, types, replayed_source())
            results = rule(node, old, builder)
        if results is None:
            builder.nodes.append(node)
            results = node.outputs
        values.update(zip(old.outputs, results, strict=True))
    return [values[value] for value in graph.outputs]


def build(builder: Builder, function: Callable[..., Array], *inputs: Value) -> list[Value]:
    """A replacement for a node, written with arrays."""
    return [to_value(function(*(traced(value, builder) for value in inputs)), builder)]
