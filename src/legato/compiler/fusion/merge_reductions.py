"""Giving one launch to reductions that read the same elements.

Two with the same rows become one nest. Sums down the columns, as of a norm's weight gradient, join
a reduction along the rows: each block adds up those of the rows that it takes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from legato.compiler.backend import Backend
from legato.compiler.fusion.nest_tasks import Slots, reduction_of
from legato.compiler.fusion.orientation import orient
from legato.compiler.fusion.tasks import Task
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Value
from legato.loops import expr as ex
from legato.loops.expr import TRUE, Expr, Substitution
from legato.loops.index import Variable, digits, flat_position, points
from legato.loops.nest import Nest, Store

# How many launches apart two may be. Moving one further would keep its buffers alive for longer.
_MAX_DISTANCE = 16
# With no more elements than this, a reduction costs little but its launch.
_SMALL = 1 << 18
# These bound one kernel's code and arguments.
_MAX_EXPRESSIONS = 400
_MAX_BUFFERS = 32


def merge_reductions(
    tasks: Iterable[Task], outputs: Sequence[Value], backend: Backend
) -> list[Task]:
    tasks = list(tasks)
    # The last round joins the launches that add up partial column sums.
    for across in (False, True, False):
        tasks = _Merger(tasks, outputs, backend, across).run()
    return tasks


class _Merger:
    """With `across`, it merges reductions of which one's rows are the other's columns."""

    def __init__(
        self, tasks: list[Task], outputs: Sequence[Value], backend: Backend, across: bool
    ) -> None:
        self.pending, self.backend, self.across = tasks[::-1], backend, across
        self.done: list[Task] = []
        self.readers = Counter([*outputs, *(value for task in tasks for value in _needs(task))])

    def run(self) -> list[Task]:
        while self.pending:
            task = self.pending.pop()
            if not any(self.merge(place, task) for place in self.partners(task)):
                self.done.append(task)
        return self.done

    def partners(self, task: Task) -> Iterator[int]:
        if not _is_plain(task):
            return
        for place in reversed(range(max(len(self.done) - _MAX_DISTANCE, 0), len(self.done))):
            other = self.done[place]
            buffers = {*other.reads, *other.writes}
            if not _is_plain(other):
                continue
            gains = _is_small(*_sizes(task)) or not buffers.isdisjoint(task.reads)
            if gains and len(buffers | {*task.reads, *task.writes}) <= _MAX_BUFFERS:
                yield place

    def merge(self, place: int, later: Task) -> bool:
        earlier, between = self.done[place], self.done[place + 1 :]
        moves_up = all(set(x.writes).isdisjoint(later.reads) for x in between)
        moves_down = all(
            set(_needs(x)).isdisjoint(earlier.writes)
            and set(x.starts_as.values()).isdisjoint(earlier.reads)
            for x in between
        )
        merged = self.merged(earlier, later) if moves_up or moves_down else None
        if merged is None:
            return False
        self.readers.subtract([*earlier.reads, *later.reads])
        self.readers.update(value for task in merged for value in task.reads)
        # They are looked at again, as they may now suit an earlier one.
        self.pending += reversed([*merged, *between] if moves_up else [*between, *merged])
        del self.done[place:]
        return True

    def merged(self, earlier: Task, later: Task) -> list[Task] | None:
        (rows, columns), sizes = (_sizes(task) for task in (earlier, later))
        if not dim.same_shape(sizes, (columns, rows) if self.across else (rows, columns)):
            return None
        if self.across and (earlier.origin.checks or later.origin.checks):
            return None
        slots = Slots()
        first, second = slots.nest(earlier), slots.nest(later)
        if self.across:
            nests = self.with_column_sums(first, second, slots, first_hosts=True)
            nests = nests or self.with_column_sums(second, first, slots, first_hosts=False)
        else:
            nests = self.with_same_rows(first, _over(second, first.rows, first.columns))
        if not nests or len(nests[0].expressions()) > _MAX_EXPRESSIONS:
            return None
        unread = {v for v in earlier.writes if self.readers[v] == (v in later.reads)}
        unread -= {slots.values[x.detail] for nest in nests for x in nest.loads()}
        live = tuple(x for x in nests[0].stores if slots.values[x.slot] not in unread)
        nests[0] = replace(nests[0], stores=live)
        return [slots.task(nest, [earlier, later]) for nest in nests]

    def with_same_rows(self, first: Nest, second: Nest) -> list[Nest] | None:
        """Either may have column sums already."""
        sums = len(first.column_sums()) + len(second.column_sums())
        if sums and self.backend.column_sum_blocks(first, sums) is None:
            return None
        return _joined(replace(first, piece=first.piece or second.piece), second)

    def with_column_sums(
        self, host: Nest, guest: Nest, slots: Slots, *, first_hosts: bool
    ) -> list[Nest] | None:
        """`host` with partial sums for `guest`, and what is left of that."""
        if guest.piece or len(guest.passes()) != 1 or not all(map(guest.is_per_row, guest.stores)):
            return None
        (sums,) = guest.passes()
        if any((x.detail.kind, x.dtype) != ("sum", dtypes.float32) for x in sums):
            return None
        is_needed = not {x.slot for x in guest.stores}.isdisjoint(x.detail for x in host.loads())
        if (is_needed and not first_hosts) or orient(host).across or not orient(guest).across:
            return None
        count = self.backend.column_sum_blocks(host, len(sums) + len(host.column_sums()))
        if count is None:
            return None
        piece, length = Variable("piece", count), points(host.columns)
        change = _renumbering(guest, host.columns, host.rows)
        stores, combined = [], {}
        for x in sums:
            slot, start = slots.temporary(count * length, x.dtype), piece.value * length
            stores.append(Store(slot, start + flat_position(host.columns), change.expr(x.args[0])))
            partial = ex.load(slot, start + flat_position(guest.rows))
            combined[x] = ex.reduce("sum", partial, [piece])
        joined = _joined(replace(host, piece=piece), replace(host, stores=tuple(stores)))
        change = Substitution({}, combined)
        rest = Nest(guest.rows, (piece,), tuple(store.changed(change) for store in guest.stores))
        return joined and [*joined, rest]


def _needs(task: Task) -> tuple[Value, ...]:
    return (*task.reads, *task.starts_as.values())


def _is_plain(task: Task) -> bool:
    return reduction_of(task) is not None and not task.starts_as


def _sizes(task: Task) -> tuple[Size, Size]:
    nest = reduction_of(task)
    assert nest is not None
    return points(nest.rows), points(nest.columns)


def _is_small(rows: Size, columns: Size) -> bool:
    return dim.at_least(_SMALL, rows * columns)


def _renumbering(nest: Nest, rows: Sequence[Variable], columns: Sequence[Variable]) -> Substitution:
    """Puts other variables, with as many points, in place of those of `nest`."""
    values = digits(flat_position(rows), nest.rows) | digits(flat_position(columns), nest.columns)
    return Substitution(values)


def _over(nest: Nest, rows: tuple[Variable, ...], columns: tuple[Variable, ...]) -> Nest:
    change = _renumbering(nest, rows, columns)
    stores = tuple(store.changed(change) for store in nest.stores)
    return replace(nest, rows=rows, columns=columns, stores=stores)


def _joined(first: Nest, second: Nest) -> list[Nest] | None:
    """One nest for two over the same variables, if that saves a reading or much of their time.

    Whatever the second reads of the first's results must be what it stores at the same point.
    """
    stored = {x.slot for x in first.stores}
    values = {ex.load(x.slot, x.offset): x.value for x in first.stores if x.mask is TRUE}
    loads: set[Expr] = {x for x in second.loads() if not x.variables.isdisjoint(first.columns)}
    shared = loads & {*first.loads(), *values}
    saves = any(not first.rows or not x.variables.isdisjoint(first.rows) for x in shared)
    if not (saves or _is_small(points(first.rows), points(first.columns))):
        return None
    change = Substitution({}, values)
    nest = replace(first, stores=(*first.stores, *(x.changed(change) for x in second.stores)))
    return [nest] if stored.isdisjoint(x.detail for x in nest.loads()) else None
