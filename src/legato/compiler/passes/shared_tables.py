"""Storing a small table that many layers of a loop's body use, as RoPE's sines and cosines are.

Fusion weighs each use against a launch, and so would compute the table again for every one.
"""

from collections.abc import Sequence

from legato.compiler.fusion.elements import role
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.control.while_cond import while_p
from legato.ops.core.markers import stored
from legato.ops.pointwise.declare import TRANSCENDENTAL

_MAX_ELEMENTS = 4096
# Uses count as apart if a kernel of its own, such as a GEMV, lies between them.
_MIN_USES_APART = 3


def store_shared_tables(graph: Graph) -> Graph:
    tables = {x for node in graph.all_nodes() if node.op is while_p for x in _tables(node)}

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if original not in tables:
            return None
        builder.nodes.append(node)
        return build(builder, stored, node.output)

    def recurse(subgraph: Graph) -> Graph:
        return rewrite(subgraph, rule, recurse)

    return recurse(graph) if tables else graph


def _tables(loop: Node) -> list[Node]:
    #: For each costly result and view of one, its node. For each such node, where it is used.
    sources: dict[Value, Node] = {}
    uses: dict[Node, set[int]] = {}
    kernels = 0
    for node in loop.params["body"].nodes:
        kernels += role(node) == "opaque"
        for source in (sources[value] for value in node.inputs if value in sources):
            if role(node) == "view":
                sources[node.output] = source
            else:
                uses[source].add(kernels)
        is_costly = role(node) == "map" and getattr(node.op, "cost", 0) >= TRANSCENDENTAL
        if is_costly and dim.at_least(_MAX_ELEMENTS, node.output.type.size):
            sources[node.output], uses[node] = node, set()
    return [node for node, places in uses.items() if len(places) >= _MIN_USES_APART]
