"""ONNX's own node tests, at its tolerances, through `legato.onnx.backend`."""

import fnmatch
import functools
import tomllib
import warnings
from pathlib import Path

import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from legato.onnx import backend

FAILURES = tomllib.loads(Path(__file__).with_name("failures.toml").read_text())["failures"]
PARTS = 32
TYPES = {
    getattr(onnx.TensorProto, name)
    for name in (
        *("BOOL", "BFLOAT16", "FLOAT16", "FLOAT", "DOUBLE", "COMPLEX64", "COMPLEX128"),
        *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    )
}


def is_for_a_compiler(graph):
    """Whether it has no classical machine learning, training or decoding of images."""
    return all(
        node.domain in ("", "ai.onnx.preview")
        and node.op_type != "ImageDecoder"
        and all(is_for_a_compiler(x.g) for x in node.attribute if x.HasField("g"))
        for node in graph.node
    )


@functools.cache
def cases():
    """Those whose inputs and outputs are all tensors of legato's dtypes."""
    with warnings.catch_warnings(action="ignore"):
        every = load_model_tests(kind="node")
    return [
        case
        for case in every
        if is_for_a_compiler(graph := case.model.graph)
        and all(x.type.tensor_type.elem_type in TYPES for x in (*graph.input, *graph.output))
    ]


def entry_for(case):
    name = case.name.removeprefix("test_")
    return next((x for x in FAILURES if any(fnmatch.fnmatch(name, p) for p in x["cases"])), None)


def failure_of(case, device):
    try:
        model = backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            wanted = list(map(backend._plain, outputs))
            Runner.assert_similar_outputs(wanted, model.run(inputs), case.rtol, case.atol)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return None


def test_the_list_of_failures_is_short_and_has_nothing_stale():
    assert (onnx.__version__, len(cases())) == ("1.24.0", 1989)
    assert sum(entry_for(case) is None for case in cases()) >= 1850
    names = [case.name.removeprefix("test_") for case in cases()]
    assert all(fnmatch.filter(names, pattern) for x in FAILURES for pattern in x["cases"])


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.sampled(8)
def test_every_case_passes_but_those_listed(compiled_device, part, record_property):
    surprises, passed, size = {}, 0, -(-len(cases()) // PARTS)
    for case in cases()[part * size :][:size]:
        failure, entry = failure_of(case, compiled_device), entry_for(case)
        passed += not failure
        by_rounding = entry and entry.get("rounding")
        if by_rounding and (not failure or "Not equal to tolerance" in failure):
            continue
        if by_rounding or bool(failure) != bool(entry):
            surprises[case.name] = failure or "it passes now"
    record_property("passed", passed)
    assert not surprises, "\n".join(f"{name}: {text}" for name, text in surprises.items())
