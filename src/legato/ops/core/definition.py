"""What defining an op takes: its rules, and the samples that the generic test runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import optree

from legato._util.errors import CompileError, DTypeError
from legato._util.source import Source
from legato.ir import dtypes
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import Graph, Params, TensorType
from legato.loops.expr import TRUE, Expr
from legato.loops.index import Index
from legato.ops.core import pytrees

#: Every op, by name.
REGISTRY: dict[str, Definition] = {}

#: In a sample, axes of this length are also tested as dynamic.
FREE = 7


@dataclass(frozen=True)
class Given:
    """An input of a sample: random values between `low` and `high`."""

    shape: tuple[int, ...]
    dtype: DType = dtypes.float32
    low: float = -2.0
    high: float = 2.0


class Sample:
    """A call of a public function that uses the op."""

    def __init__(self, function: Callable[..., Any], *inputs: Given) -> None:
        self.function = function
        self.inputs = inputs


class Operand(Protocol):
    """An operand as a loop form sees it: a function from an index to an element."""

    @property
    def shape(self) -> Shape: ...

    def __call__(self, index: Index, mask: Expr = TRUE) -> Expr:
        """The element. Where `mask` is false, `index` may be out of range and the value is junk."""


class Site(Protocol):
    """The element of the result that a loop form is asked for."""

    @property
    def index(self) -> Index: ...

    @property
    def type(self) -> TensorType: ...

    def check(self, valid: Expr, message: str) -> Expr:
        """`valid`. Where it is false, the call fails with an `OutOfRangeError` of `message`."""

    def reduce(self, kind: str, extents: Shape, body: Callable[[Index], Expr]) -> Expr:
        """The reduction of `body` over every index of `extents`."""


#: How an op fuses. A view only moves elements; a map computes each from the matching ones; an
#: update writes over part of its first operand; an opaque op needs a kernel from the backend.
Role: TypeAlias = Literal["view", "map", "reduce", "update", "opaque"]


def unknown_size(place: str, source: Source | None) -> CompileError:
    return CompileError(
        f"a size that depends on data cannot be read inside {place}; give nonzero, unique_* or "
        "repeat a fixed size=, or use lg.where in place of a mask",
        source=source,
    )


def refuse_measured_sizes(graph: Graph, place: str) -> None:
    for node in graph.nodes:
        if node.defines is not None:
            raise unknown_size(place, node.source)


def refuse_float8(name: str, *given: DType) -> None:
    for dtype in given:
        if dtype in dtypes.FLOAT8:
            raise DTypeError(f"{name} does not take {dtype}; convert it with astype")


@dataclass(frozen=True, eq=False, kw_only=True)
class Definition:
    """What primitives and composites share. Rules take operands by position, parameters by name."""

    name: str
    samples: Sequence[Sample]
    #: Parameters that hold sizes, which may be `Dim`s.
    size_params: tuple[str, ...] = ()
    #: From operand types and parameters, the sizes that an eager kernel is specialised on.
    fixed_sizes: Callable[..., Iterable[Size]] | None = None
    #: The op in terms of other ops, on `Array`s, for a backend that has no kernel for it.
    expansion: Callable[..., Any] | None = None
    #: Whether the transformations and saved programs have its expansion in its place.
    transparent: bool = False
    # The rules that `ops.rules` describes. Those of an op with subgraphs are in `transforms`.
    jvp: Callable[..., Any] | None = None
    transpose: Callable[..., Any] | None = None
    batch: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        assert self.name not in REGISTRY, f"{self.name} is defined twice"
        REGISTRY[self.name] = self

    def result_types(self, operands: Sequence[TensorType], params: Params) -> Sequence[TensorType]:
        raise NotImplementedError

    def sizes_in(self, params: Params) -> list[Size]:
        return pytrees.flatten([params[name] for name in self.size_params])[0]

    def map_sizes(self, params: Params, change: Callable[[Size], Size]) -> Params:
        """`params` with `change` applied to each size in them."""
        return {
            **params,
            **{name: optree.tree_map(change, params[name]) for name in self.size_params},
        }


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelOp(Definition):
    """One launch in a backend's decomposition of an op. The parameter `results` has its types.

    No traced graph holds one, so it has no rules, and that op's samples test it.
    """

    samples: Sequence[Sample] = ()

    def __post_init__(self) -> None:
        """It stays out of `REGISTRY`, since no other backend could run it."""

    def result_types(self, operands: Sequence[TensorType], params: Params) -> Sequence[TensorType]:
        return tuple(params["results"])


@dataclass(frozen=True, eq=False, kw_only=True)
class Primitive(Definition):
    """An op given by its rules."""

    #: Operand types to the result's type, or to a sequence of them.
    infer: Callable[..., TensorType | Sequence[TensorType]]
    #: Its meaning on NumPy arrays. A subgraph arrives as a function from arrays to a list of them.
    reference: Callable[..., Any]
    role: Role = "opaque"
    #: A `Site` and `Operand`s to the element. An update's gives (index, mask, value) instead, for a
    #: site that runs over its second operand.
    loop: Callable[..., Any] | None = None
    #: Roughly the instructions that one element takes.
    cost: int = 1

    def result_types(self, operands: Sequence[TensorType], params: Params) -> Sequence[TensorType]:
        graphs = [value for value in params.values() if isinstance(value, Graph)]
        for graph in graphs:
            refuse_measured_sizes(graph, self.name)
        if self.role == "opaque" and not graphs:
            refuse_float8(self.name, *(x.dtype for x in operands))
        types = self.infer(*operands, **params)
        return (types,) if isinstance(types, TensorType) else types

    def on_host(
        self, operands: Sequence[HostArray], params: Params, types: Sequence[TensorType]
    ) -> list[HostArray]:
        """Run the NumPy meaning, quietly, and round the results to `types`."""
        with np.errstate(all="ignore"):
            results = self.reference(*operands, **params)
            listed = results if isinstance(results, list) else [results]
            return [
                np.asarray(x).astype(t.dtype, copy=False)
                for x, t in zip(listed, types, strict=True)
            ]
