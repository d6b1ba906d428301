"""Folding constants, removing ops that do nothing, and sharing repeated work.

No rule here changes a bit of any result.
"""

from collections.abc import Callable, Sequence

from legato._util.errors import OutOfRangeError
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir import dim, dtypes
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, TensorType, Value
from legato.loops.expr import identity
from legato.ops.core.apply import constant_p
from legato.ops.core.conversion import cast_p
from legato.ops.core.definition import Primitive
from legato.ops.core.markers import fence_p
from legato.ops.core.storage import Data
from legato.ops.reduce.reductions import reduce_p
from legato.ops.shape.creation import full
from legato.ops.shape.views import broadcast_p, concat_p, reshape_p, slice_p, transpose_p

# Folding more elements than this makes a program larger without making it much faster.
_FOLD_LIMIT = 4096
# The views that use every element of their operand.
_WHOLE_VIEWS = (reshape_p, transpose_p, broadcast_p)


def simplify(graph: Graph) -> Graph:
    seen: dict[object, Sequence[Value]] = {}

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        key = (node.op, node.inputs, tuple(node.params.items()))
        if key in seen:
            return seen[key]
        simpler = _drop_empty(node, builder) or _fold(node) or _merge_views(node)
        simpler = simpler or _move_cast(node, lambda first: add(first, builder))
        if isinstance(simpler, Node):
            simpler = add(simpler, builder)
        seen[key] = simpler or node.outputs
        return simpler

    def add(node: Node, builder: Builder) -> Sequence[Value]:
        return rule(node, node, builder) or _keep(node, builder)

    return rewrite(graph, rule, simplify)


def remove_fences(graph: Graph) -> Graph:
    """Once no more work will be merged, fences have nothing left to keep apart."""
    if not any(node.op is fence_p for node in graph.all_nodes()):
        return graph
    return rewrite(
        graph, lambda node, *_: node.inputs if node.op is fence_p else None, remove_fences
    )


def _keep(node: Node, builder: Builder) -> Sequence[Value]:
    builder.nodes.append(node)
    return node.outputs


def _drop_empty(node: Node, builder: Builder) -> Sequence[Value] | None:
    """Leave no index arithmetic on an axis of length 0."""
    if len(node.outputs) != 1 or node.subgraphs or node.op in (broadcast_p, constant_p):
        return None
    type = node.output.type
    if dim.same(type.size, 0):
        return build(builder, lambda: full(type.shape, 0, dtype=type.dtype))
    if node.op is reduce_p and dim.same(node.inputs[0].type.size, 0):
        start = identity(node.params["kind"], type.dtype)
        return build(builder, lambda: full(type.shape, start, dtype=type.dtype))
    return None


def _is_small(type: TensorType) -> bool:
    return all(isinstance(size, int) for size in type.shape) and type.size <= _FOLD_LIMIT


def _fold(node: Node) -> Node | None:
    op = node.op
    if not isinstance(op, Primitive) or not node.inputs or node.subgraphs:
        return None
    if op in (broadcast_p, transpose_p):
        return None  # Reading through these is free, and a product's routine goes by the layout.
    operands = []
    for value in node.inputs:
        if value.node is None or value.node.op is not constant_p or not _is_small(value.type):
            return None
        operands.append(value.node.params["data"])
    type = node.output.type
    static = all(isinstance(size, int) for size in op.sizes_in(node.params))
    if not (static and _is_small(type) and all(x.on_host for x in operands)):
        return None
    try:
        (result,) = op.on_host([x.content for x in operands], node.params, [type])
    except OutOfRangeError:
        return None  # The node may be in a branch that never runs.
    return Node(constant_p, (), {"data": Data(type, result.copy())}, [type], node.source)


def _is_widening(node: Node | None) -> bool:
    if node is None or node.op is not cast_p:
        return False
    return dtypes.is_half(node.inputs[0].type.dtype) and node.output.type.dtype == dtypes.float32


def _move_cast(node: Node, add: Callable[[Node], Sequence[Value]]) -> Node | Sequence[Value] | None:
    """Have views act on half values, not their float32, so that products can read them there."""
    inner = node.inputs[0].node if len(node.inputs) == 1 else None
    if inner is None:
        return None
    source = inner.inputs
    narrowing = node.op is cast_p and dtypes.is_half(node.output.type.dtype)
    if narrowing and _is_widening(inner) and source[0].type is node.output.type:
        return source
    if narrowing and inner.op in _WHOLE_VIEWS:
        between = TensorType(source[0].type.shape, node.output.type.dtype)
    elif _is_widening(inner) and node.op in (*_WHOLE_VIEWS, slice_p):
        between = TensorType(node.output.type.shape, source[0].type.dtype)
    else:
        return None
    first = add(Node(node.op, source, node.params, [between], node.source))
    return Node(inner.op, first, inner.params, [node.output.type], inner.source)


def _merge_views(node: Node) -> Node | Sequence[Value] | None:
    if node.op not in (reshape_p, transpose_p, broadcast_p, concat_p, reduce_p):
        return None
    source, type = node.inputs[0], node.output.type
    inner = source.node if source.node and source.node.op is node.op else None

    def reshaped(value: Value) -> Node:
        return Node(reshape_p, [value], {"shape": type.shape}, [type], node.source)

    if node.op is reshape_p:
        return [source] if source.type is type else inner and reshaped(inner.inputs[0])
    if node.op is transpose_p:
        axes = node.params["axes"]
        if inner:
            axes = tuple(inner.params["axes"][axis] for axis in axes)
            return Node(transpose_p, inner.inputs, {"axes": axes}, [type], node.source)
        moved = [axis for axis in axes if not dim.same(source.type.shape[axis], 1)]
        return reshaped(source) if moved == sorted(moved) else None
    if node.op is reduce_p:
        lengths = (source.type.shape[axis] for axis in node.params["axes"])
        return reshaped(source) if dim.same(dim.product(lengths), 1) else None
    unchanged = len(node.inputs) == 1 and dim.same(source.type.size, type.size)
    return reshaped(source) if unchanged and not dim.same(type.size, 0) else None
