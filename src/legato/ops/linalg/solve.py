"""Solving square systems and inverting matrices, with NaN for those that are singular."""

from __future__ import annotations

from typing import Any

from legato._util.errors import ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ops.core import rules
from legato.ops.core.apply import composite, unchanged
from legato.ops.core.arguments import as_int, broadcast_shapes
from legato.ops.core.array import Array, ArrayLike, Axes
from legato.ops.core.conversion import asarray, promote
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg import lu, matrices, scaling
from legato.ops.linalg.matmul import bmm, matmul
from legato.ops.linalg.matrices import as_matrices, flatten, unflatten, well_conditioned
from legato.ops.pointwise import arithmetic, transcendental
from legato.ops.reduce import reductions
from legato.ops.shape import views

# The relative uncertainty of its determinant from which a matrix counts as singular. A lower one
# would refuse systems whose solutions still have a right digit.
MAX_UNCERTAINTY = 0.125
# The powers of two that a right-hand side leaves free, for the solution to be larger by.
HEADROOM = 24


def _is_regular(a: Array, inverse: Array) -> Array:
    """Whether each determinant can be told from 0, which the sizes of the pivots do not show.

    `a * inverse.mT` holds the determinant's relative sensitivity to each entry, whatever the scales
    of rows and columns. So its norm gives the effect of rounding the entries. Its sum is n for the
    true inverse, and is off by the relative error that the factorisation made in the determinant.
    """
    terms = a * inverse.mT
    errors = reductions.sum(terms, 2) - 1
    # The errors of the rows may cancel by chance, so their norm counts too.
    made = abs(reductions.sum(errors, 1)) + _norm(errors, 1)
    # A factorisation that hides a zero errs by about 1, so this needs less margin than the entries,
    # which may have been rounded many times.
    return made / 2 + scaling.epsilon(a) * _norm(terms, (1, 2)) < MAX_UNCERTAINTY


def _norm(x: Array, axis: Axes) -> Array:
    return transcendental.sqrt(reductions.sum(arithmetic.squared_magnitude(x), axis))


def as_columns(name: str, a: Array, b: Array) -> Array:
    """The right-hand side `b` as matrices that fit `a`."""
    if not b.ndim:
        raise ShapeError(f"{name}: the right-hand side must be a vector or matrices, not a scalar")
    columns = b[:, None] if b.ndim == 1 else b
    message = (
        f"{name}: matrices of shape {list(a.shape)} need a right-hand side of shape "
        f"[{a.shape[-2]}] or [..., {a.shape[-2]}, k], not {list(b.shape)}"
    )
    require_equal(a.shape[-2], columns.shape[-2], message)
    broadcast_shapes(name, a.shape[:-2], columns.shape[:-2])
    if dim.same(a.shape[-2], columns.shape[-2]):
        return columns
    return views.narrow(columns, columns.ndim - 2, 0, a.shape[-2])


def solve(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x` with `x1 @ x == x2`, for `x1` [..., n, n] and `x2` [..., n, k] or a vector [n].

    Leading axes broadcast. Where a matrix is singular to working precision, `x` is NaN.
    """
    a, b = promote(x1, x2, inexact=True)
    a = as_matrices("solve", a, square=True)
    columns = as_columns("solve", a, b)
    n, k = columns.shape[-2:]
    batch = broadcast_shapes("solve", a.shape[:-2], columns.shape[:-2])
    columns = views.broadcast_to(columns, (*batch, n, k))
    # Along an axis where the matrix stays the same, the batch is only more columns.
    own = (1,) * (len(batch) + 2 - a.ndim) + a.shape[:-2]
    shared = [axis for axis, size in enumerate(own) if not dim.same(size, batch[axis])]
    last = range(-1 - len(shared), -1)
    moved = views.moveaxis(columns, shared, last)
    wide = moved.reshape(dim.product(own), n, dim.product(batch[axis] for axis in shared) * k)
    x = unflatten(solve_p(flatten(a), flatten(wide), adjoint=False), wide)
    x = views.moveaxis(x.reshape(moved.shape), last, shared)
    return x.reshape(x.shape[:-1]) if b.ndim == 1 else x


def _solve_jvp(at: rules.Tangents, a: Array, b: Array, *, adjoint: bool) -> Array:
    of_a, of_b = at.of[0], at.filled[1]
    if of_a is not None:
        of_b = of_b - bmm(matrices.adjoint(of_a) if adjoint else of_a, at.result)
    return at.again(a, of_b)


def _solve_transpose(cotangent: Array, a: Any, b: Any, *, adjoint: bool) -> list[Array | None]:
    return [None, solve_p(rules.known(a), cotangent, adjoint=not adjoint)]


def _solve_sample(x: Array, b: Array) -> Array:
    return solve(well_conditioned(x)[..., ::-1, :], b)


@composite(
    samples=[Sample(_solve_sample, *(Given((FREE, 3, k), dtypes.complex64) for k in (3, 2)))],
    jvp=_solve_jvp,
    transpose=_solve_transpose,
    batch=rules.folded(),
    fixed_sizes=matrices.small_sizes,
)
def solve_p(a: Array, b: Array, *, adjoint: bool) -> Array:
    """x with `a @ x == b`, or with the adjoint of `a`, for [batch, n, n] and [batch, n, k]."""
    factors = lu.factor(a)
    scaled = factors.scaled(a)
    is_regular = _is_regular(scaled, factors.inverse())
    before, after, substitute = factors.row_powers, factors.column_powers.mT, factors.solve
    if adjoint:
        before, after, substitute = after, before, factors.solve_adjoint
        scaled = matrices.adjoint(scaled)

    limit = scaling.max_exponent(a)
    peak = reductions.reduce("max", scaling.exponent(b) - before, 1, keepdims=True)
    shift = peak - arithmetic.clip(peak, -limit // 2, limit - HEADROOM)
    b = scaling.ldexp(b, -(before + shift))
    x = substitute(b)
    # One step of iterative refinement makes up for pivots that an imperfect scaling chose.
    x = x + substitute(b - bmm(scaled, x))
    return matrices.nan_unless(is_regular, scaling.ldexp(x, shift - after))


def inv(x: ArrayLike, /) -> Array:
    """The inverse of each matrix, or NaN where one is singular to working precision."""
    a = as_matrices("inv", x, square=True)
    return unflatten(inv_p(flatten(a)), a)


@composite(
    samples=[Sample(lambda x: inv(well_conditioned(x)), Given((FREE, 3, 3), dtypes.float16))],
    jvp=lambda at, a: -bmm(bmm(at.result, at.filled[0]), at.result),
    batch=rules.folded(),
    fixed_sizes=matrices.small_sizes,
)
def inv_p(a: Array) -> Array:
    factors = lu.factor(a)
    scaled, inverse = factors.scaled(a), factors.inverse()
    refined = inverse + bmm(inverse, matrices.identities(a, *a.shape[1:]) - bmm(scaled, inverse))
    powers = (factors.row_powers + factors.column_powers).mT
    return matrices.nan_unless(_is_regular(scaled, inverse), scaling.ldexp(refined, -powers))


def matrix_power(x: ArrayLike, n: int, /) -> Array:
    """Each matrix multiplied by itself `n` times, or its inverse if `n` is negative."""
    base, count = asarray(x), as_int("matrix_power", "n", n)
    matrices.require_matrices("matrix_power", base, square=True)
    if count == 0:
        return matrices.identities(base, *base.shape[-2:])
    result = base = inv(base) if count < 0 else unchanged(base)
    for bit in f"{abs(count):b}"[1:]:
        result = matmul(result, result)
        if bit == "1":
            result = matmul(result, base)
    return result
