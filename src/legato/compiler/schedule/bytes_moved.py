"""The bytes that a launch reads and writes, as far as its indices tell."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from legato.compiler.fusion.tasks import GemmCall, Job, TemplateCall
from legato.ir import dim
from legato.loops import expr as ex
from legato.loops.expr import Expr, Slot
from legato.loops.index import Variable, points
from legato.loops.nest import Nest, Store


def bytes_touched(job: Job, sizes: Mapping[str, int]) -> int:
    """An upper bound, in which an element counts once as read and once as written."""
    reached = _elements_reached(job, sizes)
    total = 0
    slots, types = job.input_slots + job.output_slots, job.inputs + job.outputs
    for slot, type in zip(slots, types, strict=True):
        whole = dim.evaluate(type.size, sizes)
        total += min(reached.get(slot, whole), whole) * type.dtype.itemsize
    return total


def _elements_reached(job: Job, sizes: Mapping[str, int]) -> Mapping[Slot, int]:
    """A bound for each buffer that the job may use only in part."""
    work = job.work
    if isinstance(work, Nest):
        return _indexed((), work.stores, sizes)
    if isinstance(work, TemplateCall):
        return _indexed(work.loads, [store for group in work.stores for store in group], sizes)
    if isinstance(work, GemmCall):
        call = work.bound(sizes)
        a, b, *_ = job.input_slots
        return {
            a: (call.batch if call.a.batch_stride else 1) * call.m * call.k,
            b: (call.batch if call.b.batch_stride else 1) * call.k * call.n,
        }
    return {}


def _indexed(
    values: Iterable[Expr], stores: Sequence[Store], sizes: Mapping[str, int]
) -> Counter[Slot]:
    """An access reaches at most one element at each point of the variables in its offset."""
    roots = [*values, *(root for store in stores for root in store.roots)]
    accesses = [(x.detail, x.position) for x in ex.walk(roots) if x.op == "load"]
    accesses += [(store.slot, store.offset) for store in stores]
    reached: Counter[Slot] = Counter()
    for slot, offset in {(slot, dim.key(at)): (slot, at) for slot, at in accesses}.values():
        variables = (v for v in dim.variables(offset) if isinstance(v, Variable))
        reached[slot] += dim.evaluate(points(variables), sizes)
    return reached
