"""The jobs that copy buffers: by themselves, or as part of the map before them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from legato.compiler.backend import Call
from legato.compiler.fusion.merge_small_kernels import side_by_side
from legato.compiler.fusion.tasks import Job, Origin, input_slot, output_slot
from legato.compiler.plan import Buffer, LaunchStep
from legato.ir import dim, dtypes
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.index import iterate, points
from legato.loops.nest import Nest, Store

# Copies of up to this many elements cost only their launch, so this many of them share one.
_SMALL_COPY = 4096
_COPIES_AT_ONCE = 16
# A map that loads first has one SM, on which more operations than this take longer than a launch.
_MAX_OPERATIONS = 100_000


class Move(NamedTuple):
    type: TensorType
    source: Buffer
    target: Buffer


class BoundJob(NamedTuple):
    job: Job
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]


def copy_jobs(moves: Sequence[Move]) -> Iterator[BoundJob]:
    """For `moves`, none of which writes what another reads. Small ones share a launch."""
    small: list[Move] = []
    large: list[Move] = []
    for move in moves:
        (small if dim.at_least(_SMALL_COPY, move.type.size) else large).append(move)
    groups = [small[n : n + _COPIES_AT_ONCE] for n in range(0, len(small), _COPIES_AT_ONCE)]
    for group in groups + [[move] for move in large]:
        types, nest = _flat_types(group), _copy_nest(group, 0, 0)
        job = Job(nest, types, types, (points(nest.rows),))
        yield BoundJob(job, tuple(m.source for m in group), tuple(m.target for m in group))


def clearing_step(workspace: Buffer, user: Origin, lower: Callable[[Job], Call]) -> LaunchStep:
    """Fills a persistent kernel's workspace with zeros, in words of 4 bytes."""
    type = TensorType((dim.floordiv(workspace.nbytes, 4),), dtypes.uint32)
    rows, (at,) = iterate(type.shape, "i")
    store = Store(output_slot(0, type), at, ex.literal(0, type.dtype))
    job = Job(Nest(rows, (), (store,)), (), (type,), (type.size,))
    origin = Origin(("zeros",), user.source, unfused="a persistent kernel's workspace")
    return LaunchStep(lower(job), (), (workspace,), origin, job=job)


def with_copies(step: LaunchStep, moves: Sequence[Move], max_points: int) -> BoundJob | None:
    """If `step` is a small map, one job for it and the `moves` after it, which may be a swap.

    A loop's body nearly always ends so, as its bookkeeping reads the carries that it replaces.
    """
    job = step.job
    if not isinstance(nest := job.work, Nest) or nest.columns:
        return None
    bounds = [dim.bounds(n) for n in (points(nest.rows), *(move.type.size for move in moves))]
    least, most = min(low for low, _ in bounds), max(high for _, high in bounds)
    if least < 1 or most > max_points or len(moves) > _COPIES_AT_ONCE:
        return None
    if most * len(nest.expressions()) > _MAX_OPERATIONS:
        return None
    if any(move.source in step.updates or move.target in step.writes for move in moves):
        return None

    # What the map computes is stored a second time, and the rest is loaded.
    computed = [move for move in moves if move.source in step.writes]
    loaded = [move for move in moves if move.source not in step.writes]
    again = (
        replace(nest.stores[step.writes.index(move.source)], slot=output_slot(n, move.type))
        for n, move in enumerate(computed, len(job.outputs))
    )
    nest = replace(nest, stores=(*nest.stores, *again))
    outputs, types = (*job.outputs, *_flat_types(computed)), _flat_types(loaded)
    if loaded:
        nest = side_by_side([nest, _copy_nest(loaded, len(job.inputs), len(outputs))])
    return BoundJob(
        replace(
            job, work=nest, inputs=job.inputs + types, outputs=outputs + types, loads_first=True
        ),
        (*step.reads, *(move.source for move in loaded)),
        (*step.writes, *(move.target for move in computed + loaded)),
    )


def _flat_types(moves: Sequence[Move]) -> tuple[TensorType, ...]:
    return tuple(TensorType((move.type.size,), move.type.dtype) for move in moves)


def _copy_nest(moves: Sequence[Move], first_input: int, first_output: int) -> Nest:
    rows, (at,) = iterate((functools.reduce(dim.maximum, (m.type.size for m in moves)),), "i")
    stores = []
    for n, move in enumerate(moves):
        live = ex.within(at, move.type.size)
        value = ex.load(input_slot(first_input + n, move.type), at, live)
        stores.append(Store(output_slot(first_output + n, move.type), at, value, live))
    return Nest(rows, (), tuple(stores))
