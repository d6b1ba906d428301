"""A traced function as JSON, and the constants that it names."""

import inspect
import itertools
from collections.abc import Hashable
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from legato._util.errors import DTypeError
from legato._util.source import Source
from legato.compiler.passes.select import expand
from legato.ir import dim
from legato.ir.dim import Atom, Dim, Size
from legato.ir.graph import Graph, Guard, Node, TensorType
from legato.ops.core import pytrees
from legato.ops.core.apply import expansion_graph
from legato.ops.core.custom import CustomOp
from legato.ops.core.definition import Definition
from legato.ops.core.storage import Data
from legato.ops.core.tracing import types_of
from legato.runtime.random_state import Stochastic
from legato.runtime.saved import pytree_json
from legato.runtime.traced import Traced

T = TypeVar("T", bound=Hashable)

#: How the names of tensors start. The compiler may look into a constant, but not into a weight.
CONSTANTS, WEIGHTS = "constants.", "weights."
CUSTOM = "custom"


def encode(traced: Traced) -> tuple[dict[str, Any], dict[str, Data]]:
    encoder, structures = _Encoder(), dict(traced.structures)
    parameters = [
        {
            "name": name,
            "kind": parameter.kind.name.lower(),
            "optional": parameter.default is not inspect.Parameter.empty,
            "donated": name in traced.donors,
            **({"nest": _pytree(structures[name])} if name in structures else {}),
        }
        for name, parameter in traced.signature.parameters.parameters.items()
    ]
    graph = encoder.graph(_without_markers(traced.graph))
    types = [[t.dtype.name, list(map(encoder.value, t.shape))] for t in encoder.types]
    document = {
        "name": str(traced.signature.name),
        "parameters": parameters,
        "results": _pytree(traced.results),
        **({"output_names": traced.output_names} if traced.output_names else {}),
        **({"random": {"seed": traced.seed}} if isinstance(traced, Stochastic) else {}),
        "sizes": [_size(size) for _, size in encoder.sizes.values()],
        "types": types,
        "sources": [[s.name, s.line, s.function] for s in encoder.sources],
        "graph": graph,
    }
    return document, dict(encoder.tensors.values())


def _without_markers(graph: Graph) -> Graph:
    """A program is never transformed again, so it needs no rules, which are Python functions."""
    return expand(graph, lambda node: isinstance(node.op, Definition) and not node.op.transparent)


def _pytree(structure: pytrees.Structure) -> Any:
    def leaf(item: Any, keys: pytree_json.Keys) -> int:
        if item is not ...:
            raise DTypeError(
                f"save: a {type(item).__name__} among the arguments or results cannot be saved; "
                "use tuples, lists and dicts, and close over a module"
            )
        return 0

    return pytree_json.encode("save", structure.unflatten([...] * structure.num_leaves), leaf)


def _number(table: dict[T, int], item: T) -> int:
    return table.setdefault(item, len(table))


class _Encoder:
    def __init__(self) -> None:
        self.sizes: dict[str, tuple[int, Dim]] = {}
        self.types: dict[TensorType, int] = {}
        self.sources: dict[Source, int] = {}
        self.tensors: dict[Hashable, tuple[str, Data]] = {}

    def graph(self, graph: Graph) -> dict[str, Any]:
        defined = itertools.chain(graph.inputs, *(node.outputs for node in graph.nodes))
        numbers = {value: n for n, value in enumerate(defined)}
        nodes = []
        for node in graph.nodes:
            name, params = _custom(node) if isinstance(node.op, CustomOp) else _plain(node)
            nodes.append(
                [
                    name,
                    [numbers[value] for value in node.inputs],
                    [_number(self.types, value.type) for value in node.outputs],
                    {key: self.value(value) for key, value in params.items()},
                    self.source(node.source),
                ]
            )
        return {
            "inputs": [_number(self.types, value.type) for value in graph.inputs],
            "nodes": nodes,
            "outputs": [numbers[value] for value in graph.outputs],
            "guards": list(map(self.guard, graph.guards)),
        }

    def guard(self, guard: Guard) -> list[Any]:
        slack, source = self.value(guard.slack), self.source(guard.source)
        return [slack, guard.exact, guard.error.__name__, guard.message, source]

    def source(self, source: Source | None) -> int | None:
        return None if source is None else _number(self.sources, source)

    def value(self, value: Any) -> Any:
        match value:
            case None | str():
                return value
            case bool() | np.bool_():
                return bool(value)
            case Integral():
                return int(value)
            case float() | np.floating():
                return {"float": repr(float(value))}
            case tuple():
                return list(map(self.value, value))
            case np.dtype():
                return {"dtype": value.name}
            case Dim():
                return {"size": self.sizes.setdefault(value.key, (len(self.sizes), value))[0]}
            case Graph():
                return {"graph": self.graph(value)}
            case Data():
                return self.constant(value)
        raise DTypeError(f"save: an op's parameter is a {type(value).__name__}")

    def constant(self, data: Data) -> dict[str, Any]:
        # Reshapes of one weight share its storage, which is saved once.
        key: Any
        key, start = (data, CONSTANTS) if data.on_host else (data.content, WEIGHTS)
        name, _ = self.tensors.setdefault(key, (f"{start}{len(self.tensors)}", data))
        return {"tensor": name, "type": _number(self.types, data.type)}


def _plain(node: Node) -> tuple[str, dict[str, Any]]:
    return node.op.name, dict(node.params)


def _custom(node: Node) -> tuple[str, dict[str, Any]]:
    op, types = node.op, types_of(node.inputs)
    assert isinstance(op, CustomOp)
    k = op.kernel_for(types, node.params)
    return CUSTOM, {
        "label": op.name,
        "body": _without_markers(expansion_graph(op, types, node.params)),
        "launch": k and (k.source, k.name, k.blocks, k.threads, tuple(k.sizes)),
    }


def _size(size: Size) -> list[Any]:
    return [[factor, *map(_atom, term)] for term, factor in dim.terms(size).items()]


def _atom(atom: Atom) -> list[Any]:
    match atom:
        case dim.Symbol():
            return ["name", atom.name, atom.least, atom.most, atom.multiple_of]
        case dim.Extremum():
            return [atom.name, *map(_size, atom.operands)]
    kind = {dim.Quotient: "floordiv", dim.PowerOfTwo: "pow2"}[type(atom)]
    return [kind, *map(_size, atom.operands)]
