"""Running plans on a GPU. A call returns as soon as it is queued."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from legato._util.source import user_source
from legato.backends.common.device import (
    Constants,
    Executable,
    KernelTime,
    Launcher,
    Ranges,
    Stepper,
)
from legato.backends.common.module_cache import Module
from legato.backends.cuda.codegen.kernel import Kernel
from legato.backends.cuda.driver.context import Context, function_of
from legato.backends.cuda.driver.cublas_preload import preload
from legato.backends.cuda.driver.launch.graph_cache import (
    SHARED_GRAPHS_KEPT,
    Direct,
    Graphs,
    Operand,
    replayer,
)
from legato.backends.cuda.driver.launch.host_control_flow import stretches
from legato.backends.cuda.driver.launch.launches import (
    Argument,
    Conditional,
    KernelLaunch,
    Launch,
    LibraryLaunch,
    PlainLaunch,
    RuntimeArgument,
    check_parameters,
)
from legato.backends.cuda.driver.launch.tensor_maps import EncodedTensorMap
from legato.backends.cuda.driver.launch.timing import time_launches
from legato.backends.cuda.driver.memory.pool import block_size
from legato.backends.cuda.driver.memory.storage import CudaStorage
from legato.backends.cuda.driver.sync.error_flags import Checkpoint
from legato.backends.cuda.nvrtc import SET_CONDITION, all_sources
from legato.compiler.fusion.tasks import LibraryGemm
from legato.compiler.memory.arena import lay_out
from legato.compiler.plan import Buffer, LaunchStep, Loop, Plan, Step, has_loops, runs
from legato.compiler.schedule.dependencies import Footprint
from legato.ir import dim


class CudaExecutable(Executable):
    plan: Plan

    def __init__(
        self, context: Context, plan: Plan, constants: Constants, saved: Mapping[str, bytes]
    ) -> None:
        self.context, self.plan, self.constants, self._saved = context, plan, constants, saved
        #: The kernels loaded so far, which stay for as long as this does.
        self.modules: dict[str, Module] = {}
        for storage in constants.values():
            storage.check_errors()

    def load(self, sources: Iterable[str]) -> None:
        self.context.enter()
        if missing := [source for source in sources if source not in self.modules]:
            for source, module in self.context.load(missing, self._saved).items():
                self.modules.setdefault(source, module)

    def warmup(self) -> None:
        self.load(all_sources(self.plan))
        matmuls = (run.call for run in runs(self.plan.steps))
        preload(self.context, [call for call in matmuls if isinstance(call, LibraryGemm)])

    def bind(self, sizes: Mapping[str, int]) -> Launcher:
        return _Binding(self, sizes)

    def stepper(self, sizes: Mapping[str, int]) -> Stepper:
        return _Binding(self, sizes)


class _Binding:
    """A plan with its sizes resolved. Inputs, new outputs and the error flag move between calls."""

    def __init__(self, executable: CudaExecutable, sizes: Mapping[str, int]) -> None:
        plan, context = executable.plan, executable.context
        self._context, self._checks = context, plan.checks
        self._evaluate = dim.evaluator(sizes)
        # Identical layers share one call object.
        calls = {id(run.call): run.call for run in runs(plan.steps)}
        self._variants = {n: x.choose(sizes) for n, x in calls.items() if isinstance(x, Kernel)}
        self._matmuls = {
            n: x.call.bound(sizes) for n, x in calls.items() if isinstance(x, LibraryGemm)
        }
        # An eager op is shared by all the lines that use it.
        self._lineless = any(origin.source is None for origin in self._checks.values())
        self._constants, self._modules = executable.constants, executable.modules
        self._loops = has_loops(plan.steps)
        self._donates = any(buffer.home == "input" for buffer in plan.outputs)
        fresh = [buffer for buffer in plan.outputs if buffer.home == "output"]
        numbers = {buffer: n for n, buffer in enumerate([*plan.inputs, *fresh])}
        self._fresh_blocks = [block_size(self._evaluate(buffer.nbytes)) for buffer in fresh]
        self._results = [numbers[buffer] for buffer in plan.outputs]
        self._error_flag = RuntimeArgument(len(numbers))

        self._plan, self._layout = plan, lay_out(plan, sizes)
        self._addresses: dict[Buffer, Argument] = {
            **{buffer: RuntimeArgument(number) for buffer, number in numbers.items()},
            **{buffer: storage.address for buffer, storage in self._constants.items()},
        }
        control = [SET_CONDITION for step in plan.steps if not isinstance(step, LaunchStep)]
        executable.load([*(variant.source for variant in self._variants.values()), *control])
        outputs = set(plan.outputs)
        self._operands = [
            Operand(self._evaluate(b.nbytes), b.home == "input", b in outputs) for b in numbers
        ]
        with context.lock:
            context.external_streams.settle()
            self._place()

    def _place(self) -> None:
        """Make the launches for where the arena is now."""
        start = self._context.arena.address
        self._addresses |= {x: start + span.start for x, span in self._layout.ranges.items()}
        for cached in ("_replayer", "_for_others"):
            self.__dict__.pop(cached, None)
        self._runs: dict[PlainLaunch, LaunchStep] = {}
        self._steps = tuple(self._launches(self._plan.steps))
        self._arena_start = start

    def _reserve_arena(self) -> None:
        arena = self._context.arena
        arena.reserve(self._layout.nbytes)
        if arena.address != self._arena_start and self._layout.nbytes:
            self._place()

    @functools.cached_property
    def _replayer(self) -> Direct | Graphs:
        return replayer(self._context, self._steps, self._operands)

    @functools.cached_property
    def _for_others(self) -> tuple[Direct | Graphs, Checkpoint | None]:
        """What queues `call_at`, and the point in it by which every index has been checked."""
        context, steps, checkpoint = self._context, list(self._steps), None
        if checks := [n for n, step in enumerate(steps) if self._checks_indices(step)]:
            checkpoint = Checkpoint(context.discard)
            plain = (x for x in map(steps.__getitem__, checks) if not isinstance(x, Conditional))
            written = [span for launch in plain for span in launch.footprint.writes]
            steps.insert(
                checks[-1] + 1, LibraryLaunch(checkpoint.record, (), Footprint(written, ()))
            )
        return replayer(context, steps, self._operands, SHARED_GRAPHS_KEPT), checkpoint

    def _checks_indices(self, launch: Launch) -> bool:
        if isinstance(launch, Conditional):
            return any(map(self._checks_indices, itertools.chain(*launch.bodies)))
        return bool(self._runs[launch].check_id)

    def _footprint(self, run: LaunchStep, *scratch: range) -> Footprint:
        def span(buffer: Buffer) -> range:
            address = self._addresses[buffer]
            # A call's own arrays, which never overlap one that is written, count as far below 0.
            start = -(address.number + 1) << 48 if isinstance(address, RuntimeArgument) else address
            return range(start, start + self._evaluate(buffer.nbytes))

        return Footprint(list(map(span, run.reads)), [*map(span, run.writes), *scratch])

    def _launches(self, steps: Sequence[Step]) -> Iterator[Launch]:
        for step in steps:
            if isinstance(step, LaunchStep):
                for launch in self._launch(step):
                    self._runs[launch] = step
                    yield launch
            else:
                blocks = (step.body,) if isinstance(step, Loop) else (step.then, step.otherwise)
                bodies = tuple(tuple(self._launches(block)) for block in blocks)
                error_flag = self._error_flag if isinstance(step, Loop) else 0
                decider = function_of(self._modules[SET_CONDITION], "set_condition")
                yield Conditional(self._addresses[step.predicate], bodies, error_flag, decider)

    def _launch(self, run: LaunchStep) -> Iterator[PlainLaunch]:
        """The launch for `run`, unless it has nothing to write."""
        arguments = [self._addresses[buffer] for buffer in run.buffers]
        if isinstance(run.call, LibraryGemm):
            call = self._matmuls[id(run.call)]
            if call.batch * call.m * call.n:
                matmul = self._context.cublas.matmul(
                    call, run.call.operand_dtype, run.call.result_dtype
                )
                scratch = self._context.cublas.scratch(matmul.workspace_bytes)
                yield LibraryLaunch(
                    matmul, (scratch.start, *arguments), self._footprint(run, scratch)
                )
            return
        variant = self._variants[id(run.call)]
        if blocks := self._evaluate(variant.blocks):
            arguments += map(self._evaluate, variant.sizes)
            arguments += [self._error_flag, run.check_id] if run.check_id else []
            function = function_of(self._modules[variant.source], variant.name)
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
                [
                    (EncodedTensorMap(x, self._evaluate), arguments[x.buffer])
                    for x in variant.tensor_maps
                ],
            )

    def call(
        self, inputs: Sequence[CudaStorage], queue: Callable[[list[int], Any], None] | None = None
    ) -> list[CudaStorage]:
        context = self._context
        timeline = context.timeline
        context.enter()
        with context.lock:
            # An arena that cannot shrink in place can only be given back before it is needed.
            context.arena.reserve(0)
            storages = [*inputs, *[CudaStorage.new(context, size) for size in self._fresh_blocks]]
            self._reserve_arena()
            addresses = [storage.address for storage in storages]
            inherited = [flag for flags in {x.error_flags: None for x in inputs} for flag in flags]
            error_flags = context.error_flags.unresolved(inherited) if inherited else ()
            flag = context.error_flags.take(self._checks) if self._checks or self._loops else None
            if flag:
                flag.caller = user_source() if self._lineless else None
                addresses.append(flag.address)
                error_flags += (flag,)
            timeline.mark()
            try:
                (queue or self._replayer.queue)(addresses, context.stream)
            finally:
                # Even work that is queued only in part must keep its arrays from being reused.
                seqno = timeline.advance()
                if flag:
                    flag.seqno = seqno
            if flag and self._loops:
                context.waiter.watch(flag)
            for needed in error_flags if self._donates else ():
                needed.spared = True
        results = [storages[number] for number in self._results]
        for storage in results:
            storage.seqno, storage.error_flags = seqno, error_flags
        return results

    def call_at(self, addresses: list[int], stream: int | None) -> None:
        context = self._context
        context.enter()
        with context.lock:
            self._reserve_arena()
            replay, checkpoint = self._for_others
            flag = context.error_flags.take(self._checks) if self._checks or self._loops else None
            host = context.external_streams.enter(stream)
            try:
                replay.queue([*addresses, flag.address] if flag else addresses, host)
            finally:
                seqno = context.external_streams.exit(stream)
                if flag:
                    flag.seqno = seqno
        if flag and checkpoint:
            checkpoint.wait()
            flag.check()

    def warm_up(self, inputs: Sequence[CudaStorage], ranges: Ranges) -> list[CudaStorage]:
        # With no graph, since not every profiler can tell which range a node was captured in.
        def queue(addresses: list[int], stream: Any) -> None:
            for stretch in stretches(self._context, self._steps, addresses):
                for launch in stretch:
                    with ranges[self._runs[launch]]:
                        launch.issue(stream, addresses)

        return self._finish(inputs, queue)

    def time(self, inputs: Sequence[CudaStorage], ranges: Ranges) -> list[KernelTime]:
        times: list[KernelTime] = []

        def queue(addresses: list[int], stream: Any) -> None:
            around = {launch: ranges[run] for launch, run in self._runs.items()}
            timed = time_launches(self._context, self._steps, addresses, around)
            times.extend(KernelTime(self._runs[launch], seconds) for launch, seconds in timed)

        self._finish(inputs, queue)
        return times

    def _finish(
        self, inputs: Sequence[CudaStorage], queue: Callable[[list[int], Any], None]
    ) -> list[CudaStorage]:
        for storage in inputs:
            storage.check_errors()
        results = self.call(inputs, queue)
        self._context.timeline.drain()
        for storage in results:
            storage.check_errors()
        return results
