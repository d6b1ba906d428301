"""Tracing a graph into a program, for inputs of particular kinds."""

import contextvars
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

import legato as lg
from legato import extend
from legato.onnx import limits
from legato.onnx.importer import nonzero_padding
from legato.onnx.importer.graphs import DType, Graph, Host
from legato.onnx.importer.values import Placement, Weights, Wire, is_float, placement
from legato.onnx.importer.walk import Importer
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import Assumptions, Specialize

# An input of up to this many elements may be specialised on.
_MAX_SPECIALIZED = 64
# Constants computed on the host may take this many bytes, and this many more for each of the
# file's. That lets every quantised weight become a float one, and be laid out anew.
_FOLDED_BYTES, _FOLDED_PER_BYTE = 64 << 20, 8
_RANDOM_STATE = lg.Spec((2,), lg.uint64)


class NeedsExample(lg.ArgumentError):
    """What program is wanted cannot be known before a call."""


class _PaddingFound(Exception):
    pass


@dataclass(frozen=True)
class Source:
    """What all the programs of a model have in common."""

    graph: Graph
    name: str
    weights: Weights
    half: DType | None
    seed: int | None
    #: Numbers the calls that draw random numbers, whichever program serves them.
    calls: "itertools.count[int]" = field(default_factory=itertools.count)


class Trace:
    """Tracing raises `Specialize` if more about the inputs must be known."""

    program: lg.Program

    def __init__(
        self,
        source: Source,
        specs: Mapping[str, lg.Spec],
        values: Mapping[str, Host],
        hints: Mapping[str, int | None],
        free: frozenset[str],
        random: bool,
    ) -> None:
        self._source, self._values, self._hints, self._free = source, values, hints, free
        #: The inputs that the program takes.
        self.specs = {name: spec for name, spec in specs.items() if name not in values}
        #: What the program takes for granted about dynamic sizes.
        self.assumptions: tuple[str, ...] = ()
        #: The initializers that it takes other values for.
        self.overrides = tuple(port for port in source.graph.overridable if port.name in specs)
        #: Whether it has a branch on data.
        self.has_branches = False
        self._padding: nonzero_padding.Padding | None = None
        self._random = random
        state = "random state"
        while state in specs:
            state += "_"
        outputs = [port.name for port in source.graph.outputs]
        named = extend.Named(self._function, source.name, [*self.specs, *[state] * random], outputs)
        self._jitted = lg.jit(named, device=source.weights.device)

    def compiled(self) -> Self:
        """With its `program`."""
        try:
            self.program = self.compile(None)
        except _PaddingFound:
            self.program = self.compile(None)
        return self

    @classmethod
    def inline(cls, source: Source, given: Mapping[str, Any]) -> Any:
        """The model's results, as part of the function that is being traced."""
        specs = {name: lg.Spec(x.shape, x.dtype) for name, x in given.items()}
        names = (n for x in given.values() for size in x.shape for n in extend.size_names(size))
        free = frozenset(name for name, x in given.items() if isinstance(x, lg.Array))
        hints, values = dict.fromkeys(names), dict[str, Host]()
        while True:
            trace = cls(source, specs, values, hints, free, random=False)
            trace._padding = nonzero_padding.Padding()
            try:
                return trace._function(*(lg.asarray(given[name]) for name in trace.specs))
            except Specialize as wanted:
                if wanted.random or wanted.sizes:
                    fixed = f"needs a fixed {', '.join(sorted(wanted.sizes))}"
                    problem = "cannot draw random numbers" if wanted.random else fixed
                    raise lg.TraceError(f"inside jit, {source.name} {problem}") from None
                values |= {name: np.array(given[name]) for name in wanted.inputs}
            finally:
                source.weights.forget_derived()

    def compile(self, target: str | None) -> lg.Program:
        source, specs = self._source, [*self.specs.values(), *[_RANDOM_STATE] * self._random]
        try:
            program = self._jitted.compile(*specs, target=target)
        finally:
            source.weights.forget_derived()
        return program.with_random_state(source.seed, source.calls) if self._random else program

    def _function(self, *arrays: lg.Array) -> Any:
        return contextvars.copy_context().run(self._run, arrays)

    def _run(self, arrays: Sequence[lg.Array]) -> Any:
        source, assumptions = self._source, Assumptions(self._hints)
        graph = replace(source.graph, inputs=(*source.graph.inputs, *self.overrides))
        sizes.current.set(assumptions)
        placement.set(Placement(source.weights, source.half))
        small = {name for name, spec in self.specs.items() if _is_small(spec)} - self._free
        wires = {name: Wire(x, frozenset()) for name, x in self._values.items()}
        for name, x in zip(self.specs, arrays, strict=False):
            wires[name] = Wire(x, frozenset([name]) if name in small else None)
        switches = frozenset(name for name in small if not is_float(self.specs[name].dtype))
        padding = self._padding or nonzero_padding.Padding()
        budget = limits.Budget(_FOLDED_BYTES + _FOLDED_PER_BYTE * source.weights.file_bytes)
        state = arrays[-1] if self._random else None
        importer = Importer(state, source.half, switches, budget, padding)
        try:
            results = importer.run(graph, [wires[port.name] for port in graph.inputs])
        except lg.TraceError:
            if self._hints:
                raise Specialize(sizes=self._hints) from None
            raise
        except lg.Error as error:
            if assumptions.made and None in self._hints.values():
                raise NeedsExample(f"{error.message}; give an example to compile") from error
            raise
        self.assumptions, self.has_branches = tuple(assumptions.made), importer.has_branches
        if self._padding is None:
            self._padding = nonzero_padding.plan(graph, importer.wires)
            if self._padding.padded:
                raise _PaddingFound
        self._padding.counts.clear()
        return results[0] if len(results) == 1 else tuple(results)


def _is_small(spec: lg.Spec) -> bool:
    static = [size for size in spec.shape if isinstance(size, int)]
    return len(static) == len(spec.shape) and math.prod(static) <= _MAX_SPECIALIZED
