"""Marking the scatters that cannot work in place. Their kernel can then be the copy as well."""

from collections.abc import Container, Sequence

from legato.compiler.passes.rewrite import rewrite
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import constant_p
from legato.ops.indexing.scatter import scatter_p
from legato.ops.shape.views import reshape_p


def before_reshapes(value: Value) -> Value:
    while value.node and value.node.op is reshape_p:
        value = value.node.inputs[0]
    return value


def mark_copied_scatters(graph: Graph, donated: Container[int]) -> Graph:
    """Those of a constant, or of an input that is not among `donated`, get `copied=True`."""
    if not any(node.op is scatter_p for node in graph.nodes):
        return graph
    kept = {value for n, value in enumerate(graph.inputs) if n not in donated}
    kept |= {node.output for node in graph.nodes if node.op is constant_p}

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if node.op is scatter_p and before_reshapes(original.inputs[0]) in kept:
            return builder.emit(scatter_p, node.inputs, {**node.params, "copied": True})
        return None

    return rewrite(graph, rule, lambda subgraph: subgraph)
