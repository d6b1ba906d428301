"""Norms of vectors and matrices. Only a result that is itself out of range overflows."""

from __future__ import annotations

import math
from numbers import Real
from typing import Literal

from legato._util.errors import ArgumentError
from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_axes, as_float
from legato.ops.core.array import Array, ArrayLike, Axes
from legato.ops.core.conversion import as_inexact, asarray, astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stop_gradient
from legato.ops.linalg import scaling
from legato.ops.linalg.matrices import as_matrices
from legato.ops.linalg.svd import svdvals
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import reductions
from legato.ops.shape import views

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def vector_norm(
    x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` over `axis`, or over all axes.

    An `ord` of inf or -inf gives the largest or smallest magnitude, and 0 counts what is not zero.
    """
    array, order = as_inexact(x), as_float("vector_norm", "ord", ord)
    if math.isnan(order):
        raise ArgumentError("vector_norm: ord must not be NaN")
    axes = as_axes("vector_norm", axis, array.ndim)
    norm = vector_norm_p(array, axes=axes, order=order)
    return norm if keepdims else views.squeeze(norm, axes)


def _jvp(at: rules.Tangents, x: Array, *, axes: tuple[int, ...], order: float) -> Array:
    """By the unit vector, so that the scale of `x` cannot take a cotangent out of range."""
    if order != 2:
        return NotImplemented  # type: ignore[no-any-return]
    norm = vector_norm_p(widen(x), axes=axes, order=order)
    unit = arithmetic.conjugate(widen(x)) / logic.where(norm == 0, 1, norm)
    return reductions.sum(arithmetic.real(widen(at.filled[0]) * unit), axes, keepdims=True)


def _sample(x: Array) -> list[Array]:
    return [vector_norm(x, axis=1, ord=order) for order in (2, 1, 3, -1.5, math.inf)]


@composite(samples=[Sample(_sample, Given((3, FREE), dtypes.complex64))], jvp=_jvp)
def vector_norm_p(x: Array, *, axes: tuple[int, ...], order: float) -> Array:
    """With `axes` kept."""
    return astype(_norm(widen(x), axes, order), dtypes.real_of(x.dtype))


def _norm(x: Array, axes: tuple[int, ...], order: float) -> Array:
    if order == 2:
        return scaling.euclidean_norm(x, axes)
    if order == 0:
        return reductions.sum(x != 0, axes, keepdims=True)
    sizes = abs(x)
    if order == 1:
        return reductions.sum(sizes, axes, keepdims=True)
    extreme = reductions.reduce("max" if order > 0 else "min", sizes, axes, keepdims=True)
    extreme = logic.where(extreme < 0, 0, extreme)  # The maximum of nothing is -inf.
    if math.isinf(order):
        return extreme
    # Beside the term that counts most, no power overflows. If that is 0 or inf, so is the norm.
    decides = (extreme == 0) | logic.isinf(extreme)
    scale = stop_gradient(logic.where(decides, 1, extreme))
    terms = reductions.root(logic.where(decides, 1, sizes / scale), order)
    total = reductions.sum(terms, axes, keepdims=True)
    return logic.where(decides, extreme, reductions.root(total, 1 / order) * scale)


def matrix_norm(
    x: ArrayLike,
    /,
    *,
    keepdims: bool = False,
    ord: float | Literal["fro", "nuc"] | None = "fro",
) -> Array:
    """The Frobenius norm of each matrix, or for "nuc" the sum of its singular values.

    An `ord` of 1, inf or 2 gives the largest column sum of magnitudes, row sum or singular value,
    and its negative the smallest.
    """
    a, order = as_matrices("matrix_norm", x), "fro" if ord is None else ord
    if not (isinstance(order, str | Real) and order in _MATRIX_ORDERS):
        raise ArgumentError(f"matrix_norm: ord is one of {list(_MATRIX_ORDERS)}, not {ord!r}")
    if order == "fro":
        norm = vector_norm(a, axis=(-2, -1))
    elif order == "nuc":
        norm = reductions.sum(svdvals(widen(a)), -1)
    else:
        axis = -2 if abs(order) == 1 else -1
        sizes = svdvals(widen(a)) if abs(order) == 2 else vector_norm(widen(a), axis=axis, ord=1)
        norm = vector_norm(sizes, axis=-1, ord=math.copysign(math.inf, order))
    norm = asarray(norm, dtypes.real_of(a.dtype))
    return norm.reshape(*norm.shape, 1, 1) if keepdims else norm
