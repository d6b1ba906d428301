"""Seeing a chain of views as a strided matrix, which a library can read where it lies."""

import itertools

from legato.compiler.elements import is_literal, operand_reads
from legato.compiler.tasks import Matrix
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Value
from legato.loops.index import Variable, flatten, stride
from legato.ops.views import broadcast_p, reshape_p, slice_p, transpose_p


def as_matrix(value: Value) -> tuple[Value, Matrix]:
    """The furthest value up the chain of views in whose buffer `value` is a matrix, and how."""
    variables = [Variable(f"i{axis}", size) for axis, size in enumerate(value.type.shape)]
    index = tuple(0 if dim.same(v.extent, 1) else v.value for v in variables)
    *_, rows, columns = value.type.shape
    best = value, Matrix(0, rows * columns, columns, transposed=False)
    while (node := value.node) and node.op in (reshape_p, transpose_p, slice_p, broadcast_p):
        if is_literal(node.inputs[0].node):
            break
        ((value, index, _),) = operand_reads(node, index)
        layout = _layout(flatten(index, value.type.shape), variables)
        if layout is not None:
            best = value, layout
    return best


def _layout(offset: Size, variables: list[Variable]) -> Matrix | None:
    steps: dict[Variable, Size] = {}
    for variable in variables:
        step = stride(offset, variable)
        if step is None:
            return None
        steps[variable] = step
        offset = offset - step * variable.value
    *batch, row, column = variables

    batch = [variable for variable in batch if not dim.same(variable.extent, 1)]
    for outer, inner in itertools.pairwise(batch):
        if not dim.same(steps[outer], steps[inner] * inner.extent):
            return None
    batch_stride = steps[batch[-1]] if batch else 0

    for outer, inner in ((row, column), (column, row)):
        leading = inner.extent if dim.same(outer.extent, 1) else steps[outer]
        dense = dim.same(inner.extent, 1) or dim.same(steps[inner], 1)
        if dense and dim.at_least(leading, inner.extent) and dim.at_least(batch_stride, 0):
            return Matrix(offset, batch_stride, leading, transposed=inner is row)
    return None
