"""Device memory: a caching pool for arrays, and the growing arena for intermediates."""

import gc
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from legato.backends.cuda.driver.api import cu, ok
from legato.ir.errors import OutOfMemoryError

T = TypeVar("T")

_SMALLEST_BLOCK = 512
# Block sizes between two powers of two. More waste less memory; fewer are reused more often.
_STEPS_PER_DOUBLING = 8


def block_size(nbytes: int) -> int:
    step = max((1 << nbytes.bit_length()) // (2 * _STEPS_PER_DOUBLING), _SMALLEST_BLOCK)
    return max(-(-nbytes // step), 1) * step


class Pool:
    """Keeps freed blocks for reuse. That is safe at once, as all work is on one stream."""

    def __init__(self) -> None:
        #: Addresses by block size. Finalizers append to these lists, and do nothing else.
        self.free: defaultdict[int, list[int]] = defaultdict(list)
        self.reserved = 0

    @property
    def cached(self) -> int:
        return sum(size * len(blocks) for size, blocks in list(self.free.items()))

    def take(self, size: int) -> int:
        """The address of a block. `size` comes from `block_size`."""
        blocks = self.free[size]
        if blocks:
            return blocks.pop()
        address = int(self.make_room_for(size, lambda: ok(cu.cuMemAlloc(size))))
        self.reserved += size
        return address

    def make_room_for(self, nbytes: int, allocate: Callable[[], T]) -> T:
        """`allocate()`, tried again with every cached block given back if memory is short."""
        try:
            return allocate()
        except OutOfMemoryError:
            gc.collect()
            ok(cu.cuCtxSynchronize())
        for size, blocks in list(self.free.items()):
            while blocks:
                ok(cu.cuMemFree(blocks.pop()))
                self.reserved -= size
        try:
            return allocate()
        except OutOfMemoryError:
            raise self.shortage(nbytes) from None

    def shortage(self, nbytes: int) -> OutOfMemoryError:
        free, total = ok(cu.cuMemGetInfo())
        return OutOfMemoryError(
            f"the GPU cannot provide {nbytes:,} bytes: {free:,} of {total:,} are free, "
            f"and arrays hold {self.reserved - self.cached:,}"
        )


class Arena:
    """An address range that gains pages but never moves, so captured graphs stay valid."""

    def __init__(self, ordinal: int, pool: Pool) -> None:
        self._pool = pool
        self._kind = cu.CUmemAllocationProp()
        self._kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = ordinal
        minimum = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page: int = ok(cu.cuMemGetAllocationGranularity(self._kind, minimum))
        self._limit = self._whole_pages(ok(cu.cuMemGetInfo())[1])
        self.address = int(ok(cu.cuMemAddressReserve(self._limit, 0, 0, 0)))
        self.mapped = 0

    def _whole_pages(self, nbytes: int) -> int:
        return -(-nbytes // self._page) * self._page

    def reserve(self, nbytes: int) -> None:
        if nbytes <= self.mapped:
            return
        if nbytes > self._limit:
            raise self._pool.shortage(nbytes)
        start, size = self.address + self.mapped, self._whole_pages(nbytes) - self.mapped
        pages = self._pool.make_room_for(size, lambda: ok(cu.cuMemCreate(size, self._kind, 0)))
        try:
            ok(cu.cuMemMap(start, size, 0, pages, 0))
        finally:
            ok(cu.cuMemRelease(pages))  # The mapping keeps them.
        access = cu.CUmemAccessDesc()
        access.location = self._kind.location
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        ok(cu.cuMemSetAccess(start, size, [access], 1))
        self.mapped += size
