"""A bounded cache that threads share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Lru(Generic[T]):
    """Keeps the `capacity` values used last. A hit takes no lock, and each value is made once."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._making = threading.RLock()

    def find(self, key: Hashable) -> T | None:
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            return None

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        found = self.find(key)
        if found is None:
            with self._making:
                found = self.find(key)
                if found is None:
                    found = self._values[key] = make()
                    if len(self._values) > self._capacity:
                        self._values.popitem(last=False)
        return found
