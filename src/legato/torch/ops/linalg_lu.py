"""LU factorisation as LAPACK packs it, for programs that read its factors and pivots.

legato's own is of a scaled matrix, so its pivots are others. This one takes a step for each column.
"""

from __future__ import annotations

import legato as lg
from legato import Array, extend
from legato.torch.lowering.interpreter import cast, provided
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size, same
from legato.torch.ops.matmul import solve_triangular


def conj_t(a: Array) -> Array:
    return a.mT.conj() if a.dtype.kind == "c" else a.mT


def magnitude(x: Array) -> Array:
    """What LAPACK compares pivots by."""
    return abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)


def swapped(size: Size, first: Array, second: Array) -> Array:
    """The order [..., size] that exchanges two places, each [..., 1] or a scalar."""
    places = lg.arange(size)
    return lg.where(places == first, second, lg.where(places == second, first, places))


def rows_at(a: Array, order: Array) -> Array:
    """The leading axes broadcast."""
    rank = max(a.ndim, order.ndim + 1)
    a, places = (x[(None,) * (rank - x.ndim)] for x in (a, order[..., None]))
    return lg.take_along_axis(a, places, axis=-2)


def first_place(flags: Array) -> Array:
    """LAPACK's `info`: where the first true one lies along the last axis, from 1, or else 0."""
    padded = lg.pad(cast(flags, lg.int8), [(0, 0)] * (flags.ndim - 1) + [(1, 0)])
    return cast(lg.argmax(padded, -1), lg.int32)


def factor(a: Array, pivot: bool = True) -> tuple[Array, Array]:
    """U with L below it, and for each step the row that it swapped in, from 1."""
    *batch, m, n = a.shape
    count = extend.min_size(m, n)
    rows, columns, steps = lg.arange(m), lg.arange(n), lg.arange(count)

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, pivots = state
        if pivot:
            sizes = lg.where(rows >= k, magnitude(a[..., k]), -1)
            best = lg.argmax(sizes, -1, keepdims=True)
            a, pivots = rows_at(a, swapped(m, k, best)), lg.where(steps == k, best, pivots)
        row = a[..., k, :][..., None, :]
        head = row[..., k]
        # Below a pivot of 0 there are only zeros, and nothing to eliminate.
        multipliers = (a[..., k] / lg.where(head == 0, 1, head))[..., None]
        reduced = lg.where(columns == k, multipliers, a - multipliers * row)
        return lg.where((rows[:, None] > k) & (columns >= k), reduced, a), pivots

    pivots = lg.broadcast_to(steps, (*batch, count))
    if not same(count, 0):
        a, pivots = lg.fori_loop(0, count, eliminate, (a, pivots))
    return a, pivots + 1


def _order(pivots: Array, size: Size) -> Array:
    """The rows of the matrix, as its factors have them."""
    message = "pivots must be from 1 to the number of rows"
    places = provided(cast(pivots, lg.int64) - 1, (pivots >= 1) & (pivots <= size), message)

    def exchange(order: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        return lg.take_along_axis(order, swapped(size, step[0], step[1][..., None])), None

    start = lg.broadcast_to(lg.arange(size), (*pivots.shape[:-1], size))
    return lg.scan(exchange, start, (lg.arange(pivots.shape[-1]), lg.moveaxis(places, -1, 0)))[0]


@lowers("linalg_lu_factor_ex")
def lu_factor(a: Array, *, pivot: bool = True, check_errors: bool = False) -> list[Array]:
    packed, pivots = factor(a, pivot)
    info = first_place(lg.linalg.diagonal(packed) == 0)
    if check_errors:
        packed = provided(packed, info == 0, "lu_factor: a pivot is zero")
    return [packed, pivots, info]


@lowers("lu_unpack")
def lu_unpack(packed: Array, pivots: Array, data: bool, order: bool) -> list[Array | None]:
    m, n = packed.shape[-2:]
    count = extend.min_size(m, n)
    lower = lg.tril(extend.narrow(packed, -1, 0, count), k=-1) + lg.eye(
        m, count, dtype=packed.dtype
    )
    upper = lg.triu(extend.narrow(packed, -2, 0, count))
    permutation = lg.arange(m)[:, None] == _order(pivots, m)[..., None, :] if order else None
    return [permutation, lower, upper] if data else [permutation, None, None]


@lowers("linalg_lu")
def lu(a: Array, *, pivot: bool) -> list[Array | None]:
    return lu_unpack(*factor(a, pivot), True, pivot)


@lowers("linalg_lu_solve")
def lu_solve(
    packed: Array, pivots: Array, b: Array, *, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return conj_t(lu_solve(packed, pivots, conj_t(b), adjoint=not adjoint))
    order = _order(pivots, packed.shape[-1])
    x, packed = (b, conj_t(packed)) if adjoint else (rows_at(b, order), packed)
    for upper in (False, True):
        x = solve_triangular(packed, x, upper=upper, left=True, unitriangular=upper == adjoint)
    return rows_at(x, lg.argsort(order)) if adjoint else x
