"""A transposed convolution as ordinary ones, which never multiply by inserted zeros.

Along an axis, the results that lie a stride apart, which are a phase, use every few taps. So a
phase is a filter of a convolution with stride 1. Phases whose taps are as many, and meet the same
inputs, share one convolution, and the results are interleaved.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from legato.ir import dim
from legato.ir.dim import Shape, Size
from legato.ops.core.array import Array
from legato.ops.nn.conv.im2col import Ints, Padding
from legato.ops.shape import views
from legato.ops.shape.padding import pad
from legato.ops.shape.sliding_window import span_of


class _Axis(NamedTuple):
    #: The lengths of the input, the result and the kernel.
    inputs: Size
    size: Size
    kernel: Size
    step: int
    gap: int
    before: int
    after: int

    @property
    def period(self) -> int:
        """The distance between the taps of a phase."""
        return self.step // math.gcd(self.step, self.gap)

    @property
    def cells(self) -> Size:
        """How many results of each phase cover those that are wanted."""
        return (self.before + self.size - 1) // self.step - self.before // self.step + 1


class _Family(NamedTuple):
    """The phases whose first taps are `members` in a row from `first`. Each has `taps`."""

    axis: _Axis
    first: int
    members: int
    taps: Size

    @property
    def gap(self) -> int:
        return self.axis.gap // math.gcd(self.axis.step, self.axis.gap)

    def margins(self) -> tuple[Size, Size]:
        """The zeros that the input needs at its ends. A negative number is inputs to spare."""
        count, _, kernel, step, gap, before, after = self.axis
        shift, span = self.first * gap // step, span_of(self.taps, self.gap)
        left = shift + span - 1 - before // step
        right = self.axis.cells + span - 1 - left - count
        if not isinstance(right, int) and isinstance(kernel, int):
            # Enough for the longest axis that has this many positions.
            right = (span_of(kernel, gap) - after - 2) // step + 1 - shift
        if not dim.at_least(self.axis.size, 1):
            right = dim.maximum(right, span - 1 - dim.maximum(left, 0))
        return left, right


def _families(axis: _Axis) -> Iterator[_Family]:
    """A kernel of dynamic length is padded with zeros to whole periods."""
    kernel, period = axis.kernel, axis.period

    def kind(first: int) -> tuple[int, Size]:
        taps = dim.ceildiv(kernel - first if isinstance(kernel, int) else kernel, period)
        return first * axis.gap // axis.step, taps

    firsts = range(min(period, kernel) if isinstance(kernel, int) else period)
    for (_, taps), group in itertools.groupby(firsts, kind):
        members = list(group)
        yield _Family(axis, members[0], len(members), taps)


def by_phases(
    fprop: Callable[..., Array],
    x: Array,
    w: Array,
    space: Shape,
    *,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
) -> Array:
    """[N, *positions, O] to [N, *space, C], for filters [O, *kernel, C / groups]."""
    described = zip(x.shape[1:-1], space, w.shape[1:-1], stride, dilation, padding, strict=True)
    axes = [
        _Axis(count, size, kernel, step, gap, *ends)
        for count, size, kernel, step, gap, ends in described
    ]
    parts = (
        _interleaved(_convolved(fprop, x, w, families, groups), families, groups)
        for families in itertools.product(*map(_families, axes))
    )
    y = functools.reduce(operator.add, parts)
    y = y.reshape(x.shape[0], *(a.cells * a.step for a in axes), groups * w.shape[-1])
    for number, axis in enumerate(axes, 1):
        y = _part(y, number, axis.before % axis.step, axis.size)
    return y


def _part(x: Array, axis: int, start: Size, count: Size) -> Array:
    return x if dim.same(x.shape[axis], count) else views.narrow(x, axis, start, count)


def _convolved(
    fprop: Callable[..., Array], x: Array, w: Array, families: Sequence[_Family], groups: int
) -> Array:
    """[N, *cells, groups * members * C / groups]"""
    margins = [family.margins() for family in families]
    widths = [(dim.maximum(left, 0), dim.maximum(right, 0)) for left, right in margins]
    if not all(isinstance(width, int) for pair in widths for width in pair):
        x, widths = pad(x, ((0, 0), *widths, (0, 0))), [(0, 0)] * len(widths)
    y = fprop(
        x,
        _filters(w, families, groups),
        stride=(1,) * len(families),
        padding=tuple(widths),
        dilation=tuple(family.gap for family in families),
        groups=groups,
    )
    for number, (family, (left, _)) in enumerate(zip(families, margins, strict=True), 1):
        y = _part(y, number, dim.maximum(-left, 0), family.axis.cells)
    return y


def _filters(w: Array, families: Sequence[_Family], groups: int) -> Array:
    """[O, *kernel, C / groups] as [groups * members * C / groups, *taps, O / groups]."""
    outputs, inputs = w.shape[0], w.shape[-1]
    for number, (axis, first, members, taps) in reversed(list(enumerate(families, 1))):
        rounds = dim.ceildiv(axis.kernel, axis.period)
        if not dim.same(rounds * axis.period, axis.kernel):
            w = views.spread(w, number, 0, 1, rounds * axis.period)
        w = w.reshape(*w.shape[:number], rounds, axis.period, *w.shape[number + 1 :])
        w = _part(_part(w, number, 0, taps), number + 1, first, members)
    split = w.shape[1:-1]
    w = w.reshape(groups, outputs // groups, *split, inputs)
    tap_axes, phase_axes = range(2, w.ndim - 1, 2), range(3, w.ndim - 1, 2)
    w = views.permute_dims(views.flip(w, axis=tap_axes), (0, *phase_axes, -1, *tap_axes, 1))
    return w.reshape(groups * dim.product(split[1::2]) * inputs, *split[::2], outputs // groups)


def _interleaved(y: Array, families: Sequence[_Family], groups: int) -> Array:
    """[N, cells, step, ..., groups, C / groups], with zeros in the phases of other families."""
    (batch, *cells, outputs), rank = y.shape, len(families)
    members = [family.members for family in families]
    y = y.reshape(batch, *cells, groups, *members, outputs // (groups * math.prod(members)))
    pairs = ((1 + axis, rank + 2 + axis) for axis in range(rank))
    y = views.permute_dims(y, (0, *itertools.chain(*pairs), rank + 1, -1))
    for number, (axis, first, count, _) in enumerate(families):
        if count < axis.step:
            y = views.spread(y, 2 + 2 * number, first * axis.gap % axis.step, axis.gap, axis.step)
    return y
