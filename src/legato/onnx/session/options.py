"""The options of a session and of a run. Most tune ONNX Runtime, and mean nothing here."""

import enum
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

import legato as lg
from legato.onnx.session.values import OrtValue

# The config entries that would write a file or read another, and the value that turns each off.
IGNORED_ENTRIES = {
    "ep.context_enable": "0",
    "session.collect_node_memory_stats_to_file": "",
    "session.debug_layout_transformation": "0",
    "session.load_model_format": "ONNX",
    "session.model_external_initializers_file_folder_path": "",
}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class _Common:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"{type(self).__name__} has no config entry {key!r}")
        return self._entries[key]


@dataclass(slots=True)
class RunOptions(_Common):
    """`terminate` stops a run that has not begun."""

    only_execute_path_to_fetches: bool = False
    terminate: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)


@dataclass(slots=True)
class SessionOptions(_Common):
    """Overrides of sizes and initializers are honoured. What would write a file is warned of."""

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _by_name: dict[str, int] = field(default_factory=dict, init=False)
    _by_denotation: dict[str, int] = field(default_factory=dict, init=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._by_name[name] = _size(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._by_denotation[denotation.lower()] = _size(size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: Any, values: Any) -> None:
        raise lg.ArgumentError("legato reads external data only from files beside the model")

    def register_custom_ops_library(self, path: str) -> None:
        raise lg.ArgumentError("legato cannot run ONNX Runtime's libraries of custom ops")


def _size(size: int) -> int:
    if not isinstance(size, int | np.integer) or size < 0:
        raise lg.ArgumentError(f"a free dimension is overridden by a size, not by {size!r}")
    return int(size)


def warn_ignored(what: str) -> None:
    """For a setting whose effect the caller would miss, though the results do not depend on it."""
    warnings.warn(f"legato ignores {what}", RuntimeWarning, stacklevel=5)


def config_entry(options: Any, key: str) -> str:
    """That of either kind of `SessionOptions`, or "" if there is none."""
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return ""


def check(options: Any) -> None:
    """Warn of what cannot be honoured, in our `SessionOptions` or in ONNX Runtime's."""
    if not hasattr(options, "get_session_config_entry"):
        raise lg.DTypeError(f"sess_options must be a SessionOptions, not {type(options).__name__}")
    if options.optimized_model_filepath:
        warn_ignored("optimized_model_filepath; use legato.onnx.load(model).save(path)")
    if options.enable_profiling:
        warn_ignored("enable_profiling; use legato.onnx.load(model).profile(inputs)")
    for key, off in IGNORED_ENTRIES.items():
        if (value := config_entry(options, key)) not in ("", off):
            warn_ignored(f"the config entry {key} = {value!r}")


def overridden(model: onnx.ModelProto, options: SessionOptions) -> onnx.ModelProto:
    """`model`, or a copy with the sizes and the initializers that `options` give it."""
    if not (options._by_name or options._by_denotation or options._initializers):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    ports = (*copy.graph.input, *copy.graph.output)
    for axis in (axis for port in ports for axis in port.type.tensor_type.shape.dim):
        found = (
            options._by_name.get(axis.dim_param),
            options._by_denotation.get(axis.denotation.lower()),
        )
        wanted = {size for size in found if size is not None}
        if wanted and axis.HasField("dim_value") and axis.dim_value >= 0:
            wanted.add(axis.dim_value)
        if len(wanted) > 1:
            raise lg.ArgumentError(
                f"the axis {axis.denotation} is given the sizes {sorted(wanted)}"
            )
        for size in wanted:
            axis.dim_value = size
    for tensor in (x for x in copy.graph.initializer if x.name in options._initializers):
        given = onnx.numpy_helper.from_array(
            options._initializers[tensor.name].numpy(), tensor.name
        )
        if (given.data_type, given.dims) != (tensor.data_type, tensor.dims):
            raise lg.ArgumentError(f"the initializer {tensor.name!r} has another dtype or shape")
        tensor.CopyFrom(given)
    return copy
