"""The pseudo-inverse, least squares and the rank, from the singular values above a threshold."""

from __future__ import annotations

from typing import NamedTuple

from legato._util.errors import DTypeError
from legato.ir import dim, dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import broadcast_shapes
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, beside, promote, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.dtype_info import finfo
from legato.ops.core.markers import stop_gradient
from legato.ops.linalg import matrices, scaling
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.matrices import adjoint, as_matrices, flatten, unflatten
from legato.ops.linalg.solve import as_columns
from legato.ops.linalg.svd import flat_svd, flat_svdvals
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import reductions
from legato.ops.shape import views

# The powers of two by which a singular value may exceed every entry.
_HEADROOM = 32


class LstsqResult(NamedTuple):
    solution: Array
    residuals: Array
    rank: Array
    singular_values: Array


def _with_tolerances(name: str, a: Array, rtol: ArrayLike | None) -> tuple[Array, Array]:
    """`a` broadcast with `rtol`, and that for each of its flattened matrices."""
    real = dtypes.real_of(dtypes.widened(a.dtype))
    if rtol is None:
        tolerance = asarray(dim.maximum(*a.shape[-2:]), real, a.device) * finfo(real).eps
    elif dtypes.kind(beside(rtol, a.device).dtype) == "complex":
        raise DTypeError(f"{name}: the tolerance must be real")
    else:
        tolerance = stop_gradient(beside(rtol, a.device, real))
    batch = broadcast_shapes(name, a.shape[:-2], tolerance.shape)
    tolerance = views.broadcast_to(tolerance, batch).reshape(dim.product(batch))
    return views.broadcast_to(a, (*batch, *a.shape[-2:])), tolerance


def _within_range(a: Array) -> tuple[Array, Array]:
    """`a * factor`, whose singular values cannot overflow, and that factor, which is mostly 1."""
    spare = scaling.max_exponent(a) - _HEADROOM - scaling.peak_exponent(a, (-2, -1))
    factor = scaling.power_of_two(arithmetic.minimum(spare, 0), a)
    return scaling.times_real(a, factor), factor


def _is_kept(s: Array, rtol: Array) -> Array:
    return s > reductions.reduce("max", s, 1, keepdims=True) * rtol[:, None]


def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Array:
    """How many singular values of each matrix are above `rtol` times the largest.

    `rtol` broadcasts with the leading axes, and defaults to `max(m, n)` times the epsilon of the
    dtype, or of float32 for fp16 and bf16. A matrix that is not finite gives 0.
    """
    a, tolerance = _with_tolerances("matrix_rank", as_matrices("matrix_rank", x), rtol)
    s = flat_svdvals(_within_range(stop_gradient(flatten(a)))[0])
    return unflatten(reductions.sum(_is_kept(s, tolerance), 1), a)


def pinv(x: ArrayLike, /, *, rtol: ArrayLike | None = None) -> Array:
    """The Moore-Penrose pseudo-inverse, from the singular values that `matrix_rank` counts.

    Its derivative is that at a constant rank.
    """
    a, tolerance = _with_tolerances("pinv", as_matrices("pinv", x), rtol)
    scaled, factor = _within_range(flatten(a))
    return unflatten(scaling.times_real(_pinv_and_values(scaled, tolerance)[0], factor), a)


def _pinv_and_values(a: Array, rtol: Array) -> tuple[Array, Array]:
    u, s, vh = flat_svd(a)
    return pinv_p(a, *stop_gradient((u, s, vh)), rtol), s


def _jvp(at: rules.Tangents, a: Array, *known: Array) -> Array:
    """Golub and Pereyra's, for the wide orientation, in which no product is larger than `a`."""
    p, tangent = at.result, at.filled[0]
    if is_tall := not matrices.is_likely_wide(a):
        a, p, tangent = a.mT, p.mT, tangent.mT
    moved = bmm(tangent, p)
    of_range = adjoint(moved) - bmm(adjoint(moved), bmm(a, p))
    # The square of the scale of `p` may be out of range, so `pᴴ p` is formed without it.
    scale = scaling.power_of_two(scaling.peak_exponent(p, (1, 2)), p)
    of_rows = bmm(adjoint(tangent), bmm(adjoint(p / scale), p)) * scale
    result = of_rows + bmm(p, of_range - moved - bmm(a, of_rows))
    return result.mT if is_tall else result


@composite(
    samples=[Sample(lambda x: pinv(matrices.well_conditioned(x)), Given((FREE, 4, 3)))],
    jvp=_jvp,
    batch=rules.folded(),
)
def pinv_p(a: Array, u: Array, s: Array, vh: Array, rtol: Array) -> Array:
    """From the SVD of `a`, whose own derivative would be ill-defined where values repeat."""
    inverse = logic.where(_is_kept(s, rtol), 1 / s, 0)
    return bmm(scaling.times_real(adjoint(vh), inverse[:, None]), adjoint(u))


def lstsq(a: ArrayLike, b: ArrayLike, /, *, rcond: ArrayLike | None = None) -> LstsqResult:
    """The shortest `x` that minimises the norm of `a @ x - b`, for `a` [..., m, n] of any rank.

    `b` is [..., m, k] or a vector [m], and leading axes broadcast. `residuals` always has the
    squared norm of each column of `a @ x - b`. `rcond` is the `rtol` of `matrix_rank`, but defaults
    to `sqrt(m * n)` times the epsilon. With `max(m, n)`, a long recording would have no rank.
    """
    left, right = promote(a, b, inexact=True)
    left = as_matrices("lstsq", left)
    if rcond is None:
        real = dtypes.real_of(dtypes.widened(left.dtype))
        entries = asarray(dim.product(left.shape[-2:]), real, left.device)
        rcond = transcendental.sqrt(entries) * finfo(real).eps
    left, tolerance = _with_tolerances("lstsq", left, rcond)
    columns = widen(as_columns("lstsq", left, right))
    matrix, factor = _within_range(widen(left))
    p, s = _pinv_and_values(flatten(matrix), tolerance)
    p = p.reshape(left.mT.shape)
    x = bmm(p, columns)
    # A product by an inverse leaves a residual that grows with the condition number.
    x = x + bmm(p, columns - bmm(matrix, x))
    residuals = reductions.sum(arithmetic.squared_magnitude(columns - bmm(matrix, x)), -2)
    x = scaling.times_real(x, factor)
    if right.ndim == 1:
        x, residuals = x[..., 0], residuals[..., 0]
    return LstsqResult(
        asarray(x, left.dtype),
        asarray(residuals, dtypes.real_of(left.dtype)),
        unflatten(reductions.sum(_is_kept(s, tolerance), 1), left),
        unflatten(s / flatten(factor)[:, 0], left),
    )
