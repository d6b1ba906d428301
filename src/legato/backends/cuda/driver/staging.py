"""Moving host arrays to and from the device through a bounded pool of pinned slots."""

import ctypes
import queue
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.timeline import new_event
from legato.ir.dtypes import HostArray

# Larger slots cost fewer driver calls; smaller ones let filling and sending overlap sooner.
_SLOT_BYTES = 4 << 20
_SLOTS = 4
# The driver puts an upload up to this size into its command stream, which beats a slot.
_INLINE_BYTES = 64 << 10


class _Slot:
    def __init__(self) -> None:
        status, address = cu.cuMemHostAlloc(_SLOT_BYTES, 0)
        self.pinned = not status
        self.memory: HostArray = (
            np.ctypeslib.as_array((ctypes.c_uint8 * _SLOT_BYTES).from_address(int(address)))
            if self.pinned
            else np.empty(_SLOT_BYTES, np.uint8)
        )
        self.address = self.memory.ctypes.data
        #: Follows the last copy that used the slot.
        self.done = new_event()


class Staging:
    """Safe to use from any thread in which the device's context is current."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._slots: list[_Slot] = []
        # Least recently used first. None stands for a slot that is yet to be allocated.
        self._idle: queue.SimpleQueue[_Slot | None] = queue.SimpleQueue()
        for _ in range(_SLOTS):
            self._idle.put(None)

    def stats(self) -> dict[str, int]:
        pinned = sum(slot.pinned for slot in self._slots)
        return {
            "pinned_staging_bytes": pinned * _SLOT_BYTES,
            "pageable_staging_bytes": (len(self._slots) - pinned) * _SLOT_BYTES,
        }

    @contextmanager
    def _slot(self) -> Iterator[_Slot]:
        slot = self._idle.get()
        try:
            if slot is None:
                slot = _Slot()
                self._slots.append(slot)
            ok(cu.cuEventSynchronize(slot.done))
            yield slot
        finally:
            self._idle.put(slot)

    def upload(self, host: HostArray, address: int) -> None:
        """Queue a copy of `host`, which may change as soon as this returns."""
        if host.nbytes <= _INLINE_BYTES:
            # From a private copy, since the driver would read pinned memory later.
            ok(cu.cuMemcpyHtoDAsync(address, host.tobytes(), host.nbytes, self._stream))
            return
        data = np.ascontiguousarray(host).reshape(-1).view(np.uint8)
        for start in range(0, data.size, _SLOT_BYTES):
            chunk = data[start : start + _SLOT_BYTES]
            with self._slot() as slot:
                slot.memory[: chunk.size] = chunk
                ok(cu.cuMemcpyHtoDAsync(address + start, slot.address, chunk.size, self._stream))
                ok(cu.cuEventRecord(slot.done, self._stream))

    def download(self, address: int, host: HostArray) -> None:
        """Fill the dense array `host`, waiting for the work that is queued."""
        data = host.reshape(-1).view(np.uint8)
        for start in range(0, data.size, _SLOT_BYTES):
            chunk = data[start : start + _SLOT_BYTES]
            with self._slot() as slot:
                ok(cu.cuMemcpyDtoHAsync(slot.address, address + start, chunk.size, self._stream))
                ok(cu.cuEventRecord(slot.done, self._stream))
                ok(cu.cuEventSynchronize(slot.done))
                chunk[:] = slot.memory[: chunk.size]
