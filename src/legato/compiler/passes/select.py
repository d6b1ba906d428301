"""Leaving only ops that fuse, or that the backend has a routine for."""

from collections.abc import Callable, Container, Sequence

from legato.compiler.backend import Backend
from legato.compiler.passes.rewrite import replay, rewrite
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Op, Value
from legato.ops.core.apply import expansion_graph
from legato.ops.core.definition import Definition


def select_kernels(graph: Graph, backend: Backend, spared: Container[Op] = ()) -> Graph:
    """The ops in `spared` stay whole, for a pass that looks for them."""
    return expand(graph, lambda node: node.op in spared or backend.select(node) is not None)


def expand(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """`graph` with each op that has an expansion replaced by it, unless `keep` says otherwise."""

    def recurse(subgraph: Graph) -> Graph:
        return expand(subgraph, keep)

    def rule(node: Node, builder: Builder) -> Sequence[Value] | None:
        op = node.op
        if not isinstance(op, Definition) or op.expansion is None or keep(node):
            return None
        body = expansion_graph(op, [value.type for value in node.inputs], node.params)
        return replay(body, node.inputs, builder, rule, recurse)

    return rewrite(graph, rule, recurse)
