"""Small ONNX models written as text, and what ONNX Runtime makes of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

import legato as lg
import legato.onnx
from tests.support import normal


def model_of(text, opset=18, imports="", **weights):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{imports}]> {text}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def peer(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def relative_error(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    a, b = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
    return np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)


def assert_agrees(loaded, session, *feeds, tolerance=1e-5):
    for feed in feeds:
        for ours, theirs in zip(
            lg.tree.leaves(loaded(**feed)), session.run(None, feed), strict=True
        ):
            assert relative_error(ours, theirs) <= tolerance


def ops_of(loaded):
    """The ops that the latest program really uses."""
    return [node.op.name for node in loaded._latest()._traced.graph.pruned().all_nodes()]


def ints(*values):
    return np.array(values, np.int64)


INTS = {"i0": ints(0), "i1": ints(1), "i2": ints(2), "last": ints(-1), "far": ints(2**63 - 1)}
SCALARS = {"zero": np.int64(0), "one": np.int64(1), "half": np.float32(0.5), "yes": np.array(True)}


def compare(text, *feeds, device="reference", tolerance=1e-5, opset=18, **weights):
    used = {name: x for name, x in (INTS | SCALARS).items() if name in text}
    model = model_of(text, opset, **used, **weights)
    loaded = legato.onnx.load(model, device)
    assert_agrees(loaded, peer(model), *feeds, tolerance=tolerance)
    return loaded


def rows(*lengths, width=4):
    return [{"x": normal(n, width)} for n in lengths]
