"""Training the examples' models, against PyTorch."""

import re

import numpy as np
import optree
import pytest
import torch

import legato as lg
from benchmarks.models import training_peer
from examples import gpt
from tests.support import ROOT, assert_close, run_python

TINY = gpt.Size(layers=2, width=128, batch=4, context=32)


def start(size):
    with lg.default_device("reference"):
        parameters = lg.tree.map(np.asarray, gpt.initial_parameters(lg.random.key(0), size))
    return parameters, gpt.batches(gpt.python_manual(), size)


def specs(size):
    shapes = lg.jit(gpt.initial_parameters, "size").compile(
        lg.Spec([2], lg.uint32), size, target="sm_90"
    )
    leaves = [lg.Spec(x.type.shape) for x in shapes._traced.graph.outputs]
    return shapes._traced.results.unflatten(leaves)


def test_twenty_adamw_steps_follow_pytorch(compiled_device):
    parameters, batches = start(TINY)
    tensors = training_peer.as_tensors(parameters, "cpu")
    peer = torch.optim.AdamW(optree.tree_leaves(tensors), 1e-3, weight_decay=0.1)
    optimizer = lg.optim.adamw(1e-3, weight_decay=0.1)
    step, state = gpt.make_step(gpt.loss, optimizer, lg.float32), optimizer.init(parameters)
    ours, theirs = [], []
    for _, text in zip(range(20), batches, strict=False):
        parameters, state, value = step(parameters, state, text)
        peer.zero_grad()
        wanted = training_peer.loss(tensors, torch.tensor(text))
        wanted.backward()
        peer.step()
        ours.append(value.item())
        theirs.append(wanted.item())
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
    assert ours[-1] < 0.7 * ours[0]


def test_gradients_under_autocast_are_near_those_in_float32(compiled_device):
    parameters, batches = start(TINY)
    text = next(batches)
    wide, narrow = (
        lg.jit(lg.grad(lg.autocast(gpt.loss, t)))(parameters, text)
        for t in (lg.float32, lg.bfloat16)
    )
    assert_close(narrow, wide, 0.05)
    assert not np.array_equal(narrow["tokens"], wide["tokens"])


def test_two_runs_give_the_same_bits(gpu):
    def run():
        parameters, batches = start(gpt.Size())
        optimizer = lg.optim.chain(lg.optim.clip_by_global_norm(1.0), lg.optim.adamw(1e-3))
        step, state = gpt.make_step(gpt.loss, optimizer, lg.bfloat16), optimizer.init(parameters)
        for _ in range(10):
            parameters, state, value = step(parameters, state, next(batches))
        return [np.asarray(x).tobytes() for x in lg.tree.leaves((parameters, state, value))]

    assert run() == run()


def test_a_step_is_one_program_that_updates_in_place():
    parameters, optimizer = specs(gpt.Size(layers=1)), lg.optim.adamw(1e-3)
    state = optimizer.init(lg.tree.map(lambda x: lg.zeros(x.shape, device="reference"), parameters))
    state = lg.tree.map(lambda x: lg.Spec(x.shape, x.dtype), state)
    step = gpt.make_step(gpt.loss, optimizer, lg.bfloat16)
    program = step.compile(parameters, state, lg.Spec((16, 257), lg.uint8), target="sm_90")
    report, (plan,) = program.explain(), program._target_plans
    assert report.host_syncs == 0
    assert not [k for k in report.kernels if k.ops == ("copy",) or k.name == "transpose"]
    assert plan.outputs[:-1] == plan.inputs[:-1]
    # Three norms, softmax and the loss, each way, and the loss's mean.
    assert sum(k.name == "row_reduce" for k in report.kernels) == 11


def losses(output):
    return [float(x) for x in re.findall(r"loss (\S+)", output)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_examples_train(device, tmp_path):
    base, adapters = tmp_path / "base.safetensors", tmp_path / "adapters.safetensors"
    for script, options, drop in (
        ("gpt.py", ["--save", base], 1.5),
        ("lora.py", ["--base", base, "--save", adapters], 0.5),
    ):
        done = run_python(ROOT / "examples" / script, "--steps", 40, *options, LEGATO_DEVICE=device)
        assert done.returncode == 0, done.stderr
        assert losses(done.stdout)[-1] < losses(done.stdout)[0] - drop
    assert np.asarray(lg.load_arrays(adapters, device="cpu")[0]["qkv"][0]).any()
