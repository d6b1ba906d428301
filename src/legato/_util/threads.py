"""Sharing work that releases the GIL among threads."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")


def core_count() -> int:
    return len(os.sched_getaffinity(0))


class ThreadPool:
    """The calling thread and up to `size - 1` others, which start when first needed."""

    def __init__(self, size: int, prepare: Callable[[], None] | None = None) -> None:
        self.size = size
        self._helpers = ThreadPoolExecutor(max(size - 1, 1), "legato", prepare)

    def each(self, work: Callable[[T], object], items: Iterable[T]) -> None:
        """Do `work` for each item. After an error or Ctrl-C, only what has begun is finished."""
        waiting = deque(items)

        def serve() -> None:
            try:
                while True:
                    try:
                        item = waiting.popleft()
                    except IndexError:
                        return
                    work(item)
            finally:
                waiting.clear()

        asked: list[Future[None]] = []
        try:
            # Once the main thread has ended, Python gives the others no helpers.
            with contextlib.suppress(RuntimeError):
                for _ in range(min(self.size, len(waiting)) - 1):
                    asked.append(self._helpers.submit(serve))
            serve()
        finally:
            waiting.clear()
            begun = [future for future in asked if not future.cancel()]
            _outlast(begun)
        for future in begun:
            future.result()


def _outlast(futures: list[Future[None]]) -> None:
    """Ctrl-C is put off: the caller may free what the helpers are writing to."""
    try:
        wait(futures)
    except KeyboardInterrupt:
        _outlast(futures)
        raise
