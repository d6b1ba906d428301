"""First-order perturbation of eigenvalues or singular values, and of their vectors.

Vectors turn into each other by the inverse of the gap between their values. For a repeated value
reverse mode leaves that term out, which is right for a function of the space that they span. For
one such as `V f(w) Vᴴ`, it divides by whatever gap rounding has left. Forward mode cannot tell
which of the two follows, so it gives NaN.
"""

from __future__ import annotations

from typing import Any

from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stop_gradient
from legato.ops.linalg import matrices, scaling
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import reductions
from legato.ops.shape import views

# Values that are within this many of their rounding errors count as equal.
_TIE = 4
# In units of the dtype's epsilon, the share of a cotangent that may be only rounding.
_NOISE = 256


def rounding_errors(values: Array, vectors: Array) -> Array:
    """How far rounding may have moved each value, by the size of the entries it comes from."""
    sizes = abs(stop_gradient(values))
    weights = arithmetic.squared_magnitude(stop_gradient(vectors))
    of_rows = reductions.sum(weights * sizes[:, None], 2, keepdims=True)
    spread = transcendental.sqrt(asarray(values.shape[1], values.dtype))
    unit = _TIE * scaling.epsilon(values)
    return unit * sizes + unit * spread * reductions.sum(weights * of_rows, 1)


def reciprocal_above(x: Array, error: Array) -> Array:
    """`1 / x`, and 0 where `x` cannot be told from 0."""
    is_zero = abs(x) <= error
    return logic.where(is_zero, 0, 1 / logic.where(is_zero, 1, x))


def perturb(change: Array, values: Array, errors: Array) -> tuple[Array, Array]:
    """For a Hermitian `change` in the basis of the vectors: that of the values, and their turn."""
    rows, columns = matrices.positions(change)
    gaps = values[:, None] - values[:, :, None]
    error = errors[:, None] + errors[:, :, None]
    is_tie = (abs(gaps) <= error) & (rows != columns)
    turn = change * logic.where(is_tie, 1, reciprocal_above(gaps, error))
    both = views.concat([matrices.main_diagonal(change)[:, None], turn], axis=1)
    of_values, turn = _split(resolve_ties_p(both, is_tie, stop_gradient(gaps)))
    return arithmetic.real(of_values[:, 0]), turn


def _split(both: Array) -> tuple[Array, Array]:
    return views.narrow(both, 1, 0, 1), views.narrow(both, 1, 1, both.shape[2])


def _transpose(cotangent: Array, both: Any, is_tie: Array, gaps: Array) -> list[Array | None]:
    """Reverse mode sees how the factors are used, so it can tell when a tie does no harm."""
    of_values, turn = _split(cotangent)
    of_columns = reductions.reduce("max", abs(turn), 1, keepdims=True)
    of_columns = of_columns * (_NOISE * scaling.epsilon(turn))
    noise = reductions.reduce("max", of_columns, 2, keepdims=True)
    needs_basis = abs(turn - matrices.adjoint(turn)) > noise
    is_lost = needs_basis | ((abs(turn) > noise) & (of_values != 0))
    tied = logic.where(is_lost & (gaps == 0), float("nan"), 0).astype(turn.dtype)
    # The two terms of a pair nearly cancel, so both are kept or neither.
    is_weighted = (abs(turn) > of_columns) & (of_values != 0)
    is_kept = is_tie & (is_weighted | is_weighted.mT) & (gaps != 0)
    tied = logic.where(is_kept, scaling.times_real(turn, 1 / logic.where(is_kept, gaps, 1)), tied)
    return [views.concat([of_values, logic.where(is_tie, tied, turn)], axis=1), None, None]


def _sample(x: Array) -> tuple[Array, Array]:
    values = matrices.main_diagonal(matrices.well_conditioned(x))
    return perturb(x, values, values * 0)


@composite(
    samples=[Sample(_sample, Given((FREE, 3, 3)))],
    jvp=lambda at, both, is_tie, gaps: at.again(at.filled[0], is_tie, gaps),
    transpose=_transpose,
    batch=rules.folded(),
)
def resolve_ties_p(both: Array, is_tie: Array, gaps: Array) -> Array:
    """The tangents of the values above the turn. That is 0 at ties, or NaN if equal values part."""
    of_values, turn = _split(both)
    tied = logic.where(turn != 0, float("nan"), 0).astype(turn.dtype)
    return views.concat([of_values, logic.where(is_tie, tied, turn)], axis=1)
