"""Arrays on the GPU."""

import numpy as np

from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.timeline import FaultWord
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.ops.storage import Storage


class CudaStorage(Storage):
    """A block of the pool. Make one under the device's lock."""

    __slots__ = ("_lent", "_size", "address", "context", "faults", "ticket")

    def __init__(self, context: Context, size: int) -> None:
        self._size = 0
        self._lent = False
        if context.loans.returned or context.loans.finished:
            context.loans.settle()
        self.address = context.pool.take(size)
        self._size = size
        self.context = context
        self.shared = False
        #: The work on the timeline that last wrote it.
        self.ticket = 0
        #: The fault words of the calls that its values came through.
        self.faults: tuple[FaultWord, ...] = ()

    def __del__(self) -> None:
        if self._size and self._lent:
            self.context.loans.returned.append((self._size, self.address, None))
        elif self._size:
            self.context.pool.free[self._size].append(self.address)

    @property
    def device_name(self) -> str:
        return self.context.name

    @property
    def may_change(self) -> bool:
        return self._lent

    def is_ready(self) -> bool:
        self.context.enter()
        with self.context.lock:
            return self.context.timeline.reached(self.ticket)

    def read(self, type: TensorType) -> HostArray:
        host = np.empty(type.static_shape, type.dtype)
        self.context.enter()
        self.context.staging.download(self.address, host)
        if host.size:
            self.context.timeline.passed(self.ticket)
        self.check_faults()
        return host

    def lend(self, stream: int | None) -> int:
        self.check_faults()
        if not self._lent:
            self.shared = self._lent = True
            Storage.last_loan = object()
        self.context.enter()
        with self.context.lock:
            self.context.loans.hand_to(stream)
        return self.address

    def check_faults(self) -> None:
        """Raise if a call that it came through met a bad index. Waits for those calls."""
        if any(word.ticket > self.context.timeline.completed for word in self.faults):
            self.context.enter()
            self.context.timeline.drain()
        for word in self.faults:
            word.check()


class ForeignStorage(CudaStorage):
    """Another library's memory, which lives as long as `owner`."""

    __slots__ = ("_owner",)

    def __init__(self, context: Context, address: int, owner: object) -> None:
        self.context, self.address, self._owner = context, address, owner
        self.shared, self.ticket, self.faults, self._lent = True, 0, (), False

    @property
    def may_change(self) -> bool:
        return True

    def __del__(self) -> None:
        if self._lent:
            self.context.loans.returned.append((0, self.address, self._owner))
        else:
            self.context.loans.finished.append((self.context.timeline.queued, self._owner))
