"""Leaving only ops that fuse, or that the backend has a routine for."""

from collections.abc import Container, Sequence

from legato.compiler.backend import Backend
from legato.compiler.rewrite import replay, rewrite
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Op, Value
from legato.ops.core import expansion_graph
from legato.ops.definition import Definition


def select_kernels(graph: Graph, backend: Backend, spared: Container[Op] = ()) -> Graph:
    """The ops in `spared` stay whole, for a pass that looks for them."""

    def recurse(subgraph: Graph) -> Graph:
        return select_kernels(subgraph, backend, spared)

    def rule(node: Node, builder: Builder) -> Sequence[Value] | None:
        op = node.op
        if not isinstance(op, Definition) or op.expansion is None:
            return None
        if op in spared or backend.select(node):
            return None
        body = expansion_graph(op, [value.type for value in node.inputs], node.params)
        return replay(body, node.inputs, builder, rule, recurse)

    return rewrite(graph, rule, recurse)
