"""`instance_norm`, `normalize`, `weight_norm` and the projected LSTM, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from legato import nn
from tests.support import assert_close, kernel_names, normal


def assert_agrees(ours, peer, *arrays, **options):
    """In value and in every gradient."""
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    wanted = peer(*tensors)
    cotangent = normal(*wanted.shape, dtype=arrays[0].dtype, seed=9)
    gradients = torch.autograd.grad(wanted, tensors, torch.tensor(cotangent))

    def run(x, rest, cotangent):
        result, pullback = lg.vjp(ours, x, *rest)
        return result, pullback(cotangent)

    found = lg.jit(run, **options)(arrays[0], arrays[1:], cotangent)
    assert_close(found, (wanted.detach(), gradients))


@pytest.mark.parametrize("shape", [(2, 3, 9), (2, 3, 4, 5)])
def test_instance_norm(device, shape):
    def call(function):
        return lambda x, w, b: function(x, weight=w, bias=b, eps=0.1)

    assert_agrees(call(nn.instance_norm), call(F.instance_norm), normal(*shape), *normal(2, 3))


def test_instance_norm_of_a_dynamic_number_of_channels(device):
    x, weight = normal(2, 3, 9), normal(3)
    ours = lg.jit(lambda x, w: nn.instance_norm(x, weight=w))
    program = ours.compile(lg.Spec([2, "c", "t"]), lg.Spec(["c"]))
    assert_close(program(x, weight), F.instance_norm(torch.tensor(x), weight=torch.tensor(weight)))


def test_instance_norm_by_running_statistics(device):
    arrays = normal(2, 3, 9), *np.abs(normal(4, 3))
    wanted = F.instance_norm(*map(torch.tensor, arrays), False)
    assert_close(nn.instance_norm(*arrays, False), wanted)


@pytest.mark.parametrize(("p", "dim"), [(2, 1), (1, -1), (3.5, (0, 2)), (np.inf, 0), (0.5, 1)])
@pytest.mark.sampled(4)
def test_normalize_and_its_gradient_with_a_zero_vector(device, p, dim):
    x = normal(3, 4, 5, dtype="f8")
    x[0] = x[:, 0] = 0
    x[1, 1:] *= 1e-3
    assert_agrees(lambda x: nn.normalize(x, p, dim, 0.1), lambda x: F.normalize(x, p, dim, 0.1), x)


@pytest.mark.parametrize(("dtype", "scale"), [("f2", 1e4), ("f4", 1e30)])
def test_normalize_neither_overflows_nor_loses_eps(device, dtype, scale):
    x = np.array([[3, 4], [0, 0]], dtype) * scale
    assert_close(nn.normalize(x), np.array([[0.6, 0.8], [0, 0]], dtype))


@pytest.mark.parametrize(
    ("dim", "shape"), [(0, (3, 1, 1)), (1, (1, 4, 1)), (2, (1, 1, 5)), (-1, ())]
)
@pytest.mark.sampled(4)
def test_weight_norm(device, dim, shape):
    v, g = normal(3, 4, 5), normal(*shape)
    peer = torch.nn.utils.parametrizations._WeightNorm(dim)
    assert_agrees(lambda v, g: nn.weight_norm(v, g, dim), lambda v, g: peer(g, v), v, g)
    flat = nn.weight_norm(v, g.squeeze(), None if dim == -1 else dim)
    assert_close(flat, peer(torch.tensor(g), torch.tensor(v)))


def test_weight_norm_adds_no_kernel_to_the_training_of_a_convolution():
    def count(weight):
        def loss(x, v, g):
            return (lg.autocast(nn.conv1d, lg.bfloat16)(x, weight(v, g), padding=3) ** 2).sum()

        specs = map(lg.Spec, [(16, 256, 800), (512, 256, 7), (512, 1, 1)])
        return len(kernel_names(lg.grad(loss, (0, 1, 2)), *specs))

    assert count(nn.weight_norm) <= count(lambda v, g: v)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_projected_lstm_of_any_length_ignores_nan_in_its_padding(device):
    torch.manual_seed(0)
    peer = torch.nn.LSTM(3, 5, batch_first=True, proj_size=2)
    *weights, w_hr = (x.detach().numpy() for x in peer.parameters())
    x = normal(2, 6, 3)
    loss = (
        peer(torch.tensor(x[:1]))[0].square().sum()
        + peer(torch.tensor(x[1:, :4]))[0].square().sum()
    )
    wanted = torch.autograd.grad(loss, list(peer.parameters()))
    x[1, 4:] = np.nan

    def ours(weights, x):
        return (nn.lstm(x, *weights[:4], w_hr=weights[4], lengths=[6, 4])[0] ** 2).sum()

    found = lg.jit(lg.value_and_grad(ours), dynamic={"x": {0: "b", 1: "t"}})((*weights, w_hr), x)
    assert_close(found, (loss.detach(), wanted))


def test_a_projected_lstm_is_one_loop_kernel():
    specs = [lg.Spec(x, lg.float16) for x in ([16, 200, 80], [2048, 80], [2048, 128], [128, 512])]
    names = kernel_names(lambda x, a, b, c: nn.lstm(x, a, b, w_hr=c), *specs)
    assert names.count("persistent_scan") == 1


X = np.ones((2, 3, 4), "f4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.instance_norm(X, np.ones(3), np.ones(3)), lg.ArgumentError, "in place"),
        (lambda: nn.instance_norm(X, use_input_stats=False), lg.ArgumentError, "running_mean"),
        (lambda: nn.instance_norm(X[0]), lg.ShapeError, "no axis after the channels"),
        (lambda: nn.instance_norm(X, weight=np.ones(4)), lg.ShapeError, "the weight"),
        (lambda: nn.normalize(np.ones(3)), lg.AxisError, "normalize: axis 1"),
        (lambda: nn.weight_norm(X, np.ones((1, 3, 1))), lg.ShapeError, r"shape \[2, 1, 1\]"),
        (lambda: nn.weight_norm(X, 1.0, 3), lg.AxisError, "weight_norm: axis 3"),
        (
            lambda: nn.lstm(X, np.ones((12, 4)), np.ones((12, 3)), w_hr=np.ones((2, 3))),
            lg.ShapeError,
            r"w_hh must have shape \[12, 2\]",
        ),
    ],
)
def test_a_mistake_is_named(cpu, call, error, message):
    with pytest.raises(error, match=message):
        call()
