"""Outer and cross products, and the diagonals of matrices."""

from __future__ import annotations

from typing import Any

from legato._util.errors import DTypeError
from legato.ir import dtypes
from legato.ir.builder import require_equal
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_axis, as_int, broadcast_shapes, require_rank
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, astype, promote, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg.matrices import main_diagonal, require_matrices
from legato.ops.reduce import reductions
from legato.ops.shape import views


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The matrix of `x1[i] * x2[j]`, for two vectors. Neither is conjugated."""
    a, b = promote(x1, x2)
    for vector in (a, b):
        require_rank("outer", "each array", vector.shape, 1)
    return a[:, None] * b


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross products of the vectors of length 3 along `axis`. The other axes broadcast."""
    a, b = (views.moveaxis(x, as_axis("cross", axis, x.ndim), -1) for x in promote(x1, x2))
    if dtypes.kind(a.dtype) == "bool":
        raise DTypeError("cross takes numbers, not booleans")
    for x in (a, b):
        require_equal(x.shape[-1], 3, f"cross: axis {axis} must have size 3, not {x.shape[-1]}")
    broadcast_shapes("cross", a.shape[:-1], b.shape[:-1])
    return views.moveaxis(cross_p(a, b), -1, axis)


@composite(samples=[Sample(cross, Given((FREE, 3), dtypes.float16), Given((3,), dtypes.float16))])
def cross_p(a: Array, b: Array) -> Array:
    x, y = ([views.narrow(widen(z), z.ndim - 1, i, 1) for i in range(3)] for z in (a, b))
    parts = [x[i - 2] * y[i - 1] - x[i - 1] * y[i - 2] for i in range(3)]
    return astype(views.concat(parts, axis=-1), a.dtype)


def _diagonal(name: str, x: ArrayLike, offset: int) -> Array:
    a, shift = asarray(x), as_int(name, "offset", offset)
    require_matrices(name, a)
    return main_diagonal(a[..., max(-shift, 0) :, max(shift, 0) :])


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """The diagonal of each matrix that is `offset` above the main one."""
    return _diagonal("diagonal", x, offset)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of each matrix's `diagonal`, with the dtypes of `sum`."""
    return reductions.sum(_diagonal("trace", x, offset), -1, dtype=dtype)
