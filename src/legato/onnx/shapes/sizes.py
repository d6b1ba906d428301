"""Deciding questions about dynamic sizes.

What their bounds leave open is decided as it is for the call at hand, and becomes a guard. A call
that breaks the guard is then traced again.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import legato as lg
from legato import extend

Size: TypeAlias = int | lg.Dim

# What a dynamic size is taken to be before there has been a call.
_TYPICAL = 64


class Undecided(Exception):
    """The answer depends on a size that is computed from data."""


class Specialize(Exception):
    """The model must be traced again for the values of these inputs, or of these sizes.

    If it is `random`, it must be traced again with a random state.
    """

    def __init__(
        self, inputs: Iterable[str] = (), sizes: Iterable[str] = (), random: bool = False
    ) -> None:
        self.inputs, self.sizes, self.random = frozenset(inputs), frozenset(sizes), random


@dataclass
class Assumptions:
    #: The dynamic sizes of the inputs, with their values in the call at hand if there is one.
    hints: Mapping[str, int | None]
    made: dict[str, None] = field(default_factory=dict)
    #: Numbers the broadcasts that are asked about, since one guard may come from any of them.
    broadcasts: Iterator[int] = field(default_factory=itertools.count)

    def hint(self, size: Size) -> int | None:
        """The value of `size` in the call at hand, if there is one."""
        names = extend.size_names(size)
        if not names <= self.hints.keys():
            raise Undecided
        known = {name: value for name in names if (value := self.hints[name]) is not None}
        return extend.size_at(size, known) if len(known) == len(names) else None

    def assume(self, slack: Size) -> None:
        """Require that `slack` is not negative."""
        if not provably(slack, 0):
            self.made[f"{slack} >= 0"] = None
            extend.require_at_least(slack, 0, f"the model was traced for sizes with {slack} >= 0")


current: ContextVar[Assumptions] = ContextVar("legato_onnx_assumptions")


def provably(a: Size, b: Size) -> bool:
    """Whether `a >= b`, whatever the sizes are."""
    try:
        return bool(a >= b)
    except lg.TraceError:
        return False


def same(a: Size, b: Size) -> bool:
    difference = a - b
    return not isinstance(difference, lg.Dim) and difference == 0


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def at_least(a: Size, b: Size, usually: bool | None = None) -> bool:
    """Whether `a >= b`. With no call at hand the answer is `usually`, or that for typical sizes."""
    if provably(a, b) or provably(b, a + 1):
        return provably(a, b)
    assumptions, slack = current.get(), a - b
    hint = assumptions.hint(slack)
    if hint is None and usually is None:
        hint = extend.size_at(slack, dict.fromkeys(extend.size_names(slack), _TYPICAL))
    holds = bool(usually) if hint is None else hint >= 0
    assumptions.assume(slack if holds else -1 - slack)
    return holds


def is_negative(size: Size) -> bool:
    """A size that is computed from data is taken not to be."""
    try:
        return not at_least(size, 0, usually=True)
    except Undecided:
        current.get().assume(size)
        return False


def equal(a: Size, b: Size) -> bool:
    for size, other in ((a, b), (b, a)):
        if isinstance(other, int) and other < 0 and not is_negative(size):
            return False
    return at_least(a, b) and at_least(b, a)


def clamp(size: Size, low: Size, high: Size) -> Size:
    """`size` brought within its bounds, as it usually is already."""
    if is_huge(size) and isinstance(high, lg.Dim):
        return high
    try:
        if not at_least(size, low, usually=True):
            return low
        return size if at_least(high, size, usually=True) else high
    except Undecided:
        return extend.min_size(extend.max_size(size, low), high)


def positive_part(size: Size) -> Size:
    try:
        return size if at_least(size, 0, usually=True) else 0
    except Undecided:
        return extend.max_size(size, 0)


def is_huge(size: Size) -> bool:
    """Whether it is what exporters write for "to the end"."""
    return isinstance(size, int) and size >= 2**31 - 1


def is_zero(size: Size) -> bool:
    """A size that is computed from data is taken not to be."""
    try:
        return not at_least(size, 1, usually=True) and at_least(size, 0)
    except Undecided:
        return False


def is_one(size: Size) -> bool:
    """A size that is computed from data is taken not to be."""
    try:
        return equal(size, 1)
    except Undecided:
        message = f"{size} is computed from data, so it cannot be 1 here: the rank would change"
        extend.require_at_least((size - 1) * (size - 1), 1, message)
        return False


def fixed(size: Size) -> int:
    """`size` as an int, for which the model is traced again if it must be."""
    if isinstance(size, lg.Dim):
        names = extend.size_names(size)
        if not names <= current.get().hints.keys():
            raise ValueError(f"it needs a fixed number, but {size} is computed from data")
        raise Specialize(sizes=names)
    return int(size)


def is_stretched(size: Size, other: Size) -> bool:
    """Whether a dynamic `size` is 1 in the call at hand, and so broadcasts to `other`."""
    if isinstance(size, lg.Dim) and not same(size, other):
        assumptions = current.get()
        number = next(assumptions.broadcasts)
        try:
            hints = assumptions.hint(size), assumptions.hint(other)
        except Undecided:
            return False
        if hints[0] == 1 and hints[1] != 1 and equal(size, 1):
            assumptions.made[f"broadcast {number} stretches {size}"] = None
            return True
    return False


def stretchable(x: Any, *shapes: Sequence[Size]) -> Any:
    """`x` with a fixed 1 for each dynamic axis that must broadcast to one of `shapes`."""
    shape = list(x.shape)
    for other in shapes:
        for axis in range(-min(len(shape), len(other)), 0):
            shape[axis] = 1 if is_stretched(shape[axis], other[axis]) else shape[axis]
    return x if same_shape(shape, x.shape) else x.reshape(shape)


def broadcastable(*arrays: lg.Array) -> list[lg.Array]:
    shapes = dict.fromkeys(x.shape for x in arrays)
    return [stretchable(x, *shapes) for x in arrays]


def as_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise lg.AxisError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank
