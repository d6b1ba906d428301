"""Every sample of every op, on every backend, against the reference."""

import numpy as np
import pytest

import legato as lg
from legato.ir.verifier import verify
from legato.ops.core.apply import expansion_graph
from legato.ops.core.definition import FREE, REGISTRY
from tests.support import assert_close

OPS = pytest.mark.parametrize("op", REGISTRY.values(), ids=REGISTRY)


def draw(given, rng, free=FREE):
    shape = [free if size == FREE else size for size in given.shape]
    if given.dtype == lg.bool:
        return np.asarray(rng.random(shape) < 0.5)
    if given.dtype.kind in "iu":
        low = max(int(given.low), np.iinfo(given.dtype).min)
        return np.asarray(rng.integers(low, int(given.high), shape, given.dtype, endpoint=True))
    real, imag = rng.uniform(given.low, given.high, (2, *shape))
    return np.asarray(real + 1j * imag if given.dtype.kind == "c" else real).astype(given.dtype)


def inputs_of(op, free=FREE):
    rng = np.random.default_rng(0)
    return [[draw(given, rng, free) for given in sample.inputs] for sample in op.samples]


def dynamic_specs(op):
    return [
        [
            lg.Spec(["n" if size == FREE else size for size in x.shape], x.dtype)
            for x in sample.inputs
        ]
        for sample in op.samples
    ]


def all_samples(op):
    """One function that runs all the op's samples, so that their kernels compile side by side."""
    return lambda inputs: [s.function(*x) for s, x in zip(op.samples, inputs, strict=True)]


def expected(op, inputs):
    return lg.jit(all_samples(op), device="reference")(inputs)


def ops_in(graph):
    for node in graph.all_nodes():
        yield node.op
        if node.op.expansion and not hasattr(node.op, "infer"):
            yield from ops_in(expansion_graph(node.op, [x.type for x in node.inputs], node.params))


@OPS
def test_the_samples_use_the_op_and_trace_to_a_valid_graph(op):
    graph = lg.jit(all_samples(op), device="reference").compile(dynamic_specs(op))._traced.graph
    verify(graph)
    assert op in set(ops_in(graph))


@OPS
@pytest.mark.sampled(2)
def test_jit_agrees_with_the_reference(op, compiled_device):
    inputs = inputs_of(op)
    assert_close(lg.jit(all_samples(op))(inputs), expected(op, inputs))


@OPS
@pytest.mark.sampled(12)
def test_one_program_with_a_dynamic_axis_agrees_at_each_length(op, device):
    program = lg.jit(all_samples(op)).compile(dynamic_specs(op))
    for free in (FREE, 16, 33):
        inputs = inputs_of(op, free)
        assert_close(program(inputs), expected(op, inputs))


@OPS
@pytest.mark.sampled(12)
def test_eager_evaluation_agrees_with_the_reference(op, device):
    inputs = inputs_of(op)
    # Each eager op compiles on its own, so of many samples only every third runs.
    step = 3 if len(op.samples) > 8 else 1
    for sample, arrays, wanted in list(zip(op.samples, inputs, expected(op, inputs), strict=True))[
        ::step
    ]:
        assert_close(sample.function(*map(lg.asarray, arrays)), wanted)
