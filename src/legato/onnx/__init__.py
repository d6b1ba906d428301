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
from legato.onnx.session import InferenceSession

__all__ = ["InferenceSession", "Model", "NodeCheck", "backend", "check", "load"]
