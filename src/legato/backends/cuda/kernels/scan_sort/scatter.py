"""The launches of a scatter whose positions may repeat.

Where much of the result changes, or it must be written anyway, all of it is computed in one pass. A
few updates to a large array are combined among themselves, and then put in place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from legato.backends.cuda.kernels.scan_sort import scatter_rows, scatter_tiles
from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES, Decomposition
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.elements import role
from legato.compiler.passes.copied_scatters import before_reshapes
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, Params, TensorType
from legato.ops.core import markers
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, widen
from legato.ops.indexing import gather, scatter
from legato.ops.pointwise import logic
from legato.ops.reduce import cumulative, reductions, sort_keys
from legato.ops.shape import creation, views

# Comparing every two keys takes about as long as a launch, up to this many pairs.
_MAX_PAIRS = 1 << 22
# Writing a whole array costs no more than further launches up to this size.
_SMALL_BYTES = 2 << 20
# Or if it is at most this many times its updates. Rows that are not wide cost more to put in place,
# and allow the next.
_DENSE = 8
_DENSE_NARROW = 1024
_WIDE_BYTES = 64
# Fewer outer indices with the same keys make rows too narrow to be worth a transpose.
_MIN_SHARED = 16
# With this many updates for each place, the result is small enough to be stored across its rows.
# The transpose then pays from the next many updates in a line.
_CROWDED = 2
_MAX_UNSHARED = 256


@dataclass(frozen=True)
class _Scatter:
    """A node of `scatter_p`, with x seen as [outer, places, inner]."""

    x: TensorType
    updates: TensorType
    params: Params
    target: Target

    @property
    def lines(self) -> tuple[int, ...]:
        return tuple(self.params["axes"][: self.params.get("lines", 0)])

    @property
    def indexed(self) -> tuple[int, ...]:
        return tuple(self.params["axes"][len(self.lines) :])

    @property
    def others(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.x.ndim) if axis not in self.params["axes"])

    @property
    def shared(self) -> tuple[int, ...]:
        """If x ends in an indexed axis, the other axes are outer ones that have the same keys."""
        return self.others if self.x.ndim - 1 in self.indexed else ()

    @property
    def inner(self) -> Size:
        return 1 if self.shared else self.size(self.others)

    @property
    def count(self) -> Size:
        """The updates for each line."""
        lengths = (self.x.shape[axis] for axis in self.lines)
        return functools.reduce(dim.floordiv, lengths, self.updates.shape[0])

    @property
    def is_whole(self) -> bool:
        """Whether each update spans all the axes that are not indexed."""
        others = tuple(self.x.shape[axis] for axis in self.others)
        return dim.same_shape(others, self.updates.shape[1:]) and set(self.params["steps"]) <= {1}

    @property
    def is_crowded(self) -> bool:
        return dim.at_least(self.count, _CROWDED * self.size(self.indexed))

    @property
    def shares_a_sort(self) -> bool:
        """Whether turning the shared axes into rows costs less than sorting their keys for each."""
        most = _MAX_UNSHARED if self.is_crowded else scatter_tiles.MAX_WARP_KEYS
        few = dim.at_least(most, self.count)
        return not few and estimate(self.size(self.shared)) >= _MIN_SHARED

    def size(self, axes: Sequence[int]) -> Size:
        return dim.product(self.x.shape[axis] for axis in axes)

    def keys(self, places: Sequence[Array]) -> Array:
        """[lines, count]: the position within the line, or the count of those if out of range."""
        lengths = [self.x.shape[axis] for axis in self.indexed]
        keys = scatter.flat_positions(places[len(self.lines) :], lengths)
        return keys.reshape(self.size(self.lines), self.count)

    def write_all(self, x: Array, updates: Array, *places: Array) -> Array:
        order = list(dict.fromkeys((*self.lines, *self.shared, *self.indexed, *self.others)))
        keys, moved, shared = (
            self.keys(places),
            views.permute_dims(x, order),
            self.size(self.shared),
        )
        lines, length, kind = keys.shape[0], self.size(self.indexed), self.params["kind"]
        rows = views.moveaxis(updates.reshape(*keys.shape, shared, self.inner), 2, 1)
        each = views.broadcast_to(keys[:, None], rows.shape[:3]).reshape(lines * shared, self.count)
        single = dim.same(self.inner, 1) and scatter_tiles.can_replace(x.dtype, self.count)
        # A gradient sets the updates' numbers, and shares the `winners` of its forward.
        if kind == "set" and single and x.dtype != dtypes.uint32:
            flat = moved.reshape(lines * shared, length)
            result = scatter_tiles.replace(flat, rows.reshape(each.shape), each)
        elif kind == "set":
            # One gather from both reads only the element that it keeps.
            both = views.concat([moved.reshape(lines, shared, length, self.inner), rows], axis=2)
            winners = astype(scatter_tiles.winners(keys, length), dtypes.int64)[:, None]
            sources = logic.where(winners == 0, creation.arange(length), winners + (length - 1))
            outer = [gather.along(0, lines, 3), gather.along(1, shared, 3)]
            result = gather.gather(both, [*outer, sources], raw=True)
        elif self.shares_a_sort:
            columns = markers.stored(updates.reshape(lines, self.count, shared))
            start = moved.reshape(lines, shared, length).mT
            result = _combine(kind, start, columns, keys, self.target)
            result = (result if self.is_crowded else markers.stored(result)).mT
        else:
            result = _combine(
                kind,
                moved.reshape(lines * shared, length, self.inner),
                rows.reshape(lines * shared, self.count, self.inner),
                each,
                self.target,
            )
        return views.permute_dims(
            result.reshape(moved.shape), list(map(order.index, range(x.ndim)))
        )

    def by_comparison(self, x: Array, updates: Array, *places: Array) -> Array:
        """With one update for each line, an element needs only to ask whether it is the one."""
        order, kind = [*self.lines, *self.indexed, *self.others], self.params["kind"]
        moved = views.permute_dims(x, order)
        each = (*moved.shape[: len(self.lines)], *[1] * len(self.indexed))
        new = updates.reshape(*each, *updates.shape[1:])
        if kind != "set":
            new = astype(cumulative.combine(kind, widen(moved), widen(new)), x.dtype)
        for axis in range(len(self.lines), len(places)):
            place = astype(places[axis], dtypes.int64).reshape(*each, *[1] * len(self.others))
            new = logic.where(place == gather.along(axis, moved.shape[axis], x.ndim), new, moved)
        return views.permute_dims(new, list(map(order.index, range(x.ndim))))

    def by_pairs(self, x: Array, updates: Array, *places: Array) -> Array:
        """Of updates with one key, the last stands for all."""
        keys, kind = self.keys(places), self.params["kind"]
        numbers = creation.arange(self.count, dtype=dtypes.uint32)
        last = reductions.max(logic.where(keys[:, :, None] == keys[:, None], numbers, 0), -1)
        if kind != "set":
            rows = updates.reshape(*keys.shape, dim.product(updates.shape[1:]))
            wide = dtypes.widened(x.dtype)
            start = creation.full(rows.shape, cumulative.neutral_value(kind, wide), dtype=wide)
            updates = _combine(kind, start, rows, last, self.target).reshape(updates.shape)
        return self._in_place(x, updates, places, last == numbers)

    def by_winners(self, x: Array, updates: Array, *places: Array) -> Array:
        keys = self.keys(places)
        winners = scatter_tiles.winners(keys, self.size(self.indexed))
        last = gather.gather(winners, [gather.along(0, keys.shape[0], 2), keys], raw=True)
        return self._in_place(x, updates, places, last == creation.arange(1, self.count + 1))

    def _in_place(self, x: Array, updates: Array, places: Sequence[Array], kept: Array) -> Array:
        last = logic.where(kept.reshape(updates.shape[0]), astype(places[-1], dtypes.int64), -1)
        return scatter.scatter_p(x, updates, *places[:-1], last, **{**self.params, "unique": True})


def _has_atomics(dtype: dtypes.DType) -> bool:
    return dtypes.kind(dtype) == "int" and dtype.itemsize >= 4


def _combine(kind: str, x: Array, updates: Array, keys: Array, target: Target) -> Array:
    """`x` [outer, places, inner] with `updates` [outer, count, inner] at `keys` [outer, count]."""
    if _has_atomics(x.dtype):
        return scatter_tiles.atomically(kind, x, updates, keys)
    if dim.same(x.shape[2], 1) and dim.at_least(scatter_tiles.MAX_WARP_KEYS, keys.shape[1]):
        totals = scatter_tiles.totals(kind, updates[..., 0], keys, x.shape[1])
        return astype(cumulative.combine(kind, widen(x), totals[..., None]), x.dtype)
    return scatter_rows.combine(kind, x, updates, keys, target)


def _is_written_anyway(node: Node) -> bool:
    """Whether x would have to be copied or computed before it could be changed in place."""
    source = before_reshapes(node.inputs[0]).node
    return node.params.get("copied") or (source is not None and role(source) in ("view", "map"))


def _unique_method(node: Node, job: _Scatter) -> Callable[..., Array] | None:
    """One update to each line of a filled array, as in a loss's gradient, takes no second pass."""
    source = before_reshapes(node.inputs[0]).node
    is_filled = source is not None and source.op is views.broadcast_p
    if not (is_filled and job.lines and job.is_whole and dim.same(job.count, 1)):
        return None
    # A map over rows of an odd width stores single elements.
    odd = dim.at_least(job.x.shape[-1] * job.x.dtype.itemsize % VECTOR_BYTES, 1)
    return job.write_all if odd and dim.at_least(job.x.nbytes, _SMALL_BYTES) else job.by_comparison


def _method(node: Node, job: _Scatter) -> Callable[..., Array] | None:
    if job.params["unique"]:
        return _unique_method(node, job)
    x, updates, sets = job.x, job.updates, job.params["kind"] == "set"
    ratio = estimate(x.size) / max(estimate(updates.size), 1)
    if sets:
        # It may be a cache, which must stay in place whatever its dynamic sizes turn out to be.
        dense = dim.at_least(_DENSE * updates.size, x.size)
    else:
        dense = ratio <= _DENSE or _has_atomics(x.dtype)
    if job.is_whole and (dense or dim.at_least(_SMALL_BYTES, x.nbytes) or _is_written_anyway(node)):
        return job.write_all
    if dim.at_least(_MAX_PAIRS, updates.shape[0] * job.count):
        return job.by_pairs
    if estimate(job.inner) * x.dtype.itemsize < _WIDE_BYTES:
        return job.write_all if job.is_whole and ratio <= _DENSE_NARROW else None
    return job.by_winners if sets else None


def decompose(node: Node, target: Target) -> Decomposition | None:
    """For `scatter_p`. Its expansion serves the rest, by a sort."""
    job = _Scatter(node.inputs[0].type, node.inputs[1].type, node.params, target)
    if not job.indexed or dim.same(job.x.size * job.updates.size, 0):
        return None
    even = dim.same(job.count * job.size(job.lines), job.updates.shape[0])
    has_keys = not dim.at_least(job.size(job.indexed), sort_keys.LIMIT)
    has_kernel = job.x.dtype != dtypes.bool_ or node.params["kind"] == "set"
    method = _method(node, job) if even and has_keys and has_kernel else None
    return Decomposition(method) if method else None
