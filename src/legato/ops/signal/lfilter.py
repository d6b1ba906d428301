"""SciPy's `lfilter` and `sosfilt`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

import numpy as np

from legato._util.errors import ArgumentError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.dim import Shape
from legato.ir.dtypes import DType
from legato.ir.graph import TensorType
from legato.ops.control.scan import scan
from legato.ops.core import pytrees, rules
from legato.ops.core.apply import apply_many, composite
from legato.ops.core.arguments import as_axis, replaced, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import (
    astype,
    beside,
    device_of,
    holds_arrays,
    readable,
    result_type,
)
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.shape import creation, views
from legato.ops.shape.padding import pad_axis
from legato.ops.signal.iir import convolve, iir_p


@overload
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: None = None) -> Array: ...


@overload
def lfilter(
    b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, *, zi: ArrayLike
) -> tuple[Array, Array]: ...


def lfilter(
    b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None
) -> Array | tuple[Array, Array]:
    """`x` through the filter with numerator `b` and denominator `a`, as SciPy's `lfilter`.

    With `zi` it gives the final state too, which is the `zi` of the next piece. That has the shape
    of `x`, but for `max(len(a), len(b)) - 1` along `axis`; another axis of 1 is broadcast.
    For a filter that differs by row, use `vmap`.

    The filter runs in double precision. Results have the promoted dtype, so SciPy's float64 designs
    give float64, and Python numbers in `b` and `a` leave the dtype as it is. A float32 state is
    rounded between pieces, which a high order with a low cutoff amplifies.

    From a NaN or an infinity on, the output is NaN, and earlier samples are unchanged. If `a` is
    one number, only `len(b)` samples are lost. `a[0] == 0` is an error, or gives NaN if `a` is
    legato's array.
    """
    (top, bottom), wave, state, dtype = _operands([b, a], x, zi)
    top, bottom = (y.reshape(1) if y.ndim == 0 else y for y in (top, bottom))
    for name, y in (("b", top), ("a", bottom)):
        require_rank("lfilter", name, y.shape, 1)
        if not int(y.shape[0]):
            raise ShapeError(f"lfilter: {name} is empty")
    _refuse_zero("lfilter", "a[0]", a, slice(1))
    axis = as_axis("lfilter", axis, wave.ndim)
    state = _as_state("lfilter", state, replaced(wave.shape, axis, _order(top, bottom)), axis)
    y, *final = lfilter_p.many(top, bottom, wave, state, axis=axis, dtype=dtype)
    return (y, final[0]) if final else y


@overload
def sosfilt(sos: ArrayLike, x: ArrayLike, axis: int = -1, zi: None = None) -> Array: ...


@overload
def sosfilt(
    sos: ArrayLike, x: ArrayLike, axis: int = -1, *, zi: ArrayLike
) -> tuple[Array, Array]: ...


def sosfilt(
    sos: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None
) -> Array | tuple[Array, Array]:
    """`x` through second-order sections, [sections, 6], as SciPy's `sosfilt`.

    `zi` is [sections, ...], with the shape of `x` but for 2 along `axis`. A section is `b` and then
    `a`, whose first need not be 1. All else is as in `lfilter`.
    """
    (sections,), wave, state, dtype = _operands([sos], x, zi)
    sections = sections[None] if sections.ndim == 1 else sections
    require_rank("sosfilt", "sos", sections.shape, 2)
    require_shape("sosfilt", "sos", sections.shape, (sections.shape[0], 6))
    _refuse_zero("sosfilt", "sos[:, 3]", sos, slice(3, None, 6))
    axis = as_axis("sosfilt", axis, wave.ndim)
    shape = sections.shape[0], *replaced(wave.shape, axis, 2)
    state = _as_state("sosfilt", state, shape, axis + 1)
    y, *final = sosfilt_p.many(sections, wave, state, axis=axis, dtype=dtype)
    return (y, final[0]) if final else y


def _order(b: Array | TensorType, a: Array | TensorType) -> int:
    return max(int(b.shape[0]), int(a.shape[0])) - 1


def _operands(
    coefficients: list[Any], x: Any, zi: Any
) -> tuple[list[Array], Array, Array | None, DType]:
    """As arrays, with the results' dtype. No Python number passes through float32."""
    given = [*coefficients, x] if zi is None else [*coefficients, x, zi]
    device = device_of(pytrees.flatten(given)[0])
    given = [readable(y, device) for y in given]
    promoted = dtypes.promote_scalar(result_type(*pytrees.flatten(given)[0]), "float")
    exact = dtypes.EXACT[dtypes.kind(promoted)]
    arrays = [beside(y, device, None if hasattr(y, "shape") else exact) for y in given]
    count = len(coefficients)
    state = None if zi is None else arrays[-1]
    return arrays[:count], arrays[count], state, dtypes.widened(promoted)


def _refuse_zero(name: str, what: str, coefficients: Any, leading: slice) -> None:
    """Only on the host can that be seen without a wait."""
    if not (holds_arrays(coefficients) or np.all(np.ravel(readable(coefficients))[leading])):
        raise ArgumentError(f"{name}: {what} must not be zero")


def _as_state(name: str, zi: Array | None, shape: Shape, axis: int) -> Array | None:
    if zi is not None:
        fitted = zi.shape
        if zi.ndim == len(shape):
            pairs = zip(zi.shape, shape, strict=True)
            fitted = tuple(wanted if dim.same(size, 1) else size for size, wanted in pairs)
            fitted = replaced(fitted, axis, zi.shape[axis])
        require_shape(name, "zi", fitted, shape)
        return views.broadcast_to(zi, shape)
    return None


def _as_rows(x: Array, axis: int, dtype: DType, grouped: int = 0) -> Array:
    """[groups, rows, time], in double precision. The first `grouped` axes make the groups."""
    moved = views.moveaxis(astype(x, dtypes.EXACT[dtypes.kind(dtype)]), axis, -1)
    groups, rows = moved.shape[:grouped], moved.shape[grouped:-1]
    return moved.reshape(dim.product(groups), dim.product(rows), moved.shape[-1])


def _from_rows(rows: Array, shape: Shape, axis: int, dtype: DType) -> Array:
    moved = rows.reshape(*replaced(shape, axis), shape[axis])
    return astype(views.moveaxis(moved, -1, axis), dtype)


def _is_single(dtype: DType) -> bool:
    return dtype != dtypes.EXACT[dtypes.kind(dtype)]


def _filter(b: Array, a: Array, x: Array, zi: Array, single: bool) -> tuple[Array, Array]:
    """The outputs and the final state, for groups of rows."""
    time, order = x.shape[2], int(zi.shape[2])
    b, a = astype(b, x.dtype), astype(a, x.dtype)
    if a.shape[1] == 1:
        result = convolve(b / a, x) + pad_axis(zi, 2, 0, time)
    else:
        b, a = (pad_axis(y / a[:, :1], 1, 0, order + 1 - y.shape[1]) for y in (b, a))
        result = iir_p(b, a[:, 1:], x, zi, single=single)
    return views.narrow(result, 2, 0, time), views.narrow(result, 2, time, order)


@composite(
    samples=[
        Sample(
            lambda b, a, x, zi: lfilter(b, views.concat([a[:1] + 2, a[1:]]), x, 0, zi),
            Given((2,)),
            Given((3,), low=-0.5, high=0.5),
            Given((FREE, 2)),
            Given((2, 1)),
        ),
        Sample(lambda b, x: lfilter(b, 2, x), Given((20,), dtypes.complex64), Given((2, FREE))),
    ],
    fixed_sizes=lambda b, a, *rest, **params: [*b.shape, *a.shape, _order(b, a)],
)
def lfilter_p(
    b: Array, a: Array, x: Array, zi: Array | None, *, axis: int, dtype: DType
) -> list[Array]:
    shape = replaced(x.shape, axis, _order(b, a))
    state = creation.zeros(shape, dtype) if zi is None else zi
    rows, state = _as_rows(x, axis, dtype), _as_rows(state, axis, dtype)
    y, final = _filter(b[None], a[None], rows, state, _is_single(dtype))
    output = _from_rows(y, x.shape, axis, dtype)
    return [output] if zi is None else [output, _from_rows(final, shape, axis, dtype)]


def sosfilt_by(
    cascade: Callable[[Array, Array, Array, bool], tuple[Array, Array]],
    sos: Array,
    x: Array,
    zi: Array | None,
    *,
    axis: int,
    dtype: DType,
) -> list[Array]:
    """`sosfilt_p`, by a function of sos [groups, sections, 6], x [groups, rows, time], the state
    [groups, rows, sections, 2] and `iir_p`'s `single`. It gives the outputs and the final state.
    """
    count, shape = sos.shape[-2], replaced(x.shape, axis, 2)
    rows = _as_rows(x, axis, dtype, sos.ndim - 2)
    states = creation.zeros((count, *shape), dtype) if zi is None else zi
    states = _as_rows(states, axis + 1, dtype).reshape(count, *rows.shape[:2], 2)
    sos = astype(sos, rows.dtype).reshape(rows.shape[0], count, 6)
    y, final = cascade(sos, rows, views.moveaxis(states, 0, 2), _is_single(dtype))
    final = _from_rows(views.moveaxis(final, 2, 0), (count, *shape), axis + 1, dtype)
    return [_from_rows(y, x.shape, axis, dtype), final][: 1 if zi is None else 2]


def _in_turn(sos: Array, x: Array, zi: Array, single: bool) -> tuple[Array, Array]:
    sections = views.moveaxis(sos, 1, 0), views.moveaxis(zi, 2, 0)
    y, final = scan(lambda y, s: _filter(s[0][:, :3], s[0][:, 3:], y, s[1], single), x, sections)
    return y, views.moveaxis(final, 0, 2)


def _batch_sosfilt(
    at: rules.Batch, sos: Array, x: Array, *zi: Array, axis: int, **params: Any
) -> Any:
    """The op stays whole, for its kernel. Rows that share their sections stay in one group."""
    place = 0 if at.mapped[0] else sos.ndim - 2
    states = (views.moveaxis(y, 0, place + 1) for y in at.spread[2:])
    operands = [sos, views.moveaxis(at.spread[1], 0, place), *states]
    y, *final = apply_many(sosfilt_p, operands, {**params, "axis": axis + 1})
    return [views.moveaxis(y, place, 0), *(views.moveaxis(z, place + 1, 0) for z in final)]


@composite(
    samples=[
        Sample(
            lambda sos, x, zi: sosfilt(sos + np.eye(1, 6, 3, sos.dtype) * 2, x, zi=zi),
            Given((2, 6), low=-0.5, high=0.5),
            Given((FREE,)),
            Given((2, 2)),
        )
    ],
    fixed_sizes=lambda sos, *rest, **params: [*sos.shape[-2:], 2],
    batch=_batch_sosfilt,
)
def sosfilt_p(sos: Array, x: Array, zi: Array | None, *, axis: int, dtype: DType) -> list[Array]:
    """`sos` may have the first axes of `x` before its own two."""
    return sosfilt_by(_in_turn, sos, x, zi, axis=axis, dtype=dtype)
