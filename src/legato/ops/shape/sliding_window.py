"""Overlapping windows of an axis, as a view, and adding such windows back together."""

from __future__ import annotations

import functools
import operator

import numpy as np

from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.ops.core import rules
from legato.ops.core.apply import apply
from legato.ops.core.arguments import replaced
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, widen
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.shape.views import moveaxis, narrow, spread

# Up to this many windows over one element are added term by term, which fuses as any map does.
_MAX_TERMS = 8


def span_of(taps: Size, gap: int) -> Size:
    """The length that a dilated window covers."""
    return gap * (taps - 1) + 1


def _host_windows(
    x: HostArray, *, axis: int, count: int, size: int, step: int, gap: int
) -> HostArray:
    return np.take(x, step * np.arange(count)[:, None] + gap * np.arange(size), axis)


def windows(x: Array, axis: int, size: Size, step: int, gap: int = 1) -> Array:
    """`x` with `axis` replaced by two: every window that fits, and the `size` places in a window.

    Windows start `step` apart, and their places are `gap` apart. At least one must fit.
    """
    count = dim.floordiv(x.shape[axis] - span_of(size, gap), step) + 1
    return apply(windows_p, x, axis=axis % x.ndim, count=count, size=size, step=step, gap=gap)


def overlap_add(frames: Array, step: int, length: Size, gap: int = 1) -> Array:
    """[..., length], with the frames [..., count, size] added in `step` apart, dilated by `gap`.

    Each element gathers its share from the frames that hold it. `length` must be less than a step
    beyond the end of the last.
    """
    if gap > 1:
        frames = spread(frames, frames.ndim - 1, 0, gap, span_of(frames.shape[-1], gap))
    *batch, count, size = frames.shape
    last, overlap = len(batch), dim.ceildiv(size, step)
    # Cut each frame into `overlap` pieces of one step. Piece r of frame f belongs at step f + r.
    pieces = spread(widen(frames), last + 1, 0, 1, overlap * step).reshape(
        *batch, count, overlap, step
    )
    rows = count + overlap
    if isinstance(overlap, int) and 0 < overlap <= _MAX_TERMS:
        terms = (spread(pieces[..., r, :], last, r, 1, rows) for r in range(overlap))
        total = functools.reduce(operator.add, terms)
    else:
        # Read with rows one shorter than they were written, row r moves r places along.
        pieces = spread(moveaxis(pieces, -2, -3), last + 1, 0, 1, rows + 1)
        pieces = narrow(pieces.reshape(*batch, overlap * (rows + 1), step), last, 0, overlap * rows)
        total = pieces.reshape(*batch, overlap, rows, step).sum(last)
    return astype(narrow(total.reshape(*batch, rows * step), last, 0, length), frames.dtype)


def _transpose(
    cotangent: Array, x: TensorType, *, axis: int, count: Size, size: Size, step: int, gap: int
) -> list[Array]:
    frames = moveaxis(cotangent, (axis, axis + 1), (-2, -1))
    return [moveaxis(overlap_add(frames, step, x.shape[axis], gap), -1, axis)]


windows_p = Primitive(
    name="windows",
    infer=lambda x, *, axis, count, size, step, gap: TensorType(
        replaced(x.shape, axis, count, size), x.dtype
    ),
    reference=_host_windows,
    role="view",
    loop=lambda at, x, *, axis, count, size, step, gap: x(
        (*at.index[:axis], at.index[axis] * step + at.index[axis + 1] * gap, *at.index[axis + 2 :])
    ),
    size_params=("count", "size"),
    jvp=rules.linear,
    transpose=_transpose,
    batch=rules.leading("axis"),
    samples=[
        Sample(lambda x: windows(x, 1, 20, 2), Given((FREE, 31))),
        Sample(lambda x: windows(x, 1, 2, 2, 3), Given((3, FREE, 2))),
        Sample(
            lambda x: [windows(x, 0, size, step) for size in (1, 5) for step in (1, 4)],
            Given((FREE,)),
        ),
    ],
)
