"""Leaving only ops that fuse, or that the backend has a kernel for."""

from collections.abc import Callable, Container, Sequence

from legato.compiler.backend import Backend
from legato.compiler.passes.rewrite import replay, rewrite
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Op, Value
from legato.ops.core.apply import expansion_graph
from legato.ops.core.definition import Definition


def select_kernels(
    graph: Graph, backend: Backend, declined: list[str], spared: Container[Op] = ()
) -> Graph:
    """The ops in `spared` stay whole, for a pass that looks for them.

    `declined` gains a line for each op that is expanded although the backend has kernels for it.
    """

    def keep(node: Node) -> bool:
        if node.op in spared or backend.select(node) is not None:
            return True
        if reasons := backend.why_expanded(node):
            place = f" at {node.source}" if node.source else ""
            # An op may expand to another that has the same kernel.
            if not (declined and place in declined[-1] and declined[-1].endswith(reasons)):
                declined.append(f"{node.op.name}{place} is expanded: {reasons}")
        return False

    return expand(graph, keep)


def expand(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """`graph` with each op that has an expansion replaced by it, unless `keep` says otherwise."""

    def recurse(subgraph: Graph) -> Graph:
        return expand(subgraph, keep)

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        op = node.op
        if not isinstance(op, Definition) or op.expansion is None or keep(node):
            return None
        body = expansion_graph(op, [value.type for value in node.inputs], node.params)
        return replay(body, node.inputs, builder, rule, recurse)

    return rewrite(graph, rule, recurse)
