"""LU factorisation with equilibration and partial pivoting, blocked and right-looking."""

from __future__ import annotations

from typing import NamedTuple

from legato.ir import dim, dtypes
from legato.ops.control.while_cond import while_loop
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stored
from legato.ops.linalg import scaling
from legato.ops.linalg.equilibration import equilibrate
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.matrices import (
    adjoint,
    all_finite,
    identities,
    inverse_order,
    nan_unless,
    pick,
    pick_rows,
    positions,
    well_conditioned,
)
from legato.ops.linalg.panels import Panel, each_panel
from legato.ops.linalg.triangular import solve_triangular_p
from legato.ops.pointwise import logic
from legato.ops.reduce import reductions
from legato.ops.shape import creation, views

# Partial pivoting can double an entry at each step. Up to this size, refinement makes up for that.
MAX_SAFE_SIZE = 16
# Beyond it, a matrix is factored again if an entry grows to this times its size. Random ones
# reach about the root of their size, and Hadamard's their size.
MAX_GROWTH, MAX_ATTEMPTS = 16, 4
HASH = 2654435761


class LU(NamedTuple):
    """With `scaled = a / 2 ** (row_powers + column_powers)`, `scaled[order]` is `L @ U`."""

    #: U, with L below it, whose diagonal is of ones.
    packed: Array
    order: Array
    #: Whether `order` is an odd permutation.
    is_odd: Array
    #: [batch, n, 1] and [batch, 1, n].
    row_powers: Array
    column_powers: Array

    def scaled(self, a: Array) -> Array:
        return scaling.ldexp(a, -(self.row_powers + self.column_powers))

    def solve(self, b: Array) -> Array:
        """x with `scaled @ x == b`."""
        y = solve_triangular_p(self.packed, pick_rows(b, self.order), lower=True, unit=True)
        return solve_triangular_p(self.packed, y, lower=False, unit=False)

    def solve_adjoint(self, b: Array) -> Array:
        """x with `adjoint(scaled) @ x == b`."""
        y = solve_triangular_p(adjoint(self.packed), b, lower=True, unit=False)
        x = solve_triangular_p(adjoint(self.packed), y, lower=False, unit=True)
        return pick_rows(x, inverse_order(self.order))

    def inverse(self) -> Array:
        """That of `scaled`."""
        return self.solve(identities(self.packed, *self.packed.shape[1:]))


def factor(a: Array) -> LU:
    return LU(*lu_p.many(a))


def _factor_panel(panel: Panel, part: Array, is_odd: Array) -> tuple[Array, Array, Array]:
    """The factored columns, the order that their rows now have, and its parity."""
    batch, n, _ = part.shape
    rows, columns = creation.arange(n), panel.index

    def eliminate(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        part, order, is_odd = state
        column = pick(part, k - panel.start, 2)
        sizes = logic.where(rows >= k, scaling.larger_part(column), -1)
        best = reductions.arg_extreme_p(sizes, kind="max", axis=1)[:, None]
        swap = logic.where(rows == k, best, logic.where(rows == best, k, rows))
        pivot = pick_rows(column, best)
        # Below a pivot of 0 there are only zeros, and nothing to eliminate.
        multipliers = stored(pick_rows(column, swap) / logic.where(pivot == 0, 1, pivot))[..., None]
        swapped = pick_rows(part, swap)
        below = logic.where(
            columns == k, multipliers, swapped - multipliers * pick_rows(part, best)
        )
        part = logic.where((rows[:, None] > k) & (columns >= k), below, swapped)
        return part, pick_rows(order, swap), is_odd ^ (best[:, 0] != k)

    return panel.each_column(eliminate, (part, views.broadcast_to(rows, (batch, n)), is_odd))


def _step(panel: Panel, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    a, order, is_odd = state
    part, moved, is_odd = _factor_panel(panel, panel.take(a, 2), is_odd)
    if panel.is_whole:
        return part, moved, is_odd
    rows, columns = positions(a)
    a = pick_rows(a, moved)
    upper = solve_triangular_p(panel.take(part, 1), panel.take(a, 1), lower=True, unit=True)
    trailing = panel.put(logic.where(rows >= panel.end, a - bmm(part, upper), a), upper, 1)
    a = logic.where(columns >= panel.end, trailing, panel.put(a, part, 2))
    return a, pick_rows(order, moved), is_odd


def _sample(x: Array) -> Array:
    from legato.ops.linalg.solve import inv

    return inv(well_conditioned(x)[..., ::-1, :])


@composite(samples=[Sample(_sample, Given((2, FREE, FREE)))], batch=rules.folded())
def lu_p(a: Array) -> list[Array]:
    """The fields of `LU` for `a` [batch, n, n]. The ops that use it have the derivatives."""
    batch, n, _ = a.shape
    row_powers, column_powers = equilibrate(a)
    identity = views.broadcast_to(creation.arange(n), (batch, n))
    never = creation.zeros((batch,), dtypes.bool_)

    def factored(row_powers: Array) -> list[Array]:
        scaled = scaling.ldexp(a, -(row_powers + column_powers))
        return [*each_panel(n, _step, (scaled, identity, never)), row_powers]

    if dim.at_least(MAX_SAFE_SIZE, n):
        return [*factored(row_powers), column_powers]

    def attempt(state: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
        """Growth needs one exact run of pivots, which other scales of the rows break up."""
        failures, _, _ = state
        jitter = (identity * (failures[:, None] * HASH) >> 16) & 3
        fields = factored(row_powers + jitter[..., None].astype(row_powers.dtype))
        is_bounded = scaling.larger_part(fields[0]) <= asarray(MAX_GROWTH * n, dtypes.float32)
        has_grown = ~reductions.all(is_bounded, (1, 2)) & all_finite(a)
        return failures + has_grown, has_grown, fields

    def is_unfinished(state: tuple[Array, Array, list[Array]]) -> Array:
        return reductions.any(state[1] & (state[0] < MAX_ATTEMPTS))

    start = creation.zeros((batch,), dtypes.int64), ~never, [a, identity, never, row_powers]
    _, has_grown, (packed, *rest) = while_loop(is_unfinished, attempt, start)
    return [nan_unless(~has_grown, packed), *rest, column_powers]
