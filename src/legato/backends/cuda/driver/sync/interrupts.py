"""Waiting for the compute stream in a way that Ctrl-C can end.

Python cannot interrupt a wait in the driver. So the main thread, which alone gets signals, polls.
"""

import threading
import time
from collections import deque

from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.sync.error_flags import ErrorFlag
from legato.backends.cuda.driver.sync.timeline import Timeline, has_finished

# A poll spins for this many seconds, which keeps the core warm for what follows a short wait. Then
# it naps for a fraction of the time that it has waited.
_SPIN = 20e-3
_NAP_FRACTION = 1 / 200
_MAX_NAP = 1e-3
# Ctrl-C stops loops only if one call has held the device for this many seconds. A quicker one is
# left to finish, since its results may be all that the user has of a long run.
_STUCK = 1.0


class Waiter:
    def __init__(self, timeline: Timeline, lock: threading.Lock) -> None:
        self._timeline, self._lock = timeline, lock
        self._looping: deque[ErrorFlag] = deque()
        #: The seqno that the device had reached when it was last seen to move, and when that was.
        self._progress = (-1, 0.0)

    def watch(self, flag: ErrorFlag) -> None:
        """Note a call with loops that this thread is queueing, under the device's lock."""
        while self._looping and self._looping[0].seqno <= self._timeline.completed:
            self._looping.popleft()
        if _is_main_thread():
            self._looping.append(flag)

    def wait(self, seqno: int) -> None:
        """Return once `seqno` is reached. Do not hold the device's lock."""
        if seqno <= self._timeline.completed:
            return
        if _is_main_thread():
            try:
                self._poll(seqno)
            except KeyboardInterrupt as interrupt:
                interrupt.add_note(self._stop_loops())
                raise
        else:
            with self._lock:
                event = self._timeline.event_after(seqno)
            if event is not None:
                ok(cu.cuEventSynchronize(event))
        self._timeline.passed(seqno)

    def _poll(self, seqno: int) -> None:
        timeline, start = self._timeline, time.perf_counter()
        # While nothing is queued behind it, the stream says as much as an event would.
        while seqno == timeline.queued and time.perf_counter() - start < _SPIN:
            if has_finished(cu.cuStreamQuery(timeline.stream)):
                return
        while True:
            with self._lock:
                if timeline.reached(seqno):
                    return
            now = time.perf_counter()
            if self._progress[0] != timeline.completed:
                self._progress = timeline.completed, now
            if now - start > _SPIN:
                time.sleep(min((now - start) * _NAP_FRACTION, _MAX_NAP))

    def _stop_loops(self) -> str:
        """Gives what the user should know."""
        reached, since = self._progress
        with self._lock:
            self._timeline.poll()
            calls = [call for call in self._looping if call.seqno > self._timeline.completed]
            stuck = reached == self._timeline.completed and time.perf_counter() - since > _STUCK
            if calls and stuck and not any(call.spared for call in calls):
                for call in calls:
                    call.stop()
                return "legato has stopped the loops on the GPU, whose results cannot be read"
            for call in calls if stuck else ():
                call.spared = False
        cure = "; to stop its loops, interrupt another wait for it" * bool(calls)
        return f"The GPU goes on with the work that legato has queued{cure}"


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
