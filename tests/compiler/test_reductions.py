"""Reductions of every layout, whole, in pieces and merged, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from legato.compiler.plan import runs
from tests.support import assert_close, kernel_names, normal


def statistics(x, axis):
    return [x.sum(axis), x.var(axis), x.max(axis)]


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((37, 499), 1, np.float16),
        ((3, 51865), 1, np.float16),
        ((2, 1200001), 1, np.float32),
        ((3001, 264), 0, np.float16),
        ((70001, 3), 0, np.float32),
        ((5, 333, 29), 1, np.float64),
        ((102, 80), 0, np.float16),
        ((8, 1000, 386), 1, np.float16),
        ((3, 750, 301), 1, np.float32),
        ((9, 16, 8001), (0, 2), np.float32),
    ],
    ids=str,
)
def test_statistics_of_any_layout(compiled_device, shape, axis, dtype):
    x = (normal(*shape) / 8 + 0.01).astype(dtype)
    wanted = [y.astype(dtype) for y in statistics(x.astype(np.float64), axis)]
    assert_close(lg.jit(lambda x: statistics(x, axis))(x), wanted)


@pytest.mark.parametrize("axis", [0, 1])
def test_one_program_reduces_and_maps_any_sizes(compiled_device, axis):
    def f(x):
        return x.sum(axis), x - x.sum(axis, keepdims=True), x * 2

    program = lg.jit(f).compile(lg.Spec(["rows", "columns"], lg.int32))
    for shape in [(0, 5), (5, 0), (1, 1), (3, 7), (5, 131), (64, 256), (3, 9001), (9001, 3)]:
        x = (normal(*shape) * 99).astype(np.int32)
        assert [y.tolist() for y in program(x)] == [y.tolist() for y in f(x)], shape


def test_a_variance_in_pieces_keeps_its_digits_beside_a_large_mean(compiled_device):
    x = normal(1 << 21) + 1e4
    x[:1000] += 100
    assert_close(lg.var(x), np.float32(x.astype(np.float64).var()))
    assert len(kernel_names(lg.var, x)) == 2


def test_squared_distances_from_a_maximum_survive_infinite_and_huge_elements(compiled_device):
    def f(x):
        distance = x - x.max()
        return (distance * distance).sum()

    x, program = np.full(1 << 21, 1e36, np.float32), lg.jit(f)
    assert program(x) == 0
    x[7] = -np.inf
    assert program(x) == np.inf


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_pieces_keep_ties_infinities_and_nan(compiled_device, dtype):
    def f(x):
        return x.argmax(1), x.argmin(1), lg.nn.softmax(x)

    x = normal(4, 1500001, dtype=dtype)
    x[0, [70000, 900000]], x[0, :60000] = 19, -np.inf
    x[1, [800000, 1400000]], x[2], x[3, -1] = np.nan, -np.inf, np.inf
    weights = F.softmax(torch.tensor(x, dtype=torch.float64), 1).numpy().astype(dtype)
    assert_close(lg.jit(f)(x), (x.argmax(1), x.argmin(1), weights))


def gradients(function, cotangent, *arrays):
    return lg.vjp(lambda *xs: function(lg.nn, *xs), *arrays)[1](cotangent)


def torch_gradients(function, cotangent, *arrays):
    tensors = [torch.tensor(x.astype("f8"), requires_grad=True) for x in arrays]
    cotangent = torch.tensor(cotangent.astype("f8"))
    found = torch.autograd.grad(function(F, *tensors), tensors, cotangent)
    return tuple(y.numpy().astype(x.dtype) for x, y in zip(arrays, found, strict=True))


def layer_norm(nn, x, w, b):
    return nn.layer_norm(x, x.shape[-1:], w, b)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((7, 501, 768), np.float16),
        ((35000, 77), np.float32),
        ((1300, 2056), np.float32),
        ((2301, 1152), lg.bfloat16),
    ],
    ids=str,
)
def test_the_gradients_of_a_norm_read_its_rows_once(compiled_device, shape, dtype):
    x, cotangent = (normal(*shape, dtype=dtype, seed=n) for n in range(2))
    arrays = cotangent, x, *(normal(shape[-1], dtype=dtype, seed=n) for n in range(2))
    function = lambda *xs: gradients(layer_norm, *xs)  # noqa: E731
    assert_close(lg.jit(function)(*arrays), torch_gradients(layer_norm, *arrays))
    assert kernel_names(function, *arrays) == ["row_reduce", "column_reduce"]


def test_a_reduction_with_column_sums_joins_an_earlier_one(compiled_device):
    def f(x, y):
        return y.sum(1), x.max(1), (x * y).sum(0)

    x, y = (np.round(normal(4096, 1024, seed=n)) for n in range(2))
    assert_close(lg.jit(f)(x, y), f(x, y), tolerance=0)
    (plan,) = lg.jit(f).compile(x, y, target="sm_90")._target_plans
    host, _ = (run.job.work for run in runs(plan.steps))
    assert len(host.column_sums()) == 1


def test_a_result_that_is_given_twice_needs_no_copy(compiled_device):
    def f(x):
        return [x - x.max(1, keepdims=True)] * 2

    x = normal(70, 300)
    first, second = lg.jit(f)(x)
    assert_close([first, second], f(x), tolerance=0)
    assert kernel_names(f, x) == ["row_reduce"]


@pytest.mark.parametrize("groups", [1, 64])
def test_a_norm_of_channels_that_come_last(compiled_device, groups):
    def norm(nn, x, w, b):
        return nn.group_norm(x.mT, groups, w, b).mT

    arrays = normal(2, 4999, 64), normal(2, 4999, 64, seed=1), normal(64), normal(64, seed=1)
    found = lg.jit(lambda *xs: gradients(norm, *xs))(*arrays)
    assert_close(found, torch_gradients(norm, *arrays))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_operands_and_results_that_lie_across_a_reduction(compiled_device, dtype):
    def f(x, y):
        both = x + y.T
        return both, (both - both.max(1, keepdims=True)).T, (x * y.T).max(0)

    x, y = normal(1001, 600, dtype=dtype), normal(600, 1001, dtype=dtype)
    assert_close(lg.jit(f)(x, y), f(x, y), tolerance=0)
    assert "transpose" in kernel_names(f, x, y)


@pytest.mark.parametrize("shape", [(70001,), (300, 333), (3, 2, 20001)], ids=str)
def test_a_map_over_odd_rows(compiled_device, shape):
    x, scale = normal(*shape, dtype=np.float16), normal(*shape[:-1], 1, dtype=np.float16)
    assert_close(lg.jit(lambda x, y: (x * y, x > y))(x, scale), (x * scale, x > scale), tolerance=0)
