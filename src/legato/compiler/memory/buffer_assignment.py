"""Giving each value a buffer: updates in place, loop carries, donation, and copies."""

import functools
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import cast

from legato.compiler.backend import Backend, PersistentCall
from legato.compiler.fusion.tasks import (
    Block,
    Job,
    Origin,
    Repeat,
    Task,
    TemplateCall,
)
from legato.compiler.memory.copies import Move, clearing_step, copy_jobs, with_copies
from legato.compiler.plan import Branch, Buffer, LaunchStep, Loop, Step
from legato.ir import dim
from legato.ir.graph import Value
from legato.loops import expr as ex
from legato.loops.expr import Expr, Slot
from legato.loops.nest import Nest, Store
from legato.ops.core.storage import Data


class Assigner:
    """Turns a program's blocks into steps."""

    def __init__(self, backend: Backend) -> None:
        self.lower = functools.cache(backend.lower)
        self.max_loads_first = backend.costs.max_loads_first
        self.constants: dict[Data, Buffer] = {}
        self.check_ids = itertools.count(1)

    def program(
        self, block: Block, donated: Container[int]
    ) -> tuple[list[Buffer], list[Step], list[Buffer]]:
        """The inputs, steps and outputs of the outermost block."""
        inputs = [Buffer("input", value.type.nbytes) for value in block.inputs]
        owned = [buffer for n, buffer in enumerate(inputs) if n in donated]
        scope = _Scope(self, block, inputs, set(owned))
        outputs: list[Buffer] = []
        taken: set[Buffer] = set()
        for value in block.outputs:
            # A state that keeps its own buffer keeps its address, so graphs need no patching.
            near = scope.read_by_maker(value)
            spare = [b for b in owned if b not in taken and dim.same(b.nbytes, value.type.nbytes)]
            spare.sort(key=lambda buffer: buffer not in near)
            output = next((b for b in spare if scope.settle(value, b)), None)
            outputs.append(output or Buffer("output", value.type.nbytes))
            taken.add(outputs[-1])
        return inputs, scope.steps(outputs), outputs

    def copies(self, moves: Sequence[Move], origin: Origin) -> Iterator[LaunchStep]:
        for job, sources, targets in copy_jobs(moves):
            yield LaunchStep(self.lower(job), sources, targets, origin, job=job)

    def then_copies(self, steps: list[Step], moves: Sequence[Move]) -> list[Step]:
        """`steps`, and then `moves` as if all at once."""
        step = steps[-1] if steps and moves else None
        if isinstance(step, LaunchStep) and (
            both := with_copies(step, moves, self.max_loads_first)
        ):
            return [*steps[:-1], replace(step, call=self.lower(both.job), **both._asdict())]
        # A source that is also a target, as in a swap, is set aside first.
        overwritten = {move.target for move in moves}
        first, last = [], []
        for move in moves:
            if move.source in overwritten:
                first.append(move._replace(target=Buffer("arena", move.type.nbytes)))
                last.append(move._replace(source=first[-1].target))
            else:
                last.append(move)
        origin = Origin(("copy",), None, unfused="a result needs a buffer of its own")
        return [*steps, *self.copies(first, origin), *self.copies(last, origin)]


def _reads_only_what_it_writes(task: Task, operands: Container[Value], result: Value) -> bool:
    """Whether each element of `operands` is read only by the thread that stores it of `result`."""
    job = task.work
    if not isinstance(job, Job):
        return False
    slots = [s for s, v in zip(job.input_slots, task.reads, strict=True) if v in operands]
    if isinstance(job.work, TemplateCall):
        return _overwrites_safely(job.work, slots, job.output_slots[task.writes.index(result)])
    if not isinstance(job.work, Nest):
        return False
    nest = job.work
    store = nest.stores[task.writes.index(result)]
    if job.bundled and slots and store.mask is not ex.TRUE:
        return False
    # One thread stores a row's value while the others may still need it for their elements.
    if nest.columns and nest.is_per_row(store) and not all(map(nest.is_per_row, nest.stores)):
        return False
    return _loads_at(store, slots, nest.loads())


def _loads_at(store: Store, slots: Container[Slot], loads: Iterable[Expr]) -> bool:
    """Whether those of `loads` that are from `slots` are all of the element that `store` writes."""
    return all(
        dim.same(x.position, store.offset) and x.detail.dtype == store.slot.dtype
        for x in loads
        if x.op == "load" and x.detail in slots
    )


def _overwrites_safely(call: TemplateCall, slots: Container[Slot], target: Slot) -> bool:
    roots = [root for group in call.stores for store in group for root in store.roots]
    for operand, result in call.template.in_place:
        others = ex.walk([*call.loads[:operand], *call.loads[operand + 1 :], *roots])
        if not any(x.op == "load" and x.detail in slots for x in others):
            own = ex.walk([call.loads[operand]])
            if any(s.slot == target and _loads_at(s, slots, own) for s in call.stores[result]):
                return True
    return False


class _Scope:
    """One block. Values that follow each other in place form a chain, named by its first."""

    def __init__(
        self, assigner: Assigner, block: Block, inputs: Sequence[Buffer], owned: Container[Buffer]
    ) -> None:
        self.assigner = assigner
        self.block = block
        self.buffers = dict(zip(block.inputs, inputs, strict=True))
        for value, data in block.constants.items():
            self.buffers[value] = assigner.constants.setdefault(
                data, Buffer("constant", data.type.nbytes)
            )
        self.read_only = {value for value, buffer in self.buffers.items() if buffer not in owned}
        self.heads: dict[Value, Value] = {}
        self.born: dict[Value, int] = {}
        self.dies: dict[Value, float] = {}
        self._form_chains()

    def _form_chains(self) -> None:
        last_use: dict[Value, float] = {}
        for time, task in enumerate(self.block.tasks):
            last_use.update(dict.fromkeys((*task.reads, *task.starts_as.values()), time))
        last_use.update(dict.fromkeys(self.block.outputs, math.inf))
        self.dies = dict(last_use)
        for time, task in enumerate(self.block.tasks):
            taken = set()
            for value in task.writes:
                source = task.starts_as.get(value)
                free = source and source not in taken and source not in self.read_only
                if (
                    source
                    and free
                    and last_use[source] == time
                    and (
                        source not in task.reads
                        or _reads_only_what_it_writes(task, [source], value)
                    )
                ):
                    taken.add(source)
                    self.heads[value] = self.head(source)
                else:
                    self.born[value] = time
                self.dies[self.head(value)] = last_use.get(value, time)

    def head(self, value: Value) -> Value:
        return self.heads.get(value, value)

    def buffer(self, value: Value) -> Buffer:
        head = self.head(value)
        return self.buffers.setdefault(head, Buffer("arena", head.type.nbytes))

    def settle(self, value: Value, target: Buffer) -> bool:
        """Have `value` computed straight into `target` if that is safe, and say if it will be."""
        head = self.head(value)
        if head not in self.buffers:
            occupants = (v for v, buffer in self.buffers.items() if buffer is target)
            if all(self._gives_way(occupant, head) for occupant in occupants):
                self.buffers[head] = target
        return self.buffers.get(head) is target

    def _gives_way(self, occupant: Value, newcomer: Value) -> bool:
        """Whether the chain of `occupant` is last read before `newcomer` replaces it."""
        dies, time = self.dies.get(occupant, -1), self.born[newcomer]
        if dies != time:
            return dies < time
        task = self.block.tasks[time]
        readers = [value for value in task.reads if self.head(value) is occupant]
        return not task.starts_as and _reads_only_what_it_writes(task, readers, newcomer)

    def read_by_maker(self, value: Value) -> set[Buffer]:
        """The buffers, of those settled so far, that the task which starts `value` reads."""
        time = self.born.get(self.head(value))
        reads = () if time is None else map(self.head, self.block.tasks[time].reads)
        return {self.buffers[head] for head in reads if head in self.buffers}

    def steps(self, targets: Sequence[Buffer]) -> list[Step]:
        """The block's steps, which leave its outputs in `targets`."""
        pairs = zip(self.block.outputs, targets, strict=True)
        unsettled = [(value, target) for value, target in pairs if not self.settle(value, target)]
        steps = [step for task in self.block.tasks for step in self._task_steps(task)]
        moves = [Move(value.type, self.buffer(value), target) for value, target in unsettled]
        return self.assigner.then_copies(steps, moves)

    def _task_steps(self, task: Task) -> Iterator[Step]:
        assigner, work = self.assigner, task.work
        reads, writes = (tuple(map(self.buffer, values)) for values in (task.reads, task.writes))
        moves = [
            Move(value.type, self.buffer(source), self.buffer(value))
            for value, source in task.starts_as.items()
            if value not in self.heads
        ]
        reason = "what it changes is still needed, or was not donated"
        yield from assigner.copies(moves, Origin(("copy",), task.origin.source, unfused=reason))

        if isinstance(work, Job):
            if not isinstance(work.work, Nest):
                slots = zip(work.input_slots, task.reads, strict=True)
                work = replace(
                    work, invariant=frozenset(s for s, v in slots if v in self.read_only)
                )
            updates = tuple(map(self.buffer, task.starts_as))
            check_id = next(assigner.check_ids) if work.checks else 0
            call = assigner.lower(work)
            if work.is_persistent:
                workspace = Buffer("arena", cast(PersistentCall, call).workspace_bytes)
                if not dim.same(workspace.nbytes, 0):
                    yield clearing_step(workspace, task.origin, assigner.lower)
                writes, updates = (*writes, workspace), (*updates, workspace)
            yield LaunchStep(call, reads, writes, task.origin, updates, check_id, job=work)
        elif isinstance(work, Repeat):
            body = _Scope(assigner, work.body, writes + reads, writes).steps(writes)
            yield Loop(writes[0], tuple(body), task.origin)
        else:
            then, otherwise = (
                tuple(_Scope(assigner, block, reads[1:], ()).steps(writes))
                for block in (work.then, work.otherwise)
            )
            yield Branch(reads[0], then, otherwise, task.origin)
