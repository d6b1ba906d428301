"""Leaving only ops that fuse, or that the backend has a kernel for."""

from collections.abc import Callable, Container, Sequence

from legato.compiler.backend import Backend, Decomposition
from legato.compiler.passes.rewrite import replay, rewrite
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Op, Value
from legato.ops.core.apply import body_graph, expansion_graph, without_lines
from legato.ops.core.definition import Definition


def select_kernels(
    graph: Graph, backend: Backend, declined: list[str], spared: Container[Op] = ()
) -> Graph:
    """The ops in `spared` stay whole, for a pass that looks for them.

    `declined` gains a line for each op that is expanded although the backend has kernels for it.
    """

    def body_of(node: Node) -> Graph | None:
        if node.op in spared or not isinstance(node.op, Definition):
            return None
        types = [value.type for value in node.inputs]
        implementation = backend.select(node)
        if isinstance(implementation, Decomposition):
            return without_lines(body_graph(implementation.function, types))
        if implementation is not None or node.op.expansion is None:
            return None
        if reasons := backend.why_expanded(node):
            place = f" at {node.source}" if node.source else ""
            # An op may expand to another that has the same kernel.
            if not (declined and place in declined[-1] and declined[-1].endswith(reasons)):
                declined.append(f"{node.op.name}{place} is expanded: {reasons}")
        return expansion_graph(node.op, types, node.params)

    return _inline(graph, body_of)


def expand(graph: Graph, keep: Callable[[Node], bool]) -> Graph:
    """`graph` with each op that has an expansion replaced by it, unless `keep` says otherwise."""

    def body_of(node: Node) -> Graph | None:
        op = node.op
        if not isinstance(op, Definition) or op.expansion is None or keep(node):
            return None
        return expansion_graph(op, [value.type for value in node.inputs], node.params)

    return _inline(graph, body_of)


def _inline(graph: Graph, body_of: Callable[[Node], Graph | None]) -> Graph:
    def recurse(subgraph: Graph) -> Graph:
        return _inline(subgraph, body_of)

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        body = body_of(node)
        return None if body is None else replay(body, node.inputs, builder, rule, recurse)

    return rewrite(graph, rule, recurse)
