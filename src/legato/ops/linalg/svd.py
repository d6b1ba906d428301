"""The singular value decomposition: one-sided Jacobi on the R of a QR factorisation."""

from __future__ import annotations

from typing import NamedTuple

from legato.ir import dim, dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg import jacobi, matrices, scaling
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.matrices import adjoint, as_matrices, flatten, pick_rows, unflatten
from legato.ops.linalg.perturbation import perturb, reciprocal_above, rounding_errors
from legato.ops.linalg.qr import qr_p, with_complement
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce.sorting import argsort
from legato.ops.shape import creation, views


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def svd(x: ArrayLike, /, *, full_matrices: bool = True) -> SVDResult:
    """`U`, the descending singular values `S`, and `Vh`, with `x == U @ diag(S) @ Vh`.

    For `x` [..., m, n], `U` and `Vh` are square, or without `full_matrices` have `min(m, n)`
    columns and rows. Those are orthonormal at any rank.
    """
    a = as_matrices("svd", x)
    return SVDResult(*(unflatten(y, a) for y in flat_svd(flatten(a), bool(full_matrices))))


def svdvals(x: ArrayLike, /) -> Array:
    """The singular values of each matrix, in descending order."""
    a = as_matrices("svdvals", x)
    return unflatten(flat_svdvals(flatten(a)), a)


def flat_svd(a: Array, full: bool = False) -> SVDResult:
    # A wide matrix works as it is, but its transpose leaves less to iterate on.
    if matrices.is_likely_wide(a):
        u, s, vh = flat_svd(a.mT, full)
        return SVDResult(vh.mT, s, u.mT)
    return SVDResult(*svd_p.many(a, full=full))


def flat_svdvals(a: Array) -> Array:
    return svdvals_p(a.mT if matrices.is_likely_wide(a) else a)


def svd_tangents(tangent: Array, a: Array, left: Array, s: Array, right: Array) -> list[Array]:
    m, n, k = *a.shape[1:], s.shape[1]
    u, v = views.narrow(left, 2, 0, k), adjoint(views.narrow(right, 1, 0, k))
    moved = bmm(tangent, v)
    change = bmm(adjoint(u), moved)
    errors = arithmetic.maximum(rounding_errors(s, u), rounding_errors(s, v))
    # U and V turn together by the Hermitian part of the change, and apart by the rest.
    hermitian = matrices.hermitian_part(change)
    of_s, together = perturb(hermitian, s, v if dim.at_least(m, n) else u, errors)
    sums, sum_errors = (x[:, None] + x[:, :, None] for x in (s, errors))
    apart = (change - hermitian) * reciprocal_above(sums, sum_errors)
    of_u, of_v = bmm(u, together + apart), bmm(v, together - apart)
    inverse = reciprocal_above(s, errors)[:, None]
    if not dim.same(m, k):
        of_u = of_u + (moved - bmm(u, change)) * inverse
    if not dim.same(n, k):
        of_v = of_v + (bmm(adjoint(tangent), u) - bmm(v, adjoint(change))) * inverse
    return [
        with_complement(left, of_u),
        of_s,
        adjoint(with_complement(adjoint(right), of_v)),
    ]


def _sample(x: Array) -> list[Array]:
    u, s, vh = svd(matrices.well_conditioned(x), full_matrices=False)
    return [s, bmm(u, vh), arithmetic.squared_magnitude(u)]


@composite(
    samples=[Sample(_sample, Given((FREE, 4, 3), dtypes.complex64))],
    batch=rules.folded(),
    fixed_sizes=lambda a, *, full: matrices.small_sizes(a, complete=full),
)
def svd_p(a: Array, *, full: bool) -> list[Array]:
    """U, S and Vh of `a` [batch, m, n]."""
    return svd_by_rotations(a, full)


def left_factor(q: Array, u: Array) -> Array:
    """The U of a matrix, from its Q and the U of its R."""
    k, total = u.shape[1], q.shape[2]
    u = bmm(views.narrow(q, 2, 0, k), u)
    return u if dim.same(k, total) else views.concat([u, views.narrow(q, 2, k, total - k)], axis=2)


def svd_by_rotations(a: Array, full: bool) -> list[Array]:
    k = dim.minimum(*a.shape[1:])
    # With the largest columns first, the rows of R are nearer to orthogonal.
    columns = argsort(scaling.peak_exponent(a, 1)[:, 0], descending=True)
    q, r = qr_p.many(pick_rows(a.mT, columns).mT, complete=full)
    s, rows, rotations, converged = jacobi.orthogonalize(views.narrow(r, 1, 0, k))
    order = matrices.ascending(-s)
    u = left_factor(q, adjoint(pick_rows(rotations, order)))
    # A second QR normalises the rows, and finds directions for those that are zero or mere noise.
    v, triangle = qr_p.many(adjoint(pick_rows(rows, order)), complete=full)
    signs = arithmetic.real(matrices.main_diagonal(triangle))
    v = logic.where(matrices.pick(signs, creation.arange(v.shape[2]), 1)[:, None] < 0, -v, v)
    results = u, pick_rows(s, order), adjoint(pick_rows(v, argsort(columns)))
    return [matrices.nan_unless(converged & matrices.all_finite(a), x) for x in results]


def svdvals_tangent(tangent: Array, u: Array, vh: Array) -> Array:
    return arithmetic.real(arithmetic.conjugate(u) * bmm(tangent, adjoint(vh))).sum(1)


@composite(
    samples=[Sample(lambda x: svdvals(matrices.well_conditioned(x)), Given((2, 3, FREE)))],
    batch=rules.folded(),
    fixed_sizes=matrices.small_sizes,
)
def svdvals_p(a: Array) -> Array:
    """S alone, so that an eager call or a kernel can leave out the work for U and Vh."""
    return svd_p.many(a, full=False)[1]
