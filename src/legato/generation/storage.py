"""The device memory of a pool: a pytree of arrays whose first axis counts blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato import Array
from legato.generation.kv_cache import NOWHERE
from legato.generation.warmup import Build

#: As a source, a block of zeros. As a destination, none.
NO_BLOCK = -1
# The share of the memory that nothing else holds which a pool may take. The rest is for the arena.
_MAX_SHARE = 0.75
# An idle pool with more than this share is given back, and the prefixes in it are lost.
_IDLE_SHARE = 0.125
_POOL, _COUNT = {0: lg.Dim("blocks", 1)}, {0: lg.Dim("count", 1)}


class Storage:
    """`empty(0)` shows what a block is. There are at least `least`, and if `is_fixed` no more."""

    def __init__(
        self,
        empty: Callable[[int], Any],
        least: int,
        device: str,
        is_fixed: bool = False,
        share: float = _MAX_SHARE,
    ) -> None:
        self._least, self._device, self._is_fixed = least, device, is_fixed
        self._share = share
        with lg.default_device(device):
            self._empty = empty(0)
        leaves = lg.tree.leaves(self._empty)
        self.block_bytes = sum(int(np.prod(x.shape[1:])) * x.dtype.itemsize for x in leaves)
        self.clear()

    def clear(self) -> None:
        self.capacity = 0
        self.arrays: Any = None

    def reserve(self, wanted: int) -> int:
        """The capacity after growing for `wanted` blocks, as far as there is memory."""
        most = self._least if self._is_fixed else int(self._share * self._room())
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

    def zeros(self, count: int) -> Any:
        """So many blocks, which are no part of the pool."""
        with lg.default_device(self._device):
            return lg.tree.map(lambda x: _zeros(_count(count), x.shape[1:], x.dtype), self._empty)

    def builds(self, has_rows: bool) -> list[Build]:
        """The programs that grow and copy the pool, and if it `has_rows` that read and write it."""
        if not self.block_bytes:
            return []
        pool, blocks, bind = self.zeros(1), np.zeros(1, np.int32), functools.partial
        builds: list[Build] = [bind(_copy.compile, pool, blocks, blocks)]
        if has_rows:
            builds += [bind(_read.compile, pool, blocks), bind(_write.compile, pool, blocks, pool)]
        count = lg.asarray(_count(1), device=self._device)
        for x in {(x.shape, x.dtype): x for x in lg.tree.leaves(pool)}.values():
            builds.append(bind(_zeros.compile, count, x.shape[1:], x.dtype))
            builds.append(bind(_extended.compile, x, count))
        return builds

    def _room(self) -> int:
        return self.capacity + lg.extend.free_memory(self._device) // max(self.block_bytes, 1)

    def _grow(self, capacity: int) -> None:
        if self.arrays is None:
            self.arrays = self.zeros(capacity)
        else:
            # One array at a time, so that the old and the new pool are never both in memory.
            leaves, structure = lg.tree.leaves(self.arrays), lg.tree.structure(self.arrays)
            self.arrays = None
            for n in range(len(leaves)):
                leaves[n] = _extended(leaves[n], _count(capacity - self.capacity))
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


def _count(count: int) -> np.ndarray[Any, Any]:
    """A program learns a dynamic size only from the shape of an argument."""
    return np.zeros(count, np.int32)


# Eager ops would compile again for some sizes, and no warm-up can reach all their variants.
@lg.jit(static_argnames=("shape", "dtype"), dynamic={"count": {0: lg.Dim("count", 0)}})
def _zeros(count: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return lg.zeros((count.shape[0], *shape), dtype)


@lg.jit(dynamic={"blocks": _POOL, "count": {0: lg.Dim("count", 0)}})
def _extended(blocks: Array, count: Array) -> Array:
    return lg.concat([blocks, lg.zeros((count.shape[0], *blocks.shape[1:]), blocks.dtype)])


_read = lg.jit(gather, dynamic={"pool": _POOL, "blocks": _COUNT})
_write = lg.jit(
    scatter, donate_argnames="pool", dynamic={"pool": _POOL, "blocks": _COUNT, "rows": _COUNT}
)


@lg.jit(donate_argnames="pool", dynamic={"pool": _POOL, "sources": _COUNT, "destinations": _COUNT})
def _copy(pool: Any, sources: Array, destinations: Array) -> Any:
    return scatter(pool, destinations, gather(pool, sources))
