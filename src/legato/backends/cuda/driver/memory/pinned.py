"""A bounded pool of page-locked host memory, which the GPU reads and writes by itself."""

import os
import threading
from collections import Counter, deque

from legato.backends.common.host_storage import allocate
from legato.backends.common.settings import limit_in_bytes
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.memory.pool import block_size
from legato.ir.dtypes import HostArray
from legato.ops.core.dlpack import view_at

# Unless the user says otherwise, this fraction of the machine's memory may be pinned.
_FRACTION_OF_MEMORY = 1 / 4
# Pinning takes longer than several copies, so freed blocks of up to this total are kept.
_MAX_CACHED = 1 << 30
_MEMORY_TYPE = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE


def is_pinned(host: HostArray) -> bool:
    """Whether `host` is dense, and pinned by us or by another library."""
    first = host.ctypes.data
    return host.flags.c_contiguous and not any(
        cu.cuPointerGetAttribute(_MEMORY_TYPE, end)[0] for end in (first, first + host.nbytes - 1)
    )


class _Lease:
    """Lives as long as any NumPy array over its block."""

    def __init__(self, pool: "PinnedPool", purpose: str, size: int, block: int | HostArray) -> None:
        self._pool, self._size, self._block = pool, size, block
        kind = "pinned" if isinstance(block, int) else "pageable"
        pool.leased[id(self)] = f"{kind}_{purpose}_bytes", size

    def __del__(self) -> None:
        del self._pool.leased[id(self)]
        if isinstance(self._block, int):
            self._pool.free.append((self._size, self._block))


class PinnedPool:
    """Whoever has the GPU use an array of this pool must hold the array until it has finished."""

    def __init__(self, lock: threading.Lock) -> None:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._limit = limit_in_bytes("LEGATO_PINNED_MIB", int(memory * _FRACTION_OF_MEMORY))
        self._lock = lock
        self._pinned = 0
        #: (size, address), the oldest first. Finalizers append to it.
        self.free: deque[tuple[int, int]] = deque()
        self.leased: dict[int, tuple[str, int]] = {}

    def stats(self) -> Counter[str]:
        totals = Counter(pinned_cached_bytes=self._cached)
        for name, size in self.leased.copy().values():
            totals[name] += size
        return totals

    def take(self, nbytes: int, purpose: str) -> HostArray:
        """Bytes that are pinned unless the limit or the system forbids it."""
        size = block_size(nbytes)
        with self._lock:
            pinned = self._reuse(size) or self._pin(size)
            if self.is_large:
                self.trim()
        block = pinned or allocate("the host", size)
        address = block if isinstance(block, int) else block.ctypes.data
        return view_at(address, (nbytes,), "u1", _Lease(self, purpose, size, block))

    def _reuse(self, size: int) -> int | None:
        for block in reversed(self.free.copy()):
            if block[0] == size:
                self.free.remove(block)
                return block[1]
        return None

    def _pin(self, size: int) -> int | None:
        room = self._limit - (self._pinned - self._cached) - size
        for kept in (room, 0) if room >= 0 else ():
            self.trim(kept)
            status, address = cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE)
            if not status:
                self._pinned += size
                return int(address)
        return None

    @property
    def _cached(self) -> int:
        return sum(size for size, _ in self.free.copy())

    @property
    def is_large(self) -> bool:
        return self._pinned > _MAX_CACHED

    def trim(self, kept: int = _MAX_CACHED) -> None:
        """Unpin the oldest freed blocks, but for `kept` bytes. Call it under the device's lock."""
        excess = self._cached - min(kept, _MAX_CACHED)
        while excess > 0:
            size, address = self.free.popleft()
            self._pinned, excess = self._pinned - size, excess - size
            ok(cu.cuMemFreeHost(address))
