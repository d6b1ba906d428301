"""A GPU as the runtime sees it: arrays, transfers and programs."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from legato.backends.common.device import NO_KERNELS, Device, Executable
from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.context import Context, function_of
from legato.backends.cuda.driver.launch.launches import max_cluster_size
from legato.backends.cuda.driver.launch.timing import time_copy
from legato.backends.cuda.driver.memory.pool import block_size
from legato.backends.cuda.driver.memory.staging import SMALL_BYTES, landed
from legato.backends.cuda.driver.memory.storage import CudaStorage, ForeignStorage
from legato.backends.cuda.executable import CudaExecutable
from legato.backends.cuda.nvrtc import SET_CONDITION, Nvrtc, all_sources, largest_cluster, variants
from legato.backends.cuda.probe import Gpu
from legato.backends.cuda.target import Target
from legato.compiler.memory.arena import ALIGNMENT
from legato.compiler.pipeline import build_plan
from legato.compiler.plan import Plan
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import Graph, TensorType
from legato.ops.core.storage import Storage

# Results are received in pinned memory while the caller holds less than this of such results.
# One who keeps them all is better served by pageable memory, which costs less to get.
_MAX_PINNED_RESULTS = 1 << 30


class CudaDevice(Device):
    def __init__(self, gpu: Gpu) -> None:
        self.context = Context(gpu)
        super().__init__(self.context.name)
        self.arch, self.sm_count = gpu.arch, gpu.sm_count
        self._target, self._asked_max_cluster = self.context.target, False

    def _filled(self, nbytes: int, fill: Callable[[int], object]) -> CudaStorage:
        """New storage, to whose address `fill` queues a write on the compute stream."""
        context = self.context
        context.enter()
        with context.lock:
            context.arena.reserve(0)
            storage = CudaStorage.new(context, block_size(nbytes))
            context.timeline.mark()
            try:
                fill(storage.address)
            finally:
                storage.seqno = context.timeline.advance()
        return storage

    def upload(self, host: HostArray) -> CudaStorage:
        if (nbytes := host.nbytes) <= SMALL_BYTES:
            # It goes in the command stream, from a private copy: pinned memory would be read later.
            content, stream = host.tobytes(), self.context.stream
            return self._filled(
                nbytes, lambda to: ok(cu.cuMemcpyHtoDAsync(to, content, nbytes, stream))
            )
        storage, wait = self.send(host)
        wait()
        return storage

    def send(self, host: HostArray) -> tuple[CudaStorage, Callable[[], None]]:
        context, nbytes = self.context, host.nbytes
        if nbytes <= SMALL_BYTES:
            return self.upload(host), landed
        context.enter()
        with context.lock:
            context.arena.reserve(0)
            context.external_streams.settle()
            free_after, address = context.pool.take_for_upload(block_size(nbytes))
            storage = CudaStorage(context, block_size(nbytes), address)
        context.waiter.wait(free_after)
        try:
            return storage, context.staging.upload(host, address)
        finally:
            storage.seqno = context.follow_uploads()

    def receive(self, storage: Storage, type: TensorType) -> Callable[[], HostArray]:
        assert isinstance(storage, CudaStorage)
        held = self.context.pinned.stats()["pinned_result_bytes"]
        if int(type.nbytes) <= SMALL_BYTES or held >= _MAX_PINNED_RESULTS:
            return super().receive(storage, type)
        host = self._pinned(type, "result")
        wait = storage.start_reading(host)

        def finish() -> HostArray:
            wait()
            return host

        return finish

    def pinned_empty(self, type: TensorType) -> HostArray:
        return self._pinned(type, "array")

    def _pinned(self, type: TensorType, purpose: str) -> HostArray:
        self.context.enter()
        memory = self.context.pinned.take(int(type.nbytes), purpose)
        return np.ndarray(type.static_shape, type.dtype, memory)

    def copy(self, storage: Storage, type: TensorType) -> Storage:
        if not (isinstance(storage, CudaStorage) and storage.context is self.context):
            return super().copy(storage, type)
        nbytes, source, stream = int(type.nbytes), storage.address, self.context.stream
        copy = self._filled(nbytes, lambda to: ok(cu.cuMemcpyDtoDAsync(to, source, nbytes, stream)))
        copy.error_flags = storage.error_flags
        return copy

    def load(
        self, graph: Graph, donated: frozenset[int], saved: Mapping[str, bytes] = NO_KERNELS
    ) -> Executable:
        def plan_for(sm_count: int) -> Plan:
            return build_plan(graph, CudaBackend(replace(self._target, sm_count=sm_count)), donated)

        def is_saved(plan: Plan) -> bool:
            return all(Nvrtc(self._target.arch).fingerprint(x) in saved for x in all_sources(plan))

        own, usual = self._target.sm_count, Target.of(self._target.arch).sm_count
        plan = plan_for(own)
        if (cluster := largest_cluster(plan)) > 1 and cluster > self._max_cluster(saved):
            plan = plan_for(own)
        # A saved program has the kernels for its architecture's usual card, which spare a compile.
        if saved and own != usual and not is_saved(plan) and is_saved(other := plan_for(usual)):
            # The blocks of a cooperative launch must all be resident.
            plan = other if own > usual or not any(x.cooperative for x in variants(other)) else plan
        return CudaExecutable(self.context, plan, self.constants(plan, saved), saved)

    def backend(self) -> CudaBackend:
        if self._target.max_cluster > 1:
            self._max_cluster(NO_KERNELS)
        return CudaBackend(self._target)

    def _max_cluster(self, saved: Mapping[str, bytes]) -> int:
        """A MIG slice may have too few SMs for a full cluster. Asking takes a kernel, so it waits
        for the first plan that has one.
        """
        if not self._asked_max_cluster:
            module = self.context.load([SET_CONDITION], saved)[SET_CONDITION]
            function = function_of(module, "set_condition")
            target = self._target
            size = min(max_cluster_size(function, target.smem_per_block), target.max_large_cluster)
            portable = min(size, target.max_cluster)
            self._target = replace(target, max_cluster=portable, max_large_cluster=size)
            self._asked_max_cluster = True
        return self._target.max_large_cluster

    def synchronize(self) -> None:
        context = self.context
        context.enter()
        context.waiter.wait(context.timeline.queued)
        pool = context.pool
        if (
            context.external_streams.finished
            or pool.reserved > pool.max_cached
            or context.pinned.is_large
        ):
            with context.lock:
                context.external_streams.settle()
                pool.trim()
                context.pinned.trim()

    @property
    def stream(self) -> int:
        return int(self.context.stream)

    def follow(self, stream: int | None) -> None:
        self.context.enter()
        with self.context.lock:
            self.context.external_streams.follow(stream)

    def adopt(self, address: int, nbytes: int, owner: object) -> Storage:
        context, storage = self.context, ForeignStorage(self.context, address, owner)
        context.enter()
        with context.lock:
            context.external_streams.settle()
            context.timeline.mark()
            storage.seqno = context.timeline.advance()
        return storage

    def can_compute_at(self, address: int, dtype: DType) -> bool:
        return address % ALIGNMENT == 0

    def time_copy(self, nbytes: int) -> float:
        self.context.enter()
        with self.context.lock:
            return time_copy(self.context, nbytes)

    def free_memory(self) -> int:
        self.context.enter()
        return int(ok(cu.cuMemGetInfo())[0]) + self.context.pool.cached + self.context.arena.mapped

    def memory_stats(self) -> dict[str, int]:
        context = self.context
        context.enter()
        context.staging.settle()
        with context.lock:
            context.collect()
            cached = context.pool.cached
            return {
                "array_bytes": context.pool.reserved - cached,
                "cached_bytes": cached,
                "arena_bytes": context.arena.mapped,
                "kernel_bytes": context.modules.nbytes,
                "graphs": context.graphs,
                **context.pinned.stats(),
            }
