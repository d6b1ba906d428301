"""Results whose size depends on data, unless `size=` fixes it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from legato._util.errors import ArgumentError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import current_builder, require_at_least
from legato.ir.dim import Dim, Size
from legato.ops.core.apply import apply_many, composite
from legato.ops.core.arguments import as_axis, as_shape, as_size, replaced, require_rank
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import (
    as_indices,
    asarray,
    astype,
    holds_arrays,
    require_within,
    to_host,
)
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.core.tracing import tracing
from legato.ops.indexing import gather, scatter
from legato.ops.pointwise import logic
from legato.ops.reduce import cumulative, reductions, sorting
from legato.ops.shape import creation, padding, views

_SERIALS = itertools.count(1)
# More than any memory holds, and few enough that the sum of the counts does not wrap.
_MAX_REPEATS = 2**40

#: Gives the size `defines` the value of a scalar. The runtime ends a segment here, to read it.
measure_p = Primitive(
    name="measure",
    infer=lambda count, *, defines: (),
    reference=lambda count, *, defines: [],
    samples=[
        Sample(lambda x: x[x > 0] * 2, Given((FREE, 3))),
        Sample(lambda x: [x[:, x[0] > 0].sum(1), nonzero(x > 1)], Given((3, FREE))),
    ],
)


def measured(name: str, count: Callable[[], Array], size: Any, most: Size | None = None) -> Size:
    """`size` if the user gave one, and else the value of `count()` as a size."""
    if size is not None:
        return as_shape(name, [as_size(name, "size", size)])[0]
    if not tracing():
        return int(count())
    bound = math.inf if most is None else dim.bounds(most)[1]
    found = Dim(f"{name}#{next(_SERIALS)}", max=None if math.isinf(bound) else int(bound))
    apply_many(measure_p, [count()], {"defines": found})
    return found


@composite(
    samples=[
        Sample(
            lambda x: [nonzero(x, size=n, fill_value=-1) for n in (3, x.size + 1)],
            Given((FREE, 3), dtypes.bool_),
        )
    ],
    size_params=("size",),
)
def true_places_p(mask: Array, *, size: Size) -> Array:
    """The first `size` places at which a vector is true, and then -1."""
    slots = logic.where(mask, cumulative.cumulative_sum(mask) - 1, -1)
    return scatter.put(creation.full(size, -1), creation.arange(mask.shape[0]), [slots])


def _count(name: str, mask: Array, size: Any) -> Size:
    return measured(name, lambda: reductions.count_nonzero(mask), size, mask.size)


def nonzero(x: ArrayLike, /, *, size: Size | None = None, fill_value: int = 0) -> tuple[Array, ...]:
    """For each axis, the positions of the elements that are not zero, in row-major order.

    With `size`, there are exactly that many: the first, followed by `fill_value`.
    """
    array = asarray(x)
    if not array.ndim:
        raise ShapeError("nonzero: a scalar has no positions; give it an axis with x[None]")
    # In a trace, every use of one mask shares one size, and so one wait.
    builder = current_builder.get()
    known = builder.counted if builder and array._value and size is None else {}
    mask = astype(array, bool).reshape(array.size)
    if array._value not in known:
        known[array._value] = _count("nonzero", mask, size)
    found = true_places_p(mask, size=known[array._value])
    places, rest = [], found
    for length in reversed(array.shape[1:]):
        places.append(rest % length)
        rest = rest // length
    axes = (rest, *reversed(places))
    return axes if size is None else tuple(logic.where(found < 0, fill_value, x) for x in axes)


def repeat(
    x: ArrayLike, repeats: ArrayLike, /, *, axis: int | None = None, size: Size | None = None
) -> Array:
    """Each slice along `axis`, or each element, `repeats` times: one count, or one for each.

    With `size`, the result has exactly that length: it is cut, or filled with zeros.
    """
    array = asarray(x)
    if axis is None:
        array, axis = array.reshape(array.size), 0
    axis = as_axis("repeat", axis, array.ndim)
    length = array.shape[axis]
    if dim.is_size(repeats) and size is None:
        times = as_size("repeat", "repeats", repeats)
        require_at_least(
            times, 0, f"repeat: repeats must not be negative, but is {times}", ArgumentError
        )
        copies = views.broadcast_to(
            views.expand_dims(array, axis + 1), replaced(array.shape, axis, length, times)
        )
        return copies.reshape(replaced(array.shape, axis, length * times))
    counts = as_indices(repeats, array.device)
    gather.require_integers("repeat", counts._type)
    require_rank("repeat", "repeats", counts.shape, 0, 1)
    counts = require_within(
        astype(counts, dtypes.int64), 0, _MAX_REPEATS, "repeat: a count is negative or huge"
    )
    counts = views.broadcast_to(counts, length)
    if size is None and not isinstance(repeats, Array) and not holds_arrays(repeats):
        known = to_host(repeats)
        size = max(int(known.sum()), 0) * (length if known.size == 1 else 1)
    slots = creation.arange(measured("repeat", counts.sum, size), device=array.device)
    sources = sorting.searchsorted(cumulative.cumulative_sum(counts), slots, side="right")
    return gather.gather(array, [sources], axis, raw=True)


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


class _Runs:
    """An array's elements in sorted order, in runs of equal ones. Each NaN is a run of its own."""

    def __init__(self, x: ArrayLike, size: Size | None) -> None:
        self.array = asarray(x)
        self.count = self.array.size
        self.flat = self.array.reshape(self.count)
        self.order = sorting.argsort_p(self.flat, axis=0, descending=False, count=None)
        ordered = gather.gather(self.flat, [self.order], raw=True, unique=True)
        previous = views.narrow(padding.pad(ordered, (1, 0)), 0, 0, self.count)
        self.begins = (ordered != previous) | (
            creation.arange(self.count, device=ordered.device) == 0
        )
        self.starts = true_places_p(self.begins, size=_count("unique", self.begins, size))

    def indices(self, fill: int = 0) -> Array:
        return logic.where(
            self.starts < 0, fill, gather.gather(self.order, [self.starts], raw=True)
        )

    def values(self, fill_value: ArrayLike) -> Array:
        found = gather.gather(self.flat, [self.indices(-1)], raw=True, unique=True)
        return logic.where(self.starts < 0, asarray(fill_value, found.dtype, found.device), found)

    def numbers(self) -> Array:
        """For each sorted element, the number of its run."""
        return cumulative.cumulative_sum(self.begins) - 1

    def inverse(self) -> Array:
        numbers = self.numbers()
        return scatter.put(creation.zeros_like(numbers), numbers, [self.order]).reshape(
            self.array.shape
        )

    def counts(self) -> Array:
        is_last = views.narrow(
            padding.pad(self.begins, (0, 1), constant_values=True), 0, 1, self.count
        )
        after = creation.arange(1, self.count + 1, device=self.array.device)
        return (
            scatter.put(self.starts, after, [logic.where(is_last, self.numbers(), -1)])
            - self.starts
        )


def unique_values(x: ArrayLike, /, *, size: Size | None = None, fill_value: ArrayLike = 0) -> Array:
    """The distinct elements, sorted. With `size`, exactly that many, filled with `fill_value`."""
    return _Runs(x, size).values(fill_value)


def unique_counts(
    x: ArrayLike, /, *, size: Size | None = None, fill_value: ArrayLike = 0
) -> UniqueCounts:
    """`unique_values`, and how often each comes."""
    runs = _Runs(x, size)
    return UniqueCounts(runs.values(fill_value), runs.counts())


def unique_inverse(
    x: ArrayLike, /, *, size: Size | None = None, fill_value: ArrayLike = 0
) -> UniqueInverse:
    """`unique_values`, and the position among them of each element of `x`."""
    runs = _Runs(x, size)
    return UniqueInverse(runs.values(fill_value), runs.inverse())


def unique_all(
    x: ArrayLike, /, *, size: Size | None = None, fill_value: ArrayLike = 0
) -> UniqueAll:
    """`unique_values`, where in the flattened `x` each first comes, the inverse, and the counts."""
    runs = _Runs(x, size)
    return UniqueAll(runs.values(fill_value), runs.indices(), runs.inverse(), runs.counts())
