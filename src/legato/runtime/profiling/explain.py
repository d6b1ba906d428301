"""`explain()`: what a program launches, and the memory that it takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from legato._util.errors import ArgumentError
from legato.compiler.memory.arena import lay_out
from legato.compiler.plan import LaunchStep, Loop, PersistentStep, Plan, Step, runs
from legato.ir import dim


@dataclass(frozen=True)
class KernelReport:
    """One launch, or one phase of a persistent kernel."""

    #: The schedule, template or library that runs it.
    name: str
    #: The ops fused into it. Views are left out unless it has nothing else.
    ops: tuple[str, ...]
    #: The size of the buffers that it uses.
    nbytes: int
    #: The line of user code that it came from.
    source: str
    #: The loops and branches that it is inside, outermost first. A phase's end in "persistent".
    within: tuple[str, ...]
    #: Why its result is stored rather than fused into what uses it.
    unfused: str


@dataclass(frozen=True)
class Report:
    """A program's launches in order."""

    target: str
    kernels: tuple[KernelReport, ...]
    #: How many times a call waits for the device before it has queued all its work.
    host_syncs: int
    #: The memory that intermediates take.
    arena_bytes: int
    #: The values of the dynamic sizes that these figures are for.
    sizes: Mapping[str, int]
    #: For each op that has tuned kernels and got none of them, a line that says why.
    #: There is also one for each loop that is not one kernel.
    declined: tuple[str, ...] = ()
    #: Fewer than `kernels` if some of those are phases.
    launches: int = 0

    def __str__(self) -> str:
        rows = [("#", "kernel", "ops", "bytes", "source", "stored because")]
        for n, k in enumerate(self.kernels):
            name = ": ".join((*k.within, k.name))
            rows.append((str(n), name, ", ".join(k.ops), f"{k.nbytes:,}", k.source, k.unfused))
        summary = (
            f"{self.target}: {self.launches} launches, {self.host_syncs} host syncs, "
            f"an arena of {self.arena_bytes:,} bytes"
        )
        return format_table(rows, "\n".join([*self.declined, summary]), self.sizes)


def explain(segments: Sequence[Plan | None], target: str, sizes: Mapping[str, int]) -> Report:
    """The host waits only between segments: no step of a plan makes it."""
    plans = [plan for plan in segments if plan]
    if not plans:
        raise ArgumentError(f"{target} interprets programs, so there are no kernels to explain")
    kernels = tuple(
        _kernel(run, within, sizes) for plan in plans for run, within in scoped_runs(plan.steps)
    )
    arena_bytes = max(lay_out(plan, sizes).nbytes for plan in plans)
    declined = tuple(dict.fromkeys(line for plan in plans for line in plan.declined))
    launches = sum(1 for plan in plans for _ in runs(plan.steps))
    return Report(target, kernels, len(plans) - 1, arena_bytes, sizes, declined, launches)


def _kernel(run: LaunchStep, within: tuple[str, ...], sizes: Mapping[str, int]) -> KernelReport:
    origin, name = run.origin, run.call.name_at(sizes)
    nbytes = sum(dim.evaluate(buffer.nbytes, sizes) for buffer in run.buffers)
    return KernelReport(name, origin.ops, nbytes, str(origin.source or ""), within, origin.unfused)


def scoped_runs(
    steps: Sequence[Step], *within: str
) -> Iterator[tuple[LaunchStep, tuple[str, ...]]]:
    """Every launch or phase, with the loops and branches that it is inside."""
    for step in steps:
        if isinstance(step, PersistentStep):
            inside = (*within, *["while"] * step.loops, "persistent")
            yield from ((phase, inside) for phase in step.phases)
        elif isinstance(step, LaunchStep):
            yield step, within
        elif isinstance(step, Loop):
            yield from scoped_runs(step.body, *within, "while")
        else:
            yield from scoped_runs(step.then, *within, "if")
            yield from scoped_runs(step.otherwise, *within, "else")


def format_table(rows: Sequence[Sequence[str]], summary: str, sizes: Mapping[str, int]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    summary += "".join(f", at {name} = {size}" for name, size in sizes.items())
    return "\n".join([*table, summary])
