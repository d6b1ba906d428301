"""Sorting rows of 64-bit words, which every sort, top-k and scatter comes down to.

A word holds a 32-bit key above its element's place in the row. So words differ, and sorting them is
stable. Tiles are sorted on the chip, and then merged in pairs.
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

#: Words in a tile: 32 KiB, which any GPU gives a block.
TILE = 4096
#: Keys and places are below this.
LIMIT = 2**32


def pack(keys: Array) -> Array:
    """The words for rows of keys."""
    length = keys.shape[-1]
    require_at_least(LIMIT, length, f"a sort takes at most {LIMIT:,} elements, not {length}")
    return astype(keys, dtypes.uint64) << 32 | creation.arange(length, dtype=dtypes.uint64)


def keys(words: Array) -> Array:
    return astype(words >> 32, dtypes.int64)


def places(words: Array) -> Array:
    return astype(words & (LIMIT - 1), dtypes.int64)


def _host_sort(words: HostArray, run: Any) -> HostArray:
    runs = np.split(words, range(int(run), words.shape[1], int(run)), 1)
    return np.concatenate([np.sort(part, 1) for part in runs], 1)


def _words(*shape: int) -> Given:
    return Given(shape, dtypes.uint64, 0, 2**62)


#: Sorts each `TILE` words of each row of [rows, length].
sort_tiles_p: Primitive = Primitive(
    name="sort_tiles",
    infer=lambda words: words,
    reference=lambda words: _host_sort(words, TILE),
    batch=rules.folded(),
    samples=[
        Sample(lambda x: apply(sort_tiles_p, x), _words(*shape))
        for shape in ((FREE, 1), (1000, FREE), (FREE, 100), (2, 2 * TILE + 5))
    ],
)

#: Joins the sorted runs of each row in pairs. Their length, a multiple of `TILE`, is an operand.
merge_runs_p = Primitive(
    name="merge_runs",
    infer=lambda words, run: words,
    reference=lambda words, run: _host_sort(words, 2 * run),
    batch=rules.folded(shared=1),
    samples=[
        Sample(lambda x: sort_words(x), _words(2, 4 * TILE + 77)),
        Sample(lambda x: sort_words(x.reshape(1, x.size)), Given((FREE, 700), dtypes.uint64, 0, 9)),
    ],
)


def sort_words(words: Array) -> Array:
    """Each row of [rows, length] in ascending order."""
    words, length = apply(sort_tiles_p, words), words.shape[1]
    if dim.at_least(TILE, length):
        return words
    if isinstance(length, int):
        for level in range(((length - 1) // TILE).bit_length()):
            words = apply(merge_runs_p, words, asarray(TILE << level))
        return words

    # A merge cannot work in place, so two in a trip bring the words back to their buffer.
    def twice(state: tuple[Array, Array]) -> tuple[Array, Array]:
        run, words = state
        return run * 4, apply(merge_runs_p, apply(merge_runs_p, words, run), run * 2)

    return while_cond.while_loop(lambda state: state[0] < length, twice, (asarray(TILE), words))[1]


def least_words(words: Array, count: int) -> Array:
    """The first `count` of each sorted row. Of a tile only that many can be among them."""
    while 0 < 4 * count <= TILE and not dim.at_least(TILE, length := words.shape[1]):
        left = creation.arange(length // TILE * count + dim.minimum(length % TILE, count))
        kept = left // count * TILE + left % count
        words = gather.gather(apply(sort_tiles_p, words), [kept], 1, raw=True)
        if not isinstance(length, int):
            break
    return views.narrow(sort_words(words), 1, 0, count)
