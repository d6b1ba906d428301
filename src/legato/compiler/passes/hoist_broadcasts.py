"""Doing once the work that is equal along a broadcast axis.

Each value that repeats its elements has a *core*, which holds each of them once. An op on such
values is applied to their cores, and its result is broadcast in their place.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.elements import is_pointwise, role
from legato.compiler.passes.rewrite import rewrite
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.dim import Shape, Size
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import apply, to_value, traced
from legato.ops.core.array import Array
from legato.ops.core.definition import Primitive
from legato.ops.linalg.matmul import matmul_p
from legato.ops.reduce.reductions import reduce_p
from legato.ops.shape import views
from legato.ops.shape.views import broadcast_p, concat_p, reshape_p, slice_p, transpose_p


class _Factor(NamedTuple):
    size: Size
    repeats: bool


#: The factors of an axis, outermost first. None has a size of 1, and no two neighbours are alike.
_Axis: TypeAlias = tuple[_Factor, ...]


def _axis(factors: Sequence[_Factor]) -> _Axis:
    runs = itertools.groupby((f for f in factors if not dim.same(f.size, 1)), lambda f: f.repeats)
    return tuple(_Factor(dim.product(f.size for f in run), repeats) for repeats, run in runs)


def _plain(size: Size) -> _Axis:
    return _axis([_Factor(size, repeats=False)])


def _size(axis: Sequence[_Factor]) -> Size:
    return dim.product(factor.size for factor in axis)


def _core_size(axis: Sequence[_Factor]) -> Size:
    return dim.product(factor.size for factor in axis if not factor.repeats)


def _alike(a: _Axis, b: _Axis) -> bool:
    return [(dim.key(f.size), f.repeats) for f in a] == [(dim.key(f.size), f.repeats) for f in b]


@dataclass(frozen=True)
class _Repeated:
    core: Array
    axes: tuple[_Axis, ...]

    @property
    def repeats(self) -> bool:
        return any(factor.repeats for axis in self.axes for factor in axis)

    def core_for(self, wanted: Sequence[_Axis]) -> Array:
        """The core, with each axis that is not as `wanted` has it made whole."""
        small, large, shape = list[Size](), list[Size](), list[Size]()
        for axis, other in zip(self.axes, wanted, strict=True):
            factors = _plain(_core_size(axis)) if _alike(axis, other) else axis
            small += (1 if factor.repeats else factor.size for factor in factors)
            large += (factor.size for factor in factors)
            shape.append(_size(factors))
        if dim.same_shape(tuple(small), tuple(large)):
            return self.core
        return views.broadcast_to(self.core.reshape(small), large).reshape(shape)

    def whole(self) -> Array:
        return self.core_for([_plain(_size(axis)) for axis in self.axes])


def hoist_broadcasts(graph: Graph) -> Graph:
    if not any(map(_is_source, graph.all_nodes())):
        return graph
    known: dict[Value, _Repeated] = {}
    in_memory = _needed_in_memory(graph)

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        function = _RULES.get(node.op, _pointwise if is_pointwise(node) else None)
        if function is None or not (_is_source(node) or any(v in known for v in node.inputs)):
            return None
        operands = [
            known.get(v) or _Repeated(traced(v, builder), tuple(map(_plain, v.type.shape)))
            for v in node.inputs
        ]
        if node.op is matmul_p:
            taller = _as_rows(node, *operands, may_permute=original.output not in in_memory)
            if taller is not None:
                return [to_value(taller, builder)]
        result = function(node, *operands)
        if result is None or not result.repeats:
            return None
        # Views cost nothing, and other passes know them as they are.
        value = node.output if role(node) == "view" else to_value(result.whole(), builder)
        known[value] = result
        return None if value is node.output else [value]

    return rewrite(graph, rule, hoist_broadcasts)


def _is_source(node: Node) -> bool:
    """A filled array is left as it is, since constant folding and fusion know those."""
    return node.op is broadcast_p and not dim.same(node.inputs[0].type.size, 1)


def _needed_in_memory(graph: Graph) -> set[Value]:
    """The values that a result or a kernel's operand is a reshape or a transpose of."""
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        is_whole_view = node.op in (reshape_p, transpose_p) and node.output in needed
        needed.update(node.inputs if is_whole_view or role(node) == "opaque" else ())
    return needed


def _common(size: Size, axes: Sequence[_Axis]) -> _Axis:
    """How an axis of a result repeats, given those of the operands that are not of size 1."""
    first, *others = [axis for axis in axes if axis] or [_plain(size)]
    return first if all(_alike(first, axis) for axis in others) else _plain(size)


def _applied(node: Node, operands: Sequence[Array], axes: Sequence[_Axis]) -> _Repeated:
    assert isinstance(node.op, Primitive)
    return _Repeated(apply(node.op, *operands, **node.params), tuple(axes))


def _broadcast(node: Node, x: _Repeated) -> _Repeated:
    shape = node.output.type.shape
    own = [()] * (len(shape) - len(x.axes)) + list(x.axes)
    axes = tuple(axis or _axis([_Factor(n, True)]) for axis, n in zip(own, shape, strict=True))
    return _Repeated(x.core.reshape([_core_size(axis) for axis in axes]), axes)


def _transpose(node: Node, x: _Repeated) -> _Repeated:
    return _applied(node, [x.core], [x.axes[axis] for axis in node.params["axes"]])


def _reshape(node: Node, x: _Repeated) -> _Repeated | None:
    axes = _regrouped([factor for axis in x.axes for factor in axis], node.output.type.shape)
    if axes is None:
        return None
    return _Repeated(x.core.reshape([_core_size(axis) for axis in axes]), axes)


def _regrouped(factors: Sequence[_Factor], shape: Shape) -> tuple[_Axis, ...] | None:
    left, axes = list(_axis(factors)), []
    for size in shape:
        taken: list[_Factor] = []
        while not dim.same(size, 1):
            if not left:
                return None
            first = left.pop(0)
            if (rest := _quotient(size, first.size)) is not None:
                taken, size = [*taken, first], rest
            elif (rest := _quotient(first.size, size)) is not None:
                taken, size = [*taken, first._replace(size=size)], 1
                left.insert(0, first._replace(size=rest))
            else:
                return None
        axes.append(_axis(taken))
    return None if left else tuple(axes)


def _quotient(a: Size, b: Size) -> Size | None:
    quotient = 1 if dim.same(a, b) else dim.floordiv(a, b)
    return quotient if dim.same(quotient * b, a) else None


def _pointwise(node: Node, *operands: _Repeated) -> _Repeated:
    shape = node.output.type.shape
    padded = [((),) * (len(shape) - len(x.axes)) + x.axes for x in operands]
    axes = list(map(_common, shape, zip(*padded, strict=True)))
    return _applied(node, [x.core_for(axes[len(shape) - len(x.axes) :]) for x in operands], axes)


def _reduce(node: Node, x: _Repeated) -> _Repeated:
    reduced, shape = node.params["axes"], node.inputs[0].type.shape
    axes = [_plain(shape[n]) if n in reduced else axis for n, axis in enumerate(x.axes)]
    return _applied(node, [x.core_for(axes)], [a for n, a in enumerate(axes) if n not in reduced])


def _concat(node: Node, *operands: _Repeated) -> _Repeated:
    joined, shape = node.params["axis"], node.output.type.shape
    axes = list(map(_common, shape, zip(*(x.axes for x in operands), strict=True)))
    cores = [
        x.core_for([*axes[:joined], _plain(_size(x.axes[joined])), *axes[joined + 1 :]])
        for x in operands
    ]
    axes[joined] = _plain(shape[joined])
    return _applied(node, cores, axes)


def _slice(node: Node, x: _Repeated) -> _Repeated:
    starts, steps, shape = (list(node.params[name]) for name in ("starts", "steps", "shape"))
    before, after = list(x.axes), list(x.axes)
    for n, axis in enumerate(x.axes):
        if dim.same(shape[n], _size(axis)) and steps[n] == 1:
            shape[n] = _core_size(axis)
        else:
            before[n], after[n] = _plain(_size(axis)), _plain(shape[n])
    params = {"starts": tuple(starts), "steps": tuple(steps), "shape": tuple(shape)}
    return _Repeated(apply(slice_p, x.core_for(before), **params), tuple(after))


def _matmul(node: Node, a: _Repeated, b: _Repeated) -> _Repeated:
    shapes = zip(a.axes[:-2], b.axes[:-2], strict=True)
    batch, depth = list(map(_common, node.output.type.shape, shapes)), _plain(_size(a.axes[-1]))
    cores = a.core_for([*batch, a.axes[-2], depth]), b.core_for([*batch, depth, b.axes[-1]])
    return _applied(node, cores, [*batch, a.axes[-2], b.axes[-1]])


def _as_rows(node: Node, a: _Repeated, b: _Repeated, *, may_permute: bool) -> Array | None:
    """Where only `b` repeats along a part of the batch, that part as more rows of `a`.

    Such a `b` has no one stride from matrix to matrix, and would be copied.
    """
    factors = _axis([factor for axis in b.axes[:-2] for factor in axis])
    if a.repeats or len(factors) < 2:
        return None
    real, repeated = ([n for n, f in enumerate(factors) if f.repeats == x] for x in (False, True))
    order, is_smaller = (
        [*real, *repeated],
        estimate(a.core.size) <= estimate(node.inputs[1].type.size),
    )
    if order != sorted(order) and not (may_permute and is_smaller):
        return None
    (m, k), n = a.core.shape[-2:], node.output.type.shape[-1]
    count, copies = _core_size(factors), dim.product(factors[at].size for at in repeated)
    order += [len(factors), len(factors) + 1]
    left = views.permute_dims(a.core.reshape(*(f.size for f in factors), m, k), order)
    right = b.core_for([*b.axes[:-2], _plain(k), _plain(n)]).reshape(count, k, n)
    result = apply(matmul_p, left.reshape(count, copies * m, k), right, **node.params)
    result = result.reshape(*left.shape[:-1], n)
    return views.permute_dims(result, list(map(order.index, range(len(order))))).reshape(
        node.output.type.shape
    )


_RULES: dict[object, Callable[..., _Repeated | None]] = {
    broadcast_p: _broadcast,
    transpose_p: _transpose,
    reshape_p: _reshape,
    slice_p: _slice,
    concat_p: _concat,
    reduce_p: _reduce,
    matmul_p: _matmul,
}
