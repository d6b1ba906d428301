"""Blocking a factorisation: a panel of columns is factored one by one, and a GEMM updates the rest.

Every step has the same shapes, with masks for the part that is done. So the trace does not grow
with the matrix, whose size may be dynamic.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ops.control.while_cond import counted_loop
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.linalg.matrices import pick
from legato.ops.pointwise import arithmetic, logic
from legato.ops.shape.creation import arange

T = TypeVar("T")

# A wider panel makes fewer passes over the matrix, and more work for each column.
_WIDTH = 32


@dataclass(frozen=True)
class Panel:
    """`width` of the first `count` columns, from `start`. The last panel may reach beyond them."""

    start: Array
    width: Size
    count: Size

    @property
    def is_whole(self) -> bool:
        return dim.same(self.width, self.count)

    @property
    def index(self) -> Array:
        return self.start + arange(self.width)

    @property
    def end(self) -> Array:
        return arithmetic.minimum(self.start + self.width, self.count)

    def take(self, a: Array, axis: int) -> Array:
        """Its columns of `a`, or for axis 1 the rows of the same numbers."""
        if self.is_whole and dim.same(a.shape[axis], self.count):
            return a
        return pick(a, self.index, axis)

    def put(self, a: Array, part: Array, axis: int) -> Array:
        """`a` with `part` in the place that `take` reads."""
        if self.is_whole and dim.same(a.shape[axis], self.count):
            return part
        index = arange(a.shape[axis])
        inside = (index >= self.start) & (index < self.end)
        inside = inside.reshape(a.shape[axis], *[1] * (a.ndim - 1 - axis))
        return logic.where(inside, pick(part, index - self.start, axis), a)

    def each_column(self, step: Callable[[Array, T], T], state: T) -> T:
        """`step` gets the column's number in the matrix."""
        return counted_loop(self.start, self.end, step, state)


def each_panel(count: Size, step: Callable[[Panel, T], T], state: T, reverse: bool = False) -> T:
    if dim.at_least(_WIDTH, count):
        return step(Panel(asarray(0, dtypes.int64), count, count), state)
    panels, width = dim.ceildiv(count, _WIDTH), dim.minimum(count, _WIDTH)

    def numbered(number: Array, state: T) -> T:
        start = (panels - 1 - number if reverse else number) * _WIDTH
        return step(Panel(start, width, count), state)

    return counted_loop(0, panels, numbered, state)
