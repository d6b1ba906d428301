"""Whether a persistent kernel is likely to beat the launches that it would replace.

Every block receives every small result whole, so its phases get slower with the rows of a batch,
where a launch hardly does. Times are in microseconds, as measured on an H200.
"""

import functools
from collections.abc import Callable, Iterator

from legato.backends.cuda.persistent import templates
from legato.backends.cuda.persistent.nests import most
from legato.backends.cuda.persistent.schedule import Phase, Schedule, operations
from legato.backends.cuda.target import Target
from legato.compiler.fusion.tasks import Job
from legato.loops.index import points
from legato.loops.nest import Nest

_LAUNCH, _PHASE, _REPLICATED_STEP, _BARRIER = 2.4, 1.1, 0.2, 2.0
# What a graph adds to each trip of its loop, and what starting a persistent kernel takes.
_TRIP, _START = 3.0, 5.0
# Of a template whose operands are not streamed, for each tile that a block takes.
_TILE = 1.5
# An estimate, for a distributed map or reduction: a vector for each thread, in a trip to L2.
_POINTS_PER_US = 400e3
_RECEIVED_BYTES_PER_US, _STREAMED_BYTES_PER_SM_US, _OPERATIONS_PER_US = 10e3, 33e3, 250e3


def pays(plan: Schedule, launches: int, target: Target) -> bool:
    streamed = sum(2 * x.columns * x.k for x in plan.matrices)
    memory = streamed / _STREAMED_BYTES_PER_SM_US / plan.blocks

    @functools.cache
    def tiles_each(job: Job) -> int:
        return -(-most(templates.tiled_code(job, target).spec.blocks) // target.sm_count)

    latency = sum(time for phase in plan.phases for time in _times(phase, tiles_each))
    latency += _BARRIER * (plan.ends_with_barrier and plan.blocks > 1)
    # Streaming goes on through the phases, but hardly through launches.
    together = max(latency, memory) + min(latency, memory) / 2
    return together + (-_TRIP if plan.predicate else _START) < launches * _LAUNCH + memory


def _times(phase: Phase, tiles_each: Callable[[Job], int]) -> Iterator[float]:
    yield sum(most(x.nbytes) for x in phase.received) / _RECEIVED_BYTES_PER_US
    for part in phase.parts:
        yield _BARRIER * part.after_barrier
        job = part.steps[0].job
        if part.is_replicated:
            yield _REPLICATED_STEP + operations(job) / _OPERATIONS_PER_US
            continue
        yield _PHASE + _REPLICATED_STEP * (len(part.steps) - 1)
        if isinstance(nest := job.work, Nest):
            yield most(points(nest.rows + nest.columns)) / _POINTS_PER_US
        elif not part.is_streamed:
            yield _TILE * tiles_each(job)
