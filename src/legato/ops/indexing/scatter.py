"""Writing elements at positions that come from data, with the same result on every run.

Updates that share a position are brought together by a stable sort, and combined by a segmented
prefix scan. The last of each run is then written, so no two threads write one element.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import Index, broadcast_index
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import broadcast_shapes, replaced
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, widen
from legato.ops.core.definition import FREE, Given, Operand, Primitive, Sample, Site
from legato.ops.indexing import gather, uniqueness
from legato.ops.pointwise import logic
from legato.ops.reduce import cumulative, sort_keys, sorting
from legato.ops.shape import creation, padding, views


def put(x: Array, updates: Array, places: Sequence[Array]) -> Array:
    """`x` with `updates` at `places`: for each axis, positions that broadcast to `updates`.

    Those in range must be distinct. A negative or too large one is skipped.
    """
    return apply(put_p, x, updates, *places)


def _host_put(x: HostArray, updates: HostArray, *places: HostArray) -> HostArray:
    result = x.copy()[None]
    live = np.ones(updates.shape, bool)
    for place, length in zip(places, x.shape, strict=True):
        live &= (place >= 0) & (place < length)
    picks = (np.broadcast_to(place, live.shape)[live] for place in (np.array(0), *places))
    result[tuple(picks)] = updates[live]
    return np.asarray(result[0])


def _put_loop(at: Site, x: Operand, updates: Operand, *places: Operand) -> tuple[Index, Expr, Expr]:
    index, live = [], ex.TRUE
    for place, length in zip(places, x.shape, strict=True):
        position, inside = gather.raw_position(
            place(broadcast_index(at.index, place.shape)), length
        )
        index.append(position)
        live = live & inside
    return tuple(index), live, updates(at.index)


def _read(x: Array, places: Sequence[Array], unique: bool = True) -> Array:
    return gather.gather(x, places, raw=True, unique=unique) if places else x


def _put_transpose(cotangent: Array, x: Any, updates: Any, *places: Array) -> list[Array | None]:
    written = views.broadcast_to(_read(cotangent, places), updates.shape)
    return [put(cotangent, creation.zeros_like(written), places), written, *[None] * len(places)]


def _put_batch(at: rules.Batch, *operands: Array) -> Any:
    x, updates = at.spread[:2]
    return at.again(x, updates, gather.along(0, at.size, updates.ndim), *at.aligned(1)[1:])


put_p = Primitive(
    name="put",
    infer=lambda x, updates, *places: x,
    reference=_host_put,
    role="update",
    loop=_put_loop,
    jvp=rules.linear,
    transpose=_put_transpose,
    batch=_put_batch,
    samples=[
        Sample(
            lambda x, u, i: put(x, u, [(i + creation.arange(3) * 2)[:, None], creation.arange(8)]),
            Given((FREE, 8)),
            Given((3, 8)),
            Given((), dtypes.int64, -2, 5),
        )
    ],
)


def scatter(
    kind: str,
    x: Array,
    updates: Array,
    places: Sequence[Array],
    axes: Sequence[int],
    ranges: Sequence[tuple[Size, int]] | None = None,
    *,
    unique: bool = False,
    indices: Sequence[Array] = (),
) -> Array:
    """`x` with `updates` combined into it by "set", "sum", "min" or "max".

    `places` are positions along `axes`, and one out of range is skipped. `updates` has their shape,
    and then an axis for each other axis of `x`, where it goes from a start by a step, as `ranges`
    say. `unique` promises that no position comes twice. `indices` are what `places` were made
    of, if some may have counted from the end: how they were computed may prove as much.
    """
    picked = broadcast_shapes("indexing", (), *(place.shape for place in places))
    count = dim.product(picked)
    starts, steps = (
        zip(*ranges, strict=True)
        if ranges
        else ((0,) * (x.ndim - len(axes)), (1,) * (x.ndim - len(axes)))
    )
    indices = indices or places
    unique = unique or dim.at_least(1, count) or uniqueness.are_unique(indices, picked)
    lines = uniqueness.lines(indices, picked, [x.shape[axis] for axis in axes])
    if unique and not dim.same(dim.product(picked[axis] for axis in lines), count):
        lines = {}
    order = [*lines.values(), *(n for n in range(len(axes)) if n not in lines.values())]

    def flat(y: Array) -> Array:
        leading = views.moveaxis(y, tuple(lines), range(len(lines))) if lines else y
        return leading.reshape(count, *y.shape[len(picked) :])

    return scatter_p(
        x,
        flat(updates),
        *(flat(views.broadcast_to(places[n], picked)) for n in order),
        kind=kind,
        axes=tuple(axes[n] for n in order),
        starts=starts,
        steps=steps,
        unique=unique,
        **({"lines": len(lines)} if lines else {}),
    )


def _all_places(
    x: Array | TensorType,
    shape: Shape,
    places: Sequence[Array],
    axes: Sequence[int],
    starts: Shape,
    steps: Sequence[int],
) -> list[Array]:
    """The position along every axis of `x`, for updates of `shape`."""
    units = (1,) * len(shape)
    found = {
        axis: place.reshape(replaced(units, 0, shape[0]))
        for axis, place in zip(axes, places, strict=True)
    }
    others = [axis for axis in range(x.ndim) if axis not in axes]
    for n, (axis, start, step) in enumerate(zip(others, starts, steps, strict=True), 1):
        # A slice of `arange` stays index arithmetic, so the kernel can use wide accesses.
        line = views.narrow(creation.arange(x.shape[axis]), 0, start, shape[n], step)
        found[axis] = line.reshape(replaced(units, n, shape[n]))
    return [found[axis] for axis in range(x.ndim)]


def flat_positions(places: Sequence[Array], lengths: Sequence[Size]) -> Array:
    """Row-major positions in `lengths`, as uint32. What is out of range gets their product."""
    count = places[0].shape[0]
    key, valid = creation.zeros(count, dtypes.int64), creation.ones(count, dtypes.bool_)
    for place, length in zip(places, lengths, strict=True):
        position = astype(place, dtypes.int64)
        key, valid = key * length + position, valid & (position >= 0) & (position < length)
    return astype(logic.where(valid, key, dim.product(lengths)), dtypes.uint32)


def _combine_repeats(
    kind: str, updates: Array, places: Sequence[Array], lengths: Shape
) -> tuple[Array, list[Array]]:
    """Updates and places with the same effect, in which no position comes twice."""
    total, count = dim.product(lengths), updates.shape[0]
    require_at_least(
        sort_keys.LIMIT - 1,
        total,
        f"an update by index chooses among fewer than {sort_keys.LIMIT:,} places, not {total}",
    )
    keys, bits = flat_positions(places, lengths)[None], sort_keys.bits_for(total)
    ordered = sorting.sort_rows_p.many(keys, descending=False, count=None, bits=bits)
    key, order = (astype(y[0], dtypes.int64) for y in ordered)
    updates = _read(updates, [order])
    if kind != "set":
        rows = widen(updates).reshape(1, count, dim.product(updates.shape[1:]))
        updates = cumulative.prefix_scan(kind, rows, key[None]).reshape(updates.shape)
    # The skipped ones sort last, and their run has no end.
    is_last = key != views.narrow(padding.pad(key, (0, 1), constant_values=total), 0, 1, count)
    first, *rest = (astype(_read(place, [order]), dtypes.int64) for place in places)
    return updates, [logic.where(is_last, first, -1), *rest]


def _jvp(at: rules.Tangents, *operands: Array, kind: str, **params: Any) -> Any:
    return rules.linear(at) if kind in ("sum", "set") else NotImplemented


def _is_last(x: TensorType, places: Sequence[Array], axes: Sequence[int], lines: int) -> Array:
    """Whether no later update has the same position."""
    numbers = creation.arange(1, places[0].shape[0] + 1, dtype=dtypes.uint32)
    none = creation.zeros([x.shape[axis] for axis in axes], dtypes.uint32)
    params = {"axes": tuple(range(len(axes))), "starts": (), "steps": (), "lines": lines}
    return (
        _read(scatter_p(none, numbers, *places, kind="set", unique=False, **params), places)
        == numbers
    )


def _transpose(
    cotangent: Array,
    x: Any,
    updates: Any,
    *places: Array,
    kind: str,
    unique: bool,
    lines: int = 0,
    **params: Any,
) -> Any:
    if kind not in ("sum", "set"):
        return NotImplemented
    everywhere = _all_places(x, updates.shape, places, **params)
    taken = views.broadcast_to(_read(cotangent, everywhere, unique), updates.shape)
    if kind == "set":
        zeros = creation.zeros(updates.shape, cotangent.dtype)
        cotangent = scatter_p(
            cotangent, zeros, *places, kind=kind, unique=unique, lines=lines, **params
        )
        if not unique:
            last = _is_last(x, places, params["axes"], lines)
            taken = logic.where(last.reshape(*last.shape, *[1] * (taken.ndim - 1)), taken, 0)
    return [cotangent, taken, *[None] * len(places)]


def _each_kind(x: Array, i: Array, v: Array) -> list[Array]:
    return [getattr(x.at[i], kind)(v) for kind in ("set", "add", "min", "max")]


@composite(
    samples=[
        Sample(_each_kind, Given((5, 16)), Given((FREE,), dtypes.int64, -5, 4), Given((FREE, 16))),
        Sample(
            lambda x, i, j, v: x.at[i, ::-2, j].add(v, mode="drop"),
            Given((3, FREE, 2), dtypes.float16),
            Given((4, 1), dtypes.int32, -4, 3),
            Given((3,), dtypes.uint8, 0, 2),
            Given((4, 3, 1), dtypes.float16),
        ),
        Sample(
            lambda x, i: x.at[i].add(1),
            Given((FREE,), dtypes.int32),
            Given((9000,), dtypes.int64, 0, 6),
        ),
    ],
    size_params=("starts",),
    jvp=_jvp,
    transpose=_transpose,
)
def scatter_p(
    x: Array,
    updates: Array,
    *places: Array,
    kind: str,
    unique: bool,
    lines: int = 0,
    copied: bool = False,
    **params: Any,
) -> Array:
    """`lines` and `copied` only help to choose kernels. The first `lines` places count through
    their axes in row-major order, with as many updates for each line. `copied` says that `x` cannot
    be overwritten.
    """
    found: Sequence[Array] = places
    if not unique:
        lengths = tuple(x.shape[axis] for axis in params["axes"])
        updates, found = _combine_repeats(kind, updates, places, lengths)
    everywhere = _all_places(x, updates.shape, found, **params)
    if kind != "set":
        updates = cumulative.combine(kind, widen(_read(x, everywhere)), widen(updates))
    return put(x, astype(updates, x.dtype), everywhere)
