"""Knowing how far the compute stream has got, and which calls met a bad index on the way."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from legato.backends.cuda.driver.api import cu, ok
from legato.compiler.plan import fault_error
from legato.compiler.tasks import Origin
from legato.ir.source import Source, attributed_to

# With this many events outstanding, the finished ones are collected.
_POLL_AFTER = 32
_WORDS_PER_PAGE = 1024


def new_event() -> Any:
    return ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))


class Timeline:
    """Numbers the work queued on a stream. All but `drain` and `passed` need the device's lock.

    The event after a call is recorded only when the next is queued or someone asks, so a caller
    that waits for each result pays for none.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._marks: deque[tuple[int, Any]] = deque()
        self._spare: list[Any] = []
        self.queued = 0
        self.completed = 0

    def mark(self) -> None:
        """Call before queueing work, so that the end of the work before it can be seen."""
        if self.queued > self.completed and not (self._marks and self._marks[-1][0] == self.queued):
            event = self._spare.pop() if self._spare else new_event()
            ok(cu.cuEventRecord(event, self._stream))
            self._marks.append((self.queued, event))
            if len(self._marks) > _POLL_AFTER:
                self.poll()

    def advance(self) -> int:
        """Call after queueing work. Gives its ticket."""
        self.queued += 1
        return self.queued

    def poll(self) -> None:
        while self._marks:
            ticket, event = self._marks[0]
            if ticket > self.completed:
                status = cu.cuEventQuery(event)
                if status[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                    return
                ok(status)
                self.completed = ticket
            self._spare.append(self._marks.popleft()[1])

    def reached(self, ticket: int) -> bool:
        if ticket > self.completed:
            self.mark()
            self.poll()
        return ticket <= self.completed

    def drain(self) -> None:
        ticket = self.queued
        ok(cu.cuStreamSynchronize(self._stream))
        self.passed(ticket)

    def passed(self, ticket: int) -> None:
        # A race here can only leave `completed` too low, which is safe.
        self.completed = max(self.completed, ticket)


class FaultWord:
    """Pinned host memory in which one call's kernels note a bad index."""

    __slots__ = ("_retired", "address", "caller", "sites", "ticket")

    def __init__(
        self, address: int, sites: Mapping[int, Origin], retired: deque[tuple[int, int]]
    ) -> None:
        self.address, self.sites, self._retired = address, sites, retired
        self.ticket = 0
        self.caller: Source | None = None
        ctypes.c_int32.from_address(address).value = 0

    @property
    def site(self) -> int:
        return ctypes.c_int32.from_address(self.address).value

    def check(self) -> None:
        """Raise if the call, which must have finished, met a bad index."""
        if self.site:
            with attributed_to(self.caller):
                raise fault_error(self.sites[self.site])

    def __del__(self) -> None:
        self._retired.append((self.ticket, self.address))


class FaultWords:
    """Hands out fault words. Use it under the device's lock."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._fresh: list[int] = []
        self._retired: deque[tuple[int, int]] = deque()

    def take(self, sites: Mapping[int, Origin]) -> FaultWord:
        if self._retired and self._retired[0][0] <= self._timeline.completed:
            return FaultWord(self._retired.popleft()[1], sites, self._retired)
        if not self._fresh:
            page = int(ok(cu.cuMemHostAlloc(4 * _WORDS_PER_PAGE, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
            self._fresh = [page + 4 * n for n in range(_WORDS_PER_PAGE)]
        return FaultWord(self._fresh.pop(), sites, self._retired)

    def unresolved(self, words: Iterable[FaultWord]) -> tuple[FaultWord, ...]:
        """Those of `words` that a result computed from them must still answer for."""
        self._timeline.poll()
        completed = self._timeline.completed
        distinct = dict.fromkeys(words)
        failed = next((w for w in distinct if w.ticket <= completed and w.site), None)
        return (failed,) if failed else tuple(w for w in distinct if w.ticket > completed)
