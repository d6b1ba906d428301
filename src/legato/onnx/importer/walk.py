"""Walking a graph inside a trace. What is known is computed now, and the rest on the device."""

from __future__ import annotations

import inspect
import itertools
from collections import ChainMap
from collections.abc import Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import legato as lg
from legato import extend
from legato.onnx import limits
from legato.onnx.importer import folding, functions, nonzero_padding
from legato.onnx.importer.graphs import DType, Graph, Host, Node
from legato.onnx.importer.packed import Packed
from legato.onnx.importer.precision import conversions
from legato.onnx.importer.registry import OPS, Op
from legato.onnx.importer.values import (
    Ratio,
    Symbolic,
    Wire,
    converting,
    elements_of,
    from_elements,
    is_float,
    is_known,
    to_array,
)
from legato.onnx.shapes import sizes, symbolic
from legato.onnx.shapes.sizes import Size, Specialize

# A size that comes from data is read before these, so that its neighbours in a shape stay known.
_MOVES = ("Cast", "Concat", "Equal", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Where")
# The ops that a spelled-out attention, norm or GELU can end with.
_ENDINGS = ("Add", "Div", "MatMul", "Mul", "com.microsoft.FusedMatMul")
# The ops that only look at their operand's type.
_BLIND = {"Shape": 0, "Size": 0, "CastLike": 1}
# The ops whose results may be as large as a value says, whatever the sizes of their operands.
_GROWING = {"Col2Im", "ConstantOfShape", "DFT", "Expand", "MaxUnpool", "OneHot", "Pad", "Range"}
_GROWING |= {"Resize", "Tile", "Upsample"}
# The most elements of a tensor that are read from the device to serve as sizes.
_MAX_MEASURED = 8


@dataclass
class Importer:
    #: The model's seed and the number of the call, once a random op is known to need them.
    random_state: lg.Array | None
    #: The dtype that float32 is narrowed to, if any.
    half: DType | None
    #: The small inputs of integers or booleans. A branch on those is decided at import.
    switches: frozenset[str]
    budget: limits.Budget
    padding: nonzero_padding.Padding = field(default_factory=nonzero_padding.Padding)
    #: The number of each random op, by its `Scope.path`.
    streams: dict[tuple[int, ...], int] = field(default_factory=dict)
    #: Whether an `If` is decided on the device.
    has_branches: bool = False
    #: The wires of the outermost graph.
    wires: dict[str, Wire] = field(default_factory=dict)

    def is_narrow(self, dtype: DType) -> bool:
        """Whether `dtype` stands for float32."""
        return self.half is not None and dtype == self.half

    def run(self, graph: Graph, inputs: Sequence[Wire]) -> list[lg.Array]:
        results = Scope(self).run(graph, inputs, self.wires)
        for port, wire in zip(graph.outputs, results, strict=True):
            if wire.value is None or isinstance(wire.value, list):
                raise lg.CompileError(f"the output {port.name!r} is not a tensor")
        arrays = [to_array(wire.value) for wire in results]
        return [
            x.astype(port.dtype) if self.is_narrow(x.dtype) and port.dtype is not None else x
            for port, x in zip(graph.outputs, arrays, strict=True)
        ]


@dataclass(frozen=True)
class Scope:
    """The names that a graph sees."""

    importer: Importer
    wires: ChainMap[str, Wire] = field(default_factory=ChainMap)
    #: Inside loops and branches that run on the device: the number of each one's trip.
    trips: tuple[Any, ...] = ()
    measured: dict[Wire, Wire] = field(default_factory=dict)
    #: The position of the node being imported in each graph around it. Unlike a count, it stays the
    #: same when the body of a loop is traced twice.
    path: tuple[int, ...] = ()
    #: The number of the trip of each unrolled loop around it.
    unrolled: tuple[int, ...] = ()

    def inside(self, trip: Any = 0) -> Scope:
        return replace(self, trips=(*self.trips, trip), measured=dict(self.measured))

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Wire | None],
        own: MutableMapping[str, Wire] | None = None,
    ) -> list[Wire]:
        scope = replace(self, wires=self.wires.new_child({} if own is None else own))
        scope.wires.update({name: Wire(x, frozenset()) for name, x in graph.constants.items()})
        for port, wire in itertools.zip_longest(graph.inputs, inputs[: len(graph.inputs)]):
            scope.wires[port.name] = wire or Wire(None, frozenset())
        self.importer.budget.add_nodes(len(graph.nodes))
        for position, node in enumerate(graph.nodes):
            operands = [scope.wires[name] if name else None for name in node.inputs]
            with _reporting(node):
                results = replace(scope, path=(*self.path, position)).apply(node, operands)
                if any(node.outputs[len(results) :]):
                    raise ValueError(f"it has {len(node.outputs)} outputs, not {len(results)}")
            scope.wires.update(zip(node.outputs, results, strict=False))
        return [scope.wires[port.name] if port.name else Wire(None) for port in graph.outputs]

    def apply(self, node: Node, operands: Sequence[Wire | None]) -> list[Wire]:
        operands = [x if x and x.value is not None else None for x in operands]
        if node.body:
            return self.run(node.body, operands)
        definition, values = OPS.get(node.op), _values(operands)
        if node.op == "Transpose" and values and isinstance(values[0], Packed):
            return [Wire(values[0].T)]
        result = NotImplemented
        if definition:
            with converting(conversions(definition.precision, self.importer.half, operands)):
                result = self.convert(node, definition, operands)
        if result is NotImplemented:
            return self.run(functions.expand(node, values), operands)
        roots = _roots(operands) if definition and definition.folds else None
        wires = [
            x
            if isinstance(x, Wire)
            else Wire(x, frozenset() if is_known(x) else roots, node, (*operands,))
            for x in (result if isinstance(result, tuple) else (result,))
        ]
        for wire in wires:
            limits.check_shape(getattr(wire.value, "shape", ()), node.op in _GROWING)
        self.importer.budget.host_bytes -= folding.new_bytes(_values(wires), values)
        return wires

    def convert(self, node: Node, definition: Op, operands: Sequence[Wire | None]) -> Any:
        operands = folding.affordable(node, operands, self.importer.budget)
        values = _values(operands)
        seen = [x for n, x in enumerate(values) if x is not None and n != _BLIND.get(node.op)]
        if not (definition.folds and all(map(is_known, seen))):
            operands = self.importer.padding.operands(node, operands)
            found = self.importer.padding.result(node, operands)
            found = self.call(node, definition, operands) if found is None else found
            is_ending = node.op in _ENDINGS and isinstance(found, lg.Array)
            return extend.recognize(found, narrow=self.importer.half) if is_ending else found
        if any(isinstance(x, Symbolic) for x in seen):
            result = symbolic.evaluate(node, values)
            return self.call(node, definition, operands) if result is None else result
        if _takes_arrays(definition) and folding.is_small(node, seen, self.importer.budget):
            return self.fold(node, definition, operands)
        return self.call(node, definition, operands)

    def fold(self, node: Node, definition: Op, operands: Sequence[Wire | None]) -> Any:
        with converting({}), extend.untraced(), lg.default_device("reference"):
            result = self.call(node, definition, operands)
            return result if result is NotImplemented else lg.tree.map(np.asarray, result)

    def call(self, node: Node, definition: Op, operands: Sequence[Wire | None]) -> Any:
        parameters = definition.signature.parameters
        extras = {name: x for name, x in (("node", node), ("scope", self)) if name in parameters}
        last = max((n + 1 for n, wire in enumerate(operands) if wire), default=0)
        bound = definition.signature.bind(*operands[:last], **node.attributes, **extras)
        given = {
            name: wires if isinstance(wires, tuple) else (wires,)
            for name, wires in bound.arguments.items()
            if name not in (*node.attributes, *extras) and not isinstance(wires, dict)
        }
        data = [
            x.value for n, xs in given.items() if _kind(parameters[n]) == "Data" for x in xs if x
        ]
        on_host = all(map(is_known, data))
        dynamic = on_host and any(isinstance(x, Symbolic) for x in data)
        host = elements_of if dynamic else (lambda x: x) if on_host else to_array
        for name, wires in given.items():
            parameter = parameters[name]
            taken = tuple(x and self.take(_kind(parameter), x, host) for x in wires)
            several = parameter.kind is parameter.VAR_POSITIONAL
            bound.arguments[name] = taken if several else taken[0]
        result = definition.function(*bound.args, **bound.kwargs)

        def settled(x: Any) -> Any:
            if isinstance(x, lg.Array | Symbolic | Packed | Wire | list | None):
                return x
            return from_elements(x, data[0].dtype) if dynamic else np.asarray(x)

        if result is NotImplemented:
            return result
        return tuple(map(settled, result)) if isinstance(result, tuple) else settled(result)

    def take(self, kind: str, wire: Wire, data: Any) -> Any:
        match kind:
            case "Array":
                return to_array(wire.value)
            case "Data":
                return data(wire.value)
            case "Sizes":
                return self.sizes(wire)
            case "Ints":
                return self.host(wire).reshape(-1).astype(np.int64).tolist()
            case "Host":
                return self.host(wire)
        return wire if kind == "Wire" else wire.value

    def known(self, wire: Wire) -> Host | Symbolic:
        """The value of `wire`, for which the model is traced again if that would give it."""
        if is_known(wire.value):
            return wire.value  # type: ignore[no-any-return]
        if wire.roots:
            raise Specialize(inputs=wire.roots)
        if wire.roots is not None and (dynamic := sizes.current.get().hints):
            # It is a function of sizes that cannot be had while they are dynamic.
            raise Specialize(sizes=dynamic)
        if wire.node is None and wire.value.ndim == 1 and not self.trips:
            # A list of sizes must have a fixed length.
            sizes.fixed(wire.value.shape[0])
        source = f"the result of {wire.node}" if wire.node else "an input"
        raise ValueError(
            f"it needs the value of {source} while compiling, and that depends on data"
        )

    def host(self, wire: Wire) -> Host:
        value = self.known(wire)
        for x in value.elements.flat if isinstance(value, Symbolic) else ():
            sizes.fixed(Ratio.of(x).top)
        assert isinstance(value, np.ndarray)
        return value

    def sizes(self, wire: Wire) -> list[Size]:
        ratios = map(Ratio.of, elements_of(self.resolved(wire).value).flat)
        return [x.top // x.bottom for x in ratios]

    def resolved(self, wire: Wire) -> Wire:
        """`wire` as a known value. What depends on data is read from the device, as sizes."""
        value, node = wire.value, wire.node
        small = isinstance(value, lg.Array) and sizes.provably(_MAX_MEASURED, value.size)
        if not small or wire.roots or self.trips:
            self.known(wire)
            return wire
        if wire not in self.measured:
            operands = [x for x in wire.operands if x]
            if node and node.op in _MOVES and not any(is_float(x.value.dtype) for x in operands):
                (found,) = self.apply(node, [x and self.resolved(x) for x in wire.operands])
            else:
                found = wire
            if not is_known(found.value):
                counts = lg.unstack(value.astype(lg.int64).reshape(-1))
                name = node.name if node else "size"
                items = [extend.measure(count, name) for count in counts]
                found = Wire(from_elements(items, value.dtype, value.shape), frozenset())
            self.measured[wire] = found
        return self.measured[wire]

    def key(self, seed: float | None) -> lg.Array:
        """A key for this call of the model and this trip of each loop.

        As in ONNX Runtime, a node's own `seed` alone decides its sequence. Other nodes follow the
        model's, each with a stream of its own.
        """
        state, streams = self.importer.random_state, self.importer.streams
        if state is None:
            raise Specialize(random=True)
        stream = streams.setdefault(self.path, len(streams) + 1) if seed is None else 0
        key = lg.random.key(state[0] if seed is None else int(seed) % 2**64)
        numbers: list[Any] = [state[1], stream, *self.unrolled, *self.trips]
        for number in numbers:
            key = lg.random.fold_in(key, number)
        return key


def _values(operands: Sequence[Wire | None]) -> list[Any]:
    return [None if wire is None else wire.value for wire in operands]


def _kind(parameter: inspect.Parameter) -> str:
    return str(parameter.annotation).removesuffix(" | None")


def _takes_arrays(definition: Op) -> bool:
    return any(_kind(x) == "Array" for x in definition.signature.parameters.values())


def _roots(operands: Sequence[Wire | None]) -> frozenset[str] | None:
    roots = [wire.roots for wire in operands if wire]
    return None if None in roots else frozenset().union(*filter(None, roots))


@contextmanager
def _reporting(node: Node) -> Iterator[None]:
    """Name the node in whatever goes wrong, now or when the program runs."""
    with extend.label(str(node)):
        try:
            yield
        except (Specialize, lg.OutOfMemoryError):
            raise
        except MemoryError:
            raise lg.OutOfMemoryError(f"{node}: the host has too little memory for it") from None
        except lg.Error as error:
            if not error.message.startswith("node "):
                error.message = f"{node}: {error.message}"
            raise
        except Exception as error:
            problem = " ".join(str(error).split()) or type(error).__name__
            raise lg.CompileError(f"{node} cannot be imported: {problem}") from error
