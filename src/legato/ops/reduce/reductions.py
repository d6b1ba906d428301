"""Reductions over axes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from legato._util.errors import DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import Index
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import as_axes, as_axis
from legato.ops.core.array import Array, ArrayLike, Axes
from legato.ops.core.conversion import as_inexact, asarray, astype, widen
from legato.ops.core.definition import FREE, Given, Operand, Primitive, Sample, Site
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import cumulative
from legato.ops.shape import views
from legato.ops.shape.creation import arange

# Up to this many terms are added one by one, which fuses as any map does, at the cost of code.
_MAX_TERMS = 4

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _infer(x: TensorType, *, kind: str, axes: tuple[int, ...]) -> TensorType:
    if kind in ("max", "min") and dtypes.kind(x.dtype) == "complex":
        raise DTypeError(f"{kind}: complex numbers have no order")
    return TensorType((size for axis, size in enumerate(x.shape) if axis not in axes), x.dtype)


def _reference(x: HostArray, *, kind: str, axes: tuple[int, ...]) -> Any:
    # The oracle adds in double precision, so that its own rounding stays out of comparisons.
    wide = x.astype(dtypes.EXACT[dtypes.kind(x.dtype)]) if dtypes.is_inexact(x.dtype) else x
    return UFUNCS[kind].reduce(wide, axes, wide.dtype, initial=ex.identity(kind, x.dtype))


def _loop(at: Site, x: Operand, *, kind: str, axes: tuple[int, ...]) -> Expr:
    def element(reduced: Index) -> Expr:
        kept, inner = iter(at.index), iter(reduced)
        index = tuple(next(inner if axis in axes else kept) for axis in range(len(x.shape)))
        return ex.widen(x(index))

    total = at.reduce(kind, tuple(x.shape[axis] for axis in axes), element)
    return ex.cast(total, at.type.dtype)


def reduce(
    kind: str, x: Array, axis: Axes, keepdims: bool = False, name: str | None = None
) -> Array:
    """The reduction in the dtype of `x`, which is the identity of `kind` for no elements."""
    axes = tuple(sorted(as_axes(name or kind, axis, x.ndim)))
    return _keep(apply(reduce_p, x, kind=kind, axes=axes), x, axes, keepdims)


def _keep(result: Array, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    if not keepdims:
        return result
    return views.reshape(result, [1 if a in axes else size for a, size in enumerate(x.shape)])


def _count(x: Array, axes: tuple[int, ...]) -> Size:
    return dim.product(x.shape[axis] for axis in axes)


def _require_elements(name: str, x: Array, axis: Axes) -> None:
    for a in as_axes(name, axis, x.ndim):
        require_at_least(x.shape[a], 1, f"{name}: axis {a} is empty")


def as_summands(x: ArrayLike, dtype: Any) -> Array:
    """`x` in `dtype` or, without one, in the dtype of its sum."""
    array = asarray(x, dtype)
    if dtype is None and not dtypes.is_inexact(array.dtype):
        return astype(array, dtypes.uint64 if array.dtype.kind == "u" else dtypes.int64)
    return array


def _accumulate(kind: str, x: ArrayLike, axis: Axes, dtype: Any, keepdims: bool) -> Array:
    array = as_summands(x, dtype)
    if array.dtype == dtypes.bool_:
        return reduce("max" if kind == "sum" else "min", array, axis, keepdims, kind)
    return reduce(kind, array, axis, keepdims)


def sum(x: ArrayLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The sum. Integers and booleans give 64 bits, and fp16 and bf16 are added in float32."""
    return _accumulate("sum", x, axis, dtype, keepdims)


def prod(x: ArrayLike, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The product, with the dtypes of `sum`."""
    return _accumulate("prod", x, axis, dtype, keepdims)


def max(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The largest element, or NaN if there is one."""
    array = asarray(x)
    _require_elements("max", array, axis)
    return reduce("max", array, axis, keepdims)


def min(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The smallest element, or NaN if there is one."""
    array = asarray(x)
    _require_elements("min", array, axis)
    return reduce("min", array, axis, keepdims)


def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether any element is non-zero."""
    return reduce("max", astype(x, bool), axis, keepdims, "any")


def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether every element is non-zero."""
    return reduce("min", astype(x, bool), axis, keepdims, "all")


def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    return sum(astype(x, bool), axis, keepdims=keepdims)


def is_extreme(x: Array, extreme: Array) -> Array:
    """Where `x` has the value of its maximum or minimum, which is NaN if any element is."""
    # Fusion never changes the bits of an elementwise result, so this equality is safe.
    return (x == extreme) | logic.isnan(x)


def _products_of_others(x: Array, axes: tuple[int, ...]) -> Array:
    """For each element, the product of the rest along `axes`. No division, so zeros do no harm."""
    last = range(-len(axes), 0)
    moved = views.moveaxis(x, axes, last)
    rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], _count(x, axes))

    def before(rows: Array) -> Array:
        running = cumulative.cumulative_prod(rows, axis=-1, include_initial=True)
        return views.narrow(running, rows.ndim - 1, 0, rows.shape[-1])

    others = before(rows) * before(rows[..., ::-1])[..., ::-1]
    return views.moveaxis(others.reshape(moved.shape), last, axes)


def _jvp(at: rules.Tangents, x: Array, *, kind: str, axes: tuple[int, ...]) -> Array:
    (tangent,) = at.filled
    if kind == "sum":
        return at.again(tangent)
    if kind == "prod":
        return sum(widen(tangent) * _products_of_others(widen(x), axes), axes)
    chosen = is_extreme(x, _keep(at.result, x, axes, True))
    ties = sum(chosen, axes, dtype=dtypes.widened(x.dtype))
    return sum(logic.where(chosen, widen(tangent), 0), axes) / ties


def _transpose(cotangent: Array, x: Any, *, kind: str, axes: tuple[int, ...]) -> list[Array]:
    if kind != "sum":
        raise rules.not_linear()
    return [views.broadcast_to(_keep(cotangent, x, axes, True), x.shape)]


def _along_each_axis(function: Callable[..., Array], *given: Given) -> list[Sample]:
    return [Sample(lambda x: [function(x, axis) for axis in (0, -1, None)], x) for x in given]


#: Reduces `axes`, in ascending order. With no elements it gives the identity of `kind`.
reduce_p = Primitive(
    name="reduce",
    infer=_infer,
    reference=_reference,
    role="reduce",
    loop=_loop,
    jvp=_jvp,
    transpose=_transpose,
    batch=rules.leading("axes"),
    samples=[
        *_along_each_axis(
            sum,
            Given((FREE, 40)),
            Given((FREE, 3, 8), dtypes.float16),
            Given((FREE, 5), dtypes.complex64),
            Given((FREE, 5), dtypes.int8, -100, 100),
            Given((3, 70001), dtypes.float64),
            Given((2100, 36)),
        ),
        *_along_each_axis(prod, Given((FREE, 3)), Given((3, 3), dtypes.complex128)),
        *_along_each_axis(
            max, Given((FREE, 1500), dtypes.bfloat16), Given((FREE, 9), dtypes.uint16)
        ),
        *_along_each_axis(min, Given((FREE, 33)), Given((FREE, 9), dtypes.int64, -99, 99)),
        *_along_each_axis(any, Given((FREE, 2), dtypes.bool_)),
        Sample(lambda x: sum(x, (0, 2), keepdims=True), Given((FREE, 5, 6))),
    ],
)


def mean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The mean. Integers give float32."""
    array = as_inexact(x)
    axes = as_axes("mean", axis, array.ndim)
    return _keep(mean_p(array, axes=axes), array, axes, keepdims)


@composite(samples=_along_each_axis(mean, Given((FREE, 6)), Given((FREE, 6), dtypes.float16)))
def mean_p(x: Array, *, axes: tuple[int, ...]) -> Array:
    return astype(sum(widen(x), axes) / _count(x, axes), x.dtype)


def var(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False
) -> Array:
    """The variance: the sum of squared deviations over `count - correction`."""
    array = as_inexact(x)
    axes = as_axes("var", axis, array.ndim)
    return _keep(var_p(array, axes=axes, correction=float(correction)), array, axes, keepdims)


def _freedom(x: Array, axes: tuple[int, ...], correction: float) -> Array:
    count = asarray(_count(x, axes), dtypes.real_of(dtypes.widened(x.dtype)))
    return arithmetic.maximum(count - correction, 0)


def _var_jvp(at: rules.Tangents, x: Array, *, axes: tuple[int, ...], correction: float) -> Array:
    """The deviations sum to 0, so the mean's tangent adds nothing, and needs no pass of its own."""
    deviation = widen(x) - mean(widen(x), axes, keepdims=True)
    total = sum(arithmetic.real(widen(at.filled[0]) * arithmetic.conjugate(deviation)), axes)
    return total * (2 / _freedom(x, axes, correction))


@composite(
    samples=_along_each_axis(var, Given((FREE, 6)), Given((FREE, 6), dtypes.complex64)),
    jvp=_var_jvp,
)
def var_p(x: Array, *, axes: tuple[int, ...], correction: float) -> Array:
    deviation = widen(x) - mean(widen(x), axes, keepdims=True)
    total = sum(arithmetic.real(deviation * arithmetic.conjugate(deviation)), axes)
    return astype(total / _freedom(x, axes, correction), dtypes.real_of(x.dtype))


def std(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False
) -> Array:
    """The square root of `var`."""
    array = as_inexact(x)
    variance = var(widen(array), axis, correction=correction, keepdims=keepdims)
    return astype(root(variance), dtypes.real_of(array.dtype))


def root(x: Array, power: float = 0.5) -> Array:
    """`x ** power` for a sum of squares, with a derivative of 0 at 0 in place of NaN."""
    safe = logic.where(x == 0, 1, x)
    return logic.where(x == 0, 0, transcendental.sqrt(safe) if power == 0.5 else safe**power)


def _arg_extreme(kind: str, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    array = asarray(x)
    name = f"arg{kind}"
    _require_elements(name, array, axis)
    if axis is None:
        found = arg_extreme_p(views.reshape(array, -1), kind=kind, axis=0)
    else:
        found = arg_extreme_p(array, kind=kind, axis=as_axis(name, axis, array.ndim))
    return _keep(found, array, as_axes(name, axis, array.ndim), keepdims)


def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The position of the first largest element, or of the first NaN."""
    return _arg_extreme("max", x, axis, keepdims)


def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The position of the first smallest element, or of the first NaN."""
    return _arg_extreme("min", x, axis, keepdims)


@composite(
    samples=[
        *_along_each_axis(argmax, Given((FREE, 300)), Given((FREE, 9), dtypes.int32, 0, 2)),
        *_along_each_axis(argmin, Given((FREE, 9), dtypes.float16)),
    ]
)
def arg_extreme_p(x: Array, *, kind: str, axis: int) -> Array:
    chosen = is_extreme(x, reduce(kind, x, axis, keepdims=True))
    length = x.shape[axis]
    narrow = dtypes.int32 if dim.at_least(2**31 - 1, length) else dtypes.int64
    positions = views.reshape(arange(length, dtype=narrow), (length, *[1] * (x.ndim - 1 - axis)))
    return astype(
        reduce("min", logic.where(chosen, positions, np.iinfo(narrow).max), axis, False),
        dtypes.int64,
    )


def unbroadcast(x: Array, shape: Shape) -> Array:
    """`x` summed over the axes that broadcasting `shape` to it adds or stretches."""
    extra = x.ndim - len(shape)
    stretched = [
        axis
        for axis, size in enumerate(x.shape)
        if not dim.same(size, 1) and (axis < extra or dim.same(shape[axis - extra], 1))
    ]
    if stretched:
        x = sum(x, stretched)
    return x if dim.same_shape(x.shape, shape) else x.reshape(shape)


def add_terms(x: Array, axis: int) -> Array:
    """The sum along an axis that is often short."""
    count = x.shape[axis]
    if not (isinstance(count, int) and 0 < count <= _MAX_TERMS):
        return x.sum(axis)
    terms = (views.narrow(x, axis, n, 1) for n in range(count))
    return views.squeeze(functools.reduce(operator.add, terms), axis)
