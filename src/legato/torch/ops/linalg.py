"""Solves, determinants and factorisations.

Where `lg.linalg` gives NaN for a bad matrix, PyTorch gives LAPACK's `info`, and still solves a
system that is only nearly singular. So a call with a NaN takes a slower branch that does as LAPACK.
"""

from __future__ import annotations

import math
from typing import Any

import legato as lg
from legato import Array, extend
from legato.torch.lowering.interpreter import Site, cast, provided, widen
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import same
from legato.torch.ops.linalg_lu import conj_t, factor, first_place, lu_factor, lu_solve
from legato.torch.ops.matmul import solve_triangular

SINGULAR = "the solver failed because the matrix is singular"
INDEFINITE = "the factorization failed because the matrix is not positive-definite"
# Up to a norm of 1, a Taylor series of this degree has all the digits of float32, and of float64.
_EXP_DEGREES = {32: 11, 64: 18}


def _require_unread(site: Site, *places: int) -> None:
    """Only PyTorch's own gradients read these results, and `linalg_substitutes` replaces those."""
    if any(reader.args[1] in places and reader.users for reader in site.node.users):
        raise lg.CompileError(f"legato does not support reading the LU of {site.node.target}")


def _or_by_lu(x: Array, a: Array, b: Array, check: bool) -> tuple[Array, Array]:
    """`x`, which is legato's solution of `a @ x == b`, and `info`."""

    def by_lu() -> tuple[Array, Array]:
        packed, pivots, info = lu_factor(a)
        # Each matrix keeps its bits whatever the others are.
        return lg.where(lg.isnan(x), lu_solve(packed, pivots, b), x), info

    is_open = lg.isnan(x).any() | (lg.asarray(x.shape[-1]) == 0)
    found, info = lg.cond(is_open, by_lu, lambda: (x, lg.zeros(a.shape[:-2], lg.int32)))
    return provided(found, info == 0, SINGULAR) if check else found, info


def _solve(a: Array, b: Array, left: bool, check: bool, rank: int) -> tuple[Array, Array]:
    is_vector = rank < a.ndim
    a, b = (a, b[..., None] if is_vector else b) if left else (a.mT, b.mT)
    x, info = _or_by_lu(lg.linalg.solve(a, b), a, b, check)
    return x[..., 0] if is_vector else x if left else x.mT, info


@lowers("_linalg_solve_ex")
def solve(a: Array, b: Array, *, left: bool, check_errors: bool, site: Site) -> list[Array | None]:
    _require_unread(site, 1, 2)
    x, info = _solve(a, b, left, check_errors, len(site.shape))
    return [x, None, None, info]


@lowers("linalg_inv_ex")
def inv(a: Array, *, check_errors: bool) -> tuple[Array, Array]:
    return _or_by_lu(lg.linalg.inv(a), a, lg.eye(a.shape[-1], dtype=a.dtype), check_errors)


@lowers("_linalg_det")
def det(a: Array, *, site: Site) -> list[Array | None]:
    _require_unread(site, 1, 2)
    return [lg.linalg.det(a), None, None]


@lowers("_linalg_slogdet")
def slogdet(a: Array, *, site: Site) -> list[Array | None]:
    _require_unread(site, 2, 3)
    return [*lg.linalg.slogdet(a), None, None]


def _from_lower(a: Array) -> Array:
    return lg.tril(a) + conj_t(lg.tril(a, k=-1))


@lowers("linalg_cholesky_ex")
def cholesky_ex(a: Array, *, upper: bool, check_errors: bool) -> list[Array]:
    root = lg.linalg.cholesky(a, upper=upper)
    has_failed = lg.isnan(root).any((-2, -1))

    def first_bad_minor() -> Array:
        pivots = lg.linalg.diagonal(factor(_from_lower(a.mT if upper else a), pivot=False)[0]).real
        # Rounded another way, every pivot may be positive.
        is_bad = ~(pivots > 0) | (lg.arange(a.shape[-1]) == a.shape[-1] - 1)
        return first_place(is_bad & has_failed[..., None])

    info = lg.cond(has_failed.any(), first_bad_minor, lambda: lg.zeros(a.shape[:-2], lg.int32))
    return [provided(root, ~has_failed, INDEFINITE) if check_errors else root, info]


@lowers("cholesky")
def cholesky(a: Array, upper: bool) -> Array:
    return cholesky_ex(a, upper=upper, check_errors=True)[0]


# An exported program keeps these whole. Spelled out, their checks would need a token.
lowers("linalg_cholesky")(lambda a, *, upper: cholesky(a, upper))
lowers("linalg_inv")(lambda a: inv(a, check_errors=True)[0])
lowers("linalg_lu_factor")(lambda a, *, pivot: lu_factor(a, pivot=pivot, check_errors=True)[:2])
lowers("linalg_solve")(lambda a, b, *, left, site: _solve(a, b, left, True, len(site.shape))[0])


@lowers("cholesky_solve")
def cholesky_solve(b: Array, root: Array, upper: bool) -> Array:
    lower = conj_t(root) if upper else root
    halfway = lg.linalg.solve_triangular(lower, b, lower=True)
    return lg.linalg.solve_triangular(lower, halfway, trans="C", lower=True)


@lowers("cholesky_inverse")
def cholesky_inverse(root: Array, upper: bool) -> Array:
    inverse = cholesky_solve(lg.eye(root.shape[-1], dtype=root.dtype), root, upper)
    return provided(_from_lower(inverse), lg.linalg.diagonal(root) != 0, SINGULAR)


@lowers("triangular_solve")
def triangular_solve(b: Array, a: Array, upper: bool, transpose: bool, unit: bool) -> list[Array]:
    x = solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, left=True, unitriangular=unit
    )
    return [x, lg.broadcast_to(a, (*x.shape[:-2], *a.shape[-2:]))]


@lowers("linalg_qr")
def qr(a: Array, mode: str) -> list[Array | None]:
    q, r = lg.linalg.qr(a, mode="complete" if mode == "complete" else "reduced")
    return [None if mode == "r" else q, r]


@lowers("_linalg_eigh")
def eigh(a: Array, triangle: str, with_vectors: bool) -> list[Array | None]:
    a = conj_t(a) if triangle.upper() == "U" else a
    return [*lg.linalg.eigh(a)] if with_vectors else [lg.linalg.eigvalsh(a), None]


@lowers("_linalg_svd")
def svd(a: Array, full_matrices: bool, with_vectors: bool) -> list[Array | None]:
    a = provided(a, ~lg.isnan(a), "svd: the matrix contains non-finite values")
    if with_vectors:
        return [*lg.linalg.svd(a, full_matrices=full_matrices)]
    return [None, lg.linalg.svdvals(a), None]


@lowers("linalg_pinv.atol_rtol_tensor")
def pinv(a: Array, *, atol: Array | None, rtol: Array | None, hermitian: bool) -> Array:
    if same(a.size, 0):
        return a.mT
    if hermitian:
        values, u = lg.linalg.eigh(a)
        vh = conj_t(u)
    else:
        a = provided(a, ~lg.isnan(a), "pinv: the matrix contains non-finite values")
        u, values, vh = lg.linalg.svd(a, full_matrices=False)
    floor = lg.zeros((), lg.float64) if atol is None else atol
    if rtol is None:
        usual = cast(extend.max_size(*a.shape[-2:]), lg.float64) * float(lg.finfo(a.dtype).eps)
        rtol = lg.where(floor > 0, 0, usual)
    cutoff = lg.maximum(floor, rtol * abs(values).max(-1))[..., None]
    scales = lg.where(abs(values) > cast(cutoff, values.dtype), 1 / values, 0)
    with lg.matmul_precision("float32"):
        return (conj_t(vh) * scales[..., None, :]) @ conj_t(u)


@lowers("linalg_matrix_exp")
def matrix_exp(a: Array) -> Array:
    """By scaling and squaring. A matrix that is not finite gives NaN."""
    if same(a.size, 0) or same(a.shape[-1], 1):
        return lg.exp(a)
    a = widen(a)
    norms = abs(a).sum(-2, keepdims=True).max(-1, keepdims=True)
    counts = lg.where(lg.isfinite(norms), lg.maximum(lg.ceil(lg.log2(norms)), 0), 0)
    scaled, identity = a * 2**-counts, lg.eye(a.shape[-1], dtype=a.dtype)
    most = cast(lg.pad(counts.reshape(-1), [(0, 1)]).max(), lg.int64)
    with lg.matmul_precision("float32"):
        series = _taylor_exp(scaled, identity, _EXP_DEGREES[lg.finfo(a.dtype).bits])
        found = lg.fori_loop(0, most, lambda k, x: lg.where(k < counts, x @ x, x), series)
    return lg.where(lg.isfinite(norms), found, lg.nan)


def _taylor_exp(a: Array, identity: Array, degree: int) -> Any:
    """Horner's rule in the fourth power, as Paterson and Stockmeyer do, takes fewer matmuls."""
    square = a @ a
    powers, fourth = [identity, a, square, square @ a], square @ square
    total: Any = None
    for start in reversed(range(0, degree + 1, len(powers))):
        part = sum(power * (1 / math.factorial(start + k)) for k, power in enumerate(powers))
        total = part if total is None else part + total @ fourth
    return total
