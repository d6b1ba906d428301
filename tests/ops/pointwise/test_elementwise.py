"""Values at the edges, where C and CUDA differ from NumPy unless told otherwise."""

import math

import numpy as np
import pytest

import legato as lg
from tests.support import assert_close

FLOATS = [np.nan, -np.inf, -7.5, -2.5, -1, -0.0, 0.0, 0.1, 0.5, 1, 2, 3, 60000, np.inf]
BINARY = ["add", "subtract", "multiply", "floor_divide", "remainder", "maximum", "minimum", "less"]


def expected(name, *operands):
    with np.errstate(all="ignore"):
        return getattr(np, name)(*operands)


def assert_like_numpy(names, *operands):
    results = lg.jit(lambda *xs: [getattr(lg, name)(*xs) for name in names])(*operands)
    for name, result in zip(names, results, strict=True):
        wanted = expected(name, *operands)
        assert result.dtype == wanted.dtype, name
        relative = 4 * np.finfo(wanted.dtype).eps if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(result, wanted, rtol=relative, err_msg=name)
        assert wanted.dtype.kind == "f" or result.tolist() == wanted.tolist(), name


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nan_infinity_and_signs(device, dtype):
    x = np.array(FLOATS, dtype)
    assert_like_numpy([*BINARY, "divide", "pow", "equal", "not_equal", "atan2"], x[:, None], x)
    unary = [
        "abs",
        "sign",
        "round",
        "floor",
        "exp",
        "log",
        "sqrt",
        "tanh",
        "isnan",
        "isinf",
        "isfinite",
    ]
    assert_like_numpy(unary, x)


@pytest.mark.parametrize(
    "dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.int64, np.uint64]
)
def test_integers_wrap_floor_and_survive_division_by_zero(device, dtype):
    info = np.iinfo(dtype)
    x = np.array([v for v in (info.min, -7, -1, 0, 1, 2, 7, 64, info.max) if v >= info.min], dtype)
    assert_like_numpy([*BINARY, "bitwise_left_shift", "bitwise_right_shift"], x[:, None], x)
    assert_like_numpy(["abs", "negative", "square", "sign", "bitwise_invert"], x)


def test_complex_division_does_not_overflow(device):
    x = np.array([3e30 + 4e30j, 1e-30j, 2], np.complex64)
    assert_close(lg.divide(x, x), np.ones(3, np.complex64))


def test_nan_wins_a_maximum_and_its_position(device):
    x = np.array([[1, np.nan, 5, np.nan], [-np.inf] * 4], np.float32)
    assert_close([lg.max(x, 1), lg.min(x, 1), lg.argmax(x, 1)], [x.max(1), x.min(1), x.argmax(1)])


@pytest.mark.parametrize("half", [lg.float16, lg.bfloat16], ids=str)
def test_every_16_bit_value_converts_and_ties_round_to_even(compiled_device, half):
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(half)
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = np.concatenate(
            [ties, np.nextafter(ties, 0), np.nextafter(ties, ties * 2), [65520, 1e9]], dtype="f4"
        )
        assert_close(
            [lg.astype(lg.asarray(every), lg.float32), lg.asarray(near).astype(half)],
            [wide, near.astype(half)],
            0,
        )


def test_exp_and_erf_are_accurate_over_their_whole_range(compiled_device):
    x = np.linspace(-87, 88.7, 200_001, dtype=np.float32)
    np.testing.assert_allclose(lg.exp(x), np.exp(x.astype(float)), rtol=2.4e-7)
    x = np.linspace(-5, 5, 200_001, dtype=np.float32)
    np.testing.assert_allclose(lg.erf(x), [math.erf(v) for v in x.tolist()], rtol=3.6e-7)


def test_a_long_sum_keeps_its_accuracy(compiled_device):
    x = np.full(5_000_000, 0.1, np.float32)
    assert lg.sum(x).item() == pytest.approx(x.sum(dtype=float), rel=1e-6)
    assert lg.sum(np.ones(60_000, np.float16)).item() == 60_000
