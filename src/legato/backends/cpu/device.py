"""Running plans on the CPU. A call returns when its results are complete."""

import ctypes
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from time import perf_counter

from legato._util.threads import core_count
from legato.backends.common.device import (
    NO_KERNELS,
    Executable,
    KernelTime,
    Launcher,
    Ranges,
    Stepper,
)
from legato.backends.common.host_storage import HostDevice, HostStorage, allocate
from legato.backends.common.module_cache import Module
from legato.backends.cpu.backend import CpuBackend
from legato.backends.cpu.blas import gemm_arguments, gemm_source
from legato.backends.cpu.codegen import CKernel
from legato.backends.cpu.toolchain import LIBRARIES, CCompiler, function_address, symbol
from legato.compiler.fusion.tasks import LibraryGemm
from legato.compiler.memory.arena import lay_out
from legato.compiler.pipeline import build_plan
from legato.compiler.plan import Branch, Buffer, LaunchStep, Plan, Step, index_error, runs
from legato.ir import dim
from legato.ir.graph import Graph

_POOL = resources.files(__package__).joinpath("pool.h").read_text()
_SHARE_OUT = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Instructions that make a chunk worth handing to another thread, and the chunks for each thread,
# of which more even out the load.
_WORK_PER_CHUNK = 200_000
_CHUNKS_PER_THREAD = 4


def _thread_count() -> int:
    cores, asked = core_count(), os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, max(int(asked), 1)) if asked.isdecimal() else cores


class CpuDevice(HostDevice):
    def __init__(self, compiler: CCompiler) -> None:
        super().__init__("cpu")
        self.compiler = compiler
        self.threads = _thread_count()
        self._arena = allocate(self.name, 0)
        #: The library of `pool.h`, which is never unloaded, as its threads live on.
        self.pool: Module | None = None
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        #: Held for the length of a call, since all programs share the arena and the threads.
        self.lock = threading.Lock()

    def arena(self, nbytes: int) -> int:
        """The address of at least `nbytes`."""
        if nbytes > self._arena.size:
            self._arena = allocate(self.name, nbytes)
        return self._arena.ctypes.data

    def load(
        self, graph: Graph, donated: frozenset[int], saved: Mapping[str, bytes] = NO_KERNELS
    ) -> Executable:
        return _CpuExecutable(self, build_plan(graph, CpuBackend(), donated))

    def backend(self) -> CpuBackend:
        return CpuBackend()

    def memory_stats(self) -> dict[str, int]:
        return super().memory_stats() | {
            "arena_bytes": self._arena.size,
            "kernel_bytes": LIBRARIES.nbytes,
        }


def _source(run: LaunchStep) -> str:
    if isinstance(run.call, LibraryGemm):
        return gemm_source(run.call.operand_dtype)
    assert isinstance(run.call, CKernel)
    return run.call.source


class _CpuExecutable(Executable):
    plan: Plan

    def __init__(self, device: CpuDevice, plan: Plan) -> None:
        self.device = device
        self.plan = plan
        self.constants = device.constants(plan)
        self.libraries = device.compiler.load([_POOL, *map(_source, runs(plan.steps))])
        device.pool = device.pool or self.libraries[_POOL]
        self.share_out = _SHARE_OUT(function_address(device.pool, "run"))

    def bind(self, sizes: Mapping[str, int]) -> Launcher:
        return _Binding(self, sizes)

    def stepper(self, sizes: Mapping[str, int]) -> Stepper:
        return _Binding(self, sizes)


class _Launch:
    """A `Job` of `pool.h`, complete but for the addresses of its buffers."""

    def __init__(
        self,
        run: LaunchStep,
        library: Module,
        sizes: Mapping[str, int],
        error_flag: int,
        threads: int,
    ) -> None:
        call = run.call
        if isinstance(call, LibraryGemm):
            arguments, units = gemm_arguments(call.call.bound(sizes), call.operand_dtype, threads)
            chunks = min(units, _CHUNKS_PER_THREAD * threads)
        else:
            assert isinstance(call, CKernel)
            units, work, *arguments = (
                dim.evaluate(x, sizes) for x in (call.units, call.work, *call.sizes)
            )
            chunks = min(units, work // _WORK_PER_CHUNK, _CHUNKS_PER_THREAD * threads)
        self.buffers = (ctypes.c_void_p * len(run.buffers))()
        self._sizes = (ctypes.c_int64 * len(arguments))(*arguments)
        kernel = function_address(library, symbol(_source(run)))
        pointers = (
            kernel,
            ctypes.addressof(self.buffers),
            ctypes.addressof(self._sizes),
            error_flag,
        )
        self.job = (ctypes.c_int64 * 8)(*pointers, run.check_id, units, chunks, threads)


class _Binding:
    def __init__(self, executable: _CpuExecutable, sizes: Mapping[str, int]) -> None:
        plan, device = executable.plan, executable.device
        self._plan, self._device, self._constants = plan, device, executable.constants
        self._layout = lay_out(plan, sizes)
        self._arena_bytes = self._layout.nbytes
        self._fresh = {b: dim.evaluate(b.nbytes, sizes) for b in plan.outputs if b.home == "output"}
        self._error_flag = ctypes.c_int32(0)
        self._libraries, self._share_out = executable.libraries, executable.share_out
        error_flag = ctypes.addressof(self._error_flag)
        self._launches = {
            run: _Launch(run, executable.libraries[_source(run)], sizes, error_flag, device.threads)
            for run in runs(plan.steps)
        }

    def call(self, inputs: Sequence[HostStorage]) -> list[HostStorage]:
        return self._call(inputs, self._issue)

    def call_at(self, addresses: list[int], stream: int | None) -> None:
        buffers = (*self._plan.inputs, *(x for x in self._plan.outputs if x.home == "output"))
        self._run(dict(zip(buffers, addresses, strict=True)), self._issue)

    def warm_up(self, inputs: Sequence[HostStorage], ranges: Ranges) -> list[HostStorage]:
        def issue(run: LaunchStep) -> None:
            with ranges[run]:
                self._issue(run)

        return self._call(inputs, issue)

    def time(self, inputs: Sequence[HostStorage], ranges: Ranges) -> list[KernelTime]:
        times = []

        def issue(run: LaunchStep) -> None:
            with ranges[run]:
                start = perf_counter()
                self._issue(run)
                seconds = perf_counter() - start
            times.append(KernelTime(run, seconds))

        self._call(inputs, issue)
        return times

    def _issue(self, run: LaunchStep) -> None:
        self._share_out(self._launches[run].job)

    def _call(
        self, inputs: Sequence[HostStorage], issue: Callable[[LaunchStep], None]
    ) -> list[HostStorage]:
        plan, device = self._plan, self._device
        storages = dict(zip(plan.inputs, inputs, strict=True))
        storages |= {buffer: HostStorage(device.name, size) for buffer, size in self._fresh.items()}
        self._run({buffer: storage.address for buffer, storage in storages.items()}, issue)
        return [storages[buffer] for buffer in plan.outputs]

    def _run(self, addresses: dict[Buffer, int], issue: Callable[[LaunchStep], None]) -> None:
        device = self._device
        addresses |= {buffer: storage.address for buffer, storage in self._constants.items()}
        with device.lock:
            arena = device.arena(self._arena_bytes)
            addresses |= {
                buffer: arena + span.start for buffer, span in self._layout.ranges.items()
            }
            for run, launch in self._launches.items():
                launch.buffers[:] = [addresses[buffer] for buffer in run.buffers]
            self._error_flag.value = 0
            self._play(self._plan.steps, addresses, issue)

    def _play(
        self,
        steps: Sequence[Step],
        addresses: Mapping[Buffer, int],
        issue: Callable[[LaunchStep], None],
    ) -> None:
        for step in steps:
            if isinstance(step, LaunchStep):
                issue(step)
                if self._error_flag.value:
                    raise index_error(step.origin)
                continue
            predicate = ctypes.c_uint8.from_address(addresses[step.predicate])
            if isinstance(step, Branch):
                self._play(step.then if predicate.value else step.otherwise, addresses, issue)
            else:
                while predicate.value:
                    self._play(step.body, addresses, issue)
