"""Memory shared with other libraries, which is given up only after both sides' queued work."""

from collections import deque
from typing import Any

from legato.backends.cuda.driver.api import cu, new_event, ok
from legato.backends.cuda.driver.memory.pool import Pool
from legato.backends.cuda.driver.sync.timeline import Timeline

# DLPack's numbers for no ordering at all, the stream that None stands for, and each thread's own.
_NO_STREAM = -1
_LEGACY_STREAM = 1
_THREADS_STREAM = 2


class ExternalStreams:
    """Finalizers append to the two queues. Call the methods under the device's lock."""

    def __init__(self, context: Any, stream: Any, timeline: Timeline, pool: Pool) -> None:
        self._context, self._stream, self._timeline, self._pool = context, stream, timeline, pool
        self._event = new_event()
        # The last stream that took a call of ours, and that call's sequence number.
        self._entered = (_NO_STREAM, 0)
        #: (size, address, owner) of memory that was exported, and that neither side refers to any
        #: more. A block of our pool has no owner.
        self.returned: deque[tuple[int, int, object]] = deque()
        #: (last seqno that may use it, owner) for imported memory that we no longer refer to.
        self.finished: deque[tuple[int, object]] = deque()

    def hand_to(self, stream: int | None) -> None:
        """Make a consumer's stream wait for all that we have queued."""
        if stream != _NO_STREAM:
            ok(cu.cuEventRecord(self._event, self._stream))
            ok(cu.cuStreamWaitEvent(_LEGACY_STREAM if stream is None else stream, self._event, 0))

    def follow(self, stream: int | None) -> None:
        """Make our stream wait for all that a producer has queued on its own."""
        if stream != _NO_STREAM:
            ok(cu.cuEventRecord(self._event, _LEGACY_STREAM if stream is None else stream))
            ok(cu.cuStreamWaitEvent(self._stream, self._event, 0))

    def enter(self, stream: int | None) -> Any:
        """Another library's stream, ready to take a call of ours. `exit` must follow.

        A call on our own would start some microseconds later, and be seen to end later too.
        """
        if stream == _NO_STREAM:
            return self._stream
        number = _LEGACY_STREAM if stream is None else stream
        if number == _THREADS_STREAM or self._entered != (number, self._timeline.queued):
            self.hand_to(number)
        return number

    def exit(self, stream: int | None) -> int:
        """Make our stream, and so all our later work, wait for the call. Gives its seqno."""
        self._timeline.mark()
        self.follow(stream)
        seqno = self._timeline.advance()
        self._entered = _LEGACY_STREAM if stream is None else stream, seqno
        return seqno

    def settle(self) -> None:
        while self.finished and self._timeline.reached(self.finished[0][0]):
            self.finished.popleft()
        if count := len(self.returned):
            # The consumer may have work queued on any of its streams, so ours waits for them all.
            self._timeline.mark()
            ok(cu.cuCtxRecordEvent(self._context, self._event))
            ok(cu.cuStreamWaitEvent(self._stream, self._event, 0))
            seqno = self._timeline.advance()
            for _ in range(count):
                size, address, owner = self.returned.popleft()
                if owner is None:
                    self._pool.give_back(size, address)
                else:
                    self.finished.append((seqno, owner))
