"""The float32 gradients of matrix functions where eigenvalues differ only by rounding."""

import numpy as np
import pytest
import scipy.linalg
import torch

import legato as lg
from tests.ops.linalg.matrices import adjoint, exact, gaussian, unitary

COUNT, SIZE = 40, 6
WEIGHTS = gaussian(COUNT, SIZE, SIZE, dtype=np.complex64, seed=1)


def weighted_sum(xp, left, values, right):
    weights = xp.asarray(WEIGHTS[: left.shape[0]] + adjoint(WEIGHTS[: left.shape[0]]))
    return ((left * values[:, None]) @ right * weights.conj()).real.sum()


def whitener(xp, a):
    values, vectors = xp.linalg.eigh(a)
    return weighted_sum(xp, vectors, values**-0.5, adjoint(vectors))


def whitener_by_svd(xp, a):
    u, s, vh = xp.linalg.svd(a)
    return weighted_sum(xp, u, s**-0.5, vh)


def with_log_determinant(xp, a):
    values, vectors = xp.linalg.eigh(a)
    return weighted_sum(xp, vectors, values**-0.5, adjoint(vectors)) + xp.log(values).sum()


def logarithm(xp, a):
    values, vectors = xp.linalg.eigh(a)
    return weighted_sum(xp, vectors, xp.log(values), adjoint(vectors))


def whiteners_gradient(a):
    """By Daleckii and Krein's formula, with difference quotients in which nothing cancels."""
    values, vectors = np.linalg.eigh(exact(a))
    first, second = np.sqrt(values)[:, None], np.sqrt(values)[:, :, None]
    weights = adjoint(vectors) @ exact(WEIGHTS + adjoint(WEIGHTS)) @ vectors
    return vectors @ (-weights / (first * second * (first + second))) @ adjoint(vectors)


def gradient(function, a):
    return exact(lg.grad(lambda a: function(lg, a))(a))


def pytorch_gradient(function, a):
    x = torch.tensor(a, requires_grad=True)
    function(torch, x).backward()
    return x.grad.resolve_conj().numpy()


def errors(found, wanted):
    return np.nan_to_num(
        np.linalg.matrix_norm(found - wanted) / np.linalg.matrix_norm(wanted), nan=9
    )


def hermitian(a):
    return ((a + adjoint(a)) / 2).astype(np.complex64)


def with_spectrum(values):
    q = unitary(COUNT, SIZE, SIZE, dtype=np.complex128)
    return hermitian((q * values) @ adjoint(q))


def loaded_covariances(loading):
    steering = gaussian(COUNT, SIZE, 1, dtype=np.complex128)
    return hermitian(steering @ adjoint(steering) + loading * np.eye(SIZE))


@pytest.mark.parametrize("function", [whitener, whitener_by_svd, with_log_determinant])
@pytest.mark.parametrize("where", ["reference", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gradient_is_as_accurate_as_the_clusters_eigenvalues(function, where):
    cases = [(loaded_covariances(x), 1e-6 / x + 2e-6) for x in (1e-4, 1e-3, 1e-2, 1e-1, 1)]
    for a, limit in [*cases, (with_spectrum([2, 2, 2, 5, 5, 5]), 2e-6)]:
        wanted = whiteners_gradient(a)
        if function is with_log_determinant:
            wanted += np.linalg.inv(exact(a))
        with lg.default_device(where):
            ours = errors(gradient(function, a), wanted)
        theirs = errors(pytorch_gradient(function, a), wanted)
        assert np.quantile(ours, 0.9) <= limit
        assert np.median(ours) <= 1.25 * np.median(theirs)


def test_a_single_pair_needs_no_gap(reference):
    a = with_spectrum([1, 2, 2, 3, 4, 5])
    assert errors(gradient(whitener, a), whiteners_gradient(a)).max() < 1e-5


def test_gaps_that_are_more_than_rounding_have_no_more_noise_than_in_pytorch(reference):
    a = with_spectrum(2 + 1e-4 * np.arange(SIZE))
    ours, theirs = (
        errors(f(whitener, a), whiteners_gradient(a)) for f in (gradient, pytorch_gradient)
    )
    assert np.median(ours) <= 1.1 * np.median(theirs)


def two_functions(xp, a):
    """The second shows on no diagonal if the vectors are the axes."""
    values, vectors = xp.linalg.eigh(a)
    square = (vectors * values[:, None] ** 2) @ adjoint(vectors)
    return weighted_sum(xp, vectors, values**-0.5, adjoint(vectors)) + square[:, 0, 1].real.sum()


@pytest.mark.parametrize("function", [two_functions, logarithm])
def test_a_limit_that_the_cotangents_do_not_show_is_nan_as_in_pytorch(function, reference):
    a = np.array([np.eye(SIZE), np.diag([1, 1, 2, 3, 4, 5])], np.complex64)
    for found in (gradient(function, a), pytorch_gradient(function, a)):
        assert np.isnan(found).any((1, 2)).all()


def test_a_logarithm_at_a_repeated_one_is_right_or_nan(reference):
    a = loaded_covariances(1)
    found = gradient(logarithm, a)
    is_right = errors(found, pytorch_gradient(logarithm, exact(a))) < 1e-4
    assert (is_right | np.isnan(found).any((1, 2))).all()


@pytest.mark.parametrize("name", ["eigh", "eigvalsh"])
def test_equal_eigenvalues_alone_have_pytorchs_gradient(name, reference):
    def function(xp, a):
        values = xp.linalg.eigh(a)[0] if name == "eigh" else xp.linalg.eigvalsh(a)
        return ((values - xp.arange(3)) ** 2).sum()

    a = np.eye(3, dtype=np.float32)
    np.testing.assert_allclose(gradient(function, a), pytorch_gradient(function, a))


def square_root(a):
    values, vectors = lg.linalg.eigh(a)
    return (vectors * values**0.5) @ vectors.mT


def polar_factor(a):
    u, _, vh = lg.linalg.svd(a)
    return u @ vh


@pytest.mark.parametrize("gap", [0, 2**-51])
def test_a_slope_that_no_value_sees_is_not_taken_as_zero(gap, reference):
    """An entry off the diagonal does not depend on a diagonal matrix's eigenvalues."""
    jacobian = np.asarray(lg.jacrev(square_root)(np.diag([2.0, 2 + gap, 4, 9])))
    assert np.isnan(jacobian[0, 1, 0, 1])
    if gap:
        assert jacobian[2, 3, 2, 3] == pytest.approx(0.5 / (2 + 3))


def second_derivative(function, a, direction):
    product = lg.jit(lg.grad(lambda a: (lg.grad(function)(a) * direction).sum()))
    return np.vdot(product(a), direction)


@pytest.mark.parametrize("function", [square_root, polar_factor])
def test_reverse_mode_twice_is_nan_for_the_vectors_of_repeated_values(function, device):
    q, weights = unitary(4, 4, dtype=np.float64), gaussian(4, 4, dtype=np.float64)
    for values in ([2, 2, 3, 5], [2, 2, 2, 5], [2, 2, 2, 2]):
        a = (q * values) @ q.T
        assert np.isnan(second_derivative(lambda a: (function(a) * weights).sum(), a, weights))


def test_reverse_mode_twice_is_right_for_repeated_singular_values_alone(reference):
    u, v = unitary(2, 4, 4, dtype=np.float64)
    a, direction = (u * [2, 2, 2, 5]) @ v, gaussian(4, 4, dtype=np.float64)
    found = second_derivative(lambda a: (lg.linalg.svdvals(a) ** 2).sum(), a, direction)
    assert found == pytest.approx(2 * (direction**2).sum())


def test_a_cotangent_of_nan_is_not_lost_where_all_values_are_equal(reference):
    _, pull = lg.vjp(lambda a: lg.linalg.eigh(a).eigenvectors, np.eye(2))
    assert np.isnan(pull(np.full((2, 2), np.nan))[0]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["circulant", "diagonal", "ones", "rank one", "generic"])
def test_two_functions_read_at_any_entries_are_right_or_nan(kind, dtype, reference):
    eye, v, q = np.eye(4), gaussian(4, 1, dtype=np.float64), unitary(4, 4, dtype=np.float64)
    a = {
        "circulant": 4 * eye + np.roll(eye, 1, 0) + np.roll(eye, -1, 0),
        "diagonal": np.diag([2, 2 + 2 * np.finfo(dtype).eps, 3, 4]),
        "ones": 0.7 * eye + 1,
        "rank one": 0.7 * eye + v @ v.T,
        "generic": (q * [2, 2, 3, 4]) @ q.T,
    }[kind].astype(dtype)
    entries = np.concatenate([np.eye(16).reshape(16, 4, 4), gaussian(1, 4, 4, dtype=np.float64)])
    entries = (entries + entries.mT).astype(dtype)
    first, second = np.repeat(entries, 17, 0), np.tile(entries, (17, 1, 1))

    def loss(a):
        w, v = lg.linalg.eigh(a)
        root, square = ((v * w[:, None] ** power) @ v.mT for power in (0.5, 2))
        return (root * first + square * second).sum()

    w, v = np.linalg.eigh(exact(a))
    slopes = 1 / (w**0.5 + w[:, None] ** 0.5), w + w[:, None]
    wanted = v @ (v.T @ first @ v * slopes[0] + v.T @ second @ v * slopes[1]) @ v.T
    found = np.asarray(lg.grad(loss)(np.broadcast_to(a, first.shape)))
    assert ((errors(found, wanted) < 0.05) | np.isnan(found).any((1, 2))).all()


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_a_logarithms_entries_at_a_symmetric_tie_are_right_or_nan(name, reference):
    q, w = scipy.linalg.hadamard(8) / 8**0.5, np.array([1] * 6 + [3, 4])
    entries = np.eye(64).reshape(64, 8, 8)
    entries = (entries + entries.mT).astype(np.float32)

    def loss(a):
        found = getattr(lg.linalg, name)((a + a.mT) / 2)
        u, values, vh = found if name == "svd" else (found[1], found[0], found[1].mT)
        return ((u * lg.log(values)[:, None]) @ vh * entries).sum()

    gaps = w - w[:, None]
    slopes = np.where(gaps, np.log(w / w[:, None]) / np.where(gaps, gaps, 1), 1 / w)
    found = np.asarray(lg.grad(loss)(np.broadcast_to((q * w) @ q.T, entries.shape).astype("f4")))
    is_right = errors(found, q @ (q.T @ entries @ q * slopes) @ q.T) < 0.05
    assert (is_right | np.isnan(found).any((1, 2))).all()
