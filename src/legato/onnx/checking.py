"""Comparing with ONNX Runtime, node by node.

Each node gets that runtime's own inputs, since a model may amplify rounding without any fault.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx

import legato as lg
from legato.extend import NodeCheck, difference
from legato.onnx import files
from legato.onnx.importer import support
from legato.onnx.importer.graphs import Graph, Host, Node, Port
from legato.onnx.inputs import Inputs
from legato.onnx.model import Model, read_graph

_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomUniform")


def check(
    path: files.Source, inputs: Mapping[str, Any], *, device: str | None = None
) -> Iterator[NodeCheck]:
    """For each node of the model's outermost graph but its constants, how far legato differs.

    Random nodes are skipped, and a loop or a branch is one node. The model must be under 2 GB.
    """
    proto = files.read(path)
    graph = read_graph(proto)
    support.require(graph, files.name_of(path))
    feed = {name: np.asarray(x) for name, x in Inputs(graph, {}).bind((), inputs).items()}
    values = feed | _every_value(proto, graph, feed)
    constants = {name: x for name, x in graph.constants.items() if name not in feed}
    with lg.default_device(device) as name:
        pass
    for node in graph.nodes:
        if node.op == "Constant":
            constants[node.outputs[0]] = values[node.outputs[0]]
        else:
            error, note = _compare(node, constants, values, name)
            yield NodeCheck(name=node.name, op=node.op, error=error, note=note)


def _every_value(proto: onnx.ModelProto, graph: Graph, feed: Mapping[str, Host]) -> dict[str, Any]:
    try:
        import onnxruntime
    except ImportError:
        raise lg.DependencyError("check needs the package onnxruntime") from None
    names = [name for node in graph.nodes for name in node.outputs if name]
    open_model = onnx.ModelProto()
    open_model.CopyFrom(proto)
    open_model.graph.ClearField("output")
    open_model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    # Without VNNI, its int8 GEMMs saturate unless this is set.
    options.add_session_config_entry("session.x64quantprecision", "1")
    try:
        providers = ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(open_model.SerializeToString(), options, providers)
        return dict(zip(names, session.run(names, feed), strict=True))
    except Exception as error:  # Its errors have no base class of their own.
        raise lg.ArgumentError(f"ONNX Runtime cannot run the model: {error}") from error


def _compare(
    node: Node, constants: Mapping[str, Host], values: Mapping[str, Any], device: str
) -> tuple[float, str]:
    given = {name: values[name] for name in node.needs if name not in constants}
    wanted = {name: values[name] for name in node.outputs if name}
    if not all(isinstance(x, np.ndarray) for x in (*given.values(), *wanted.values())):
        return 0, "skipped: it has a value that is not a tensor"
    graph = Graph(
        tuple(Port(name, x.dtype, x.shape) for name, x in given.items()),
        tuple(map(Port, wanted)),
        (node,),
        {name: constants[name] for name in node.needs if name in constants},
    )
    switch = node.inputs[2] if node.op == "Dropout" and node.inputs[2:] else ""
    drops = switch and (given | dict(graph.constants))[switch].any()
    if drops or any(inner.op.startswith(_RANDOM) for inner in graph.all_nodes()):
        return 0, "skipped: it is random"
    try:
        results = lg.tree.leaves(Model(graph, str(node), device)(**given))
        return difference(results, list(wanted.values()))
    except lg.Error as error:
        return np.inf, error.message
