"""Reading and writing a block whose start may come from data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from legato._util.errors import DTypeError, OutOfRangeError, ShapeError
from legato.ir import dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import Index
from legato.ops.core import rules
from legato.ops.core.apply import apply
from legato.ops.core.arguments import as_shape, require_rank
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_update, asarray, together
from legato.ops.core.definition import FREE, Given, Operand, Primitive, Sample, Site
from legato.ops.indexing import gather, scatter
from legato.ops.pointwise import logic
from legato.ops.shape import creation

_CURE = "clip the start so that the whole block fits"


def _infer_window(name: str, x: TensorType, starts: Sequence[TensorType], shape: Shape) -> None:
    gather.require_integers(name, *starts)
    if not len(starts) == len(shape) == x.ndim:
        raise ShapeError(f"{name}: {x.ndim} axes need as many starts and sizes")
    for start in starts:
        require_rank(name, "each start", start.shape, 0)
    for size, length in zip(shape, x.shape, strict=True):
        require_at_least(length, size, f"{name}: {list(shape)} does not fit in {list(x.shape)}")


def _host_window(
    name: str, x: HostArray, starts: Sequence[HostArray], shape: Sequence[int]
) -> tuple[slice, ...]:
    window = []
    for start, size, length in zip(map(int, starts), shape, x.shape, strict=True):
        first = start + length if start < 0 else start
        if not 0 <= first <= length - size:
            raise OutOfRangeError(
                f"{name}: {size} elements from {start} are out of range for a length of {length}; "
                + _CURE
            )
        window.append(slice(first, first + size))
    return tuple(window)


def _window_index(
    at: Site, name: str, x: Operand, starts: Sequence[Operand], shape: Shape
) -> tuple[Index, Expr]:
    index = []
    inside = ex.TRUE
    for i, start, size, length in zip(at.index, starts, shape, x.shape, strict=True):
        first = start(())
        if first.op == "literal" and ex.literal_value(first) == 0:
            index.append(i)
        else:
            problem = f"{name}: a start is out of range; {_CURE}"
            position, valid = gather.checked_position(at, first, length, length - size + 1, problem)
            index.append(position + i)
            inside = inside & valid
    return tuple(index), inside


def _starts(name: str, starts: Any) -> list[Any]:
    if not (isinstance(starts, Sequence) or getattr(starts, "ndim", 0) > 0):
        raise DTypeError(f"{name}: start_indices is a sequence, with a start for each axis")
    return list(starts)


def _infer_dynamic_slice(x: TensorType, *starts: TensorType, shape: Shape) -> TensorType:
    _infer_window("dynamic_slice", x, starts, shape)
    return TensorType(shape, x.dtype)


def dynamic_slice(
    operand: ArrayLike, start_indices: Sequence[ArrayLike] | Array, slice_sizes: Sequence[Size]
) -> Array:
    """The block of `slice_sizes` that begins at `start_indices`, which may be traced.

    A negative start counts from the end. A block that does not fit is an `IndexError`.
    """
    operands = together(operand, *_starts("dynamic_slice", start_indices))
    return apply(dynamic_slice_p, *operands, shape=as_shape("dynamic_slice", slice_sizes))


def _elements(at: rules.Batch, first: int, lengths: Shape, shape: Shape) -> list[Array]:
    """Checked positions of each example's block, whose starts are the operands from `first` on."""
    rank = len(shape) + 1
    places = []
    for axis, start in enumerate(at.spread[first:]):
        length, size = lengths[axis], shape[axis]
        begin = gather.positions(start, length, check=False)
        # One that is still negative must not count from the end again.
        begin = gather.positions(logic.where(begin < 0, length + 1, begin), length - size + 1)
        places.append(
            begin.reshape(at.size, *[1] * len(shape)) + gather.along(axis + 1, size, rank)
        )
    return places


def _slice_batch(at: rules.Batch, x: Array, *starts: Array, shape: Shape) -> Any:
    if not any(at.mapped[1:]):
        return at.again(x, asarray(0), *starts, shape=(at.size, *shape))
    places = _elements(at, 1, x.shape[at.mapped[0] :], shape)
    examples = [gather.along(0, at.size, len(shape) + 1)] * at.mapped[0]
    return gather.gather(x, [*examples, *places], raw=True, unique=at.mapped[0])


dynamic_slice_p = Primitive(
    name="dynamic_slice",
    infer=_infer_dynamic_slice,
    reference=lambda x, *starts, shape: x[_host_window("dynamic_slice", x, starts, shape)],
    role="view",
    loop=lambda at, x, *starts, shape: gather.read_if(
        x, *_window_index(at, "dynamic_slice", x, starts, shape)
    ),
    size_params=("shape",),
    jvp=rules.linear,
    transpose=lambda cotangent, x, *starts, shape: [
        dynamic_update_slice(creation.zeros(x.shape, x.dtype), cotangent, starts),
        *[None] * len(starts),
    ],
    batch=_slice_batch,
    samples=[
        Sample(
            lambda x, i: dynamic_slice(x, (i, 0), (3, 8)),
            Given((FREE, 8)),
            Given((), dtypes.int32, 0, 4),
        ),
        Sample(
            lambda x, i: dynamic_slice(x, (1, i), (2, 2)),
            Given((FREE, 8)),
            Given((), dtypes.int64, -8, -2),
        ),
    ],
)


def _infer_update(x: TensorType, update: TensorType, *starts: TensorType) -> TensorType:
    _infer_window("dynamic_update_slice", x, starts, update.shape)
    return x


def _host_update(x: HostArray, update: HostArray, *starts: HostArray) -> HostArray:
    result = x.copy()
    result[_host_window("dynamic_update_slice", x, starts, update.shape)] = update
    return result


def dynamic_update_slice(
    operand: ArrayLike, update: ArrayLike, start_indices: Sequence[ArrayLike] | Array
) -> Array:
    """`operand` with `update` written at `start_indices`, in place if `operand` is not used again.

    A negative start counts from the end. A block that does not fit is an `IndexError`.
    """
    array, _, *starts = together(
        operand,
        update if isinstance(update, Array) else None,
        *_starts("dynamic_update_slice", start_indices),
    )
    return apply(
        dynamic_update_slice_p, array, as_update("dynamic_update_slice", update, array), *starts
    )


def _update_transpose(cotangent: Array, x: Any, update: Any, *starts: Array) -> list[Array | None]:
    block = dynamic_slice(cotangent, starts, update.shape)
    rest = dynamic_update_slice(cotangent, creation.zeros_like(block), starts)
    return [rest, block, *[None] * len(starts)]


def _update_batch(at: rules.Batch, *operands: Array) -> Any:
    x, update = at.spread[:2]
    if not any(at.mapped[2:]):
        return at.again(x, update, asarray(0), *operands[2:])
    places = _elements(at, 2, x.shape[1:], update.shape[1:])
    return scatter.put(x, update, [gather.along(0, at.size, x.ndim), *places])


dynamic_update_slice_p = Primitive(
    name="dynamic_update_slice",
    infer=_infer_update,
    reference=_host_update,
    role="update",
    loop=lambda at, x, update, *starts: (
        *_window_index(at, "dynamic_update_slice", x, starts, update.shape),
        update(at.index),
    ),
    jvp=rules.linear,
    transpose=_update_transpose,
    batch=_update_batch,
    samples=[
        Sample(
            lambda x, u, i: dynamic_update_slice(x, u * 2, (i, 0)),
            Given((FREE, 8), dtypes.float16),
            Given((2, 8), dtypes.float16),
            Given((), dtypes.int64, 0, 5),
        ),
        Sample(lambda x: dynamic_update_slice(-x, (-x)[:3], (2,)), Given((FREE,))),
    ],
)
