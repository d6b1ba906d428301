"""Having a library product give its result the way round that it is wanted.

The gradient of a weight, and of attention's keys, comes out transposed. Swapping the product's
operands costs nothing, where transposing its result is a pass over memory.
"""

from collections.abc import Sequence

from legato.compiler.backend import Backend, Library
from legato.compiler.rewrite import build, rewrite
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.array import Array
from legato.ops.core import apply
from legato.ops.linalg import matmul_p
from legato.ops.views import permute_dims, transpose_p


def orient_products(graph: Graph, backend: Backend) -> Graph:
    uses = graph.use_counts()
    originals = iter(graph.nodes)

    def rule(node: Node, builder: Builder) -> Sequence[Value] | None:
        original = next(originals)
        if node.op is not transpose_p or uses[original.inputs[0]] > 1:
            return None
        product, axes = node.inputs[0].node, node.params["axes"]
        rows, columns = len(axes) - 2, len(axes) - 1
        if not (product and product.op is matmul_p and axes[-1] == rows):
            return None

        def swapped(a: Array, b: Array) -> Array:
            result = apply(matmul_p, b.mT, a.mT, **product.params)
            return permute_dims(result, [{rows: columns, columns: rows}.get(a, a) for a in axes])

        is_library = isinstance(backend.select(product), Library)
        return build(builder, swapped, *product.inputs) if is_library else None

    return rewrite(graph, rule, lambda subgraph: orient_products(subgraph, backend))
