"""Replaying a graph on values that may have a leading batch axis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from legato._util.errors import CompileError
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, Op, TensorType
from legato.ops.core import autocast
from legato.ops.core.apply import apply_many, expansion_graph, listed
from legato.ops.core.array import Array
from legato.ops.core.definition import Definition, unknown_size
from legato.ops.core.tracing import interpret, repeat, subgraph, types_of
from legato.ops.shape import views


class Batched(NamedTuple):
    """A value of each example: along the first axis if `mapped`, and else one for all."""

    array: Array
    mapped: bool

    def spread(self, size: Size) -> Array:
        return (
            self.array if self.mapped else views.broadcast_to(self.array, (size, *self.array.shape))
        )


#: Rules that need graphs of their own.
NODE_RULES: dict[Op, Callable[[Node, list[Batched], Size], Iterable[Batched]]] = {}


@dataclass
class _Batch:
    node: Node
    operands: Sequence[Batched]
    size: Size

    @property
    def mapped(self) -> list[bool]:
        return [x.mapped for x in self.operands]

    @property
    def spread(self) -> list[Array]:
        return [x.spread(self.size) for x in self.operands]

    def aligned(self, first: int = 0) -> list[Array]:
        operands = self.operands[first:]
        rank = max(x.ndim - mapped for x, mapped in operands)
        return [
            x.reshape(self.size, *[1] * (rank + 1 - x.ndim), *x.shape[1:]) if mapped else x
            for x, mapped in operands
        ]

    def again(self, *operands: Array, **changes: Any) -> Any:
        assert isinstance(self.node.op, Definition)
        results = apply_many(self.node.op, operands, {**self.node.params, **changes})
        return results[0] if len(results) == 1 else results


def batch(graph: Graph, operands: Iterable[Batched], size: Size) -> list[Batched]:
    """Add `graph`, for `size` examples at once, to the graph being traced."""
    with autocast.using(autocast.FULL):
        return interpret(graph, operands, functools.partial(_step, size=size))


def _step(node: Node, operands: list[Batched], size: Size) -> Iterable[Batched]:
    op, arrays = node.op, [x.array for x in operands]
    assert isinstance(op, Definition)
    if not any(x.mapped for x in operands):
        return [Batched(x, False) for x in repeat(node, arrays)]
    if node.defines is not None:
        raise unknown_size("vmap", node.source)
    if op in NODE_RULES:
        return NODE_RULES[op](node, operands, size)
    if op.batch:
        results = op.batch(_Batch(node, operands, size), *arrays, **node.params)
        if results is not NotImplemented:
            return [Batched(x, True) for x in listed(results)]
    if op.expansion is None:
        raise CompileError(f"{op.name} cannot be batched")
    return batch(expansion_graph(op, types_of(node.inputs), node.params), operands, size)


def batched_graph(
    graph: Graph, mapped: Sequence[bool], size: Size, forced: Sequence[bool] = ()
) -> tuple[Graph, list[bool]]:
    """The graph for inputs of which the `mapped` have a batch axis, and which outputs have one.

    The first outputs are given one where `forced` says so.
    """
    flags: list[bool] = []

    def function(*inputs: Array) -> list[Array]:
        results = batch(graph, map(Batched, inputs, mapped), size)
        flags.extend(x.mapped or bool(must) for x, must in itertools.zip_longest(results, forced))
        return conform(results, flags, size)

    return subgraph(function, batched_types(graph, mapped, size)), flags


def batched_types(graph: Graph, mapped: Sequence[bool], size: Size) -> list[TensorType]:
    pairs = zip(types_of(graph.inputs), mapped, strict=True)
    return [TensorType((size, *x.shape), x.dtype) if flag else x for x, flag in pairs]


def conform(values: Iterable[Batched], mapped: Iterable[bool], size: Size) -> list[Array]:
    """The arrays, each with a batch axis where `mapped` asks for one."""
    return [x.spread(size) if flag else x.array for x, flag in zip(values, mapped, strict=True)]
