"""A traced function from JSON. Nothing that the text names is imported or run.

Whatever is wrong raises, in one way or another. `programs.blaming` makes one error of them all.
"""

import inspect
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from legato._util import errors
from legato._util.source import Source
from legato.ir import dim, dtypes
from legato.ir.dim import Atom, Dim, Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import Graph, Guard, Node, Op, Params, TensorType, Value
from legato.ir.verifier import verify
from legato.ops.core import pytrees
from legato.ops.core.custom import CustomOp, Kernel
from legato.ops.core.definition import REGISTRY
from legato.ops.core.storage import Data, Storage
from legato.ops.core.tracing import inline
from legato.ops.importer_api import AnyName
from legato.runtime.random_state import Stochastic
from legato.runtime.runner import symbol_of
from legato.runtime.saved import limits, pytree_json
from legato.runtime.saved.encoding import CUSTOM
from legato.runtime.signature import Signature
from legato.runtime.traced import Traced

T = TypeVar("T")
#: A constant's bytes, or a weight's storage and its size.
Stored = HostArray | tuple[Storage, int]

_DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_KINDS = {kind.name.lower(): kind for kind in inspect._ParameterKind}
_ERRORS = {
    name: error
    for name, error in vars(errors).items()
    if isinstance(error, type) and issubclass(error, errors.Error)
}
_ATOMS = {"floordiv": dim.Quotient, "pow2": dim.PowerOfTwo}
# Text is free only in these parameters, which reach nothing but messages and a user's own kernel.
_FREE_TEXT = ("message", "label", "launch")
_WORD = re.compile(r"[a-z0-9_-]{1,40}")


class UnknownOpError(ValueError):
    pass


def decode(text: bytes, tensors: Mapping[str, Stored], kernels: bool) -> Traced:
    """Without `kernels`, the CUDA source of a user's own op is ignored."""
    limits.JSON_DEPTH.check(_depth(text))
    document = json.loads(text, parse_float=_refuse, parse_constant=_refuse)
    limits.NODES.check(_count_nodes(document["graph"], 1))
    graph = _Decoder(document, tensors, kernels).graph(document["graph"])
    verify(graph)
    for size in (size for value in graph.inputs for size in value.type.shape):
        if isinstance(size, Dim):
            symbol_of(size)

    parameters, structures, donors = [], [], set()
    for item in document["parameters"]:
        name, default = item["name"], ... if item["optional"] else inspect.Parameter.empty
        parameters.append(AnyName(_exactly(str, name), _KINDS[item["kind"]], default=default))
        structures += [(name, _structure(item["nest"]))] if "nest" in item else []
        donors |= {name} if item["donated"] else set()
    signature = Signature(_exactly(str, document["name"]), inspect.Signature(parameters))
    results = _structure(document["results"])
    names = tuple(_exactly(str, name) for name in document.get("output_names", ()))
    traced = Traced(graph, signature, tuple(structures), frozenset(donors), results, names)
    if (len(traced.owners), results.num_leaves) != (len(graph.inputs), len(graph.outputs)):
        raise ValueError("its arguments or results do not fit its graph")
    if "random" in document:
        seed = document["random"]["seed"]
        return Stochastic(**vars(traced), seed=None if seed is None else _exactly(int, seed))
    return traced


def _refuse(node: Any) -> NoReturn:
    raise ValueError(f"{json.dumps(node, default=str):.60} is out of place")


def _exactly(kind: type[T], node: Any) -> T:
    if type(node) is int:
        limits.INTEGER.check(abs(node))
    return node if type(node) is kind else _refuse(node)


def _entry(table: Sequence[T], number: Any) -> T:
    if not 0 <= _exactly(int, number) < len(table):
        raise ValueError(f"the number {number} refers to nothing")
    return table[number]  # type: ignore[no-any-return]


def _depth(text: bytes) -> int:
    brackets = re.sub(rb'"(?:[^"\\]++|\\.)*+"?|[^][{}"]++', b"", text, flags=re.S)
    opens = np.isin(np.frombuffer(brackets, np.uint8), list(b"[{"))
    return int(np.cumsum(opens.astype(np.int8) * 2 - 1, dtype=np.int32).max(initial=0))


def _count_nodes(graph: Any, depth: int) -> int:
    """A `scan` counts its body as many times as it is unrolled."""
    limits.GRAPH_DEPTH.check(depth)
    count = len(graph["nodes"])
    limits.NODES.check(count)
    for _, _, _, params, _ in graph["nodes"]:
        for value in params.values():
            if isinstance(value, dict) and "graph" in value:
                copies = max(_exactly(int, params.get("unroll", 1)), 1)
                count += copies * (1 + _count_nodes(value["graph"], depth + 1))
    return count


def _structure(node: Any) -> pytrees.Structure:
    return pytrees.flatten(pytree_json.decode(node, lambda leaf: _exactly(int, leaf)))[1]


def _size(node: Any, budget: list[int]) -> Size:
    """`budget` has an item for each atom so far."""
    parts = {}
    for factor, *factors in _exactly(list, node):
        budget += [1] * len(factors)
        limits.ATOMS.check(len(budget))
        atoms = sorted((_atom(atom, budget) for atom in factors), key=lambda atom: atom.key)
        limits.check_product(x for atom in atoms if (x := atom.ceiling()) is not None)
        parts[tuple(atoms)] = _exactly(int, factor)
    return dim.from_terms(parts)


def _atom(node: Any, budget: list[int]) -> Atom:
    match node:
        case ["name", name, least, most, step]:
            bounds = _exactly(int, least), most and _exactly(int, most), _exactly(int, step)
            return symbol_of(Dim(name, *bounds))
        case ["min" | "max" as name, a, b]:
            return dim.Extremum(name, _size(a, budget), _size(b, budget))
        case ["floordiv" | "pow2" as name, *operands]:
            return _ATOMS[name](*(_size(x, budget) for x in operands))  # type: ignore[no-any-return]
    _refuse(node)


class _Decoder:
    def __init__(self, document: Any, tensors: Mapping[str, Stored], kernels: bool) -> None:
        self._tensors, self._kernels = tensors, kernels
        self._constants: dict[tuple[str, TensorType], Data] = {}
        self._sizes = [_exactly(Dim, _size(node, [])) for node in document["sizes"]]
        self._types = [self.type(*node) for node in document["types"]]
        self._sources = [
            Source(_exactly(str, file), _exactly(int, line), _exactly(str, function))
            for file, line, function in document["sources"]
        ]

    def type(self, name: str, sizes: Any) -> TensorType:
        limits.RANK.check(len(sizes))
        shape = [self.size(size) for size in _exactly(list, sizes)]
        limits.check_product(shape)
        if any(isinstance(size, int) and size < 0 for size in shape):
            _refuse(sizes)
        least = (max(dim.bounds(size)[0], 1) for size in shape)
        limits.TENSOR.check(math.prod(least) * _DTYPES[name].itemsize)
        return TensorType(shape, _DTYPES[name])

    def size(self, node: Any) -> Size:
        return _entry(self._sizes, node["size"]) if type(node) is dict else _exactly(int, node)

    def source(self, node: Any) -> Source | None:
        return None if node is None else _entry(self._sources, node)

    def graph(self, node: Any) -> Graph:
        inputs = tuple(Value(_entry(self._types, number)) for number in node["inputs"])
        values, nodes = list(inputs), []
        for name, operands, results, params, source in node["nodes"]:
            op, params = self.op(name, {key: self.value(x, key) for key, x in params.items()})
            types = [_entry(self._types, number) for number in results]
            given = [_entry(values, number) for number in operands]
            nodes.append(Node(op, given, params, types, self.source(source)))
            values += nodes[-1].outputs
        outputs = tuple(_entry(values, number) for number in node["outputs"])
        return Graph(inputs, tuple(nodes), outputs, tuple(self.guard(*x) for x in node["guards"]))

    def guard(self, slack: Any, exact: Any, error: str, message: Any, source: Any) -> Guard:
        return Guard(
            _exactly(Dim, self.size(slack)),
            _exactly(bool, exact),
            _ERRORS[error],
            _exactly(str, message),
            self.source(source),
        )

    def op(self, name: str, params: Params) -> tuple[Op, Params]:
        if name == CUSTOM:
            body, launch = _exactly(Graph, params["body"]), params["launch"]
            verify(body)
            kernel = Kernel(*launch) if launch and self._kernels else None
            custom = CustomOp(
                name=_exactly(str, params["label"]),
                expansion=lambda *operands, options: inline(body, operands),
                kernel=lambda *operands: kernel,
                samples=(),
            )
            return custom, {"options": ()}
        op = REGISTRY.get(name)
        if op is None or op.transparent:
            raise UnknownOpError(f"it uses the op {name!r:.60}, which is unknown; upgrade legato")
        return op, params

    def value(self, node: Any, parameter: str, top: bool = True) -> Any:
        match node:
            case None | bool():
                return node
            case int() | {"size": _}:
                return self.size(node)
            case str() if parameter in _FREE_TEXT or _WORD.fullmatch(node):
                return node
            case list():
                items = tuple(self.value(item, parameter, top=False) for item in node)
                limits.check_product(item for item in items if isinstance(item, Dim))
                return items
            case {"float": str(text)}:
                return float(text)
            case {"dtype": str(name)}:
                return _DTYPES[name]
            case {"graph": graph} if top:
                return self.graph(graph)
            case {"tensor": str(name), "type": number}:
                key = name, _entry(self._types, number)
                if key not in self._constants:
                    self._constants[key] = self.constant(*key)
                return self._constants[key]
        _refuse(node)

    def constant(self, name: str, type: TensorType) -> Data:
        stored = self._tensors[name]
        content, nbytes = stored if isinstance(stored, tuple) else (stored, stored.nbytes)
        if nbytes != int(type.nbytes):
            raise ValueError(f"the tensor {name!r} has {nbytes:,} bytes, and so is not {type}")
        if isinstance(content, np.ndarray):
            content = np.ndarray(type.static_shape, type.dtype, np.ascontiguousarray(content))
        return Data(type, content)
