"""The plan: plain data that says what to launch, in what order, on which buffers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from legato._util.errors import OutOfRangeError
from legato.compiler.backend import Call
from legato.compiler.fusion.tasks import Job, Origin
from legato.ir.dim import Size
from legato.ir.graph import Graph
from legato.ops.core.storage import Data


@dataclass(frozen=True, eq=False)
class Buffer:
    home: Literal["input", "output", "constant", "arena"]
    nbytes: Size


@dataclass(frozen=True, eq=False)
class LaunchStep:
    """One launch. Its buffer arguments are `reads`, then `writes`."""

    call: Call
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    origin: Origin
    #: Those of `writes` that it changes only in part.
    updates: tuple[Buffer, ...] = ()
    #: What it sets the error flag to at a bad index, or 0 if it checks none.
    check_id: int = 0
    #: What `call` was lowered from.
    job: Job = field(kw_only=True)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.reads + self.writes


@dataclass(frozen=True, eq=False, kw_only=True)
class PersistentStep(LaunchStep):
    """One launch for many steps. Its last buffer is its workspace."""

    #: For reports: each one's main step, with the ops of all that it has.
    phases: tuple[LaunchStep, ...]
    checks: Mapping[int, Origin]
    #: Whether it is a whole loop, and not a part of one trip.
    loops: bool


@dataclass(frozen=True, eq=False)
class Loop:
    """Repeats `body` for as long as the boolean in `predicate` is true."""

    predicate: Buffer
    body: tuple[Step, ...]
    origin: Origin


@dataclass(frozen=True, eq=False)
class Branch:
    predicate: Buffer
    then: tuple[Step, ...]
    otherwise: tuple[Step, ...]
    origin: Origin


Step: TypeAlias = LaunchStep | Loop | Branch


def runs(steps: Iterable[Step]) -> Iterator[LaunchStep]:
    """Every launch, those inside loops and branches too."""
    for step in steps:
        if isinstance(step, LaunchStep):
            yield step
        else:
            yield from runs(step.body if isinstance(step, Loop) else step.then + step.otherwise)


def has_loops(steps: Iterable[Step]) -> bool:
    return any(
        step.job.is_persistent
        if isinstance(step, LaunchStep)
        else isinstance(step, Loop) or has_loops(step.then + step.otherwise)
        for step in steps
    )


@dataclass(frozen=True, eq=False)
class Plan:
    inputs: tuple[Buffer, ...]
    #: Each is a new allocation or a donated input, and no two are the same.
    outputs: tuple[Buffer, ...]
    constants: Mapping[Buffer, Data]
    steps: tuple[Step, ...]
    #: The arena's buffers from the bottom up, each with those that it must lie above.
    stacking: Mapping[Buffer, tuple[Buffer, ...]]
    #: What to run once, as the plan is loaded, for the constants that are `Prepacked`.
    prepacking: Graph | None = None
    #: For `explain()`: the ops whose kernels declined them, the loops that stay apart, and why.
    declined: tuple[str, ...] = ()

    @property
    def checks(self) -> dict[int, Origin]:
        return {n: origin for run in runs(self.steps) for n, origin in checks_of(run).items()}


def checks_of(run: LaunchStep) -> Mapping[int, Origin]:
    if isinstance(run, PersistentStep):
        return run.checks
    return {run.check_id: run.origin} if run.check_id else {}


def index_error(origin: Origin) -> OutOfRangeError:
    """The error for an error flag that the launch from `origin` has set."""
    (message, source), *others = origin.checks
    detail = "\n  ".join(
        f"or at {line}: {other}" if line else f"or {other}" for other, line in others
    )
    return OutOfRangeError(message, detail=detail, source=source)
