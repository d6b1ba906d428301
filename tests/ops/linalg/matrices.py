"""Matrices for the tests of `lg.linalg`."""

import numpy as np

from tests.support import normal


def adjoint(x):
    return x.mT.conj()


def gaussian(*shape, dtype=np.float32, seed=0):
    real, imag = normal(2, *shape, dtype=np.float64, seed=seed)
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def unitary(*shape, dtype=np.float64, seed=0):
    return np.linalg.qr(gaussian(*shape, dtype=dtype, seed=seed)).Q


def with_eigenvalues(values, dtype=np.float64):
    q = unitary(len(values), len(values), dtype=np.promote_types(dtype, np.float64))
    return ((q * values) @ adjoint(q)).astype(dtype)


def exact(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def assert_each_close(actual, wanted, tolerance):
    """Each matrix agrees relative to its own largest entry."""
    scale = np.abs(wanted).max(axis=(-2, -1), keepdims=True, initial=0)
    assert np.shape(actual) == wanted.shape
    assert (np.abs(exact(actual) - wanted) <= tolerance * scale).all()


def assert_orthonormal(q, tolerance):
    q = exact(q)
    np.testing.assert_allclose(adjoint(q) @ q - np.eye(q.shape[-1]), 0, atol=tolerance)
