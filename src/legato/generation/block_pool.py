"""Which blocks of a pool are in use, and which hold a prefix that may be wanted again.

A block is a page of the KV cache, or a slot for one recurrent state.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, KeysView
from typing import Any


class BlockPool:
    """`reserve` is asked for room for so many blocks, and says how many there now are."""

    def __init__(self, reserve: Callable[[int], int]) -> None:
        self._reserve = reserve
        self.capacity = 0
        self._free: list[int] = []
        self._users: Counter[int] = Counter()
        #: Blocks with a key and no user, least recently used first.
        self._evictable: dict[int, None] = {}
        self._blocks: dict[Any, int] = {}
        self._keys: dict[int, set[Hashable]] = {}

    @property
    def used(self) -> int:
        return self.capacity - len(self._free) - len(self._evictable)

    @property
    def keys(self) -> KeysView[Any]:
        return self._blocks.keys()

    def find(self, key: Hashable) -> int | None:
        return self._blocks.get(key)

    def allocate(self, count: int, spare: int = 0) -> list[int] | None:
        """`count` blocks, or None unless `spare` more would be left. It evicts before it grows."""
        wanted = self.used + count + spare
        if wanted > self.capacity:
            before, self.capacity = self.capacity, self._reserve(wanted)
            self._free += reversed(range(before, self.capacity))
        if wanted > self.capacity:
            return None
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self._users.update(blocks)
        return blocks

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._users[block] += 1
            self._evictable.pop(block, None)

    def release(self, blocks: list[int]) -> None:
        """The last are evicted first, since a prefix is of no use without its start."""
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._keys:
                    self._evictable[block] = None
                else:
                    self._free.append(block)

    def publish(self, key: Hashable, block: int) -> None:
        """From now on `find(key)` gives `block`, which is in use, until that is evicted."""
        old = self._blocks.get(key, block)
        self._blocks[key] = block
        self._keys.setdefault(block, set()).add(key)
        if old != block:
            self._keys[old].remove(key)
            if not self._keys[old]:
                del self._keys[old]
                if old in self._evictable:
                    del self._evictable[old]
                    self._free.append(old)

    def _evict(self) -> int:
        block = next(iter(self._evictable))
        del self._evictable[block]
        for key in self._keys.pop(block):
            del self._blocks[key]
        return block
