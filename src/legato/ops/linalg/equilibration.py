"""Equilibration: scaling rows and columns so that pivots are not chosen by their units."""

from __future__ import annotations

import math

from legato.ir import dtypes
from legato.ir.dtypes import DType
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


def max_rounds(dtype: DType) -> int:
    """A dense matrix needs one. In a sparse one each carries a scale to further neighbours, and
    double precision's scales can be much further apart.
    """
    return 256 if dtype in (dtypes.float64, dtypes.complex128) else 16


def _max(x: Array, axis: int) -> Array:
    return reductions.reduce("max", x, axis, keepdims=True)


def _least_squares(exponents: Array, is_nonzero: Array, limit: int) -> Array:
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
    return while_loop(lambda state: (state[0] < limit) & state[1], step, start)[2]


def _balance(sizes: Array, is_wanted: Array) -> Array:
    """The columns' powers in Sinkhorn's scaling, which brings the sum of each line near 1."""

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rounds, columns = state
        rows = reductions.sum(sizes / columns, 2, keepdims=True)
        return rounds + 1, reductions.sum(sizes / rows, 1, keepdims=True)

    count = logic.where(reductions.any(is_wanted), max_rounds(sizes.dtype), 0)
    batch, _, n = sizes.shape
    start = asarray(0), creation.ones((batch, 1, n), sizes.dtype)
    columns = while_loop(lambda state: state[0] < count, step, start)[1]
    return logic.where(is_wanted & (columns > 0), scaling.exponent(columns * math.sqrt(2)), 0)


def _span(powers: Array, axis: int) -> Array:
    return _max(powers, axis) + _max(-powers, axis)


def equilibrate(a: Array) -> tuple[Array, Array]:
    """Powers of two [batch, n, 1] and [batch, 1, n] that bring each line's largest entry near 1.

    Many scalings do that, and some of them lift a negligible entry to where it is taken as a pivot.
    So three guesses at the columns' scales are completed. The best leaves the least product of the
    rows' sums beside the determinant, and balancing lowers that further.
    """
    sizes = scaling.larger_part(a)
    exponents, is_nonzero = stored(scaling.exponent(a)), a != 0
    peaks = _max(exponents, 1)
    fitted = _least_squares(exponents, is_nonzero, max_rounds(a.dtype))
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
    rows, columns = pick_rows(rows, best)[:, 0], pick_rows(columns, best)[:, 0]

    is_wide = pick_rows(spans, best)[..., None] > WIDE_SPAN
    columns = columns + _balance(scaling.ldexp(sizes, -(rows + columns)), is_wide)
    rows = _max(exponents - columns, 2)
    return rows, _max(exponents - rows, 1)
