"""Folding constants, removing ops that do nothing, and sharing repeated work.

No rule here changes a bit of any result.
"""

from collections.abc import Callable, Sequence

from legato._util.errors import OutOfRangeError
from legato.compiler.passes.pattern import Rules, op, var
from legato.compiler.passes.rewrite import apply_rules, build, rewrite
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
        simpler = _drop_empty(node, builder) or _fold(node)
        if not simpler and len(node.outputs) == 1:
            simpler = _RULES.apply(node.output, node=node, add=lambda first: add(first, builder))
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
    return apply_rules(graph, Rules([(op(fence_p, var("x")), lambda x: [x])]))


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
    primitive = node.op
    if not isinstance(primitive, Primitive) or not node.inputs or node.subgraphs:
        return None
    if primitive in (broadcast_p, transpose_p):
        return None  # Reading through these is free, and a matmul's kernel goes by the layout.
    operands = []
    for value in node.inputs:
        if value.node is None or value.node.op is not constant_p or not _is_small(value.type):
            return None
        operands.append(value.node.params["data"])
    type = node.output.type
    static = all(isinstance(size, int) for size in primitive.sizes_in(node.params))
    if not (static and _is_small(type) and all(data.on_host for data in operands)):
        return None
    try:
        (result,) = primitive.on_host([data.content for data in operands], node.params, [type])
    except OutOfRangeError:
        return None  # The node may be in a branch that never runs.
    return Node(constant_p, (), {"data": Data(type, result.copy())}, [type], node.source)


def _reshaped(node: Node, x: Value) -> Node | list[Value]:
    type = node.output.type
    if x.type is type:
        return [x]
    return Node(reshape_p, [x], {"shape": type.shape}, [type], node.source)


def _one_transpose(node: Node, inner: Node) -> Node:
    axes = tuple(inner.params["axes"][axis] for axis in node.params["axes"])
    return Node(transpose_p, inner.inputs, {"axes": axes}, [node.output.type], node.source)


def _swapped(node: Node, inner: Node, add: Callable[[Node], Sequence[Value]]) -> Node:
    """Views then act on 16-bit values, not their float32, so that matmuls can read them there."""
    source, result = inner.inputs[0].type, node.output.type
    shaped, typed = (source, result) if node.op is cast_p else (result, source)
    between = TensorType(shaped.shape, typed.dtype)
    first = add(Node(node.op, inner.inputs, node.params, [between], node.source))
    return Node(inner.op, first, inner.params, [result], inner.source)


def _within_part(node: Node, inner: Node) -> Node | list[Value] | None:
    """A slice of just one part of a concatenation, so that an epilogue can store it."""
    axis, starts, shape = inner.params["axis"], node.params["starts"], node.params["shape"]
    if any(step != 1 for step in node.params["steps"]):
        return None
    start = starts[axis]
    for part in inner.inputs:
        if dim.at_least(start, 0) and dim.at_least(part.type.shape[axis], start + shape[axis]):
            if part.type is node.output.type:
                return [part]
            params = {**node.params, "starts": (*starts[:axis], start, *starts[axis + 1 :])}
            return Node(slice_p, [part], params, [node.output.type], node.source)
        start = start - part.type.shape[axis]
    return None


def only_reshapes(value: Value) -> bool:
    """Whether the view or reduction that made it leaves every element, in row-major order."""
    node = value.node
    assert node
    source = node.inputs[0].type
    if node.op is transpose_p:
        moved = [axis for axis in node.params["axes"] if not dim.same(source.shape[axis], 1)]
        return moved == sorted(moved)
    if node.op is reduce_p:
        return dim.same(dim.product(source.shape[axis] for axis in node.params["axes"]), 1)
    return dim.same(source.size, value.type.size) and not dim.same(source.size, 0)


def _is_half(value: Value) -> bool:
    return dtypes.is_half(value.type.dtype)


x = var("x")
_WIDENED = op(cast_p, x.when(_is_half)).when(lambda value: value.type.dtype == dtypes.float32)
_RULES = Rules(
    [
        (op(reshape_p, x), lambda node, x: [x] if x.type is node.output.type else None),
        (op(reshape_p, op(reshape_p, x)), _reshaped),
        (op(transpose_p, op(transpose_p).node("inner")), _one_transpose),
        (op((transpose_p, broadcast_p, concat_p, reduce_p), x).when(only_reshapes), _reshaped),
        (op(slice_p, op(concat_p).node("inner")), _within_part),
        (op(cast_p, _WIDENED), lambda node, x: [x] if x.type is node.output.type else None),
        (op(cast_p, op(_WHOLE_VIEWS).node("inner")).when(_is_half), _swapped),
        (op((*_WHOLE_VIEWS, slice_p), _WIDENED.node("inner")), _swapped),
    ]
)
