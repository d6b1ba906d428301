"""The linear algebra that is traced otherwise than PyTorch would.

Its gradients of solves and determinants reuse an LU, which legato's fused kernels do not give out.
Its checks of values would be dropped or break the graph. `lstsq` and `geqrf` lack rules for shapes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import legato as lg
from legato.torch.lowering.substitutes import define, differentiate_by, substitutes
from legato.torch.ops.linalg import INDEFINITE, SINGULAR
from legato.torch.ops.linalg_householder import geqrf

aten = torch.ops.aten

_det_backward = define(
    "det_backward(Tensor grad, Tensor a) -> Tensor",
    lambda grad, a: a.new_empty(a.shape),
    lambda grad, a: lg.vjp(lg.linalg.det, a)[1](grad)[0],
)


class _Det(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Tensor) -> Any:
        results = aten._linalg_det(a)
        ctx.mark_non_differentiable(*results[1:])
        ctx.save_for_backward(a)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> Any:
        return _det_backward(grad, *ctx.saved_tensors)


class _Slogdet(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Tensor) -> Any:
        results = aten._linalg_slogdet(a)
        ctx.mark_non_differentiable(*results[2:])
        ctx.save_for_backward(a, results[0])
        return results

    @staticmethod
    def backward(ctx: Any, of_sign: Tensor, of_log: Tensor, *unused: Tensor) -> Any:
        a, sign = ctx.saved_tensors
        grad = torch.complex(of_log, (of_sign * sign.conj()).imag) if a.is_complex() else of_log
        return grad[..., None, None] * torch.linalg.inv_ex(a).inverse.mH


class _Solve(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, left: bool, check_errors: bool) -> Any:
        results = aten._linalg_solve_ex(a, b, left=left, check_errors=check_errors)
        ctx.mark_non_differentiable(*results[1:])
        ctx.save_for_backward(a, results[0])
        ctx.left = left
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> Any:
        a, x = ctx.saved_tensors
        is_vector = x.ndim < a.ndim
        grad, x = (grad[..., None], x[..., None]) if is_vector else (grad, x)
        of_b = torch.linalg.solve_ex(a.mH, grad, left=ctx.left).result
        with torch._C._DisableAutocast():
            of_a = -(of_b @ x.mH if ctx.left else x.mH @ of_b)
        return of_a, of_b[..., 0] if is_vector else of_b, None, None


differentiate_by(aten._linalg_det.default, _Det)
differentiate_by(aten._linalg_slogdet.default, _Slogdet)
differentiate_by(aten._linalg_solve_ex.default, _Solve)


@substitutes(aten._linalg_check_errors.default)
def check_errors(info: Tensor, name: str, is_matrix: bool) -> None:
    problem = INDEFINITE if "cholesky" in name else SINGULAR
    torch._assert_async((info == 0).all(), f"{name}: {problem}")


@substitutes(aten.allclose.default)
def check_phases(a: Tensor, b: Tensor, *tolerances: Any) -> Any:
    """The gradients of complex eigenvectors and singular vectors ask this, and raise if false."""
    node = torch._C._current_autograd_node()
    if node is None or not node.name().startswith(("LinalgSvd", "LinalgEig")):
        return NotImplemented
    message = "the loss depends on the arbitrary phase of an eigenvector or a singular vector"
    torch._assert_async(torch.isclose(a, b, *tolerances).all(), message)
    return True


def _fake_geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    *batch, m, n = a.shape
    return a.new_empty(*batch, n, m).mT, a.new_empty((*batch, torch.sym_min(m, n)))


_geqrf = define("geqrf(Tensor a) -> (Tensor, Tensor)", _fake_geqrf, geqrf)


@substitutes(aten.geqrf.default)
def reflections(a: Tensor) -> Any:
    is_valid = a.ndim >= 2 and a.dtype.to_real() in (torch.float32, torch.float64)
    return _geqrf(a) if is_valid and not a.requires_grad else NotImplemented


def _full_rank_solution(a: Tensor, b: Tensor) -> Tensor:
    is_tall = a.shape[-2] >= a.shape[-1]
    q, r = torch.linalg.qr(a if is_tall else a.mH)
    torch._assert_async((r.diagonal(0, -2, -1) != 0).all(), "lstsq: the matrix lacks full rank")
    if is_tall:
        return torch.linalg.solve_triangular(r, q.mH @ b, upper=True)
    return q @ torch.linalg.solve_triangular(r.mH, b, upper=False)


@substitutes(aten.linalg_lstsq.default)
def lstsq(a: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> Any:
    """With a driver that takes an SVD, whether a tall system has residuals depends on its rank."""
    driver = driver or ("gels" if a.is_cuda else "gelsy")
    drivers = ("gels",) if a.is_cuda else ("gels", "gelsy", "gelsd", "gelss")
    if driver not in drivers or a.ndim < 2 or a.ndim - b.ndim not in (0, 1) or a.dtype != b.dtype:
        return NotImplemented
    takes_svd, is_tall = driver in ("gelsd", "gelss"), a.shape[-2] > a.shape[-1]
    is_vector = b.ndim < a.ndim
    if (takes_svd and is_tall) or (is_vector and b.shape != a.shape[:-1]):
        return NotImplemented
    columns = b[..., None] if is_vector else b
    residuals, values = (a.new_empty(0, dtype=a.dtype.to_real()) for _ in range(2))
    if driver == "gels":
        x, rank = _full_rank_solution(a, columns), a.new_empty(0, dtype=torch.int64)
        residuals = (a @ x - columns).abs().square().sum(-2) if is_tall else residuals
    else:
        # LAPACK takes a negative one for the machine's precision.
        rtol = torch.finfo(a.dtype).eps / 2 if rcond is not None and rcond < 0 else rcond
        x = torch.linalg.pinv(a, rtol=rtol) @ columns
        matrices = a.detach().expand(*x.shape[:-2], -1, -1)
        rank = torch.linalg.matrix_rank(matrices, rtol=rtol)
        values = torch.linalg.svdvals(matrices) if takes_svd else values
    return x[..., 0] if is_vector else x, residuals, rank, values
