"""Arrays on the GPU."""

from collections.abc import Callable

from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.sync.error_flags import ErrorFlag
from legato.ir.dtypes import HostArray
from legato.ops.core.storage import Storage


class CudaStorage(Storage):
    """A block of the pool."""

    __slots__ = ("_exported", "_size", "address", "context", "error_flags", "seqno")

    def __init__(self, context: Context, size: int, address: int) -> None:
        self.context, self.address, self._size = context, address, size
        self.shared = self._exported = False
        #: The work on the timeline that last wrote it.
        self.seqno = 0
        #: The error flags of the calls that its values came through.
        self.error_flags: tuple[ErrorFlag, ...] = ()

    @classmethod
    def new(cls, context: Context, size: int) -> "CudaStorage":
        """For work on the compute stream. Call it under the device's lock."""
        if context.external_streams.returned or context.external_streams.finished:
            context.external_streams.settle()
        return cls(context, size, context.pool.take(size))

    def __del__(self) -> None:
        if self._exported:
            self.context.external_streams.returned.append((self._size, self.address, None))
        else:
            self.context.pool.give_back(self._size, self.address)

    @property
    def device_name(self) -> str:
        return self.context.name

    @property
    def may_change(self) -> bool:
        return self._exported

    def is_ready(self) -> bool:
        self.context.enter()
        with self.context.lock:
            return self.context.timeline.reached(self.seqno)

    def read_into(self, host: HostArray) -> None:
        self.start_reading(host)()

    def start_reading(self, host: HostArray) -> Callable[[], None]:
        """Wait for the elements, and start to copy them. Gives the wait for that."""
        self.context.enter()
        self.context.waiter.wait(self.seqno)
        self.check_errors()
        return self.context.staging.download(self.address, host, self)

    def export(self, stream: int | None) -> int:
        self.check_errors()
        if not self._exported:
            self.shared = self._exported = True
            Storage.last_export = object()
        self.context.enter()
        with self.context.lock:
            self.context.external_streams.hand_to(stream)
        return self.address

    def check_errors(self) -> None:
        """Raise if a call that it came through met a bad index. Waits for those calls."""
        for flag in self.error_flags:
            if flag.seqno > self.context.timeline.completed:
                self.context.enter()
                self.context.waiter.wait(flag.seqno)
            flag.check()


class ForeignStorage(CudaStorage):
    """Another library's memory, which lives as long as `owner`."""

    __slots__ = ("_owner",)

    def __init__(self, context: Context, address: int, owner: object) -> None:
        super().__init__(context, 0, address)
        self.shared, self._owner = True, owner

    @property
    def may_change(self) -> bool:
        return True

    def __del__(self) -> None:
        if self._exported:
            self.context.external_streams.returned.append((0, self.address, self._owner))
        else:
            self.context.external_streams.finished.append(
                (self.context.timeline.queued, self._owner)
            )
