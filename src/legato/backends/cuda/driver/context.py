"""The driver's resources for one GPU."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.cublas import WORKSPACE_BYTES, Cublas
from legato.backends.cuda.driver.loans import Loans
from legato.backends.cuda.driver.memory import Arena, Pool, block_size
from legato.backends.cuda.driver.staging import Staging
from legato.backends.cuda.driver.timeline import FaultWords, Timeline
from legato.backends.cuda.nvrtc import Nvrtc
from legato.backends.cuda.probe import Gpu
from legato.compiler.cache import compile_all
from legato.ir.errors import CompileError, DeviceError

FORKED = (
    "a forked process cannot use the GPU once its parent has; "
    'start it with multiprocessing\'s "spawn" method'
)


def _new_stream() -> Any:
    return ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


class Context:
    """The GPU's primary context, which other libraries share, with one compute stream."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.name = f"cuda:{gpu.ordinal}"
        if cu.cuInit(0)[0] == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
            raise DeviceError(FORKED)
        self.handle = ok(cu.cuDevicePrimaryCtxRetain(ok(cu.cuDeviceGet(gpu.ordinal))))
        ok(cu.cuCtxSetCurrent(self.handle))
        #: Held while a call is queued, not while it runs.
        self.lock = threading.Lock()
        self.stream = _new_stream()
        self.timeline = Timeline(self.stream)
        self.fault_words = FaultWords(self.timeline)
        self.pool = Pool()
        self.arena = Arena(gpu.ordinal, self.pool)
        self.loans = Loans(self.handle, self.stream, self.timeline, self.pool)
        self.staging = Staging(self.stream)
        #: Driver calls that finalizers have put off, since one may run in the middle of a capture.
        self.garbage: deque[tuple[Callable[[Any], Any], Any]] = deque()
        self._capture_streams: list[Any] = []
        self._modules: dict[str, Any] = {}
        self._forked = False
        os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        self._forked = True

    def enter(self) -> None:
        """Make the context current in this thread. Comes before any other use, the lock's too."""
        if self._forked:
            raise DeviceError(FORKED)
        ok(cu.cuCtxSetCurrent(self.handle))

    def collect(self) -> None:
        while self.garbage:
            destroy, handle = self.garbage.popleft()
            ok(destroy(handle))

    @functools.cached_property
    def cublas(self) -> Cublas:
        return Cublas(self.pool.take(block_size(WORKSPACE_BYTES)))

    def capture_stream(self, depth: int) -> Any:
        """A private stream for capturing a graph that is nested `depth` deep."""
        while len(self._capture_streams) <= depth:
            self._capture_streams.append(_new_stream())
        return self._capture_streams[depth]

    def load(self, sources: Iterable[str]) -> None:
        """Compile and load those of `sources` that are new. Does not need the lock."""
        self.enter()
        missing = [source for source in sources if source not in self._modules]
        for source, cubin in compile_all(Nvrtc(self.gpu.arch), missing).items() if missing else ():
            self._modules[source] = ok(cu.cuModuleLoadData(cubin))

    def function(self, source: str, name: str) -> Any:
        found = cu.cuModuleGetFunction(self._modules[source], name.encode())
        if found[0] == cu.CUresult.CUDA_ERROR_NOT_FOUND:
            raise CompileError(f'the source has no kernel {name}; declare it extern "C" __global__')
        return ok(found)
