"""What `Program.profile` gives: its rows, its table and its trace."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from legato._util.files import as_path, replacing, reporting
from legato.runtime.profiling.explain import format_table

_COLUMNS = ["#", "kernel", "ops", "runs", "us", "time", "bytes", "ceiling", "GFLOP/s", "source"]
# Microseconds between a trace's events, so that rounding cannot make them overlap.
_GAP = 0.01


@dataclass(frozen=True)
class KernelProfile:
    """One launch. Its time and rates are 0 if it never ran."""

    #: The schedule, template or library that runs it.
    name: str
    #: The ops fused into it.
    ops: tuple[str, ...]
    #: The line of user code that it came from.
    source: str
    #: The loops and branches that it is inside, outermost first.
    within: tuple[str, ...]
    #: How many times it ran in the call.
    count: int
    #: How long it took each time, on average.
    seconds: float
    #: The most that it reads and writes each time, with each element once: the rows that a lookup
    #: takes, not the table. What data makes it skip, such as keys beyond `kv_length`, counts.
    nbytes: int
    #: `nbytes / seconds` as a fraction of the ceiling. It can pass 1 where data stays in a cache,
    #: and says little of a large GEMM.
    share: float
    #: Floating-point operations in a second, or 0 if they are not counted.
    flop_rate: float


@dataclass(frozen=True)
class Profile:
    """A program's launches in the order of `explain()`, as one call ran them."""

    device: str
    kernels: tuple[KernelProfile, ...]
    #: The bytes that a large copy on the device reads and writes in a second, measured once.
    ceiling: float
    #: The values of the dynamic sizes.
    sizes: Mapping[str, int]
    #: The row and seconds of each launch, in the order in which they ran.
    _timings: tuple[tuple[int, float], ...] = field(repr=False)

    @property
    def seconds(self) -> float:
        """The time of all the launches together."""
        return sum(seconds for _, seconds in self._timings)

    def __str__(self) -> str:
        rows, total = [_COLUMNS], self.seconds
        for n, k in enumerate(self.kernels):
            times = rates = ["", ""]
            if k.count:
                times = [f"{k.seconds * 1e6:,.1f}", f"{k.count * k.seconds / total:.1%}"]
                rates = [f"{k.share:.0%}", f"{k.flop_rate / 1e9:,.1f}" if k.flop_rate else ""]
            what = [str(n), ": ".join((*k.within, k.name)), ", ".join(k.ops), str(k.count)]
            rows.append([*what, *times, f"{k.nbytes:,}", *rates, k.source])
        summary = (
            f"{self.device}: {len(self._timings)} launches ran in {total * 1e6:,.1f} us, "
            f"under a ceiling of {self.ceiling / 1e9:,.1f} GB/s"
        )
        return format_table(rows, summary, self.sizes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto opens, with the launches that ran end to end.

        A file at `path` is replaced only once the new one is whole.
        """
        target = as_path("save", path)
        about = {"device": self.device, "ceiling": self.ceiling, "sizes": dict(self.sizes)}
        trace = {"traceEvents": list(self._events()), "displayTimeUnit": "ns", "otherData": about}
        with reporting(f"cannot save {target}"), replacing(target) as draft:
            draft.write_text(json.dumps(trace))

    def _events(self) -> Iterator[dict[str, Any]]:
        track = {"pid": 1, "tid": 1}
        yield {"ph": "M", "name": "process_name", **track, "args": {"name": self.device}}
        start = 0.0
        for row, seconds in self._timings:
            kernel = self.kernels[row]
            pace = kernel.seconds / seconds
            launch = replace(
                kernel,
                seconds=seconds,
                share=kernel.share * pace,
                flop_rate=kernel.flop_rate * pace,
            )
            span = {"ts": round(start, 3), "dur": round(seconds * 1e6, 3)}
            args = {"row": row, **asdict(launch)}
            yield {"ph": "X", "name": kernel.name, "cat": "kernel", **track, **span, "args": args}
            start += span["dur"] + _GAP
