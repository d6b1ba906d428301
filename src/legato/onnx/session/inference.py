"""`InferenceSession`, and what it says of its model."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import legato as lg
from legato.onnx import files
from legato.onnx.importer.graphs import Host, Port
from legato.onnx.model import load_named
from legato.onnx.session import options as session_options
from legato.onnx.session.binding import IOBinding
from legato.onnx.session.native_options import with_overrides
from legato.onnx.session.options import SessionOptions
from legato.onnx.session.providers import CPU, CUDA, Providers, choose
from legato.onnx.session.values import OrtValue, placed, type_name

# The keywords of ONNX Runtime's constructor, which only tune it.
_TUNING = ("disabled_optimizers", "enable_fallback", "read_config_from_model")


@dataclass(frozen=True)
class NodeArg:
    name: str
    #: As "tensor(float)".
    type: str
    #: A dynamic size is its name, or None.
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Stands in for ONNX Runtime's.

    The first of `providers` that can be used chooses the device, and none chooses the default one.
    `options` are those of `load`, beside ONNX Runtime's own keywords.
    """

    def __init__(
        self,
        path_or_bytes: files.Source,
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(sess_options, list | tuple) and providers is None:
            sess_options, providers = None, sess_options
        self._source = path_or_bytes
        # ONNX Runtime's name for it, which optimum and kokoro-onnx read.
        self._model_path = (
            os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        )
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        self._options = {name: x for name, x in options.items() if name not in _TUNING}
        device = self._options.pop("device", None)
        self._load(None if device else providers, None if device else provider_options, device)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model again."""
        self._load(providers, provider_options, None)

    def _load(self, providers: Providers | None, provider_options: Any, device: str | None) -> None:
        session_options.check(self._sess_options)
        choice = choose(providers, provider_options)
        proto, overrides = files.read(self._source), self._sess_options
        if not isinstance(overrides, SessionOptions):
            overrides = with_overrides(proto, overrides)
        proto = session_options.overridden(proto, overrides)
        name, options = files.name_of(self._source), {"dtype": choice.dtype, **self._options}
        with lg.default_device(device or choice.device) as place:
            self._model = load_named(proto, name, place, **options)
        self._device, self._stream, self._metadata = place, choice.stream, _metadata(proto)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Host]:
        """The outputs that are named, or all of them, as NumPy arrays."""
        return list(map(np.asarray, self._selected(output_names, input_feed, run_options)))

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: Any = None,
    ) -> list[OrtValue]:
        """The outputs are on the CPU, as ONNX Runtime's are. `io_binding` keeps them on a GPU."""
        results = self._selected(output_names, input_dict_ort_values, run_options)
        return [placed(x, "cpu") for x in results]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Host], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Another thread gives `callback` the outputs, `user_data`, and an error's text or ""."""

        def run() -> None:
            try:
                outputs, problem = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error) or type(error).__name__
            callback(outputs, user_data, problem)

        threading.Thread(target=run).start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """It returns once the outputs are written, as the caller may read them from any stream."""
        iobinding._deliver(self._results(iobinding._inputs, run_options), self._stream)
        lg.synchronize(self._device)

    def _selected(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any
    ) -> list[lg.Array]:
        known = self._model.output_names
        if isinstance(names, str) or not isinstance(feed, Mapping):
            raise lg.DTypeError("run takes a list of output names or None, and a dict of inputs")
        for name in (x for x in names or () if x not in known):
            raise lg.ArgumentError(f"the model has no output {name!r}; it gives {list(known)}")
        results = self._results(feed, run_options)
        return [results[name] for name in names or known]

    def _results(self, feed: Mapping[str, Any], run_options: Any) -> dict[str, lg.Array]:
        if getattr(run_options, "terminate", False):
            raise lg.ArgumentError("the run was not begun, as its RunOptions say to terminate")
        # None is an input that is left out, even one that the model lacks, as piper's speaker is.
        given = {
            name: self._input(x) if isinstance(x, OrtValue) else x
            for name, x in feed.items()
            if x is not None
        }
        results = lg.tree.leaves(self._model(**given))
        return dict(zip(self._model.output_names, results, strict=True))

    def _input(self, value: OrtValue) -> Host | lg.Array:
        x = value.read(self._stream)
        return lg.asarray(x, device=self._device) if isinstance(x, lg.Array) else x

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_described, self._model._source.graph.inputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_described, self._model._source.graph.overridable))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_described, self._model._source.graph.outputs))

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """The first runs the whole model. ONNX Runtime's list always ends with the CPU's."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        kind, _, ordinal = self._device.partition(":")
        return {CUDA: {"device_id": ordinal}, CPU: {}} if kind == "cuda" else {CPU: {}}

    def end_profiling(self) -> str:
        """No file is written, and so its name is empty, as ONNX Runtime's then is."""
        return ""

    def disable_fallback(self) -> None:
        """A run that fails is never tried again on another device."""

    enable_fallback = disable_fallback


def _described(port: Port) -> NodeArg:
    return NodeArg(port.name, type_name(port.dtype), list(port.shape or ()))


def _metadata(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name,
        graph_name=model.graph.name,
        domain=model.domain,
        description=model.doc_string,
        graph_description=model.graph.doc_string,
        # ONNX Runtime's number for a model that has no version.
        version=model.model_version if model.HasField("model_version") else 2**63 - 1,
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
    )
