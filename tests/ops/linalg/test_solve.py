"""Solves, inverses and determinants, against NumPy in double precision."""

import numpy as np
import pytest
import scipy.linalg

import legato as lg
from tests.ops.linalg.matrices import adjoint, assert_each_close, exact, gaussian, unitary
from tests.support import assert_close

SINGULAR = [
    [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
    [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]],
    [[2, -1, -1], [-1, 2, -1], [-1, -1, 2]],
    [[1, 0, 2], [3, 0, 4], [5, 0, 7]],
    np.zeros((3, 3)),
    np.ones((3, 3)),
]


def powers_of_ten(limit, *shape):
    return 10 ** np.random.default_rng(shape).uniform(-limit, limit, shape)


@pytest.mark.parametrize("n", [2, 8, 33, 70])
def test_a_solve_agrees_with_numpy(n, compiled_device):
    a, b = gaussian(5, n, n), gaussian(5, n, 3)
    limit = 2e-7 * np.linalg.cond(a).max()
    assert_each_close(lg.linalg.solve(a, b), np.linalg.solve(exact(a), b), limit)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_a_singular_matrix_gives_nan_and_spoils_no_other(dtype, reference):
    a = np.array([*SINGULAR, np.full((3, 3), np.nan), np.diag([np.inf, 1, 1]), np.eye(3)], dtype)
    for x in map(np.asarray, (lg.linalg.solve(a, np.eye(3, dtype=dtype)), lg.linalg.inv(a))):
        assert np.isnan(x[:-1]).all()
        np.testing.assert_array_equal(x[-1], np.eye(3))


@pytest.mark.parametrize("n", [2, 3, 8, 40])
def test_a_matrix_that_only_rounding_makes_regular_gives_nan(n, compiled_device):
    x, y = gaussian(2, 200, n, n - 1)
    recording = gaussian(200, n, 100)
    recording[:, -1] = 0.3 * recording[:, 0] + recording[:, n // 3]
    integers = np.round(4 * x) @ np.round(4 * y).mT
    scaled = integers * powers_of_ten(8, 200, n, 1) * powers_of_ten(8, 200, 1, n)
    a = np.concatenate([x @ x.mT, x @ y.mT, recording @ recording.mT, integers, scaled])
    assert np.isnan(lg.linalg.solve(a.astype(np.float32), gaussian(len(a), n, 1))).all()


def test_an_ill_conditioned_matrix_is_still_solved(compiled_device):
    u, v = unitary(2, 300, 8, 8)
    a, b = ((u * np.geomspace(1, 1e-5, 8)) @ v).astype(np.float32), gaussian(300, 8, 1)
    assert_each_close(lg.linalg.solve(a, b), np.linalg.solve(exact(a), b), 1e-2)


@pytest.mark.parametrize("n", [2, 8])
def test_a_covariance_of_rank_one_is_solved_with_a_loading_of_a_millionth(n, compiled_device):
    steering, b = gaussian(2, 2000, n, 1, dtype=np.complex64)
    loading = 1e-6 * (adjoint(steering) @ steering) * np.eye(n, dtype=np.float32)
    a = steering @ adjoint(steering) + loading
    x = np.asarray(lg.linalg.solve(a, b))
    is_solved = np.isfinite(x).all((1, 2))
    assert is_solved.mean() > 0.998
    errors = np.linalg.norm(x - np.linalg.solve(exact(a), b), axis=1) / np.linalg.norm(x, axis=1)
    assert errors[is_solved].max() < 0.25


def test_hilberts_matrix_is_inverted_in_double_precision(reference):
    assert_each_close(lg.linalg.inv(scipy.linalg.hilbert(9)), scipy.linalg.invhilbert(9), 1e-4)


@pytest.mark.parametrize(("rows", "columns"), [(30, 0), (0, 30), (15, 15)])
@pytest.mark.parametrize("band", [(7, 7), (1, 1), (0, 1), (0, 0)], ids=str)
def test_a_badly_scaled_matrix_is_solved_accurately(rows, columns, band, compiled_device):
    core = np.tril(np.triu(gaussian(300, 8, 8), -band[0]), band[1]) + 8 * np.eye(8)
    left, right = powers_of_ten(rows, 300, 8, 1), powers_of_ten(columns, 300, 1, 8)
    a, b = ((left * x).astype(np.float32) for x in (core * right, gaussian(300, 8, 1)))
    wanted = np.linalg.solve(a / left / right, b / left)
    assert_each_close(exact(lg.linalg.solve(a, b)) * right.mT, wanted, 1e-5)


@pytest.mark.parametrize("n", [4, 8, 33])
@pytest.mark.parametrize(("rows", "columns"), [(0, 0), (10, 0), (0, 10), (8, 8)])
def test_tiny_entries_are_not_scaled_up_to_pivots(n, rows, columns, compiled_device):
    tiny = 1e-6 * powers_of_ten(6, 300, n, n) * (gaussian(300, n, n) > 0.5 + n / 30)
    core = (tiny + 6 * np.eye(n))[:, ::-1]
    left, right = powers_of_ten(rows, 300, n, 1), powers_of_ten(columns, 300, 1, n)
    a, b = ((left * x).astype(np.float32) for x in (core * right, gaussian(300, n, 1)))
    wanted = np.linalg.solve(a / left / right, b / left)
    for x in (lg.linalg.solve(a, b), exact(lg.linalg.inv(a)) @ b):
        assert_each_close(exact(x) * right.mT, wanted, 1e-5)


@pytest.mark.parametrize("n", [2, 4])
def test_a_scaled_matrix_that_looks_triangular_keeps_its_pivots(n, compiled_device):
    core = gaussian(5000, n, n) * 1e-6 * powers_of_ten(6, 5000, n, n) + 4 * np.eye(n)
    left, right = powers_of_ten(12, 5000, n, 1), powers_of_ten(12, 5000, 1, n)
    a, b = ((left * x).astype(np.float32) for x in (core * right, gaussian(5000, n, 1)))
    wanted = np.linalg.solve(a / left / right, b / left)
    assert_each_close(exact(lg.linalg.solve(a, b)) * right.mT, wanted, 1e-5)


def test_a_right_hand_side_may_span_the_range_of_its_dtype(reference):
    b = np.array([1e30, 1e-30], np.float32)
    np.testing.assert_allclose(lg.linalg.solve(2 * np.eye(2, dtype=np.float32), b), b / 2, 1e-6)
    np.testing.assert_allclose(lg.linalg.inv(np.diag(b)), np.diag(1 / b), 1e-6)


def test_a_determinant_overflows_only_if_it_is_itself_out_of_range(reference):
    a = np.diag(np.array([1e30, 1e30, -1e-30, 1e-30], np.float32))
    np.testing.assert_allclose(lg.linalg.det(a), -1, 1e-6)
    huge = gaussian(40, 40) * np.float32(1e30)
    assert np.isinf(lg.linalg.det(huge))
    np.testing.assert_allclose(lg.linalg.slogdet(huge), np.linalg.slogdet(exact(huge)), 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_a_zero_pivot_gives_a_determinant_of_zero(dtype, reference):
    a = np.array(SINGULAR[3:], dtype)
    sign, logarithm = lg.linalg.slogdet(a)
    assert lg.linalg.det(a).tolist() == sign.tolist() == [0] * 3
    assert logarithm.tolist() == [-np.inf] * 3


def test_the_gradient_of_a_singular_determinant_is_the_cofactors(reference):
    a = np.array([*SINGULAR, np.diag([1e-10, 1e-10, 0])], np.float64)
    cofactors = np.cross(np.roll(a, -1, axis=1), np.roll(a, -2, axis=1))
    found = lg.grad(lambda x: lg.linalg.det(x).sum())(a)
    sizes = np.abs(a).max(axis=(1, 2), keepdims=True)
    assert (np.abs(np.asarray(found) - cofactors) <= 1e-14 * sizes**2).all()


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_the_gradient_of_a_nilpotent_determinant_is_the_cofactors(dtype, reference):
    n = 24
    a = np.array([np.eye(n, k=1), np.triu(np.ones((n, n)), 1), np.eye(n, k=2), np.eye(n)], dtype)
    cofactors = [-np.eye(n, k=1 - n)] * 2 + [np.zeros((n, n)), np.eye(n)]
    found = lg.grad(lambda x: lg.linalg.det(x).sum().real)(a)
    np.testing.assert_allclose(found, cofactors, atol=100 * np.finfo(dtype).eps)


def test_the_logarithm_of_thousands_of_pivots_is_finite(compiled_device):
    pivots = np.full(2100, 1.41, np.float32)
    found = lg.linalg.slogdet(np.diag(pivots))
    np.testing.assert_allclose(found, [1, np.log(exact(pivots)).sum()], 1e-6)


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 3), (4, 2, 3, 5)), ((4, 1, 3, 3), (2, 3, 1)), ((2, 3, 3), (3,)), ((1, 3, 3), (0, 3, 2))],
)
def test_the_leading_axes_of_a_solve_broadcast(left, right, reference):
    a, b = gaussian(*left, dtype=np.float64), gaussian(*right, dtype=np.complex128)
    assert_close(lg.linalg.solve(a, b), np.linalg.solve(a, b))


@pytest.mark.parametrize("shape", [(6, 3), (3, 6), (0, 2), (2, 0)], ids=str)
@pytest.mark.parametrize("rank", [2, 3])
def test_least_squares_agrees_with_numpy_at_any_rank(shape, rank, reference):
    left, right = (gaussian(n, rank, dtype=np.complex128) for n in shape)
    a, b = left @ adjoint(right), gaussian(shape[0], 2, dtype=np.complex128)
    x, _, count, values = np.linalg.lstsq(a, b)
    wanted = [x, np.sum(np.abs(a @ x - b) ** 2, axis=0), np.int64(count), values]
    for found, value in zip(lg.linalg.lstsq(a, b), wanted, strict=True):
        np.testing.assert_allclose(np.asarray(found), value, atol=1e-12, strict=True)
    assert_close(lg.linalg.lstsq(a, b[:, 0]).solution, x[:, 0])


@pytest.mark.parametrize("powers", [[0, 1, 2, 3], [0, 1, 1, 0]], ids=str)
def test_least_squares_finds_the_rank_of_a_long_recording(powers, compiled_device):
    a = (np.linspace(0, 1, 200_000)[:, None] ** powers * [1, 1, 0.3, 0.7]).astype(np.float32)
    x, _, rank, _ = np.linalg.lstsq(exact(a), exact(a).sum(1), 1e-6)
    found = lg.linalg.lstsq(a, a.sum(1))
    assert found.rank.item() == rank
    np.testing.assert_allclose(found.solution, x, atol=1e-4)


def test_long_constant_columns_have_a_rank_of_one(compiled_device):
    a = np.full((500_000, 1), 0.37, np.float32) * np.array([1, 0.3], np.float32)
    wanted = np.linalg.svdvals(exact(a))
    np.testing.assert_allclose(lg.linalg.svdvals(a), wanted, atol=1e-6 * wanted[0])


def test_least_squares_drops_the_singular_values_below_rcond(reference):
    result = lg.linalg.lstsq(np.diag([2, 1e-3]), np.ones(2), rcond=np.array([1e-2, 1e-5]))
    assert_close(result.solution, np.array([[0.5, 0], [0.5, 1e3]]))
    assert result.rank.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("solve", [(3, 4), (3,)], "solve needs square matrices"),
        ("solve", [(5, 3, 3), (5, 3)], r"need a right-hand side of shape \[3\] or \[..., 3, k\]"),
        ("solve", [(2, 3, 3), (4, 3, 1)], "do not broadcast"),
        ("lstsq", [(3, 2), ()], "not a scalar"),
        ("eigvalsh", [(3,)], "eigvalsh needs two axes or more"),
        ("cross", [(2,), (2,)], "must have size 3"),
        ("outer", [(2, 2), (2,)], "must have 1 axes"),
    ],
)
def test_a_wrong_shape_is_named(name, shapes, message, reference):
    with pytest.raises(lg.ShapeError, match=message):
        getattr(lg.linalg, name)(*map(lg.ones, shapes))


@pytest.mark.parametrize(("n", "dtype"), [(16, "f"), (45, "f"), (200, "f"), (100, "d")])
def test_wilkinsons_growth_matrix_is_solved_and_changes_no_other(n, dtype, compiled_device):
    a, b = gaussian(3, n, n, dtype=dtype), gaussian(3, n, 1, dtype=dtype)
    alone = np.asarray(lg.linalg.solve(a, b))[2]
    a[:2] = np.eye(n) - np.tri(n, k=-1)
    a[:2, :, -1] = np.ones(n), np.random.default_rng(0).uniform(0.5, 1, n)
    # NumPy's own LU meets the same growth.
    inverse, limit = np.linalg.pinv(exact(a[:2])), 500 * np.finfo(dtype).eps
    x = np.asarray(lg.linalg.solve(a, b))
    assert_each_close(x[:2], inverse @ b[:2], limit)
    assert_each_close(lg.linalg.inv(a[:2]), inverse, limit)
    wanted = np.log(np.linalg.svdvals(exact(a[:2]))).sum(1)
    np.testing.assert_allclose(lg.linalg.slogdet(a[:2]).logabsdet, wanted, limit)
    np.testing.assert_array_equal(x[2], alone)


@pytest.mark.parametrize("n", [20, 70, 200])
@pytest.mark.parametrize(("dtype", "power", "limit"), [("f8", 465, 1e-11), ("f4", 55, 1e-4)])
def test_a_long_band_is_solved_with_scales_far_apart(n, dtype, power, limit, compiled_device):
    random, offsets = np.random.default_rng(0), np.arange(n) - np.arange(n)[:, None]
    below, above = (offsets == -1) * 1.0, (offsets == 1) * 1.0
    bands = np.stack([below + above, below, above, 0.01 * below + above] * 4)
    bands = 4.5 * np.eye(n) + bands * random.normal(size=bands.shape)
    bands[-1] = np.eye(n) + 0.001 * below + 0.9 * above
    rows, columns = 2.0 ** random.integers(-power, power, (2, 16, n, 1))
    x = random.normal(size=(16, n, 1))
    a, b = (rows * bands * columns.mT).astype(dtype), (rows * (bands @ x)).astype(dtype)
    assert abs(np.asarray(lg.jit(lg.linalg.solve)(a, b)) * columns - x).max() < limit
