"""Moving transposes down through elementwise ops, so that values are stored as their operands lie.

Each value has a memory order, as a PyTorch tensor has strides. A map whose operand does not have
its last axis innermost is applied in that operand's order, and its result is a transposed view.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.elements import is_pointwise
from legato.compiler.fusion.followers import users_of
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.dim import Shape, Size
from legato.ir.graph import Graph, Node, TensorType, Value
from legato.ops.core.apply import to_value, traced
from legato.ops.core.array import Array
from legato.ops.linalg.matmul import matmul_p
from legato.ops.shape.padding import pad_p
from legato.ops.shape.views import concat_p, permute_dims, reshape_p, slice_p, spread_p, transpose_p

#: The axes from the outermost in memory to the innermost.
_Order: TypeAlias = tuple[int, ...]


def sink_transposes(graph: Graph) -> Graph:
    # Of the values that are not known to be row-major.
    orders: dict[Value, _Order] = {}
    forks = _forks_to_results(graph)

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if original in forks or _swaps_a_matmul(node):
            return None
        if node.op is transpose_p:
            axes = node.params["axes"]
            orders[node.output] = tuple(map(axes.index, orders.get(node.inputs[0], sorted(axes))))
        elif not (known := [value for value in node.inputs if value in orders]):
            return None
        elif node.op in (slice_p, spread_p, pad_p):
            orders[node.output] = orders[known[0]]
        elif node.op is reshape_p:
            if order := _reshaped(orders[known[0]], known[0].type.shape, node.output.type.shape):
                orders[node.output] = order
        elif node.op is concat_p or is_pointwise(node):
            shape = node.output.type.shape
            whole = [v for v in known if node.op is concat_p or dim.same_shape(v.type.shape, shape)]
            if crossed := [v for v in whole if _is_crossed(orders[v], v.type.shape)]:
                order = orders[max(crossed, key=lambda v: estimate(v.type.nbytes))]
                result = _in_order(node, order, builder)
                orders[result] = order
                return [result]
        return None

    return rewrite(graph, rule, sink_transposes)


def _forks_to_results(graph: Graph) -> set[Node]:
    """The maps that lead to several results through maps alone, as an optimizer's do.

    Below them, each result would need a transpose of its own.
    """
    users, reached = users_of(graph), dict[Node, set[Value]]()
    results = set(graph.outputs)
    for node in reversed(graph.nodes):
        if is_pointwise(node) and all(user in reached for user in users[node.output]):
            found = (results & {node.output}).union(*(reached[x] for x in users[node.output]))
            # Two tell as much as all would.
            reached[node] = set(itertools.islice(found, 2))
    return {node for node, found in reached.items() if len(found) > 1}


def _swaps_a_matmul(node: Node) -> bool:
    """As a weight's gradient does. The matmul can give that at no cost."""
    source = node.inputs[0].node if node.op is transpose_p else None
    return source is not None and source.op is matmul_p and node.output.type.ndim == 2


def _long_axes(order: Sequence[int], shape: Shape) -> list[int]:
    return [axis for axis in order if not dim.same(shape[axis], 1)]


def _is_crossed(order: _Order, shape: Shape) -> bool:
    axes = _long_axes(order, shape)
    return bool(axes) and axes[-1] != max(axes)


def _reshaped(order: _Order, old: Shape, new: Shape) -> _Order | None:
    """The order after a reshape, if the axes that it joins are neighbours in memory."""
    places, runs = _long_axes(order, old), list[tuple[int, list[int]]]()
    for before, after in _matching_runs(old, new):
        first = places.index(before[0])
        if places[first : first + len(before)] != before:
            return None
        runs.append((first, after))
    result = [axis for _, after in sorted(runs) for axis in after]
    # An axis of 1 goes outside the next, with which it can be joined again if it is padded.
    for axis in reversed(range(len(new))):
        if dim.same(new[axis], 1):
            result.insert(result.index(axis + 1) if axis + 1 in result else len(result), axis)
    return tuple(result) if len(result) == len(new) else None


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that have as many elements in both shapes."""
    left, right = (_long_axes(range(len(shape)), shape) for shape in (old, new))

    def sizes(shape: Shape, axes: list[int]) -> Iterator[tuple[int, Size]]:
        return ((n, dim.product(shape[a] for a in axes[:n])) for n in range(1, len(axes) + 1))

    while left and right:
        ends = ((m, n) for m, a in sizes(old, left) for n, b in sizes(new, right) if dim.same(a, b))
        m, n = next(ends, (len(left), len(right)))
        yield left[:m], right[:n]
        left, right = left[m:], right[n:]


def _in_order(node: Node, order: _Order, builder: Builder) -> Value:
    type = node.output.type

    def moved(x: Array) -> Array:
        return permute_dims(x.reshape(*[1] * (type.ndim - x.ndim), *x.shape), order)

    operands = [
        to_value(moved(traced(value, builder)), builder) if value.type.ndim else value
        for value in node.inputs
    ]
    permuted = TensorType((type.shape[axis] for axis in order), type.dtype)
    back = [order.index(axis) for axis in range(type.ndim)]
    params = {"axis": order.index(node.params["axis"])} if node.op is concat_p else node.params
    results = builder.emit(node.op, operands, params, [permuted])
    return build(builder, lambda x: permute_dims(x, back), *results)[0]
