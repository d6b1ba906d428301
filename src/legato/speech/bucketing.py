"""Batching chunks by their length, for a model whose time grows with it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from legato.speech.scheduler import Future, Scheduler, Stage, TaskGroup

# The batches that may be queued on the device. Buckets fill at uneven times, which this evens out.
_MAX_RUNNING = 4
# The batches' worth of chunks that may be at the detector. Its launches then lie between theirs.
_DETECTED_AHEAD = 2


@dataclass(frozen=True, eq=False, kw_only=True)
class Bucket(Stage):
    """A recogniser's pass for chunks of up to `length`."""

    #: It can also take the chunks of a shorter bucket that has the same.
    owner: Hashable
    length: int
    #: The most chunks in a batch, whatever its size may be.
    capacity: int


def patience(is_async: bool) -> int:
    """The batches' worth of later chunks for which one waits. More make fuller batches."""
    return 12 if is_async else 3


class BucketScheduler(Scheduler):
    """A bucket is launched when it is full, when it has waited long, or when no more will come.

    Shorter chunks then fill it up, so that most batches have one of a few shapes.
    """

    def __init__(self, is_async: bool) -> None:
        super().__init__(is_async)
        #: The numbers of the latest chunks' requests.
        self._latest: deque[int] = deque()
        self._guess: Callable[[], object] | None = None

    def speculate(self, submit: Callable[[], object]) -> None:
        self._guess = submit if self._is_async else None

    def submit(self, stage: Stage, item: Any, group: TaskGroup | None = None) -> Future[Any]:
        result = super().submit(stage, item, group)
        if isinstance(stage, Bucket):
            self._latest.append(self._queues[stage][-1].number)
        return result

    def _advance(self, batch_size: int, feed: Callable[[], bool]) -> bool:
        if self._launch_other(only_full=True):
            return True
        if self._running_batches() >= _MAX_RUNNING:
            return False
        kept = patience(self._is_async) * batch_size
        while len(self._latest) > kept:
            self._latest.popleft()
        overdue = self._latest[0] if len(self._latest) == kept else -1
        buckets = [x for x in self._oldest_first() if isinstance(x, Bucket)]
        for bucket in buckets:
            queue = self._queues[bucket]
            if len(queue) >= min(batch_size, bucket.capacity) or queue[0].number <= overdue:
                return self._fill_up(bucket, buckets, batch_size)
        ahead = batch_size * (_DETECTED_AHEAD if self._is_async else 1)
        if (self._coming_chunks() < ahead and feed()) or self._launch_other():
            return True
        if self._guess and batch_size == 1 and self._running:
            guess, self._guess = self._guess, None
            guess()
            return True
        if not buckets or any(stage.chunks for stage, _, _ in self._running):
            return False
        return self._fill_up(max(buckets, key=lambda x: x.length), buckets, batch_size)

    def _fill_up(self, bucket: Bucket, buckets: list[Bucket], batch_size: int) -> bool:
        """On the CPU a batch saves less than padding costs."""
        most, least = (
            min(batch_size, bucket.capacity),
            bucket.length // (2 if self._is_async else 1),
        )
        fitting = (
            x for x in buckets if x.owner == bucket.owner and least <= x.length <= bucket.length
        )
        requests: list[Any] = []
        for other in sorted(fitting, key=lambda x: -x.length):
            requests += self._take(other, most - len(requests))
        return self._run(bucket, requests)
