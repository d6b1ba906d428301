"""`apply`, through which every op goes, and tracing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from legato._util.errors import Error
from legato._util.lru import Lru
from legato.ir.builder import Builder, current_builder, escaped
from legato.ir.dtypes import HostArray
from legato.ir.graph import Graph, Op, Params, TensorType, Value
from legato.loops.expr import literal
from legato.ops.core import autocast
from legato.ops.core.array import Array
from legato.ops.core.definition import Definition, Given, Primitive, Sample, refuse_measured_sizes
from legato.ops.core.storage import Data

T = TypeVar("T")


class Evaluator(Protocol):
    """Runs ops at once, outside any trace. The runtime installs one."""

    def evaluate(
        self, op: Definition, operands: Sequence[Array], params: Params, device: str | None
    ) -> Sequence[Array]: ...

    def run(self, graph: Graph, operands: Sequence[Array]) -> Sequence[Array]:
        """Compile and run a graph that will not be seen again."""

    def place(self, host: HostArray, device: str | None) -> Array:
        """A copy of `host` on `device`, or on the default device."""

    def copy(self, array: Array, device: str) -> Array: ...

    def fetch(self, foreign: Any, device: str | None) -> Array:
        """A copy of another library's array on `device`, or on the default device."""

    def move(self, array: Array, device: str) -> Array:
        """`array` itself if it is on `device`, and else a copy there."""

    def default_device_key(self) -> object:
        """What decides the default device, without opening it."""


_installed: list[Evaluator] = []


def install(evaluator: Evaluator) -> None:
    _installed[:] = [evaluator]


def evaluator() -> Evaluator:
    return _installed[0]


constant_p = Primitive(
    name="constant",
    infer=lambda *, data: data.type,
    reference=lambda *, data: data.to_host(),
    # Only a scalar on the host has a loop form; any other constant is a buffer.
    loop=lambda at, *, data: literal(data.content.item(), data.type.dtype),
    samples=[Sample(lambda x: x * 2.5 + [1.0, 2.0, 3.0], Given((3,)))],
)


def traced(value: Value, builder: Builder) -> Array:
    return Array(value.type, None, value, builder)


def to_value(array: Array, builder: Builder) -> Value:
    """`array` as a value of the graph being built. One that holds storage becomes a constant."""
    if array._value is not None and array._builder is not None:
        return builder.adopt(array._value, array._builder)
    storage = array._held()
    storage.shared = True
    return builder.emit(constant_p, (), {"data": Data(array._type, storage)})[0]


def apply_many(
    op: Definition, operands: Sequence[Array], params: Params, device: str | None = None
) -> Sequence[Array]:
    """Add `op` to the graph being traced or, if there is none, run it."""
    builder = current_builder.get()
    try:
        if builder is None:
            for x in operands:
                if x._value is not None:
                    raise escaped()
            return evaluator().evaluate(op, operands, params, device)
        values = builder.emit(op, [to_value(x, builder) for x in operands], params)
        return [traced(value, builder) for value in values]
    except Error as error:
        if operands and not error.detail:
            error.detail = "operands " + ", ".join(str(x._type) for x in operands)
        raise


def apply(op: Definition, /, *operands: Array, **params: Any) -> Array:
    return apply_many(op, operands, params)[0]


def unchanged(x: Array) -> Array:
    """The result of an op that has nothing to do. It outlives `x` being donated."""
    if x._storage is None or current_builder.get() is not None:
        return x
    x._storage.shared = True
    return Array(x._type, x._storage)


def trace(
    function: Callable[..., Sequence[Array]], types: Sequence[TensorType], builder: Builder
) -> Graph:
    """The graph of `function` on inputs of `types`."""
    with builder.active():
        results = function(*(traced(builder.add_input(type), builder) for type in types))
        return builder.finish([to_value(result, builder) for result in results])


@dataclass(frozen=True, eq=False, kw_only=True)
class Composite(Definition):
    """An op given as a function of other ops. It stays one node until a backend has seen it."""

    #: With each result's cotangent, the residuals, and this op's operands and parameters, it gives
    #: the cotangent of each operand that is present.
    backward: Composite | None = None
    #: This op with the residuals as further results, if `backward` takes any.
    forward: Composite | None = None
    #: Whether the result counts as the first of the residuals.
    keeps_result: bool = False
    #: Whether, with no backward, it stays whole when differentiated, for the sake of its kernel.
    keeps_kernel: bool = False
    #: Further parameters of its function, for where that is differentiated. Results stay equal.
    when_differentiated: tuple[tuple[str, Any], ...] = ()
    #: Those of its function's parameters that are operands, up to any that takes several.
    operand_names: tuple[str, ...] = ()

    def result_types(self, operands: Sequence[TensorType], params: Params) -> Sequence[TensorType]:
        body = expansion_graph(self, operands, params)
        builder = current_builder.get()
        if builder is not None:
            builder.inherit(body.guards)
        return [value.type for value in body.outputs]

    def __call__(self, *operands: Array | None, **params: Any) -> Array:
        return self.many(*operands, **params)[0]

    def many(self, *operands: Array | None, **params: Any) -> Sequence[Array]:
        """Operands that are None are left out of the node, and `absent` records which."""
        params.update(absent_params(operands))
        return apply_many(self, [x for x in operands if x is not None], params)


def with_absent(operands: Sequence[Any], absent: Sequence[int]) -> list[Any]:
    """One item for each operand of a composite's function, with None for those left out."""
    filled = list(operands)
    for position in absent:
        filled.insert(position, None)
    return filled


def operands_by_name(op: Op, operands: Sequence[T], params: Params) -> dict[str, T | None]:
    """Those of a composite's node, with None for each that was left out."""
    assert isinstance(op, Composite), f"the operands of {op.name} have no names"
    return dict(
        zip(op.operand_names, with_absent(operands, params.get("absent", ())), strict=False)
    )


def absent_params(operands: Sequence[object]) -> Params:
    """The parameter that records which of a composite's operands are None."""
    absent = tuple(i for i, x in enumerate(operands) if x is None)
    return {"absent": absent} if absent else {}


def composite(
    *, samples: Sequence[Sample], name: str | None = None, **fields: Any
) -> Callable[[Callable[..., Any]], Composite]:
    """Make an op of a function with arrays (or None) by position, and parameters by name.

    It returns an array or a list of them. `fields` are those of `Composite`. Saved programs hold
    the op's `name`, which by default is the function's.
    """

    def define(function: Callable[..., Any]) -> Composite:
        def expansion(*operands: Array, absent: tuple[int, ...] = (), **params: Any) -> Any:
            return function(*with_absent(operands, absent), **params)

        parameters = inspect.signature(function).parameters.values()
        names = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)
        forward = fields.get("forward")
        return Composite(
            name=name or function.__name__.removesuffix("_p"),
            expansion=expansion,
            samples=samples,
            operand_names=forward.operand_names if forward else names,
            **fields,
        )

    return define


def expansion_graph(op: Definition, types: Sequence[TensorType], params: Params) -> Graph:
    """The graph of the op's expansion. Identical layers trace it once."""
    # A graph among the parameters has lines of its own, and may hold weights.
    own = op.transparent or any(isinstance(value, Graph) for value in params.values())
    key = op, tuple(types), tuple(params.items())
    if own:
        return _trace_expansion(*key)
    graph = _expansions.find(key)
    if graph is None:
        graph = _trace_expansion(*key)
        refuse_measured_sizes(graph, op.name)
        graph = _expansions.keep(key, without_lines(graph))
    return graph


def _constant_bytes(graph: Graph) -> int:
    return sum(int(n.output.type.nbytes) for n in graph.all_nodes() if n.op is constant_p)


# Those of long transforms hold large tables of twiddles.
_expansions: Lru[Graph] = Lru(1024, _constant_bytes)


def without_lines(graph: Graph) -> Graph:
    """Make a new graph fit to serve many callers. Its nodes then count as each caller's line."""
    for node in graph.all_nodes():
        node.source = None
    return graph


def _trace_expansion(
    op: Definition, types: tuple[TensorType, ...], params: tuple[tuple[str, Any], ...]
) -> Graph:
    expansion = op.expansion
    assert expansion is not None
    return body_graph(lambda *xs: expansion(*xs, **dict(params)), types)


def body_graph(function: Callable[..., Any], types: Sequence[TensorType]) -> Graph:
    """The graph of a function that stands for one op."""
    with autocast.using(autocast.FULL):
        return trace(lambda *xs: listed(function(*xs)), types, Builder())


def listed(results: Any) -> list[Any]:
    """The results of a function that gives one, or a sequence of them."""
    return list(results) if isinstance(results, Sequence) else [results]
