"""Deep programs: work in proportion to their length, and no recursion along it."""

import cProfile
import pstats

import numpy as np
import pytest

import legato as lg
from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.target import Target
from legato.compiler.memory.arena import lay_out
from legato.compiler.pipeline import build_plan

LAYERS = {
    "products": lambda x, w: lg.tanh(x @ w),
    "softmax": lambda x, w: lg.nn.softmax(x),
}


def stacked(layer, depth):
    def f(x, w):
        for _ in range(depth):
            x = layer(x, w)
        return x

    return f


def plan_of(function, *specs):
    graph = lg.jit(function, device="reference").compile(*specs)._traced.graph
    return build_plan(graph, CudaBackend(Target.of(90)))


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
@pytest.mark.sampled(2)
def test_ten_times_the_layers_of_a_training_step_take_under_twelve_times_the_calls(layer):
    def calls(depth):
        step, profile = (
            lg.grad(lambda x, w: stacked(layer, depth)(x, w).sum(), (0, 1)),
            cProfile.Profile(),
        )
        profile.runcall(lambda: lay_out(plan_of(step, *[lg.Spec([32, 32])] * 2), {}))
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(200) < 12 * calls(20)


def test_a_deep_graph_is_differentiated_batched_compiled_printed_and_saved(cpu, tmp_path):
    deep = stacked(lambda x, w: (x + w).T, 1200)
    f = lg.vmap(lg.value_and_grad(lambda w, x: deep(x, w).sum()), (None, 0))
    program = lg.jit(f, device="reference").compile(1.0, lg.Spec([3, 2, 2]))
    assert str(program).count("transpose") > 1200
    program.save(tmp_path / "deep.legato")
    values, gradients = lg.load(tmp_path / "deep.legato")(1.0, np.zeros((3, 2, 2), np.float32))
    assert values.tolist() == gradients.tolist() == [4800] * 3


def test_slices_of_slices_of_a_dynamic_axis_keep_a_short_size(cpu):
    f = lg.jit(stacked(lambda x, w: x[1:][:-1], 300), dynamic={"x": {0: "n"}}, device="reference")
    halved = lg.jit(
        stacked(lambda x, w: x[::2] + 1, 30), dynamic={"x": {0: "n"}}, device="reference"
    )
    assert halved(np.arange(9), 0).tolist() == [30]
    assert [f(np.arange(n), 0).tolist() for n in (0, 599, 602)] == [[], [], [300, 301]]
