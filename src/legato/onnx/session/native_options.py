"""Reading the overrides in ONNX Runtime's own `SessionOptions`, which has no getters for them.

ONNX Runtime applies them to a probe: a model with no nodes, an input for each free dimension of the
real one, and an empty initializer for each of its own.
"""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import helper

import legato as lg
from legato.onnx.session.options import IGNORED_ENTRIES, SessionOptions, config_entry
from legato.onnx.session.values import OrtValue

_EMPTY = [0, 0, 0, 0, 7]
_PLAIN_FIELDS = {
    "enable_profiling": False,
    "optimized_model_filepath": "",
    "use_per_session_threads": True,
}
_PLAIN_ENTRIES = IGNORED_ENTRIES | {
    "session.disable_cpu_ep_fallback": "0",
    "session.set_denormal_as_zero": "0",
}


def with_overrides(model: onnx.ModelProto, native: Any) -> SessionOptions:
    """Our options, with the sizes and the initializers that `native` gives to `model`."""
    import onnxruntime

    axes = [axis for x in model.graph.input for axis in x.type.tensor_type.shape.dim]
    names = sorted({axis.dim_param for axis in axes} - {""})
    denotations = sorted({axis.denotation for axis in axes} - {""})
    weights = [x.name for x in model.graph.initializer]
    if not (names or denotations or weights):
        return SessionOptions()
    try:
        with _made_plain(native):
            probe = _probe(names, denotations, weights).SerializeToString()
            session = onnxruntime.InferenceSession(probe, native, ["CPUExecutionProvider"])
        sizes = [x.shape[0] for x in session.get_inputs()]
        sizes = [size if isinstance(size, int) and size >= 0 else None for size in sizes]
        feed = {
            x.name: onnxruntime.OrtValue.ortvalue_from_numpy(np.empty((size or 0, 0), np.float32))
            for x, size in zip(session.get_inputs(), sizes, strict=True)
        }
        values = session.run_with_ort_values(None, feed)
    except Exception as error:  # Its errors have no common base.
        raise lg.ArgumentError(
            f"cannot read ONNX Runtime's SessionOptions; use legato.onnx.SessionOptions: {error}"
        ) from None

    options = SessionOptions()
    for name, size in zip(names, sizes, strict=False):
        if size is not None:
            options.add_free_dimension_override_by_name(name, size)
    for denotation, size in zip(denotations, sizes[len(names) :], strict=True):
        if size is not None:
            options.add_free_dimension_override_by_denotation(denotation, size)
    for name, value in zip(weights, values, strict=False):
        if value.shape() != _EMPTY:
            # Its `numpy()` has no bfloat16 or float8.
            data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
            tensor = helper.make_tensor(name, value.element_type(), value.shape(), data, raw=True)
            array = onnx.numpy_helper.to_array(tensor).copy()
            options.add_initializer(name, OrtValue.ortvalue_from_numpy(array))
    return options


def _probe(names: list[str], denotations: list[str], weights: list[str]) -> onnx.ModelProto:
    free = [(name, "") for name in names] + [(None, x) for x in denotations]
    inputs = [
        helper.make_tensor_value_info(
            f"legato probe {n}", onnx.TensorProto.FLOAT, [name, 0], "", [denotation, ""]
        )
        for n, (name, denotation) in enumerate(free)
    ]
    outputs = [*map(helper.make_empty_tensor_value_info, weights), *inputs]
    empty = [helper.make_tensor(name, onnx.TensorProto.FLOAT, _EMPTY, []) for name in weights]
    graph = helper.make_graph([], "probe", inputs, outputs, empty)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


@contextmanager
def _made_plain(native: Any) -> Iterator[None]:
    """The probe must run anywhere, write no file, and leave the process's rounding as it is."""
    with ExitStack() as restore:
        for name, off in _PLAIN_FIELDS.items():
            restore.callback(setattr, native, name, getattr(native, name))
            setattr(native, name, off)
        for key, off in _PLAIN_ENTRIES.items():
            if (value := config_entry(native, key)) not in ("", off):
                restore.callback(native.add_session_config_entry, key, value)
                native.add_session_config_entry(key, off)
        yield
