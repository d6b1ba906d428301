"""The interface of `onnx.backend`. Devices are "CPU", "CUDA" and "CUDA:N"."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

import legato as lg
from legato.onnx.importer import support
from legato.onnx.model import Model, load, read_graph

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = namedtupledict("Outputs", model.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if isinstance(inputs, Mapping):
            results = self._model(**{name: _plain(x) for name, x in inputs.items()})
        else:
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            results = self._model(*map(_plain, listed))
        return self._outputs(*map(np.asarray, lg.tree.leaves(results)))


def _plain(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def supports_device(device: str) -> bool:
    return {"cuda": "cuda:0"}.get(device.lower(), device.lower()) in lg.devices()


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    try:
        support.require(read_graph(model), "the model")
    except lg.Error:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
    return _Prepared(load(model, device.lower()))


def run_model(
    model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """`opset_version` may be given, and is else the newest."""
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid(
        node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version())
    )
    graph = helper.make_graph([node], "node", ports, results)
    return run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device)
