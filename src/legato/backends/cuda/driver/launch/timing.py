"""Timing launches and copies by the device's clock. All of it needs the device's lock.

Python issues launches more slowly than small kernels run. So a straight run of them becomes a graph
with an event between each two, which the device plays without waiting for Python.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.launch.graphs import CapturedGraph
from legato.backends.cuda.driver.launch.host_control_flow import stretches
from legato.backends.cuda.driver.launch.launches import Launch, LibraryLaunch, PlainLaunch
from legato.compiler.schedule.dependencies import in_line

# Without this flag a captured event is only a dependency, and takes no time stamp.
_AS_NODE = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
# The resolution of events, in seconds. No launch is said to take less.
_FLOOR = 0.5e-6
# How many times the cost of an event, and of a copy, is measured.
_SAMPLES = 16


def time_launches(
    context: Context,
    launches: Sequence[Launch],
    addresses: list[int],
    ranges: Mapping[PlainLaunch, AbstractContextManager[Any]],
    inspected: Container[PlainLaunch],
    note: Callable[[PlainLaunch, float], None],
) -> None:
    """Make one call, and `note` each launch that ran with its seconds.

    One that is `inspected` is noted before the next can overwrite its buffers.
    """
    graphs: dict[Sequence[PlainLaunch | None], CapturedGraph] = {}
    events: dict[Sequence[PlainLaunch | None], list[Any]] = {}

    def issue(launch: PlainLaunch | None, event: Any, stream: Any) -> None:
        if launch is not None:
            with ranges[launch]:
                launch.issue(stream, addresses)
        ok(cu.cuEventRecordWithFlags(event, stream, _AS_NODE))

    def play(stretch: Sequence[PlainLaunch | None]) -> list[float]:
        if stretch not in graphs:
            events[stretch] = _events(context, len(stretch) + 1, cleanup)
            steps = [
                LibraryLaunch(functools.partial(issue, *pair))
                for pair in zip((None, *stretch), events[stretch], strict=True)
            ]
            graphs[stretch] = CapturedGraph(context, steps, addresses, in_line(len(steps)))
            graphs[stretch].instantiate().upload(context.stream)
        graphs[stretch].launch(addresses, context.stream)
        return _intervals(context, events[stretch])

    with ExitStack() as cleanup:
        cleanup.callback(context.collect)
        try:
            empty = statistics.median(play((None,) * _SAMPLES))
            for stretch in stretches(context, launches, addresses):
                cuts = [n for n, launch in enumerate(stretch, 1) if launch in inspected]
                for first, end in itertools.pairwise(sorted({0, *cuts, len(stretch)})):
                    piece = stretch[first:end]
                    for launch, interval in zip(piece, play(piece), strict=True):
                        note(launch, max(interval - empty, _FLOOR))
        finally:
            graphs.clear()  # They go before their events.


def time_copy(context: Context, nbytes: int) -> float:
    """The least seconds that a copy of `nbytes` takes."""
    with ExitStack() as cleanup:
        # Not a block of the pool, which would keep it.
        block = context.pool.make_room_for(2 * nbytes, lambda: ok(cu.cuMemAlloc(2 * nbytes)))
        cleanup.callback(cu.cuMemFree, block)
        events = _events(context, _SAMPLES + 1, cleanup)
        for event in events:
            ok(cu.cuMemcpyDtoDAsync(int(block) + nbytes, int(block), nbytes, context.stream))
            ok(cu.cuEventRecord(event, context.stream))
        return max(min(_intervals(context, events)), _FLOOR)


def _events(context: Context, count: int, cleanup: ExitStack) -> list[Any]:
    events = []
    for _ in range(count):
        events.append(ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DEFAULT)))
        cleanup.callback(context.discard, cu.cuEventDestroy, events[-1])
    return events


def _intervals(context: Context, events: Sequence[Any]) -> list[float]:
    """Wait for `events`, and give the seconds from each to the next."""
    context.timeline.drain()
    return [1e-3 * ok(cu.cuEventElapsedTime(*pair)) for pair in itertools.pairwise(events)]
