"""Copying between host arrays and the device, on a stream for each direction.

Pinned arrays cross as they are. Others cross in pieces through pinned slots, which several threads
fill or empty. The two streams never wait for the compute stream: callers see to it that the device
memory is not in use. So every wait here is short.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from legato._util.threads import ThreadPool, core_count
from legato.backends.cuda.driver.api import cu, new_event, new_stream, ok
from legato.backends.cuda.driver.memory.pinned import PinnedPool, is_pinned
from legato.ir.dtypes import HostArray

#: The driver stages a copy of up to this size itself, which beats a slot.
SMALL_BYTES = 64 << 10
# Larger slots cost fewer driver calls; smaller ones let filling and sending overlap sooner.
_SLOT_BYTES = 4 << 20
# One thread copies at a fraction of the link's rate.
_MAX_THREADS = 8


class _Slot:
    def __init__(self, memory: HostArray) -> None:
        self.memory, self.address = memory, memory.ctypes.data
        #: Follows the last copy that used the slot.
        self.done = new_event()

    def like(self, piece: HostArray) -> HostArray:
        return np.ndarray(piece.shape, piece.dtype, self.memory)


class _Flight:
    """A copy to or from a pinned array."""

    def __init__(self, spare: deque[Any]) -> None:
        self._spare = spare
        try:
            self.event = spare.pop()
        except IndexError:
            self.event = new_event()

    def __del__(self) -> None:
        self._spare.append(self.event)


class Staging:
    """Safe to use from any thread in which the context is current, without the device's lock.

    Each copy gives a function that waits until the host array is free.
    """

    def __init__(self, pool: PinnedPool, enter: Callable[[], None]) -> None:
        self._pool = pool
        self.up, self._down = new_stream(), new_stream()
        self._threads = ThreadPool(min(core_count(), _MAX_THREADS), enter)
        # Each thread fills one slot while another crosses.
        self._max_slots = 2 * self._threads.size
        self._permits = threading.Semaphore(self._max_slots)
        self._slots: list[_Slot] = []
        #: The least recently used first.
        self._idle: deque[_Slot] = deque()
        self._choosing = threading.Lock()
        #: What the device may still be using, for each copy.
        self._in_flight: dict[_Flight, object] = {}
        self._spare_events: deque[Any] = deque()

    def upload(self, host: HostArray, address: int) -> Callable[[], None]:
        """Queue on the stream `up` a copy of `host` to `address`."""
        if is_pinned(host):
            ok(cu.cuMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, self.up))
            return self._flight(self.up, host)
        self._threads.each(self._send, _pieces(host, address))
        return landed

    def download(self, address: int, host: HostArray, owner: object = None) -> Callable[[], None]:
        """Start to fill `host`. The memory at `address` stays valid while `owner` lives."""
        if host.nbytes <= SMALL_BYTES and host.flags.c_contiguous:
            ok(cu.cuMemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, self._down))
            ok(cu.cuStreamSynchronize(self._down))
        elif is_pinned(host):
            ok(cu.cuMemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, self._down))
            return self._flight(self._down, (host, owner))
        else:
            self._threads.each(self._fetch, _pieces(host, address))
        return landed

    def _flight(self, stream: Any, held: object) -> Callable[[], None]:
        self.settle()
        flight = _Flight(self._spare_events)
        ok(cu.cuEventRecord(flight.event, stream))
        self._in_flight[flight] = held

        def wait() -> None:
            ok(cu.cuEventSynchronize(flight.event))
            self._in_flight.pop(flight, None)

        return wait

    def settle(self) -> None:
        """Let go of the arrays of finished copies that no one waited for."""
        for flight in self._in_flight.copy():
            if not cu.cuEventQuery(flight.event)[0]:
                self._in_flight.pop(flight, None)

    def _send(self, part: tuple[HostArray, int]) -> None:
        piece, address = part
        with self._slot() as slot:
            np.copyto(slot.like(piece), piece)
            ok(cu.cuMemcpyHtoDAsync(address, slot.address, piece.nbytes, self.up))
            ok(cu.cuEventRecord(slot.done, self.up))

    def _fetch(self, part: tuple[HostArray, int]) -> None:
        piece, address = part
        with self._slot() as slot:
            ok(cu.cuMemcpyDtoHAsync(slot.address, address, piece.nbytes, self._down))
            ok(cu.cuEventRecord(slot.done, self._down))
            ok(cu.cuEventSynchronize(slot.done))
            np.copyto(piece, slot.like(piece))

    @contextmanager
    def _slot(self) -> Iterator[_Slot]:
        with self._permits:
            with self._choosing:
                free = self._idle and not cu.cuEventQuery(self._idle[0].done)[0]
                if free or (self._idle and len(self._slots) >= self._max_slots):
                    slot = self._idle.popleft()
                else:
                    slot = _Slot(self._pool.take(_SLOT_BYTES, "staging"))
                    self._slots.append(slot)
            try:
                ok(cu.cuEventSynchronize(slot.done))
                yield slot
            except BaseException:
                # A copy may have been queued with no event after it.
                for stream in (self.up, self._down):
                    cu.cuStreamSynchronize(stream)
                raise
            finally:
                self._idle.append(slot)


def landed() -> None:
    """Stands for the wait for a copy that needs none."""


def _pieces(host: HostArray, address: int) -> Iterator[tuple[HostArray, int]]:
    """Views of `host` that each fit a slot, with where each lies in a dense copy at `address`."""
    if host.nbytes <= _SLOT_BYTES:
        yield host, address
        return
    rows = host.reshape(-1) if host.flags.c_contiguous else host
    row_bytes = host.nbytes // len(rows)
    step = _SLOT_BYTES // row_bytes
    for start in range(0, len(rows), max(step, 1)):
        part = rows[start : start + step] if step else rows[start]
        yield from _pieces(part, address + start * row_bytes)
