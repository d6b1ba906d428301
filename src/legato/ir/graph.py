"""The graph: typed SSA, immutable and free of side effects."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from legato._util.errors import Error
from legato._util.interning import InternTable
from legato._util.source import Source
from legato.ir import dim, dtypes
from legato.ir.dim import Dim, Shape, Size
from legato.ir.dtypes import DType

Params: TypeAlias = Mapping[str, Any]


class TensorType:
    """A shape and a dtype. Equal types are the same object."""

    __slots__ = ("__weakref__", "dtype", "shape", "size")
    shape: Shape
    dtype: DType
    size: Size

    def __new__(cls, shape: Iterable[Size], dtype: DType) -> TensorType:
        sizes = tuple(shape)

        def make() -> TensorType:
            self = object.__new__(cls)
            self.shape, self.dtype, self.size = sizes, dtypes.as_dtype(dtype), dim.product(sizes)
            return self

        return _TYPES.get((sizes, dtype), make)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def static_shape(self) -> tuple[int, ...]:
        return tuple(int(size) for size in self.shape)

    def bound(self, sizes: Mapping[str, int]) -> TensorType:
        """The type that this one has when the named sizes have these values."""
        return TensorType((dim.evaluate(size, sizes) for size in self.shape), self.dtype)

    def __repr__(self) -> str:
        return f"{dtypes.short_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


_TYPES: InternTable[TensorType] = InternTable()


class Op(Protocol):
    """What the graph needs of an op. `ops.core` adds meanings and transformation rules."""

    @property
    def name(self) -> str: ...

    def result_types(self, operands: Sequence[TensorType], params: Params) -> Sequence[TensorType]:
        """Check the operands, adding guards to the current builder, and give the results' types."""


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A graph's input (no node), or one result of a node."""

    type: TensorType
    node: Node | None = field(default=None, repr=False)


class Node:
    """One use of an op. Parameters are hashable, and may be subgraphs."""

    __slots__ = ("inputs", "op", "outputs", "params", "source")

    def __init__(
        self,
        op: Op,
        inputs: Iterable[Value],
        params: Params,
        types: Iterable[TensorType],
        source: Source | None,
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.params = params
        self.outputs = tuple(Value(type, self) for type in types)
        self.source = source

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def defines(self) -> Dim | None:
        """The size that takes its value from this node's operand. Later nodes may use the name."""
        return self.params.get("defines")

    @property
    def subgraphs(self) -> dict[str, Graph]:
        return {name: value for name, value in self.params.items() if isinstance(value, Graph)}


@dataclass(frozen=True)
class Guard:
    """A requirement on dynamic sizes: `slack` is zero if `exact`, and else not negative."""

    slack: Dim
    exact: bool
    error: type[Error] = field(compare=False)
    message: str = field(compare=False)
    source: Source | None = field(compare=False)

    def check(self, sizes: Mapping[str, int]) -> None:
        slack = dim.evaluate(self.slack, sizes)
        if slack < 0 or (self.exact and slack):
            given = ", ".join(f"{n} = {sizes[n]}" for n in sorted(dim.names_in([self.slack])))
            raise self.error(f"{self.message} (here {given})", source=self.source)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order that respects their inputs. A subgraph uses no value of its parent."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    guards: tuple[Guard, ...] = ()

    def use_counts(self) -> Counter[Value]:
        return Counter([*self.outputs, *(value for node in self.nodes for value in node.inputs)])

    def nodes_for(self, outputs: Iterable[Value], given: Container[Value] = ()) -> list[Node]:
        """The nodes that compute `outputs` from the inputs and `given`, or that define a size."""
        live = {value for value in outputs if value not in given}
        kept = []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs) or node.defines is not None:
                kept.append(node)
                live.update(value for value in node.inputs if value not in given)
        return kept[::-1]

    def pruned(self) -> Graph:
        return Graph(self.inputs, tuple(self.nodes_for(self.outputs)), self.outputs, self.guards)

    def downstream(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that is computed from them."""
        reached = set(values)
        for node in self.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        return reached

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs.values():
                yield from subgraph.all_nodes()
