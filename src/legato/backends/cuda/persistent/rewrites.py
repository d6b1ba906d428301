"""Rewrites of a loop's steps that save a persistent kernel an exchange, a barrier or code."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from legato.compiler.fusion.tasks import Job, TemplateCall, input_slot, output_slot
from legato.compiler.plan import Buffer, LaunchStep, Step
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr, Slot, Substitution
from legato.loops.index import Variable, digits, flatten, iterate, points
from legato.loops.nest import Nest, Store

# Every block makes a deferred update, which beats a barrier for up to so many elements.
_MAX_DEFERRED = 8192
# A map that follows a GEMV runs only where its columns are, so it may have only so many rows.
_MAX_FOLLOWING_ROWS = 64

#: A step, and those of the plan that it stands for.
Piece: TypeAlias = tuple[Step, tuple[Step, ...]]
_Bindings: TypeAlias = Mapping[Slot, tuple[Buffer, TensorType]]


def template_name(step: Step) -> str:
    is_template = isinstance(step, LaunchStep) and isinstance(step.job.work, TemplateCall)
    return call_of(step).template.name if is_template else ""


def call_of(step: Step) -> TemplateCall:
    assert isinstance(step, LaunchStep)
    assert isinstance(step.job.work, TemplateCall)
    return step.job.work


def buffers_of(step: LaunchStep) -> dict[Slot, Buffer]:
    return dict(zip(step.job.input_slots + step.job.output_slots, step.buffers, strict=True))


def _bindings(step: LaunchStep) -> _Bindings:
    pairs = zip(buffers_of(step).items(), step.job.inputs + step.job.outputs, strict=True)
    return {slot: (buffer, type) for (slot, buffer), type in pairs}


def _stores(work: Nest | TemplateCall) -> list[Store]:
    groups = [work.stores] if isinstance(work, Nest) else work.stores
    return [store for group in groups for store in group]


def _expressions(work: Nest | TemplateCall) -> list[Expr]:
    loads = () if isinstance(work, Nest) else work.loads
    return ex.walk([*loads, *(root for store in _stores(work) for root in store.roots)])


def _renamed(work: Nest | TemplateCall, slots: Mapping[Slot, Slot]) -> Nest | TemplateCall:
    change = Substitution({}, slots=slots)
    if isinstance(work, Nest):
        return replace(work, stores=tuple(store.changed(change) for store in work.stores))
    stores = tuple(tuple(store.changed(change) for store in group) for group in work.stores)
    return replace(work, loads=tuple(map(change.expr, work.loads)), stores=stores)


def _rebuilt(step: LaunchStep, work: Nest | TemplateCall, bindings: _Bindings) -> LaunchStep:
    """`step` with other work, and just the buffers that this uses."""
    expressions = _expressions(work)
    loaded = list(dict.fromkeys(x.detail for x in expressions if x.op == "load"))
    stored = list(dict.fromkeys(store.slot for store in _stores(work)))
    slots = {slot: input_slot(n, bindings[slot][1]) for n, slot in enumerate(loaded)}
    slots |= {slot: output_slot(n, bindings[slot][1]) for n, slot in enumerate(stored)}
    reads, writes = (tuple(bindings[slot][0] for slot in side) for side in (loaded, stored))
    inputs, outputs = (tuple(bindings[slot][1] for slot in side) for side in (loaded, stored))
    checks = any(x.op == "check" for x in expressions)
    return replace(
        step,
        reads=reads,
        writes=writes,
        updates=tuple(buffer for buffer in step.updates if buffer in writes),
        check_id=step.check_id * checks,
        job=Job(_renamed(work, slots), inputs, outputs, step.job.spans, checks),
    )


def with_whole_attention(steps: Sequence[Step]) -> Iterator[Piece]:
    """With each split-KV attention and its merge as one, since a phase does its own merging."""
    rest = list(reversed(steps))
    while rest:
        step = rest.pop()
        joined = _joined(step, rest[-1]) if rest else None
        yield (joined, (step, rest.pop())) if joined else (step, (step,))


def _joined(first: Step, second: Step) -> LaunchStep | None:
    if (template_name(first), template_name(second)) != ("decode_attention", "merge_attention"):
        return None
    assert isinstance(first, LaunchStep)
    assert isinstance(second, LaunchStep)
    parts, merge, buffers = call_of(first), call_of(second), buffers_of(second)
    sources = tuple(buffers[x.detail] for x in merge.loads if x.op == "load")
    # The merge may have been given a buffer that the first kernel was the last to read.
    overwrites = not {*second.writes}.isdisjoint(first.reads)
    if sources != first.writes or overwrites or (first.check_id and second.check_id):
        return None
    apart = {slot: Slot(f"merge_{slot.name}", slot.dtype) for slot in buffers}
    stores = call_of(replace(second, job=replace(second.job, work=_renamed(merge, apart)))).stores
    params = tuple(pair for pair in parts.params if pair[0] not in ("parts", "results"))
    both = replace(
        first,
        origin=replace(
            first.origin if first.check_id else second.origin,
            ops=("attention", *second.origin.ops[1:]),
        ),
        updates=second.updates,
        check_id=first.check_id or second.check_id,
        job=replace(first.job, spans=first.job.spans + second.job.spans),
    )
    bindings = {**_bindings(first), **{apart[s]: x for s, x in _bindings(second).items()}}
    work = replace(parts, params=params, results=merge.results, stores=stores)
    return _rebuilt(both, work, bindings)


def split_off_shared(steps: Sequence[LaunchStep]) -> tuple[list[LaunchStep], list[LaunchStep]]:
    """The maps that are made once for several layers and need none of them, and the other steps.

    They make such things as RoPE's angles. Left where they are first needed, they would give the
    first layer code of its own.
    """
    readers = Counter(x for step in steps for x in {*step.reads})
    uses = Counter(step.job for step in steps)
    shared, others = list[LaunchStep](), list[LaunchStep]()
    read, written = set[Buffer](), set[Buffer]()
    for step in steps:
        is_free = written.isdisjoint(step.buffers) and read.isdisjoint(step.writes)
        is_shared = any(readers[x] > 1 for x in step.writes) and uses[step.job] == 1
        if is_free and not template_name(step) and (not others or (is_shared and not step.updates)):
            shared.append(step)
            continue
        others.append(step)
        read.update(step.reads)
        written.update(step.writes)
    return shared, others


def over_columns(nest: Nest, columns: int) -> Nest:
    """A map as one over a matrix with so many columns."""
    rows = Variable("row", dim.floordiv(points(nest.rows), columns)), Variable("column", columns)
    row = 0 if dim.same(rows[0].extent, 1) else rows[0].value
    return nest.substitute(digits(row * columns + rows[1].value, nest.rows), rows, ())


def followers(gemv: LaunchStep, later: Sequence[LaunchStep]) -> tuple[int, int]:
    """How many of the next steps are maps that each block can make for its own columns of the
    GEMV's results, as a GLU is. Also gives the number of columns that those results have.
    """
    call, buffers = call_of(gemv), buffers_of(gemv)
    #: For each buffer written so far, the length of the rows whose columns the blocks own, or 0.
    owned: dict[Buffer, int] = {}
    for result, stores in zip(call.results, call.stores, strict=True):
        length, column = int(result.shape[-1]), iterate(result.shape, "i")[1][-1]
        for store in stores:
            is_own = _is_at(store.offset, column, length) and buffers[store.slot] not in owned
            owned[buffers[store.slot]] = length * is_own
    touched, columns = {*gemv.buffers}, 0
    for count, step in enumerate(later):
        nest, lengths = step.job.work, {owned[x] for x in step.reads if x in owned}
        if not isinstance(nest, Nest) or nest.columns or step.job.loads_first:
            return count, columns
        length = lengths.pop() if len(lengths) == 1 else 0
        fits = length > 1 and columns in (0, length) and dim.same(points(nest.rows) % length, 0)
        fits = fits and dim.at_least(_MAX_FOLLOWING_ROWS * length, points(nest.rows))
        if not (fits and touched.isdisjoint(step.writes)):
            return count, columns
        nest, buffers = over_columns(nest, length), buffers_of(step)
        column = nest.rows[1].value
        loads = (x for x in nest.loads() if buffers[x.detail] in owned)
        if not all(_is_at(x.position, column, length) for x in loads):
            return count, columns
        for store in nest.stores:
            owned[buffers[store.slot]] = length * _is_at(store.offset, column, length)
        touched, columns = touched | {*step.buffers}, length
    return len(later), columns


def _is_at(offset: Size, column: Size, length: int) -> bool:
    return all(factor % length == 0 for factor in dim.terms(offset - column).values())


def with_deferred_updates(gemv: LaunchStep, targets: Container[Buffer]) -> list[LaunchStep]:
    """`gemv`, and maps that make its updates of `targets` from arrays that it writes whole.

    Every block can then make such an update, as of a KV cache, and read it with no barrier.
    """
    call, bindings = call_of(gemv), dict(_bindings(gemv))
    groups, maps = [], list[Nest]()
    for result, stores in zip(call.results, call.stores, strict=True):
        variables, index = iterate(result.shape, "i")
        at, group = flatten(index, result.shape), []
        for store in stores:
            target = bindings[store.slot][0]
            placing = ex.walk([store.mask, *ex.computed_in(store.offset)])
            is_free = all(x.op != "named" for x in placing) and target in gemv.updates
            if not (is_free and target in targets and dim.at_least(_MAX_DEFERRED, result.size)):
                group.append(store)
                continue
            type = TensorType(result.shape, store.slot.dtype)
            written, read = (Slot(f"{side}_{len(maps)}", type.dtype) for side in ("to", "from"))
            bindings[written] = bindings[read] = Buffer("arena", type.nbytes), type
            group.append(Store(written, at, store.value))
            maps.append(Nest(variables, (), (replace(store, value=ex.load(read, at)),)))
        groups.append(tuple(group))
    if not maps:
        return [gemv]
    update = replace(gemv, origin=replace(gemv.origin, ops=("put",)))
    first = _rebuilt(gemv, replace(call, stores=tuple(groups)), bindings)
    return [first, *(_rebuilt(update, nest, bindings) for nest in maps)]
