"""Knowing how far the compute stream has got. Each piece of work has a sequence number, seqno."""

from collections import deque
from typing import Any

from legato.backends.cuda.driver.api import cu, new_event, ok

# With this many events outstanding, one query tells whether half of them can be used again.
_POLL_AFTER = 32
_NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY


def has_finished(answer: tuple[Any]) -> bool:
    """What the query of an event or a stream says."""
    if answer[0] == _NOT_READY:
        return False
    ok(answer)
    return True


class Timeline:
    """Numbers the work queued on a stream. All but `drain` and `passed` need the device's lock.

    The event after a call is recorded only when the next is queued or someone asks, so a caller
    that waits for each result pays for none.
    """

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self._marks: deque[tuple[int, Any]] = deque()
        self._spare: list[Any] = []
        self.queued = 0
        self.completed = 0
        #: No kernel that is queued from now on can start, even by PDL, before this is reached.
        self.serialized = 0

    def mark(self) -> None:
        """Call before queueing work, so that the end of the work before it can be seen."""
        marks, queued = self._marks, self.queued
        if queued > self.completed and not (marks and marks[-1][0] == queued):
            event = self._spare.pop() if self._spare else new_event()
            if (result := cu.cuEventRecord(event, self.stream))[0]:
                ok(result)
            marks.append((queued, event))
            if len(marks) > _POLL_AFTER:
                self._collect_older_half()

    def _collect_older_half(self) -> None:
        seqno, event = self._marks[_POLL_AFTER // 2]
        if seqno <= self.completed or has_finished(cu.cuEventQuery(event)):
            self.passed(seqno)
            self._spare += [self._marks.popleft()[1] for _ in range(_POLL_AFTER // 2 + 1)]

    def advance(self) -> int:
        """Call after queueing work. Gives its sequence number."""
        self.queued += 1
        return self.queued

    def poll(self) -> None:
        while self._marks:
            seqno, event = self._marks[0]
            if seqno > self.completed:
                if not has_finished(cu.cuEventQuery(event)):
                    return
                self.completed = seqno
            self._spare.append(self._marks.popleft()[1])

    def reached(self, seqno: int) -> bool:
        if seqno > self.completed:
            self.mark()
            self.poll()
        return seqno <= self.completed

    def event_after(self, seqno: int) -> Any:
        """An event that is not reached before `seqno` is, or None if that has been."""
        if self.reached(seqno):
            return None
        return next((event for marked, event in self._marks if marked >= seqno), None)

    def drain(self) -> None:
        """Wait for the stream, work with no sequence number too. Ctrl-C does not end this."""
        seqno = self.queued
        ok(cu.cuStreamSynchronize(self.stream))
        self.passed(seqno)

    def passed(self, seqno: int) -> None:
        # A race here can only leave `completed` too low, which is safe.
        self.completed = max(self.completed, seqno)
