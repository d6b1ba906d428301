"""Running a graph that has sizes which depend on data: one segment after another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from legato.backends.common.device import NO_KERNELS, Device
from legato.compiler.passes.split_at_host_sync import Segment
from legato.ops.core.array import Array
from legato.runtime.runner import Binding, Runner, symbol_of

#: Runs one segment, given the sizes known so far, its operands, and which of them it may overwrite.
RunSegment: TypeAlias = Callable[
    [Runner, Mapping[str, int], Sequence[Array], frozenset[int]], list[Array]
]


class Segments:
    """A graph's segments, loaded on a device."""

    def __init__(
        self, segments: Sequence[Segment], device: Device, saved: Mapping[str, bytes] = NO_KERNELS
    ) -> None:
        self.segments, self.device = segments, device
        self.runners = [Runner(s.graph, device, s.donated, saved) for s in segments]

    def bind(self, sizes: Mapping[str, int]) -> "Binding | DeferredBinding":
        first = self.runners[0].bind(sizes)
        return first if len(self.runners) == 1 else DeferredBinding(self, sizes)

    def run_with(
        self, arrays: Sequence[Array], sizes: Mapping[str, int], run_segment: RunSegment
    ) -> list[Array]:
        values = dict(zip(self.segments[-1].graph.inputs, arrays, strict=False))
        for segment, runner in zip(self.segments, self.runners, strict=True):
            operands = [values[value] for value in segment.graph.inputs]
            results = run_segment(runner, sizes, operands, segment.donated)
            if segment.measures is not None:
                values.update(zip(segment.graph.outputs, results, strict=True))
                sizes = {**sizes, symbol_of(segment.measures).name: int(results[-1])}
        return results


@dataclass(frozen=True)
class DeferredBinding:
    """Stands for a `Binding` while only the inputs' sizes are known."""

    loaded: Segments
    sizes: Mapping[str, int]

    def run(self, arrays: Sequence[Array], donated: frozenset[int] = frozenset()) -> list[Array]:
        return self.loaded.run_with(arrays, self.sizes, _call)

    def run_up_to_last(self, arrays: Sequence[Array]) -> tuple[Binding, Sequence[Array]]:
        """The last segment's binding and its operands, for the caller to run."""
        last = []

        def run_segment(
            runner: Runner,
            sizes: Mapping[str, int],
            operands: Sequence[Array],
            donated: frozenset[int],
        ) -> list[Array]:
            if runner is not self.loaded.runners[-1]:
                return _call(runner, sizes, operands, donated)
            last.append((runner.bind(sizes), operands))
            return []

        self.loaded.run_with(arrays, self.sizes, run_segment)
        return last[0]


def _call(
    runner: Runner, sizes: Mapping[str, int], operands: Sequence[Array], donated: frozenset[int]
) -> list[Array]:
    return runner.bind(sizes).run(operands, donated)
