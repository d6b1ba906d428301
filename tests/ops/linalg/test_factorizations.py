"""Cholesky, QR, `eigh` and the SVD, on the matrices that are hard for them."""

import numpy as np
import pytest
import scipy.linalg

import legato as lg
from tests.ops.linalg.matrices import (
    adjoint,
    assert_each_close,
    assert_orthonormal,
    exact,
    gaussian,
    with_eigenvalues,
)
from tests.support import assert_close

FACTORIZATIONS = ["cholesky", "det", "eigh", "inv", "pinv", "qr", "slogdet", "svd", "svdvals"]


def hard_matrices(n, dtype):
    """Hermitian ones: clustered, rank-deficient, graded, and near each end of the range."""
    x, index = gaussian(n, n, dtype=dtype), np.arange(n)
    x, grades = x + adjoint(x), np.geomspace(1e-15, 1e15, n)
    spectra = [index * 0 + 1, index % 2, index % 2 * 2 - 1, index == 0, np.geomspace(1, 1e-7, n)]
    return np.array(
        [
            *(with_eigenvalues(values, dtype) for values in spectra),
            *(x * scale for scale in (1, 0, 1e30, 1e-30, np.outer(grades, grades))),
            x * np.outer(index % 3, index % 3),
            np.ones((n, n)),
            np.eye(n, k=1) + np.eye(n, k=-1),
            scipy.linalg.hilbert(n),
        ],
        dtype,
    )


def check_eigh(a, limit):
    values, vectors = map(exact, lg.linalg.eigh(a))
    assert_each_close(values[:, None], np.linalg.eigvalsh(exact(a))[:, None], limit)
    assert_each_close(vectors * values[:, None] @ adjoint(vectors), exact(a), 4 * limit)
    assert_orthonormal(vectors, limit)


def check_svd(a, limit):
    u, s, vh = map(exact, lg.linalg.svd(a))
    k = s.shape[1]
    assert_each_close(s[:, None], np.linalg.svdvals(exact(a))[:, None], limit)
    assert_each_close(u[..., :k] * s[:, None] @ vh[:, :k], exact(a), 4 * limit)
    assert_orthonormal(u, limit)
    assert_orthonormal(vh, limit)


def check_qr(a, limit):
    q, r = map(exact, lg.linalg.qr(a, mode="complete"))
    assert_each_close(q @ np.triu(r), exact(a), 4 * limit)
    assert_orthonormal(q, limit)


@pytest.mark.parametrize("check", [check_eigh, check_svd, check_qr])
@pytest.mark.parametrize(
    "dtype",
    [
        np.complex64,
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("float32", "float64", "complex128")),
    ],
)
def test_factors_are_orthonormal_and_give_the_matrix_back(check, dtype, compiled_device):
    for n in (2, 5, 8, 37):
        check(hard_matrices(n, dtype), 30 * np.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_svd, check_qr])
@pytest.mark.parametrize("shape", [(70, 35), (35, 70), (1, 40), (40, 1), (500, 3)], ids=str)
def test_a_rectangular_matrix_of_any_rank_has_orthonormal_factors(check, shape, compiled_device):
    x = gaussian(*shape)
    check(np.array([x, x[:, :1] * x[:1], x * (np.arange(shape[1]) % 2)], np.float32), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "dtype"), [(1000, np.float32), (300, np.complex128)])
def test_large_matrices_are_right(n, dtype, compiled_device):
    a, limit = gaussian(1, n, n, dtype=dtype), 50 * np.finfo(dtype).eps
    check_qr(a, limit)
    check_svd(a, limit)
    check_eigh(a + adjoint(a), limit)
    definite = a @ adjoint(a) + n * np.eye(n, dtype=dtype)
    assert_each_close(lg.linalg.cholesky(definite), np.linalg.cholesky(exact(definite)), limit)
    assert_each_close(lg.linalg.inv(a), np.linalg.inv(exact(a)), n * limit)
    assert_each_close(lg.linalg.solve(a, a[..., :2]), np.eye(n, 2)[None], n * limit)
    np.testing.assert_allclose(lg.linalg.slogdet(a), np.linalg.slogdet(exact(a)), n * limit)


@pytest.mark.parametrize("scale", [1, 1e30, 1e-30])
def test_cholesky_agrees_with_numpy_and_reads_one_triangle(scale, compiled_device):
    a = with_eigenvalues(np.linspace(1, 9, 70) * scale, np.complex64)
    wanted, junk = np.linalg.cholesky(exact(a)), np.triu(np.full_like(a, np.nan), 1)
    assert_each_close(lg.linalg.cholesky(a + junk), wanted, 1e-6)
    assert_each_close(lg.linalg.cholesky(a + junk.T, upper=True), adjoint(wanted), 1e-6)


def test_cholesky_is_nan_where_a_matrix_is_not_positive_definite(compiled_device):
    a = np.array([[[4, 2], [2, last]] for last in (-1, 1, np.nan, np.inf, 2)], np.complex64)
    lower = np.asarray(lg.linalg.cholesky(a))
    assert np.isnan(lower[:-1]).all()
    np.testing.assert_array_equal(lower[-1], [[2, 0], [1, 1]])


def test_eigh_reads_the_lower_triangle_and_keeps_small_eigenvalues(reference):
    a = np.array([[1e30, np.nan], [0, 1e-20]], np.float32)
    np.testing.assert_allclose(lg.linalg.eigvalsh(a), [1e-20, 1e30], 1e-6)


@pytest.mark.parametrize("name", FACTORIZATIONS)
@pytest.mark.parametrize("n", [3, pytest.param(35, marks=pytest.mark.slow)])
def test_a_matrix_has_the_same_bits_whatever_is_beside_it(name, n, reference):
    function = getattr(lg.linalg, name)
    a = np.diag(np.arange(1, n + 1, dtype=np.float32)) + 0.01
    others = [np.full_like(a, np.nan), np.full_like(a, np.inf), with_eigenvalues(a[0], a.dtype)]
    alone, beside = (lg.tree.leaves(function(np.array([a, *x]))) for x in ([a] * 3, others))
    for x, y in zip(alone, beside, strict=True):
        np.testing.assert_array_equal(x[0], y[0])
        assert np.isnan(y[1:3]).all()


@pytest.mark.parametrize("name", FACTORIZATIONS)
def test_16_bit_floats_are_computed_in_float32_and_rounded_once(name, reference):
    function, a = getattr(lg.linalg, name), with_eigenvalues([1, 2, 3], lg.float16)
    wanted = lg.tree.map(lambda x: x.astype(lg.float16), function(a.astype(np.float32)))
    assert_close(function(a), wanted, 0)


@pytest.mark.parametrize("order", [2, 1, 3, -2, 0.5])
def test_a_norm_overflows_only_if_it_is_itself_out_of_range(order, reference):
    x = gaussian(5, dtype=np.complex64) * np.array([[1e30], [1e-30], [1e-40]], np.float32)
    wanted = np.linalg.vector_norm(exact(x), axis=1, ord=order)
    np.testing.assert_allclose(lg.linalg.vector_norm(x, axis=1, ord=order), wanted, 1e-4)


@pytest.mark.slow
def test_a_gpu_needs_no_trip_to_the_host_at_any_size():
    def everything(a):
        return [getattr(lg.linalg, name)(a) for name in FACTORIZATIONS], lg.linalg.solve(a, a)

    spec = lg.Spec(["batch", "n", "n"], lg.complex64)
    report = lg.jit(everything).compile(spec, target="sm_90").explain()
    assert report.kernels
    assert not report.host_syncs


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_a_singular_value_that_overflows_leaves_the_rank_and_solution(dtype, reference):
    signs, large = np.array([[1, 1], [1, -1], [1, 1]], dtype), 0.9 * np.finfo(dtype).max
    a = np.stack([signs * large, signs])
    assert lg.linalg.matrix_rank(a).tolist() == [2, 2]
    x, _, rank, values = lg.linalg.lstsq(a, a @ np.array([[0.25], [0.5]], dtype))
    np.testing.assert_allclose(np.asarray(x)[..., 0], [[0.25, 0.5]] * 2, 1e-6)
    np.testing.assert_allclose(values, [[np.inf] * 2, [2, 2**0.5]], 1e-6)
    assert rank.tolist() == [2, 2]
    np.testing.assert_allclose(
        np.asarray(lg.linalg.pinv(a[0])) * large, np.linalg.pinv(signs), 1e-5
    )
