"""Building a graph, and stating what it requires of dynamic sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from legato._util.errors import Error, ShapeError, TraceError
from legato._util.source import user_source
from legato.ir import dim
from legato.ir.dim import Dim, Size
from legato.ir.graph import Graph, Guard, Node, Op, Params, TensorType, Value

current_builder: ContextVar[Builder | None] = ContextVar("legato_builder", default=None)


class Builder:
    """Collects nodes. A builder with a parent makes a subgraph, and may use the parent's values."""

    def __init__(self, parent: Builder | None = None) -> None:
        self.parent = parent
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.guards: dict[Guard, None] = parent.guards if parent else {}
        #: Values of the parent that this subgraph uses, each with the input that stands for it.
        self.captures: dict[Value, Value] = {}
        #: For each value whose non-zero elements have been counted, the size that says how many.
        self.counted: dict[Value | None, Size] = {}

    @contextmanager
    def active(self) -> Iterator[Builder]:
        token = current_builder.set(self)
        try:
            yield self
        finally:
            current_builder.reset(token)

    def add_input(self, type: TensorType) -> Value:
        self.inputs.append(Value(type))
        return self.inputs[-1]

    def emit(
        self,
        op: Op,
        inputs: Sequence[Value],
        params: Params,
        types: Iterable[TensorType] | None = None,
    ) -> tuple[Value, ...]:
        if types is None:
            types = op.result_types([value.type for value in inputs], params)
        self.nodes.append(Node(op, inputs, params, types, user_source()))
        return self.nodes[-1].outputs

    def inherit(self, guards: Iterable[Guard]) -> None:
        """Take on the guards of a graph that is being used here."""
        for guard in guards:
            self.guards.setdefault(replace(guard, source=user_source()))

    def adopt(self, value: Value, owner: Builder) -> Value:
        """`value` as this graph sees it: itself, or an input if an enclosing graph made it."""
        if owner is self:
            return value
        if self.parent is None:
            raise escaped()
        outer = self.parent.adopt(value, owner)
        if outer not in self.captures:
            self.captures[outer] = Value(outer.type)
        return self.captures[outer]

    def finish(self, outputs: Iterable[Value], captures: Iterable[Value] | None = None) -> Graph:
        """The graph. Its inputs are the declared ones, then one for each of the parent's values
        `captures`, which by default are those that it used.
        """
        guards = () if self.parent else tuple(self.guards)
        outer = self.captures if captures is None else captures
        inputs = (*self.inputs, *(self.captures.get(value) or Value(value.type) for value in outer))
        return Graph(inputs, tuple(self.nodes), tuple(outputs), guards)


def escaped() -> TraceError:
    return TraceError(
        "a traced array was used outside the function that made it; return it from that function, "
        "or pass it as an argument"
    )


def require_equal(a: Size, b: Size, message: str) -> Size:
    """Raise now or at bind unless `a == b`. Gives the one that says more."""
    if not dim.same(a, b):
        _guard(a - b, True, dim.differ(a, b), message, ShapeError)
    return b if isinstance(b, int) else a


def require_at_least(a: Size, b: Size, message: str, error: type[Error] = ShapeError) -> None:
    """Raise now or at bind unless `a >= b`."""
    if not dim.at_least(a, b):
        _guard(a - b, False, dim.at_least(b, a + 1), message, error)


def _guard(slack: Size, exact: bool, refuted: bool, message: str, error: type[Error]) -> None:
    builder = current_builder.get()
    if refuted or builder is None:
        raise error(message)
    assert isinstance(slack, Dim)
    builder.guards.setdefault(Guard(slack, exact, error, message, user_source()))
