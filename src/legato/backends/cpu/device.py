"""Running plans on the CPU. A call returns when its results are complete."""

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeAlias

import numpy as np

from legato.backends.cpu.backend import CpuBackend
from legato.backends.cpu.codegen import CKernel
from legato.backends.cpu.toolchain import CCompiler
from legato.compiler.arena import lay_out
from legato.compiler.device import Executable, Launcher
from legato.compiler.host import HostDevice, HostStorage
from legato.compiler.pipeline import build_plan
from legato.compiler.plan import Branch, Buffer, Plan, Run, Step, fault_error, runs
from legato.compiler.tasks import LibraryProduct
from legato.ir import dim
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import Graph

# Instructions that make it worth waking another thread.
_WORK_PER_THREAD = 4_000_000

#: For one call: the bytes of each buffer, and their address.
_Memory: TypeAlias = Mapping[Buffer, tuple[HostArray, int]]
_Action: TypeAlias = Callable[[], object]


class CpuDevice(HostDevice):
    def __init__(self, compiler: CCompiler) -> None:
        super().__init__("cpu")
        self.compiler = compiler
        self.threads = len(os.sched_getaffinity(0))
        self._arena = HostStorage(self.name, 0)
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        #: Held for the length of a call, since all programs share the arena.
        self.lock = threading.Lock()
        self.pool = ThreadPoolExecutor(self.threads, "legato-cpu")

    def arena(self, nbytes: int) -> HostStorage:
        if nbytes > self._arena.memory.size:
            self._arena = HostStorage(self.name, nbytes)
        return self._arena

    def load(self, graph: Graph, donated: frozenset[int]) -> Executable:
        return _CpuExecutable(self, build_plan(graph, CpuBackend(), donated))

    def memory_stats(self) -> dict[str, int]:
        return {"arena_bytes": self._arena.memory.size}


class _CpuExecutable(Executable):
    plan: Plan

    def __init__(self, device: CpuDevice, plan: Plan) -> None:
        self.device = device
        self.plan = plan
        self.constants = {buffer: device.resident(data) for buffer, data in plan.constants.items()}
        calls = (run.call for run in runs(plan.steps))
        self.functions = device.compiler.load(c.source for c in calls if isinstance(c, CKernel))

    def bind(self, sizes: Mapping[str, int]) -> Launcher:
        return _Binding(self, sizes)


class _Binding:
    def __init__(self, executable: _CpuExecutable, sizes: Mapping[str, int]) -> None:
        self._executable = executable
        self._device = executable.device
        self._sizes = sizes
        self._layout = lay_out(executable.plan, sizes)
        self._arena_bytes = self._layout.nbytes
        self._fault = ctypes.c_int32(0)

    def __call__(self, inputs: Sequence[HostStorage]) -> list[HostStorage]:
        plan, device = self._executable.plan, self._device
        storages = dict(zip(plan.inputs, inputs, strict=True)) | self._executable.constants
        for buffer in plan.outputs:
            if buffer.home == "output":
                storages[buffer] = HostStorage(
                    device.name, dim.evaluate(buffer.nbytes, self._sizes)
                )
        memory = {buffer: (x.memory, x.address) for buffer, x in storages.items()}
        with device.lock, np.errstate(all="ignore"):
            arena = device.arena(self._arena_bytes)
            for buffer, span in self._layout.ranges.items():
                memory[buffer] = arena.memory[span.start : span.stop], arena.address + span.start
            self._fault.value = 0
            self._block(plan.steps, memory)()
        return [storages[buffer] for buffer in plan.outputs]

    def _block(self, steps: Sequence[Step], memory: _Memory) -> _Action:
        actions = [self._step(step, memory) for step in steps]

        def run() -> None:
            for action in actions:
                action()
                if self._fault.value:
                    raise fault_error(self._executable.plan.sites[self._fault.value])

        return run

    def _step(self, step: Step, memory: _Memory) -> _Action:
        if isinstance(step, Run):
            if isinstance(step.call, CKernel):
                return self._kernel(step, step.call, memory)
            assert isinstance(step.call, LibraryProduct)
            return _product(step.call, self._sizes, [memory[buffer][0] for buffer in step.buffers])
        predicate = memory[step.predicate][0]
        if isinstance(step, Branch):
            return lambda: self._block(step.then if predicate[0] else step.otherwise, memory)()
        body = self._block(step.body, memory)

        def loop() -> None:
            while predicate[0]:
                body()

        return loop

    def _kernel(self, run: Run, kernel: CKernel, memory: _Memory) -> _Action:
        sizes = [dim.evaluate(size, self._sizes) for size in kernel.sizes]
        function = functools.partial(
            self._executable.functions[kernel.source],
            (ctypes.c_void_p * len(run.buffers))(*(memory[buffer][1] for buffer in run.buffers)),
            (ctypes.c_int64 * len(sizes))(*sizes),
            ctypes.addressof(self._fault),
            run.site,
        )
        units, work = (dim.evaluate(size, self._sizes) for size in (kernel.units, kernel.work))
        threads = min(self._device.threads, units, work // _WORK_PER_THREAD)
        if threads <= 1:
            return functools.partial(function, 0, units)
        first, *others = itertools.pairwise(units * n // threads for n in range(threads + 1))

        def share_out() -> None:
            futures = [self._device.pool.submit(function, *span) for span in others]
            try:
                function(*first)
            finally:
                wait(futures)

        return share_out


def _product(
    product: LibraryProduct, sizes: Mapping[str, int], buffers: list[HostArray]
) -> _Action:
    call, dtype = product.call.bound(sizes), product.operand_dtype
    a = _strided(buffers[0], dtype, call.a, (call.batch, call.m, call.k))
    b = _strided(buffers[1], dtype, call.b, (call.batch, call.k, call.n))
    result = np.ndarray((call.batch, call.m, call.n), dtype, buffers[2])
    return functools.partial(np.matmul, a, b, out=result)


def _strided(buffer: HostArray, dtype: DType, matrix: Any, shape: tuple[int, ...]) -> HostArray:
    if 0 in shape:
        return np.empty(shape, dtype)
    steps = (1, matrix.leading) if matrix.transposed else (matrix.leading, 1)
    strides = [step * dtype.itemsize for step in (matrix.batch_stride, *steps)]
    return np.ndarray(shape, dtype, buffer, matrix.offset * dtype.itemsize, strides)
