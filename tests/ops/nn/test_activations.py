"""The activations and their gradients, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.support import assert_close, kernel_names, normal

PLAIN = [
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "sigmoid"),
    *("logsigmoid", "softplus", "softsign", "hardtanh", "hardsigmoid", "hardswish", "tanh"),
]
CASES = {name: (name, {}) for name in PLAIN} | {
    "steep leaky_relu": ("leaky_relu", {"negative_slope": 0.3}),
    "deep elu": ("elu", {"alpha": 2.0}),
    "shallow celu": ("celu", {"alpha": 0.5}),
    "tanh gelu": ("gelu", {"approximate": "tanh"}),
    "sharp softplus": ("softplus", {"beta": 2.0, "threshold": 6.0}),
    "wide hardtanh": ("hardtanh", {"min_val": -3.0, "max_val": 0.5}),
}
KINKS = [-6, -3, -1, 0, 0.5, 1, 3, 6, 20]
POINTS = np.array([*KINKS, *np.linspace(-8.1, 8.3, 30), 1e-9, -1e-9, 30, -30, 800, -800])


def every(nn, x):
    return {case: getattr(nn, name)(x, **options) for case, (name, options) in CASES.items()}


def assert_each_element(actual, expected, rtol, atol):
    for case, wanted in expected.items():
        np.testing.assert_allclose(np.asarray(actual[case]), wanted, rtol, atol, err_msg=case)


def slopes(x):
    """The derivative of every case at each element of `x`."""
    return {case: lg.grad(lambda x, case=case: every(lg.nn, x)[case].sum())(x) for case in CASES}


def torch_slopes(x):
    return {
        case: torch.autograd.grad(y.sum(), x, create_graph=True)[0]
        for case, y in every(F, x).items()
    }


@pytest.mark.parametrize(("dtype", "rtol", "atol"), [("f4", 1e-5, 1e-6), ("f8", 1e-12, 1e-14)])
def test_values_are_pytorchs(device, dtype, rtol, atol):
    x = np.append(POINTS, [1e30, -1e30, np.nan]).astype(dtype)
    results = lg.jit(lambda x: every(lg.nn, x))(x)
    assert {y.dtype for y in results.values()} == {x.dtype}
    assert_each_element(results, every(F, torch.from_numpy(x)), rtol, atol)


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16])
def test_16_bit_floats_are_rounded_once(dtype):
    x = lg.asarray(POINTS, dtype, "reference")
    wide = every(lg.nn, x.astype(lg.float32))
    assert_close(every(lg.nn, x), {case: y.astype(dtype) for case, y in wide.items()}, tolerance=0)


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16], ids=str)
def test_every_16_bit_value_gets_its_result_within_the_rounding(compiled_device, dtype):
    def functions(xp, nn, x):
        return [
            nn.gelu(x),
            nn.gelu(x, approximate="tanh"),
            nn.silu(x),
            nn.sigmoid(x),
            xp.tanh(x),
            xp.sin(x),
        ]

    x, limits = np.arange(1 << 16, dtype=np.uint16).view(dtype), lg.finfo(dtype)
    results = lg.jit(lambda x: functions(lg, lg.nn, x))(x)
    with np.errstate(invalid="ignore"):
        exact = functions(torch, F, torch.from_numpy(x.astype(np.float64)))
    # As in PyTorch's float32, gelu may lose what is under 2e-7.
    floors = [2e-7, 1e-15, 1e-35, 1.2e-38, 0, 0]
    for result, wanted, floor in zip(results, exact, floors, strict=True):
        known = x != np.inf  # PyTorch's gelu gives NaN for that on some CPUs.
        atol = floor + 0.6 * float(limits.eps) * float(limits.smallest_normal)
        found = np.asarray(result).astype(np.float64)
        np.testing.assert_allclose(found[known], wanted[known], 0.55 * float(limits.eps), atol)
    assert [np.asarray(y)[x == np.inf].item() for y in results[:5]] == [np.inf] * 3 + [1, 1]


def test_the_tails_keep_their_digits(device):
    tails = lg.jit(lambda x: [lg.nn.softplus(-x), -lg.nn.logsigmoid(x), lg.nn.sigmoid(-x)])
    np.testing.assert_allclose([y.item() for y in tails(np.float32(60))], np.exp(-60), 1e-5)
    assert lg.nn.softplus(np.float32(200), threshold=1000).item() == 200


def test_relu_keeps_integers_and_the_others_make_them_floats():
    with lg.default_device("reference"):
        x = np.array([-2, 0, 7], np.int8)
        assert_close(lg.nn.relu(x), np.array([0, 0, 7], np.int8))
        assert_close(lg.nn.relu6(x), np.array([0, 0, 6], np.float32))


def test_an_activation_is_one_kernel():
    assert len(kernel_names(lg.nn.mish, normal(64, 64))) == 1
    assert len(kernel_names(lg.nn.glu, normal(64, 64))) == 1


def gated(nn, x, w):
    return [
        *(nn.prelu(x, w), nn.prelu(x, w[:1]), nn.prelu(x[0, 0], w[0]), nn.prelu(x[..., 0], w)),
        *(nn.glu(x), nn.glu(x, 1)),
    ]


def test_prelu_and_glu_are_pytorchs(device):
    x, w = normal(3, 4, 6), normal(4)
    assert_close(lg.jit(lambda *x: gated(lg.nn, *x))(x, w), gated(F, *map(torch.tensor, (x, w))))


def test_glu_halves_a_dynamic_axis_that_must_be_even(device):
    f = lg.jit(lg.nn.glu, dynamic={"input": {1: "n"}})
    for length in (2, 10):
        assert_close(f(normal(3, length)), F.glu(torch.tensor(normal(3, length))))
    with pytest.raises(lg.ShapeError, match="even"):
        f(normal(3, 5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lg.nn.glu(x), lg.ShapeError, "must be even"),
        (lambda x: lg.nn.glu(x, 2), lg.AxisError, "axis 2"),
        (lambda x: lg.nn.prelu(x, normal(2)), lg.ShapeError, r"shape \[3\]"),
        (lambda x: lg.nn.prelu(x, normal(1, 3)), lg.ShapeError, "0 or 1 axes"),
        (lambda x: lg.nn.hardtanh(x, 1, 0), lg.ArgumentError, "greater than max_val"),
        (lambda x: lg.nn.celu(x, 0), lg.ArgumentError, "alpha"),
        (lambda x: lg.nn.softplus(x, 0), lg.ArgumentError, "beta"),
        (lambda x: lg.nn.selu(x * 1j), lg.DTypeError, "selu takes real"),
        (lambda x: lg.nn.relu(x * 1j), lg.DTypeError, "relu takes real"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(normal(2, 3))


def test_gradients_are_pytorchs_at_kinks_too(device):
    wanted = torch_slopes(torch.tensor(POINTS, requires_grad=True))
    wanted = {case: slope.detach() for case, slope in wanted.items()}
    # PyTorch's slope for hardsigmoid is a float32 sixth.
    assert_each_element(lg.jit(slopes)(POINTS), wanted, 1e-7, 1e-14)


def test_gradients_of_huge_inputs_are_those_of_large_ones(device):
    wanted = torch_slopes(torch.tensor([1e4, -1e4] * 2, requires_grad=True))
    wanted = {case: slope.detach() for case, slope in wanted.items()}
    assert_each_element(lg.jit(slopes)(np.float32([1e20, -1e20, 3e38, -3e38])), wanted, 1e-6, 1e-6)


@pytest.mark.parametrize("name", ["gelu", "silu", "mish", "sigmoid", "softplus", "elu"])
def test_second_order_gradients_are_pytorchs(name):
    points = np.array([-800, -2.5, -0.3, 0.7, 4, 300, *([] if name == "elu" else [0])])
    x = torch.tensor(points, requires_grad=True)
    (slope,) = torch.autograd.grad(getattr(F, name)(x).sum(), x, create_graph=True)
    curvature = lg.grad(lambda x: lg.grad(lambda x: getattr(lg.nn, name)(x).sum())(x).sum())
    assert_close(
        lg.jit(curvature, device="reference")(points), *torch.autograd.grad(slope.sum(), x)
    )


def test_a_flat_part_stops_an_infinite_gradient(device):
    f = lg.grad(lambda x: (lg.sqrt(lg.nn.relu(x)) + lg.sqrt(lg.nn.relu6(x))).sum())
    assert lg.jit(f)(np.array([-1.0, 0.0, 4.0])).tolist() == [0, 0, 0.5]


def test_gradients_of_prelu_and_glu_are_pytorchs(device):
    def total(nn, x, w):
        return sum((y * y + y).sum() for y in gated(nn, x, w))

    x, w = normal(3, 4, 6, dtype="f8"), normal(4, dtype="f8")
    x[0, :, 0] = 0
    tensors = [torch.tensor(v, requires_grad=True) for v in (x, w)]
    result = lg.jit(lg.grad(lambda x, w: total(lg.nn, x, w), argnums=(0, 1)))(x, w)
    assert_close(result, torch.autograd.grad(total(F, *tensors), tensors))
