"""A caching pool of device memory for arrays."""

import gc
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from legato._util.errors import OutOfMemoryError
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.sync.timeline import Timeline

T = TypeVar("T")

_MIN_BLOCK = 512
# Block sizes between two powers of two. More waste less memory; fewer are reused more often.
_STEPS_PER_DOUBLING = 8
# The fraction of the device's memory that freed blocks may keep from other libraries.
_CACHED_FRACTION = 1 / 8
# An upload takes a new block rather than wait for a busy one, until this many bytes of them are.
_UPLOADED_AHEAD = 64 << 20


def block_size(nbytes: int) -> int:
    if nbytes <= _MIN_BLOCK:
        return _MIN_BLOCK
    step = max((1 << nbytes.bit_length()) // (2 * _STEPS_PER_DOUBLING), _MIN_BLOCK)
    return max(-(-nbytes // step), 1) * step


class Pool:
    """Keeps freed blocks for reuse. Use it under the device's lock, but for `give_back`."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        #: By size: the last seqno that may use each block, and its address. The oldest is first.
        self._free: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self.reserved = 0
        self.max_cached = int(ok(cu.cuMemGetInfo())[1] * _CACHED_FRACTION)
        #: What else gives memory back when it runs short. The device is idle when these are called.
        self.reliefs: list[Callable[[], None]] = []

    @property
    def cached(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._free.copy().items())

    def give_back(self, size: int, address: int) -> None:
        self._free[size].append((self._timeline.queued, address))

    def take(self, size: int) -> int:
        """The address of a block for work on the compute stream. `size` comes from `block_size`."""
        blocks = self._free[size]
        return blocks.pop()[1] if blocks else self._allocate(size)

    def take_for_upload(self, size: int) -> tuple[int, int]:
        """A seqno, and the address of a block that another stream may write once it is reached."""
        blocks = self._free[size]
        if blocks:
            self._timeline.reached(blocks[-1][0])
        for n in reversed(range(len(blocks))):
            if blocks[n][0] <= self._timeline.completed:
                return blocks.pop(n)
        # Waiting leaves the device idle, unless the oldest block is free before some later work.
        if len(blocks) * size >= _UPLOADED_AHEAD and blocks[0][0] < blocks[-1][0]:
            return blocks.pop(0)
        return 0, self._allocate(size)

    def _allocate(self, size: int) -> int:
        self.trim()
        address = int(self.make_room_for(size, lambda: ok(cu.cuMemAlloc(size))))
        self.reserved += size
        return address

    def trim(self) -> None:
        """Give the driver the oldest blocks that are beyond the limit and not in use."""
        if self.reserved <= self.max_cached or (excess := self.cached - self.max_cached) <= 0:
            return
        self._timeline.reached(self._timeline.queued)
        ages = ((seqno, size) for size, blocks in self._free.copy().items() for seqno, _ in blocks)
        for seqno, size in sorted(ages):
            if excess > 0 and seqno <= self._timeline.completed:
                self._release(size)
                excess -= size

    def _release(self, size: int) -> None:
        address = self._free[size].pop(0)[1]
        self.reserved -= size
        ok(cu.cuMemFree(address))

    def make_room_for(self, nbytes: int | None, allocate: Callable[[], T]) -> T:
        """`allocate()`, tried again with all that is only cached given back if memory is short."""
        try:
            return allocate()
        except OutOfMemoryError:
            gc.collect()
            ok(cu.cuCtxSynchronize())
        self._timeline.passed(self._timeline.queued)
        for relieve in self.reliefs:
            relieve()
        # Blocks that finalizers add meanwhile are idle too, as the lock is held.
        for size, blocks in self._free.copy().items():
            while blocks:
                self._release(size)
        try:
            return allocate()
        except OutOfMemoryError:
            raise self.shortage(nbytes) from None

    def shortage(self, nbytes: int | None) -> OutOfMemoryError:
        free, total = ok(cu.cuMemGetInfo())
        wanted = "memory for a program" if nbytes is None else f"{nbytes:,} bytes"
        return OutOfMemoryError(
            f"the GPU cannot provide {wanted}: {free:,} of {total:,} are free, "
            f"and arrays hold {self.reserved - self.cached:,}"
        )
