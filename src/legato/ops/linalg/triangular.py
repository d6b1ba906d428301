"""Solving triangular systems."""

from __future__ import annotations

import numpy as np

from legato._util.errors import ArgumentError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dtypes import HostArray
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import broadcast_shapes
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import astype, promote, widen
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.linalg import matmul
from legato.ops.linalg.matrices import adjoint
from legato.ops.pointwise import arithmetic
from legato.ops.shape import creation, views


def _reference(a: HostArray, b: HostArray, *, unit: bool) -> HostArray:
    x = b.astype(dtypes.EXACT[dtypes.kind(b.dtype)])
    for i in range(a.shape[-1]):
        x[:, i] -= (a[:, i, None, :i] @ x[:, :i])[:, 0]
        x[:, i] /= 1 if unit else a[:, i, i, None]
    return x


def _solve_upper(a: Array, b: Array, unit: bool) -> Array:
    return apply(solve_lower_p, a[:, ::-1, ::-1], b[:, ::-1], unit=unit)[:, ::-1]


def _jvp(at: rules.Tangents, a: Array, b: Array, *, unit: bool) -> Array:
    of_a, of_b = at.of[0], at.filled[1]
    if of_a is not None:
        of_b = of_b - matmul.bmm(creation.tril(of_a, k=-unit), at.result)
    return at.again(a, of_b)


def _solve_samples(a: Array, b: Array) -> list[Array]:
    # A heavy diagonal keeps the system well conditioned.
    matrix = a / a.shape[-1] + 3 * creation.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    return [
        solve_triangular(matrix, b, lower=True),
        solve_triangular(matrix, b, "C", unit_diagonal=True),
    ]


#: x with `a @ x == b`, for lower triangles [batch, n, n] and [batch, n, m].
solve_lower_p: Primitive = Primitive(
    name="solve_lower",
    infer=lambda a, b, *, unit: b,
    reference=_reference,
    jvp=_jvp,
    transpose=lambda cotangent, a, b, *, unit: [
        None,
        _solve_upper(adjoint(a), cotangent, unit),
    ],
    batch=rules.folded(),
    samples=[
        Sample(_solve_samples, Given((2, FREE, FREE)), Given((2, FREE, 70))),
        Sample(_solve_samples, Given((45, 45), dtypes.complex64), Given((45, 2), dtypes.complex64)),
    ],
)


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """`x` with `a @ x == b`, from the upper or `lower` triangle of `a` [..., n, n], as in SciPy.

    `b` is [..., n, m], or a vector [n], and leading axes broadcast. `trans` 1 or "T" solves with
    the transpose of `a`, and 2 or "C" with its conjugate transpose. If singular: inf or NaN.
    """
    matrix, right = promote(a, b, inexact=True)
    if not (isinstance(trans, int | np.integer | str) and trans in (0, 1, 2, "N", "T", "C")):
        raise ArgumentError(f'solve_triangular: trans is 0, 1, 2, "N", "T" or "C", not {trans!r}')
    if matrix.ndim < 2 or not right.ndim:
        raise ShapeError("solve_triangular takes a matrix, and a matrix or a vector")
    if trans not in (0, "N"):
        matrix, lower = (
            (arithmetic.conjugate(matrix) if trans in (2, "C") else matrix).mT,
            not lower,
        )
    columns = right[:, None] if right.ndim == 1 else right
    x = solve_triangular_p(matrix, columns, lower=bool(lower), unit=bool(unit_diagonal))
    return x[..., 0] if right.ndim == 1 else x


@composite(
    samples=[
        Sample(_solve_samples, Given((5, 5), dtypes.float16), Given((FREE, 5, 2), dtypes.float16)),
        Sample(_solve_samples, Given((FREE, 4, 4), dtypes.float64), Given((4,), dtypes.float64)),
    ]
)
def solve_triangular_p(a: Array, b: Array, *, lower: bool, unit: bool) -> Array:
    n, m = b.shape[-2:]
    for size in a.shape[-2:]:
        require_equal(
            size,
            n,
            f"solve_triangular: a must be {n} by {n} to fit b, but has shape {list(a.shape)}",
        )
    if a.ndim == 2 and b.ndim > 2:
        # With one matrix, the batch is only more columns.
        *batch, _, _ = b.shape
        wide = views.moveaxis(b, -2, 0).reshape(n, dim.product(batch) * m)
        return views.moveaxis(
            solve_triangular_p(a, wide, lower=lower, unit=unit).reshape(n, *batch, m), 0, -2
        )
    batch = list(broadcast_shapes("solve_triangular", a.shape[:-2], b.shape[:-2]))
    left, right = (
        views.broadcast_to(widen(x), (*batch, *x.shape[-2:])).reshape(
            dim.product(batch), *x.shape[-2:]
        )
        for x in (a, b)
    )
    x = apply(solve_lower_p, left, right, unit=unit) if lower else _solve_upper(left, right, unit)
    return astype(x, b.dtype).reshape(*batch, n, m)
