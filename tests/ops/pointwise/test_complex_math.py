"""Complex functions over the whole plane, against the C library in extended precision."""

import numpy as np
import pytest

import legato as lg

NAMES = (
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan"),
    *("sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
)
DTYPES = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])


def plane(values, dtype):
    """Every number whose parts are among `values` and their negatives."""
    parts = np.concatenate([values, np.negative(values)])
    z = np.empty((parts.size, parts.size), dtype)
    z.real, z.imag = parts[:, None], parts
    return z.ravel()


def exact(name, z):
    wide = z.astype(np.clongdouble)
    with np.errstate(all="ignore"):
        if name in ("expm1", "log1p"):
            # NumPy's own are inaccurate. Subtracting keeps the sign of a zero imaginary part.
            far = np.exp(wide) - 1 if name == "expm1" else np.log(wide - -1)
            half = wide / 2
            near = 2 * (
                np.exp(half) * np.sinh(half) if name == "expm1" else np.arctanh(half / (1 + half))
            )
            near.imag = np.copysign(near.imag, wide.imag)
            return np.where(np.abs(wide) < 0.5, near, far).astype(z.dtype)
        return getattr(np, name)(wide).astype(z.dtype)


def results(z):
    arrays = lg.jit(lambda z: [getattr(lg, name)(z) for name in NAMES])(z)
    return zip(NAMES, map(np.asarray, arrays), strict=True)


@DTYPES
def test_results_are_accurate_from_the_smallest_arguments_to_the_largest(device, dtype):
    limits = np.finfo(dtype)
    edge = np.log(limits.max)
    tiny = [0, limits.smallest_subnormal * 3, limits.smallest_normal, 1e-30, 1e-9, 1e-4]
    middle = [0.3, 0.6, 0.8, 1 - limits.eps, 1, 1 + limits.eps, np.pi / 2, 2, np.pi, 8, 12, 25]
    large = [edge - 2, edge + 0.2, edge + 5, 1e4, 1e8, 1e17, 1e30, limits.max]
    z = plane(tiny + middle + large, dtype)
    for name, actual in results(z):
        wanted = exact(name, z)
        finite = np.isfinite(wanted)
        a, b = (x[finite].astype(np.clongdouble) for x in (actual, wanted))
        wrong = ~(np.abs(a - b) <= 8 * (limits.eps * np.abs(b) + limits.smallest_subnormal))
        assert not wrong.any(), (name, z[finite][wrong], a[wrong], b[wrong])
        assert not np.isfinite(actual[~finite]).any(), name


@DTYPES
def test_infinities_nan_and_the_sides_of_branch_cuts(device, dtype):
    z = plane([0, 0.5, 1, 2, np.inf, np.nan], dtype)
    for name, actual in results(z):
        wanted = exact(name, z)
        for a, b in ((actual.real, wanted.real), (actual.imag, wanted.imag)):
            # C leaves many signs open where the argument has a NaN or an angle is infinite.
            signed = np.isfinite(z) | ~(np.isnan(z) | np.isnan(wanted) | (b == 0))
            a, b = (np.where(signed, x, np.abs(x)) for x in (a, b))
            wrong = ~np.isclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)
            if name not in ("expm1", "log1p"):
                wrong |= (b == 0) & (np.signbit(a) != np.signbit(b))
            assert not wrong.any(), (name, z[wrong], actual[wrong], wanted[wrong])


def test_division_neither_overflows_nor_underflows_on_the_way(compiled_device):
    parts = np.float32([0, 1, -2.5, 1e-36, 1e-25, 1e19, -1e25, 3e38])
    a = (parts[:, None] + 1j * parts).astype(np.complex64).ravel()
    b = np.append(a[1:], np.complex64([complex(np.inf, 0), complex(2, -np.inf)]))
    with np.errstate(over="ignore"):
        expected = (a.astype(np.complex128)[:, None] / b).astype(np.complex64)
    found, finite = np.asarray(lg.asarray(a)[:, None] / b), np.isfinite(expected)
    wide = (x[finite].astype(np.complex128) for x in (found, expected))
    np.testing.assert_allclose(*wide, rtol=1e-6, atol=1e-44)
    assert not np.isfinite(found[~finite]).any()
