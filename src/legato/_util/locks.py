"""Locks that a forked child can take, whatever its parent's other threads were doing."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Lock:
    """A reentrant lock. In a forked child it is free, unless the forking thread holds it.

    What it guards must be usable if its holder stops at any point.
    """

    __slots__ = ("__weakref__", "_lock")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


class cached_property(functools.cached_property[T]):
    """Python 3.11's holds a plain lock, one for all instances, while it computes a value."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = Lock()


def _free_locks_of_lost_threads() -> None:
    for lock in _locks:
        if lock._lock.acquire(blocking=False):
            lock._lock.release()
        else:
            lock._lock = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_free_locks_of_lost_threads)

#: A fork waits for whoever holds this, so it is only for brief work with none of a user's code.
no_fork = threading.RLock()
os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
)
