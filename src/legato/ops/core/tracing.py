"""Turning a function of arrays into a graph, and a graph back into ops on arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from legato._util.source import attributed_to
from legato.ir.builder import Builder, current_builder
from legato.ir.graph import Graph, Node, Op, Params, TensorType, Value
from legato.ops.core.apply import to_value, trace, traced
from legato.ops.core.array import Array

T = TypeVar("T")
Flat = Callable[..., Sequence[Array]]


def tracing() -> bool:
    return current_builder.get() is not None


def active_builder() -> Builder:
    builder = current_builder.get()
    assert builder is not None
    return builder


def types_of(values: Iterable[Array | Value]) -> list[TensorType]:
    return [x._type if isinstance(x, Array) else x.type for x in values]


def node_of(x: Array) -> Node:
    """The node that made a traced array."""
    assert x._value and x._value.node
    return x._value.node


def row_type(x: Array | TensorType) -> TensorType:
    """The type of `x[0]`."""
    return TensorType(x.shape[1:], x.dtype)


def stage(function: Flat, types: Sequence[TensorType]) -> tuple[Graph, list[Array]]:
    """The graph of `function`, and the traced arrays that it closes over: its further inputs."""
    builder = Builder(current_builder.get())
    graph = trace(function, types, builder)
    return graph, captured(builder, builder.captures)


def subgraph(function: Flat, types: Sequence[TensorType]) -> Graph:
    """The graph of a function that closes over nothing, without its dead nodes."""
    graph, closure = stage(function, types)
    assert not closure
    return graph.pruned()


def captured(builder: Builder, values: Iterable[Value]) -> list[Array]:
    """The operands that give a subgraph the values that it took from around it."""
    return [traced(value, builder.parent) for value in values if builder.parent]


def share_captures(
    builders: Sequence[Builder], outputs: Sequence[Sequence[Value]]
) -> tuple[list[Graph], list[Array]]:
    """Finish sibling subgraphs so that each takes what any of them closes over, and give that."""
    captures = list({value: None for builder in builders for value in builder.captures})
    graphs = [b.finish(results, captures) for b, results in zip(builders, outputs, strict=True)]
    return graphs, captured(builders[0], captures)


def emit(
    op: Op, operands: Sequence[Array], params: Params, types: Iterable[TensorType]
) -> list[Array]:
    """Add a node whose types are known already."""
    builder = active_builder()
    values = builder.emit(op, [to_value(x, builder) for x in operands], params, types)
    return [traced(value, builder) for value in values]


def repeat(node: Node, operands: Sequence[Array]) -> list[Array]:
    """Add `node` again, on other operands of the same types."""
    return emit(node.op, operands, node.params, types_of(node.outputs))


def interpret(
    graph: Graph, inputs: Iterable[T], step: Callable[[Node, list[T]], Iterable[T]]
) -> list[T]:
    """Take `step` at each node. Whatever it adds to the graph being traced has that node's line."""
    active_builder().guards.update(dict.fromkeys(graph.guards))
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        with attributed_to(node.source):
            results = step(node, [values[value] for value in node.inputs])
            values.update(zip(node.outputs, results, strict=True))
    return [values[value] for value in graph.outputs]


def inline(graph: Graph, operands: Iterable[Array]) -> list[Array]:
    """Add the nodes of `graph` to the graph being traced."""
    return interpret(graph, operands, repeat)


def split(items: Sequence[T], *counts: int) -> list[list[T]]:
    """The first `counts[0]` items, the next `counts[1]`, and so on, and then the rest."""
    parts, start = [], 0
    for count in counts:
        parts.append(list(items[start : start + count]))
        start += count
    return [*parts, list(items[start:])]
