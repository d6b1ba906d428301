"""Cholesky factorisation, blocked and right-looking."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stored
from legato.ops.linalg import matrices
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.matrices import adjoint, as_matrices, flatten, pick, unflatten
from legato.ops.linalg.panels import Panel, each_panel
from legato.ops.linalg.scaling import times_real
from legato.ops.linalg.triangular import solve_triangular_p
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.shape import creation


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Array:
    """The lower triangle `L` with `L @ L.mT.conj() == x`, or with `upper` its conjugate transpose.

    Only the same triangle of `x` is read. A matrix that is not positive definite gives NaN.
    """
    a = as_matrices("cholesky", x, square=True)
    if upper:
        return unflatten(cholesky_p(flatten(a).mT).mT, a)
    return unflatten(cholesky_p(flatten(a)), a)


def _step(panel: Panel, a: Array) -> Array:
    """What lies above the diagonal is junk, and never reaches what lies below."""
    rows, columns = creation.arange(a.shape[1]), panel.index

    def eliminate(k: Array, part: Array) -> Array:
        column = pick(part, k - panel.start, 2)
        pivot = arithmetic.real(pick(column, k, 1))[:, None]
        root = transcendental.sqrt(logic.where(pivot > 0, pivot, float("nan")))
        column = stored(logic.where(rows == k, root, times_real(column, 1 / root)))[..., None]
        rest = logic.where(columns > k, part - column * adjoint(panel.take(column, 1)), part)
        return logic.where(columns == k, column, rest)

    part = panel.each_column(eliminate, panel.take(a, 2))
    if panel.is_whole:
        return part
    return logic.where(rows >= panel.end, a - bmm(part, adjoint(part)), panel.put(a, part, 2))


def _jvp(at: rules.Tangents, a: Array) -> Array:
    lower, change = at.result, matrices.hermitian_part(at.filled[0])
    for _ in range(2):
        change = adjoint(solve_triangular_p(lower, change, lower=True, unit=False))
    rows, columns = matrices.positions(a)
    return bmm(lower, logic.where(rows == columns, change * 0.5, creation.tril(change)))


def _sample(x: Array) -> Array:
    return cholesky(matrices.hermitian_part(matrices.well_conditioned(x)))


@composite(
    samples=[Sample(_sample, Given((2, FREE, FREE), dtypes.complex64))],
    jvp=_jvp,
    batch=rules.folded(),
    fixed_sizes=matrices.small_sizes,
)
def cholesky_p(a: Array) -> Array:
    """The lower factors of `a` [batch, n, n], from its lower triangles."""
    lower = creation.tril(each_panel(a.shape[1], _step, a))
    return matrices.nan_unless(matrices.all_finite(lower), lower)
