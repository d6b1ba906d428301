"""From a plan and its sizes to launches: variants, grids, descriptors and the arena's layout.

In speech nearly every call has a new length. So what identical layers share is worked out once, and
what only a graph with branches needs is left until that asks.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from legato._util.errors import ShapeError
from legato._util.threads import core_count
from legato.backends.common.module_cache import Module
from legato.backends.cuda.codegen.kernel import Kernel, Variant
from legato.backends.cuda.driver.context import Context, function_of
from legato.backends.cuda.driver.launch.launches import (
    Argument,
    Conditional,
    KernelConfig,
    KernelLaunch,
    Launch,
    LibraryLaunch,
    PlainLaunch,
    RuntimeArgument,
    allow_large_clusters,
    allow_shared_memory,
    check_parameters,
)
from legato.backends.cuda.driver.launch.tensor_maps import Geometry, geometry_of
from legato.backends.cuda.nvrtc import SET_CONDITION
from legato.backends.cuda.target import PORTABLE_CLUSTER
from legato.compiler.fusion.tasks import LibraryGemm
from legato.compiler.memory.arena import lay_out
from legato.compiler.plan import Buffer, LaunchStep, Loop, Plan, Step, runs
from legato.compiler.schedule.dependencies import Footprint
from legato.ir import dim
from legato.ir.dim import Size

# The variants for sizes up to this many doublings or halvings away count as likely to be needed.
_NEARBY_DOUBLINGS = 6


class LoadedKernels:
    """The kernels of a plan that have been loaded so far, which stay for as long as this does."""

    def __init__(self, context: Context, plan: Plan, saved: Mapping[str, bytes]) -> None:
        self.context, self._saved = context, saved
        #: By id, since identical layers share one call object.
        self.calls = {id(run.call): run.call for run in runs(plan.steps)}
        self._kernels = {n: x for n, x in self.calls.items() if isinstance(x, Kernel)}
        has_control = not all(isinstance(step, LaunchStep) for step in plan.steps)
        self._always = [SET_CONDITION] * has_control
        self.modules: dict[str, Module] = {}
        self._functions: dict[int, Any] = {}

    def load(self, sources: Iterable[str]) -> None:
        self.context.enter()
        if missing := [source for source in sources if source not in self.modules]:
            for source, module in self.context.load(missing, self._saved).items():
                self.modules.setdefault(source, module)

    def choose(
        self, sizes: Mapping[str, int], evaluate: Callable[[Size], int]
    ) -> dict[int, Variant]:
        """The variant of each kernel, loaded.

        A program whose sizes have moved enough to need a new variant will soon need more. Those
        compile beside it, so that it waits once and not for each.
        """
        chosen = {n: kernel.variant_for(evaluate) for n, kernel in self._kernels.items()}
        needed = (*(variant.source for variant in chosen.values()), *self._always)
        missing = dict.fromkeys(source for source in needed if source not in self.modules)
        if missing and self.modules and len(self.calls) > 1:
            for source in self._nearby(sizes):
                if len(missing) < core_count() and source not in self.modules:
                    missing[source] = None
        self.load(missing)
        return chosen

    def _nearby(self, sizes: Mapping[str, int]) -> Iterator[str]:
        """The sources for round and odd values of one size at a time, the nearest first."""
        steps = itertools.product(range(_NEARBY_DOUBLINGS), sizes.items(), (1, -1), (0, 1))
        for doublings, (name, size), sign, odd in steps:
            if (bits := size.bit_length() + sign * doublings) >= 0:
                evaluate = dim.evaluator({**sizes, name: (1 << bits) + odd})
                with contextlib.suppress(ShapeError):
                    yield from [x.variant_for(evaluate).source for x in self._kernels.values()]

    def function(self, variant: Variant, buffers: int) -> Any:
        function = self._functions.get(id(variant))
        if function is None:
            function = function_of(self.modules[variant.source], variant.name)
            if not variant.ours:
                check_parameters(function, variant.name, buffers + len(variant.sizes))
            if variant.shared_bytes:
                allow_shared_memory(function, variant.shared_bytes)
            if variant.cluster > PORTABLE_CLUSTER:
                allow_large_clusters(function)
            self._functions[id(variant)] = function
        return function

    def decider(self) -> KernelConfig:
        function = function_of(self.modules[SET_CONDITION], "set_condition")
        return KernelConfig(function, 1, 1, 0, self.context.target.has_pdl)


@dataclass(frozen=True, slots=True)
class _BoundKernel:
    config: KernelConfig
    sizes: tuple[int, ...]
    #: Each with its number among the launch's buffers.
    tensor_maps: tuple[tuple[Geometry, int], ...]


class BoundPlan:
    """Make it outside the device's lock, since it may compile, and its launches under that."""

    def __init__(self, plan: Plan, kernels: LoadedKernels, sizes: Mapping[str, int]) -> None:
        self._plan, self._kernels, self._sizes = plan, kernels, sizes
        self.evaluate = dim.evaluator(sizes)
        self._variants = kernels.choose(sizes, self.evaluate)
        self.layout = lay_out(plan, sizes)

    def launches(
        self, outside: Mapping[Buffer, Argument], arena: int, error_flag: RuntimeArgument
    ) -> tuple[tuple[Launch, ...], dict[PlainLaunch, LaunchStep]]:
        """The launches, and the step of each. `outside` has the buffers that the arena has not."""
        addresses = {**outside, **{x: arena + at.start for x, at in self.layout.ranges.items()}}
        origins: dict[PlainLaunch, LaunchStep] = {}
        steps = self._block(self._plan.steps, addresses, error_flag, {}, origins)
        return steps, origins

    def _block(
        self,
        steps: Sequence[Step],
        addresses: Mapping[Buffer, Argument],
        error_flag: RuntimeArgument,
        calls: dict[int, Any],
        origins: dict[PlainLaunch, LaunchStep],
    ) -> tuple[Launch, ...]:
        launches: list[Launch] = []
        for step in steps:
            if isinstance(step, LaunchStep):
                if id(step.call) not in calls:
                    calls[id(step.call)] = self._bind(step)
                if call := calls[id(step.call)]:
                    launch = self._launch(step, call, addresses, error_flag)
                    origins[launch] = step
                    launches.append(launch)
                continue
            blocks = (step.body,) if isinstance(step, Loop) else (step.then, step.otherwise)
            bodies = tuple(self._block(x, addresses, error_flag, calls, origins) for x in blocks)
            ends = error_flag if isinstance(step, Loop) else 0
            decider = self._kernels.decider()
            launches.append(Conditional(addresses[step.predicate], bodies, ends, decider))
        return tuple(launches)

    def _bind(self, run: LaunchStep) -> Any:
        """What the launches of `run.call` share, or None if they have nothing to write."""
        context, evaluate = self._kernels.context, self.evaluate
        if isinstance(run.call, LibraryGemm):
            call = run.call.call.bound(self._sizes)
            dtypes = run.call.operand_dtype, run.call.result_dtype
            return context.cublas.matmul(call, *dtypes) if call.batch * call.m * call.n else None
        variant = self._variants[id(run.call)]
        if not (blocks := evaluate(variant.blocks)):
            return None
        function = self._kernels.function(variant, len(run.buffers))
        # A loop that started early would crowd its blocks onto the first SMs to fall free.
        has_pdl = variant.ours and context.target.has_pdl and not run.job.is_persistent
        return _BoundKernel(
            KernelConfig(
                function,
                blocks,
                variant.threads,
                variant.shared_bytes,
                has_pdl,
                variant.cooperative,
                variant.cluster,
            ),
            tuple(map(evaluate, variant.sizes)),
            tuple([(geometry_of(x, evaluate), x.buffer) for x in variant.tensor_maps]),
        )

    def _launch(
        self,
        run: LaunchStep,
        call: Any,
        addresses: Mapping[Buffer, Argument],
        error_flag: RuntimeArgument,
    ) -> PlainLaunch:
        arguments = [addresses[buffer] for buffer in run.buffers]
        footprint = functools.partial(_footprint, run, addresses, self.evaluate)
        if not isinstance(call, _BoundKernel):
            scratch = self._kernels.context.cublas.scratch(call.workspace_bytes)
            footprint = functools.partial(footprint, scratch)
            return LibraryLaunch(call, (scratch.start, *arguments), footprint)
        arguments += call.sizes
        if run.check_id:
            arguments += error_flag, run.check_id
        if run.job.is_persistent:
            arguments.append(error_flag)
        tensor_maps = [(geometry, arguments[number]) for geometry, number in call.tensor_maps]
        return KernelLaunch(call.config, arguments, footprint, tensor_maps)


def _footprint(
    run: LaunchStep,
    addresses: Mapping[Buffer, Argument],
    evaluate: Callable[[Size], int],
    *scratch: range,
) -> Footprint:
    def span(buffer: Buffer) -> range:
        address = addresses[buffer]
        # A call's own arrays, which never overlap one that is written, count as far below 0.
        start = -(address.number + 1) << 48 if isinstance(address, RuntimeArgument) else address
        return range(start, start + evaluate(buffer.nbytes))

    return Footprint(list(map(span, run.reads)), [*map(span, run.writes), *scratch])
