"""Eigenvalues and eigenvectors of Hermitian matrices."""

from __future__ import annotations

from typing import NamedTuple

from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg import jacobi, matrices
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.matrices import adjoint, as_matrices, flatten, pick_rows, unflatten
from legato.ops.linalg.perturbation import perturb, rounding_errors
from legato.ops.pointwise import arithmetic


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


def eigh(x: ArrayLike, /) -> EighResult:
    """The ascending eigenvalues of each Hermitian matrix, and its eigenvectors as columns.

    Only the lower triangle is read. Where an eigenvalue repeats, functions of the eigenvalues
    alone, or of the space of its eigenvectors alone, still have their gradients.
    """
    a = as_matrices("eigh", x, square=True)
    return EighResult(*(unflatten(y, a) for y in eigh_p.many(flatten(a))))


def eigvalsh(x: ArrayLike, /) -> Array:
    """The ascending eigenvalues of each Hermitian matrix, from its lower triangle."""
    a = as_matrices("eigvalsh", x, square=True)
    return unflatten(eigh_p(flatten(a), vectors=False), a)


def eigh_tangents(tangent: Array, a: Array, values: Array, vectors: Array) -> list[Array]:
    change = bmm(adjoint(vectors), bmm(matrices.hermitian_part(tangent), vectors))
    of_values, turn = perturb(change, values, vectors, rounding_errors(values, vectors))
    return [of_values, bmm(vectors, turn)]


def _sample(x: Array) -> list[Array]:
    values, vectors = eigh(matrices.hermitian_part(matrices.well_conditioned(x)))
    return [values, arithmetic.squared_magnitude(vectors)]


@composite(
    samples=[
        Sample(_sample, Given((2, FREE, FREE), dtypes.complex64)),
        Sample(lambda x: eigvalsh(matrices.hermitian_part(x)), Given((FREE, 3, 3))),
    ],
    batch=rules.folded(),
    fixed_sizes=matrices.small_sizes,
)
def eigh_p(a: Array, *, vectors: bool = True) -> list[Array]:
    """The eigenvalues of `a` [batch, n, n], from its lower triangles, and any eigenvectors."""
    return eigh_by_rotations(a)[: 1 + vectors]


def eigh_by_rotations(a: Array) -> list[Array]:
    a = matrices.from_lower(a)
    values, rows, converged = jacobi.diagonalize(a)
    order, valid = matrices.ascending(values), converged & matrices.all_finite(a)
    results = pick_rows(values, order), adjoint(pick_rows(rows, order))
    return [matrices.nan_unless(valid, x) for x in results]
