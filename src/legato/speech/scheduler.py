"""Running many coroutines on one device, with what they ask of it gathered into batches.

Everything happens on the caller's thread, in an order that follows from the recordings alone and
never from timing. So the same work shares a batch in every run, and gives the same bits.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
#: Queues a batch on the device, and gives the function that waits for its results.
Launch: TypeAlias = Callable[[Sequence[Any]], Callable[[], Sequence[Any]]]
#: A coroutine that waits, with its group and the future of its result.
_Task: TypeAlias = tuple["TaskGroup", Coroutine[Any, Any, Any], "Future[Any]"]

#: The chunks that an idle device starts on. More keep it busy for longer while the host prepares
#: the rest of their batch, and fewer are ready sooner.
HEAD_START = 8


class Future(Generic[T]):
    """Thousands wait at once, and each object that does adds to the time of Python's collector."""

    _value: T
    _is_set = False
    _waiters: tuple[_Task, ...] = ()

    def set(self, value: T) -> None:
        self._value, self._is_set, waiters = value, True, self._waiters
        self._waiters = ()
        for task in waiters:
            task[0].scheduler._ready.append(task)

    def __await__(self) -> Generator[Future[T], None, T]:
        if not self._is_set:
            yield self
        return self._value


@dataclass(frozen=True, eq=False)
class Stage:
    """One program, for which requests queue."""

    launch: Launch
    #: None for a recogniser's own pass, which waits for the scheduler's batch to fill.
    #: Any other stage is launched as soon as nothing more can be read.
    max_batch: int | None = None
    #: About how many chunks a request will become, if the stage comes before the recogniser's.
    chunks: float = 0
    #: Queues what can be done for the first items alone, and gives the launch of their batch.
    head_start: Callable[[Sequence[Any]], Launch] | None = None


class _Request(NamedTuple):
    number: int
    item: Any
    result: Future[Any]
    group: TaskGroup | None


class Scheduler:
    """On a device that `is_async`, a second batch is queued while the first runs."""

    def __init__(self, is_async: bool) -> None:
        self._is_async = is_async
        #: For decoders to find their stages in. Those that use one key share batches.
        self.stages: dict[Hashable, Stage] = {}
        self._ready: deque[_Task] = deque()
        self._queues: dict[Stage, deque[_Request]] = {}
        self._started: dict[Stage, Launch] = {}
        self._chores: deque[Callable[[], object]] = deque()
        self._numbers = itertools.count()
        self._running: deque[tuple[Stage, list[_Request], Callable[[], Sequence[Any]]]] = deque()

    def submit(self, stage: Stage, item: Any, group: TaskGroup | None = None) -> Future[Any]:
        request = _Request(next(self._numbers), item, Future(), group)
        self._queues.setdefault(stage, deque()).append(request)
        return request.result

    def drop_closed(self) -> None:
        """Forget what closed groups have queued, unless its batch has had its head start."""
        for stage in [x for x in self._queues if x not in self._started]:
            queue = self._queues[stage]
            self._queues[stage] = deque(x for x in queue if not (x.group and x.group.is_closed))
            if not self._queues[stage]:
                del self._queues[stage]

    def meanwhile(self, chore: Callable[[], object]) -> None:
        """Work that only fills a cache, for when the host would otherwise wait for a batch."""
        if self._is_async:
            self._chores.append(chore)

    def speculate(self, submit: Callable[[], object]) -> None:
        """What can `submit` the likely chunk of a clip, to run behind its detection if it is alone.

        Only a model that is about as quick as the detector is worth a wrong guess.
        """

    def step(self, batch_size: int, feed: Callable[[], bool]) -> bool:
        """Do the most urgent thing, and say whether there was one.

        `feed` reads more audio, and says whether there was any.
        """
        if self._ready:
            while self._ready:
                group, coroutine, result = self._ready.popleft()
                group._resume(coroutine, result)
        elif self._running and not self._is_async:
            self._wait()
        elif not self._advance(batch_size, feed):
            if not self._running:
                return False
            self._wait()
        return True

    def _advance(self, batch_size: int, feed: Callable[[], bool]) -> bool:
        """The device gets the detection for one batch ahead of the batch before that one.

        So it never waits for the host to cut chunks, and three batches of audio are in memory.
        """
        running, waiting = self._running_batches(), self.waiting_chunks()
        is_full = waiting >= batch_size
        if self._launch_other(only_full=True):
            return True
        if running > 1:
            return False
        if not running and self._give_head_start(batch_size):
            return True
        if is_full and not running:
            return self._launch_batch(batch_size)
        ahead = waiting + self._coming_chunks()
        if (ahead < batch_size * (1 + running) and feed()) or self._launch_other():
            return True
        will_grow = any(stage.chunks for stage, _, _ in self._running)
        # To wait for detection that is behind the running batch would leave the device idle.
        is_behind = running and not self._running[0][0].chunks
        is_enough = is_full or (is_behind and 2 * waiting >= batch_size)
        return bool(is_enough or not will_grow) and self._launch_batch(batch_size)

    def waiting_chunks(self) -> int:
        return sum(len(queue) for stage, queue in self._queues.items() if stage.max_batch is None)

    def _running_batches(self) -> int:
        return sum(stage.max_batch is None for stage, _, _ in self._running)

    def _coming_chunks(self) -> float:
        stages = itertools.chain(self._queues.items(), (x[:2] for x in self._running))
        return sum(stage.chunks * len(requests) for stage, requests in stages)

    def _oldest_first(self) -> list[Stage]:
        return sorted(self._queues, key=lambda stage: self._queues[stage][0].number)

    def _launch_other(self, only_full: bool = False) -> bool:
        for stage in self._oldest_first():
            count = len(self._queues[stage])
            if stage.max_batch and not (only_full and stage.chunks and count < stage.max_batch):
                return self._start(stage, stage.max_batch)
        return False

    def _give_head_start(self, batch_size: int) -> bool:
        if self._started or not self._is_async or batch_size < 2 * HEAD_START:
            return False
        stage = next((x for x in self._oldest_first() if x.max_batch is None), None)
        if not (stage and stage.head_start and len(self._queues[stage]) >= HEAD_START):
            return False
        first = itertools.islice(self._queues[stage], HEAD_START)
        self._started[stage] = stage.head_start([x.item for x in first])
        return True

    def _launch_batch(self, size: int) -> bool:
        return any(self._start(x, size) for x in self._oldest_first() if x.max_batch is None)

    def _start(self, stage: Stage, most: int) -> bool:
        return self._run(stage, self._take(stage, most))

    def _take(self, stage: Stage, most: int) -> list[_Request]:
        queue = self._queues[stage]
        requests = [queue.popleft() for _ in range(min(most, len(queue)))]
        if not queue:
            del self._queues[stage]
        return requests

    def _run(self, stage: Stage, requests: list[_Request]) -> bool:
        launch = self._started.pop(stage, stage.launch)
        self._running.append((stage, requests, launch([x.item for x in requests])))
        return True

    def _wait(self) -> None:
        stage, requests, wait = self._running.popleft()
        while self._chores and stage.max_batch is None:
            self._chores.popleft()()
        for request, result in zip(requests, wait(), strict=True):
            request.result.set(result)


class TaskGroup:
    """Coroutines that fail together: once one raises one of `errors`, none is resumed."""

    def __init__(
        self,
        scheduler: Scheduler,
        errors: tuple[type[Exception], ...],
        on_error: Callable[[Any], None],
    ) -> None:
        self.scheduler, self._errors = scheduler, errors
        #: None once it is closed.
        self._on_error: Callable[[Any], None] | None = on_error

    def close(self) -> None:
        """Resume none of them again. It lets go of its owner, which then needs no collector."""
        self._on_error = None

    @property
    def is_closed(self) -> bool:
        return self._on_error is None

    def submit(self, stage: Stage, item: Any) -> Future[Any]:
        return self.scheduler.submit(stage, item, self)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """It runs at once, until it has to wait."""
        result: Future[T] = Future()
        self._resume(coroutine, result)
        return result

    def _resume(self, coroutine: Coroutine[Any, Any, T], result: Future[T]) -> None:
        if not (on_error := self._on_error):
            coroutine.close()
            return
        try:
            awaited = coroutine.send(None)
        except StopIteration as end:
            result.set(end.value)
        except self._errors as error:
            self.close()
            on_error(error)
        else:
            awaited._waiters += ((self, coroutine, result),)

    async def gather(self, coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
        """Their results. They run side by side, and so share batches."""
        return [await future for future in list(map(self.spawn, coroutines))]
