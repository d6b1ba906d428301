"""Storage in host memory, for the backends that run on the CPU."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from legato._util.errors import OutOfMemoryError
from legato.backends.common.device import Device
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.ops.core.dlpack import view_at
from legato.ops.core.storage import Storage

_CACHE_LINE = 64
# The first copy also maps the pages.
_TIMED_COPIES = 4
# For each device, the size of each storage that is alive.
_held: defaultdict[str, dict[int, int]] = defaultdict(dict)


def allocate(device_name: str, nbytes: int) -> HostArray:
    try:
        block = np.empty(nbytes + _CACHE_LINE, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes on {device_name}") from None
    skip = -block.ctypes.data % _CACHE_LINE
    return block[skip : skip + nbytes]


class HostStorage(Storage):
    __slots__ = ("_device_name", "_exported", "_ledger", "address", "memory")

    def __init__(self, device_name: str, nbytes: int, foreign: HostArray | None = None) -> None:
        self.memory = allocate(device_name, nbytes) if foreign is None else foreign
        self.address: int = self.memory.ctypes.data
        self.shared = self._exported = foreign is not None
        self._device_name = device_name
        if foreign is None:
            self._ledger = _held[device_name]
            self._ledger[id(self)] = nbytes

    def __del__(self) -> None:
        getattr(self, "_ledger", {}).pop(id(self), None)

    @property
    def device_name(self) -> str:
        return self._device_name

    @property
    def may_change(self) -> bool:
        return self._exported

    def view(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        return np.ndarray(shape, dtype, self.memory)

    def read_into(self, host: HostArray) -> None:
        np.copyto(host, self.view(host.shape, host.dtype))

    def export(self, stream: int | None) -> int:
        if not self._exported:
            self.shared = self._exported = True
            Storage.last_export = object()
        return self.address


class HostDevice(Device):
    #: The most threads that share a launch.
    threads = 1

    def upload(self, host: HostArray) -> HostStorage:
        storage = HostStorage(self.name, host.nbytes)
        storage.view(host.shape, host.dtype)[...] = host
        return storage

    def pinned_empty(self, type: TensorType) -> HostArray:
        return np.ndarray(type.static_shape, type.dtype, allocate("the host", int(type.nbytes)))

    def memory_stats(self) -> dict[str, int]:
        return {"array_bytes": sum(_held[self.name].copy().values())}

    def adopt(self, address: int, nbytes: int, owner: object) -> HostStorage:
        return HostStorage(self.name, nbytes, view_at(address, (nbytes,), "u1", owner))

    def time_copy(self, nbytes: int) -> float:
        source, target = allocate(self.name, nbytes), allocate(self.name, nbytes)
        source.fill(1)  # Pages that were never written are all one page.
        parts = np.array_split(target, self.threads), np.array_split(source, self.threads)
        seconds = []
        with ThreadPoolExecutor(self.threads) as pool:
            for _ in range(_TIMED_COPIES):
                start = time.perf_counter()
                list(pool.map(np.copyto, *parts))
                seconds.append(time.perf_counter() - start)
        return min(seconds)
