"""First-order perturbation of eigenvalues or singular values, and of their vectors.

Vectors turn into each other by the inverse of the gap between their values. For a repeated value
reverse mode leaves that term out, which is right for a function of the space that they span. For
one such as `V f(w) Vᴴ` the term is a difference quotient of f, over a gap that is only rounding.
Jacobi's method leaves smaller gaps than LAPACK's, so the quotient is noisier, and its limit is used
where the cotangents show it. Where neither serves, the gradient is NaN. Forward mode cannot tell
which function follows, so it always gives NaN.
"""

from __future__ import annotations

from typing import Any

from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stop_gradient
from legato.ops.indexing.gather import take_along_axis
from legato.ops.linalg import matrices, scaling
from legato.ops.linalg.matmul import bmm
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import reductions, sorting
from legato.ops.shape import creation

# Values that are within this many of their rounding errors count as equal.
_TIE = 4
# In units of the dtype's epsilon, the share of a cotangent that may be only rounding.
_NOISE = 256
# In the same units, the share that rounding usually has, and one that it seldom exceeds.
_USUAL_NOISE, _MOST_NOISE = 2, 32
# In units of the root of that epsilon, how far values' cotangents may be from a fitted line. More
# would take in functions that only seem to fit. With less, a quotient of more noise is used.
_MISFIT = 16
# How many times f' / f the ratio f'' / f' may be. For a power it is about 1.
_MAX_CURVATURE = 32
# A difference quotient is used if it, or the values' cotangents, are this many times its noise.
_MIN_SIGNAL = 16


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


def perturb(change: Array, values: Array, vectors: Array, errors: Array) -> tuple[Array, Array]:
    """For a Hermitian `change` in the basis of the vectors: that of the values, and their turn."""
    rows, columns = matrices.positions(change)
    gaps = values[:, None] - values[:, :, None]
    error = errors[:, None] + errors[:, :, None]
    is_tie = (abs(gaps) <= error) & (rows != columns)
    turn = change * logic.where(is_tie, 1, reciprocal_above(gaps, error))
    weights = arithmetic.squared_magnitude(stop_gradient(vectors))
    overlaps = bmm(weights.mT, weights)
    is_linked = bmm(overlaps, overlaps) > scaling.epsilon(values)
    of_values = arithmetic.real(matrices.main_diagonal(change))
    is_special = _is_special(weights, is_tie | (rows == columns))
    known = is_tie, stop_gradient(gaps), is_linked, is_special
    of_values, turn = resolve_ties_p.many(of_values, turn, *known)
    return of_values, turn


def _is_special(weights: Array, members: Array) -> Array:
    """Whether a loss of a few entries could act within a value's cluster, and on no diagonal.

    It could if no vector has all of the cluster's rows, as in a diagonal matrix, or if a symmetry
    gives rows the same `weights`, as in a circulant one. The result is [batch, n].
    """
    noise, clusters = _NOISE * scaling.epsilon(weights), members.astype(weights.dtype)
    totals = bmm(weights, clusters)
    is_full = reductions.all((weights > totals * noise**2) | (totals <= noise**2), 1)
    # Twin rows are neighbours in the order of their totals. A sum with irregular factors tells
    # those that are alike in every vector from a chance match.
    factors = transcendental.cos((creation.arange(weights.shape[2]) ** 2).astype(weights.dtype))
    order = sorting.argsort(totals, axis=1)
    x, y = (take_along_axis(z, order, axis=1) for z in (totals, bmm(weights * factors, clusters)))
    is_level, is_alike = (abs(z[:, 1:] - z[:, :-1]) <= noise * x[:, 1:] for z in (x, y))
    is_level = is_level & (x[:, 1:] > noise**2)
    shared = reductions.sum(is_level & (x[:, 1:] < 1 - noise), 1)
    is_symmetric: Array = reductions.any(is_level & is_alike, 1) | (shared * 2 >= weights.shape[1])
    return is_symmetric | ~reductions.any(members & is_full[:, None], 2)


def _skew_part(x: Array) -> Array:
    return (x - matrices.adjoint(x)) * 0.5


def _of_pairs(x: Array) -> Array:
    """The greater of `x` [batch, n] for each pair."""
    return arithmetic.maximum(x[:, None], x[:, :, None])


def _limit(of_values: Array, turn: Array, is_tie: Array, gaps: Array) -> tuple[Array, Array]:
    """The limit of each tie's difference quotient, and whether it is known and has less error.

    For `V f(w) Vᴴ`, `turn` is 2 K f for some Hermitian K, `of_values` is the diagonal of K f', and
    the limit is K f'. So across a cluster the two diagonals lie on a line, whose slope turns 2 K f
    into K f'. A function of the values alone, such as a log-determinant, shifts the line. With two
    functions f there is no line, and nothing shows the limit.
    """
    rows, columns = matrices.positions(turn)
    members, epsilon = is_tie | (rows == columns), scaling.epsilon(turn)
    faint = _MOST_NOISE * epsilon

    def over_cluster(kind: str, x: Array) -> Array:
        return reductions.reduce(kind, logic.where(members, x, 0), 2, keepdims=True)

    fixed, y = stop_gradient(turn), stop_gradient(of_values)[:, None]
    x_unit = over_cluster("max", reductions.reduce("max", abs(fixed), 1, keepdims=True))
    y_unit, count = over_cluster("max", abs(y)), over_cluster("sum", members.astype(y.dtype))
    x, y = arithmetic.real(matrices.main_diagonal(fixed))[:, None] / x_unit, y / y_unit
    x_mean, y_mean = (over_cluster("sum", z) / count for z in (x, y))
    # Any two points are on a line. So a pair's must be level, or pass through the origin.
    is_shifted = (count > 2) | (over_cluster("max", abs(y - y_mean)) <= _USUAL_NOISE * epsilon)
    spread = over_cluster("max", abs(x - x_mean))
    # A shifted line needs a third point between the others, and one at 0 may not see the loss.
    below, above = (over_cluster("max", z) - z for z in (x_mean - x, x - x_mean))
    is_tested = (count == 2) | (over_cluster("max", arithmetic.minimum(below, above)) > faint)
    is_tested = is_tested & ~reductions.any(members & (abs(x) <= faint), 2, keepdims=True)
    x, y = x - logic.where(is_shifted, x_mean, 0), y - logic.where(is_shifted, y_mean, 0)
    slope = over_cluster("sum", x * y) / over_cluster("sum", x * x)
    misfit = over_cluster("max", abs(y - slope * x)) + epsilon * (1 + abs(slope))

    error = misfit * arithmetic.maximum(abs(fixed) / x_unit / spread, 1)
    slope, noise = slope * (y_unit / x_unit), _USUAL_NOISE * epsilon * x_unit
    departure = abs(slope * gaps * matrices.hermitian_part(fixed) - _skew_part(fixed))
    agrees = is_tested & (departure <= faint * x_unit)
    # Only rounding, and the curvature of f across the cluster, may take points off the line.
    bend = _MAX_CURVATURE * abs(slope) * over_cluster("max", abs(gaps))
    agrees = agrees & (misfit <= faint * (1 + abs(slope * x_unit / y_unit)) + bend)
    is_known = agrees & (error <= _MISFIT * epsilon**0.5) & (error * y_unit * abs(gaps) <= noise)
    is_known = is_known & is_known.mT
    slope = logic.where(is_known, (slope + slope.mT) * 0.5, 0)
    return scaling.times_real(matrices.hermitian_part(turn), slope), is_known


def _is_at_root(of_values: Array, of_columns: Array, is_tie: Array, is_linked: Array) -> Array:
    """Whether f seems to be 0 at a pair, as a logarithm is at 1. `turn` then has nothing of K.

    The values' cotangents still have K's diagonal, so they differ across the cluster. One alone may
    be that of a least eigenvalue, unless some other value weighs its vector. Between blocks, as of
    the identity, all can be 0, which looks like a loss that ignores the pair.
    """
    first, second = of_values[:, :, None], of_values[:, None]
    differ = abs(first - second) > _of_pairs(abs(of_values)) * (_NOISE * scaling.epsilon(first))
    has_function = reductions.any((of_values != 0) & (of_columns != 0), 1)[:, None, None]
    is_used = differ & is_tie & (has_function | ((first != 0) & (second != 0)))
    is_in_use = reductions.any(is_tie & reductions.any(is_used, 2)[:, None], 2)
    return (_of_pairs(is_in_use) | ~is_linked) & (_of_pairs(of_columns) == 0)


def _singular_zero(x: Array, mask: Array) -> Array:
    """Zeros. Where `mask` holds their derivative is NaN, as they are if `x` is not finite."""
    zero = logic.where(mask, x - stop_gradient(x), 0)
    return zero * transcendental.sqrt(logic.where(mask, zero, 1))


def _transpose(of_values: Array | None, turn: Array | None, *operands: Any) -> list[Array | None]:
    """Reverse mode sees how the factors are used, so it can tell when a tie does no harm."""
    is_tie, gaps, is_linked, is_special = operands[2:]
    if turn is None:
        return [of_values, *[None] * 5]
    # The two terms of a pair nearly cancel, so they meet before anything else rounds them.
    skew, sizes = _skew_part(turn), abs(turn)
    of_columns = reductions.reduce("max", sizes, 1) * (_NOISE * scaling.epsilon(turn))
    needs_basis = 2 * abs(skew) > reductions.reduce("max", of_columns, 1)[:, None, None]
    tied = logic.where(needs_basis & (gaps == 0), float("nan"), 0)
    if of_values is not None:
        is_large = sizes > of_columns[:, None]
        is_weighted = is_large & (of_values != 0)[:, None]
        is_weighted = is_tie & (is_weighted | is_weighted.mT)
        quotient = scaling.times_real(skew, 1 / logic.where(is_weighted & (gaps != 0), gaps, 1))
        noise = _of_pairs(of_columns) * (_USUAL_NOISE / _NOISE)
        peak = reductions.reduce("max", abs(of_values), 1)[:, None, None]
        signal = arithmetic.maximum(abs(skew), abs(gaps) * peak)
        quotient = logic.where((signal > _MIN_SIGNAL * noise) & (gaps != 0), quotient, float("nan"))
        tied = logic.where(is_weighted, quotient, tied)
        # Where K has nothing on a pair's diagonal, their values' cotangents are 0 for any slope.
        is_hollow = matrices.main_diagonal(sizes) <= of_columns * (_MOST_NOISE / _NOISE)
        is_hidden = is_hollow[:, None] & is_hollow[:, :, None] & is_large & is_large.mT
        tied = logic.where(is_hidden, float("nan"), tied)
        # A second function must be able to show on the diagonals, for the limit to be trusted.
        limit, is_known = _limit(of_values, turn, is_tie, gaps)
        tied = logic.where(is_known & ~_of_pairs(is_special), limit, tied)
        is_lost = _is_at_root(of_values, of_columns, is_tie, is_linked) & (gaps == 0)
        tied = logic.where(is_lost, float("nan"), tied)
    # None of these holds beside the tie, so their derivatives are not the second derivative.
    tied = tied + _singular_zero(sizes, is_tie & (_of_pairs(of_columns) != 0))
    return [of_values, logic.where(is_tie, tied, skew), *[None] * 4]


def _sample(x: Array) -> tuple[Array, Array]:
    values = matrices.main_diagonal(matrices.well_conditioned(x))
    return perturb(x, values, x, values * 0)


@composite(
    samples=[Sample(_sample, Given((FREE, 3, 3)))], transpose=_transpose, batch=rules.folded()
)
def resolve_ties_p(
    of_values: Array, turn: Array, is_tie: Array, gaps: Array, is_linked: Array, is_special: Array
) -> list[Array]:
    """The tangents of the values, and the turn. That is 0 at ties, or NaN if equal values part.

    It is linear in those two. Vectors are linked if some vector shares rows with each, which those
    of different blocks of a block-diagonal matrix are not.
    """
    tied = logic.where(turn != 0, float("nan"), 0).astype(turn.dtype)
    return [of_values, logic.where(is_tie, tied, _skew_part(turn))]
