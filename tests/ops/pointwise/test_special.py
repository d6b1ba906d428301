"""Special functions, against mpmath's values to 40 digits, and PyTorch's at the awkward points."""

import itertools

import mpmath as mp
import numpy as np
import pytest
import torch
from scipy import special

import legato as lg
from tests.ops.pointwise import fit_special
from tests.support import ROOT, assert_close, kernel_names

NAMES = ["sinc", "i0", "erfinv", "lgamma", "digamma"]
INF, NAN = np.inf, np.nan


def between(*edges):
    rng = np.random.default_rng(0)
    return np.concatenate([rng.uniform(a, b, 40) for a, b in itertools.pairwise(edges)])


def exactly(function, x):
    with mp.workdps(40):
        return np.array([float(function(mp.mpf(float(value)))) for value in x])


def slope(function):
    return lg.grad(lambda x: function(x).sum())


POSITIVE = [10 ** between(-37, 0, 36), between(0, 1, 2, 3, 8, 20)]
ROOTS = (np.array([[1], [2], [1.4616321449683623]]) + 10 ** between(-6, -1)).ravel()
BESSEL = [10 ** between(-37, 0), between(-91.8, -88, -8, 0, 4, 8, 20)]
TAILS = 1 - 10 ** between(-7, -2, 0)
#: Ours, the exact function, where it is tried in both dtypes, and where in float64 alone.
CASES = {
    "sinc": (lg.sinc, mp.sincpi, [10 ** between(-37, 0, 30), between(-50, -1, 1)], [1e-320]),
    "i0": (lg.i0, lambda x: mp.besseli(0, x), BESSEL, between(100, 709, 713.9)),
    "i0'": (slope(lg.i0), lambda x: mp.besseli(1, x), BESSEL, between(709, 713.9)),
    "erfinv": (lg.erfinv, mp.erfinv, [10 ** between(-37, -1), -TAILS], 1 - 10 ** between(-16, -7)),
    "lgamma": (
        lg.lgamma,
        lambda x: mp.re(mp.loggamma(x)),
        [*POSITIVE, ROOTS, -(10 ** between(-37, 0)), between(-300, -20, -9), between(-2, -1)],
        [1e-320, -1e-320, 1e305, 0.5 - 1e15],
    ),
    "digamma": (
        lg.digamma,
        mp.digamma,
        [*POSITIVE, ROOTS, -(10 ** between(-37, -1))],
        [1e-300, 1e308, 1.4616321449683623, -3 - 1e-12, 0.75 - 1e3],
    ),
    "digamma'": (
        slope(lg.digamma),
        lambda x: mp.psi(1, x),
        [10 ** between(-18, 0, 30), between(-30, 0, 9)],
        [1e-150],
    ),
    "sinc'": (
        slope(lg.sinc),
        lambda x: mp.diff(mp.sincpi, x),
        [10 ** between(-12, -1), between(-1.2, -0.5, 0.5)],
        [],
    ),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", CASES)
def test_the_error_is_a_few_ulp(device, name, dtype):
    ours, exact, points, wider = CASES[name]
    x = np.concatenate([*points, wider if dtype == "f8" else []]).astype(dtype)
    wanted = exactly(exact, x).astype(dtype)
    np.testing.assert_array_max_ulp(np.asarray(lg.jit(ours)(x)), wanted, 6)


@pytest.mark.parametrize("name", ["lgamma", "digamma"])
def test_float32_is_accurate_even_near_the_zeros_below_0(device, name):
    ours, exact, *_ = CASES[name]
    zeros = [-2.4570247, -2.7476826, -3.1435809, -0.504083, -1.5734985]
    x = np.concatenate([zeros, between(-40, -6, 0)]).astype("f4")
    np.testing.assert_array_max_ulp(np.asarray(ours(x)), exactly(exact, x).astype("f4"), 1)
    np.testing.assert_allclose(ours(x.astype("f8")), exactly(exact, x), 1e-14, 4e-15)


@pytest.mark.parametrize(
    ("name", "x", "wanted"),
    [
        ("sinc", [0, -3, 1e30, INF, NAN], [1, 0, 0, NAN, NAN]),
        ("i0", [0, 92, -INF, 3e38, NAN], [1, INF, INF, INF, NAN]),
        ("erfinv", [0, 1, -1, 1.001, -INF, NAN], [0, INF, -INF, NAN, NAN, NAN]),
        ("lgamma", [1, 2, 0, -0.0, -4, -1e30, 1e37, INF, -INF, NAN], [0, 0, *[INF] * 7, NAN]),
        ("digamma", [0, -0.0, -4, -1e30, INF, -INF, NAN], [-INF, INF, NAN, NAN, INF, NAN, NAN]),
        ("angle", [0, -0.0, 2, -2, -INF, NAN], [0, 0, 0, np.pi, np.pi, NAN]),
    ],
)
def test_zeros_poles_and_overflow(device, name, x, wanted):
    assert_close(getattr(lg, name)(np.float32(x)), np.float32(wanted), 0)


@pytest.mark.parametrize(
    ("name", "x", "wanted"),
    [
        ("sinc", [0, 1e-200, 1], [-(np.pi**2) / 3, -(np.pi**2) / 3, 2]),
        ("i0", [0, 1e-200, 8, -30], special.ivp(0, [0, 0, 8, -30], 2)),
        ("erfinv", [0], [0]),
        ("lgamma", [1, 2, -0.5], [np.pi**2 / 6, np.pi**2 / 6 - 1, np.pi**2 / 2 + 4]),
        ("digamma", [1, 8, 0.01, -1.25], [float(mp.psi(2, x)) for x in (1, 8, 0.01, -1.25)]),
    ],
)
@pytest.mark.sampled(4)
def test_second_derivatives_where_the_branches_meet(cpu, name, x, wanted):
    found = lg.jit(slope(slope(getattr(lg, name))))(np.float64(x))
    np.testing.assert_allclose(found, wanted, 1e-12)


@pytest.mark.parametrize("name", ["angle", "sinc"])
def test_complex_values_and_gradients_are_pytorchs(device, name):
    z = np.array([0, 1 + 2j, -3 + 0.1j, 0.2 - 0.1j, complex(-1, -0.0), 2j])
    tensor = torch.tensor(z, requires_grad=True)
    wanted = getattr(torch, name)(tensor)
    wanted.real.sum().backward()
    assert_close(getattr(lg, name)(z), wanted.detach())
    assert_close(lg.jit(slope(lambda z: getattr(lg, name)(z).real))(z), tensor.grad)


@pytest.mark.parametrize("name", [*NAMES, "angle"])
@pytest.mark.sampled(4)
def test_16_bit_floats_are_rounded_once_and_integers_give_float32(cpu, name):
    ours, x = getattr(lg, name), between(-0.99, 0.99).astype(lg.bfloat16)
    wanted = getattr(torch, name)(torch.tensor(x.astype("f8"))).numpy()
    assert_close(ours(x), wanted.astype(lg.bfloat16), 0)
    assert ours(np.arange(0)).dtype == lg.float32


@pytest.mark.parametrize("name", NAMES[1:])
def test_complex_numbers_are_refused(name):
    with pytest.raises(lg.DTypeError, match=f"{name} takes real numbers"):
        getattr(lg, name)(1j)


@pytest.mark.parametrize("name", NAMES)
def test_each_is_one_kernel(name):
    assert kernel_names(getattr(lg, name), lg.Spec([1 << 20])) == ["map"]


@pytest.mark.slow
def test_the_polynomials_are_what_their_script_writes():
    path = ROOT / "src/legato/ops/pointwise/special_polynomials.py"
    assert path.read_text() == fit_special.module()
