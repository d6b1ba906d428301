"""Having a routine give its result as it is wanted, where a view of it would cost a pass.

The gradient of a weight, and of attention's keys, comes out transposed. Swapping the product's
operands costs nothing. A circular convolution can as well store only a part of each row.
"""

from collections.abc import Sequence

from legato.compiler.backend import Backend, Library
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.linalg.matmul import matmul_p
from legato.ops.shape.views import permute_dims, slice_p, transpose_p
from legato.ops.signal.dft import circular_p


def absorb_views(graph: Graph, backend: Backend) -> Graph:
    uses = graph.use_counts()

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if node.op not in (transpose_p, slice_p) or uses[original.inputs[0]] > 1:
            return None
        if node.op is slice_p:
            return _shortened(node, builder)
        product, axes = node.inputs[0].node, node.params["axes"]
        rows, columns = len(axes) - 2, len(axes) - 1
        if not (product and product.op is matmul_p and axes[-1] == rows):
            return None

        def swapped(a: Array, b: Array) -> Array:
            result = apply(matmul_p, b.mT, a.mT, **product.params)
            return permute_dims(result, [{rows: columns, columns: rows}.get(a, a) for a in axes])

        is_library = isinstance(backend.select(product), Library)
        return build(builder, swapped, *product.inputs) if is_library else None

    return rewrite(graph, rule, lambda subgraph: absorb_views(subgraph, backend))


def _shortened(node: Node, builder: Builder) -> Sequence[Value] | None:
    (whole,), type = node.inputs, node.output.type
    if whole.node is None or whole.node.op is not circular_p:
        return None
    start, count = node.params["starts"][-1], type.shape[-1]
    same_rows = dim.same_shape(whole.type.shape[:-1], type.shape[:-1])
    fixed = isinstance(start, int) and isinstance(count, int)
    if not (same_rows and fixed and set(node.params["steps"]) == {1}):
        return None
    params = {"start": whole.node.params["start"] + start, "count": count}
    return builder.emit(circular_p, whole.node.inputs, params, [type])
