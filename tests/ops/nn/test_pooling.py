"""Pooling, against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.support import assert_close, kernel_names, normal


def with_gradient(function, x):
    """The results of `function(nn, x)`, and the gradient of a weighted sum of the first."""
    results = lg.tree.leaves(function(lg.nn, x))
    y, pullback = lg.vjp(lambda x: lg.tree.leaves(function(lg.nn, x))[0], x)
    weights = lg.arange(y.size).reshape(y.shape) % 7 - 2
    return [*results, *pullback(weights.astype(y.dtype))]


def pytorchs(function, x):
    x = torch.tensor(x, requires_grad=True)
    y, *indices = lg.tree.leaves(function(F, x))
    y.backward((torch.arange(y.numel()).reshape(y.shape) % 7 - 2).to(y.dtype))
    return [y.detach(), *indices, x.grad]


def check(cases, tolerance=None):
    """Compare pairs of a function and its input with PyTorch, as one program."""
    functions, inputs = zip(*cases, strict=True)
    found = lg.jit(lambda xs: list(map(with_gradient, functions, xs)))(inputs)
    assert_close(found, list(map(pytorchs, functions, inputs)), tolerance)


def call(name, *args, **options):
    return lambda nn, x: getattr(nn, name)(x, *args, **options)


def tied(*shape):
    return np.maximum(normal(*shape).round(), 0)


def test_values_indices_and_gradients_are_pytorchs(device):
    check(
        [
            (call("max_pool1d", 3, 2, 1, 2, True, True), tied(3, 12)),
            (call("max_pool2d", 3, 2, 1, return_indices=True), tied(2, 3, 9, 8)),
            (call("max_pool3d", (2, 1, 3), ceil_mode=True), tied(2, 5, 3, 7)),
            (call("avg_pool1d", 4, 3, 2, True), normal(2, 3, 11)),
            (call("avg_pool2d", (3, 2), (2, 1), 1, True, False), normal(3, 8, 5)),
            (call("avg_pool3d", 2, divisor_override=3), normal(1, 2, 4, 5, 3)),
            (call("adaptive_max_pool2d", (3, 7), True), tied(2, 3, 8, 5)),
            (call("adaptive_max_pool3d", (None, 2, 3), True), tied(2, 3, 4, 5)),
            (call("adaptive_avg_pool2d", (5, None)), normal(3, 13, 4)),
            (call("adaptive_avg_pool3d", 2), normal(1, 2, 4, 6, 2)),
        ]
    )


def test_ragged_windows_and_bins_are_pytorchs():
    cases = []
    for length, (size, padding), stride, ceil in itertools.product(
        (5, 6), ((1, 0), (2, 1), (3, 0), (5, 2)), (1, 2, 4), (False, True)
    ):
        x = tied(1, 2, length)
        cases.append((call("max_pool1d", size, stride, padding, 1 + padding % 2, ceil, True), x))
        cases += [(call("avg_pool1d", size, stride, padding, ceil, p), x) for p in (False, True)]
    for length, count in itertools.product((1, 4, 7, 10), (1, 3, 4, 9)):
        cases.append((call("adaptive_max_pool1d", count, True), tied(2, length)))
        cases.append((call("adaptive_avg_pool1d", count), normal(2, length)))
    with lg.default_device("reference"):
        check(cases)


def test_nan_wins_and_padding_never_does(device):
    x = np.array([[[-np.inf] * 3 + [1, np.nan, np.nan, 2, np.inf, 0, 0, 1]]], np.float32)
    calls = call("max_pool1d", 3, 2, 1, return_indices=True), call("adaptive_max_pool1d", 4, True)
    check([(function, x) for function in (*calls, call("adaptive_avg_pool1d", 4))])


def test_one_program_serves_any_batch_and_length(device):
    functions = [
        call("max_pool1d", 3, 2, 1, ceil_mode=True, return_indices=True),
        call("avg_pool1d", 3, 2, 1, True, False),
        call("adaptive_max_pool1d", 4),
        lambda nn, x: nn.adaptive_avg_pool1d(x, x.shape[2] // 3 + 1),
    ]
    program = lg.jit(lambda x: [with_gradient(f, x) for f in functions]).compile(
        lg.Spec(("batch", 2, "length"), lg.float32)
    )
    for batch, length in ((2, 1), (1, 8), (3, 37), (0, 5)):
        x = tied(batch, 2, length)
        assert_close(program(x), [pytorchs(f, x) for f in functions])
    with pytest.raises(lg.Error, match="a pooled axis is empty"):
        program(tied(1, 2, 0))


def test_16_bit_floats_are_added_in_float32_and_integers_keep_their_maxima(device):
    large, low = np.full((1, 4, 5), 60000, np.float16), np.array([[-128, -7, -9]], np.int8)
    assert_close(lg.nn.avg_pool2d(large, 4), large[:, :1, :1], 0)
    assert_close(lg.nn.max_pool1d(low, 2, padding=1), low[:, :2])


@pytest.mark.parametrize(
    "function",
    [call("max_pool2d", 3, 2, 1), call("avg_pool2d", 3, 2, 1), call("adaptive_avg_pool2d", 7)],
)
def test_pooling_is_one_reduction(function):
    x = lg.Spec(("batch", 64, 112, 112), lg.float16)
    (kernel,) = lg.jit(lambda x: function(lg.nn, x)).compile(x, target="sm_90").explain().kernels
    assert set(kernel.ops) in ({"max"}, {"cast", "sum", "divide"})


def test_no_gradient_sorts():
    def loss(x):
        pooled = lg.nn.adaptive_max_pool2d(lg.nn.max_pool2d(x, 3, 2, 1), 9)
        return lg.nn.adaptive_avg_pool2d(pooled, 4).sum()

    assert not any("sort" in name for name in kernel_names(lg.grad(loss), normal(2, 3, 40, 40)))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (call("max_pool3d", 2), "must have 4 or 5 axes"),
        (call("max_pool2d", (2, 2, 2)), "kernel_size takes one integer or 2"),
        (call("max_pool1d", 2, 0), "stride must be at least 1"),
        (call("max_pool1d", 3, dilation=3), "spans 7 but the padded input has only 5"),
        (call("avg_pool1d", 3, padding=2), "over half the kernel"),
        (call("avg_pool2d", 2, divisor_override=0), "must not be 0"),
        (call("adaptive_avg_pool2d", (1, 2, 3)), "output_size takes one size or 2"),
        (call("adaptive_max_pool1d", 0), "output_size must be at least 1"),
        (call("adaptive_max_pool1d", 1.5), "must be an integer"),
        (lambda nn, x: nn.max_pool1d(x * 1j, 2), "max_pool1d: complex numbers have no order"),
    ],
)
def test_bad_arguments_are_named(function, message):
    with pytest.raises(lg.Error, match=message):
        function(lg.nn, normal(2, 4, 5))
