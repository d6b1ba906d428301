"""Running plans on a GPU. A call returns as soon as it is queued."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.codegen.kernel import Kernel
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.launches import (
    Argument,
    Conditional,
    KernelLaunch,
    Launch,
    LibraryLaunch,
    Moving,
    PlainLaunch,
    check_parameters,
)
from legato.backends.cuda.driver.memory import block_size
from legato.backends.cuda.driver.replay import Operand, replayer
from legato.backends.cuda.driver.stepping import stretches
from legato.backends.cuda.driver.storage import CudaStorage, ForeignStorage
from legato.backends.cuda.driver.timing import time_copy, time_launches
from legato.backends.cuda.nvrtc import SET_CONDITION, all_sources
from legato.backends.cuda.probe import Gpu
from legato.compiler.arena import ALIGNMENT, lay_out
from legato.compiler.device import Device, Executable, Lap, Launcher, Ranges, Stepper
from legato.compiler.hazards import Footprint
from legato.compiler.pipeline import build_plan
from legato.compiler.plan import Buffer, Loop, Plan, Run, Step, runs
from legato.compiler.tasks import LibraryProduct
from legato.ir import dim
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import Graph, TensorType
from legato.ir.source import user_source
from legato.ops.storage import Storage


class CudaDevice(Device):
    def __init__(self, gpu: Gpu) -> None:
        self.context = Context(gpu)
        self.name = self.context.name

    def _allocate(self, nbytes: int) -> CudaStorage:
        self.context.enter()
        with self.context.lock:
            self.context.timeline.mark()
            return CudaStorage(self.context, block_size(nbytes))

    def _written(self, storage: CudaStorage) -> CudaStorage:
        with self.context.lock:
            storage.ticket = self.context.timeline.advance()
        return storage

    def upload(self, host: HostArray) -> CudaStorage:
        storage = self._allocate(host.nbytes)
        self.context.staging.upload(host, storage.address)
        return self._written(storage)

    def copy(self, storage: Storage, type: TensorType) -> Storage:
        if not (isinstance(storage, CudaStorage) and storage.context is self.context):
            return super().copy(storage, type)
        nbytes = int(type.nbytes)
        copy = self._allocate(nbytes)
        ok(cu.cuMemcpyDtoDAsync(copy.address, storage.address, nbytes, self.context.stream))
        copy.faults = storage.faults
        return self._written(copy)

    def load(self, graph: Graph, donated: frozenset[int]) -> Executable:
        return _CudaExecutable(self, build_plan(graph, CudaBackend(self.context.gpu.arch), donated))

    def synchronize(self) -> None:
        self.context.enter()
        self.context.timeline.drain()
        if self.context.loans.finished:
            with self.context.lock:
                self.context.loans.settle()

    @property
    def stream(self) -> int:
        return int(self.context.stream)

    def adopt(self, address: int, nbytes: int, owner: object) -> Storage:
        self.context.enter()
        with self.context.lock:
            self.context.loans.settle()
            self.context.timeline.mark()
        return self._written(ForeignStorage(self.context, address, owner))

    def can_compute_at(self, address: int, dtype: DType) -> bool:
        return address % ALIGNMENT == 0

    def time_copy(self, nbytes: int) -> float:
        self.context.enter()
        with self.context.lock:
            return time_copy(self.context, nbytes)

    def memory_stats(self) -> dict[str, int]:
        pool = self.context.pool
        return {
            "array_bytes": pool.reserved - pool.cached,
            "cached_bytes": pool.cached,
            "arena_bytes": self.context.arena.mapped,
            **self.context.staging.stats(),
        }


class _CudaExecutable(Executable):
    plan: Plan

    def __init__(self, device: CudaDevice, plan: Plan) -> None:
        self.context = device.context
        self.plan = plan
        self.constants = device.constants(plan)
        for storage in self.constants.values():
            storage.check_faults()

    def warmup(self) -> None:
        self.context.load(all_sources(self.plan))

    def bind(self, sizes: Mapping[str, int]) -> Launcher:
        return _Binding(self, sizes).call

    def stepper(self, sizes: Mapping[str, int]) -> Stepper:
        return _Binding(self, sizes)


class _Binding:
    """A plan with its sizes resolved. Inputs, new outputs and the fault word move between calls."""

    def __init__(self, executable: _CudaExecutable, sizes: Mapping[str, int]) -> None:
        plan, context = executable.plan, executable.context
        self._context, self._sizes, self._sites = context, sizes, plan.sites
        # An eager op is shared by all the lines that use it.
        self._lineless = any(origin.source is None for origin in self._sites.values())
        self._constants = executable.constants
        fresh = [buffer for buffer in plan.outputs if buffer.home == "output"]
        numbers = {buffer: n for n, buffer in enumerate([*plan.inputs, *fresh])}
        self._fresh_blocks = [block_size(self._evaluate(buffer.nbytes)) for buffer in fresh]
        self._results = [numbers[buffer] for buffer in plan.outputs]
        self._fault = Moving(len(numbers))

        layout = lay_out(plan, sizes)
        self._addresses: dict[Buffer, Argument] = {
            **{buffer: Moving(number) for buffer, number in numbers.items()},
            **{buffer: storage.address for buffer, storage in self._constants.items()},
            **{
                buffer: context.arena.address + span.start for buffer, span in layout.ranges.items()
            },
        }
        kernels = (run.call for run in runs(plan.steps) if isinstance(run.call, Kernel))
        control = [SET_CONDITION for step in plan.steps if not isinstance(step, Run)]
        context.load([*(kernel.choose(sizes).source for kernel in kernels), *control])
        outputs = set(plan.outputs)
        operands = [
            Operand(self._evaluate(b.nbytes), b.home == "input", b in outputs) for b in numbers
        ]
        self._runs: dict[PlainLaunch, Run] = {}
        with context.lock:
            context.loans.settle()
            context.arena.reserve(layout.nbytes)
            self._steps = tuple(self._launches(plan.steps))
            self._replayer = replayer(context, self._steps, operands)

    def _footprint(self, run: Run, *scratch: range) -> Footprint:
        def span(buffer: Buffer) -> range:
            address = self._addresses[buffer]
            # A call's own arrays, which never overlap one that is written, count as far below 0.
            start = -(address.number + 1) << 48 if isinstance(address, Moving) else address
            return range(start, start + self._evaluate(buffer.nbytes))

        return Footprint(list(map(span, run.reads)), [*map(span, run.writes), *scratch])

    def _evaluate(self, size: dim.Size) -> int:
        return dim.evaluate(size, self._sizes)

    def _launches(self, steps: Sequence[Step]) -> Iterator[Launch]:
        for step in steps:
            if isinstance(step, Run):
                for launch in self._launch(step):
                    self._runs[launch] = step
                    yield launch
            else:
                blocks = (step.body,) if isinstance(step, Loop) else (step.then, step.otherwise)
                bodies = tuple(tuple(self._launches(block)) for block in blocks)
                fault = self._fault if self._sites and isinstance(step, Loop) else 0
                yield Conditional(self._addresses[step.predicate], bodies, fault)

    def _launch(self, run: Run) -> Iterator[PlainLaunch]:
        """The launch for `run`, unless it has nothing to write."""
        arguments = [self._addresses[buffer] for buffer in run.buffers]
        if isinstance(run.call, LibraryProduct):
            call = run.call.call.bound(self._sizes)
            if call.batch * call.m * call.n:
                product = self._context.cublas.product(
                    call, run.call.operand_dtype, run.call.result_dtype
                )
                scratch = self._context.cublas.scratch(product.workspace_bytes)
                yield LibraryLaunch(
                    product, (scratch.start, *arguments), self._footprint(run, scratch)
                )
            return
        assert isinstance(run.call, Kernel)
        variant = run.call.choose(self._sizes)
        if blocks := self._evaluate(variant.blocks):
            arguments += map(self._evaluate, variant.sizes)
            arguments += [self._fault, run.site] if run.site else []
            function = self._context.function(variant.source, variant.name)
            if not variant.ours:
                check_parameters(function, variant.name, len(arguments))
            yield KernelLaunch(
                function,
                blocks,
                variant.threads,
                arguments,
                self._footprint(run),
                variant.ours,
                variant.shared_bytes,
            )

    def call(
        self, inputs: Sequence[CudaStorage], queue: Callable[[list[int]], None] | None = None
    ) -> list[CudaStorage]:
        context = self._context
        timeline = context.timeline
        context.enter()
        with context.lock:
            storages = [*inputs, *[CudaStorage(context, size) for size in self._fresh_blocks]]
            addresses = [storage.address for storage in storages]
            inherited = [word for words in {x.faults: None for x in inputs} for word in words]
            faults = context.fault_words.unresolved(inherited) if inherited else ()
            if self._sites:
                word = context.fault_words.take(self._sites)
                word.ticket = timeline.queued + 1
                word.caller = user_source() if self._lineless else None
                addresses.append(word.address)
                faults += (word,)
            timeline.mark()
            (queue or self._replayer.queue)(addresses)
            ticket = timeline.advance()
        results = [storages[number] for number in self._results]
        for storage in results:
            storage.ticket, storage.faults = ticket, faults
        return results

    def rehearse(self, inputs: Sequence[CudaStorage], ranges: Ranges) -> list[CudaStorage]:
        # With no graph, since not every profiler can tell which range a node was captured in.
        def queue(addresses: list[int]) -> None:
            for stretch in stretches(self._context, self._steps, addresses):
                for launch in stretch:
                    with ranges[self._runs[launch]]:
                        launch.issue(self._context.stream, addresses)

        return self._finish(inputs, queue)

    def time(self, inputs: Sequence[CudaStorage], ranges: Ranges) -> list[Lap]:
        laps: list[Lap] = []
        around = {launch: ranges[run] for launch, run in self._runs.items()}

        def queue(addresses: list[int]) -> None:
            timed = time_launches(self._context, self._steps, addresses, around)
            laps.extend(Lap(self._runs[launch], seconds) for launch, seconds in timed)

        self._finish(inputs, queue)
        return laps

    def _finish(
        self, inputs: Sequence[CudaStorage], queue: Callable[[list[int]], None]
    ) -> list[CudaStorage]:
        for storage in inputs:
            storage.check_faults()
        results = self.call(inputs, queue)
        self._context.timeline.drain()
        for storage in results:
            storage.check_faults()
        return results
