"""The first and second derivatives of `lg.linalg`, against PyTorch's."""

import numpy as np
import pytest
import torch

import legato as lg
from tests.ops.linalg.matrices import adjoint, exact, gaussian, unitary, with_eigenvalues
from tests.support import assert_close


def eigh(xp, a):
    values, vectors = xp.linalg.eigh(a + adjoint(a))
    return [values, vectors[..., 1:] @ adjoint(vectors[..., 1:]), abs(vectors)]


def svd(xp, a):
    u, s, vh = xp.linalg.svd(a, full_matrices=False)
    return [s, u @ vh, u[..., :1] @ vh[..., :1, :]]


def norms(xp, a):
    return [
        *(xp.linalg.vector_norm(a, ord=order) for order in (2, 1, 3, -1.5, np.inf)),
        *(xp.linalg.matrix_norm(a, ord=order) for order in ("fro", "nuc", 1, -2, np.inf)),
    ]


SQUARE = {
    "solve": lambda xp, a: [xp.linalg.solve(a, a[..., :2] ** 2)],
    "inv": lambda xp, a: [xp.linalg.inv(a), xp.linalg.matrix_power(a, -3)],
    "det": lambda xp, a: [xp.linalg.det(a), *xp.linalg.slogdet(a)],
    "cholesky": lambda xp, a: [xp.linalg.cholesky(a @ adjoint(a), upper=True)],
    "eigh": eigh,
}
RECTANGULAR = {
    "qr": lambda xp, a: [*xp.linalg.qr(a)],
    "svd": svd,
    "pinv": lambda xp, a: [xp.linalg.pinv(a)],
    "lstsq": lambda xp, a: [xp.linalg.lstsq(a, a[..., :2] ** 2).solution],
    "norms": norms,
}
CASES = [
    *(pytest.param(f, (2, 3, 3), id=name) for name, f in SQUARE.items()),
    *(pytest.param(f, (2, 4, 3), id=f"tall {name}") for name, f in RECTANGULAR.items()),
    *(pytest.param(f, (2, 2, 4), id=f"wide {name}") for name, f in RECTANGULAR.items()),
]


def loss(xp, function, a):
    """Every element of every result counts, with a weight of its own."""
    total = 0
    for y in function(xp, a):
        flat = y.reshape(-1)
        total = total + (flat * xp.exp(1j * xp.arange(flat.shape[0], dtype=xp.float64) + 1j)).sum()
    return total.real


def pytorch_derivatives(function, a, direction):
    x = torch.tensor(a, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(torch, function, x), x, create_graph=True)
    (second,) = torch.autograd.grad(gradient, x, torch.tensor(direction))
    return [y.detach().resolve_conj().numpy() for y in (gradient, second)]


def gradient_of(function):
    return lg.grad(lambda a: loss(lg, function, a))


@pytest.mark.parametrize(("function", "shape"), CASES)
@pytest.mark.parametrize("dtype", [np.complex128, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_first_and_second_derivatives_agree_with_pytorch(function, shape, dtype, reference):
    a, direction = gaussian(2, *shape, dtype=dtype)
    found = lg.jvp(gradient_of(function), (a,), (direction,))
    assert_close(list(found), pytorch_derivatives(function, a, direction), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("function", "shape"), CASES)
def test_reverse_mode_twice_agrees_with_pytorch_at_dynamic_sizes(function, shape, device):
    def derivatives(a, direction):
        gradient, pullback = lg.vjp(gradient_of(function), a)
        return [gradient, *pullback(direction)]

    a, direction = gaussian(2, *shape, dtype=np.complex128)
    spec = lg.Spec([lg.Dim(name, min=2) for name in ("batch", "m", "n")], a.dtype)
    found = lg.jit(derivatives).compile(spec, spec)(a, direction)
    assert_close(found, pytorch_derivatives(function, a, direction), 1e-9)


def test_the_gradients_of_cholesky_and_eigh_are_hermitian_as_pytorchs_are(reference):
    def function(xp, a):
        return [abs(xp.linalg.cholesky(a)), xp.linalg.eigvalsh(a), abs(xp.linalg.eigh(a)[1])]

    a = with_eigenvalues([1, 2, 4], np.complex128)
    assert_close(gradient_of(function)(a), pytorch_derivatives(function, a, a)[0])


def slope(function, a, direction):
    """By central differences of NumPy's, since PyTorch has no finite gradient here."""
    ahead, behind = (loss(np, function, a + step * direction) for step in (1e-6, -1e-6))
    return (ahead - behind) / 2e-6


def symmetric_sum(xp, a):
    return [(xp.linalg.eigvalsh(a + adjoint(a)) ** 3).sum()]


def projectors(xp, a):
    vectors = xp.linalg.eigh(a + adjoint(a)).eigenvectors
    return [vectors[:, :3] @ adjoint(vectors[:, :3]), abs(vectors[:, 3]) ** 2]


def polar_factor(xp, a):
    u, _, vh = xp.linalg.svd(a + 3 * xp.eye(4, dtype=a.dtype))
    return [u @ vh]


@pytest.mark.parametrize("function", [symmetric_sum, projectors, polar_factor])
def test_a_function_that_needs_no_basis_has_its_gradient_where_values_repeat(function, reference):
    gradient, direction = lg.jit(gradient_of(function)), gaussian(4, 4, dtype=np.complex128)
    for values in ([1, 1, 1, 2], [0, 0, 0, 2]):
        for a in (np.diag(values).astype(complex), with_eigenvalues(values, complex)):
            found = np.vdot(gradient(a), direction).real
            assert found == pytest.approx(slope(function, a, direction), 1e-6)


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_whitening_a_loaded_covariance_has_its_gradient_in_float32(name, reference):
    def whitener(xp, a):
        a = a + adjoint(a)
        values, vectors = xp.linalg.eigh(a) if name == "eigh" else xp.linalg.svd(a)[1::-1]
        return [(vectors * values[:, None] ** -0.5) @ adjoint(vectors)]

    steering = gaussian(20, 6, 1, dtype=np.complex128)
    a = (steering @ adjoint(steering) + 1e-4 * np.eye(6)).astype(np.complex64)
    wanted = pytorch_derivatives(whitener, exact(a), exact(a))[0]
    # Each has the noise of a division by the gaps that rounding happened to leave.
    errors = np.linalg.matrix_norm(exact(gradient_of(whitener)(a)) - wanted)
    assert np.median(errors / np.linalg.matrix_norm(wanted)) < 0.01


def test_a_gradient_that_equal_eigenvalues_lose_is_nan_as_in_pytorch(reference):
    def square_root(xp, a):
        values, vectors = xp.linalg.eigh(a)
        return [(vectors * values**0.5) @ vectors.mT]

    a = np.eye(3)
    assert np.isnan(pytorch_derivatives(square_root, a, a)[0]).any()
    assert np.isnan(gradient_of(square_root)(a)).any()
    assert np.isnan(lg.jvp(lambda x: square_root(lg, x)[0], (a,), (a + 1,))[1]).any()


def test_a_logarithm_at_the_identity_has_no_gradient_of_zero(reference):
    def entry(a):
        values, vectors = lg.linalg.eigh(a)
        return ((vectors * lg.log(values)) @ vectors.mT)[0, 1]

    # It is 1/2 there, but every cotangent is 0.
    assert np.isnan(lg.grad(entry)(np.eye(3))[0, 1])


@pytest.mark.parametrize("name", ["qr", "svd"])
def test_the_columns_that_complete_a_basis_have_derivatives(name, reference):
    def complement(xp, a):
        q = (xp.linalg.qr(a, mode="complete") if name == "qr" else xp.linalg.svd(a))[0][:, 2:]
        return [q @ adjoint(q)]

    a, direction = gaussian(2, 5, 2, dtype=np.complex128)
    found = np.vdot(gradient_of(complement)(a), direction).real
    assert found == pytest.approx(slope(complement, a, direction), 1e-6)


def test_the_gradient_of_pinv_needs_neither_full_rank_nor_distinct_values(reference):
    function, a = RECTANGULAR["pinv"], unitary(5, 2) @ unitary(4, 2).T
    assert_close(gradient_of(function)(a), pytorch_derivatives(function, a, a)[0], 1e-10)


@pytest.mark.parametrize("order", [2, 1, 3, np.inf])
def test_the_gradient_of_a_norm_at_zero_is_zero(order, reference):
    assert lg.grad(lambda x: lg.linalg.vector_norm(x, ord=order))(lg.zeros(2)).tolist() == [0, 0]


def test_forward_mode_is_nan_for_the_vectors_of_values_that_only_rounding_parts(reference):
    a, direction = with_eigenvalues([1, 1 + 4e-16, 3]), gaussian(3, 3, dtype=np.float64)
    a[0, 0] += 4e-16
    (values, vectors), (_, moved) = lg.jvp(lg.linalg.eigh, (a,), (direction + direction.T,))
    assert values[0].item() != values[1].item()
    assert np.isnan(moved[:, :2]).all()
    lone = np.asarray(vectors)[:, 2]
    wanted = np.linalg.pinv(3 * np.eye(3) - a, 1e-9) @ (direction + direction.T) @ lone
    np.testing.assert_allclose(moved[:, 2], wanted, atol=1e-12)


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_values_and_vectors_may_come_from_separate_calls(name, reference):
    def cube(xp, a):
        if name == "eigh":
            values, (_, u) = xp.linalg.eigvalsh(a + adjoint(a)), xp.linalg.eigh(a + adjoint(a))
        else:
            values, (u, _, _) = xp.linalg.svdvals(a + adjoint(a)), xp.linalg.svd(a + adjoint(a))
        return [(u * values**3) @ adjoint(u)]

    a, direction = with_eigenvalues([1, 1, 1, 2], complex), gaussian(4, 4, dtype=np.complex128)
    found = np.vdot(lg.jit(gradient_of(cube))(a), direction).real
    assert found == pytest.approx(slope(cube, a, direction), 1e-6)
