"""Linear algebra under `torch.compile`, beyond op_db's samples: complex matrices, and bad ones."""

import pytest
import torch
from torch import linalg

import legato as lg
import legato.torch
from tests.torch.support import assert_agree, compiled, tensors


def gram(a):
    return a @ a.mH + torch.eye(a.shape[-1], device=a.device)


def ldl(a, b):
    # PyTorch has no Hermitian form on a GPU.
    hermitian = not a.is_cuda
    a = (a + (a.mH if hermitian else a.mT)).detach()
    packed, pivots = linalg.ldl_factor(a, hermitian=hermitian)
    return packed, pivots, linalg.ldl_solve(packed, pivots, b.detach(), hermitian=hermitian)


def reflections(a, b):
    packed, taus = torch.geqrf(a.detach())
    products = [torch.ormqr(packed, taus, b, transpose=t) for t in (False, True)]
    return packed, taus, products, torch.ormqr(packed, taus, b.mT, left=False)


def lu_solves(a, b):
    factors = linalg.lu_factor(a)
    return [linalg.lu_solve(*factors, b, adjoint=True), linalg.lu_solve(*factors, b.mT, left=False)]


#: Each takes square matrices and right-hand sides.
FUNCTIONS = {
    "cholesky": lambda a, b: torch.cholesky_solve(b, linalg.cholesky(gram(a), upper=True), True),
    "det": lambda a, b: (linalg.det(a), *linalg.slogdet(a)),
    "eigh": lambda a, b: (linalg.eigvalsh(a, "U"), linalg.eigh(gram(a))[1].abs()),
    "inv": lambda a, b: (linalg.inv(a), torch.cholesky_inverse(gram(a).tril())),
    "ldl": ldl,
    "lstsq": lambda a, b: (*linalg.lstsq(b, a, driver="gels"), linalg.lstsq(b, a)[0]),
    "lu": lambda a, b: (*linalg.lu(b), *linalg.lu(b.mT), lu_solves(a, b)),
    "matrix_exp": lambda a, b: (linalg.matrix_exp(a * 5), linalg.matrix_exp(a / 100)),
    "qr": lambda a, b: (*linalg.qr(b), reflections(a, b)),
    "solve": lambda a, b: (linalg.solve(a, b[0, :, 0]), linalg.solve(a[0], b.mT, left=False)),
    "svd": lambda a, b: (linalg.svdvals(b), linalg.pinv(b), linalg.svd(b, False)[0].abs()),
}


def with_gradients(function, *given):
    results = tensors(function(*given))
    loss = sum((x + 0.5).abs().sum() for x in results if x.requires_grad)
    return results, torch.is_tensor(loss) and torch.autograd.grad(loss, given, allow_unused=True)


def assert_agrees(name, dtype, place, **options):
    function = FUNCTIONS[name]
    given = [torch.randn(3, 6, k, dtype=dtype, device=place, requires_grad=True) for k in (6, 4)]
    found, wanted = (with_gradients(f, *given) for f in (compiled(function, **options), function))
    assert_agree(found, wanted, 1e-9 if dtype == torch.complex128 else 1e-3)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sampled(6)
def test_complex_results_and_gradients_agree(name, place):
    assert_agrees(name, torch.complex128, place)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_agree_with_dynamic_sizes(name, place):
    assert_agrees(name, torch.float32, place, dynamic=True)


def bad_matrices(place):
    """A good one, one whose second pivot is 0, and one that fails only as positive-definite."""
    rows = [[2, 1, 0], [1, 2, 0], [0, 0, 1]], [[1, 2, 0], [2, 4, 0], [0, 0, 1]]
    return torch.tensor([*rows, [[1, 0, 2], [0, 1, 0], [2, 0, 1]]], device=place).float()


def test_info_names_the_pivot_that_failed(place):
    def function(a):
        inverses, roots = linalg.inv_ex(a), linalg.cholesky_ex(a)
        return inverses.info, roots.info, inverses.inverse[::2], roots.L[0]

    a = bad_matrices(place)
    torch.testing.assert_close(compiled(function)(a), function(a))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: linalg.inv(a), "singular"),
        (lambda a: linalg.solve(a, a), "singular"),
        (lambda a: linalg.cholesky(a), "positive-definite"),
        (lambda a: linalg.cholesky_ex(a, check_errors=True).L, "positive-definite"),
        (lambda a: linalg.lu_factor(a), "singular|zero"),
        (lambda a: linalg.svdvals((3 - a).sqrt()), "non-finite"),
    ],
)
def test_a_matrix_that_eager_refuses_is_refused(function, message):
    torch.compiler.reset()
    a = bad_matrices("cpu")
    with lg.default_device("reference"):
        ours = compiled(function)
        assert_agree(ours(a[[0, 0, 0]]), function(a[[0, 0, 0]]))
        for run in (function, ours):
            with pytest.raises(RuntimeError, match=message):
                run(a)


def test_a_nearly_singular_system_is_solved_with_a_small_residual(place):
    steps = torch.arange(9.0, device=place)
    hilbert = 1 / (steps[:, None] + steps + 1)
    x = compiled(lambda a, b: linalg.solve(a, b))(hilbert, hilbert.sum(1))
    assert_agree(hilbert @ x, hilbert.sum(1), 1e-5)


def test_an_exported_program_inverts_and_refuses_a_singular_matrix():
    class Inverse(torch.nn.Module):
        def forward(self, a):
            return linalg.inv(a) + linalg.solve(a, a[0]) + linalg.cholesky(a)

    good, singular, _ = bad_matrices("cpu")
    with lg.default_device("reference"):
        program = legato.torch.load(torch.export.export(Inverse(), (good,)))
        assert_agree(torch.from_dlpack(program(good.numpy())), Inverse()(good))
        with pytest.raises(IndexError, match=r"singular|definite"):
            program(singular.numpy())


@pytest.mark.parametrize("backend", ["legato", "aot_eager"])
def test_gradients_are_right_where_pytorchs_own_formulas_are_kept(backend):
    def loss(a):
        return linalg.slogdet(a)[1] + linalg.det(a) + linalg.solve(a, a[0].sin()).sum()

    def function(a):
        return torch.func.grad(loss)(a.detach()), loss(a)

    torch.compiler.reset()
    a = bad_matrices("cpu")[2].requires_grad_()
    with lg.default_device("reference"):
        found = with_gradients(torch.compile(function, backend=backend, fullgraph=True), a)
    assert_agree(found, with_gradients(function, a))
