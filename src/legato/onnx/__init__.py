"""Running ONNX models."""

import importlib.util

import legato as lg

if importlib.util.find_spec("onnx") is None:
    raise lg.DependencyError(
        'ONNX models need the package onnx; install legato with its extra "onnx"'
    )

from legato.extend import NodeCheck
from legato.onnx import backend
from legato.onnx.checking import check
from legato.onnx.model import Model, load
from legato.onnx.session.binding import IOBinding
from legato.onnx.session.environment import (
    disable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from legato.onnx.session.inference import InferenceSession, ModelMetadata, NodeArg
from legato.onnx.session.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from legato.onnx.session.providers import get_all_providers, get_available_providers, get_device
from legato.onnx.session.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "Model",
    "ModelMetadata",
    "NodeArg",
    "NodeCheck",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "backend",
    "check",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "load",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
__version__ = lg.__version__
