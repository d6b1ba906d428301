"""Where a transformed function runs: in the graph being traced or, outside any, op by op."""

from __future__ import annotations

from collections.abc import Sequence

from legato._util.source import attributed_to
from legato.ir.graph import Graph, Node
from legato.ops.core import conversion
from legato.ops.core.apply import apply_many, constant_p, evaluator, expansion_graph, unchanged
from legato.ops.core.array import Array
from legato.ops.core.definition import Definition
from legato.ops.core.storage import Data, Storage
from legato.ops.core.tracing import Flat, interpret, repeat, subgraph, tracing, types_of


def perform(function: Flat, operands: Sequence[Array]) -> Sequence[Array]:
    """`function(*operands)`, for a function that needs a trace to add its ops to."""
    if tracing():
        return function(*operands)
    marked = subgraph(function, types_of(operands))
    graph = subgraph(lambda *inputs: interpret(marked, inputs, _unmark), types_of(operands))
    if any(node.defines is not None for node in graph.nodes):
        return evaluator().run(graph, operands)
    return _run(graph, operands)


def _unmark(node: Node, operands: list[Array]) -> list[Array]:
    op = node.op
    if isinstance(op, Definition) and op.transparent:
        return interpret(expansion_graph(op, types_of(operands), node.params), operands, _unmark)
    return repeat(node, operands)


def _run(graph: Graph, operands: Sequence[Array]) -> list[Array]:
    device = conversion.device_of(operands)
    values = dict(zip(graph.inputs, operands, strict=True))
    uses = graph.use_counts()
    for node in graph.nodes:
        assert isinstance(node.op, Definition)
        with attributed_to(node.source):
            if node.op is constant_p:
                values[node.output] = _constant(node.params["data"], device)
                continue
            results = apply_many(node.op, [values[v] for v in node.inputs], node.params, device)
        values.update(zip(node.outputs, results, strict=True))
        for value in node.inputs:
            uses[value] -= 1
            if not uses[value]:
                del values[value]
    # A result that is also an operand, or another result, must not go with it when that is donated.
    alone = {v for v in graph.outputs if v.node and uses[v] == 1}
    return [values[v] if v in alone else unchanged(values[v]) for v in graph.outputs]


def _constant(data: Data, device: str | None) -> Array:
    if not isinstance(data.content, Storage):
        return evaluator().place(data.content, device)
    return conversion.asarray(Array(data.type, data.content), device=device)
