"""NumPy's indexing: `x[key]`, and `x.at[key]` to update what that selects."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError, OutOfRangeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Shape, Size
from legato.ops.core.apply import apply
from legato.ops.core.arguments import as_choice, as_int, as_size, broadcast_shapes
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_update, asarray, beside, holds_arrays, to_host
from legato.ops.indexing import gather, nonzero_unique, scatter
from legato.ops.pointwise import logic
from legato.ops.reduce import cumulative
from legato.ops.shape import views


def _resolve_slice(key: slice, length: Size) -> tuple[Size, int, Size]:
    """Python's `slice.indices` for sizes that may be dynamic: (start, step, count)."""
    step = 1 if key.step is None else as_int("indexing", "a step", key.step)
    if step == 0:
        raise ArgumentError("indexing: a step must not be 0")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def resolve(bound: Any, default: Size) -> Size:
        if bound is None:
            return default
        size = as_size("indexing", "a slice bound", bound)
        if isinstance(size, int) and size < 0:
            return dim.maximum(size + length, low)
        require_at_least(size, 0, f"indexing: the dynamic slice bound {size} must not be negative")
        return dim.minimum(size, high)

    start = resolve(key.start, low if step > 0 else high)
    stop = resolve(key.stop, high if step > 0 else low)
    span = dim.maximum(stop - start if step > 0 else start - stop, 0)
    clamped = any(isinstance(atom, dim.Extremum) for atom in dim.atoms(length))
    if clamped and step > 0 and isinstance(key.start, int) and key.start > 0:
        # The same count, but naming the length once: slices of slices would double it each time.
        span = dim.maximum(stop - key.start, 0)
    return start, step, dim.ceildiv(span, abs(step))


def _resolve_integer(key: Any, length: Size) -> Size:
    index = as_size("indexing", "an index", key)
    position = index + length if isinstance(index, int) and index < 0 else index
    message = f"index {index} is out of range for a length of {length}; {gather.CURE}"
    require_at_least(position, 0, message, OutOfRangeError)
    require_at_least(length - 1, position, message, OutOfRangeError)
    return position


def _as_item(item: Any, x: Array) -> Any:
    """A mask from the host stays there, since how much it selects is known."""
    if isinstance(item, list | tuple) and holds_arrays(item):
        return beside(item, x.device)
    if not isinstance(item, np.ndarray | list | tuple | range | bool | np.bool_):
        return item
    host = to_host(item)
    if not (host.size or isinstance(item, np.ndarray)):
        host = host.astype(dtypes.int64)
    return host if _is_mask(host) else asarray(host, None, x.device)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Array | np.ndarray) and item.dtype == dtypes.bool_


def _check_mask(mask: Any, lengths: Shape) -> None:
    message = f"a mask of shape {list(mask.shape)} does not match axes of {list(lengths)}"
    if mask.ndim != len(lengths):
        raise OutOfRangeError(message)
    for size, length in zip(mask.shape, lengths, strict=True):
        # As in NumPy, an axis of the mask that has no elements fits any length.
        gap = dim.maximum(size - length, length - size)
        require_at_least(0, dim.minimum(size, gap), message, OutOfRangeError)


@dataclass
class _Selection:
    """A key, axis by axis. New axes are first given to the array, as axes of 1."""

    lengths: list[Size] = field(default_factory=list)
    #: For each axis (start, step, count). An axis that an array indexes is taken whole.
    ranges: list[tuple[Size, int, Size]] = field(default_factory=list)
    #: The axes that slices keep.
    kept: list[int] = field(default_factory=list)
    arrays: dict[int, Array] = field(default_factory=dict)
    #: How many of the kept axes come before those that the arrays make.
    place: int = 0
    #: Whether a mask is among the arrays and nothing repeats it, so that no element comes twice.
    unique: bool = False

    def add(self, item: Any, length: Size) -> None:
        axis = len(self.lengths)
        self.lengths.append(length)
        if isinstance(item, Array):
            self.arrays[axis] = item
            self.ranges.append((0, 1, length))
        elif isinstance(item, slice):
            self.kept.append(axis)
            self.ranges.append(_resolve_slice(item, length))
        else:
            self.ranges.append((_resolve_integer(item, length), 1, 1))

    @property
    def picked(self) -> Shape:
        return broadcast_shapes("indexing", (), *(x.shape for x in self.arrays.values()))

    @property
    def shape(self) -> Shape:
        counts = [self.ranges[axis][2] for axis in self.kept]
        return (*counts[: self.place], *self.picked, *counts[self.place :])


def _select(x: Array, key: Any, integers_as_arrays: bool = False) -> _Selection:
    items = [_as_item(item, x) for item in (key if isinstance(key, tuple) else [key])]
    spare = x.ndim - sum(
        item.ndim if _is_mask(item) else item is not None and item is not Ellipsis for item in items
    )
    if spare < 0 or sum(item is Ellipsis for item in items) > 1:
        raise OutOfRangeError(f"too many indices for shape {list(x.shape)}")
    # Beside an array, integers count as arrays too, and NumPy puts the new axes first if they part.
    picks = [
        n
        for n, item in enumerate(items)
        if not (item is None or item is Ellipsis or isinstance(item, slice))
    ]
    together = bool(picks) and picks[-1] - picks[0] < len(picks)
    selection, lengths = _Selection(), iter(x.shape)
    for n, item in enumerate(items):
        if together and n == picks[0]:
            selection.place = len(selection.kept)
        if item is Ellipsis:
            for _ in range(spare):
                selection.add(slice(None), next(lengths))
        elif item is None:
            selection.add(slice(None), 1)
        elif _is_mask(item):
            covered = tuple(next(lengths) for _ in range(item.ndim))
            _check_mask(item, covered)
            mask = item if item.ndim else item[None]
            found = nonzero_unique.nonzero(mask) if isinstance(mask, Array) else np.nonzero(mask)
            for place, length in zip(found, covered or [1], strict=True):
                selection.add(beside(place, x.device), length)
        elif integers_as_arrays and dim.is_size(item):
            selection.add(beside(item, x.device), next(lengths))
        else:
            selection.add(item, next(lengths))
    for length in lengths:
        selection.add(slice(None), length)
    selection.unique = [
        _is_mask(item) for item in items if getattr(item, "ndim", 0) or _is_mask(item)
    ] == [True]
    return selection


def _reshaped(x: Array, shape: Any) -> Array:
    return x if dim.same_shape(x.shape, tuple(shape)) else views.reshape(x, shape)


def getitem(x: Array, key: Any) -> Array:
    selection = _select(x, key)
    x = _reshaped(x, selection.lengths)
    starts, steps, counts = zip(*selection.ranges, strict=True) if x.ndim else ((), (), ())
    if not dim.same_shape(counts, x.shape) or any(step < 0 for step in steps):
        x = apply(views.slice_p, x, starts=starts, steps=steps, shape=counts)
    if not selection.arrays:
        return views.reshape(x, selection.shape)
    kept, place = selection.kept, selection.place
    order = [*kept[:place], *selection.arrays, *kept[place:]]
    left = sorted(order)
    x = _reshaped(x, [x.shape[axis] for axis in left])
    x = x if order == left else views.permute_dims(x, [left.index(axis) for axis in order])
    return gather.gather(x, list(selection.arrays.values()), place, unique=selection.unique)


@dataclass(frozen=True)
class At:
    """What `x.at` gives. Index it as `x`."""

    _x: Array

    def __getitem__(self, key: Any) -> Update:
        return Update(self._x, key)


@dataclass(frozen=True)
class Update:
    """What `x.at[key]` gives. Each method gives a new array, in place if `x` is not used again.

    `values` broadcasts to the shape of `x[key]`. With `mode="raise"` an index out of range is an
    `IndexError`, and with `mode="drop"` its update is skipped. `values` must fit the dtype of `x`
    without narrowing, and the axes that arrays index must together have under 2**32 positions.

    `unique=True` promises that no element is updated twice, which saves looking for repeats. If one
    is, which of its updates count is undefined.
    """

    _x: Array
    _key: Any

    def set(self, values: ArrayLike, mode: str = "raise", *, unique: bool = False) -> Array:
        """Replace the elements. Of updates to one element, the last wins."""
        return self._apply("set", values, mode, unique)

    def add(self, values: ArrayLike, mode: str = "raise", *, unique: bool = False) -> Array:
        """Add to the elements. Every update to an element counts."""
        return self._apply("sum", values, mode, unique)

    def min(self, values: ArrayLike, mode: str = "raise", *, unique: bool = False) -> Array:
        """Keep the least of each element and its updates."""
        return self._apply("min", values, mode, unique)

    def max(self, values: ArrayLike, mode: str = "raise", *, unique: bool = False) -> Array:
        """Keep the greatest of each element and its updates."""
        return self._apply("max", values, mode, unique)

    def _apply(self, kind: str, values: ArrayLike, mode: str, unique: bool) -> Array:
        x, name = self._x, ".at"
        drop = as_choice(name, "mode", mode, ("raise", "drop")) == "drop"
        updates = as_update(name, values, x)
        masked = _masked(kind, x, self._key, updates)
        if masked is not None:
            return masked
        selection = _select(x, self._key, integers_as_arrays=drop)
        shape, rank, place = selection.shape, len(selection.picked), selection.place
        while updates.ndim > len(shape) and dim.same(updates.shape[0], 1):
            updates = updates[0]
        updates = views.moveaxis(
            views.broadcast_to(updates, shape), range(place, place + rank), range(rank)
        )
        others = [r for axis, r in enumerate(selection.ranges) if axis not in selection.arrays]
        checked = not (drop or dim.same(dim.product(selection.picked), 0))
        result = scatter.scatter(
            kind,
            _reshaped(x, selection.lengths),
            updates.reshape(*selection.picked, *(count for _, _, count in others)),
            [
                gather.positions(i, selection.lengths[a], checked)
                for a, i in selection.arrays.items()
            ],
            list(selection.arrays),
            [(start, step) for start, step, _ in others],
            unique=selection.unique or bool(unique),
            indices=list(selection.arrays.values()),
        )
        return _reshaped(result, x.shape)


def _masked(kind: str, x: Array, key: Any, updates: Array) -> Array | None:
    """One update for all the places that a lone mask selects, which needs no count of them."""
    items = list(key) if isinstance(key, tuple) else [key]
    others = [
        n
        for n, item in enumerate(items)
        if not (item is Ellipsis or (isinstance(item, slice) and item == slice(None)))
    ]
    mask = items[others[0]] if len(others) == 1 else None
    if not (isinstance(mask, Array) and _is_mask(mask)):
        return None
    ellipses = [n for n, item in enumerate(items) if item is Ellipsis]
    spare = x.ndim - mask.ndim - (len(items) - len(ellipses) - 1)
    first = others[0] + (spare - 1) * any(n < others[0] for n in ellipses)
    after = x.shape[first + mask.ndim :]
    if spare < 0 or len(ellipses) > 1 or updates.ndim > len(after):
        return None
    covered = x.shape[first : first + mask.ndim]
    _check_mask(mask, covered)
    for axis, length in enumerate(covered):
        if not dim.same(mask.shape[axis], length):
            mask = views.spread(mask, axis, 0, 1, length)
    updates = views.broadcast_to(updates, after)
    if kind != "set":
        updates = cumulative.combine(kind, x, updates)
    return logic.where(mask.reshape(*mask.shape, *[1] * len(after)), updates, x)
