"""Tracing a graph into a program, for inputs of particular kinds."""

import contextvars
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import legato as lg
from legato import extend
from legato.onnx import masks, sizes
from legato.onnx.graphs import DType, Graph, Host
from legato.onnx.importer import Importer
from legato.onnx.sizes import Assumptions, Specialize
from legato.onnx.values import Placement, Weights, Wire, is_float, placement

# An input of up to this many elements may be specialised on.
_MOST_SPECIALIZED = 64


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
    seed: int


class Trace:
    """Making one raises `Specialize` if more about the inputs must be known."""

    def __init__(
        self,
        source: Source,
        specs: Mapping[str, lg.Spec],
        values: Mapping[str, Host],
        hints: Mapping[str, int | None],
        free: frozenset[str],
    ) -> None:
        self._source, self._values, self._hints, self._free = source, values, hints, free
        #: The inputs that the program takes.
        self.specs = {name: spec for name, spec in specs.items() if name not in values}
        #: What the program takes for granted about dynamic sizes.
        self.assumptions: tuple[str, ...] = ()
        self._padding: masks.Padding | None = None
        outputs = [port.name for port in source.graph.outputs]
        named = extend.Named(self._function, source.name, list(self.specs), outputs)
        self._jitted = lg.jit(named, device=source.weights.device)
        try:
            self.program = self.compile(None)
        except _PaddingFound:
            self.program = self.compile(None)

    def compile(self, target: str | None) -> lg.Program:
        try:
            return self._jitted.compile(*self.specs.values(), target=target)
        finally:
            self._source.weights.forget_derived()

    def _function(self, *arrays: lg.Array) -> Any:
        return contextvars.copy_context().run(self._run, arrays)

    def _run(self, arrays: Sequence[lg.Array]) -> Any:
        graph, assumptions = self._source.graph, Assumptions(self._hints)
        sizes.current.set(assumptions)
        placement.set(Placement(self._source.weights, self._source.half))
        small = {name for name, spec in self.specs.items() if _is_small(spec)} - self._free
        wires = {name: Wire(x, frozenset()) for name, x in self._values.items()}
        for name, x in zip(self.specs, arrays, strict=True):
            wires[name] = Wire(x, frozenset([name]) if name in small else None)
        switches = frozenset(name for name in small if not is_float(self.specs[name].dtype))
        padding = self._padding or masks.Padding()
        importer = Importer(self._source.seed, self._source.half, switches, padding)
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
        self.assumptions = tuple(assumptions.made)
        if self._padding is None:
            self._padding = masks.plan(graph, importer.wires)
            if self._padding.padded:
                raise _PaddingFound
        self._padding.counts.clear()
        return results[0] if len(results) == 1 else tuple(results)


def _is_small(spec: lg.Spec) -> bool:
    static = [size for size in spec.shape if isinstance(size, int)]
    return len(static) == len(spec.shape) and int(np.prod(static)) <= _MOST_SPECIALIZED
