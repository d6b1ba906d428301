"""One object for each distinct value, so that comparing and hashing cost no more than `is`."""

import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from legato._util.locks import Lock

T = TypeVar("T")


class InternTable(Generic[T]):
    def __init__(self) -> None:
        self._objects: weakref.WeakValueDictionary[Hashable, T] = weakref.WeakValueDictionary()
        self._lock = Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        found = self._objects.get(key)
        if found is None:
            with self._lock:
                found = self._objects.setdefault(key, make())
        return found
