"""PyTorch's special functions in float64, against SciPy, and at their edges against eager."""

import numpy as np
import pytest
import torch
from scipy import special

import legato as lg
from tests.torch.support import compiled

POSITIVE = np.concatenate([np.geomspace(1e-12, 600, 200), np.linspace(0.1, 30, 300)])
REAL = np.concatenate([POSITIVE, -POSITIVE])
CHANCES = np.concatenate([np.geomspace(1e-300, 0.4, 300), np.linspace(0.001, 0.999, 300)])
SHAPES = np.geomspace(1e-8, 1e4, 37)[:, None]
DEGREES = np.arange(25.0)[:, None]
EDGES = [0.0, 1.0, -1.0, 0.5, -2.5, 3.0, float("inf"), -float("inf"), float("nan")]


def of_degree(function):
    return lambda x, n: function(n.astype(int), x)


#: For each: SciPy's, the arguments, and for one with zeros the absolute error that is allowed.
FUNCTIONS = {
    "airy_ai": (lambda x: special.airy(x)[0], [REAL[abs(REAL) < 30]], 1e-14),
    "bessel_j0": (special.j0, [REAL], 5e-15),
    "bessel_j1": (special.j1, [REAL], 5e-15),
    "bessel_y0": (special.y0, [POSITIVE], 5e-15),
    "bessel_y1": (special.y1, [POSITIVE], 5e-15),
    "chebyshev_polynomial_t": (of_degree(special.eval_chebyt), [REAL, DEGREES], 1e-13),
    "chebyshev_polynomial_u": (of_degree(special.eval_chebyu), [REAL, DEGREES], 1e-13),
    "erfcx": (special.erfcx, [np.append(REAL[REAL > -25], 1e200)], 0),
    "gammainc": (special.gammainc, [SHAPES, np.geomspace(1e-6, 1e4, 61)], 1e-200),
    "gammaincc": (special.gammaincc, [SHAPES, np.geomspace(1e-6, 1e4, 61)], 1e-200),
    "hermite_polynomial_h": (of_degree(special.eval_hermite), [REAL[::9], DEGREES[:9]], 1e-13),
    "i0e": (special.i0e, [REAL * 3], 0),
    "i1": (special.i1, [REAL], 0),
    "i1e": (special.i1e, [REAL * 3], 0),
    "laguerre_polynomial_l": (of_degree(special.eval_laguerre), [REAL[::9], DEGREES[:9]], 1e-13),
    "legendre_polynomial_p": (of_degree(special.eval_legendre), [REAL, DEGREES], 1e-13),
    "log_ndtr": (special.log_ndtr, [REAL[REAL < 30]], 0),
    "modified_bessel_k0": (special.k0, [POSITIVE], 0),
    "modified_bessel_k1": (special.k1, [POSITIVE], 0),
    "ndtri": (special.ndtri, [CHANCES], 0),
    "scaled_modified_bessel_k0": (special.k0e, [POSITIVE * 100], 0),
    "scaled_modified_bessel_k1": (special.k1e, [POSITIVE * 100], 0),
    "zeta": (special.zeta, [1 + np.geomspace(1e-6, 20, 30)[:, None], POSITIVE[::5]], 0),
}


def assert_accurate(name):
    exact, arguments, floor = FUNCTIONS[name]
    function = compiled(lambda *given: getattr(torch.special, name)(*given))
    found = function(*map(torch.tensor, arguments))
    # The incomplete gamma functions are as sensitive to their arguments as those are large.
    tolerance = 2e-11 if "gamma" in name else 1e-12
    np.testing.assert_allclose(found.cpu(), exact(*arguments), tolerance, floor)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_scipys_digits(name):
    torch.compiler.reset()
    with lg.default_device("reference"):
        assert_accurate(name)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(2)
def test_a_compiled_function_has_scipys_digits(name, place):
    with place:
        assert_accurate(name)


@pytest.mark.parametrize("name", [x for x in FUNCTIONS if "polynomial" not in x])
def test_poles_infinities_and_nans_are_eagers(name):
    def function(*given):
        return getattr(torch.special, name)(*given)

    torch.compiler.reset()
    x = torch.tensor(EDGES, dtype=torch.float64)
    given = [x[:, None], x][: len(FUNCTIONS[name][1])]
    with lg.default_device("reference"):
        found = compiled(function)(*given)
    wanted = function(*given)
    # PyTorch has NaN for these limits.
    if name == "i1":
        wanted[x.isinf()] = x[x.isinf(), None]
    if name == "zeta":
        wanted[x > 1, x == torch.inf] = wanted[x == torch.inf, x > 1] = 0
    torch.testing.assert_close(found, wanted, equal_nan=True, rtol=1e-5, atol=1e-6)


def test_polygammas_and_their_gradients_agree_on_both_sides_of_zero(place):
    def function(x):
        return torch.stack([torch.polygamma(n, x) for n in (0, 1, 2, 5)])

    x = torch.linspace(-20.3, 40.1, 38, dtype=torch.float64, device=place, requires_grad=True)
    found, wanted = (
        [y := f(x), torch.autograd.grad(y.sum(), x)] for f in (compiled(function), function)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-7, atol=1e-9)
