"""Padding, as index arithmetic."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from legato._util.errors import ArgumentError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.ops.core import rules
from legato.ops.core.apply import apply, unchanged
from legato.ops.core.arguments import as_choice, as_shape, replaced, require_rank
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray
from legato.ops.core.definition import FREE, Given, Operand, Primitive, Sample, Site
from legato.ops.pointwise import logic
from legato.ops.shape import views

Widths: TypeAlias = tuple[tuple[Size, Size], ...]
MODES = ("constant", "reflect", "edge", "wrap")


def _infer(x: TensorType, *fill: TensorType, widths: Widths, mode: str) -> TensorType:
    for size, pair in zip(x.shape, widths, strict=True):
        width = dim.maximum(*pair)
        if mode != "constant" and not dim.same(width, 0):
            least = width + 1 if mode == "reflect" else 1
            message = (
                f"pad: mode {mode!r} by {width} needs a length of at least {least}, not {size}"
            )
            require_at_least(size, least, message)
    return TensorType((a + n + b for n, (a, b) in zip(x.shape, widths, strict=True)), x.dtype)


def _reference(x: HostArray, *fill: HostArray, widths: Any, mode: Any) -> HostArray:
    if mode != "constant":
        return np.asarray(np.pad(x, widths, mode))
    result = np.full([a + n + b for n, (a, b) in zip(x.shape, widths, strict=True)], fill[0])
    result[tuple(slice(a, a + n) for n, (a, _) in zip(x.shape, widths, strict=True))] = x
    return result


def _loop(at: Site, x: Operand, *fill: Operand, widths: Widths, mode: str) -> Expr:
    index = []
    inside = ex.TRUE
    for position, size, (before, after) in zip(at.index, x.shape, widths, strict=True):
        i = position - before
        if dim.same(before + after, 0):
            pass
        elif mode == "constant":
            inside = inside & ex.within(i, size)
        elif mode == "reflect":
            i = dim.maximum(i, -i)
            i = dim.minimum(i, 2 * (size - 1) - i)
        elif mode == "edge":
            i = dim.minimum(dim.maximum(i, 0), size - 1)
        else:
            i = i - dim.floordiv(i, size) * size
        index.append(i)
    element = x(tuple(index), inside)
    return ex.select(inside, element, fill[0](())) if fill else element


def pad(
    x: ArrayLike, /, pad_width: Any, mode: str = "constant", *, constant_values: ArrayLike = 0
) -> Array:
    """`x` extended as by `numpy.pad`, with mode "constant", "reflect", "edge" or "wrap".

    `pad_width` is one width, one (before, after) pair, or a pair for each axis. A reflection must
    be shorter than its axis.
    """
    array = asarray(x)
    as_choice("pad", "mode", mode, MODES)
    try:
        pairs = np.broadcast_to(np.array(pad_width, dtype=object), (array.ndim, 2)).tolist()
    except ValueError:
        raise ArgumentError(
            f"pad: {pad_width!r} does not give widths for {array.ndim} axes"
        ) from None
    widths = tuple(as_shape("pad", pair) for pair in pairs)
    if all(dim.same(before + after, 0) for before, after in widths):
        return unchanged(array)
    if mode != "constant":
        return apply(pad_p, array, widths=widths, mode=mode)
    fill = asarray(constant_values, array.dtype, array.device)
    require_rank("pad", "constant_values", fill.shape, 0)
    return apply(pad_p, array, fill, widths=widths, mode=mode)


def pad_axis(
    x: Array, axis: int, before: Size, after: Size, mode: str = "constant", *, fill: ArrayLike = 0
) -> Array:
    widths = [(before, after) if a == axis % x.ndim else (0, 0) for a in range(x.ndim)]
    return pad(x, widths, mode, constant_values=fill)


def _fold(cotangent: Array, axis: int, size: Size, before: Size, after: Size, mode: str) -> Array:
    """Add what lies in the padding of one axis to the elements that it was copied from."""
    if mode == "wrap":
        lead = dim.ceildiv(before, size) * size - before
        laps = dim.ceildiv(lead + cotangent.shape[axis], size)
        whole = views.spread(cotangent, axis, lead, 1, laps * size)
        return whole.reshape(replaced(whole.shape, axis, laps, size)).sum(axis)
    total = views.narrow(cotangent, axis, before, size)
    for start, width, end, mirror in (
        (0, before, 0, before),
        (before + size, after, size - 1, size - 2),
    ):
        if mode == "constant" or dim.same(width, 0):
            continue
        margin = views.narrow(cotangent, axis, start, width)
        if mode == "edge":
            total = total + views.spread(margin.sum(axis, keepdims=True), axis, end, 1, size)
        else:
            total = total + views.spread(margin, axis, mirror, -1, size)
    return total


def _transpose(
    cotangent: Array, x: Any, *fill: Any, widths: Widths, mode: str
) -> list[Array | None]:
    inner = cotangent
    for axis, (before, after) in enumerate(widths):
        if not dim.same(before + after, 0):
            inner = _fold(inner, axis, x.shape[axis], before, after, mode)
    if not (fill and isinstance(fill[0], TensorType)):
        return [inner, *[None] * len(fill)]
    return [inner, logic.where(_inside(x.shape, widths), 0, cotangent)]


def _inside(shape: Shape, widths: Widths) -> Array:
    return pad(views.broadcast_to(True, shape), widths)


def _batch(at: rules.Batch, x: Array, *fill: Array, widths: Widths, mode: str) -> Any:
    if not any(at.mapped[1:]):
        return at.again(x, *fill, widths=((0, 0), *widths))
    x = at.spread[0]
    inside = _inside(x.shape[1:], widths)
    return logic.where(
        inside, pad(x, ((0, 0), *widths)), fill[0].reshape(at.size, *[1] * inside.ndim)
    )


pad_p = Primitive(
    name="pad",
    infer=_infer,
    reference=_reference,
    role="view",
    loop=_loop,
    size_params=("widths",),
    jvp=rules.linear,
    transpose=_transpose,
    batch=_batch,
    samples=[
        Sample(
            lambda x: pad(x, ((1, 0), (4, 8)), constant_values=3), Given((FREE, 4), dtypes.float16)
        ),
        Sample(lambda x, v: pad(x, (1, 2), constant_values=v), Given((FREE, 2)), Given(())),
        Sample(lambda x: pad(x, (5, 4), "wrap"), Given((2,))),
        Sample(lambda x: [pad(x, ((2, 3), (0, 2)), mode) for mode in MODES], Given((FREE, 3))),
    ],
)
