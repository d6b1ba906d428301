"""LDL factorisation with Bunch and Kaufman's pivoting, as LAPACK packs it.

D has blocks of one or two rows. Both pivots of a block of two are negative, and name the row that
its second was exchanged with. An exchange leaves the earlier columns of L as they are.
"""

from __future__ import annotations

import math

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import cast, provided
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import same
from legato.torch.ops.linalg_lu import conj_t, first_place, magnitude, rows_at, swapped

# The threshold at which entries grow as much in two single steps as in a double one.
_ALPHA = (1 + math.sqrt(17)) / 8


def _mirror(a: Array, hermitian: bool) -> Array:
    return conj_t(a) if hermitian else a.mT


def _solve_pair(first: tuple[Array, ...], second: tuple[Array, ...]) -> Array:
    """The first unknown of two equations: (diagonal, other coefficient, right side) each."""
    (a, y), (b, z) = ((own / other, side / other) for own, other, side in (first, second))
    return (b * y - z) / (a * b - 1)


def _choose(a: Array, k: Array) -> tuple[Array, Array]:
    """[..., 1]: the row to bring up, and whether it is the second of a block."""
    places, sizes = lg.arange(a.shape[-1]), magnitude(a)
    below, own = lg.where(places > k, sizes[..., k], 0), sizes[..., k, k][..., None]
    best, largest = lg.argmax(below, -1, keepdims=True), below.max(-1, keepdims=True)
    row = rows_at(sizes, best)[..., 0, :]
    rival = lg.where((places >= k) & (places != best), row, 0).max(-1, keepdims=True)
    moves = (own < _ALPHA * largest) & (own < _ALPHA * largest * (largest / rival))
    return lg.where(moves, best, k), moves & (lg.take_along_axis(row, best) < _ALPHA * rival)


@lowers("linalg_ldl_factor_ex")
def ldl_factor(a: Array, *, hermitian: bool, check_errors: bool) -> list[Array | None]:
    if same(a.size, 0):
        return [a, None, None]
    n = a.shape[-1]
    places = lg.arange(n)
    rows = places[:, None]

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        before, pivots = state
        best, is_pair = _choose(before, k)
        last, following = k + is_pair, lg.minimum(k + 1, n - 1)
        order = swapped(n, last, best)
        a = rows_at(rows_at(before, order).mT, order).mT
        # The block's two columns and rows, and the entries that they share.
        u, v, top, bottom = a[..., k], a[..., following], a[..., k, :], a[..., following, :]
        p, q, r, s = (x[..., j][..., None] for x in (top, bottom) for j in (k, following))
        first = lg.where(is_pair, _solve_pair((p, r, u), (s, q, v)), u / lg.where(p == 0, 1, p))
        second = lg.where(is_pair, _solve_pair((s, q, v), (p, r, u)), 0)
        update = first[..., None] * top[..., None, :] + second[..., None] * bottom[..., None, :]
        rest = lg.where(places <= last[..., None], second[..., None], a - update)
        a = lg.where(rows > last[..., None], lg.where(places == k, first[..., None], rest), a)
        is_open = (pivots[..., k] == 0)[..., None]
        chosen = lg.where(is_pair, -1 - best, 1 + best)
        return (
            lg.where(is_open[..., None] & (rows >= k) & (places >= k), a, before),
            lg.where(is_open & (places >= k) & (places <= last), chosen, pivots),
        )

    diagonal = lg.where(rows == places, a.real if hermitian else a, 0)
    whole = lg.tril(a, k=-1) + diagonal + _mirror(lg.tril(a, k=-1), hermitian)
    packed, pivots = lg.fori_loop(0, n, step, (whole, lg.zeros(a.shape[:-1], lg.int64)))
    info = first_place((pivots > 0) & ~(magnitude(lg.linalg.diagonal(packed)) > 0))
    packed = lg.tril(packed)
    if check_errors:
        packed = provided(packed, info == 0, "ldl_factor: the matrix is singular")
    return [packed, pivots, info]


@lowers("linalg_ldl_solve")
def ldl_solve(packed: Array, pivots: Array, b: Array, *, hermitian: bool) -> Array | None:
    if same(b.size, 0) or same(packed.size, 0):
        return None
    n, pivots = packed.shape[-1], cast(pivots, lg.int64)
    places = lg.arange(n)
    is_pair = pivots < 0
    is_first = is_pair & (lg.cumulative_sum(cast(is_pair, lg.int64), axis=-1) % 2 == 1)
    partners = lg.where(is_first, places + 1, places - is_pair)
    is_valid = (abs(pivots) >= 1) & (abs(pivots) <= n) & (partners < n)
    sources = lg.where(is_first, places, abs(pivots) - 1)
    sources = provided(sources, is_valid, "ldl_solve: these are not the pivots of ldl_factor")
    starts = lg.minimum(places, partners)

    def exchange(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, order = state
        swap = swapped(n, k, sources[..., k][..., None])
        lower = lg.where(places < starts[..., k][..., None, None], rows_at(lower, swap), lower)
        return lower, lg.take_along_axis(order, swap)

    lower = lg.where(places < starts[..., None], packed, 0)
    lower, order = lg.fori_loop(0, n, exchange, (lower, lg.broadcast_to(places, pivots.shape)))
    blocks = lg.tril(packed) + _mirror(lg.tril(packed, k=-1), hermitian)
    own = lg.linalg.diagonal(blocks)[..., None]
    y = lg.linalg.solve_triangular(lower, rows_at(b, order), lower=True, unit_diagonal=True)
    equations = own, lg.take_along_axis(blocks, partners[..., None]), y
    paired = _solve_pair(equations, tuple(rows_at(x, partners) for x in equations))
    y = lg.where(is_pair[..., None], paired, y / own)
    x = lg.linalg.solve_triangular(_mirror(lower, hermitian), y, unit_diagonal=True)
    return rows_at(x, lg.argsort(order))
