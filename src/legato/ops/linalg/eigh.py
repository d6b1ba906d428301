"""Eigenvalues and eigenvectors of Hermitian matrices."""

from __future__ import annotations

from typing import NamedTuple

from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stop_gradient
from legato.ops.linalg import jacobi, matrices, scaling
from legato.ops.linalg.factors import factorize
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.matrices import adjoint, as_matrices, flatten, pick_rows, unflatten
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import reductions

# Values that are within this many of their rounding errors count as equal.
_TIE = 4


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def eigh(x: ArrayLike, /) -> EighResult:
    """The ascending eigenvalues of each Hermitian matrix, and its eigenvectors as columns.

    Only the lower triangle is read. In derivatives, the eigenvectors of a repeated eigenvalue do
    not turn into each other.
    """
    a = as_matrices("eigh", x, square=True)
    return EighResult(*(unflatten(y, a) for y in factorize(eigh_p, _rule, flatten(a))))


def eigvalsh(x: ArrayLike, /) -> Array:
    """The ascending eigenvalues of each Hermitian matrix, from its lower triangle."""
    return eigh(as_matrices("eigvalsh", x, square=True)).eigenvalues


def rounding_errors(values: Array, vectors: Array) -> Array:
    """How far rounding may have moved each value, by the size of the entries it comes from."""
    sizes, weights = (
        abs(stop_gradient(values)),
        arithmetic.squared_magnitude(stop_gradient(vectors)),
    )
    of_rows = reductions.sum(weights * sizes[:, None], 2, keepdims=True)
    spread = transcendental.sqrt(asarray(values.shape[1], values.dtype))
    unit = _TIE * scaling.epsilon(values)
    return unit * sizes + unit * spread * reductions.sum(weights * of_rows, 1)


def reciprocal_above(x: Array, error: Array) -> Array:
    """`1 / x`, and 0 where `x` cannot be told from 0."""
    is_zero = abs(x) <= error
    return logic.where(is_zero, 0, 1 / logic.where(is_zero, 1, x))


def inverse_gaps(values: Array, errors: Array) -> Array:
    """`1 / (values[j] - values[i])` at [i, j], and 0 for those that are equal."""
    gaps = values[:, None] - values[:, :, None]
    return reciprocal_above(gaps, errors[:, None] + errors[:, :, None])


def _rule(tangent: Array, a: Array, values: Array, vectors: Array) -> list[Array]:
    change = bmm(adjoint(vectors), bmm(matrices.hermitian_part(tangent), vectors))
    turn = change * inverse_gaps(values, rounding_errors(values, vectors))
    return [arithmetic.real(matrices.main_diagonal(change)), bmm(vectors, turn)]


def ascending(values: Array) -> Array:
    """The stable order of each row, by counting. That is less work than the rest by a factor n."""
    rows, columns = matrices.positions(values[:, :, None] < values[:, None])
    own, others = values[:, :, None], values[:, None]
    places = reductions.sum((others < own) | ((others == own) & (columns < rows)), 2)
    return reductions.sum(logic.where(places[:, None] == rows, columns, 0), 2)


def _sample(x: Array) -> list[Array]:
    values, vectors = eigh(matrices.hermitian_part(matrices.well_conditioned(x)))
    return [values, arithmetic.squared_magnitude(vectors)]


@composite(
    samples=[Sample(_sample, Given((2, FREE, FREE), dtypes.complex64))], batch=rules.folded()
)
def eigh_p(a: Array) -> list[Array]:
    """The eigenvalues and eigenvectors of `a` [batch, n, n], from its lower triangles."""
    a = matrices.from_lower(a)
    values, rows, converged = jacobi.diagonalize(a)
    order, valid = ascending(values), converged & matrices.all_finite(a)
    results = pick_rows(values, order), adjoint(pick_rows(rows, order))
    return [matrices.nan_unless(valid, x) for x in results]
