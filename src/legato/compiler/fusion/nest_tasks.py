"""Taking the nests out of tasks, and making tasks of new ones."""

from collections.abc import Sequence
from dataclasses import replace

from legato.compiler.fusion.tasks import Job, Task, input_slot, output_slot
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import TensorType, Value
from legato.loops.expr import Slot, Substitution
from legato.loops.nest import Nest


def reduction_of(task: Task) -> Nest | None:
    """Its nest, if that has reductions."""
    work = task.work.work if isinstance(task.work, Job) else None
    return work if isinstance(work, Nest) and work.columns else None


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
        return Task(job, reads, writes, replace(sources[-1].origin, ops=ops), starts_as)


def _renamed(nest: Nest, slots: dict[Slot, Slot]) -> Nest:
    change = Substitution({}, slots=slots)
    return replace(nest, stores=tuple(store.changed(change) for store in nest.stores))
