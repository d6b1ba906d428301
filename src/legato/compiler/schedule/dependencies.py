"""Which launches must wait for which, judged by the bytes that they touch."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

#: For each launch, the earlier ones that it must follow.
Order: TypeAlias = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Footprint:
    """The bytes that a launch reads and writes."""

    reads: Sequence[range]
    writes: Sequence[range]


def prerequisites(footprints: Sequence[Footprint]) -> Order:
    """For each launch, the earlier ones that it must follow, less those that the others imply."""
    spans = [span for f in footprints for span in (*f.reads, *f.writes)]
    edges = sorted({edge for span in spans for edge in (span.start, span.stop)})

    def cells(spans: Sequence[range]) -> list[int]:
        bounds = (
            (bisect.bisect_left(edges, s.start), bisect.bisect_left(edges, s.stop)) for s in spans
        )
        return [cell for first, end in bounds for cell in range(first, end)]

    # Sets of launches are bit masks. For each cell: its last writer, and its readers since.
    writers, readers = [0] * len(edges), [0] * len(edges)
    ancestors: list[int] = []
    found = []
    for number, footprint in enumerate(footprints):
        read, written, hazards = cells(footprint.reads), cells(footprint.writes), 0
        for cell in read:
            hazards |= writers[cell]
        for cell in written:
            hazards |= writers[cell] | readers[cell]
        for cell in read:
            readers[cell] |= 1 << number
        for cell in written:
            writers[cell], readers[cell] = 1 << number, 0
        direct, implied = [], 0
        while hazards:
            direct.append(hazards.bit_length() - 1)
            implied |= ancestors[direct[-1]] | 1 << direct[-1]
            hazards &= ~implied
        ancestors.append(implied)
        found.append(tuple(direct))
    return found


def chained(footprints: Sequence[Footprint]) -> set[int]:
    """Launches that must run one after another: the last, one whose result it reads, and so on."""
    chain = list(range(len(footprints))[-1:])
    for number in reversed(range(len(footprints) - 1)):
        pairs = itertools.product(footprints[number].writes, footprints[chain[-1]].reads)
        if any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs):
            chain.append(number)
    return set(chain)


def in_line(count: int) -> Order:
    return [(n - 1,) * (n > 0) for n in range(count)]


def _critical_path(order: Order, costs: Sequence[float]) -> set[int]:
    ends: list[float] = []
    for earlier, cost in zip(order, costs, strict=True):
        ends.append(cost + max((ends[n] for n in earlier), default=0))
    path, candidates = set(), tuple(range(len(ends)))
    while candidates:
        last = max(candidates, key=ends.__getitem__)
        path.add(last)
        candidates = order[last]
    return path


def in_branches(
    footprints: Sequence[Footprint], costs: Sequence[float], branches: int
) -> tuple[Order, float]:
    """An order in which at most `branches` launches run at once, and about how long it takes.

    The longest chain of prerequisites has a branch to itself.
    """
    order = prerequisites(footprints)
    critical = _critical_path(order, costs)
    top = max((span.stop for f in footprints for span in (*f.reads, *f.writes)), default=0)
    free, placed = [0.0] * branches, []
    ends: list[float] = []
    for number, (footprint, earlier) in enumerate(zip(footprints, order, strict=True)):
        ready = max((ends[n] for n in earlier), default=0.0)
        # The branch that lets it start first and, of those, that has been idle for the least time.
        choices = [0] if number in critical else range(1, branches)
        _, _, branch = min((max(free[n], ready), -free[n], n) for n in choices)
        free[branch] = max(free[branch], ready) + costs[number]
        ends.append(free[branch])
        # A branch is one more byte, which each of its launches writes.
        placed.append(
            Footprint(footprint.reads, [*footprint.writes, range(top + branch, top + branch + 1)])
        )
    return prerequisites(placed), max(free)
