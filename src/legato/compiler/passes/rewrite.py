"""The loop that graph-to-graph passes share."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from legato._util.source import attributed_to, replayed_source
from legato.compiler.passes.pattern import Rules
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


def apply_rules(graph: Graph, rules: Rules, **extras: Any) -> Graph:
    """A pass that is only `rules`. Their functions may also take `node`, `builder` and `extras`.

    Each gives the values that replace the node's results.
    """
    assert not rules.changes_rounding
    before, uses = graph.use_counts(), Counter[Value]()

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if len(node.outputs) != 1:
            return None
        found: Sequence[Value] | None = rules.apply(
            node.output, uses, node=node, builder=builder, **extras
        )
        # A replacement that is in the graph already now has the uses of both.
        uses[(found or node.outputs)[0]] += before[original.output]
        return found

    return rewrite(graph, rule, lambda subgraph: apply_rules(subgraph, rules, **extras))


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
