"""What the horizontal fusions share: putting one node where the first of several matmuls was."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from legato.compiler.fusion.elements import role
from legato.compiler.passes.rewrite import rewrite
from legato.ir.builder import Builder
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import (
    constant_p,
    to_value,
    traced,
)
from legato.ops.core.array import Array

# Each is one more copy of a template's code.
MAX_MERGED = 4


@dataclass(frozen=True)
class Merge:
    """`function` of `operands` gives the results of all the `matmuls`, where the first stood."""

    matmuls: Sequence[Node]
    operands: Sequence[Value | None]
    function: Callable[..., Sequence[Array]]


def split_columns(whole: Array, widths: Iterable[Size]) -> list[Array]:
    edges = itertools.accumulate(widths, initial=0)
    return [whole[:, start:end] for start, end in itertools.pairwise(edges)]


def values_at_hand(graph: Graph) -> set[Value]:
    """What elementwise ops make of inputs and constants, as when they unpack weights. Those fuse
    into what reads them, so their place in the graph does not matter.
    """
    found = set(graph.inputs)
    for node in graph.nodes:
        if (node.op is constant_p or role(node) in ("view", "map")) and found.issuperset(
            node.inputs
        ):
            found.add(node.output)
    return found


def apply_merges(graph: Graph, find: Callable[[Graph], Iterator[Merge]]) -> Graph:
    merges = {merge.matmuls[0]: merge for merge in find(graph)}
    if not merges and not any(node.subgraphs for node in graph.nodes):
        return graph
    at_hand = values_at_hand(graph)
    wanted = (v for merge in merges.values() for n in merge.matmuls[1:] for v in n.inputs[1:])
    early = set(graph.nodes_for(at_hand.intersection(wanted)))
    nodes = sorted(graph.nodes, key=lambda node: node not in early)
    values: dict[Value, Value] = {}

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if not values:
            values.update(zip(graph.inputs, builder.inputs, strict=True))
        if merge := merges.get(original):
            results = merge.function(*(v and traced(values[v], builder) for v in merge.operands))
            for matmul, result in zip(merge.matmuls, results, strict=True):
                values[matmul.output] = to_value(result, builder)
        if original.outputs and original.outputs[0] in values:
            return [values[original.output]]
        values.update(zip(original.outputs, node.outputs, strict=True))
        return None

    return rewrite(
        replace(graph, nodes=tuple(nodes)), rule, lambda inner: apply_merges(inner, find)
    )
