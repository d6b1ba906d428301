"""Packing intermediates into one arena by lifetime, and proving the packing right."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from legato.compiler.costs import estimate
from legato.compiler.plan import Branch, Buffer, Loop, Plan, Run, Step
from legato.ir import dim
from legato.ir.errors import CompileError

#: Every buffer starts at a multiple of this, which is the most that cuBLASLt makes use of.
ALIGNMENT = 256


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
            if isinstance(step, Run):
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


def plan_stacking(steps: Sequence[Step]) -> dict[Buffer, tuple[Buffer, ...]]:
    """Decide, for typical sizes, which of any two buffers that are live together lies lower."""
    spans = lifetimes(steps)
    rivals: dict[Buffer, list[Buffer]] = {buffer: [] for buffer in spans}
    live: list[Buffer] = []
    for buffer, (start, _) in spans.items():
        live = [other for other in live if spans[other][1] >= start]
        for other in live:
            rivals[buffer].append(other)
            rivals[other].append(buffer)
        live.append(buffer)

    # Largest first, each in the lowest gap that holds it.
    sizes = {buffer: aligned(max(estimate(buffer.nbytes), 1)) for buffer in spans}
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(spans, key=lambda b: -sizes[b]):
        offset = 0
        for start, size in sorted((offsets[b], sizes[b]) for b in rivals[buffer] if b in offsets):
            if offset + sizes[buffer] <= start:
                break
            offset = max(offset, start + size)
        offsets[buffer] = offset
    return {
        buffer: tuple(other for other in rivals[buffer] if offsets[other] < offsets[buffer])
        for buffer in sorted(spans, key=offsets.__getitem__)
    }


@dataclass(frozen=True)
class Layout:
    """The byte range of each arena buffer for particular sizes."""

    ranges: Mapping[Buffer, range]

    @property
    def nbytes(self) -> int:
        return max((span.stop for span in self.ranges.values()), default=0)


def lay_out(plan: Plan, sizes: Mapping[str, int]) -> Layout:
    ranges: dict[Buffer, range] = {}
    for buffer, below in plan.stacking.items():
        start = aligned(max((ranges[other].stop for other in below), default=0))
        ranges[buffer] = range(start, start + dim.evaluate(buffer.nbytes, sizes))
    layout = Layout(ranges)
    check_layout(plan.steps, layout)
    return layout


def check_layout(steps: Sequence[Step], layout: Layout) -> None:
    """Raise if any launch could read bytes that another buffer has overwritten.

    This plays the steps through, each loop until a trip spoils nothing more, and
    does not rely on `lifetimes`.
    """
    ranges = layout.ranges

    def overlap(a: Buffer, b: Buffer) -> bool:
        first, second = ranges[a], ranges[b]
        return a is not b and max(first.start, second.start) < min(first.stop, second.stop)

    def need(buffers: Iterable[Buffer], intact: set[Buffer], step: Step) -> None:
        if any(buffer in ranges and buffer not in intact for buffer in buffers):
            ops = ", ".join(step.origin.ops)
            raise CompileError(f"invalid memory plan: live buffers overlap at {ops}")

    def play(block: Sequence[Step], intact: set[Buffer]) -> set[Buffer]:
        for step in block:
            if isinstance(step, Run):
                need(step.reads + step.updates, intact, step)
                for written in filter(ranges.__contains__, step.writes):
                    intact = {other for other in intact if not overlap(written, other)} | {written}
                need(step.buffers, intact, step)
                continue
            need([step.predicate], intact, step)
            if isinstance(step, Loop):
                before = None
                while intact != before:
                    before, intact = intact, intact & play(step.body, set(intact))
                    need([step.predicate], intact, step)
            else:
                intact = play(step.then, set(intact)) & play(step.otherwise, set(intact))
        return intact

    play(steps, set())
