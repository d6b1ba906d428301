"""Which blocks make each step of a persistent kernel, where its arrays lie, and what must wait.

A small map or reduction is *replicated*: every block makes it for itself, so it costs no exchange.
The other steps are *distributed*. Each of those is a phase, with the replicated steps before it.

A small array that the loop writes is in each block's shared memory, and a distributed step's result
gets there through a mailbox. Other arrays stay in global memory. There a block sees what it has
written itself, and needs a grid barrier for the rest.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from legato.backends.cuda.persistent import rewrites, streaming
from legato.backends.cuda.persistent.layout import SMEM_UNIT, rounded_up
from legato.backends.cuda.persistent.nests import most
from legato.compiler.fusion.tasks import Job, TemplateCall
from legato.compiler.plan import Buffer, LaunchStep
from legato.ir import dim
from legato.loops.expr import Expr
from legato.loops.index import points
from legato.loops.nest import Nest

# So many operations take a block about as long as an exchange would. An update gets twice as many,
# since distributing it would cost a barrier.
_MAX_REPLICATED_OPERATIONS = 250_000
# In operations: a function of the math library, and a load from a large array.
_FUNCTION_COST, _GLOBAL_LOAD_COST = 30, 16
# Shared memory for an array, for one that stays there from trip to trip, and for all of them. The
# rest is for the ring.
_MAX_ARRAY_BYTES, _MAX_KEPT_BYTES, _MAX_TOTAL_BYTES = 64 << 10, 16 << 10, 80 << 10


@dataclass(eq=False)
class Part:
    """A step, and the maps that follow it column by column if it is a GEMV."""

    steps: list[LaunchStep]
    is_replicated: bool
    is_streamed: bool = False
    #: The columns that the maps have.
    columns: int = 0
    #: Whether a grid barrier comes before it.
    after_barrier: bool = False

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(buffer for step in self.steps for buffer in step.reads)

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(buffer for step in self.steps for buffer in step.writes)

    @functools.cached_property
    def updates(self) -> frozenset[Buffer]:
        return frozenset(buffer for step in self.steps for buffer in step.updates)


@dataclass(eq=False)
class Phase:
    #: What the phase before has posted.
    received: frozenset[Buffer]
    replicated: list[Part] = field(default_factory=list)
    #: None in a last phase that has only the rest.
    distributed: Part | None = None
    posted: frozenset[Buffer] = frozenset()
    #: Those of `replicated` that only the blocks with a tile of `distributed` need.
    private: frozenset[Part] = frozenset()

    @property
    def parts(self) -> list[Part]:
        return [*self.replicated, *filter(None, [self.distributed])]


@dataclass(frozen=True)
class Schedule:
    blocks: int
    #: That of the loop, or None if the steps are run once.
    predicate: Buffer | None
    phases: Sequence[Phase]
    #: Whether a grid barrier ends the trip.
    ends_with_barrier: bool
    #: Where the arrays in shared memory start.
    offsets: Mapping[Buffer, int]
    shared_bytes: int
    #: Every buffer that is written, and those of them that a trip needs as the last one left them.
    written: frozenset[Buffer]
    carried: frozenset[Buffer]
    #: Those in shared memory that are loaded at the start and stored at the end.
    kept: Sequence[Buffer]

    @property
    def steps(self) -> list[LaunchStep]:
        return [step for phase in self.phases for part in phase.parts for step in part.steps]

    @functools.cached_property
    def matrices(self) -> list[streaming.Matrix]:
        """Those that are streamed."""
        firsts = (x.steps[0] for phase in self.phases for x in phase.parts if x.is_streamed)
        return [x for step in firsts for x in streaming.matrices_of(rewrites.call_of(step))]


def streams(step: LaunchStep, written: Container[Buffer]) -> bool:
    """Whether it is a GEMV whose weights can be fetched at any time."""
    work, buffers = step.job.work, rewrites.buffers_of(step)
    matrices = streaming.matrices_of(work) if isinstance(work, TemplateCall) else []
    return bool(matrices) and not any(
        buffers[slot] in written for x in matrices for slot in (x.slot, x.scales) if slot
    )


def schedule(
    steps: Sequence[LaunchStep], predicate: Buffer | None, outside: Container[Buffer], sm_count: int
) -> Schedule:
    """With a `predicate` the steps are a loop. `outside` has the buffers that other steps use."""
    shared, others = rewrites.split_off_shared(steps)
    parts = list(_parts([*shared, *others]))
    # The loop's test reads the predicate before the first trip, and after each.
    test = Part([], is_replicated=True)
    test.reads = frozenset([predicate] if predicate else [])
    written, carried = set[Buffer](), set[Buffer]()
    for part in (test, *parts):
        carried |= (part.reads | part.updates) - written - _passed_on(part)
        written |= part.writes
    carried &= written
    in_order = list(dict.fromkeys(x for part in parts for s in part.steps for x in s.writes))
    lasting = {x for x in in_order if x in carried or x in outside or x.home != "arena"}
    blocks = 1 if all(part.is_replicated for part in parts) else sm_count
    local = [
        x
        for x in in_order
        if dim.at_least(_MAX_KEPT_BYTES if x in lasting else _MAX_ARRAY_BYTES, x.nbytes)
    ]
    users = Counter(x for part in parts for x in part.reads | part.writes)
    while True:
        local = _settle(parts, local) if blocks > 1 else local
        offsets, shared_bytes = _allocate([*parts, test], local, lasting)
        if shared_bytes <= _MAX_TOTAL_BYTES:
            break
        # All that are alike go, so that layers stay alike. What one part alone uses, as a GLU's
        # inputs are, needs no barrier in global memory.
        burdens = {x: most(x.nbytes) * (1 + (x in lasting or users[x] == 1)) for x in local}
        heaviest = max(burdens.values())
        local = [x for x in local if burdens[x] < heaviest]
    in_global = frozenset(written.difference(local))
    if others and _awaited(parts[: len(shared)], parts[len(shared) :]) & in_global:
        parts[len(shared)].after_barrier = True
    _place_barriers([*parts, test], in_global if blocks > 1 else frozenset(), bool(predicate))
    phases = _phases(parts, frozenset(local), lasting, test.after_barrier)
    kept = [x for x in local if x in lasting]
    arrays = offsets, shared_bytes, frozenset(written), frozenset(carried), kept
    return Schedule(blocks, predicate, phases, test.after_barrier, *arrays)


def _awaited(first: Sequence[Part], later: Sequence[Part]) -> set[Buffer]:
    """What distributed parts of the `first` write for several `later` ones.

    Its barrier comes at once, and not before the first of those, which would then differ.
    """
    readers = Counter(x for part in later for x in part.reads)
    return {x for part in first if not part.is_replicated for x in part.writes if readers[x] > 1}


def _passed_on(part: Part) -> set[Buffer]:
    """What its maps read of its own results."""
    return {x for step in part.steps[:-1] for x in step.writes if x not in step.updates}


def _parts(steps: Sequence[LaunchStep]) -> Iterator[Part]:
    written = {buffer for step in steps for buffer in step.writes}
    last_read = {buffer: n for n, step in enumerate(steps) for buffer in step.reads}
    number = 0
    while number < len(steps):
        step, number = steps[number], number + 1
        if not streams(step, written):
            yield Part([step], _is_small(step))
            continue
        count, columns = rewrites.followers(step, steps[number:])
        maps, number = steps[number : number + count], number + count
        used = {buffer for x in maps for buffer in x.reads}
        awaited = {x for x in step.updates if last_read.get(x, 0) >= number and x not in used}
        gemv, *updates = rewrites.with_deferred_updates(step, awaited)
        yield Part([gemv, *maps], is_replicated=False, is_streamed=True, columns=columns)
        yield from (Part([update], _is_small(update)) for update in updates)


def _is_small(step: LaunchStep) -> bool:
    limit = _MAX_REPLICATED_OPERATIONS * (1 + bool(step.updates))
    return isinstance(step.job.work, Nest) and operations(step.job) <= limit


def operations(job: Job) -> float:
    nest = job.work
    assert isinstance(nest, Nest)
    types = dict(zip(job.input_slots, job.inputs, strict=True))

    def cost(x: Expr) -> int:
        if x.op == "load" and not dim.at_least(_MAX_ARRAY_BYTES, types[x.detail].nbytes):
            return _GLOBAL_LOAD_COST
        is_function = x.op == "call" and not x.detail.startswith("lg_")
        return _FUNCTION_COST if is_function else x.op != "literal"

    each = sum(cost(x) for x in nest.expressions() if x.variables) + len(nest.stores)
    return dim.bounds(points(nest.rows + nest.columns))[1] * each


def _settle(parts: Sequence[Part], local: list[Buffer]) -> list[Buffer]:
    """Distributes the steps that cannot be replicated. Gives the arrays that can still be local.

    A mailbox has a whole array. And blocks cannot each change one global array from what it was.
    """
    while True:
        patched = {x for part in parts if not part.is_replicated for x in part.updates}
        local = [x for x in local if x not in patched]
        in_place = (part for part in parts if part.is_replicated)
        if not (stuck := [x for x in in_place if (x.reads & x.writes).difference(local)]):
            return local
        for part in stuck:
            part.is_replicated = False


def _allocate(
    parts: Sequence[Part], local: Sequence[Buffer], lasting: Container[Buffer]
) -> tuple[dict[Buffer, int], int]:
    """First fit, the largest first. A result that is posted arrives before the next part."""
    spans = {x: (0, len(parts)) for x in local if x in lasting}
    for time, part in enumerate(parts):
        for x in (part.reads | part.writes).intersection(local):
            first, last = spans.get(x, (time, time))
            spans[x] = first, max(last, time)
    sizes = {x: rounded_up(most(x.nbytes), SMEM_UNIT) for x in local}
    offsets: dict[Buffer, int] = {}
    for x in sorted(local, key=lambda x: (x not in lasting, -sizes[x])):
        (first, last), offset = spans[x], 0
        rivals = (y for y in offsets if spans[y][0] <= last and spans[y][1] >= first)
        for start, size in sorted((offsets[y], sizes[y]) for y in rivals):
            if offset + sizes[x] > start:
                offset = max(offset, start + size)
        offsets[x] = offset
    return offsets, max((offsets[x] + sizes[x] for x in local), default=0)


def _place_barriers(parts: Sequence[Part], in_global: frozenset[Buffer], loops: bool) -> None:
    """Every trip gets one at least, which keeps a mailbox from being written before it is read."""
    touched, unseen = set[Buffer](), set[Buffer]()
    for _ in range(1 + loops):
        for part in parts:
            is_last_chance = part is parts[-1] and not any(x.after_barrier for x in parts)
            if is_last_chance or part.reads & unseen or part.writes & touched:
                part.after_barrier = True
            if part.after_barrier:
                touched, unseen = set(), set()
            touched |= (part.reads | part.writes) & in_global
            if not part.is_replicated:
                unseen |= part.writes & in_global


def _phases(
    parts: Sequence[Part], local: frozenset[Buffer], lasting: Container[Buffer], has_tail: bool
) -> list[Phase]:
    users: dict[Buffer, set[Part]] = {}
    for part in parts:
        for x in part.reads | part.updates:
            users.setdefault(x, set()).add(part)
    phases = [Phase(frozenset())]
    for part in parts:
        phase = phases[-1]
        if part.is_replicated:
            phase.replicated.append(part)
            continue
        needed = (x for x in part.writes & local if x in lasting or users.get(x, {part}) - {part})
        phase.distributed, phase.posted = part, frozenset(needed)
        inside = {part}
        for other in reversed(phase.replicated):
            is_shared = any(x in lasting for x in other.writes & local)
            readers = itertools.chain(*(users.get(x, ()) for x in other.writes))
            if not is_shared and inside.union([other]).issuperset(readers):
                inside.add(other)
        phase.private = frozenset(inside - {part})
        phases.append(Phase(phase.posted))
    is_needed = phases[-1].received or phases[-1].replicated or has_tail
    return phases if is_needed else phases[:-1]
