"""Chains of convolutions: their layout, and what is derived from their weights."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from legato import nn
from tests.support import assert_close, kernel_names, normal


def parameters(dtype):
    def unit(outputs, inputs, side, seed):
        weight = normal(outputs, inputs, side, side, seed=seed) / (inputs * side * side) ** 0.5
        mean, variance, gain, shift = normal(4, outputs, seed=seed)
        return [x.astype(dtype) for x in (weight, mean, abs(variance) + 0.5, gain, shift)]

    return [unit(24, 3, 5, 0), unit(24, 24, 3, 1), unit(24, 24, 1, 2), unit(40, 24, 3, 3)]


def network(nn, units, x):
    def unit(n, x):
        weight, *statistics = units[n]
        return nn.batch_norm(nn.conv2d(x, weight, padding=weight.shape[-1] // 2), *statistics)

    x = nn.max_pool2d(nn.relu(unit(0, x)), 3, 2, 1)
    for _ in range(2):
        x = nn.relu(x + unit(2, nn.relu(unit(1, x))))
    return unit(3, x)


@pytest.mark.parametrize("dtype", [lg.float16, lg.float32])
def test_a_chain_with_folded_norms_is_pytorchs(compiled_device, dtype):
    units, x = parameters(dtype), normal(2, 3, 19, 22, dtype=dtype)
    wanted = network(F, *lg.tree.map(lambda a: torch.tensor(a.astype("f8")), (units, x)))
    held = lg.tree.map(lg.asarray, units)
    for found in (
        lg.jit(lambda x: network(nn, held, x))(x),
        lg.jit(lambda *arrays: network(nn, *arrays))(units, x),
    ):
        assert_close(found, wanted.numpy().astype(dtype))


def test_a_chain_transposes_only_its_input_and_prepares_its_weights_once():
    units, spec = parameters(lg.float16), lg.Spec((2, 3, 64, 64), lg.float16)
    report = lg.jit(lambda x: network(nn, units, x)).compile(spec, target="sm_90").explain()
    names = [kernel.name for kernel in report.kernels]
    assert names[1:] == ["conv_fprop", "column_reduce", *["conv_fprop"] * 5]
    assert not any("rsqrt" in kernel.ops for kernel in report.kernels)


def conformer_convolution(nn, x, first, bias, gain, second):
    """From and to [batch, time, channels]."""
    y = nn.glu(nn.conv1d(x.mT, first, bias, padding=1), 1)
    y = nn.silu(nn.group_norm(y[:, :, 1:], 4, gain))
    return nn.conv1d(y, second, padding=1).mT


def test_cotangents_keep_channels_last_through_gates_slices_and_norms(compiled_device):
    def gradients(cotangent, *arrays):
        return lg.vjp(lambda *xs: conformer_convolution(nn, *xs), *arrays)[1](cotangent)

    weights = normal(64, 32, 3) / 8, normal(64), normal(32), normal(32, 32, 3) / 8
    cotangent, *arrays = normal(3, 99, 32), normal(3, 100, 32), *weights
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    wanted = torch.autograd.grad(
        conformer_convolution(F, *tensors), tensors, torch.tensor(cotangent).double()
    )
    assert_close(lg.jit(gradients)(cotangent, *arrays), tuple(x.float().numpy() for x in wanted))
    report = lg.jit(gradients).compile(cotangent, *arrays, target="sm_90").explain()
    assert all(k.nbytes < 2 * cotangent.nbytes for k in report.kernels if k.name == "transpose")


def test_a_convolution_never_stores_its_columns_in_either_direction():
    def gradients(x, w):
        return lg.grad(lambda x, w: (nn.conv1d(x, w) ** 2).sum(), (0, 1))(x, w)

    specs = lg.Spec((4, 32, 100_000)), lg.Spec((32, 32, 15))
    report = lg.jit(gradients).compile(*specs, target="sm_86").explain()
    assert report.arena_bytes < 4 * (4 * 32 * 100_000 * 4)
    assert "cublaslt" in kernel_names(gradients, *specs, target="sm_75")


@pytest.mark.parametrize("lent", [False, True])
def test_weights_that_another_library_can_change_are_read_at_each_call(compiled_device, lent):
    if compiled_device != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    tensor = torch.ones(8, 8, 3, device=compiled_device)
    weight, ones = (lg.asarray if lent else lg.from_dlpack)(tensor), np.ones(8, np.float32)
    f = lg.jit(lambda x: nn.batch_norm(nn.conv1d(x, weight), ones * 0, ones, eps=0))
    x = np.ones((1, 8, 3), np.float32)
    assert f(x).tolist() == [[[24]] * 8]
    tensor = torch.from_dlpack(weight) if lent else tensor
    tensor *= 2
    assert tensor.sum().item() == 384
    assert f(x).tolist() == [[[48]] * 8]


def test_a_norm_does_not_push_float16_weights_out_of_range(compiled_device):
    weight, x = lg.ones((8, 8, 1), lg.float16), np.full((1, 8, 4), 2**-10, np.float16)
    mean, variance = lg.zeros(8), lg.full(8, 2.0**-40)
    f = lg.jit(lambda x: nn.batch_norm(nn.conv1d(x, weight), mean, variance, eps=0))
    assert_close(f(x), np.full((1, 8, 4), 8192, np.float16))


def test_a_filter_over_one_channel_makes_no_padded_copy():
    assert kernel_names(nn.conv2d, lg.Spec((8, 1, 99, 99)), lg.Spec((1, 1, 5, 5))) == [
        "conv_direct"
    ]


def test_batch_norms_whose_statistics_are_arguments_share_a_few_launches(compiled_device):
    def network(x, layers):
        for n, (weight, vectors) in enumerate(layers):
            x = nn.batch_norm(nn.conv1d(x, weight), *vectors[: 2 + n % 3], eps=0.1 * n)
        return x

    widths = [8 + 8 * (n % 2) for n in range(17)]
    layers = [
        (normal(b, a, 1, seed=n) / 3, [1 + normal(b, seed=n + k) ** 2 / 4 for k in range(4)])
        for n, (a, b) in enumerate(itertools.pairwise(widths))
    ]
    x = normal(2, 8, 40)
    assert_close(lg.jit(network)(x, layers), lg.jit(network, device="reference")(x, layers), 1e-4)
    kernels = lg.jit(network).compile(x, layers, target="sm_90").explain().kernels
    assert sum("rsqrt" in kernel.ops for kernel in kernels) == 2
