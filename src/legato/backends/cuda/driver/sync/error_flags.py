"""Knowing which calls met a bad index, and stopping the loops of a call."""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from legato._util.errors import DeviceError
from legato._util.source import Source, attributed_to
from legato.backends.cuda.driver.api import cu, new_event, ok
from legato.backends.cuda.driver.sync.timeline import Timeline
from legato.compiler.fusion.tasks import Origin
from legato.compiler.plan import index_error

_FLAGS_PER_PAGE = 1024
_STOPPED = -1
_AS_A_NODE = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL.value


class ErrorFlag:
    """Pinned host memory in which one call's kernels note a bad index. Once set, loops end."""

    __slots__ = ("_retired", "address", "caller", "checks", "seqno", "spared")

    def __init__(
        self, address: int, checks: Mapping[int, Origin], retired: deque[tuple[int, int]]
    ) -> None:
        self.address, self.checks, self._retired = address, checks, retired
        self.seqno = 0
        self.caller: Source | None = None
        #: Whether donated arrays depend on the call, so that only a second Ctrl-C stops it.
        self.spared = False
        ctypes.c_int32.from_address(address).value = 0

    @property
    def check_id(self) -> int:
        return ctypes.c_int32.from_address(self.address).value

    def stop(self) -> None:
        if not self.check_id:
            ctypes.c_int32.from_address(self.address).value = _STOPPED

    def check(self) -> None:
        """Raise if the call, which must have finished, met a bad index or was stopped."""
        if self.check_id == _STOPPED:
            raise DeviceError("the array comes from a call that Ctrl-C stopped")
        if self.check_id:
            with attributed_to(self.caller):
                raise index_error(self.checks[self.check_id])

    def __del__(self) -> None:
        self._retired.append((self.seqno, self.address))


class Checkpoint:
    """An event after a call's last check of an index, so that the host need not wait for more."""

    def __init__(self, discard: Callable[[Any, Any], None]) -> None:
        self._event = new_event()
        weakref.finalize(self, discard, cu.cuEventDestroy, self._event)

    def record(self, stream: Any) -> None:
        # In a capture, a plain record would not become a node.
        flags = _AS_A_NODE if ok(cu.cuStreamIsCapturing(stream)) else 0
        ok(cu.cuEventRecordWithFlags(self._event, stream, flags))

    def wait(self) -> None:
        ok(cu.cuEventSynchronize(self._event))


class ErrorFlags:
    """Hands out error flags. Use it under the device's lock."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._fresh: list[int] = []
        self._retired: deque[tuple[int, int]] = deque()

    def take(self, checks: Mapping[int, Origin]) -> ErrorFlag:
        if self._retired and self._retired[0][0] <= self._timeline.completed:
            return ErrorFlag(self._retired.popleft()[1], checks, self._retired)
        if not self._fresh:
            page = int(ok(cu.cuMemHostAlloc(4 * _FLAGS_PER_PAGE, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
            self._fresh = [page + 4 * n for n in range(_FLAGS_PER_PAGE)]
        return ErrorFlag(self._fresh.pop(), checks, self._retired)

    def unresolved(self, flags: Iterable[ErrorFlag]) -> tuple[ErrorFlag, ...]:
        """Those of `flags` that a result computed from them must still answer for."""
        self._timeline.poll()
        completed = self._timeline.completed
        distinct = dict.fromkeys(flags)
        failed = next((w for w in distinct if w.seqno <= completed and w.check_id), None)
        return (failed,) if failed else tuple(w for w in distinct if w.seqno > completed)
