"""Seeing a chain of views as a strided array, which an implementation can read where it lies."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from legato._util.lru import Lru
from legato.compiler.backend import VECTOR_BYTES
from legato.compiler.fusion.elements import is_literal, operand_reads, role
from legato.compiler.fusion.tasks import Matrix
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Op, Value
from legato.loops.index import Variable, flatten, iterate, stride
from legato.ops.shape.views import broadcast_p, reshape_p, slice_p, transpose_p

_VIEWS = (reshape_p, transpose_p, slice_p, broadcast_p)
_CHAINS_KEPT = 1024


class _Strided(NamedTuple):
    """Where a value's elements lie in the buffer of `source`."""

    source: Value
    #: Over the variables of `iterate(shape, "i")`.
    offset: Size
    start: Size
    steps: list[Size]


#: By the types, ops and parameters of a chain, which identical layers share: the place in it of
#: each value with strides, and the rest of its `_Strided`.
_chains: Lru[list[tuple[int, Size, Size, list[Size]]]] = Lru(_CHAINS_KEPT)


def _strided_sources(value: Value, through: tuple[Op, ...] = ()) -> list[_Strided]:
    """Those values up the chain of views, from `value` itself, in which it has strides."""
    chain, views = [value], []
    ops = *_VIEWS, *through
    while (node := chain[-1].node) and node.op in ops and not is_literal(node.inputs[0].node):
        chain.append(node.inputs[0])
        views.append((node.op, *node.params.items()))
    key = *(x.type for x in chain), *views
    found = _chains.get(key, lambda: list(_strides_along(chain)))
    return [_Strided(chain[n], offset, start, [*steps]) for n, offset, start, steps in found]


def _strides_along(chain: Sequence[Value]) -> Iterator[tuple[int, Size, Size, list[Size]]]:
    shape = chain[0].type.shape
    variables = [Variable(f"i{axis}", size) for axis, size in enumerate(shape)]
    index = iterate(shape, "i")[1]
    for place, value in enumerate(chain):
        offset = flatten(index, value.type.shape)
        steps = [step for v in variables if (step := stride(offset, v)) is not None]
        if len(steps) == len(variables):
            moved = sum(step * v.value for step, v in zip(steps, variables, strict=True))
            yield place, offset, offset - moved, steps
        if value.node and value is not chain[-1]:
            ((_, index, _),) = operand_reads(value.node, index)


def as_runs(value: Value) -> tuple[Value, Size]:
    """The furthest value up the chain of views in which the rows of `value` are aligned runs, and
    the offset of an element there. The rows must be whole runs.
    """
    best, *further = _strided_sources(value)
    best = next((found for found in reversed(further) if _is_aligned(found, value)), best)
    return best.source, best.offset


def has_aligned_rows(value: Value) -> bool:
    """Whether `as_runs` finds its rows aligned, whole runs or not, and no axis reversed."""
    found = [found for found in _strided_sources(value) if _is_aligned(found, value)]
    return bool(found) and all(dim.at_least(step, 0) for step in found[-1].steps)


def _is_aligned(found: _Strided, value: Value) -> bool:
    run, (*outer, inner) = VECTOR_BYTES // value.type.dtype.itemsize, found.steps
    is_dense = dim.same(inner, 1) or dim.same(value.type.shape[-1], 1)
    return is_dense and all(dim.same(n % run, 0) for n in (found.start, *outer))


def broadcast_batch_axes(value: Value) -> list[int]:
    """The axes before the last two along which it only repeats, at least once."""
    steps, shape = _strided_sources(value)[-1].steps[:-2], value.type.shape
    return [n for n, step in enumerate(steps) if dim.same(step, 0) and dim.at_least(shape[n], 1)]


def is_transposed(value: Value, through: tuple[Op, ...] = ()) -> bool:
    """Whether, at the top of the chain of views, its columns are contiguous and its rows not.

    The chain also goes `through` those elementwise ops of one operand.
    """
    *_, down, across = _strided_sources(value, through)[-1].steps
    return dim.same(down, 1) and not dim.same(across, 1)


def lies_in_order(value: Value, axes: Sequence[int]) -> bool:
    """Whether it is only a dense array with these of its axes from outermost to innermost."""
    source, _, _, steps = _strided_sources(value)[-1]
    if source.node and role(source.node) == "view":
        return False
    sizes = [value.type.shape[axis] for axis in axes]
    return all(
        dim.same(sizes[n], 1) or dim.same(steps[axis], dim.product(sizes[n + 1 :]))
        for n, axis in enumerate(axes)
    )


def as_matrix(value: Value, min_overlapping_bytes: int = 0) -> tuple[Value, Matrix]:
    """The furthest value up the chain of views in whose buffer `value` is a matrix, and how.

    A matrix of fewer than `min_overlapping_bytes` must end before the next of its batch starts.
    """
    *batch, rows, columns = shape = value.type.shape
    least = max(dim.bounds(rows * columns)[0], 0) * value.type.dtype.itemsize
    may_overlap = least >= min_overlapping_bytes or dim.same(dim.product(batch), 1)
    best = value, Matrix(0, rows * columns, columns, transposed=False)
    for found in _strided_sources(value):
        layout = _layout(found.start, list(zip(shape, found.steps, strict=True)))
        if layout is None or found.source is value:
            continue
        span = layout.leading * (columns if layout.transposed else rows)
        if may_overlap or dim.at_least(layout.batch_stride, span):
            best = found.source, layout
    return best


def _layout(start: Size, axes: list[tuple[Size, Size]]) -> Matrix | None:
    """`axes` has the extent and the step of each."""
    *batch, row, column = axes
    batch = [(extent, step) for extent, step in batch if not dim.same(extent, 1)]
    for (_, outer_step), (extent, step) in itertools.pairwise(batch):
        if not dim.same(outer_step, step * extent):
            return None
    batch_stride = batch[-1][1] if batch else 0

    for transposed, (count, apart), (extent, step) in ((False, row, column), (True, column, row)):
        leading = extent if dim.same(count, 1) else apart
        dense = dim.same(extent, 1) or dim.same(step, 1)
        if dense and dim.at_least(leading, extent) and dim.at_least(batch_stride, 0):
            return Matrix(start, batch_stride, leading, transposed)
    return None


def unreshaped(value: Value) -> Value:
    while value.node and value.node.op is reshape_p:
        (value,) = value.node.inputs
    return value
