"""Forward mode: replaying a graph with a tangent beside each value. None is a zero tangent."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from legato._util.errors import CompileError
from legato._util.locks import cached_property
from legato.ir import dtypes
from legato.ir.graph import Graph, Node, Op, TensorType
from legato.ops.core import autocast, conversion
from legato.ops.core.apply import Composite, apply_many, composite, expansion_graph, with_absent
from legato.ops.core.array import Array
from legato.ops.core.definition import FREE, Definition, Given, Sample
from legato.ops.core.tracing import emit, interpret, repeat, split, subgraph, types_of
from legato.ops.pointwise import arithmetic
from legato.ops.shape import creation, views
from legato.transforms.shared_factors import shared_factorizations

Tangent: TypeAlias = Array | None
Pairs: TypeAlias = tuple[list[Array], list[Tangent]]
#: From known arrays, and tangents or cotangents, to those at the other end.
LinearFunction: TypeAlias = Callable[[list[Array], list[Tangent]], Sequence[Tangent]]
NodeRule: TypeAlias = Callable[[Node, list[Array], list[Tangent]], Pairs]

#: Rules that need graphs of their own. They give the results as well as the tangents.
NODE_RULES: dict[Op, NodeRule] = {}


def or_zeros(x: Tangent, like: Array | TensorType) -> Array:
    return creation.zeros(like.shape, like.dtype) if x is None else x


def present(items: Iterable[Tangent]) -> list[Array]:
    return [x for x in items if x is not None]


def place(items: Iterable[Array], flags: Iterable[bool]) -> list[Tangent]:
    """`items` where `flags` are true, and None elsewhere."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]


def converted(x: Array, type: TensorType) -> Array:
    """A tangent or cotangent in the dtype of `type`."""
    if dtypes.kind(x.dtype) == "complex" and dtypes.kind(type.dtype) == "float":
        x = arithmetic.real(x)
    return conversion.asarray(x, type.dtype)


@dataclass
class _Tangents:
    node: Node
    operands: Sequence[Array]
    of: Sequence[Tangent]
    result: Array

    @cached_property
    def filled(self) -> list[Array]:
        pairs = zip(self.of, self.operands, strict=True)
        return [or_zeros(t, x) if dtypes.is_inexact(x.dtype) else x for t, x in pairs]

    def again(self, *operands: Array, **changes: Any) -> Array:
        assert isinstance(self.node.op, Definition)
        return apply_many(self.node.op, operands, {**self.node.params, **changes})[0]


def push(graph: Graph, primals: Sequence[Array], tangents: Sequence[Tangent]) -> Pairs:
    """Add `graph` to the graph being traced. Gives its results and their tangents."""
    shared, factors = shared_factorizations(graph), dict[Node, list[tuple[Array, Tangent]]]()

    def step(node: Node, given: list[tuple[Array, Tangent]]) -> Iterable[tuple[Array, Tangent]]:
        if node not in shared:
            return _step(node, given)
        leader, places = shared[node]
        if leader not in factors:
            factors[leader] = list(_step(leader, given))
        return [factors[leader][n] for n in places]

    with autocast.using(autocast.FULL):
        pairs = interpret(graph, zip(primals, tangents, strict=True), step)
    return [x for x, _ in pairs], [t for _, t in pairs]


def _step(node: Node, pairs: list[tuple[Array, Tangent]]) -> Iterable[tuple[Array, Tangent]]:
    primals, tangents = [x for x, _ in pairs], [t for _, t in pairs]
    if present(tangents) and any(dtypes.is_inexact(value.type.dtype) for value in node.outputs):
        return zip(*_differentiate(node, primals, tangents), strict=True)
    return [(x, None) for x in repeat(node, primals)]


def _differentiate(node: Node, primals: list[Array], tangents: list[Tangent]) -> Pairs:
    op = node.op
    assert isinstance(op, Definition)
    if op in NODE_RULES:
        return NODE_RULES[op](node, primals, tangents)
    if isinstance(op, Composite) and (op.backward or op.keeps_kernel):
        return _keeping_whole(op, node, primals, tangents)
    if op.jvp:
        (result,) = repeat(node, primals)
        tangent = op.jvp(_Tangents(node, primals, tangents, result), *primals, **node.params)
        if tangent is None:
            return [result], [None]
        if tangent is not NotImplemented:
            return [result], [views.broadcast_to(converted(tangent, result._type), result.shape)]
    return _through_expansion(node, primals, tangents)


def _keeping_whole(
    op: Composite, node: Node, primals: list[Array], tangents: list[Tangent]
) -> Pairs:
    """The op's forward, and one linear node that transposes to its backward.

    Any other use of that node expands it to the derivative of the definition.
    """
    backward, params = op.backward, dict(node.params)
    if backward is None:
        return repeat(node, primals), _through_expansion(node, primals, tangents)[1]
    results, residuals = split(
        apply_many(op.forward or op, primals, node.params), len(node.outputs)
    )
    residuals = results * op.keeps_result + residuals
    absent, count = params.pop("absent", ()), len(residuals)

    def apply(known: list[Array], given: list[Tangent]) -> list[Tangent]:
        return _through_expansion(node, known[count:], given)[1]

    def transpose(known: list[Array], arriving: list[Tangent]) -> Sequence[Tangent]:
        return backward.many(
            *arriving, *known[:count], *with_absent(known[count:], absent), **params
        )

    return results, linear_map(apply, transpose, [*residuals, *primals], tangents, node)


def linear_map(
    apply: LinearFunction,
    transpose: LinearFunction,
    known: list[Array],
    given: list[Tangent],
    node: Node,
) -> list[Tangent]:
    """The tangents of the results of `node`, as one node that is linear in those `given`."""
    flags = tuple(dtypes.is_inexact(value.type.dtype) for value in node.outputs)
    params = {
        "apply": apply,
        "transpose": transpose,
        "moving": tuple(t is not None for t in given),
        "results": tuple(
            v.type if flag else None for v, flag in zip(node.outputs, flags, strict=True)
        ),
    }
    types = itertools.compress(types_of(node.outputs), flags)
    return place(emit(linear_map_p, [*known, *present(given)], params, types), flags)


def _linear_map_sample(x: Array, t: Array) -> Any:
    from legato.ops.nn.norms import layer_norm
    from legato.transforms.derivatives import jvp

    return jvp(lambda x: layer_norm(x, 5), (x,), (t,))


@composite(
    samples=[Sample(_linear_map_sample, Given((FREE, 5)), Given((FREE, 5)))], transparent=True
)
def linear_map_p(
    *operands: Array,
    apply: LinearFunction,
    transpose: LinearFunction,
    moving: tuple[bool, ...],
    results: tuple[TensorType | None, ...],
) -> list[Array]:
    known, given = split(operands, len(operands) - sum(moving))
    pairs = zip(apply(known, place(given, moving)), results, strict=True)
    return [or_zeros(t, type) for t, type in pairs if type]


def _through_expansion(node: Node, primals: list[Array], tangents: list[Tangent]) -> Pairs:
    op = node.op
    if not (isinstance(op, Definition) and op.expansion):
        raise CompileError(f"{op.name} has no derivative")
    params = {**node.params, **dict(op.when_differentiated if isinstance(op, Composite) else ())}
    return push(expansion_graph(op, types_of(primals), params), primals, tangents)


def joint_graph(
    graph: Graph, moving: Sequence[bool], forced: Sequence[bool] = ()
) -> tuple[Graph, list[bool]]:
    """A graph with tangents as further inputs and outputs, and which outputs have one.

    The inputs that are `moving` have a tangent. The first outputs have one, if only of zeros, where
    `forced` says so.
    """
    flags: list[bool] = []

    def function(*inputs: Array) -> list[Array]:
        primals, given = split(inputs, len(moving))
        results, tangents = push(graph, primals, place(given, moving))
        for n in itertools.compress(itertools.count(), forced):
            tangents[n] = or_zeros(tangents[n], results[n])
        flags.extend(t is not None for t in tangents)
        return [*results, *present(tangents)]

    types = types_of(graph.inputs)
    return subgraph(function, [*types, *itertools.compress(types, moving)]), flags
