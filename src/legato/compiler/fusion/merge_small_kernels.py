"""Giving one launch to small kernels that follow each other and are independent.

A loop's bookkeeping is several of those, and so are a decode step's RoPE and KV cache updates. They
cost their launches on every trip.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from legato.compiler.backend import Costs
from legato.compiler.fusion.tasks import Job, Task
from legato.ir import dim
from legato.loops import expr as ex
from legato.loops.index import iterate, points, unflatten
from legato.loops.nest import Nest, Store

# Every map of a bundle is computed at each point of the longest, with about this many instructions.
# Rows of one length keep their wide accesses, and so take fewer.
_INSTRUCTIONS, _INSTRUCTIONS_IN_ROWS = 1000, 100
_MAX_POINTS, _MAX_ROW_LENGTH = 4096, 512
_MAX_KERNELS = 8


def bundles(tasks: Sequence[Task], costs: Costs) -> Iterator[range]:
    """The numbers of the tasks, in runs that can each be one."""
    first = 0
    for number, task in enumerate(tasks):
        bundle = tasks[first:number]
        joins = len(bundle) < _MAX_KERNELS and _are_small([*bundle, task], costs)
        if bundle and not (joins and all(_independent(earlier, task) for earlier in bundle)):
            yield range(first, number)
            first = number
    if tasks:
        yield range(first, len(tasks))


def _are_small(tasks: Sequence[Task], costs: Costs) -> bool:
    works = [task.work.work if isinstance(task.work, Job) else None for task in tasks]
    nests = [work for work in works if isinstance(work, Nest)]
    if len(nests) < len(tasks):
        return False
    if _in_rows(nests):
        limit = costs.launch // _INSTRUCTIONS_IN_ROWS
    elif any(nest.columns for nest in nests):
        return False
    else:
        limit = min(_MAX_POINTS, costs.launch // _INSTRUCTIONS)
    counts = (dim.bounds(points(nest.rows + nest.columns)) for nest in nests)
    return all(least > 0 and most <= limit for least, most in counts)


def _in_rows(nests: Sequence[Nest]) -> list[Nest]:
    """The nests in a form that keeps their wide accesses when they are joined, or none of them.

    That is maps of one shape as they are, or rows of one short length, which for a map are its
    last axes.
    """
    length = next((points(x.columns) for x in nests if x.columns), None)
    if length is None:
        shapes = [tuple(v.extent for v in nest.rows) for nest in nests]
        are_alike = shapes[0] and all(dim.same_shape(shape, shapes[0]) for shape in shapes)
        return list(nests) if are_alike else []
    if not (isinstance(length, int) and 1 < length <= _MAX_ROW_LENGTH):
        return []
    found = []
    for nest in nests:
        cuts = (Nest(nest.rows[:n], nest.rows[n:], nest.stores) for n in range(len(nest.rows)))
        choices = [nest] if nest.columns else cuts
        found += [x for x in choices if dim.same(points(x.columns), length)][:1]
    return found if len(found) == len(nests) else []


def _independent(earlier: Task, later: Task) -> bool:
    """Nor may they read what either updates, which would cost a copy, or both check indices."""
    updated = [*earlier.starts_as.values(), *later.starts_as.values()]
    needs = not {*later.reads, *updated}.isdisjoint(earlier.writes)
    spoils = len(set(updated)) < len(updated) or not {*earlier.reads, *later.reads}.isdisjoint(
        updated
    )
    return not (needs or spoils or (earlier.origin.checks and later.origin.checks))


def side_by_side(nests: Sequence[Nest]) -> Nest:
    """The nests as one. Past its end each repeats its last row and stores nothing."""
    alike = _in_rows(nests)
    if alike and not alike[0].columns:
        rows = alike[0].rows
        renamed = (
            x.substitute(dict(zip(x.rows, (v.value for v in rows), strict=True)), rows, ())
            for x in alike
        )
        return Nest(rows, (), tuple(store for nest in renamed for store in nest.stores))
    nests = alike or nests
    rows, (at,) = iterate((reduce(dim.maximum, (points(nest.rows) for nest in nests)),), "i")
    columns, (along,) = iterate((points(nests[0].columns),), "j")
    stores: list[Store] = []
    for nest in nests:
        count = points(nest.rows)
        row = unflatten(dim.minimum(at, count - 1), tuple(v.extent for v in nest.rows))
        column = unflatten(along, tuple(v.extent for v in nest.columns))
        values = dict(zip(nest.rows + nest.columns, (*row, *column), strict=True))
        moved = nest.substitute(values, rows, columns).stores
        stores += (replace(store, mask=store.mask & ex.within(at, count)) for store in moved)
    return Nest(rows, columns, tuple(stores))
