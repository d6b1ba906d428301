"""Having a kernel give its result as it is wanted, where a view of it would cost a pass.

The gradient of a weight, and of attention's keys, comes out transposed. Swapping the matmul's
operands costs nothing. A circular convolution can as well store only a part of each row.
"""

from collections.abc import Sequence

from legato.compiler.backend import Backend, Library
from legato.compiler.passes.pattern import Rules, op
from legato.compiler.passes.rewrite import apply_rules, build
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.linalg.matmul import matmul_p
from legato.ops.shape.views import permute_dims, slice_p, transpose_p
from legato.ops.signal.dft import circular_p


def fold_transposes(graph: Graph, backend: Backend) -> Graph:
    return apply_rules(graph, _RULES, backend=backend)


def _swapped(node: Node, matmul: Node, builder: Builder, backend: Backend) -> list[Value] | None:
    axes = node.params["axes"]
    rows, columns = len(axes) - 2, len(axes) - 1
    if axes[-1] != rows or not isinstance(backend.select(matmul), Library):
        return None

    def swapped(a: Array, b: Array) -> Array:
        result = apply(matmul_p, b.mT, a.mT, **matmul.params)
        return permute_dims(result, [{rows: columns, columns: rows}.get(a, a) for a in axes])

    return build(builder, swapped, *matmul.inputs)


def _shortened(node: Node, whole: Node, builder: Builder) -> Sequence[Value] | None:
    type = node.output.type
    start, count = node.params["starts"][-1], type.shape[-1]
    same_rows = dim.same_shape(whole.output.type.shape[:-1], type.shape[:-1])
    fixed = isinstance(start, int) and isinstance(count, int)
    if not (same_rows and fixed and set(node.params["steps"]) == {1}):
        return None
    params = {"start": whole.params["start"] + start, "count": count}
    return builder.emit(circular_p, whole.inputs, params, [type])


_RULES = Rules(
    [
        (op(transpose_p, op(matmul_p).used_once().node("matmul")), _swapped),
        (op(slice_p, op(circular_p).used_once().node("whole")), _shortened),
    ]
)
