"""Small ONNX models written as text, and what ONNX Runtime makes of them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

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


class Constant:
    """Marks an operand of `compare_node` as an initializer."""

    def __init__(self, value):
        self.value = np.asarray(value)


def node_model(op, operands, outputs=1, opset=21, dynamic=False, **attributes):
    """A model of one node, and its feed. None is an operand that is left out.

    `dynamic` is for the first operand's last axis, or it maps lengths to the names of such axes.
    """
    domain, _, op = op.rpartition(".")
    axes = dynamic if isinstance(dynamic, dict) else {}
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    named = {name: x for name, x in zip(names, operands, strict=True) if name}
    feed = {name: np.asarray(x) for name, x in named.items() if not isinstance(x, Constant)}
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [*x.shape[:-1], "n"]
            if dynamic is True and name == "x0"
            else [axes.get(n, n) for n in x.shape],
        )
        for name, x in feed.items()
    ]
    results = [f"y{n}" for n in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        "g",
        inputs,
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(x.value, name) for name, x in named.items() if name not in feed],
    )
    opsets = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, 1)] * bool(domain)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def assert_same(loaded, session, feed, tolerance=1e-5):
    """Element by element, with NaN and infinities in the same places."""
    for ours, theirs in zip(lg.tree.leaves(loaded(**feed)), session.run(None, feed), strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs, tolerance, tolerance, strict=True)


def compare_node(op, *operands, device="reference", **options):
    model, feed = node_model(op, operands, **options)
    assert_same(legato.onnx.load(model, device), peer(model), feed)
