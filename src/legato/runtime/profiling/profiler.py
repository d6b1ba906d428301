"""Running a program launch by launch to make its profile."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from legato._util.errors import ArgumentError, DependencyError
from legato.backends.common.device import Device, KernelTime, Ranges
from legato.backends.common.host_storage import HostDevice
from legato.backends.cuda.codegen.kernel import Kernel
from legato.backends.cuda.nvrtc import INSTALL_HINT
from legato.compiler.fusion.tasks import LibraryGemm
from legato.compiler.plan import LaunchStep, runs
from legato.compiler.schedule.bytes_moved import bytes_touched
from legato.ir import dim, dtypes
from legato.ops.core.array import Array
from legato.ops.core.storage import Storage
from legato.runtime.profiling.explain import scoped_runs
from legato.runtime.profiling.profile import KernelProfile, Profile
from legato.runtime.runner import Runner
from legato.runtime.segments import Segments

# More give a steadier median, and take longer.
_TIMED_CALLS = 5


def profile(loaded: Segments, arrays: Sequence[Array], sizes: Mapping[str, int]) -> Profile:
    device = loaded.device
    scopes: dict[LaunchStep, tuple[str, ...]] = {}
    timings: list[KernelTime] = []
    known = dict(sizes)

    def time_segment(
        runner: Runner, sizes: Mapping[str, int], operands: Sequence[Array], donated: frozenset[int]
    ) -> list[Array]:
        def inputs() -> list[Storage]:
            return [
                device.copy(x._held(), x._type) if n in donated else x._held()
                for n, x in enumerate(operands)
            ]

        plan = runner.executable.plan
        if plan is None:
            raise ArgumentError(
                f"{device.name} interprets programs, so there are no kernels to profile"
            )
        types = runner.bind(sizes).output_types
        own = dict(scoped_runs(plan.steps))
        stepper = runner.executable.stepper(sizes)
        ranges = _ranges(device, list(runs(plan.steps)), sizes)
        results = list(map(Array, types, stepper.warm_up(inputs(), ranges)))
        timings.extend(_medians([stepper.time(inputs(), ranges) for _ in range(_TIMED_CALLS)]))
        scopes.update(own)
        known.update(sizes)
        return results

    loaded.run_with(arrays, sizes, time_segment)
    times = defaultdict(list)
    for run, seconds in timings:
        times[run].append(seconds)
    ceiling, rows = device.copy_rate, {run: n for n, run in enumerate(scopes)}
    kernels = tuple(_row(run, scopes[run], times[run], known, ceiling) for run in rows)
    return Profile(device.name, kernels, ceiling, known, tuple((rows[r], s) for r, s in timings))


def _ranges(device: Device, steps: Sequence[LaunchStep], sizes: Mapping[str, int]) -> Ranges:
    try:
        import nvtx
    except ImportError as error:
        if isinstance(device, HostDevice):
            return dict.fromkeys(steps, nullcontext())
        raise DependencyError(f"profiling on a GPU needs nvtx; {INSTALL_HINT}") from error

    def named(run: LaunchStep) -> Any:
        name, source = run.call.name_at(sizes), run.origin.source
        return nvtx.annotate(f"{name} at {source}" if source else name, domain="legato")

    return {run: named(run) for run in steps}


def _medians(calls: Sequence[Sequence[KernelTime]]) -> list[KernelTime]:
    # A user's kernel need not give the same bits each time, and so may change what runs.
    order = [timing.run for timing in calls[0]]
    alike = [timings for timings in calls if [timing.run for timing in timings] == order]
    return [
        KernelTime(run, statistics.median(timings[n].seconds for timings in alike))
        for n, run in enumerate(order)
    ]


def _row(
    run: LaunchStep,
    within: tuple[str, ...],
    times: Sequence[float],
    sizes: Mapping[str, int],
    ceiling: float,
) -> KernelProfile:
    seconds = statistics.fmean(times) if times else 0.0
    rate = 1 / seconds if times else 0.0
    nbytes = bytes_touched(run.job, sizes)
    return KernelProfile(
        name=run.call.name_at(sizes),
        ops=run.origin.ops,
        source=str(run.origin.source or ""),
        within=within,
        count=len(times),
        seconds=seconds,
        nbytes=nbytes,
        share=nbytes * rate / ceiling,
        flop_rate=dim.evaluate(_flops(run), sizes) * rate,
    )


def _flops(run: LaunchStep) -> dim.Size:
    if isinstance(run.call, LibraryGemm):
        gemm = run.call.call
        each = 8 if dtypes.kind(run.call.operand_dtype) == "complex" else 2
        return each * gemm.batch * gemm.m * gemm.n * gemm.k
    return run.call.flops if isinstance(run.call, Kernel) else 0
