"""Equilibration: scaling rows and columns so that pivots are not chosen by their units."""

from __future__ import annotations

import math

from legato.ir import dtypes
from legato.ops.control.while_cond import while_loop
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.core.markers import stored
from legato.ops.linalg import scaling
from legato.ops.linalg.matrices import pick_rows
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import reductions
from legato.ops.shape import creation, views

# The powers of two between scales from which a guess is worth improving.
WIDE_SPAN = 16
# Of the least squares, and between two looks at the balance. A dense matrix needs one. In a sparse
# one each carries a scale to further neighbours.
ROUNDS = 16
# The most by which the columns' sums may miss 1, in all. No more than half of this can then lie on
# wrong pivots at any cut through a band, whereas a run of wrong pivots takes 1.
MAX_IMBALANCE = 0.5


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
    return while_loop(lambda state: (state[0] < ROUNDS) & state[1], step, start)[2]


def _span(powers: Array, axis: int) -> Array:
    return _max(powers, axis) + _max(-powers, axis)


def _balance(sizes: Array, exponents: Array, start: Array, span: Array) -> Array:
    """The columns' powers in Sinkhorn's scaling, which brings the sum of each line near 1.

    The rounds that a sparse matrix needs grow with the `span` of its scales. A lopsided band is
    balanced only by scales that grow all along it, so they stop short of spoiling a right-hand
    side.
    """

    def step(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        passes, is_open, columns, factors = state
        scaled = stored(scaling.ldexp(sizes, -(_max(exponents - columns, 2) + columns)))

        def one_round(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            rounds, _, factors = state
            rows = reductions.sum(scaled / factors, 2, keepdims=True)
            return rounds + 1, factors, reductions.sum(scaled / rows, 1, keepdims=True)

        first = asarray(0), factors, factors
        _, before, factors = while_loop(lambda state: state[0] < ROUNDS, one_round, first)
        shift = logic.where(is_open & (factors > 0), scaling.exponent(factors * math.sqrt(2)), 0)
        imbalance = reductions.sum(abs(factors / before - 1), 2, keepdims=True)
        passes, columns = passes + 1, columns + shift
        has_room = _span(columns - start, 2) <= scaling.max_exponent(sizes) // 2
        is_open = is_open & (imbalance > MAX_IMBALANCE) & (2 * passes < span) & has_room
        return passes, is_open, columns, scaling.ldexp(factors, -shift)

    state = asarray(0), span > WIDE_SPAN, start, creation.ones(start.shape, sizes.dtype)
    return while_loop(lambda state: reductions.any(state[1]), step, state)[2]


def equilibrate(a: Array) -> tuple[Array, Array]:
    """Powers of two [batch, n, 1] and [batch, 1, n] that bring each line's largest entry near 1.

    Many scalings do that, and some of them lift a negligible entry to where it is taken as a pivot.
    So three guesses at the columns' scales are completed. The best leaves the least product of the
    rows' sums beside the determinant, and balancing lowers that further.
    """
    sizes = scaling.larger_part(a)
    exponents, is_nonzero = stored(scaling.exponent(a)), a != 0
    peaks = _max(exponents, 1)
    fitted = _least_squares(exponents, is_nonzero)
    guesses = [creation.zeros_like(peaks), peaks, fitted]
    rows = _max(exponents[:, None] - stored(views.stack(guesses, axis=1)), 3)
    columns = _max(exponents[:, None] - rows, 2)

    sums = reductions.sum(scaling.ldexp(sizes[:, None], -(rows + columns)), 3)
    taken = reductions.sum(rows + columns.mT, (2, 3))
    costs = taken + _max(-taken, 1) + reductions.sum(transcendental.log2(sums), 2)
    # Where scales are very far apart, an entry that a guess takes near to underflow may matter.
    half, spans = scaling.max_exponent(a) // 2, (_span(rows, 2) + _span(columns, 3))[..., 0, 0]
    is_faint = is_nonzero[:, None] & (exponents[:, None] - rows - columns < -half)
    is_risky = reductions.any(is_faint, (2, 3)) & (spans > half)
    best = reductions.argmin(costs + logic.where(is_risky, a.shape[1], 0), 1, keepdims=True)
    columns, span = pick_rows(columns, best)[:, 0], pick_rows(spans, best)[..., None]

    columns = _balance(sizes, exponents, columns, span)
    rows = _max(exponents - columns, 2)
    return rows, _max(exponents - rows, 1)
