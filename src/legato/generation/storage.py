"""The device memory of a pool: a pytree of arrays whose first axis counts blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato import Array
from legato.generation.kv_cache import NOWHERE

#: As a source, a block of zeros. As a destination, none.
NO_BLOCK = -1
# The share of the memory that nothing else holds which a pool may take. The rest is for the arena.
_MAX_SHARE = 0.75
# An idle pool with more than this share is given back, and the prefixes in it are lost.
_IDLE_SHARE = 0.125
_POOL, _COUNT = {0: lg.Dim("blocks", 1)}, {0: lg.Dim("count", 1)}


class Storage:
    """`zeros(n)` makes n blocks. There are at least `least`, and if `is_fixed` never more."""

    def __init__(
        self, zeros: Callable[[int], Any], least: int, device: str, is_fixed: bool = False
    ) -> None:
        self._zeros, self._least, self._device, self._is_fixed = zeros, least, device, is_fixed
        with lg.default_device(device):
            leaves = lg.tree.leaves(zeros(0))
        self.block_bytes = sum(int(np.prod(x.shape[1:])) * x.dtype.itemsize for x in leaves)
        self.clear()

    def clear(self) -> None:
        self.capacity = 0
        self.arrays: Any = None

    def reserve(self, wanted: int) -> int:
        """The capacity after growing for `wanted` blocks, as far as there is memory."""
        most = self._least if self._is_fixed else int(_MAX_SHARE * self._room())
        # Each size is bound anew, so it doubles. That also leaves room for prefixes.
        capacity = min(max(2 * wanted, self._least), most)
        if wanted <= capacity:
            self._grow(capacity)
        return self.capacity

    @property
    def is_oversized(self) -> bool:
        return self.capacity > self._least and self.capacity > _IDLE_SHARE * self._room()

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """From each first block to the second. All are read before any is written."""
        if pairs and self.block_bytes:
            sources, destinations = np.array(pairs, np.int32).T.copy()
            self.arrays = _copy(self.arrays, sources, destinations)

    def read(self, blocks: Sequence[int]) -> Any:
        return _read(self.arrays, np.array(blocks, np.int32))

    def write(self, blocks: Sequence[int], rows: Any) -> None:
        self.arrays = _write(self.arrays, np.array(blocks, np.int32), rows)

    def _room(self) -> int:
        return self.capacity + lg.extend.free_memory(self._device) // max(self.block_bytes, 1)

    def _grow(self, capacity: int) -> None:
        if self.arrays is None:
            with lg.default_device(self._device):
                self.arrays = self._zeros(capacity)
        else:
            # One array at a time, so that the old and the new pool are never both in memory.
            leaves, structure = lg.tree.leaves(self.arrays), lg.tree.structure(self.arrays)
            self.arrays = None
            for n in range(len(leaves)):
                shape = (capacity - self.capacity, *leaves[n].shape[1:])
                more = lg.zeros(shape, leaves[n].dtype, device=self._device)
                leaves[n] = lg.concat([leaves[n], more])
            self.arrays = lg.tree.unflatten(structure, leaves)
        self.capacity = capacity


def where_rows(condition: Array, first: Any, second: Any) -> Any:
    """For pytrees of arrays, along their first axis."""

    def choose(x: Array, y: Array) -> Array:
        return lg.where(condition.reshape(condition.shape[0], *[1] * (x.ndim - 1)), x, y)

    return lg.tree.map(choose, first, second)


def gather(pool: Any, blocks: Array) -> Any:
    """They are stored, or a scatter that still read the pool would need a copy of all of it."""
    rows = lg.tree.map(lambda x: x[lg.maximum(blocks, 0)], pool)
    rows = where_rows(blocks != NO_BLOCK, rows, lg.tree.map(lg.zeros_like, rows))
    return lg.tree.map(lg.extend.stored, rows)


def scatter(pool: Any, blocks: Array, rows: Any) -> Any:
    at = lg.where(blocks == NO_BLOCK, NOWHERE, blocks)
    return lg.tree.map(lambda x, new: x.at[at].set(new, mode="drop", unique=True), pool, rows)


_read = lg.jit(gather, dynamic={"pool": _POOL, "blocks": _COUNT})
_write = lg.jit(
    scatter, donate_argnames="pool", dynamic={"pool": _POOL, "blocks": _COUNT, "rows": _COUNT}
)


@lg.jit(donate_argnames="pool", dynamic={"pool": _POOL, "sources": _COUNT, "destinations": _COUNT})
def _copy(pool: Any, sources: Array, destinations: Array) -> Any:
    return scatter(pool, destinations, gather(pool, sources))
