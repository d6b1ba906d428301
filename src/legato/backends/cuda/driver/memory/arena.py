"""The device memory for a call's intermediates, which all programs share."""

from abc import ABC, abstractmethod
from typing import Any

from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.memory.pool import Pool, block_size

_HAS_VIRTUAL_MEMORY = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
_MIN_GRANULARITY = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM


class Arena(ABC):
    """Nothing in it outlives a call. Use it under the device's lock."""

    #: Where it starts. Only `reserve` may move it while it is in use.
    address = 0
    #: The bytes that it holds.
    mapped = 0

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._limit: int = ok(cu.cuMemGetInfo())[1]
        self._needed = 0
        pool.reliefs.append(self._shrink)

    def reserve(self, nbytes: int) -> None:
        """Hold `nbytes` until the next call of this."""
        if nbytes > self.mapped:
            self._needed = 0
            if nbytes > self._limit:
                raise self._pool.shortage(nbytes)
            self._pool.make_room_for(nbytes, lambda: self._grow(nbytes))
        self._needed = nbytes

    @abstractmethod
    def _grow(self, nbytes: int) -> None: ...

    @abstractmethod
    def _shrink(self) -> None:
        """Give back what is not needed. The device is idle."""


class VirtualArena(Arena):
    """An address range that gains and loses pages but never moves, so graphs stay valid."""

    def __init__(self, ordinal: int, pool: Pool) -> None:
        super().__init__(pool)
        self._kind = _device_memory(ordinal)
        self._page: int = ok(cu.cuMemGetAllocationGranularity(self._kind, _MIN_GRANULARITY))
        self.address = int(ok(cu.cuMemAddressReserve(self._whole_pages(self._limit), 0, 0, 0)))
        self._parts: list[int] = []

    def _whole_pages(self, nbytes: int) -> int:
        return -(-nbytes // self._page) * self._page

    def _shrink(self) -> None:
        while self.mapped > self._whole_pages(self._needed):
            self.mapped -= self._parts[-1]
            ok(cu.cuMemUnmap(self.address + self.mapped, self._parts.pop()))
        if self._needed > self.mapped:
            self._grow(self._needed)

    def _grow(self, nbytes: int) -> None:
        start, size = self.address + self.mapped, self._whole_pages(nbytes) - self.mapped
        pages = ok(cu.cuMemCreate(size, self._kind, 0))
        access = cu.CUmemAccessDesc()
        access.location = self._kind.location
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        try:
            ok(cu.cuMemMap(start, size, 0, pages, 0))
            ok(cu.cuMemSetAccess(start, size, [access], 1))
        except BaseException:
            cu.cuMemUnmap(start, size)
            raise
        else:
            self._parts.append(size)
            self.mapped += size
        finally:
            ok(cu.cuMemRelease(pages))  # The mapping keeps them.


class PlainArena(Arena):
    """One ordinary allocation, for a GPU without the virtual memory API. It moves when it grows,
    and a program then captures its graphs again.
    """

    def _grow(self, nbytes: int) -> None:
        ok(cu.cuCtxSynchronize())
        self._shrink()
        size = block_size(nbytes)
        self.address, self.mapped = int(ok(cu.cuMemAlloc(size))), size

    def _shrink(self) -> None:
        if self.mapped and not self._needed:
            self.mapped = 0
            ok(cu.cuMemFree(self.address))


def _device_memory(ordinal: int) -> Any:
    kind = cu.CUmemAllocationProp()
    kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    kind.location.id = ordinal
    return kind


def has_virtual_memory(ordinal: int) -> bool:
    """A vGPU can report the attribute of its card and still refuse the calls, so they are tried."""
    if not ok(cu.cuDeviceGetAttribute(_HAS_VIRTUAL_MEMORY, ok(cu.cuDeviceGet(ordinal)))):
        return False
    kind = _device_memory(ordinal)
    status, page = cu.cuMemGetAllocationGranularity(kind, _MIN_GRANULARITY)
    if not status:
        status, address = cu.cuMemAddressReserve(page, 0, 0, 0)
    if not status:
        ok(cu.cuMemAddressFree(address, page))
        status, pages = cu.cuMemCreate(page, kind, 0)
    if not status:
        ok(cu.cuMemRelease(pages))
    return bool(status != cu.CUresult.CUDA_ERROR_NOT_SUPPORTED)
