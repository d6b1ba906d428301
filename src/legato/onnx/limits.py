"""What a model may ask for. Each limit is far above any real model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import onnx

import legato as lg
from legato import extend
from legato.onnx.importer.graphs import FunctionKey, called_by, functions_of
from legato.onnx.shapes.sizes import Size, provably


class LimitError(lg.CompileError):
    """Unlike other errors of an import, no other way of tracing the model avoids it."""


@dataclass(frozen=True)
class Limit:
    what: str
    most: int

    @property
    def message(self) -> str:
        return f"it is beyond the limit of {self.most:,} {self.what}"

    def check(self, amount: float) -> None:
        if amount > self.most:
            raise LimitError(self.message)


FILE = Limit("bytes in an ONNX file, without its external data", 2**31)
EXTERNAL_USES = Limit("tensors for each byte of external data", 16)
NODES = Limit("nodes, with functions and unrolled loops written out", 1_000_000)
FUNCTION_BYTES = Limit("bytes in functions, once each call is written out", 2**30)
DEPTH = Limit("nested graphs and functions", 64)
LOOP_DEPTH = Limit("nested loops", 8)
TRIPS = Limit("trips of loops that no data can end", 100_000_000)
RANK = Limit("axes in a tensor", 64)
ELEMENTS = Limit("elements in a tensor", 2**35)
SPARSE = Limit("elements in sparse tensors, once dense", 2**31)
#: The window of a convolution, a pool, a filter or an STFT.
TABLE = Limit("elements in a window or a mel matrix", 2**24)
#: Those of `SplitToSequence`, the columns of `Unique` and the corners of an interpolation.
PIECES = Limit("pieces that one op is split into", 2**14)


def element_count(shape: Iterable[int]) -> int:
    """An empty axis counts as 1, since a reduction over it gives a tensor of the others."""
    return math.prod(max(size, 1) for size in shape)


def check_shape(shape: Sequence[Size], at_each_call: bool = False) -> None:
    RANK.check(len(shape))
    ELEMENTS.check(element_count(size for size in shape if isinstance(size, int)))
    if at_each_call:
        count = math.prod(max(size, 1) if isinstance(size, int) else size for size in shape)
        if provably(count, ELEMENTS.most + 1):
            raise LimitError(ELEMENTS.message)
        extend.require_at_least(ELEMENTS.most, count, ELEMENTS.message)


@dataclass
class Budget:
    """What one trace of a model has used."""

    #: The bytes of constants that may still be computed on the host. The device does the rest.
    host_bytes: int
    nodes: int = 0
    #: The most fixed trips of any loop so far in the present graph, times those inside it.
    trips: float = 1

    def add_nodes(self, count: int) -> None:
        self.nodes += count
        NODES.check(self.nodes)

    @contextmanager
    def loop(self, trips: Callable[[], float]) -> Iterator[None]:
        """Around the tracing of a loop, after which its fixed number of `trips` is known."""
        before, self.trips = self.trips, 1
        try:
            yield
            self.trips *= trips()
            TRIPS.check(self.trips)
        finally:
            self.trips = max(before, self.trips)


@dataclass
class _Extent:
    """How large some nodes are once their functions are written out."""

    nodes: int = 0
    function_bytes: int = 0
    sparse: int = 0
    depth: int = 0
    loop_depth: int = 0
    #: How often they use each attribute of the function around them, which may be a graph.
    references: Counter[str] = field(default_factory=Counter)

    def add(self, other: _Extent, copies: int = 1, depth: int = 0, loop_depth: int = 0) -> None:
        self.nodes += copies * other.nodes
        self.function_bytes += copies * other.function_bytes
        self.sparse += copies * other.sparse
        self.depth = max(self.depth, other.depth + depth)
        self.loop_depth = max(self.loop_depth, other.loop_depth + loop_depth)
        self.references.update({name: copies * n for name, n in other.references.items()})
        NODES.check(self.nodes)
        FUNCTION_BYTES.check(self.function_bytes)
        SPARSE.check(self.sparse)
        DEPTH.check(self.depth)
        LOOP_DEPTH.check(self.loop_depth)


def check_structure(model: onnx.ModelProto) -> None:
    """Takes time in proportion to the file, however much its functions would expand."""
    _Extent().add(_Measurer(functions_of(model)).graph(model.graph, 0))


@dataclass
class _Measurer:
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    #: None while a function is being measured.
    known: dict[FunctionKey, _Extent | None] = field(default_factory=dict)

    def graph(self, graph: onnx.GraphProto, depth: int) -> _Extent:
        total = self.nodes(graph.node, depth)
        total.sparse += sum(_dense_size(x.dims) for x in graph.sparse_initializer)
        return total

    def nodes(self, nodes: Sequence[onnx.NodeProto], depth: int) -> _Extent:
        DEPTH.check(depth)
        NODES.check(len(nodes))
        total = _Extent(len(nodes))
        for node in nodes:
            if (key := called_by(node)) in self.functions:
                total.add(self.call(key, node, depth + 1), depth=1)
                continue
            for attribute in node.attribute:
                if attribute.ref_attr_name or attribute.type in _NESTED:
                    is_loop = node.op_type in ("Loop", "Scan")
                    total.add(self.attribute(attribute, depth), loop_depth=is_loop)
        return total

    def attribute(self, attribute: onnx.AttributeProto, depth: int) -> _Extent:
        if attribute.ref_attr_name:
            return _Extent(references=Counter([attribute.ref_attr_name]))
        sparse = [attribute.sparse_tensor] * attribute.HasField("sparse_tensor")
        total = _Extent(
            sparse=sum(_dense_size(x.dims) for x in (*sparse, *attribute.sparse_tensors))
        )
        for graph in [attribute.g] * attribute.HasField("g") + list(attribute.graphs):
            total.add(self.graph(graph, depth + 1), depth=1)
        return total

    def call(self, key: FunctionKey, node: onnx.NodeProto, depth: int) -> _Extent:
        function = self.functions[key]
        if key not in self.known:
            self.known[key] = None
            measured = self.nodes(function.node, depth)
            measured.function_bytes += function.ByteSize()
            self.known[key] = measured
        if (body := self.known[key]) is None:
            raise ValueError(f"its function {function.name} calls itself")
        total = _Extent(body.nodes, body.function_bytes, body.sparse, body.depth, body.loop_depth)
        given = {x.name: x for x in (*function.attribute_proto, *node.attribute)}
        for name in given.keys() & body.references.keys():
            extent = self.attribute(given[name], depth)
            extent.function_bytes += given[name].ByteSize()
            total.add(extent, body.references[name], body.depth, body.loop_depth)
        return total


_NESTED = tuple(
    getattr(onnx.AttributeProto, name)
    for name in ("GRAPH", "GRAPHS", "SPARSE_TENSOR", "SPARSE_TENSORS")
)


def _dense_size(dims: Iterable[int]) -> int:
    shape = list(dims)
    RANK.check(len(shape))
    return element_count(shape)
