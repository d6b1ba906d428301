"""Reverse mode: transposing the part of a graph that is linear in some of its inputs.

A value that does not depend on those inputs is computed only when a rule first asks for it. So the
factors of derivatives come where the backward pass uses them, and are not kept from the forward.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from legato._util.source import attributed_to
from legato.ir import dtypes
from legato.ir.graph import Graph, Node, Op, TensorType, Value
from legato.ops.core import autocast, rules
from legato.ops.core.apply import expansion_graph
from legato.ops.core.array import Array
from legato.ops.core.definition import Definition
from legato.ops.core.tracing import active_builder, repeat, split, types_of
from legato.ops.reduce import reductions
from legato.transforms.jvp import Tangent, converted, joint_graph, linear_map_p, present

#: A known operand, or the type of one that the op is linear in.
Operand: TypeAlias = Array | TensorType
Pullback: TypeAlias = Callable[[Sequence[Tangent]], list[Tangent]]

#: Rules that need graphs of their own, or that have several cotangents.
NODE_RULES: dict[Op, Callable[[Node, list[Operand], list[Tangent]], Sequence[Tangent]]] = {}


class _Known:
    """The values of a graph that do not depend on its linear inputs, traced on demand."""

    def __init__(self, graph: Graph, values: Mapping[Value, Array]) -> None:
        self.values = dict(values)
        self._positions = {node: n for n, node in enumerate(graph.nodes)}

    def compute(self, wanted: Iterable[Value], also: Iterable[Node] = ()) -> None:
        nodes = set(also)
        pending = [*wanted, *(value for node in nodes for value in node.inputs)]
        while pending:
            value = pending.pop()
            if value not in self.values and value.node and value.node not in nodes:
                nodes.add(value.node)
                pending += value.node.inputs
        for node in sorted(nodes, key=self._positions.__getitem__):
            with attributed_to(node.source):
                results = repeat(node, [self.values[value] for value in node.inputs])
            self.values.update(zip(node.outputs, results, strict=True))


def pull(graph: Graph, operands: Sequence[Operand], cotangents: Sequence[Tangent]) -> list[Tangent]:
    """Add the transpose of `graph` to the graph being traced. Gives each operand's cotangent."""
    pairs = zip(graph.inputs, operands, strict=True)
    return _pull(graph, {v: x for v, x in pairs if isinstance(x, Array)}, cotangents)


def _pull(
    graph: Graph, given: Mapping[Value, Array], cotangents: Sequence[Tangent]
) -> list[Tangent]:
    known = _Known(graph, given)
    linear = graph.downstream(value for value in graph.inputs if value not in given)
    cotangent_of: dict[Value, Array] = {}

    def accumulate(values: Sequence[Value], terms: Sequence[Tangent]) -> None:
        for value, term in zip(values, terms, strict=True):
            if term is not None and value in linear:
                term = _fit(term, value.type)
                cotangent_of[value] = cotangent_of[value] + term if value in cotangent_of else term

    accumulate(graph.outputs, cotangents)
    for node in reversed(graph.nodes):
        arriving = [cotangent_of.pop(value, None) for value in node.outputs]
        if present(arriving):
            known.compute(value for value in node.inputs if value not in linear)
            operands = [v.type if v in linear else known.values[v] for v in node.inputs]
            with attributed_to(node.source), autocast.using(autocast.FULL):
                accumulate(node.inputs, _transpose(node, operands, arriving))
    return [cotangent_of.get(value) for value in graph.inputs]


def _transpose(node: Node, operands: list[Operand], cotangents: list[Tangent]) -> Sequence[Tangent]:
    op = node.op
    assert isinstance(op, Definition)
    for x in operands:
        if not dtypes.is_inexact(x.dtype):
            rules.known(x)
    if op in NODE_RULES:
        return NODE_RULES[op](node, operands, cotangents)
    if op.transpose:
        terms: Sequence[Tangent] = op.transpose(*cotangents, *operands, **node.params)
        if terms is not NotImplemented:
            return terms
    if op.expansion is None:
        raise rules.not_linear()
    return pull(expansion_graph(op, types_of(node.inputs), node.params), operands, cotangents)


def _transpose_linear_map(
    node: Node, operands: list[Operand], arriving: list[Tangent]
) -> list[Tangent]:
    moving = node.params["moving"]
    known = [rules.known(x) for x in operands[: len(operands) - sum(moving)]]
    rest = iter(arriving)
    terms = node.params["transpose"](
        known, [type and next(rest) for type in node.params["results"]]
    )
    return [*[None] * len(known), *itertools.compress(terms, moving)]


NODE_RULES[linear_map_p] = _transpose_linear_map


def _fit(cotangent: Array, type: TensorType) -> Array:
    """The cotangent of a value of `type` that was broadcast and converted."""
    return converted(reductions.unbroadcast(cotangent, type.shape), type)


def linearize(
    graph: Graph, operands: Sequence[Array], moving: Sequence[bool]
) -> tuple[list[Array], Pullback]:
    """Add `graph` to the graph being traced. Gives its results, and a function from their
    cotangents to those of the operands that are `moving`.
    """
    joint, flags = joint_graph(graph, moving)
    active_builder().guards.update(dict.fromkeys(graph.guards))
    results, tangents = split(joint.outputs, len(flags))
    forward = _Known(joint, dict(zip(joint.inputs, operands, strict=False)))
    forward.compute(results, (node for node in joint.nodes if node.defines is not None))
    backward = Graph(joint.inputs, joint.nodes, tuple(tangents))

    def pullback(cotangents: Sequence[Tangent]) -> list[Tangent]:
        live = [x for x, flag in zip(cotangents, flags, strict=True) if flag]
        return _pull(backward, forward.values, live)[len(operands) :]

    return [forward.values[value] for value in results], pullback
