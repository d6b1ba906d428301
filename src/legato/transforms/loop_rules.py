"""Differentiating and batching `scan` and `while`.

A loop's tangents get a loop of their own, so that its results never depend on them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from legato._util.errors import TraceError
from legato.ir import dtypes
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, TensorType, Value
from legato.ops.control.scan import scan_p
from legato.ops.control.while_cond import while_p
from legato.ops.core import rules
from legato.ops.core.apply import apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import Primitive
from legato.ops.core.markers import stop_gradient
from legato.ops.core.tracing import inline, repeat, row_type, split, subgraph, types_of
from legato.ops.indexing import gather
from legato.ops.pointwise import logic
from legato.ops.reduce import reductions
from legato.ops.shape import creation, views
from legato.transforms import batching, jvp, transpose
from legato.transforms.batching import Batched, batch, batched_graph, conform
from legato.transforms.jvp import Pairs, Tangent, joint_graph, or_zeros, place, present
from legato.transforms.transpose import Operand, pull


def _settle(
    transform: Callable[[list[bool], list[bool]], tuple[Graph, list[bool]]],
    flags: list[bool],
    carried: int,
) -> tuple[Graph, list[bool], list[bool]]:
    """Transform a body until the carries that gain a tangent, cotangent or axis also start so.

    Gives the graph, and the flags of its inputs and of its outputs.
    """
    while True:
        graph, results = transform(flags, flags[:carried])
        if results[:carried] == flags[:carried]:
            return graph, flags, results
        flags = results[:carried] + flags[carried:]


def _joint_body(
    node: Node, primals: list[Array], given: list[Tangent]
) -> tuple[Graph, list[bool], list[bool], list[Array]]:
    """`_settle` for tangents. Also gives those of the moving operands."""
    body, moving, flags = _settle(
        lambda moving, forced: joint_graph(node.params["body"], moving, forced),
        [t is not None for t in given],
        node.params["carried"],
    )
    filled = [or_zeros(t, x) for t, x, flag in zip(given, primals, moving, strict=True) if flag]
    return body, moving, flags, filled


def _between(graph: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """The part of `graph` that computes `outputs` from `inputs`, which may lie inside it."""
    part = Graph(tuple(inputs), tuple(graph.nodes_for(outputs, set(inputs))), tuple(outputs))
    return subgraph(lambda *operands: inline(part, operands), types_of(inputs))


def _scan(
    node: Node, body: Graph, carry: list[Array], xs: list[Array], rest: list[Array], **changes: Any
) -> Sequence[Array]:
    params = {**node.params, "body": body, "carried": len(carry), "sliced": len(xs), **changes}
    return apply_many(scan_p, [*carry, *xs, *rest], params)


def _scan_jvp(node: Node, primals: list[Array], given: list[Tangent]) -> Pairs:
    """The first scan keeps each step's carry and matmuls. The second computes the rest again."""
    counts = node.params["carried"], node.params["sliced"]
    joint, moving, flags, filled = _joint_body(node, primals, given)
    inputs, tangent_inputs = split(joint.inputs, len(primals))
    outputs, tangent_outputs = split(joint.outputs, len(flags))
    carry, xs, rest = split(inputs, *counts)

    varying = joint.downstream([*carry, *xs])
    costly = (n for n in joint.nodes_for(outputs) if _is_costly(n))
    keepable = [*carry, *(v for n in costly for v in n.outputs if v in varying)]
    needed = {v for n in joint.nodes_for(tangent_outputs, set(keepable)) for v in n.inputs}
    kept = [value for value in keepable if value in needed]

    first, sequences, others = split(primals, *counts)
    forward = _between(joint, inputs, [*outputs, *kept])
    results, stacks = split(_scan(node, forward, first, sequences, others), len(flags))

    moving_counts = [sum(part) for part in split(moving, *counts)[:2]]
    t_carry, t_xs, t_rest = split(tangent_inputs, *moving_counts)
    t_first, t_sequences, t_others = split(filled, *moving_counts)
    linear = _between(joint, [*t_carry, *kept, *xs, *t_xs, *rest, *t_rest], tangent_outputs)
    moved = _scan(node, linear, t_first, [*stacks, *sequences, *t_sequences], [*others, *t_others])
    return results, place(moved, flags)


def _is_costly(node: Node) -> bool:
    op = node.op
    return isinstance(op, Primitive) and op.role == "opaque" and not node.subgraphs


def _scan_transpose(node: Node, operands: list[Operand], arriving: list[Tangent]) -> list[Tangent]:
    """A scan in the other direction, which also sums the cotangents of what every step uses."""
    carried, sliced = node.params["carried"], node.params["sliced"]
    carry, xs, rest = split(operands, carried, sliced)
    if not all(dtypes.is_inexact(x.dtype) for x in carry):
        raise rules.not_linear()
    of_carry, of_ys = split(arriving, carried)
    totals = [
        creation.zeros(x.shape, dtypes.widened(x.dtype)) for x in rest if isinstance(x, TensorType)
    ]
    known_xs, known_rest = ([x for x in part if isinstance(x, Array)] for part in (xs, rest))
    sequences = [*present(of_ys), *known_xs]
    body = node.params["body"]
    linear = [True] * carried + [isinstance(x, TensorType) for x in (*xs, *rest)]

    def transposed(live: list[bool], forced: list[bool]) -> tuple[Graph, list[bool]]:
        """A carry that nothing depends on gets no cotangent, as zeros could turn into NaN."""
        reached: list[bool] = []

        def step(*inputs: Array) -> list[Array]:
            following, sums, rows, known = split(
                inputs, sum(live), len(totals), len(present(of_ys))
            )
            pairs = zip(place(known, (not flag for flag in linear)), body.inputs, strict=True)
            own = [value.type if x is None else x for x, value in pairs]
            terms = pull(
                body, own, [*place(following, live), *place(rows, (y is not None for y in of_ys))]
            )
            reached.extend(must or t is not None for must, t in zip(forced, terms, strict=False))
            filled = list(itertools.compress(map(or_zeros, terms, own), linear))
            before, of_xs, of_rest = split(filled, carried, len(xs) - len(known_xs))
            return [
                *itertools.compress(before, reached),
                *map(Array.__add__, sums, of_rest),
                *of_xs,
            ]

        types = [*itertools.compress(types_of(body.inputs), live), *types_of(totals)]
        return subgraph(step, [*types, *map(row_type, sequences), *types_of(known_rest)]), reached

    graph, live, _ = _settle(transposed, [x is not None for x in of_carry], carried)
    first = [*itertools.compress(map(or_zeros, of_carry, carry), live), *totals]
    results = _scan(node, graph, first, sequences, known_rest, reverse=not node.params["reverse"])
    before, sums, of_xs = split(results, sum(live), len(totals))
    return [*place(before, live), *place([*of_xs, *sums], linear[carried:])]


def _batched_body(
    node: Node, operands: list[Batched], size: Size
) -> tuple[Graph, list[bool], list[bool]]:
    return _settle(
        lambda mapped, forced: batched_graph(node.params["body"], mapped, size, forced),
        [x.mapped for x in operands],
        node.params["carried"],
    )


def _scan_batch(node: Node, operands: list[Batched], size: Size) -> list[Batched]:
    carried, sliced = node.params["carried"], node.params["sliced"]
    body, mapped, flags = _batched_body(node, operands, size)

    def swap(arrays: Sequence[Array], has_axis: Sequence[bool]) -> list[Array]:
        return [
            views.moveaxis(x, 0, 1) if flag else x
            for x, flag in zip(arrays, has_axis, strict=False)
        ]

    carry, xs, rest = split(conform(operands, mapped, size), carried, sliced)
    last, ys = split(_scan(node, body, carry, swap(xs, mapped[carried:]), rest), carried)
    return list(map(Batched, [*last, *swap(ys, flags[carried:])], flags))


def _while_jvp(node: Node, primals: list[Array], given: list[Tangent]) -> Pairs:
    carried = node.params["carried"]
    joint, _, flags, filled = _joint_body(node, primals, given)

    def arrange(values: Sequence[Any]) -> list[Any]:
        carry, rest, t_carry, t_rest = split(values, carried, len(primals) - carried, sum(flags))
        return [*carry, *t_carry, *rest, *t_rest]

    body = Graph(tuple(arrange(joint.inputs)), joint.nodes, joint.outputs)
    both = apply_many(
        while_p, arrange([*primals, *filled]), {"body": body, "carried": len(body.outputs)}
    )
    return repeat(node, primals), place(both[carried:], flags)


def _while_transpose(node: Node, operands: list[Operand], arriving: list[Tangent]) -> list[Tangent]:
    raise TraceError(
        "reverse mode cannot go through while_loop, or fori_loop with traced bounds, as the number "
        "of trips is unknown; use lg.scan, fori_loop with fixed bounds, or lg.custom_vjp"
    )


def along_batch(flags: Array, like: Array) -> Array:
    return flags.reshape(flags.shape[0], *[1] * (like.ndim - 1))


def replace_inactive(active: Array, operands: Sequence[Batched]) -> list[Batched]:
    """The operands, with those of an active example in place of each inactive one's.

    Code that an example should skip could meet a bad index, a NaN or an endless loop on its values.
    """
    size = active.shape[0]
    numbers = logic.where(active, creation.arange(size), size)
    first_active = reductions.reduce("min", numbers, 0)

    def replaced(x: Array) -> Array:
        stand_in = gather.gather(stop_gradient(x), [first_active], raw=True)
        return logic.where(along_batch(active, x), x, stand_in)

    return [Batched(replaced(x), True) if mapped else Batched(x, False) for x, mapped in operands]


def _while_batch(node: Node, operands: list[Batched], size: Size) -> list[Batched]:
    carried = node.params["carried"]
    body, mapped, flags = _batched_body(node, operands, size)
    if not flags[0]:
        results = apply_many(
            while_p, conform(operands, mapped, size), {**node.params, "body": body}
        )
        return list(map(Batched, results, flags))

    # Each example stops in its own time, and keeps its carry while the others go on.
    mapped = [True] * carried + mapped[carried:]

    def step(_: Array, *inputs: Array) -> list[Array]:
        running = inputs[0]
        results = batch(
            node.params["body"], replace_inactive(running, list(map(Batched, inputs, mapped))), size
        )
        pairs = zip(results, inputs, strict=False)
        carry = [logic.where(along_batch(running, old), new.array, old) for new, old in pairs]
        return [reductions.any(carry[0]), *carry]

    arrays = conform(operands, mapped, size)
    arrays.insert(0, reductions.any(arrays[0]))
    params = {"body": subgraph(step, types_of(arrays)), "carried": carried + 1}
    return [Batched(x, True) for x in apply_many(while_p, arrays, params)[1:]]


jvp.NODE_RULES.update({scan_p: _scan_jvp, while_p: _while_jvp})
transpose.NODE_RULES.update({scan_p: _scan_transpose, while_p: _while_transpose})
batching.NODE_RULES.update({scan_p: _scan_batch, while_p: _while_batch})
