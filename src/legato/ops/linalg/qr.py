"""Householder QR with LAPACK's signs, blocked by the compact WY form."""

from __future__ import annotations

from typing import Literal, NamedTuple

from legato.ir import dim, dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_choice
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stored
from legato.ops.linalg import matrices, scaling
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.matrices import adjoint, as_matrices, flatten, pick, unflatten
from legato.ops.linalg.panels import Panel, each_panel
from legato.ops.linalg.triangular import solve_triangular_p
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import reductions
from legato.ops.shape import creation, views


class QRResult(NamedTuple):
    Q: Array
    R: Array


def qr(x: ArrayLike, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """`Q` with orthonormal columns and an upper triangle `R`, whose product is `x` [..., m, n].

    `Q` has `min(m, n)` columns, or m if `mode` is "complete". Derivatives need the first
    `min(m, n)` columns of `x` to be independent.
    """
    as_choice("qr", "mode", mode, ("reduced", "complete"))
    a = as_matrices("qr", x)
    factors = qr_p.many(flatten(a), complete=mode == "complete")
    return QRResult(*(unflatten(y, a) for y in factors))


def _reflector(column: Array, k: Array) -> tuple[Array, Array, Array]:
    """v, tau and a real beta. `I - conj(tau) v vᴴ` leaves beta in row k, and zeros below it."""
    rows = creation.arange(column.shape[1])
    column = logic.where(rows >= k, column, 0)
    scale = scaling.power_of_two(-scaling.peak_exponent(column, 1), column)
    column = scaling.times_real(column, scale)
    head = pick(column, k, 1)[:, None]
    squares = logic.where(rows > k, arithmetic.squared_magnitude(column), 0)
    tail = reductions.sum(squares, 1, keepdims=True)
    norm = transcendental.sqrt(tail + arithmetic.squared_magnitude(head))
    beta = logic.where(arithmetic.real(head) < 0, norm, -norm)
    is_done = reductions.all((rows <= k) | (column == 0), 1, keepdims=True)
    is_done = is_done & (head == arithmetic.real(head))
    v = logic.where(rows == k, 1, column * logic.where(is_done, 0, 1 / (head - beta)))
    tau = logic.where(is_done, 0, (beta - head) / beta)
    return stored(v), tau, logic.where(is_done, arithmetic.real(head), beta) / scale


def _reflect(panel: Panel, part: Array, taus: Array, x: Array, inverse: bool) -> Array:
    """`x` times the product of a panel's reflectors, `I - V T Vᴴ`, or its inverse, on the left."""
    rows, columns = matrices.positions(part)[0], panel.index
    v = logic.where(rows > columns, part, (rows == columns).astype(part.dtype))
    taus = (arithmetic.conjugate(taus) if inverse else taus)[..., None]
    # T is the inverse of `diag(1 / tau) + triu(Vᴴ V, 1)`, put so that a tau may be 0.
    coupling, projections = taus * bmm(adjoint(v), v), taus * bmm(adjoint(v), x)
    return x - bmm(v, solve_triangular_p(coupling, projections, lower=inverse, unit=True))


def _step(panel: Panel, state: tuple[Array, Array]) -> tuple[Array, Array]:
    a, all_taus = state
    (rows, every_column), columns = matrices.positions(a), panel.index

    def eliminate(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        part, taus = state
        v, tau, beta = _reflector(pick(part, k - panel.start, 2), k)
        v = v[..., None]
        # Down a long column, a matmul's rounding errors would add up to a false rank.
        projections = reductions.sum(arithmetic.conjugate(v) * part, 1, keepdims=True)
        projections = arithmetic.conjugate(tau)[..., None] * projections
        finished = logic.where(rows == k, beta[..., None], v)
        changed = logic.where(columns == k, finished, part - v * projections)
        part = logic.where((rows >= k) & (columns >= k), changed, part)
        return part, logic.where(columns == k, tau, taus)

    part, taus = panel.each_column(eliminate, (panel.take(a, 2), panel.take(all_taus, 1)))
    if not (panel.is_whole and dim.same(panel.count, a.shape[2])):
        a = logic.where(every_column >= panel.end, _reflect(panel, part, taus, a, True), a)
    return panel.put(a, part, 2), panel.put(all_taus, taus, 1)


def with_complement(basis: Array, tangent: Array) -> Array:
    """The tangent of all of `basis` from that of its first columns. The rest turn the least."""
    count, total = tangent.shape[2], basis.shape[2]
    if dim.same(count, total):
        return tangent
    rest = views.narrow(basis, 2, count, total - count)
    turned = -bmm(views.narrow(basis, 2, 0, count), bmm(adjoint(tangent), rest))
    return views.concat([tangent, turned], axis=2)


def qr_tangents(tangent: Array, a: Array, basis: Array, triangle: Array) -> list[Array]:
    k = dim.minimum(*a.shape[1:])
    q, r = views.narrow(basis, 2, 0, k), views.narrow(triangle, 1, 0, k)
    square, leading = views.narrow(r, 2, 0, k), views.narrow(tangent, 2, 0, k)
    moved = solve_triangular_p(square.mT, leading.mT, lower=True, unit=False).mT
    within = bmm(adjoint(q), moved)
    # R stays triangular with a real diagonal, which fixes how Q turns within its own span.
    rows, columns = matrices.positions(within)
    lower = logic.where(rows == columns, within * 0.5, creation.tril(within))
    turn = lower - adjoint(lower)
    of_r = creation.triu(bmm(adjoint(q), tangent) - bmm(turn, r))
    return [
        with_complement(basis, moved + bmm(q, turn - within)),
        views.spread(of_r, 1, 0, 1, triangle.shape[1]),
    ]


@composite(
    samples=[
        Sample(lambda x: [*qr(matrices.well_conditioned(x))], Given((2, FREE, 9), dtypes.complex64))
    ],
    batch=rules.folded(),
    fixed_sizes=matrices.small_sizes,
)
def qr_p(a: Array, *, complete: bool) -> list[Array]:
    """Q and R of `a` [batch, m, n]."""
    batch, m, n = a.shape
    k = dim.minimum(m, n)
    packed, taus = each_panel(k, _step, (a, creation.zeros((batch, k), a.dtype)))

    def accumulate(panel: Panel, q: Array) -> Array:
        return _reflect(panel, panel.take(packed, 2), panel.take(taus, 1), q, False)

    kept = m if complete else k
    q = each_panel(k, accumulate, matrices.identities(a, m, kept), reverse=True)
    r = creation.triu(views.narrow(packed, 1, 0, kept))
    return [matrices.nan_unless(matrices.all_finite(a), x) for x in (q, r)]
