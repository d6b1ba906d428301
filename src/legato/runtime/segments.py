"""Running a graph that has sizes which depend on data: one segment after another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from legato.compiler.device import Device
from legato.compiler.segments import Segment
from legato.ops.array import Array
from legato.runtime.runner import Binding, Runner, symbol_of


class Segments:
    """A graph's segments, loaded on a device."""

    def __init__(self, segments: Sequence[Segment], device: Device) -> None:
        self.segments, self.device = segments, device
        self.runners = [Runner(segment.graph, device, segment.donated) for segment in segments]

    def bind(self, sizes: Mapping[str, int]) -> "Binding | Relay":
        first = self.runners[0].bind(sizes)
        return first if len(self.runners) == 1 else Relay(self, sizes)


@dataclass(frozen=True)
class Relay:
    """Stands for a `Binding` while only the inputs' sizes are known."""

    loaded: Segments
    sizes: Mapping[str, int]

    def run(self, arrays: Sequence[Array], donated: frozenset[int] = frozenset()) -> list[Array]:
        segments, sizes = self.loaded.segments, dict(self.sizes)
        values = dict(zip(segments[-1].graph.inputs, arrays, strict=False))
        for segment, runner in zip(segments, self.loaded.runners, strict=True):
            operands = [values[value] for value in segment.graph.inputs]
            results = runner.bind(sizes).run(operands, segment.donated)
            if segment.measures is not None:
                values.update(zip(segment.graph.outputs, results, strict=True))
                sizes[symbol_of(segment.measures).name] = int(results[-1])
        return results
