"""An ONNX graph as plain data: checked, in running order, and with NumPy arrays for its tensors."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

Host: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]
#: Its domain, name and overload.
FunctionKey: TypeAlias = tuple[str, str, str]


@dataclass(frozen=True)
class Port:
    """An input or output as the model declares it. Whatever it leaves open is None."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None


@dataclass(frozen=True, eq=False)
class Node:
    #: With its domain in front, unless that is ONNX's own.
    op: str
    name: str
    #: An empty name stands for one that is left out.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    #: The opset in which the op got the meaning that it has here, or 0 if ONNX has no such op.
    version: int
    #: The function of the model that it calls.
    body: Graph | None = None
    #: What `functions.expand` needs, if ONNX defines the op as a function.
    call: tuple[bytes, Mapping[str, int]] | None = None

    @property
    def subgraphs(self) -> list[Graph]:
        return [x for x in self.attributes.values() if isinstance(x, Graph)]

    @property
    def needs(self) -> list[str]:
        """The names that it reads, itself or in its subgraphs."""
        inner = (name for graph in self.subgraphs for name in graph.captures)
        return [*filter(None, self.inputs), *inner]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op})"


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    constants: Mapping[str, Host] = field(default_factory=dict)
    #: The constants that a call may give other values for.
    overridable: tuple[Port, ...] = ()
    #: The names that it takes from the graphs around it.
    captures: list[str] = field(init=False)

    def __post_init__(self) -> None:
        own = {*self.constants, *(port.name for port in self.inputs)}
        own.update(name for node in self.nodes for name in node.outputs)
        used = [*(x for node in self.nodes for x in node.needs), *(x.name for x in self.outputs)]
        captures = [name for name in dict.fromkeys(used) if name and name not in own]
        object.__setattr__(self, "captures", captures)

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for graph in [node.body] if node.body else node.subgraphs:
                yield from graph.all_nodes()


def as_dtype(code: int) -> DType:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def opsets_of(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(item.domain): item.version for item in imports}


def functions_of(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(_domain(f.domain), f.name, f.overload): f for f in model.functions}


def called_by(node: onnx.NodeProto) -> FunctionKey:
    return _domain(node.domain), node.op_type, node.overload


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def convert(model: onnx.ModelProto) -> Graph:
    """Takes what `files.read` gives. Raises `ValueError` for a model that is not well formed."""
    opsets, newest = opsets_of(model.opset_import), onnx.defs.onnx_opset_version()
    if opsets.get("", 0) > newest:
        raise ValueError(f"it has opset {opsets['']}, and onnx knows up to {newest}; upgrade onnx")
    graph = Reader(opsets, functions_of(model)).graph(model.graph)
    for name in graph.captures:
        raise ValueError(f"it uses the value {name!r}, which nothing defines")
    # Before IR version 4 every initializer had to be listed as an input, and none was meant as one.
    listed = [x for x in model.graph.input if x.name in graph.constants and model.ir_version >= 4]
    return replace(graph, overridable=tuple(map(_port, listed)))


@dataclass(frozen=True)
class Reader:
    opsets: Mapping[str, int]
    functions: Mapping[FunctionKey, onnx.FunctionProto] = field(default_factory=dict)
    #: Inside a function: the attributes of its call, and what its nodes' names start with.
    given: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    prefix: str = ""

    def graph(self, proto: onnx.GraphProto) -> Graph:
        constants = {x.name: _array(x) for x in proto.initializer}
        constants |= {x.values.name: _dense(x) for x in proto.sparse_initializer}
        inputs = tuple(_port(x) for x in proto.input if x.name not in constants)
        outputs = tuple(map(_port, proto.output))
        return Graph(inputs, outputs, self.nodes(proto.node), constants)

    def function(self, function: onnx.FunctionProto, call: onnx.NodeProto, name: str) -> Graph:
        inner = Reader(
            {**self.opsets, **opsets_of(function.opset_import)},
            self.functions,
            {x.name: x for x in (*function.attribute_proto, *call.attribute)},
            f"{name}/",
        )
        # An output that the call leaves out need not be defined.
        pairs = zip(function.output, call.output, strict=False)
        outputs = tuple(Port(own if wanted else "") for own, wanted in pairs)
        body = Graph(tuple(map(Port, function.input)), outputs, inner.nodes(function.node))
        for missing in body.captures:
            raise ValueError(
                f"its function {function.name} uses {missing!r} and does not define it"
            )
        return body

    def nodes(self, protos: Sequence[onnx.NodeProto]) -> tuple[Node, ...]:
        return _in_order(list(map(self.node, protos)))

    def node(self, proto: onnx.NodeProto) -> Node:
        proto, domain = self.resolved(proto), _domain(proto.domain)
        name = self.prefix + (proto.name or next(filter(None, proto.output), proto.op_type))
        op = f"{domain}.{proto.op_type}" if domain else proto.op_type
        wires = tuple(proto.input), tuple(proto.output)
        if function := self.functions.get(called_by(proto)):
            return Node(op, name, *wires, {}, 0, body=self.function(function, proto, name))
        attributes = {x.name: self.attribute(x) for x in proto.attribute}
        try:
            schema = onnx.defs.get_schema(proto.op_type, self.opsets.get(domain, 0), domain)
        except onnx.defs.SchemaError:
            return Node(op, name, *wires, attributes, 0)
        expands = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
        call = (proto.SerializeToString(), self.opsets) if expands else None
        return Node(op, name, *wires, attributes, schema.since_version, call=call)

    def resolved(self, proto: onnx.NodeProto, deep: bool = False) -> onnx.NodeProto:
        """The node with the attributes of its function's call in place of references to them."""
        # A graph that is handed to a function is read there, where other attributes are in scope.
        deep = deep or (bool(self.prefix) and called_by(proto) in self.functions)
        if not any(x.ref_attr_name or (deep and x.HasField("g")) for x in proto.attribute):
            return proto
        copy = onnx.NodeProto()
        copy.CopyFrom(proto)
        copy.ClearField("attribute")
        for attribute in proto.attribute:
            value = (
                self.given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            )
            if value is not None:
                copy.attribute.append(value)
                copy.attribute[-1].name = attribute.name
            for node in copy.attribute[-1].g.node if deep and value is attribute else ():
                node.CopyFrom(self.resolved(node, deep))
        return copy

    def attribute(self, proto: onnx.AttributeProto) -> Any:
        def plain(value: Any) -> Any:
            match value:
                case bytes():
                    return value.decode(errors="replace")
                case list():
                    return list(map(plain, value))
                case onnx.TensorProto():
                    return _array(value)
                case onnx.SparseTensorProto():
                    return _dense(value)
                case onnx.GraphProto():
                    return self.graph(value)
            return value

        return plain(helper.get_attribute_value(proto))


def _array(proto: onnx.TensorProto) -> Host:
    try:
        if min(proto.dims, default=0) < 0:
            raise ValueError
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"the data of the tensor {proto.name!r} does not fit its type") from None


def _dense(proto: onnx.SparseTensorProto) -> Host:
    values, places = _array(proto.values), _array(proto.indices)
    dense = np.zeros(tuple(proto.dims), values.dtype)
    (dense if places.ndim > 1 else dense.reshape(-1))[tuple(np.atleast_2d(places.T))] = values
    return dense


def _port(proto: onnx.ValueInfoProto) -> Port:
    tensor = proto.type.tensor_type
    if proto.type.HasField("optional_type"):
        tensor = proto.type.optional_type.elem_type.tensor_type
    sizes = (
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
        for x in tensor.shape.dim
    )
    dtype = as_dtype(tensor.elem_type) if tensor.elem_type else None
    return Port(proto.name, dtype, tuple(sizes) if tensor.HasField("shape") else None)


def _in_order(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes in their own order, but for those that come before what they need."""
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if makers.setdefault(name, number) != number:
                raise ValueError(f"it defines the value {name!r} twice")
    sorter = graphlib.TopologicalSorter(
        {n: [makers[x] for x in node.needs if x in makers] for n, node in enumerate(nodes)}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = ", ".join(repr(nodes[n].name) for n in error.args[1][1:9])
        raise ValueError(f"its graph has a cycle, through the nodes {names}") from None
    order: list[Node] = []
    ready: list[int] = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        order.append(nodes[ready[0]])
        sorter.done(heapq.heappop(ready))
    return tuple(order)
