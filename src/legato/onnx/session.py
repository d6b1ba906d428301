"""The interface of ONNX Runtime."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import legato as lg
from legato.onnx import files
from legato.onnx.importer.graphs import Host, Port
from legato.onnx.model import load

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ON_GPU = (_CUDA, "TensorrtExecutionProvider")


@dataclass(frozen=True)
class NodeArg:
    name: str
    #: As "tensor(float)".
    type: str
    #: A dynamic size is its name, or None.
    shape: list[int | str | None]


class InferenceSession:
    """Stands in for ONNX Runtime's. The options of a session or of a run are ignored.

    The first of `providers` that can be used chooses the device, and none chooses the default one.
    `options` are those of `load`.
    """

    def __init__(
        self,
        path_or_bytes: files.Source,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(sess_options, list | tuple) and providers is None:
            providers = sess_options
        device = options.pop("device", None) or _device(providers or (), provider_options or ())
        with lg.default_device(device) as self._device:
            self._model = load(path_or_bytes, self._device, **options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Host]:
        """The outputs that are named, or all of them, as NumPy arrays."""
        known = self._model.output_names
        if isinstance(output_names, str) or not isinstance(input_feed, Mapping):
            raise lg.DTypeError("run takes a list of output names or None, and a dict of inputs")
        for name in (x for x in output_names or () if x not in known):
            raise lg.ArgumentError(f"the model has no output {name!r}; it gives {list(known)}")
        results = dict(zip(known, lg.tree.leaves(self._model(**input_feed)), strict=True))
        return [np.asarray(results[name]) for name in output_names or known]

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_described, self._model._source.graph.inputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_described, self._model._source.graph.overridable))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_described, self._model._source.graph.outputs))

    def get_providers(self) -> list[str]:
        return [_CUDA if self._device.startswith("cuda") else _CPU]


def _described(port: Port) -> NodeArg:
    code = 0 if port.dtype is None else onnx.helper.np_dtype_to_tensor_dtype(port.dtype)
    name = onnx.TensorProto.DataType.Name(code).lower()
    return NodeArg(port.name, f"tensor({name})", list(port.shape or ()))


def _device(providers: Sequence[Any], settings: Sequence[Mapping[str, Any]]) -> str | None:
    pairs = [
        (x, settings[n] if n < len(settings) else {}) if isinstance(x, str) else x
        for n, x in enumerate([providers] if isinstance(providers, str) else providers)
    ]
    wanted = [
        "cpu" if name == _CPU else f"cuda:{own.get('device_id', 0)}"
        for name, own in pairs
        if name in (_CPU, *_ON_GPU)
    ]
    if pairs and not wanted:
        raise lg.ArgumentError(f"the providers are {_CUDA} and {_CPU}, not {pairs[0][0]}")
    # If none can be used, the first says why.
    return next((x for x in wanted if x == "cpu" or x in lg.devices()), next(iter(wanted), None))
