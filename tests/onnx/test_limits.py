"""What an ONNX file may ask for."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import legato as lg
import legato.onnx
from legato.onnx import limits
from tests.onnx import oversized
from tests.onnx.support import ints, model_of
from tests.support import ROOT


def test_under_a_memory_cap_each_oversized_model_is_refused_and_each_large_one_runs():
    done = subprocess.run(
        [sys.executable, "-m", "tests.onnx.oversized"],
        cwd=ROOT,
        # Each thread reserves address space, which the cap counts.
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    outcomes, allowed = json.loads(done.stdout), oversized.allowed()
    assert {name: outcomes.pop(name) for name in allowed} == dict.fromkeys(allowed, "ran")
    assert outcomes.keys() == oversized.refused().keys()
    reasons = ("beyond the limit of", "does not fit its type", "calls itself")
    for name, message in outcomes.items():
        assert "\n" not in message and any(x in message for x in reasons), (name, message)


def test_a_tensor_that_the_host_cannot_hold_is_named_as_the_cause(monkeypatch):
    def refuse(*args):
        raise MemoryError

    model = oversized.sparse([2**31])
    monkeypatch.setattr(np, "zeros", refuse)
    with pytest.raises(lg.OutOfMemoryError, match="too little memory for its tensors"):
        legato.onnx.load(model)


@pytest.mark.parametrize("length", [1, "k"])
def test_a_size_that_a_call_gives_has_the_same_limit(compiled_device, length):
    text = f"""g (int64[{length}] x) => (y) {{
        size = ReduceSum(x)   c = ConstantOfShape(size)   y = ReduceSum(c)
    }}"""
    model = legato.onnx.load(model_of(text))
    with pytest.raises(lg.Error, match="beyond the limit of 34,359,738,368 elements"):
        model(ints(10**12))
    assert model(ints(3)).tolist() == [0]


def test_external_data_is_not_read_over_and_over(tmp_path):
    model = model_of("g (float x) => (x) {}")
    np.zeros(1000, np.float32).tofile(tmp_path / "data")
    for n in range(17):
        tensor = model.graph.initializer.add(name=f"w{n}", dims=[1000], data_type=1)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="data")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(lg.FileError, match="beyond the limit of 16 "):
        legato.onnx.load(tmp_path / "m.onnx")


def test_the_docs_state_every_limit():
    page = (ROOT / "docs" / "onnx.md").read_text()
    for limit in (x for x in vars(limits).values() if isinstance(x, limits.Limit)):
        assert f"| {limit.what[0].upper()}{limit.what[1:]} | {limit.most:,} |" in page
