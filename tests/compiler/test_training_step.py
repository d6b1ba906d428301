"""The plan of a step that ends in an optimizer, for a model with convolutions and linear layers."""

import numpy as np
import pytest
import torch

import legato as lg

WIDTH, LAYERS, RATE = 512, 3, 0.1
SHAPES = {"conv": (WIDTH, WIDTH, 3)} | {
    f"{name}{n}": shape
    for n in range(LAYERS)
    for name, shape in (("weight", (WIDTH, WIDTH)), ("bias", (WIDTH,)), ("gain", (WIDTH,)))
}


def loss(nn, weights, x):
    x = nn.conv1d(x, weights["conv"], padding=1).mT
    for n in range(LAYERS):
        normed = nn.layer_norm(x, (WIDTH,), weights[f"gain{n}"])
        x = x + nn.silu(nn.linear(normed, weights[f"weight{n}"], weights[f"bias{n}"]))
    return (x * x).mean()


def make_step(optimizer):
    @lg.jit(donate_argnames=["weights", "state"])
    def step(weights, state, x):
        gradients = lg.grad(lg.autocast(lambda w: loss(lg.nn, w, x), lg.bfloat16))(weights)
        updates, state = optimizer.update(gradients, state, weights)
        return lg.optim.apply_updates(weights, updates), state

    return step


def plan(optimizer):
    weights = {name: lg.zeros(shape) for name, shape in SHAPES.items()}
    given = lg.tree.map(lambda x: lg.Spec(x.shape, x.dtype), (weights, optimizer.init(weights)))
    batch = lg.Spec([16, WIDTH, 512])
    return make_step(optimizer).compile(*given, batch, target="sm_90").explain().kernels


@pytest.fixture(scope="module")
def kernels():
    return plan(lg.optim.adamw(RATE))


@pytest.mark.parametrize("clips", [False, True])
def test_a_weight_and_its_moments_are_updated_by_one_kernel(kernels, clips):
    if clips:
        kernels = plan(lg.optim.chain(lg.optim.clip_by_global_norm(1.0), lg.optim.adamw(RATE)))
    first = next(n for n, x in enumerate(kernels) if "expm1" in x.ops)
    large = [x for x in kernels[first:] if x.nbytes >= 4 * WIDTH**2 and "sum" not in x.ops]
    assert all("sqrt" in x.ops for x in large)
    assert len(large) == LAYERS + 1
    assert [x.name for x in large].count("map") >= LAYERS


def test_a_bias_s_gradient_is_summed_in_the_backward_pass(kernels):
    late = [x for x in kernels if {"sum", "sqrt"} <= set(x.ops) and x.nbytes > 4 * WIDTH**2]
    # Those of the first layer come last anyway.
    assert len(late) <= 2


def test_a_gemm_whose_epilogue_cannot_fuse_is_the_library_s(kernels):
    assert not [x for x in kernels if x.ops == ("fused_gemm",)]


def test_the_update_of_a_state_does_not_store_a_gemm_s_result_again():
    @lg.jit(donate_argnames=["state"])
    def step(state, x, weight):
        y = x @ weight
        return state + lg.maximum(y, 0), y

    rows, weight = (lg.Spec([n, WIDTH], lg.bfloat16) for n in (200, WIDTH))
    gemm, update = step.compile(rows, rows, weight, target="sm_90").explain().kernels
    assert (gemm.name, update.nbytes) == ("gemm", 3 * 200 * WIDTH * 2)


def test_the_step_is_pytorch_s(compiled_device):
    random = np.random.default_rng(0)
    weights = {k: random.standard_normal(x, np.float32) / 30 for k, x in SHAPES.items()}
    x = random.standard_normal((16 if compiled_device != "cpu" else 2, WIDTH, 512), np.float32)
    tensors = {name: torch.tensor(w, requires_grad=True) for name, w in weights.items()}
    loss(torch.nn.functional, tensors, torch.tensor(x)).backward()

    optimizer, given = lg.optim.sgd(RATE, momentum=0.9), lg.tree.map(lg.asarray, weights)
    found, _ = make_step(optimizer)(given, optimizer.init(given), x)
    for name, tensor in tensors.items():
        wanted = -RATE * tensor.grad.numpy()
        error = np.asarray(found[name]) - weights[name] - wanted
        assert np.linalg.norm(error) < 0.02 * np.linalg.norm(wanted), name
