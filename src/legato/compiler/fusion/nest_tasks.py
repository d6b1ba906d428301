"""Taking the nests out of tasks, and making tasks of new ones."""

from collections.abc import Sequence
from dataclasses import replace

from legato.compiler.fusion.tasks import Job, Task, input_slot, output_slot
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import TensorType, Value
from legato.loops.expr import Slot, Substitution
from legato.loops.nest import Nest


def _nest_of(task: Task) -> Nest | None:
    work = task.work.work if isinstance(task.work, Job) else None
    return work if isinstance(work, Nest) else None


def reduction_of(task: Task) -> Nest | None:
    """Its nest, if that has reductions."""
    nest = _nest_of(task)
    return nest if nest and nest.columns else None


class Slots:
    """Gives each value one slot, so that the nests of different tasks can be put together."""

    def __init__(self) -> None:
        self._slots: dict[Value, Slot] = {}
        self.values: dict[Slot, Value] = {}

    def of(self, value: Value) -> Slot:
        slot = self._slots.setdefault(value, Slot(f"value{len(self._slots)}", value.type.dtype))
        self.values[slot] = value
        return slot

    def temporary(self, size: Size, dtype: DType) -> Slot:
        return self.of(Value(TensorType((size,), dtype)))

    def nest(self, task: Task) -> Nest:
        job = task.work
        assert isinstance(job, Job) and isinstance(job.work, Nest)
        pairs = zip(job.input_slots + job.output_slots, task.reads + task.writes, strict=True)
        return _renamed(job.work, {slot: self.of(value) for slot, value in pairs})

    def task(self, nest: Nest, sources: Sequence[Task]) -> Task:
        """The task for a nest that does some or all of the work of `sources`."""
        reads = tuple(dict.fromkeys(self.values[x.detail] for x in nest.loads()))
        writes = tuple(self.values[store.slot] for store in nest.stores)
        names = {self.of(v): input_slot(n, v.type) for n, v in enumerate(reads)}
        names |= {self.of(v): output_slot(n, v.type) for n, v in enumerate(writes)}
        spans = [span for x in sources if isinstance(x.work, Job) for span in x.work.spans]
        job = Job(
            _renamed(nest, names),
            tuple(value.type for value in reads),
            tuple(value.type for value in writes),
            tuple(dict.fromkeys([*spans, *(value.type.size for value in reads + writes)])),
            any(x.op == "check" for x in nest.expressions()),
        )
        ops = tuple(dict.fromkeys(op for x in sources for op in x.origin.ops))
        starts_as = {v: x.starts_as[v] for x in sources for v in writes if v in x.starts_as}
        checks = tuple(dict.fromkeys(check for x in sources for check in x.origin.checks))
        origin = replace(sources[-1].origin, ops=ops, checks=checks)
        return Task(job, reads, writes, origin, starts_as)


def store_repeated(
    tasks: Sequence[Task], outputs: Sequence[Value]
) -> tuple[list[Task], tuple[Value, ...]]:
    """Each result needs a buffer of its own. A nest stores a repeated one twice, with no copy."""
    tasks, results = list(tasks), dict[int, Value]()
    writers = {value: n for n, task in enumerate(tasks) for value in task.writes}
    seen = set[Value]()
    for place, value in enumerate(outputs):
        task = tasks[writers[value]] if value in seen and value in writers else None
        seen.add(value)
        if task and _nest_of(task) and not task.starts_as:
            slots, results[place] = Slots(), Value(value.type)
            nest = slots.nest(task)
            (store,) = (x for x in nest.stores if x.slot == slots.of(value))
            stores = *nest.stores, replace(store, slot=slots.of(results[place]))
            tasks[writers[value]] = slots.task(replace(nest, stores=stores), [task])
    return tasks, tuple(results.get(place, value) for place, value in enumerate(outputs))


def _renamed(nest: Nest, slots: dict[Slot, Slot]) -> Nest:
    change = Substitution({}, slots=slots)
    return replace(nest, stores=tuple(store.changed(change) for store in nest.stores))
