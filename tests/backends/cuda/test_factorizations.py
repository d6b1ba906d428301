"""The kernels for solves, inverses, LU, Cholesky and QR, at the sizes where their teams change."""

import numpy as np
import pytest

import legato as lg
from tests.ops.linalg.matrices import (
    adjoint,
    assert_each_close,
    assert_orthonormal,
    exact,
    gaussian,
    unitary,
)
from tests.support import kernel_names

SIZES = [(1, "F"), (2, "f"), (3, "D"), (6, "d"), (8, "F"), (13, "f"), (16, "D"), (27, "F")]
SIZES += [(11, "F"), (20, "d"), (30, "D"), (40, "d"), (64, "D"), (80, "F"), (96, "f")]
# No multiple of the matrices in a block.
BATCH = 37


def conditioned(batch, n, dtype, condition=10):
    u, v = unitary(2, batch, n, n, dtype=np.promote_types(dtype, "d"))
    return ((u * np.geomspace(1, 1 / condition, n)) @ v).astype(dtype)


def limit(dtype):
    return 100 * np.finfo(dtype).eps


def square_results(a, b):
    lower = lg.linalg.cholesky(a @ adjoint(a))
    return lg.linalg.solve(a, b), lg.linalg.inv(a), *lg.linalg.slogdet(a), lower


def check_square(results, a, b):
    x, inverse, sign, logarithm, lower = results
    wide, tolerance = exact(a), limit(a.dtype)
    assert_each_close(x, np.linalg.solve(wide, b), tolerance)
    assert_each_close(inverse, np.linalg.inv(wide), tolerance)
    assert_each_close(lower, np.linalg.cholesky(wide @ adjoint(wide)), tolerance)
    wanted = np.linalg.slogdet(wide)
    np.testing.assert_allclose([exact(sign), exact(logarithm)], wanted, tolerance, tolerance)


def check_qr(factors, a, mode="reduced"):
    for found, wanted in zip(factors, np.linalg.qr(exact(a), mode), strict=True):
        assert_each_close(found, wanted, 5 * limit(a.dtype))
    assert_orthonormal(factors[0], limit(a.dtype) / 4)


@pytest.mark.parametrize(("n", "dtype"), SIZES)
def test_square_matrices_agree_with_numpy(gpu, n, dtype):
    a, b = conditioned(BATCH, n, dtype), gaussian(BATCH, n, n % 5 * n + 1, dtype=dtype)
    check_square(lg.jit(square_results)(a, b), a, b)


@pytest.mark.parametrize(("n", "dtype"), [(5, "F"), (35, "F")])
def test_the_gradient_of_a_solve_is_that_of_the_adjoint(any_gpu, n, dtype):
    scales = 2.0 ** np.random.default_rng(0).integers(-20, 20, (2, BATCH, n, 1))
    left, right = scales.astype(dtype)
    core, (b, g) = conditioned(BATCH, n, dtype), gaussian(2, BATCH, n, 3, dtype=dtype)
    pull = lg.jit(lambda a, b, g: lg.vjp(lambda b: lg.linalg.solve(a, b), b)[1](g))
    (found,) = pull(left * core * right.mT, b, g * right)
    assert_each_close(exact(found) * left, np.linalg.solve(adjoint(exact(core)), g), limit(dtype))


def test_one_matrix_takes_any_number_of_right_hand_sides(gpu):
    a = conditioned(1, 7, "f")[0]
    for count in (0, 1, 2, 3, 17, 5000):
        b = gaussian(count, 7, 1)
        assert_each_close(lg.linalg.solve(a, b), np.linalg.solve(exact(a), b), limit("f"))


@pytest.mark.parametrize("n", [8, 33])
def test_an_ill_conditioned_solve_leaves_a_residual_of_rounding_errors(gpu, n):
    a = conditioned(BATCH, n, "f", 1e5)
    b = a @ gaussian(BATCH, n, 1)
    assert_each_close(exact(a) @ exact(lg.linalg.solve(a, b)), exact(b), limit("f") / 10)


@pytest.mark.parametrize("n", [8, 33])
def test_a_bad_matrix_changes_no_bit_of_those_in_its_warp(gpu, n):
    good = conditioned(BATCH, n, "f")
    good = good @ good.mT
    grades = np.geomspace(1e-15, 1e15, n)
    good[2::4] *= np.outer(grades, grades).astype("f")
    mixed = good.copy()
    mixed[1::8, -1, 0], mixed[3::8, -1, 0], mixed[5::8] = np.nan, np.inf, 0
    mixed[7::8] = np.eye(n) - np.tri(n, k=-1)
    mixed[7::8, :, -1] = 1
    for function in (lg.linalg.inv, lg.linalg.cholesky, lg.linalg.qr, lg.linalg.det):
        for alone, beside in zip(
            *(lg.tree.leaves(function(x)) for x in (good, mixed)), strict=True
        ):
            np.testing.assert_array_equal(np.asarray(alone)[::2], np.asarray(beside)[::2])
            assert not np.isfinite(np.asarray(beside)[[1, 3]]).any()


@pytest.mark.parametrize(
    ("m", "n", "dtype", "mode"),
    [
        (1, 1, "F", "reduced"),
        (8, 8, "F", "reduced"),
        (3, 7, "d", "reduced"),
        (7, 3, "D", "complete"),
        (40, 5, "f", "complete"),
        (50, 33, "F", "reduced"),
        (96, 96, "d", "reduced"),
        (700, 6, "F", "reduced"),
        (3000, 40, "f", "reduced"),
    ],
)
def test_qr_has_lapacks_signs(gpu, m, n, dtype, mode):
    a = gaussian(BATCH, m, n, dtype=dtype) + 2 * m**0.5 * np.eye(m, n, dtype=dtype)
    a[::2] *= -1
    check_qr(lg.jit(lambda a: lg.linalg.qr(a, mode=mode))(a), a, mode)


def test_one_program_factors_recordings_of_any_length(gpu):
    program = lg.jit(lg.linalg.qr).compile(lg.Spec(["batch", "frames", 4], lg.complex64))
    for batch, frames in [
        (0, 9),
        (3, 0),
        (3, 2),
        (70, 16),
        (5, 17),
        (5, 400),
        (3, 5000),
        (2, 90_001),
    ]:
        a = gaussian(batch, frames, 4, dtype="F")
        if frames:
            check_qr(program(a), a)
        else:
            assert [x.shape for x in program(a)] == [(3, 0, 0), (3, 0, 4)]


def test_one_program_takes_any_size_up_to_its_bound(gpu):
    def function(a, b):
        return square_results(a, b), lg.linalg.qr(a)

    size = lg.Dim("n", max=20)
    program = lg.jit(function).compile(lg.Spec([BATCH, size, size]), lg.Spec([BATCH, size, 1]))
    for n in (1, 5, 8, 9, 20):
        a, b = conditioned(BATCH, n, "f"), gaussian(BATCH, n, 1)
        results, factors = program(a, b)
        check_square(results, a, b)
        check_qr(factors, a)
    empty, _ = program(np.zeros((BATCH, 0, 0), "f"), np.zeros((BATCH, 0, 1), "f"))
    assert empty[2].tolist() == [1] * BATCH


def test_loading_and_scaling_fuse_into_a_solve(gpu):
    a, b = conditioned(BATCH, 6, "F"), gaussian(BATCH, 6, dtype="F")
    found = lg.jit(lambda a, b: 2 * lg.linalg.solve(a.mT + 3 * lg.eye(6), b.conj()[..., None]))(
        a, b
    )
    wanted = 2 * np.linalg.solve(exact(a).mT + 3 * np.eye(6), b.conj()[..., None])
    assert_each_close(found, wanted, limit("F"))


@pytest.mark.parametrize(
    ("name", "kernel"), [("inv", "inv"), ("cholesky", "cholesky"), ("qr", "householder")]
)
@pytest.mark.parametrize(
    ("n", "dtype", "target"), [(8, lg.complex64, "sm_90"), (32, lg.complex128, "sm_75")]
)
def test_a_factorisation_is_one_kernel(name, kernel, n, dtype, target):
    spec = lg.Spec([BATCH, n, n], dtype)
    assert kernel_names(getattr(lg.linalg, name), spec, target=target) == [kernel]


def test_gradients_use_the_kernels():
    def loss(a):
        return lg.linalg.solve(a, a[..., :1]).sum() + lg.linalg.slogdet(a).logabsdet.sum()

    names = kernel_names(lg.value_and_grad(loss), lg.Spec([BATCH, 4, 4]))
    assert [names.count(name) for name in ("lu_solve", "lu", "inv", "solve")] == [2, 1, 1, 0]


def test_a_matrix_that_does_not_fit_is_declined_with_the_reason():
    program = lg.jit(lg.linalg.cholesky).compile(
        lg.Spec([2, 96, 96], lg.complex128), target="sm_75"
    )
    assert "fit in shared memory" in program.explain().declined[0]
