"""Packing intermediates into one arena by lifetime, and proving the packing right."""

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from legato._util.errors import CompileError
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.plan import Branch, Buffer, LaunchStep, Loop, Plan, Step
from legato.ir import dim

#: Every buffer starts at a multiple of this, which is the most that cuBLASLt makes use of.
ALIGNMENT = 256
# Larger estimates count as this, so that their sums fit in 64 bits.
_MAX_TYPICAL = 1 << 44

#: Buffers from the bottom up, each with those that it must lie above.
Stacking: TypeAlias = Mapping[Buffer, tuple[Buffer, ...]]


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """The first and last time at which each arena buffer matters, counting launches in order."""
    spans: dict[Buffer, tuple[int, int]] = {}
    clock = itertools.count()

    def touch(buffers: Iterable[Buffer]) -> set[Buffer]:
        time = next(clock)
        touched = [buffer for buffer in buffers if buffer.home == "arena"]
        spans.update({buffer: (spans.get(buffer, (time,))[0], time) for buffer in touched})
        return set(touched)

    def visit(block: Sequence[Step]) -> set[Buffer]:
        touched: set[Buffer] = set()
        for step in block:
            if isinstance(step, LaunchStep):
                touched |= touch(step.buffers)
            elif isinstance(step, Branch):
                touched |= touch([step.predicate]) | visit(step.then) | visit(step.otherwise)
            else:
                start = next(clock)
                inside = touch([step.predicate]) | visit(step.body)
                # What came from before the loop is needed again by its next trip.
                touch(buffer for buffer in inside if spans[buffer][0] < start)
                touched |= inside
        return touched

    visit(steps)
    return spans


def plan_stacking(steps: Sequence[Step]) -> Stacking:
    """Decide, for typical sizes, which of any two buffers that are live together lies lower.

    Only neighbours are listed. The rest follows from them.
    """
    spans = lifetimes(steps)
    offsets = _first_fit(spans)
    below: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in spans}
    live: list[Buffer] = []
    by_end = sorted(spans, key=lambda buffer: -spans[buffer][1])
    for buffer, (start, _) in spans.items():
        while spans[by_end[-1]][1] < start:
            del live[bisect.bisect_left(live, offsets[by_end.pop()], key=offsets.__getitem__)]
        place = bisect.bisect_left(live, offsets[buffer], key=offsets.__getitem__)
        below[buffer] += live[max(place - 1, 0) : place]
        for above in live[place : place + 1]:
            below[above].append(buffer)
        live.insert(place, buffer)
    stacking = {buffer: tuple(below[buffer]) for buffer in sorted(spans, key=offsets.__getitem__)}
    check_stacking(steps, stacking)
    return stacking


def _first_fit(spans: Mapping[Buffer, tuple[int, int]]) -> dict[Buffer, int]:
    """Offsets for typical sizes: the largest buffer first, each in the lowest gap that holds it."""
    sizes = {b: aligned(min(max(estimate(b.nbytes), 1), _MAX_TYPICAL)) for b in spans}
    # The first and last time, and the start and end, of those placed so far, from the bottom up.
    placed = np.zeros((4, len(spans)), np.int64)
    offsets: dict[Buffer, int] = {}
    for count, buffer in enumerate(sorted(spans, key=lambda b: -sizes[b])):
        (first, last), size = spans[buffer], sizes[buffer]
        firsts, lasts, starts, ends = placed[:, :count]
        rivals = (firsts <= last) & (lasts >= first)
        floors = np.maximum.accumulate(np.concatenate([[0], ends[rivals]]))
        fits = np.append(floors[:-1] + size <= starts[rivals], True)
        offsets[buffer] = offset = int(floors[fits.argmax()])
        place = starts.searchsorted(offset, "right")
        placed[:, place + 1 : count + 1] = placed[:, place:count]
        placed[:, place] = first, last, offset, offset + size
    return offsets


@dataclass(frozen=True)
class Layout:
    """The byte range of each arena buffer for particular sizes."""

    ranges: Mapping[Buffer, range]
    nbytes: int


def lay_out(plan: Plan, sizes: Mapping[str, int]) -> Layout:
    ranges: dict[Buffer, range] = {}
    evaluate, top = dim.evaluator(sizes), 0
    for buffer, below in plan.stacking.items():
        floor = 0
        for other in below:
            if ranges[other].stop > floor:
                floor = ranges[other].stop
        start = aligned(floor)
        ranges[buffer] = span = range(start, start + evaluate(buffer.nbytes))
        if span.stop > top:
            top = span.stop
    return Layout(ranges, top)


def _apart(stacking: Stacking, bits: Mapping[Buffer, int]) -> dict[Buffer, int]:
    """For each buffer, the bits of those that lie wholly above or below it at every size."""
    lower, higher = dict.fromkeys(stacking, 0), dict.fromkeys(stacking, 0)
    for buffer, below in stacking.items():
        for other in below:
            lower[buffer] |= lower[other] | bits[other]
    for buffer, below in reversed(list(stacking.items())):
        for other in below:
            higher[other] |= higher[buffer] | bits[buffer]
    return {buffer: lower.pop(buffer) | higher.pop(buffer) for buffer in stacking}


def check_stacking(steps: Sequence[Step], stacking: Stacking) -> None:
    """Raise if, at any sizes, a launch could read bytes that another buffer has overwritten.

    This plays the steps through, each loop until a trip spoils nothing more, and
    does not rely on `lifetimes`. Sets of buffers are bit masks.
    """
    bits = {buffer: 1 << n for n, buffer in enumerate(stacking)}
    apart = _apart(stacking, bits)
    stored = {buffer for buffer in stacking if not dim.same(buffer.nbytes, 0)}

    def need(buffers: Iterable[Buffer], intact: int, step: Step) -> None:
        if any(buffer in stored and not intact & bits[buffer] for buffer in buffers):
            ops = ", ".join(step.origin.ops)
            raise CompileError(f"invalid memory plan: live buffers overlap at {ops}")

    def play(block: Sequence[Step], intact: int) -> int:
        for step in block:
            if isinstance(step, LaunchStep):
                need(step.reads + step.updates, intact, step)
                for written in filter(stored.__contains__, step.writes):
                    intact = intact & apart[written] | bits[written]
                need(step.buffers, intact, step)
                continue
            need([step.predicate], intact, step)
            if isinstance(step, Loop):
                while (kept := intact & play(step.body, intact)) != intact:
                    intact = kept
                    need([step.predicate], intact, step)
            else:
                intact = play(step.then, intact) & play(step.otherwise, intact)
        return intact

    play(steps, 0)
