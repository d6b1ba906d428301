"""Giving one launch to small maps that follow each other and are independent.

A loop's bookkeeping is several of those, and costs their launches on every trip.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from legato.compiler.backend import Costs
from legato.compiler.fusion.tasks import Job, Task
from legato.ir import dim
from legato.loops import expr as ex
from legato.loops.index import iterate, points, unflatten
from legato.loops.nest import Nest, Store

# Every map of a bundle is computed at each point of the longest, with about this many instructions.
_INSTRUCTIONS = 1000
_MAX_POINTS = 4096
_MAX_MAPS = 8


def bundles(tasks: Sequence[Task], costs: Costs) -> Iterator[range]:
    """The numbers of the tasks, in runs that can each be one."""
    limit, first = min(_MAX_POINTS, int(costs.launch) // _INSTRUCTIONS), 0
    for number, task in enumerate(tasks):
        bundle = tasks[first:number]
        joins = all(_is_small(t, limit) for t in (task, *bundle)) and len(bundle) < _MAX_MAPS
        if bundle and not (joins and all(_independent(earlier, task) for earlier in bundle)):
            yield range(first, number)
            first = number
    if tasks:
        yield range(first, len(tasks))


def _is_small(task: Task, limit: int) -> bool:
    nest = task.work.work if isinstance(task.work, Job) else None
    if not isinstance(nest, Nest) or nest.columns:
        return False
    count = points(nest.rows)
    return isinstance(count, int) and 0 < count <= limit


def _independent(earlier: Task, later: Task) -> bool:
    """Nor may they read what either updates, which would cost a copy, or both check indices."""
    updated = [*earlier.starts_as.values(), *later.starts_as.values()]
    needs = not {*later.reads, *updated}.isdisjoint(earlier.writes)
    spoils = len(set(updated)) < len(updated) or not {*earlier.reads, *later.reads}.isdisjoint(
        updated
    )
    return not (needs or spoils or (earlier.origin.checks and later.origin.checks))


def side_by_side(nests: Sequence[Nest]) -> Nest:
    """The maps over one variable. Past its end each repeats its last point and stores nothing."""
    rows, (at,) = iterate((max(int(points(nest.rows)) for nest in nests),), "i")
    stores: list[Store] = []
    for nest in nests:
        count, shape = points(nest.rows), tuple(v.extent for v in nest.rows)
        values = dict(zip(nest.rows, unflatten(dim.minimum(at, count - 1), shape), strict=True))
        moved = nest.substitute(values, rows, ()).stores
        stores += (replace(store, mask=store.mask & ex.within(at, count)) for store in moved)
    return Nest(rows, (), tuple(stores))
