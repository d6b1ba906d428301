"""A bounded cache that threads share."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from legato._util.locks import Lock

T = TypeVar("T")

# A value that holds this many bytes counts as one more entry.
_BYTES_PER_ENTRY = 256 << 10
_clock = itertools.count()


@dataclass(slots=True)
class _Entry(Generic[T]):
    value: T
    weight: int
    used: int


class Lru(Generic[T]):
    """Keeps the values used last: at most `capacity`, and fewer if `nbytes` says they are large.

    A hit takes no lock. The newest value is kept however large it is.
    """

    def __init__(self, capacity: int, nbytes: Callable[[T], int] = lambda value: 0) -> None:
        self._capacity, self._nbytes = capacity, nbytes
        self._entries: dict[Hashable, _Entry[T]] = {}
        self._weight = 0
        self._changing = Lock()

    def find(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.used = next(_clock)
        return entry.value

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The value for `key`. Threads that miss together make it once."""
        found = self.find(key)
        if found is not None:
            return found
        with self._changing:
            found = self.find(key)
            return self.keep(key, make()) if found is None else found

    def keep(self, key: Hashable, value: T) -> T:
        """`value`, or the one that another thread has put there meanwhile."""
        new = _Entry(value, 1 + self._nbytes(value) // _BYTES_PER_ENTRY, next(_clock))
        with self._changing:
            entry = self._entries.setdefault(key, new)
            self._weight += new.weight * (entry is new)
            if self._weight > self._capacity:
                self._evict(entry)
        return entry.value

    def forget(self, key: Hashable) -> None:
        with self._changing:
            if entry := self._entries.pop(key, None):
                self._weight -= entry.weight

    def _evict(self, spared: _Entry[T]) -> None:
        # A little more goes than must, so that most misses need no sort.
        for key, entry in sorted(self._entries.items(), key=lambda item: item[1].used):
            if self._weight <= self._capacity - self._capacity // 16:
                return
            if entry is not spared:
                self._weight -= self._entries.pop(key).weight
