"""Merge sort of packed (key, index) sort keys, for a backend with no sort of its own.

A sort key is 64 bits: a 32-bit key above its element's index in the row. So all differ, and sorting
them is stable. Tiles are sorted, and then merged in pairs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dtypes import HostArray
from legato.ops.control import while_cond
from legato.ops.core import rules
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.indexing import gather
from legato.ops.shape import creation, views

#: Sort keys in a tile: 32 KiB, which stay in a core's cache.
TILE = 4096
#: Keys and indices are below this.
LIMIT = 2**32


def bits_for(greatest: dim.Size) -> int:
    """The bits of keys up to `greatest`, which is below `LIMIT`."""
    return int(min(max(dim.bounds(greatest)[1], 1), LIMIT - 1)).bit_length()


def pack(keys: Array) -> Array:
    """The sort keys for rows of keys."""
    length = keys.shape[-1]
    require_at_least(LIMIT, length, f"a sort takes at most {LIMIT:,} elements, not {length}")
    return astype(keys, dtypes.uint64) << 32 | creation.arange(length, dtype=dtypes.uint64)


def indices(packed: Array) -> Array:
    return astype(packed & (LIMIT - 1), dtypes.int64)


def _host_sort(packed: HostArray, run: Any) -> HostArray:
    runs = np.split(packed, range(int(run), packed.shape[1], int(run)), 1)
    return np.concatenate([np.sort(part, 1) for part in runs], 1)


def _given(*shape: int) -> Given:
    return Given(shape, dtypes.uint64, 0, 2**62)


#: Sorts each `TILE` sort keys of each row of [rows, length].
sort_tiles_p: Primitive = Primitive(
    name="sort_tiles",
    infer=lambda packed: packed,
    reference=lambda packed: _host_sort(packed, TILE),
    batch=rules.folded(),
    samples=[
        Sample(lambda x: apply(sort_tiles_p, x), _given(*shape))
        for shape in ((FREE, 1), (1000, FREE), (FREE, 100), (2, 2 * TILE + 5))
    ],
)

#: Joins the sorted runs of each row in pairs. Their length, a multiple of `TILE`, is an operand.
merge_runs_p = Primitive(
    name="merge_runs",
    infer=lambda packed, run: packed,
    reference=lambda packed, run: _host_sort(packed, 2 * run),
    batch=rules.folded(shared=1),
    samples=[
        Sample(lambda x: sort_rows(x), _given(2, 4 * TILE + 77)),
        Sample(lambda x: sort_rows(x.reshape(1, x.size)), Given((FREE, 700), dtypes.uint64, 0, 9)),
    ],
)


def sort_rows(packed: Array) -> Array:
    """Each row of [rows, length] in ascending order."""
    packed, length = apply(sort_tiles_p, packed), packed.shape[1]
    if dim.at_least(TILE, length):
        return packed
    if isinstance(length, int):
        for level in range(((length - 1) // TILE).bit_length()):
            packed = apply(merge_runs_p, packed, asarray(TILE << level))
        return packed

    # A merge cannot work in place, so two in a trip bring the keys back to their buffer.
    def twice(state: tuple[Array, Array]) -> tuple[Array, Array]:
        run, packed = state
        return run * 4, apply(merge_runs_p, apply(merge_runs_p, packed, run), run * 2)

    return while_cond.while_loop(lambda state: state[0] < length, twice, (asarray(TILE), packed))[1]


def smallest(packed: Array, count: int) -> Array:
    """The first `count` of each sorted row. Of a tile only that many can be among them."""
    while 0 < 4 * count <= TILE and not dim.at_least(TILE, length := packed.shape[1]):
        left = creation.arange(length // TILE * count + dim.minimum(length % TILE, count))
        kept = left // count * TILE + left % count
        packed = gather.gather(apply(sort_tiles_p, packed), [kept], 1, raw=True)
        if not isinstance(length, int):
            break
    return views.narrow(sort_rows(packed), 1, 0, count)
