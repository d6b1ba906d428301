"""Running plans on a GPU. A call returns as soon as it is queued."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from legato._util.source import user_source
from legato.backends.common.device import (
    Constants,
    Executable,
    KernelTime,
    Launcher,
    Ranges,
    Stepper,
)
from legato.backends.cuda.bound_plan import BoundPlan, LoadedKernels
from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.cublas_preload import preload
from legato.backends.cuda.driver.launch.graph_cache import (
    Borrow,
    Direct,
    Graphs,
    GraphsByAddresses,
    Operand,
    UpdatedGraphs,
    foreign_replayer,
    replayer,
)
from legato.backends.cuda.driver.launch.host_control_flow import stretches
from legato.backends.cuda.driver.launch.launches import (
    Argument,
    Conditional,
    Launch,
    LibraryLaunch,
    PlainLaunch,
    RuntimeArgument,
)
from legato.backends.cuda.driver.launch.timing import time_launches
from legato.backends.cuda.driver.memory.pool import block_size
from legato.backends.cuda.driver.memory.storage import CudaStorage
from legato.backends.cuda.driver.sync.error_flags import Checkpoint, ErrorFlag
from legato.backends.cuda.nvrtc import all_sources
from legato.backends.cuda.persistent.layout import CLOCKS_AT, TRIPS_AT
from legato.compiler.fusion.tasks import LibraryGemm
from legato.compiler.plan import Buffer, PersistentStep, Plan, checks_of, has_loops, runs
from legato.compiler.schedule.dependencies import Footprint


class CudaExecutable(Executable):
    """It holds all that does not depend on sizes, so that binding has little left to do."""

    plan: Plan

    def __init__(
        self, context: Context, plan: Plan, constants: Constants, saved: Mapping[str, bytes]
    ) -> None:
        self.context, self.plan, self.constants = context, plan, constants
        for storage in constants.values():
            storage.check_errors()
        self.kernels = LoadedKernels(context, plan, saved)
        self.checks, self.has_loops = plan.checks, has_loops(plan.steps)
        # An eager op is shared by all the lines that use it.
        self.lineless = any(origin.source is None for origin in self.checks.values())
        self.donates = any(buffer.home == "input" for buffer in plan.outputs)
        self.fresh = [buffer for buffer in plan.outputs if buffer.home == "output"]
        #: Where each of a call's own arrays is in its list of addresses. The error flag is next.
        self.numbers = {buffer: n for n, buffer in enumerate([*plan.inputs, *self.fresh])}
        self.results = [self.numbers[buffer] for buffer in plan.outputs]
        self.addresses: dict[Buffer, Argument] = {
            **{buffer: RuntimeArgument(number) for buffer, number in self.numbers.items()},
            **{buffer: storage.address for buffer, storage in constants.items()},
        }
        self.updated_graphs = UpdatedGraphs(context)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.context.discard)

    def warmup(self) -> None:
        self.kernels.load(all_sources(self.plan))
        matmuls = (run.call for run in runs(self.plan.steps))
        preload(self.context, [call for call in matmuls if isinstance(call, LibraryGemm)])

    def bind(self, sizes: Mapping[str, int]) -> Launcher:
        return _Binding(self, sizes)

    def stepper(self, sizes: Mapping[str, int]) -> Stepper:
        return _Binding(self, sizes)


class _Binding:
    """A plan with its sizes resolved. Inputs, new outputs and the error flag move between calls."""

    def __init__(self, executable: CudaExecutable, sizes: Mapping[str, int]) -> None:
        self._executable, self._context = executable, executable.context
        self._is_dynamic = bool(sizes)
        self._bound = bound = BoundPlan(executable.plan, executable.kernels, sizes)
        self._fresh_blocks = [block_size(bound.evaluate(x.nbytes)) for x in executable.fresh]
        self._arena_bytes = bound.layout.nbytes
        self._needs_flag = bool(executable.checks or executable.has_loops)
        self._has_run = False
        with self._context.lock:
            self._context.external_streams.settle()
            self._place()

    def _place(self) -> None:
        """Make the launches for where the arena is now."""
        executable, start = self._executable, self._context.arena.address
        for cached in ("_replayer", "_for_others"):
            self.__dict__.pop(cached, None)
        error_flag = RuntimeArgument(len(executable.numbers))
        self._steps, self._runs = self._bound.launches(executable.addresses, start, error_flag)
        self._arena_start = start

    def _reserve_arena(self) -> None:
        arena = self._context.arena
        arena.reserve(self._arena_bytes)
        if arena.address != self._arena_start and self._arena_bytes:
            self._place()

    def _operands(self) -> list[Operand]:
        outputs, evaluate = set(self._executable.plan.outputs), self._bound.evaluate
        return [
            Operand(evaluate(x.nbytes), x.home == "input", x in outputs)
            for x in self._executable.numbers
        ]

    def _borrow(self, caller: str) -> Borrow | None:
        update = functools.partial(self._executable.updated_graphs.updated_to, kind=caller)
        return update if self._is_dynamic else None

    @functools.cached_property
    def _replayer(self) -> Direct | Graphs:
        return replayer(self._context, self._steps, self._operands(), self._borrow("call"))

    @functools.cached_property
    def _prefetched(self) -> list[int]:
        """The inputs that a kernel may read before the call before this one has ended."""
        numbers = self._executable.numbers
        return [
            numbers[buffer]
            for run in (self._runs.values() if isinstance(self._replayer, Direct) else ())
            for slot, buffer in zip(run.job.input_slots, run.reads, strict=True)
            if slot in run.job.invariant and buffer in numbers
        ]

    @functools.cached_property
    def _for_others(self) -> tuple[Direct | Graphs | GraphsByAddresses, Checkpoint | None]:
        """What queues `call_at`, and the point in it by which every index has been checked."""
        steps, checkpoint = list(self._steps), None
        if checks := [n for n, step in enumerate(steps) if self._checks_indices(step)]:
            checkpoint = self._executable.checkpoint
            plain = [x for x in map(steps.__getitem__, checks) if not isinstance(x, Conditional)]

            def footprint() -> Footprint:
                return Footprint([span for x in plain for span in x.footprint().writes], ())

            steps.insert(checks[-1] + 1, LibraryLaunch(checkpoint.record, (), footprint))
        operands, borrow = self._operands(), self._borrow("call_at")
        return foreign_replayer(self._context, steps, operands, borrow), checkpoint

    def _checks_indices(self, launch: Launch) -> bool:
        if isinstance(launch, Conditional):
            return any(map(self._checks_indices, itertools.chain(*launch.bodies)))
        return bool(checks_of(self._runs[launch]))

    def call(
        self,
        inputs: Sequence[CudaStorage],
        queue: Callable[[list[int], Any, bool], None] | None = None,
    ) -> list[CudaStorage]:
        context, executable = self._context, self._executable
        timeline = context.timeline
        context.enter()
        with context.lock:
            # An arena that cannot shrink in place can only be given back before it is needed.
            context.arena.reserve(0)
            storages, addresses = [*inputs], []
            for size in self._fresh_blocks:
                storages.append(CudaStorage.new(context, size))
            if self._arena_bytes:
                self._reserve_arena()
            inherited: dict[tuple[ErrorFlag, ...], None] = {}
            for storage in storages:
                addresses.append(storage.address)
                if storage.error_flags:
                    inherited[storage.error_flags] = None
            error_flags = (
                context.error_flags.unresolved(itertools.chain(*inherited)) if inherited else ()
            )
            flag = context.error_flags.take(executable.checks) if self._needs_flag else None
            if flag:
                flag.caller = user_source() if executable.lineless else None
                addresses.append(flag.address)
                error_flags += (flag,)
            # Work that is still queued may be writing what a kernel prefetches. At the first call
            # that includes the constants.
            pdl = self._has_run
            for number in self._prefetched:
                pdl &= storages[number].seqno <= timeline.serialized
            timeline.mark()
            try:
                (queue or self._replayer.queue)(addresses, context.stream, pdl)
                if not pdl:
                    self._note_serialized()
            finally:
                # Even work that is queued only in part must keep its arrays from being reused.
                seqno = timeline.advance()
                if flag:
                    flag.seqno = seqno
            if flag and executable.has_loops:
                context.waiter.watch(flag)
            for needed in error_flags if executable.donates else ():
                needed.spared = True
            results = []
            for number in executable.results:
                storage = storages[number]
                storage.seqno, storage.error_flags = seqno, error_flags
                results.append(storage)
        return results

    def _note_serialized(self) -> None:
        self._has_run = True
        if self._prefetched:  # So there was a kernel of ours, and it had no PDL.
            self._context.timeline.serialized = self._context.timeline.queued

    def call_at(self, addresses: list[int], stream: int | None) -> None:
        context = self._context
        context.enter()
        with context.lock:
            self._reserve_arena()
            replay, checkpoint = self._for_others
            flag = context.error_flags.take(self._executable.checks) if self._needs_flag else None
            host = context.external_streams.enter(stream)
            try:
                # No PDL, since nothing is known of the other library's last kernel.
                replay.queue([*addresses, flag.address] if flag else addresses, host, False)
            finally:
                seqno = context.external_streams.exit(stream)
                if flag:
                    flag.seqno = seqno
        if flag and checkpoint:
            checkpoint.wait()
            flag.check()

    def warm_up(self, inputs: Sequence[CudaStorage], ranges: Ranges) -> list[CudaStorage]:
        # With no graph, since not every profiler can tell which range a node was captured in.
        def queue(addresses: list[int], stream: Any, pdl: bool) -> None:
            for stretch in stretches(self._context, self._steps, addresses):
                for launch in stretch:
                    with ranges[self._runs[launch]]:
                        launch.issue(stream, addresses)

        return self._finish(inputs, queue)

    def time(self, inputs: Sequence[CudaStorage], ranges: Ranges) -> list[KernelTime]:
        times: list[KernelTime] = []

        def queue(addresses: list[int], stream: Any, pdl: bool) -> None:
            around = {launch: ranges[run] for launch, run in self._runs.items()}
            merged = {x for x, run in self._runs.items() if isinstance(run, PersistentStep)}
            time_launches(self._context, self._steps, addresses, around, merged, note)

        def note(launch: PlainLaunch, seconds: float) -> None:
            run = self._runs[launch]
            if isinstance(run, PersistentStep):
                times.extend(self._phases(run, seconds))
            else:
                times.append(KernelTime(run, seconds))

        self._finish(inputs, queue)
        return times

    def _phases(self, run: PersistentStep, seconds: float) -> list[KernelTime]:
        """Each one's share of a launch that has just ended, by the cycles in its workspace."""
        counters = np.zeros(CLOCKS_AT + 8 * len(run.phases), np.uint8)
        workspace = self._arena_start + self._bound.layout.ranges[run.writes[-1]].start
        self._context.staging.download(workspace, counters)()
        trips = int(counters[TRIPS_AT:].view(np.uint32)[0]) if run.loops else 1
        cycles = counters[CLOCKS_AT:].view(np.uint64).tolist()
        each = seconds / max(trips * sum(cycles), 1)
        return [KernelTime(x, n * each) for x, n in zip(run.phases, cycles, strict=True)] * trips

    def _finish(
        self, inputs: Sequence[CudaStorage], queue: Callable[[list[int], Any, bool], None]
    ) -> list[CudaStorage]:
        for storage in inputs:
            storage.check_errors()
        results = self.call(inputs, queue)
        self._context.timeline.drain()
        for storage in results:
            storage.check_errors()
        return results
