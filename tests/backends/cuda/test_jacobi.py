"""The kernels of `eigh` and the SVD, at the sizes where their layouts change."""

import numpy as np
import pytest

import legato as lg
from legato.backends.cuda.kernels.linalg import jacobi
from tests.backends.cuda.stand_ins import stand_in
from tests.ops.linalg.matrices import (
    adjoint,
    assert_each_close,
    assert_orthonormal,
    exact,
    gaussian,
    with_eigenvalues,
)
from tests.ops.linalg.test_factorizations import hard_matrices
from tests.support import kernel_names

DTYPES = [np.float32, np.complex64, np.float64, np.complex128]


def thin_svd(a):
    return lg.linalg.svd(a, full_matrices=False)


def eigen(a):
    return *lg.linalg.eigh(a), lg.linalg.eigvalsh(a)


def singular(a):
    return lg.linalg.svd(a), thin_svd(a), lg.linalg.svdvals(a)


def limit_of(a):
    return 30 * np.finfo(a.dtype).eps


def check_eigen(a, results):
    values, vectors, alone = map(exact, results)
    for found in (values, alone):
        assert_each_close(found[:, None], np.linalg.eigvalsh(exact(a))[:, None], limit_of(a))
        assert (np.diff(found) >= 0).all()
    assert_each_close(vectors * values[:, None] @ adjoint(vectors), exact(a), 4 * limit_of(a))
    assert_orthonormal(vectors, limit_of(a))


def check_singular(a, results, limit=None):
    limit = limit or limit_of(a)
    *factorizations, alone = lg.tree.map(exact, results)
    wanted, k = np.linalg.svdvals(exact(a))[:, None], min(a.shape[1:])
    assert_each_close(alone[:, None], wanted, limit)
    for u, s, vh in factorizations:
        assert_each_close(s[:, None], wanted, limit)
        assert (np.diff(s) <= 0).all()
        assert_each_close(u[..., :k] * s[:, None] @ vh[:, :k], exact(a), 4 * limit)
        assert_orthonormal(u, limit)
        assert_orthonormal(adjoint(vh), limit)


def rectangles(m, n, dtype):
    """Hard ones, and some that are far from Hermitian: graded on one side, and triangular."""
    x = gaussian(m, n, dtype=dtype)
    rows, columns = (np.geomspace(1, 1e-12, size) for size in (m, n))
    others = [x, x * rows[:, None], x * columns[::-1], np.triu(x), x[:, :1] * x[:1]]
    return np.array([*hard_matrices(max(m, n), dtype)[:, :m, :n], *others], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_small_matrices_take_one_launch(dtype, target):
    for function, name, shape in [
        (lg.linalg.eigh, "eigh", (64, 64)),
        (lg.linalg.eigvalsh, "eigh", (7, 7)),
        (lg.linalg.svd, "svd", (3, 8)),
        (thin_svd, "svd", (48, 33)),
        (lg.linalg.svdvals, "svd", (64, 64)),
    ]:
        assert kernel_names(function, lg.Spec(["batch", *shape], dtype), target=target) == [name]


def test_a_dynamic_or_long_side_still_gets_the_kernel():
    bounded = lg.Dim("n", max=12)
    assert kernel_names(lg.linalg.eigh, lg.Spec([9, bounded, bounded])) == ["eigh"]
    assert "eigh" in kernel_names(lg.linalg.eigvalsh, lg.Spec([9, "n", "n"]))
    assert "svd" in kernel_names(thin_svd, lg.Spec([9, 8, 3000]))


def test_explain_says_why_a_large_matrix_has_no_kernel():
    report = lg.jit(lg.linalg.eigh).compile(lg.Spec([200, 200]), target="sm_90").explain()
    assert any("eigh takes matrices of up to" in line for line in report.declined)


@pytest.mark.parametrize("dtype", DTYPES)
def test_eigh_of_hard_matrices(gpu, dtype):
    for n in (1, 2, 3, 4, 7, 8, 13, 16, 17, 32, 33, 64, 71):
        a = hard_matrices(n, dtype)
        check_eigen(a, lg.jit(eigen)(a + np.triu(np.full_like(a, np.nan), 1)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_svd_of_hard_matrices_of_any_shape(gpu, dtype):
    for shape in [(1, 1), (2, 2), (1, 5), (7, 3), (8, 8), (9, 16), (21, 21), (50, 33), (64, 64)]:
        a = rectangles(*shape, dtype)
        check_singular(a, lg.jit(singular)(a))


@pytest.mark.parametrize("shape", [(100, 5), (6, 300)], ids=str)
def test_svd_of_long_matrices(gpu, shape):
    """A QR comes first, so they have its limit for long columns."""
    a = rectangles(*shape, np.complex64)
    check_singular(a, lg.jit(singular)(a), 1e-5)


def test_the_largest_matrices_that_the_kernels_take(gpu):
    a, b = hard_matrices(101, np.complex64), rectangles(128, 100, np.float32)
    check_eigen(a, lg.jit(eigen)(a))
    check_singular(b, lg.jit(singular)(b))


def test_large_matrices_fit_the_smallest_gpu(gpu):
    with lg.default_device(stand_in(75)):
        a, b = hard_matrices(128, np.float32), rectangles(64, 64, np.complex64)
        check_eigen(a, lg.jit(eigen)(a))
        check_singular(b, lg.jit(singular)(b))


def test_one_program_serves_every_size_of_eigh(gpu):
    program = lg.jit(eigen).compile(lg.Spec(["batch", "n", "n"], np.complex64))
    for n in (1, 4, 5, 17, 40, 64, 65):
        a = hard_matrices(n, np.complex64)[n % 3 :]
        check_eigen(a, program(a))


def test_one_program_serves_tall_and_wide_matrices(gpu):
    spec = lg.Spec(["batch", lg.Dim("m", max=20), lg.Dim("n", max=20)], np.complex64)
    program = lg.jit(singular).compile(spec)
    for shape in [(1, 1), (3, 4), (8, 5), (2, 20), (20, 19), (11, 11)]:
        a = rectangles(*shape, np.complex64)
        check_singular(a, program(a))


def test_an_svd_of_unbounded_sizes_branches_to_the_kernel(gpu):
    program = lg.jit(lg.linalg.svdvals).compile(lg.Spec([1, "m", "n"]))
    for shape in [(5, 9), (64, 40), (70, 3)]:
        a = gaussian(1, *shape)
        assert_each_close(program(a), np.linalg.svdvals(exact(a)), limit_of(a))


def test_every_matrix_of_a_large_batch_converges(gpu):
    frames = gaussian(20_001, 6, 6, dtype=np.complex64)
    frames[::2, :, 2:] = 0
    a = frames @ adjoint(frames)
    check_eigen(a, eigen(a))
    check_singular(frames, singular(frames))


@pytest.mark.parametrize("n", [3, 8, 35])
def test_a_matrix_has_the_same_bits_whatever_is_beside_it(gpu, n):
    both = lg.jit(lambda a: lg.tree.leaves((eigen(a), singular(a))))
    easy = [np.eye(n), -np.eye(n), np.zeros((n, n)), np.ones((n, n)), np.eye(n) + 0.01]
    bad = np.array([np.eye(n)] * 2, np.complex64)
    bad[0, -1, 0], bad[1, 1, 0] = np.nan, complex(0, np.inf)
    slow = with_eigenvalues(np.geomspace(1, 1e-7, n), np.complex64)
    for a in np.array(easy, np.complex64):
        alone, beside = both(np.array([a] * 4)), both(np.array([a, *bad, slow]))
        for x, y in zip(map(np.asarray, alone), map(np.asarray, beside), strict=True):
            assert x[0].tobytes() == y[0].tobytes()
            assert np.isnan(y[1:3]).all()
            assert np.isfinite(y[[0, 3]]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_values_at_the_ends_of_the_range_are_kept(gpu, dtype):
    info = np.finfo(dtype)
    spectra = np.array([[1e-20, 1e30], [info.smallest_subnormal, info.tiny], [0, info.max]])
    a = np.array([np.diag(x) for x in spectra], dtype)
    np.testing.assert_allclose(lg.linalg.eigvalsh(a), spectra, 1e-6)
    np.testing.assert_allclose(lg.linalg.svdvals(a), spectra[:, ::-1], 1e-6)


def test_a_matrix_that_has_not_converged_is_nan(gpu, monkeypatch):
    monkeypatch.setattr(jacobi, "MAX_SWEEPS", 1)
    a = np.array([np.diag(np.arange(6)), with_eigenvalues(np.arange(6))], np.float32)
    for result in map(np.asarray, lg.tree.leaves(lg.jit(lambda a: (eigen(a), singular(a)))(a))):
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1]).all()


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 0), (2, 3, 0), (2, 0, 3)], ids=str)
def test_empty_matrices_have_the_factors_that_numpy_gives(gpu, shape):
    a = np.zeros(shape, np.float32)
    for found, wanted in zip(lg.linalg.svd(a), np.linalg.svd(a), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    if shape[1] == shape[2]:
        assert [x.shape for x in lg.linalg.eigh(a)] == [shape[:2], shape]
