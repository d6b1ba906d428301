"""Splitting a long reduction with few results into two stages, so that it fills the device."""

from collections import Counter
from collections.abc import Sequence

from legato.compiler.fusion.elements import role
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, Value
from legato.loops.expr import identity
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.core.conversion import widen
from legato.ops.reduce.reductions import reduce_p
from legato.ops.shape.padding import pad
from legato.ops.shape.views import permute_dims

# (length above which to split, elements in a piece at least, partial results to aim for). A block
# of threads shares a contiguous row, but only a few threads share a strided column.
_ROW = (65536, 1024, 1024)
_COLUMN = (2048, 128, 32768)
# A piece is a multiple of this, which keeps its loads wide and aligned.
_GRAIN = 16


def split_long_reductions(graph: Graph) -> Graph:
    rowwise = _rowwise_reductions(graph)

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if node.op is not reduce_p:
            return None
        shape, axes, results = node.inputs[0].type.shape, node.params["axes"], node.output.type.size
        length = dim.product(shape[axis] for axis in axes)
        contiguous = dim.same(dim.product(shape[axes[-1] + 1 :]), 1)
        threshold, least, wanted = _ROW if contiguous else _COLUMN
        if dim.at_least(threshold, length) or dim.at_least(4 * results, wanted):
            return None
        # With a dynamic number of rows, staying fused with the rest of the row's work is better.
        if isinstance(results, dim.Dim) and original in rowwise:
            return None
        pieces = dim.maximum(dim.minimum(length // least, dim.floordiv(wanted, results)), 1)
        return build(builder, lambda x: _two_stages(x, node, length, pieces), node.inputs[0])

    return rewrite(graph, rule, split_long_reductions)


def _rowwise_reductions(graph: Graph) -> set[Node]:
    """The reductions that are spread back over their rows, or that share them with another."""
    spread: set[Value] = set()
    for node in reversed(graph.nodes):
        if role(node) in ("view", "map"):
            size = node.output.type.size
            spread.update(
                v for v in node.inputs if node.output in spread or not dim.same(v.type.size, size)
            )
    rows = {n: (n.inputs[0].type.shape, n.params["axes"]) for n in graph.nodes if n.op is reduce_p}
    sharers = Counter(rows.values())
    return {node for node, key in rows.items() if node.output in spread or sharers[key] > 1}


def _two_stages(x: Array, node: Node, length: Size, pieces: Size) -> Array:
    kind, axes, type = node.params["kind"], node.params["axes"], node.output.type
    before = [axis for axis in range(axes[-1]) if axis not in axes]
    x = permute_dims(widen(x), (*before, *axes, *range(axes[-1] + 1, x.ndim)))
    x = x.reshape(
        dim.product(type.shape[: len(before)]), length, dim.product(type.shape[len(before) :])
    )
    size = dim.ceildiv(length, pieces * _GRAIN) * _GRAIN
    x = pad(
        x, ((0, 0), (0, pieces * size - length), (0, 0)), constant_values=identity(kind, x.dtype)
    )
    x = x.reshape(x.shape[0], pieces, size, x.shape[2])
    partial = apply(reduce_p, x, kind=kind, axes=(2,))
    return apply(reduce_p, partial, kind=kind, axes=(1,)).reshape(type.shape).astype(type.dtype)
