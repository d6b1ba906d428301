"""The pass that gives a loop, or the longest runs of its body, one persistent kernel."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from legato.backends.cuda.persistent import (
    codegen,
    payoff,
    rewrites,
    schedule,
    streaming,
    templates,
)
from legato.backends.cuda.persistent.nests import most
from legato.backends.cuda.target import Target
from legato.compiler.backend import Call
from legato.compiler.fusion.orientation import orient
from legato.compiler.fusion.tasks import GemmCall, Job, Origin, Persistent, TemplateCall
from legato.compiler.memory.copies import clearing_step
from legato.compiler.plan import Branch, Buffer, LaunchStep, Loop, PersistentStep, Step
from legato.ir import dim, dtypes
from legato.ir.graph import TensorType
from legato.loops.index import points
from legato.loops.nest import Nest

# A persistent kernel has too few threads to fill the memory's bandwidth with a map or a reduction.
# It takes so many points, or so many if neighbouring threads would not read neighbours. A size with
# no bound is taken to be typical, and the smaller limit leaves it room to be much more.
_MAX_POINTS, _MAX_SCATTERED_POINTS = 1 << 20, 1 << 14
# Fewer steps would save too little to be worth a launch in each trip, and its compilation.
_MIN_STEPS_OF_RUN = 8


@dataclass(frozen=True)
class _Named:
    name: str

    def name_at(self, sizes: Mapping[str, int]) -> str:
        return self.name


def make_persistent(
    steps: Sequence[Step], target: Target, lower: Callable[[Job], Call], declined: list[str]
) -> list[Step]:
    """`declined` gains a line for each loop that stays one of a CUDA graph."""
    return list(_Pass(steps, target, lower, declined).block(steps))


def _uses(steps: Sequence[Step]) -> Iterator[Buffer]:
    for step in steps:
        if isinstance(step, LaunchStep):
            yield from step.buffers
        else:
            yield step.predicate
            yield from _uses(step.body if isinstance(step, Loop) else step.then + step.otherwise)


class _Pass:
    def __init__(
        self,
        steps: Sequence[Step],
        target: Target,
        lower: Callable[[Job], Call],
        declined: list[str],
    ) -> None:
        self.steps, self.target, self.lower, self.declined = steps, target, lower, declined
        self.unsupported_template = functools.cache(templates.unsupported)

    def block(self, steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, Loop):
                yield from self._loop(step)
            elif isinstance(step, Branch):
                then, otherwise = (tuple(self.block(x)) for x in (step.then, step.otherwise))
                yield replace(step, then=then, otherwise=otherwise)
            else:
                yield step

    def _loop(self, loop: Loop) -> list[Step]:
        if reason := self._unsupported_target():
            self._decline(loop, reason)
            return [replace(loop, body=tuple(self.block(loop.body)))]
        pieces = list(rewrites.with_whole_attention(loop.body))
        written = {x for step, _ in pieces if isinstance(step, LaunchStep) for x in step.writes}
        written |= {*_uses([step for step, _ in pieces if not isinstance(step, LaunchStep)])}
        has_gemv = any(rewrites.template_name(step) in streaming.GEMVS for step, _ in pieces)
        reasons = [self._unsupported(step, written, has_gemv) for step, _ in pieces]
        whole = next(filter(None, reasons), "") or self._merged(pieces, loop, loop.predicate)
        if not isinstance(whole, str):
            return [self._clearing(whole), whole]
        self._decline(loop, whole)
        before, body = list[Step](), list[Step]()
        for is_apart, run in itertools.groupby(
            zip(pieces, reasons, strict=True), lambda x: bool(x[1])
        ):
            run_pieces = [piece for piece, _ in run]
            is_long = any(reasons) and not is_apart and len(run_pieces) >= _MIN_STEPS_OF_RUN
            if is_long and not isinstance(merged := self._merged(run_pieces, loop, None), str):
                before.append(self._clearing(merged))
                body.append(merged)
            else:
                body += self.block([step for _, originals in run_pieces for step in originals])
        return [*before, replace(loop, body=tuple(body))]

    def _decline(self, loop: Loop, reason: str) -> None:
        place = f" at {loop.origin.source}" if loop.origin.source else ""
        self.declined.append(f"the loop{place} is not one kernel: {reason}")

    def _unsupported_target(self) -> str:
        if not self.target.has_wgmma:
            return "that needs sm_90"
        return "" if self.target.has_cooperative_launch else "that needs a cooperative launch"

    def _unsupported(self, step: Step, written: set[Buffer], has_gemv: bool) -> str:
        if not isinstance(step, LaunchStep):
            return "it has an inner loop" if isinstance(step, Loop) else "it has a branch"
        work = step.job.work
        if isinstance(work, TemplateCall) and not step.job.is_persistent:
            streams = schedule.streams(step, written)
            return self.unsupported_template(step.job, streams, self.target)
        if not isinstance(work, Nest):
            name = "cuBLASLt" if isinstance(work, GemmCall) else ", ".join(step.origin.ops)
            return f"{name} cannot be a phase"
        count = points(work.rows + work.columns)
        is_bounded = math.isfinite(dim.bounds(count)[1])
        # Beside a GEMV, integers of any number are a page table, stop tokens or the like.
        if not (is_bounded or (has_gemv and _walks_only_integers(work))):
            return "the size of a map or reduction has no bound"
        is_dense = is_bounded and not (work.columns and orient(work).across)
        is_small = most(count) <= (_MAX_POINTS if is_dense else _MAX_SCATTERED_POINTS)
        return "" if is_small and not work.piece else "a map or reduction is too large"

    def _merged(
        self, pieces: Sequence[rewrites.Piece], loop: Loop, predicate: Buffer | None
    ) -> PersistentStep | str:
        """The kernel, or why there is none."""
        steps = [step for step, _ in pieces if isinstance(step, LaunchStep)]
        if not steps:
            return "it does nothing"
        launches = [step for _, originals in pieces for step in originals]
        outside = Counter(_uses(self.steps)) - Counter(_uses(launches))
        plan = schedule.schedule(steps, predicate, outside, self.target.sm_count)
        if not payoff.pays(plan, len(launches), self.target):
            return "that would be slower, as its blocks would exchange too much"
        used = codegen.global_buffers(plan)
        reads, writes = (tuple(x for x in used if (x in plan.written) == side) for side in (0, 1))
        kernel = codegen.generate(plan, reads + writes, self.target)
        if kernel is None:
            return "it has too many steps or arrays"
        for x in kernel.variants:
            self.target.check_launch(x.name, x.threads, x.shared_bytes, x.cluster)
        workspace = Buffer("arena", kernel.workspace_bytes)
        return PersistentStep(
            kernel,
            reads,
            (*writes, workspace),
            loop.origin,
            (*(x for x in writes if x in plan.carried), workspace),
            job=Job(Persistent(), _as_bytes(reads), _as_bytes(writes)),
            phases=tuple(_report(phase, steps[-1]) for phase in plan.phases),
            checks={step.check_id: step.origin for step in steps if step.check_id},
            loops=predicate is not None,
        )

    def _clearing(self, step: PersistentStep) -> LaunchStep:
        return clearing_step(step.writes[-1], step.origin, self.lower)


def _walks_only_integers(nest: Nest) -> bool:
    walked = (x.dtype for x in nest.loads() if x.variables)
    return not any(map(dtypes.is_inexact, (*walked, *(x.slot.dtype for x in nest.stores))))


def _as_bytes(buffers: Sequence[Buffer]) -> tuple[TensorType, ...]:
    return tuple(TensorType((buffer.nbytes,), dtypes.uint8) for buffer in buffers)


def _report(phase: schedule.Phase, last: LaunchStep) -> LaunchStep:
    """The phase as `explain()` and `profile()` show it."""
    if not (parts := phase.parts):
        origin, nothing = Origin((), last.origin.source), Job(Persistent(), (), ())
        return LaunchStep(_Named("exchange"), (), (), origin, job=nothing)
    main = parts[-1].steps[0]
    ops = dict.fromkeys(op for part in parts for step in part.steps for op in step.origin.ops)
    work = main.job.work
    name = "row_reduce" if isinstance(work, Nest) and work.columns else "map"
    call = _Named(rewrites.template_name(main) or name)
    return replace(main, call=call, origin=replace(main.origin, ops=tuple(ops)))
