"""Stacks of matrices: checking them, and the flat batch that every factorisation takes."""

from __future__ import annotations

from legato._util.errors import ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dim import Size
from legato.ir.graph import TensorType
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_inexact, asarray, widen
from legato.ops.core.definition import refuse_float8
from legato.ops.indexing.gather import along, gather
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import reductions
from legato.ops.shape import creation, views

#: The most columns of a matrix that a kernel may factor on its own.
MAX_SMALL = 96


def small_sizes(
    a: TensorType, *others: TensorType, complete: bool = False, **_: object
) -> list[Size]:
    """What an eager call on `a` [batch, m, n] compiles for, so that it gets such a kernel."""
    return [size for size in a.shape[1 if complete else 2 :] if dim.at_least(MAX_SMALL, size)]


def require_matrices(name: str, x: Array, square: bool = False) -> None:
    if x.ndim < 2:
        raise ShapeError(f"{name} needs two axes or more, not shape {list(x.shape)}")
    if square:
        message = f"{name} needs square matrices, not shape {list(x.shape)}"
        require_equal(x.shape[-2], x.shape[-1], message)


def as_matrices(name: str, x: ArrayLike, square: bool = False) -> Array:
    """`x` as matrices of floats. Square ones get one size for both axes, even if it is dynamic."""
    array = as_inexact(x)
    refuse_float8(name, array.dtype)
    require_matrices(name, array, square)
    if square and not dim.same(*array.shape[-2:]):
        return views.narrow(array, array.ndim - 1, 0, array.shape[-2])
    return array


def flatten(x: Array) -> Array:
    """[..., m, n] as [batch, m, n], in float32 or wider."""
    return widen(x).reshape(dim.product(x.shape[:-2]), *x.shape[-2:])


def unflatten(result: Array, like: Array) -> Array:
    """A result for `flatten(like)`, with the leading axes and the precision of `like`."""
    if dtypes.is_half(like.dtype) and dtypes.is_inexact(result.dtype):
        result = asarray(result, like.dtype)
    return result.reshape((*like.shape[:-2], *result.shape[1:]))


def is_likely_wide(a: Array) -> bool:
    """For a choice that only costs time. Beside a fixed size, a dynamic one is taken as larger."""
    m, n = a.shape[-2:]
    if dim.at_least(m, n):
        return False
    return dim.at_least(n, m) or isinstance(m, int)


def adjoint(x: Array) -> Array:
    return arithmetic.conjugate(x).mT


def hermitian_part(x: Array) -> Array:
    return (x + adjoint(x)) * 0.5


def from_lower(a: Array) -> Array:
    """The Hermitian matrices that the lower triangles of `a` stand for."""
    rows, columns = positions(a)
    mirrored = logic.where(rows > columns, a, adjoint(a))
    return logic.where(rows == columns, arithmetic.real(a), mirrored)


def positions(a: Array) -> tuple[Array, Array]:
    """The row [m, 1] and the column [1, n] of each element."""
    return along(0, a.shape[-2], 2, a.device), along(1, a.shape[-1], 2, a.device)


def identities(like: Array, rows: Size, columns: Size) -> Array:
    eye = creation.eye(rows, columns, dtype=like.dtype, device=like.device)
    return views.broadcast_to(eye, (*like.shape[:-2], rows, columns))


def main_diagonal(a: Array) -> Array:
    index = creation.arange(dim.minimum(*a.shape[-2:]), device=a.device)
    return gather(a, [index, index], a.ndim - 2, unique=True)


def pick(x: Array, index: Array, axis: int) -> Array:
    """The slices at `index` along `axis`, which are zeros where it is out of range."""
    return gather(x, [index], axis, raw=True)


def pick_rows(x: Array, index: Array) -> Array:
    """From each of `x` [batch, m, ...], its own rows `index` [batch, k]."""
    return gather(x, [along(0, x.shape[0], 2), index], raw=True)


def ascending(values: Array) -> Array:
    """The stable order of each of `values` [batch, n], by counting, which is one small kernel."""
    rows, columns = (along(axis, values.shape[1], 2) for axis in range(2))
    own, others = values[:, :, None], values[:, None]
    return inverse_order(reductions.sum((others < own) | ((others == own) & (columns < rows)), 2))


def inverse_order(order: Array) -> Array:
    """The inverse of each permutation of `order` [batch, n]."""
    rows, columns = (along(axis, order.shape[1], 2) for axis in range(2))
    return reductions.sum(logic.where(order[:, None] == rows, columns, 0), 2)


def all_finite(a: Array) -> Array:
    return reductions.all(logic.isfinite(a), (1, 2))


def nan_unless(valid: Array, x: Array) -> Array:
    """`x` [batch, ...] with NaN throughout each item that is not `valid` [batch]."""
    nan = complex("nan+nanj") if dtypes.kind(x.dtype) == "complex" else float("nan")
    return logic.where(valid.reshape(x.shape[0], *[1] * (x.ndim - 1)), x, nan)


def well_conditioned(x: Array) -> Array:
    """For samples: matrices near a diagonal of 1, 2, 3..., whose spectrum has wide gaps."""
    rows, columns = positions(x)
    return x * 0.125 + logic.where(rows == columns, rows + 1, 0).astype(x.dtype)
