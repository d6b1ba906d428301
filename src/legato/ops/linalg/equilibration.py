"""Equilibration: scaling rows and columns so that pivots are not chosen by their units."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ops.control.while_cond import while_loop
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.core.markers import stored
from legato.ops.linalg import scaling
from legato.ops.linalg.matrices import pick_rows
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import reductions
from legato.ops.shape import creation, views

# A dense matrix needs one round. In a sparse one each carries a scale to further neighbours.
_MAX_ROUNDS = 16


def _max(x: Array, axis: int) -> Array:
    return reductions.reduce("max", x, axis, keepdims=True)


def _least_squares(exponents: Array, is_nonzero: Array) -> Array:
    """The columns' powers in Curtis and Reid's scaling, which brings the exponents near 0."""

    def mean(x: Array, axis: int) -> Array:
        total = reductions.sum(logic.where(is_nonzero, x, 0), axis, keepdims=True)
        count = arithmetic.maximum(reductions.sum(is_nonzero, axis, keepdims=True), 1)
        return arithmetic.round(total / count).astype(dtypes.int32)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rounds, _, columns = state
        following = mean(exponents - mean(exponents - columns, 2), 1)
        return rounds + 1, reductions.any(following != columns), following

    batch, _, n = exponents.shape
    start = asarray(0), asarray(True), creation.zeros((batch, 1, n), dtypes.int32)
    return while_loop(lambda state: (state[0] < _MAX_ROUNDS) & state[1], step, start)[2]


def equilibrate(a: Array) -> tuple[Array, Array]:
    """Powers of two [batch, n, 1] and [batch, 1, n] that bring each line's largest entry near 1.

    Many scalings do that, and where there are zeros some of them are very ill-conditioned. So three
    guesses at the columns' scales are completed. Of those that leave about the largest determinant,
    the one that leaves the largest entries is kept.
    """
    exponents, is_nonzero = stored(scaling.exponent(a)), a != 0
    peaks = _max(exponents, 1)
    guesses = [creation.zeros_like(peaks), peaks, _least_squares(exponents, is_nonzero)]
    exponents = exponents[:, None]
    rows = _max(exponents - stored(views.stack(guesses, axis=1)), 3)
    columns = _max(exponents - rows, 2)

    taken = reductions.sum(rows + columns.mT, (2, 3))
    is_fit = taken <= a.shape[1] - _max(-taken, 1)
    lost = reductions.sum(logic.where(is_nonzero[:, None], rows + columns, 0), (2, 3))
    best = reductions.argmin(logic.where(is_fit, lost, 1 << 62), 1, keepdims=True)
    return pick_rows(rows, best)[:, 0], pick_rows(columns, best)[:, 0]
