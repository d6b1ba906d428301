"""Narrowing the dynamic sizes of a traced graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from legato._util.errors import ArgumentError, ShapeError
from legato.ir import dim
from legato.ir.dim import Dim, Size
from legato.ir.graph import Graph, Guard, Node, TensorType, Value
from legato.ops.core.arguments import as_int
from legato.ops.core.definition import Definition
from legato.runtime.runner import require_allowed, symbol_of


def specialized(graph: Graph, sizes: Mapping[str, Any]) -> Graph:
    """`graph` with these sizes for the named ones. Each must lie within the bounds that it
    replaces, since tracing may have relied on those.
    """
    dynamic = (size for x in graph.inputs for size in x.type.shape if isinstance(size, Dim))
    symbols = {symbol.name: symbol for symbol in map(symbol_of, dynamic)}
    values: dict[dim.Atom, Size] = {}
    for name, given in sizes.items():
        if name not in symbols:
            raise ArgumentError(f"specialize: the program has no dynamic size {name!r}")
        values[symbols[name]] = _within(symbols[name], given) // symbols[name].multiple_of
    narrowing = _Narrowing(values)
    guards = (narrowing.guard(guard) for guard in graph.guards)
    return replace(narrowing.graph(graph), guards=tuple(filter(None, guards)))


def _within(old: dim.Symbol, given: Any) -> Size:
    problem = f"specialize: {given} does not suit the program"
    if not isinstance(given, Dim):
        size = as_int("specialize", old.name, given, 0)
        require_allowed(old, size, problem)
        return size
    new = symbol_of(given)
    if new.name != old.name:
        raise ArgumentError(f"specialize: the new {old.name} must have that name, not {new.name!r}")
    least, most = dim.bounds(given)
    if new.multiple_of % old.multiple_of or least < old.least or most > (old.most or most):
        raise ShapeError(f"specialize: the new {old.name} allows sizes that the program does not")
    return given


class _Narrowing:
    def __init__(self, values: Mapping[dim.Atom, Size]) -> None:
        self._values = values
        self._types: dict[TensorType, TensorType] = {}

    def size(self, size: Size) -> Size:
        return dim.replace(size, self._values.get)

    def type(self, value: Value) -> TensorType:
        old = value.type
        if old not in self._types:
            self._types[old] = TensorType(map(self.size, old.shape), old.dtype)
        return self._types[old]

    def guard(self, guard: Guard) -> Guard | None:
        """None if it now always holds."""
        slack = self.size(guard.slack)
        if isinstance(slack, Dim):
            return replace(guard, slack=slack)
        if slack < 0 or (guard.exact and slack):
            raise guard.error(guard.message, source=guard.source)
        return None

    def graph(self, graph: Graph) -> Graph:
        values, nodes = {value: Value(self.type(value)) for value in graph.inputs}, []
        for node in graph.nodes:
            assert isinstance(node.op, Definition)
            inner = {name: self.graph(subgraph) for name, subgraph in node.subgraphs.items()}
            params = {**node.op.map_sizes(node.params, self.size), **inner}
            operands, types = map(values.__getitem__, node.inputs), map(self.type, node.outputs)
            nodes.append(Node(node.op, operands, params, types, node.source))
            values.update(zip(node.outputs, nodes[-1].outputs, strict=True))
        inputs, outputs = (tuple(map(values.__getitem__, x)) for x in (graph.inputs, graph.outputs))
        return Graph(inputs, tuple(nodes), outputs)
