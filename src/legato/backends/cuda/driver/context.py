"""The driver's resources for one GPU."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from legato._util.errors import CompileError, DeviceError
from legato.backends.common.module_cache import Module, Modules
from legato.backends.cuda.driver.api import cu, new_event, new_stream, ok
from legato.backends.cuda.driver.cublas import WORKSPACE_BYTES, Cublas
from legato.backends.cuda.driver.memory.arena import PlainArena, VirtualArena, has_virtual_memory
from legato.backends.cuda.driver.memory.pinned import PinnedPool
from legato.backends.cuda.driver.memory.pool import Pool, block_size
from legato.backends.cuda.driver.memory.staging import Staging
from legato.backends.cuda.driver.sync.error_flags import ErrorFlags
from legato.backends.cuda.driver.sync.external_streams import ExternalStreams
from legato.backends.cuda.driver.sync.interrupts import Waiter
from legato.backends.cuda.driver.sync.timeline import Timeline
from legato.backends.cuda.nvrtc import Nvrtc
from legato.backends.cuda.probe import Gpu
from legato.backends.cuda.target import Target

FORKED = (
    "a forked process cannot use the GPU once its parent has; "
    'start it with multiprocessing\'s "spawn" method'
)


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
        self.stream = new_stream()
        self.timeline = Timeline(self.stream)
        self.waiter = Waiter(self.timeline, self.lock)
        self.error_flags = ErrorFlags(self.timeline)
        self.pool = Pool(self.timeline)
        virtual = has_virtual_memory(gpu.ordinal)
        #: Its `max_cluster` is the architecture's, which a MIG slice may not reach.
        self.target = replace(
            Target.of(gpu.arch, gpu.sm_count),
            has_virtual_memory=virtual,
            has_cooperative_launch=_has_cooperative_launch(gpu.ordinal),
        )
        self.arena = VirtualArena(gpu.ordinal, self.pool) if virtual else PlainArena(self.pool)
        self.external_streams = ExternalStreams(self.handle, self.stream, self.timeline, self.pool)
        self.pool.reliefs.append(self.collect)
        self.pinned = PinnedPool(self.lock)
        self.staging = Staging(self.pinned, self.enter)
        self.modules = Modules(self._load, functools.partial(self.discard, cu.cuModuleUnload))
        #: How many graphs there are.
        self.graphs = 0
        self._uploaded = new_event()
        self._garbage: deque[tuple[int, Callable[[Any], Any], Any]] = deque()
        self._capture_streams: list[Any] = []
        self._forked = False
        os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        self._forked = True

    def enter(self) -> None:
        """Make the context current in this thread. Comes before any other use, the lock's too."""
        if self._forked:
            raise DeviceError(FORKED)
        if (result := cu.cuCtxSetCurrent(self.handle))[0]:
            ok(result)

    def discard(self, destroy: Callable[[Any], Any], handle: Any) -> None:
        """Destroy `handle` later: work may be using it, and finalizers run even in a capture."""
        self._garbage.append((self.timeline.queued, destroy, handle))

    def collect(self) -> None:
        """Call it under the lock."""
        while self._garbage and self.timeline.reached(self._garbage[0][0]):
            _, destroy, handle = self._garbage.popleft()
            self.graphs -= destroy is cu.cuGraphExecDestroy
            ok(destroy(handle))

    def follow_uploads(self) -> int:
        """Make the compute stream wait for the uploads so far. Gives a seqno that follows them."""
        with self.lock:
            self.timeline.mark()
            ok(cu.cuEventRecord(self._uploaded, self.staging.up))
            ok(cu.cuStreamWaitEvent(self.stream, self._uploaded, 0))
            return self.timeline.advance()

    @functools.cached_property
    def cublas(self) -> Cublas:
        return Cublas(self.pool.take(block_size(WORKSPACE_BYTES)), self.gpu.arch)

    def capture_stream(self, depth: int) -> Any:
        """A private stream for capturing a graph that is nested `depth` deep."""
        while len(self._capture_streams) <= depth:
            self._capture_streams.append(new_stream())
        return self._capture_streams[depth]

    def load(self, sources: Iterable[str], saved: Mapping[str, bytes]) -> dict[str, Module]:
        """The module of each source. Do not hold the lock."""
        self.enter()
        return self.modules.get(sources, lambda new: Nvrtc(self.gpu.arch).cubins(new, saved))

    def _load(self, cubin: bytes) -> Any:
        with self.lock:
            self.collect()
            return self.pool.make_room_for(None, lambda: ok(cu.cuModuleLoadData(cubin)))


def function_of(module: Module, name: str) -> Any:
    found = cu.cuModuleGetFunction(module.handle, name.encode())
    if found[0] == cu.CUresult.CUDA_ERROR_NOT_FOUND:
        raise CompileError(f'the source has no kernel {name}; declare it extern "C" __global__')
    return ok(found)


def _has_cooperative_launch(ordinal: int) -> bool:
    device, names = ok(cu.cuDeviceGet(ordinal)), cu.CUdevice_attribute
    asked = names.CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH, names.CU_DEVICE_ATTRIBUTE_MPS_ENABLED
    has_it, is_shared = (ok(cu.cuDeviceGetAttribute(name, device)) for name in asked)
    return bool(has_it and not is_shared)
