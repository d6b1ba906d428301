"""`explain()`: what a program launches, and the memory that it takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from legato.compiler.arena import lay_out
from legato.compiler.plan import Loop, Plan, Run, Step
from legato.ir import dim
from legato.ir.errors import ArgumentError


@dataclass(frozen=True)
class KernelReport:
    """One launch."""

    #: The schedule, template or library that runs it.
    name: str
    #: The ops fused into it. Views are left out unless it has nothing else.
    ops: tuple[str, ...]
    #: The size of the buffers that it uses.
    nbytes: int
    #: The line of user code that it came from.
    source: str
    #: The loops and branches that it is inside, outermost first.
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

    def __str__(self) -> str:
        rows = [("#", "kernel", "ops", "bytes", "source", "stored because")]
        for n, k in enumerate(self.kernels):
            name = "".join(f"{scope}: " for scope in k.within) + k.name
            rows.append((str(n), name, ", ".join(k.ops), f"{k.nbytes:,}", k.source, k.unfused))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        summary = (
            f"{self.target}: {len(self.kernels)} launches, {self.host_syncs} host syncs, "
            f"an arena of {self.arena_bytes:,} bytes"
        ) + "".join(f", at {name} = {size}" for name, size in self.sizes.items())
        return "\n".join([*table, summary])


def explain(segments: Sequence[Plan | None], target: str, sizes: Mapping[str, int]) -> Report:
    """The host waits only between segments: no step of a plan makes it."""
    plans = [plan for plan in segments if plan]
    if not plans:
        raise ArgumentError(f"{target} interprets programs, so there are no kernels to explain")
    kernels = tuple(kernel for plan in plans for kernel in _kernels(plan.steps, sizes, ()))
    arena_bytes = max(lay_out(plan, sizes).nbytes for plan in plans)
    return Report(target, kernels, len(plans) - 1, arena_bytes, sizes)


def _kernels(
    steps: Sequence[Step], sizes: Mapping[str, int], within: tuple[str, ...]
) -> Iterator[KernelReport]:
    for step in steps:
        if isinstance(step, Run):
            origin, nbytes = (
                step.origin,
                sum(dim.evaluate(buffer.nbytes, sizes) for buffer in step.buffers),
            )
            yield KernelReport(
                step.call.name_at(sizes),
                origin.ops,
                nbytes,
                str(origin.source or ""),
                within,
                origin.unfused,
            )
        elif isinstance(step, Loop):
            yield from _kernels(step.body, sizes, (*within, "while"))
        else:
            yield from _kernels(step.then, sizes, (*within, "if"))
            yield from _kernels(step.otherwise, sizes, (*within, "else"))
